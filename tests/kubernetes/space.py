"""One test's namespace, and the kubelet's part of the story."""

import itertools
import subprocess
import sys
from contextlib import suppress

from tests.kubernetes.plane import COSCHEDULING, VOLCANO, Refusal, node, pod, until

GPU = "nvidia.com/gpu"
SETTINGS = """
[kubernetes]
lease_seconds = 60
undo_after = 0.7
reports_per_second = 2000
team_label = "team"
levels = { rack = "rack" }
"""

_numbers = itertools.count()


class Space:
    def __init__(self, plane, name=None):
        self.plane, self.name = plane, name or f"test-{next(_numbers)}"
        self.pods = f"/api/v1/namespaces/{self.name}/pods"

    def __enter__(self):
        self.plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        return self

    def __exit__(self, *_):
        self.plane.call("DELETE", f"{self.pods}?gracePeriodSeconds=0")
        self.plane.call("DELETE", "/api/v1/nodes")

    def create(self, api, kind, name, **fields):
        namespace = None if kind in ("PriorityClass", "PersistentVolume") else self.name
        return self.plane.create(
            {"apiVersion": api, "kind": kind, "metadata": {"name": name}} | fields, namespace
        )

    def add_node(self, name, *args, **fields):
        self.plane.create(node(name, *args, **fields))

    def change_node(self, name, **patch):
        self.plane.call("PATCH", f"/api/v1/nodes/{name}{'/status' if 'status' in patch else ''}", patch)

    def add_pod(self, name, *args, **spec):
        return self.plane.create(pod(name, *args, **spec), self.name)

    def add_group(self, name, api=COSCHEDULING, **spec):
        self.create(api, "PodGroup", name, spec=spec)

    def add_member(self, name, group, resources=None, api=COSCHEDULING, marks=None, **spec):
        if api == VOLCANO:
            self.add_pod(name, resources, {}, {"scheduling.k8s.io/group-name": group} | (marks or {}), **spec)
        else:
            self.add_pod(name, resources, {"scheduling.x-k8s.io/pod-group": group} | (marks or {}), **spec)

    def group_status(self, name, api=COSCHEDULING):
        return self.plane.call("GET", f"/apis/{api}/namespaces/{self.name}/podgroups/{name}").get(
            "status", {}
        )

    def get(self, name):
        with suppress(Refusal):
            return self.plane.call("GET", f"{self.pods}/{name}")

    def listed(self):
        return self.plane.call("GET", self.pods)["items"]

    def node_of(self, name):
        return self.get(name)["spec"].get("nodeName")

    def bound(self, name):
        return until(lambda: self.node_of(name), lambda: f"{name}: {message_of(self.get(name))}")

    def waits(self, name, words=""):
        """The pod's condition, once it has these words."""

        def message():
            found = self.get(name)
            assert not found["spec"].get("nodeName"), f"{name} is on {found['spec']['nodeName']}"
            return (said := message_of(found)) and words in said and said

        return until(message, lambda: f"{name} says {message_of(self.get(name))!r}, not {words!r}")

    def is_going(self, name):
        found = self.get(name)
        return not found or "deletionTimestamp" in found["metadata"]

    def bind(self, name, host):
        self.plane.call(
            "POST", f"{self.pods}/{name}/binding", {"metadata": {"name": name}, "target": {"name": host}}
        )

    def set_phase(self, name, phase):
        ready = [{"type": "Ready", "status": str(phase == "Running")}]
        self.plane.call(
            "PATCH", f"{self.pods}/{name}/status", {"status": {"phase": phase, "conditions": ready}}
        )

    def remove(self, name):
        self.plane.call("DELETE", f"{self.pods}/{name}?gracePeriodSeconds=0")

    def events(self, reason):
        listed = self.plane.call("GET", f"/api/v1/namespaces/{self.name}/events")["items"]
        return [
            (each["involvedObject"]["name"], each["message"]) for each in listed if each["reason"] == reason
        ]


def message_of(found):
    conditions = found["status"].get("conditions", [])
    waiting = [each for each in conditions if (each["type"], each["status"]) == ("PodScheduled", "False")]
    return waiting[0].get("message", "") if waiting else ""


def ask(daemon, *words):
    command = [sys.executable, "-m", "fluxsched", *words, "--state-dir", str(daemon.folder)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return done.stdout + done.stderr


def apart(labels, key="kubernetes.io/hostname", **term):
    term |= {"topologyKey": key, "labelSelector": {"matchLabels": labels}}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def node_terms(*expressions):
    keys = ("key", "operator", "values")
    return {
        "nodeSelectorTerms": [
            {"matchExpressions": [dict(zip(keys, each, strict=False))]} for each in expressions
        ]
    }


def near(*expressions):
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": node_terms(*expressions)}}

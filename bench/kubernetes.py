"""On a real API server: pods bound a second, beside kube-scheduler; and memory in a large cluster."""

import base64
import json
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import urllib3

from tests.kubernetes.plane import ControlPlane, lacking, node, pod, until

_PODS = "/api/v1/namespaces/default/pods"
_VENDORS = ("nvidia.com/gpu", "amd.com/gpu")
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
_ETCD_BATCH = 128  # the most that one transaction takes
_PODS_A_JOB = 8

Document = dict[str, Any]


@contextmanager
def _fresh_plane() -> Iterator[ControlPlane]:
    with tempfile.TemporaryDirectory() as folder, ControlPlane(folder) as plane:
        yield plane


def _node(at: int) -> Document:
    return node(f"node-{at}", cpu="64", memory="512Gi", **{_VENDORS[at % 2]: "8"})


def _pod(at: int) -> Document:
    return pod(f"pod-{at}", {"cpu": "4", "memory": "16Gi", _VENDORS[at % 2]: "1"})


def race(start: Callable[[ControlPlane], object], nodes: int, pods: int) -> float:
    """Pods a second, from the launch to the last binding. Both contenders have the administrator's token."""
    with _fresh_plane() as plane, ThreadPoolExecutor(8) as pool:
        list(pool.map(plane.create, map(_node, range(nodes))))
        list(pool.map(lambda at: plane.create(_pod(at), "default"), range(pods)))
        version = plane.call("GET", f"{_PODS}?limit=1")["metadata"]["resourceVersion"]
        began, bound = time.monotonic(), 0
        start(plane)
        while bound < pods:  # the server ends a watch that lags
            query = f"watch=1&resourceVersion={version}&fieldSelector=spec.nodeName!="
            for event in plane.watch(f"{_PODS}?{query}", _METADATA_ONLY):
                version = event["object"]["metadata"]["resourceVersion"]
                bound += event["type"] == "ADDED"
                if bound == pods:
                    break
        took = time.monotonic() - began
        places = [
            (each["metadata"]["name"], each["spec"]["nodeName"]) for each in plane.call("GET", _PODS)["items"]
        ]
        assert all(int(name[-1]) % 2 == int(host[-1]) % 2 for name, host in places), "a wrong vendor"
        assert max(Counter(host for _, host in places).values()) <= 8, "a node is overcommitted"
        return pods / took


def _store(plane: ControlPlane, prefix: str, documents: Iterable[Document]) -> None:
    """Straight into etcd, since making this many through the API server takes minutes."""

    def put(document: Document) -> Document:
        key, value = f"/registry/{prefix}/{document['metadata']['name']}", json.dumps(document)
        pair = {"key": key, "value": value}
        return {
            "request_put": {name: base64.b64encode(text.encode()).decode() for name, text in pair.items()}
        }

    puts = map(put, documents)
    while batch := list(islice(puts, _ETCD_BATCH)):
        assert (
            urllib3.request("POST", f"{plane.etcd}/v3/kv/txn", json={"success": batch}, timeout=60).status
            == 200
        )


def _copy(model: Document, name: str, labels: dict[str, str], **spec: Any) -> Document:
    own = {"name": name, "uid": str(uuid.uuid4()), "resourceVersion": "", "labels": labels}
    return model | {"metadata": model["metadata"] | own, "spec": model["spec"] | spec}


def memory(nodes: int, pods: int) -> dict[str, float]:
    """Every GPU is taken, and the other fifth of the pods waits. Each pod has a label of its own."""
    with _fresh_plane() as plane:
        node_models = [plane.create(_node(at)) for at in range(2)]
        pod_models = [plane.create(_pod(at), "default") for at in range(2)]
        plane.api_server.stop()

        def one_node(at: int) -> Document:
            labels = {"kubernetes.io/hostname": f"node-{at}", "topology.kubernetes.io/zone": f"zone-{at % 3}"}
            return _copy(node_models[at % 2], f"node-{at}", labels)

        def one_pod(at: int) -> Document:
            labels = {"job-name": f"job-{at // _PODS_A_JOB}", "index": str(at % _PODS_A_JOB)}
            host = f"node-{at % nodes}" if at < 8 * nodes else ""
            deadline = 600 + at // _PODS_A_JOB
            return _copy(
                pod_models[at % 2], f"pod-{at}", labels, nodeName=host, activeDeadlineSeconds=deadline
            )

        _store(plane, "minions", map(one_node, range(nodes)))
        _store(plane, "pods/default", map(one_pod, range(pods)))
        plane.start_api_server()
        began = time.monotonic()
        daemon = plane.fluxsched(plane.kubeconfig)
        until(lambda: "scheduling" in daemon.said(), daemon.said, 300)
        took = time.monotonic() - began
        assert f'"pods": {pods},' in daemon.said(), daemon.said()
        events = "/api/v1/namespaces/default/events?limit=200"
        until(lambda: time.sleep(1) or len(plane.call("GET", events)["items"]) == 200, daemon.said, 300)
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    size = f"{nodes:,} nodes and {pods:,} pods"
    return {f"{size}: peak resident MB": peak, f"{size}: seconds to start": took}


def main() -> None:
    figures: dict[str, float] = {}
    scale = 10 if "--quick" in sys.argv else 1
    if reason := lacking("etcd", "kube-apiserver", "kube-scheduler"):
        print(f"kubernetes: {reason}", file=sys.stderr)
    else:
        size = (500 // scale, 3000 // scale)
        theirs = race(lambda plane: plane.kube_scheduler("fluxsched"), *size)
        ours = race(lambda plane: plane.fluxsched(plane.kubeconfig), *size)
        figures = {"kube-scheduler: pods a second": theirs, "fluxsched: pods a second": ours}
        figures["fluxsched / kube-scheduler"] = ours / theirs
        figures |= memory(5000 // scale, 50_000 // scale)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

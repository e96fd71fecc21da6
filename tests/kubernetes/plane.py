"""A real control plane on loopback, for tests and the benchmark. No node has a kubelet."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import urllib3
import yaml

DOCS = Path(__file__).parents[2] / "docs" / "kubernetes"
COSCHEDULING, VOLCANO = "scheduling.x-k8s.io/v1alpha1", "scheduling.volcano.sh/v1beta1"
PATIENCE = 90


def lacking(*programs):
    """Why tests that need these programs are skipped, or nothing."""
    absent = [name for name in programs if not shutil.which(name)]
    return f"needs {' and '.join(absent)} on PATH (conda-forge: kubernetes-server, etcd)" if absent else ""


def until(condition, what="", seconds=PATIENCE):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"waited in vain: {what() if callable(what) else what}"
        time.sleep(0.03)
    return result


class Refusal(Exception):
    def __init__(self, response):
        super().__init__(f"{response.status}: {response.data[:600]}")
        self.status = response.status


class Program:
    def __init__(self, words, log, **environment):
        self.log = log
        with log.open("w") as out:
            self.process = subprocess.Popen(
                list(map(str, words)),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                env=os.environ | {name: str(value) for name, value in environment.items()},
                start_new_session=True,
            )

    def said(self):
        return self.log.read_text()

    def stop(self, signum=signal.SIGKILL):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signum)
        return self.process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.token = Path(folder), secrets.token_hex(16)
        with ExitStack() as sockets:
            listeners = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            self._ports = [each.getsockname()[1] for each in listeners]
        self.server = f"https://127.0.0.1:{self._ports[0]}"
        self.etcd = f"http://127.0.0.1:{self._ports[1]}"
        self.certificate = self.folder / "apiserver.crt"
        self._pool = urllib3.PoolManager(
            maxsize=16, ca_certs=self.certificate, retries=False, timeout=PATIENCE
        )

    def __enter__(self):
        try:
            peers = f"http://127.0.0.1:{self._ports[2]}"
            flags = {"data-dir": self.folder / "etcd", "unsafe-no-fsync": "true", "listen-peer-urls": peers}
            flags |= {"listen-client-urls": self.etcd, "advertise-client-urls": self.etcd}
            self.start("etcd", flags)
            (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
            self.start_api_server()
            self.kubeconfig = self.write_kubeconfig("admin", {"token": self.token})
        except BaseException:
            self.close()
            raise
        return self

    def start(self, program, flags):
        words = [program, *(f"--{name}={value}" for name, value in flags.items())]
        return self.enter_context(Program(words, self.folder / f"{program}.log"))

    def start_api_server(self):
        key = self.folder / "apiserver.key"  # which the server makes itself
        self.api_server = self.start(
            "kube-apiserver",
            {
                "etcd-servers": self.etcd,
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "secure-port": self._ports[0],
                "cert-dir": self.folder,
                "endpoint-reconciler-type": "none",
                "service-cluster-ip-range": "10.0.0.0/24",
                "token-auth-file": self.folder / "tokens.csv",
                "authorization-mode": "RBAC",
                "service-account-issuer": self.server,
                "service-account-key-file": key,
                "service-account-signing-key-file": key,
                "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",  # they need controllers
                "feature-gates": "WatchList=false",  # which an older etcd cannot serve
            },
        )

        def answers():
            assert self.api_server.process.poll() is None, self.api_server.said()[-2000:]
            with suppress(urllib3.exceptions.HTTPError, Refusal):
                return self.call("GET", "/readyz") and self.call("GET", "/api/v1/namespaces/kube-system")

        until(answers, lambda: self.api_server.said()[-2000:])

    def write_kubeconfig(self, name, user, server=None):
        path = self.folder / f"{name}.kubeconfig"
        cluster = {"server": server or self.server, "certificate-authority": str(self.certificate)}
        config = {"apiVersion": "v1", "kind": "Config", "current-context": name}
        config["clusters"] = [{"name": name, "cluster": cluster}]
        config["users"] = [{"name": name, "user": user}]
        config["contexts"] = [{"name": name, "context": {"cluster": name, "user": name}}]
        path.write_text(yaml.safe_dump(config))
        return path

    def call(self, method, path, body=None):
        """As the administrator. A PATCH is a merge patch."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body)
        response = self._pool.request(method, self.server + path, body=data, headers=headers)
        if response.status >= 400:
            raise Refusal(response)
        return json.loads(response.data) if response.data.startswith(b"{") else response.data

    def watch(self, path, accept="application/json"):
        headers = {"Authorization": f"Bearer {self.token}", "Accept": accept}
        with self._pool.request(
            "GET", self.server + path, headers=headers, preload_content=False
        ) as response:
            yield from map(json.loads, response)

    def create(self, document, namespace=None):
        api, kind = document["apiVersion"], document["kind"].lower()
        namespace = document["metadata"].get("namespace", namespace)
        plural = (
            f"{kind}es" if kind.endswith("s") else f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
        )
        root = "/api/v1" if api == "v1" else f"/apis/{api}"
        return self.call(
            "POST", f"{root}{f'/namespaces/{namespace}' if namespace else ''}/{plural}", document
        )

    def apply(self, manifest, namespace=None):
        return [self.create(each, namespace) for each in yaml.safe_load_all(manifest.read_text())]

    def install(self):
        """The project's own manifest. Returns a kubeconfig of its service account."""
        self.apply(DOCS / "fluxsched.yaml")
        return self.write_kubeconfig("fluxsched", {"token": self.account_token()})

    def account_token(self, **spec):
        path = "/api/v1/namespaces/kube-system/serviceaccounts/fluxsched/token"
        return self.call("POST", path, {"spec": spec})["status"]["token"]

    def define_pod_groups(self, api, status_subresource=True):
        """From the manual's definition."""
        definition = yaml.safe_load((DOCS / "podgroups.yaml").read_text())
        spec, (served,) = definition["spec"], definition["spec"]["versions"]
        spec["group"], served["name"] = api.split("/")
        definition["metadata"]["name"] = f"podgroups.{spec['group']}"
        if not status_subresource:
            del served["subresources"]
        self.create(definition)

        def is_served():
            with suppress(Refusal):
                return self.call("GET", f"/apis/{api}/podgroups")

        until(is_served, api)

    def kube_scheduler(self, name):
        """Without its limit of 50 requests a second."""
        config = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}
        config["clientConnection"] = {"kubeconfig": str(self.kubeconfig), "qps": 5000, "burst": 10000}
        config |= {"leaderElection": {"leaderElect": False}, "profiles": [{"schedulerName": name}]}
        path = self.folder / "kube-scheduler.yaml"
        path.write_text(yaml.safe_dump(config))
        return self.start("kube-scheduler", {"config": path, "secure-port": 0})

    def fluxsched(self, kubeconfig, name="daemon", config=""):
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        (folder / "config.toml").write_text(f"version = 1\n{config}")
        words = [sys.executable, "-m", "fluxsched", "serve", "--kubernetes", "--state-dir", folder]
        daemon = Program([*words, "--config", folder / "config.toml"], folder / "log", KUBECONFIG=kubeconfig)
        daemon.folder = folder
        return self.enter_context(daemon)


def node(name, labels=None, spec=None, ready=True, **allocatable):
    room = {"cpu": "8", "memory": "32Gi", "pods": "110"} | allocatable
    conditions = [{"type": "Ready", "status": str(ready)}]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name} | (labels or {})},
        "spec": spec or {},
        "status": {"capacity": room, "allocatable": room, "conditions": conditions},
    }


def container(resources, name="main", **fields):
    return {"name": name, "image": "none", "resources": {"limits": resources}} | fields


def pod(name, resources=None, labels=None, annotations=None, **spec):
    containers = [container({"cpu": "1"} if resources is None else resources)]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels or {}, "annotations": annotations or {}},
        "spec": {"schedulerName": "fluxsched", "restartPolicy": "Never", "containers": containers} | spec,
    }

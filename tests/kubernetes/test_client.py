"""The client and a watch against a scripted server, for the answers that a real one seldom gives."""

import asyncio
import json
import os
import subprocess
import sys
from collections import deque

import pytest
import yaml

web = pytest.importorskip("aiohttp.web", reason="needs the extra `kubernetes`")

from fluxsched.formats.errors import FluxschedError  # noqa: E402
from fluxsched.kubernetes.client import ApiFault, Client  # noqa: E402
from fluxsched.kubernetes.objects import PriorityClassObject  # noqa: E402
from fluxsched.kubernetes.watch import Table, Watch  # noqa: E402


def write_kubeconfig(path, server, token):
    config = {"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}]}
    config |= {"clusters": [{"name": "c", "cluster": {"server": server}}]}
    path.write_text(yaml.safe_dump(config | {"users": [{"name": "u", "user": {"token": token}}]}))


class Script:
    def __init__(self):
        self.replies, self.requests, self.used_up = deque(), [], asyncio.Event()

    def add(self, *documents, status=200, **headers):
        text = "".join(json.dumps(each) + "\n" for each in documents)
        self.replies.append(web.Response(text=text, status=status, headers=headers))

    async def answer(self, request):
        self.requests.append(request)
        if not self.replies:
            self.used_up.set()
            return web.Response(status=503)
        return self.replies.popleft()


@pytest.fixture
async def script(tmp_path, monkeypatch):
    made = Script()
    runner = web.ServerRunner(web.Server(made.answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    made.server, made.kubeconfig = f"http://127.0.0.1:{runner.addresses[0][1]}", tmp_path / "kubeconfig"
    write_kubeconfig(made.kubeconfig, made.server, "old")
    monkeypatch.setenv("KUBECONFIG", str(made.kubeconfig))
    made.client = await Client.open()
    yield made
    await made.client.close()
    await runner.cleanup()


def item(name, version, value=0):
    return {"metadata": {"name": name, "resourceVersion": str(version)}, "value": value}


def page(version, *items, more=""):
    return {"metadata": {"resourceVersion": str(version), "continue": more}, "items": items}


async def follow(script):
    table = Table(lambda each: each.value, lambda key: None)
    task = asyncio.create_task(Watch(script.client, "/things", PriorityClassObject, table).run())
    used_up = asyncio.create_task(script.used_up.wait())
    await asyncio.wait([task, used_up], timeout=60, return_when=asyncio.FIRST_COMPLETED)
    used_up.cancel()
    if not task.cancel():
        task.result()
    return table


async def test_a_watch_pages_resumes_and_lists_again_after_410(script):
    script.add(page(5, item("a", 1), more="next"))
    script.add(page(5, item("b", 2), item("unreadable", 3, "text")))
    script.add({"type": "ADDED", "object": item("c", 6)}, {"type": "BOOKMARK", "object": item("", 9)})
    script.add({"type": "ERROR", "object": {"code": 410, "message": "too old"}})
    script.add(page(20, item("a", 1), more="stale"))
    script.add({"code": 410}, status=410)
    script.add(page(30, item("b", 25, 7), item("d", 26)))
    script.add({"type": "DELETED", "object": item("d", 31)})
    assert await follow(script) == {"b": 7}
    asked = [each.query.get("resourceVersion") or each.query.get("continue") for each in script.requests]
    assert asked == [None, "next", "5", "9", None, "stale", None, "30", "31"]


async def test_a_missing_right_stops_the_start(script):
    script.add({"message": "things is forbidden"}, status=403)
    with pytest.raises(FluxschedError, match=r"things is forbidden.*fluxsched\.yaml"):
        await follow(script)


async def test_429_is_waited_out_unless_a_budget_says_so(script):
    tries = []
    script.add({}, status=429, **{"Retry-After": "0"})
    script.add({})
    await script.client.request(
        "POST", "/things", {}, before_each_try=lambda: asyncio.sleep(0, tries.append(1))
    )
    assert len(tries) == 2
    script.add({"details": {"causes": [{"reason": "DisruptionBudget"}]}}, status=429)
    with pytest.raises(ApiFault) as refusal:
        await script.client.request("POST", "/things", {})
    assert refusal.value.for_budget


async def test_401_is_answered_once_with_fresh_credentials(script):
    write_kubeconfig(script.kubeconfig, script.server, "new")
    for _ in range(2):
        script.add({"message": "Unauthorized\x1b[2J"}, status=401)
    with pytest.raises(ApiFault, match=r"Unauthorized\\x1b"):
        await script.client.request("GET", "/things")
    assert [each.headers["Authorization"] for each in script.requests] == ["Bearer old", "Bearer new"]


@pytest.mark.parametrize(("no_proxy", "proxied"), [("", True), ("localhost", False)])
async def test_a_proxy_is_taken_from_the_environment_and_netrc_is_not(
    script, tmp_path, monkeypatch, no_proxy, proxied
):
    server = script.server.replace("127.0.0.1", "localhost")
    write_kubeconfig(script.kubeconfig, server, "token")
    (tmp_path / "netrc").write_text("default login anonymous password none\n")
    for name, value in {
        "http_proxy": script.server,
        "no_proxy": no_proxy,
        "NETRC": tmp_path / "netrc",
    }.items():
        monkeypatch.setenv(name, str(value))
    script.add({})
    client = await Client.open()
    await client.request("GET", "/things")
    await client.close()
    (request,) = script.requests
    assert request.raw_path == f"{server if proxied else ''}/things"
    assert request.headers["Authorization"] == "Bearer token"


async def test_in_a_pod_the_service_account_is_used(tmp_path, monkeypatch):
    from kubernetes_asyncio.config import incluster_config

    for name in "TOKEN", "CERT":
        (tmp_path / name).write_text("not a certificate")
        monkeypatch.setattr(incluster_config, f"SERVICE_{name}_FILENAME", str(tmp_path / name))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    with pytest.raises(FluxschedError, match=r"cannot use the certificates for https://127\.0\.0\.1:6443"):
        await Client.open()


@pytest.mark.parametrize(
    ("text", "words"), [(None, "there is no kubeconfig"), ("[", "cannot read the kubeconfig")]
)
def test_a_start_without_a_cluster_says_why(tmp_path, text, words):
    if text:
        (tmp_path / "kubeconfig").write_text(text)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("KUBE")}
    done = subprocess.run(
        [sys.executable, "-m", "fluxsched", "serve", "--kubernetes", "--state-dir", tmp_path],
        env=environment | {"KUBECONFIG": str(tmp_path / "kubeconfig")},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr

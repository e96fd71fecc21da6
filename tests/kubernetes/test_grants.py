"""What can happen between a grant and its binding, which a real server cannot be made to time."""

import asyncio
from contextlib import suppress

import msgspec
import pytest

pytest.importorskip("kubernetes_asyncio", reason="needs the extra `kubernetes`")

from fluxsched.formats.errors import FluxschedError
from fluxsched.kubernetes import binder, objects
from fluxsched.kubernetes.client import UNREACHABLE, ApiFault
from fluxsched.kubernetes.groups import COSCHEDULING
from fluxsched.kubernetes.picture import Picture
from fluxsched.kubernetes.pods import Stage
from fluxsched.kubernetes.replica import FILE_NAME, Replica
from fluxsched.kubernetes.reporter import Reporter
from fluxsched.kubernetes.settings import KubernetesSettings
from fluxsched.kubernetes.wishes import Wishes
from fluxsched.kubernetes.writer import Writer
from tests.kubernetes.plane import node, pod
from tests.kubernetes.space import apart

MEMBER = {"scheduling.x-k8s.io/pod-group": "g"}


class Bench:
    """A binder whose requests are noted, and answered from `faults`."""

    def __init__(self, folder):
        self.picture = Picture(KubernetesSettings(), Replica(folder))
        self.writer, self.sent, self.faults = Writer(None, None), [], []
        self.writer.send = self._send
        reporter = Reporter(self.picture, self.writer)
        self.binder = binder.Binder(self.picture, self.writer, None, reporter, lambda: asyncio.sleep(0))
        self.put_node("a", cpu="2")

    async def _send(self, method, path, body):
        self.sent.append((body["metadata"]["name"], body["target"]["name"]))
        if self.faults:
            raise ApiFault(self.faults.pop(0), "no")

    def put_node(self, name, **fields):
        self.picture.nodes.put(name, msgspec.convert(node(name, **fields), objects.NodeObject))

    def put_pod(self, name, *args, **spec):
        document = pod(name, *args, **spec)
        document["metadata"] |= {"namespace": "n", "uid": name}
        self.picture.put(f"n/{name}", msgspec.convert(document, objects.PodObject))
        return self.picture.pods[f"n/{name}"]

    def grant(self, granted, host):
        Wishes(self.picture, {}).of_waiting(granted)
        self.binder.granted(granted, host)

    async def run(self):
        task = self.writer.spawn(self.binder.run())
        for _ in range(50):
            await asyncio.sleep(0)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


@pytest.fixture
async def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(binder, "_RETRY_DELAY", 0)
    monkeypatch.setattr(binder, "_WATCH_LAG", 0)
    return Bench(tmp_path)


CHANGES = {
    "a pod lands": lambda bench: bench.put_pod("other", {"cpu": "1001m"}, schedulerName="x", nodeName="a"),
    "a rival lands": lambda bench: bench.put_pod("other", {}, affinity=apart({}), nodeName="a"),
    "a taint": lambda bench: bench.put_node("a", spec={"taints": [{"key": "k", "effect": "NoExecute"}]}),
    "a cordon": lambda bench: bench.put_node("a", spec={"unschedulable": True}),
    "not ready": lambda bench: bench.put_node("a", ready=False),
    "it shrinks": lambda bench: bench.put_node("a", cpu="999m"),
    "it leaves": lambda bench: bench.picture.nodes.drop("a"),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_grant_is_not_bound_once_it_is_wrong(bench, change):
    granted = bench.put_pod("p")
    bench.grant(granted, "a")
    assert granted.stage is Stage.QUEUED
    CHANGES[change](bench)
    await bench.run()
    assert bench.sent == [] and granted.waits


async def test_a_gang_is_held_until_the_member_that_lost_its_node_has_another(bench):
    bench.put_node("b")
    group = {"metadata": {"name": "g", "namespace": "n", "uid": "g"}, "spec": {"minMember": 2}}
    bench.picture.groups[COSCHEDULING].put("n/g", msgspec.convert(group, objects.PodGroupObject))
    one, two = (bench.put_pod(name, None, MEMBER) for name in ("one", "two"))
    bench.grant(one, "b")
    bench.grant(two, "a")
    bench.binder.settle(one.group)
    CHANGES["a pod lands"](bench)
    await bench.run()
    bench.binder.settle(one.group)
    assert bench.sent == [] and one.stage is Stage.HELD and two.waits
    bench.grant(two, "b")
    bench.binder.settle(one.group)
    await bench.run()
    assert bench.sent == [("one", "b"), ("two", "b")]


async def test_a_binding_with_no_answer_keeps_its_room_and_is_sent_again(bench):
    bench.faults = [UNREACHABLE] * 4 + [500]
    bench.grant(granted := bench.put_pod("p"), "a")
    await bench.run()
    assert bench.sent == [("p", "a")] * 6 and granted.stage is Stage.BINDING
    assert bench.picture.nodes.loads["a"].used["cpu"] == 1000


async def test_after_a_conflict_the_watch_has_the_last_word(bench):
    bench.faults = [409]
    bench.grant(granted := bench.put_pod("p"), "a")
    await bench.run()
    assert granted.waits and "refused" in granted.reason
    bench.put_pod("p", nodeName="elsewhere")
    assert granted.stage is Stage.BOUND and list(bench.picture.nodes.loads) == ["elsewhere"]


def test_nodes_keep_their_ranks_and_none_is_used_twice(tmp_path):
    first = Replica(tmp_path)
    assert [first.rank_of(name) for name in "abc"] == [0, 1, 2]
    first.keep_only("b")
    first.save()
    second = Replica(tmp_path)
    assert [second.rank_of(name) for name in "cb"] == [3, 1] and second.identity == first.identity
    (tmp_path / FILE_NAME).write_text('{"version": 2}')
    with pytest.raises(FluxschedError, match="version"):
        Replica(tmp_path)

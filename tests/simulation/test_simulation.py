"""A few seconds of the soak test, and proof that its referee notices faults."""

from collections import Counter

import pytest

from fluxsched.core import POLICIES, Annotator, Core
from fluxsched.core.preemption.pauses import Pauses
from fluxsched.manager.peer import Peer
from fluxsched.protocol.hello import Hello
from fluxsched.protocol.replies import Replies
from tests.simulation import world
from tests.simulation.checker import Violation
from tests.simulation.site import FEATURES
from tests.simulation.world import simulate

SEEDS = range(10)


@pytest.mark.parametrize("seed", [54, 304, 423])
def test_a_run_that_has_found_a_fault_holds(seed):
    assert simulate(seed)["Grant"]


def test_the_whole_system_keeps_its_promises_through_every_kind_of_fault():
    wanted = [*POLICIES, *FEATURES, "deep queue", "slice of a query", "slice of deciding"]
    wanted += [
        "scheduler crash",
        "manager crash",
        "lost link",
        "lost notes",
        "full disk",
        "failed KVS commit",
    ]
    wanted += ["outage", "shrink", "jump back", "jump ahead"]
    wanted += [
        "Evict",
        "Stop",
        "Hibernate",
        "Deny",
        "Cancelled",
        "reservation",
        "snapshot",
        "verified segment",
    ]
    seen = Counter()
    for seed in range(60):
        seen += simulate(seed)
        if not (missing := [each for each in wanted if not seen[each]]):
            break
    assert missing == []


def test_it_notices_a_query_that_keeps_live_jobs_across_its_slices(monkeypatch):
    def rest(annotator):
        for job in list(annotator._core.waiting):
            yield []
            assert annotator._core.waiting.get(job.id), "it has left the queue"

    monkeypatch.setattr(Annotator, "rest", rest)
    with pytest.raises(AssertionError, match="it has left the queue"):
        for seed in SEEDS:
            simulate(seed)


def test_it_notices_sliced_work_that_never_ends_on_a_deep_queue(monkeypatch):
    def decide(core, now, real=Core.decide):
        if core.waiting.size < 100:
            return real(core, now)
        core.wake_at = now
        return []

    monkeypatch.setattr(Core, "decide", decide)
    with pytest.raises(Violation, match="spins"):
        for seed in range(10, 100, 11):  # the deep ones
            simulate(seed)


def test_a_seed_gives_the_same_run_again():
    assert simulate(1) == simulate(1)


@pytest.mark.parametrize(
    ("part", "step", "complaint"),
    [
        (Hello, "_restore", "is given to jobs|holds nothing"),
        (Peer, "_free", "never end|no progress|asked for"),
        (Replies, "cancelled", "unanswered|never end|no progress"),
        (Pauses, "resume", "'paused'"),
    ],
)
def test_the_referee_notices_a_step_that_is_left_out(monkeypatch, part, step, complaint):
    monkeypatch.setattr(world, "_PATIENCE", 1000)
    monkeypatch.setattr(part, step, lambda *_: None)
    with pytest.raises(Violation, match=complaint):
        for seed in SEEDS:
            simulate(seed)

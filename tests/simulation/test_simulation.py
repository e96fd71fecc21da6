"""A few seconds of the soak test, and proof that its referee notices faults."""

from collections import Counter

import pytest

from fluxsched.core import POLICIES
from fluxsched.core.preemption.pauses import Pauses
from fluxsched.manager.peer import Peer
from fluxsched.protocol.hello import Hello
from fluxsched.protocol.replies import Replies
from tests.simulation import world
from tests.simulation.checker import Violation
from tests.simulation.world import simulate

SEEDS = range(10)


def test_the_whole_system_keeps_its_promises_through_every_kind_of_fault():
    seen = sum(map(simulate, SEEDS), Counter())
    faults = ["scheduler crash", "manager crash", "lost link", "lost notes", "full disk", "failed KVS commit"]
    faults += ["outage", "shrink", "jump back", "jump ahead"]
    work = ["Evict", "Stop", "Hibernate", "Deny", "Cancelled", "reservation", "snapshot", "verified segment"]
    assert [each for each in [*POLICIES, *faults, *work] if not seen[each]] == []


def test_a_seed_gives_the_same_run_again():
    assert simulate(3) == simulate(3)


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

"""Named queues, and the policies that promise starts to some of their jobs."""

import pytest

from fluxsched.core import POLICIES, QueueSpec, Refused, Settings, events, status
from fluxsched.formats.constraint import Constraint
from tests.core.world import START, World, machine, nodes

FOUR = machine(("0-3", "0-7"))


def on(ranks):
    return Constraint("ranks", (ranks,))


def test_each_queue_has_its_own_nodes_and_policy():
    world = World(FOUR, queues=(QueueSpec("batch", on("0-1")), QueueSpec("debug", on("2-3"), "fcfs")))
    first, short = {}, {}
    for queue in "batch", "debug":
        first[queue] = world.run(nodes(1), 7200, queue=queue).ranks
        world.submit(nodes(2), queue=queue)
        short[queue] = world.submit(nodes(1), 600, queue=queue).state
    assert first == {"batch": [0], "debug": [2]}
    assert short == {"batch": "running", "debug": "waiting"}
    assert status.queue_sizes(world.core) == {"batch": (1, 2), "debug": (2, 1)}


@pytest.mark.parametrize("theirs", POLICIES)
@pytest.mark.parametrize("ours", POLICIES)
def test_queues_that_overlap_respect_each_others_plans(theirs, ours):
    world = World(FOUR, queues=(QueueSpec("a", policy=theirs), QueueSpec("b", on("2-3"), ours)))
    first = world.run(nodes(2), 1000, queue="a")
    wide = world.submit(nodes(4), 1000, priority=17, queue="a")
    long = world.submit(nodes(1), 5000, queue="b")
    assert long.state == "waiting"
    world.cancel(long)
    world.run(nodes(1), 500, queue="b")
    while wide.state == "waiting":
        world.next_end()
    assert wide.start == first.expiration


def test_the_head_of_the_second_queue_is_not_starved_either():
    world = World(FOUR, queues=(QueueSpec("a"), QueueSpec("b", on("2-3"))))
    world.run(nodes(2), 9000, queue="a")
    world.run(nodes(1), 1000, queue="b")
    world.submit(nodes(4), queue="a")
    head = world.submit(nodes(2), 1000, queue="b")
    assert world.submit(nodes(1), 2000, queue="b").state == "waiting"
    world.next_end()
    assert head.start == START + 1000


def test_a_queue_refuses_what_it_does_not_take_and_limits_the_rest():
    world = World(
        FOUR,
        queues=(QueueSpec("batch", aliases=("bulk",)), QueueSpec("debug", on("3"), max_time_limit=600)),
        default_queue="debug",
    )
    unknown, long = world.submit(nodes(1), queue="gpu"), world.submit(nodes(1), 601, queue="debug")
    assert "no queue 'gpu'" in unknown.note and "'batch'" in unknown.note
    assert "10m" in long.note and "unsatisfiable" in long.note
    assert world.submit(nodes(2), 60).state == "denied"
    unlimited = world.run(nodes(1), 0)
    assert (unlimited.ranks, unlimited.expiration) == ([3], START + 600)
    assert world.run(nodes(2), queue="bulk").ranks == [0, 1]


def test_exclusivity_is_the_queues_or_else_the_settings():
    world = World(FOUR, exclusive=True, queues=(QueueSpec("whole"), QueueSpec("shared", exclusive=False)))
    assert len(world.run("slot/core", queue="whole").units) == 8
    assert len(world.run("slot/core", queue="shared").units) == 1


def test_a_reload_moves_waiting_jobs_and_denies_those_of_a_removed_queue():
    world = World(FOUR, queues=(QueueSpec("a", on("0")), QueueSpec("b", on("0"))))
    world.run(nodes(1), queue="a")
    moved, removed = world.submit(nodes(1), queue="a"), world.submit(nodes(1), queue="b")
    member = world.submit(nodes(1), queue="b", sched={"gang": {"name": "g", "min": 2}})
    with pytest.raises(Refused, match="no queue 'b'"):
        world.tell(events.Configure(Settings(queues=(QueueSpec("a"),), default_queue="b")))
    world.tell(events.Configure(Settings(queues=(QueueSpec("a", on("0,2")),))))
    assert moved.ranks == [2]
    assert "no queue 'b'" in removed.note and "no queue 'b'" in member.note


@pytest.mark.parametrize(("depth", "starts"), [(1, True), (2, False)])
def test_hybrid_protects_as_many_jobs_as_its_depth(depth, starts):
    world = World(FOUR, policy="hybrid", reservation_depth=depth)
    world.run(nodes(3))
    world.submit(nodes(2))
    second = world.submit(nodes(4))
    assert (world.submit(nodes(1), 5 * 3600).state == "running") == starts
    world.annotate()
    assert second.estimate == START + 3600 * (5 if starts else 2)


@pytest.mark.parametrize("by_event", [False, True])
@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({"policy": "hybrid"}, True),
        ({"policy": "conservative", "priority_passes": True}, True),
        ({"policy": "conservative"}, False),
    ],
)
def test_a_higher_priority_goes_ahead_of_promises_where_it_may(settings, passes, by_event):
    world = World(FOUR, **settings)
    world.run(nodes(4))
    old = world.submit(nodes(4))
    urgent = world.submit(nodes(4), priority=16 if by_event else 31)
    if by_event:  # the job manager has put them in another order, which always counts
        world.tell(events.Prioritize([(urgent.id, 31)]))
    world.next_end()
    assert world.having("running") == [urgent if passes or by_event else old]


@pytest.mark.parametrize("policy", ["easy", "sjbf", "hybrid", "conservative"])
def test_only_the_first_jobs_may_backfill(policy):
    world = World(FOUR, policy=policy, backfill_depth=3)
    world.run(nodes(3))
    wide = [world.submit(nodes(4)) for _ in range(3)]
    short = world.submit(nodes(1), 60)
    assert short.state == "waiting"
    world.cancel(wide[1])
    assert short.state == "running"


@pytest.mark.parametrize(
    ("settings", "priority", "preempts"),
    [
        ({}, 17, True),
        ({"preemption": False}, 99, False),
        ({"preemption_gap": 10}, 25, False),
        ({"preemption_gap": 10}, 26, True),
    ],
)
def test_preemption_can_be_switched_off_or_need_a_gap(settings, priority, preempts):
    world = World(FOUR, **settings)
    standby = world.run(nodes(4), preemptible_after=0)
    world.submit(nodes(1), priority=priority)
    assert standby.told == ["Evict"] * preempts

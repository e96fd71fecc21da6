import random
from itertools import combinations

import pytest
from msgspec.structs import replace

from fluxsched.core.model import events as e
from fluxsched.core.model.decisions import Refused
from fluxsched.core.model.settings import POLICIES
from tests.core.brute_force import fits, free_of, random_want, sizes_of
from tests.core.test_state_machine import RANKS, SEEDS, unlike_nodes
from tests.core.world import START, World, machine, nodes

FOUR = machine(("0-3", "0-7"))
GPUS = machine(("0", "0-7", "0-1"))


def weak(world, shape, mode="cancel", after=0, sched=None, **keys):
    return world.run(
        shape, priority=1, preemptible_after=after, sched={"preempt": mode} | (sched or {}), **keys
    )


def evicted(world):
    return [job for job in world.having("running") if "Evict" in job.told]


@pytest.mark.parametrize("seed", range(20 * SEEDS))
def test_victims_are_the_fewest_that_make_room_and_none_is_needless(seed):
    rng, world = random.Random(seed), World(unlike_nodes())
    for _ in range(9):
        want = random_want(rng, RANKS, cores=2, gpus=1)
        system = {"preemptible_after": 0} if rng.random() < 0.8 else {}
        if (job := world.submit(want.resources, priority=1, **system, **want.system)).state == "waiting":
            world.cancel(job)
    want, sizes = random_want(rng, RANKS), sizes_of(world, RANKS)
    candidates = [job for job in world.having("running") if job.submit.ask.preemption]
    sets = (each for size in range(len(candidates) + 1) for each in combinations(candidates, size))
    fewest = next((each for each in sets if fits([want], free_of(world, each), sizes)), None)
    job = world.submit(want.resources, **want.system)
    assert len(evicted(world)) == len(fewest or ())
    world.free(*evicted(world))
    assert (job.state == "running") == (fewest is not None) and not evicted(world)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_requeued_victims_make_no_loop(policy, seed):
    rng, world = random.Random(seed), World(unlike_nodes(), policy=policy)
    for _ in range(25):
        want = random_want(rng, RANKS)
        mode = {"preempt": rng.choice(["hibernate", "pause"])}
        world.submit(want.resources, 100, rng.randint(1, 4), preemptible_after=0, sched=mode, **want.system)
    for _ in range(200):
        if going := [job for job in world.having("running") if job.told[-1:] in (["Hibernate"], ["Evict"])]:
            world.free(going[0])
            going[0].state, going[0].orders, going[0].stopped = "waiting", [], False
            world.tell(going[0].submit)
        elif not world.next_end():
            break
    assert not world.having("waiting") and not world.having("running")


def test_only_strictly_lower_priorities_that_have_run_long_enough_give_way():
    world = World(FOUR)
    old = weak(world, nodes(4), after=100)
    world.submit(nodes(1), priority=1)
    world.advance(200)
    assert not old.orders
    world = World(FOUR)
    old, job = weak(world, nodes(4), after=100), world.submit(nodes(1))
    world.annotate()
    assert job.estimate == START + 100
    world.advance(99)
    assert not old.orders
    world.advance(1)
    assert old.told == ["Evict"] and f"job {job.id}" in old.orders[0].note


def test_of_equal_victims_the_one_that_loses_least_work_goes():
    world = World(FOUR)
    jobs = []
    for _ in range(4):
        jobs.append(weak(world, nodes(1)))
        world.advance(10)
    world.submit(nodes(1))
    assert evicted(world) == jobs[-1:]


def test_the_room_is_kept_even_from_short_backfill_until_the_claimant_is_cancelled():
    world = World(FOUR)
    first, second = weak(world, nodes(2)), weak(world, nodes(1))
    job = world.submit(nodes(4))
    world.free(first)
    short = world.submit(nodes(1), 1)
    world.annotate()
    assert (
        short.state == "waiting" and "1 preempted job" in job.reason and world.why(job).running == [second.id]
    )
    world.cancel(job)
    assert short.state == "running"


def test_what_is_already_being_freed_counts():
    world = World(FOUR)
    big, small = weak(world, nodes(3)), weak(world, nodes(1))
    jobs = [world.submit(nodes(2)), world.submit(nodes(1))]
    world.restart()
    world.advance(1)
    assert evicted(world) == [big] and not small.orders
    world.free(big)
    assert [job.state for job in jobs] == ["running"] * 2


def test_elastic_members_go_first_and_a_minimum_goes_whole():
    world = World(machine(("0-4", "0-7")))
    gang = {"gang": {"name": "a", "min": 2}}
    members = [world.submit(nodes(1), priority=1, preemptible_after=0, sched=gang) for _ in range(4)]
    plain = weak(world, nodes(1))
    world.submit(nodes(1))
    assert evicted(world) == members[3:]
    world.submit(nodes(2))
    assert evicted(world) == [*members[2:], plain]
    world.submit(nodes(1))
    assert evicted(world) == [*members, plain]


def test_a_gang_can_preempt():
    world = World(FOUR)
    old = weak(world, "slot=32/core", "pause")
    jobs = [world.submit("slot/core=5", sched={"gang": {"name": "a", "min": 3}}) for _ in range(3)]
    assert old.told == ["Stop"] and [job.state for job in jobs] == ["running"] * 3


def test_a_paused_job_lends_to_higher_priorities_alone_and_resumes_ahead_of_its_own():
    world = World(GPUS)
    old = weak(world, "slot/[core=8;gpu]", "pause")
    first, peer, second = (
        world.run("slot/core=4"),
        world.submit("slot/core", priority=1),
        world.run("slot/core=4"),
    )
    world.restart()
    world.free(first)
    assert old.told == ["Stop", "Stop"]
    world.free(second)
    assert old.told[2:] == ["Continue"] and peer.state == "waiting" and not world.notes


@pytest.mark.parametrize("limit", [20, 7200])
def test_a_restart_tells_the_lender_from_a_paused_borrower(limit):
    world = World(GPUS)
    lender = weak(world, "slot/core=8", "pause")
    world.advance(1)
    borrower = world.run("slot/core", limit)
    world.tell(e.Pause(borrower.id))
    world.restart()
    world.tell(e.Resume(borrower.id))
    assert (lender.stopped, borrower.stopped) == (True, False)
    world.free(borrower)
    assert not lender.stopped and not world.notes


@pytest.mark.parametrize("clock_jump", [1, -3600])
def test_after_a_restart_a_shared_core_runs_again_only_once_its_other_holder_has_stopped(clock_jump):
    world = World(GPUS)
    lender = weak(world, "slot/core=8", "pause")
    borrower = world.run("slot/core", 20)
    borrower.start += clock_jump
    world.confirms = False
    world.tell(e.Pause(borrower.id))
    world.restart()
    world.tell(e.Resume(borrower.id))
    assert "Continue" not in lender.told + borrower.told
    world.tell(e.Signalled(lender.id, True, True), e.Signalled(borrower.id, True, True))
    assert (lender.told + borrower.told).count("Continue") == 1


def test_freeing_the_lender_leaves_the_borrower_its_cores():
    world = World(GPUS)
    old = weak(world, "slot/core=8", "pause")
    borrower = world.run("slot/core=6")
    world.free(old)
    job = world.submit("slot/core=3")
    assert job.state == "waiting"
    world.free(borrower)
    assert job.state == "running"


def test_lent_cores_are_never_lent_again():
    world = World(GPUS)
    weak(world, "slot/core=8", "pause")
    middle = world.run("slot/core=8", priority=5, preemptible_after=0, sched={"preempt": "pause"})
    top = world.submit("slot/core=8")
    assert middle.told == ["Evict"]
    world.free(middle)
    assert top.state == "running"


def test_a_paused_job_is_continued_before_it_is_cancelled():
    world = World(GPUS)
    old = weak(world, "slot/[core=8;gpu=2]", "pause")
    world.run("slot/core")
    world.submit("slot/[core;gpu]")
    assert old.told == ["Stop", "Continue", "Evict"]


@pytest.mark.parametrize("answered", [True, False])
def test_a_pause_that_fails_or_is_not_confirmed_becomes_a_cancel(answered):
    world = World(GPUS, confirms=False)
    old, job = weak(world, "slot/core=8", "pause"), world.submit("slot/core")
    world.tell(e.Signalled(old.id, True, False)) if answered else world.advance(31)
    assert old.told == ["Stop", "Continue", "Evict"] and job.state == "waiting"
    world.free(old)
    assert job.state == "running"


def test_a_crash_after_the_pause_and_before_the_grant_leaves_nobody_stopped():
    world = World(GPUS, confirms=False)
    old, job = weak(world, "slot/core=8", "pause"), world.submit("slot/core")
    job.state, world.confirms = "cancelled", True
    world.restart()
    assert old.told == ["Stop", "Continue"] and not world.notes


def test_a_nested_instance_is_never_paused():
    world = World(GPUS)
    old = world.offer("slot/core=8", priority=1, preemptible_after=0, sched={"preempt": "pause"})
    old.submit.ask = replace(old.submit.ask, nested=True)
    world.tell(old.submit)
    with pytest.raises(Refused, match="instance of its own"):
        world.tell(e.Pause(old.id))
    world.submit("slot/core")
    assert old.told == ["Evict"]


def test_a_hibernating_job_has_its_grace_time():
    world = World(GPUS)
    old = weak(world, "slot/core=8", "hibernate", sched={"hibernate": {"signal": "TERM", "grace": "2m"}})
    job = world.submit("slot/core")
    world.advance(119)
    world.annotate()
    assert [(order.signal, order.grace) for order in old.orders] == [
        (15, 120)
    ] and job.estimate == START + 120
    world.advance(1)
    assert old.told == ["Hibernate", "Evict"] and "cannot requeue" in old.orders[1].note


def test_a_job_paused_by_hand_lends_to_anyone_and_waits_to_be_resumed():
    world = World(GPUS)
    old, job = world.run("slot/core=8"), world.submit("slot/core")
    world.tell(e.Pause(old.id))
    assert job.state == "running"
    world.tell(e.Resume(old.id))
    assert old.told == ["Stop"]
    world.free(job)
    assert old.told == ["Stop", "Continue"]


def test_a_member_whose_gang_has_ended_loses_its_claim():
    world = World(FOUR)
    gang = {"gang": {"name": "a", "min": 2}}
    members = [world.submit(nodes(1), sched=gang) for _ in range(2)]
    old = weak(world, nodes(2))
    extra = world.submit(nodes(1), sched=gang)
    assert old.told == ["Evict"]
    world.free(*members, old)
    assert extra.state == "waiting"


@pytest.mark.parametrize("policy", POLICIES)
def test_a_job_preempts_when_the_one_ahead_of_it_has_taken_the_free_room(policy):
    world = World(machine(("0-4", "0-7")), policy=policy)
    old, firm = weak(world, nodes(1), duration=9000), world.run(nodes(4))
    first, _ = world.submit(nodes(3), 9000, 20), world.submit(nodes(2), 9000)
    world.free(firm)
    assert first.state == "running" and evicted(world) == [old]
    world = World(FOUR, policy=policy)
    old = weak(world, nodes(2))
    first, second = world.offer(nodes(2)), world.offer(nodes(2))
    world.tell(first.submit, second.submit)
    assert first.state == "running" and evicted(world) == [old]


@pytest.mark.parametrize("system", [{}, {"preemptible_after": 0}])
def test_backfill_does_not_take_room_that_a_job_ahead_can_have_by_preempting(system):
    world = World(machine(("0-4", "0-7")))
    old, firm = weak(world, nodes(1), duration=9000), world.run(nodes(4))
    world.submit(nodes(2), 9000, 20), world.submit(nodes(3), priority=18)
    low = world.submit(nodes(2), 100, 1, **system)
    world.free(firm)
    assert evicted(world) == [old] and low.state == "waiting"


def test_a_short_job_preempts_where_a_long_one_of_its_shape_would_meet_a_reservation():
    world = World(FOUR)
    old = weak(world, nodes(4), duration=500)
    world.tell(e.Reserve("repair", START + 1000, START + 2000, count=4))
    world.submit(nodes(1), 5000)
    assert not old.orders
    short = world.submit(nodes(1), 100)
    assert f"job {short.id}" in old.orders[0].note


@pytest.mark.parametrize(
    ("mode", "limit", "gives_way"), [("cancel", 990, False), ("cancel", 900, True), ("hibernate", 900, False)]
)
def test_nobody_goes_for_a_job_that_would_by_then_meet_a_reservation(mode, limit, gives_way):
    world = World(FOUR)
    old = weak(world, nodes(4), mode, sched={"hibernate": {"grace": 300}}, duration=500)
    world.tell(e.Reserve("repair", START + 1000, START + 2000, count=4))
    world.submit(nodes(1), limit)
    assert bool(old.orders) == gives_way


def test_what_a_victim_of_higher_priority_leaves_over_counts():
    world = World(FOUR)
    big, _ = world.run(nodes(3), priority=10, preemptible_after=0), weak(world, nodes(1))
    jobs = [world.submit(nodes(2)), world.submit(nodes(1), priority=5)]
    assert evicted(world) == [big]
    world.free(big)
    assert [job.state for job in jobs] == ["running"] * 2


@pytest.mark.parametrize("stuck", [False, True])
def test_a_job_that_frees_node_by_node_is_waited_for_but_not_for_long(stuck):
    world = World(FOUR)
    ending, old = world.run(nodes(2)), weak(world, nodes(2))
    world.free_part(ending, [0])
    job = world.submit(nodes(2))
    world.split()
    world.advance(59)
    assert not old.orders
    world.advance(1) if stuck else world.free(ending)
    assert (evicted(world), job.state) == (([old], "waiting") if stuck else ([], "running"))


def test_after_a_restart_the_claimant_has_a_moment_to_be_asked_for_again():
    world = World(FOUR)
    first, second = weak(world, nodes(2)), weak(world, nodes(2))
    low, job = world.submit(nodes(1), priority=1), world.submit(nodes(4))
    world.free(first)
    job.state = "not asked for yet"
    world.restart()
    job.state = "waiting"
    world.tell(job.submit)
    world.advance(1)
    world.free(second)
    assert (job.state, low.state) == ("running", "waiting")


def weak_gang(world, name, least, shapes, mode="cancel"):
    sched = {"preempt": mode, "gang": {"name": name, "min": least}}
    return [world.submit(shape, priority=1, preemptible_after=0, sched=sched) for shape in shapes]


def test_any_member_can_be_the_one_above_the_minimum():
    world = World(GPUS)
    members = weak_gang(world, "a", 2, ["slot/[core;gpu=2]", "slot/core", "slot/core"])
    world.submit("slot/[core;gpu]")
    assert evicted(world) == members[:1]


def test_the_members_that_go_with_a_minimum_spare_other_victims():
    world = World(machine(("0-6", "0-7")))
    small = weak_gang(world, "a", 2, [nodes(1)] * 3)
    world.advance(10)
    weak_gang(world, "b", 3, [nodes(1)] * 4)
    world.submit(nodes(3))
    assert evicted(world) == small


def test_a_gang_goes_whole_when_one_member_cannot_be_paused():
    world = World(FOUR, confirms=False)
    members = weak_gang(world, "a", 4, [nodes(1)] * 4, "pause")
    world.submit(nodes(1))
    world.tell(*(e.Signalled(job.id, True, job is not members[2]) for job in members))
    assert [job.told for job in members] == [["Stop", "Continue", "Evict"]] * 4


def test_a_paused_gang_stays_paused_whole_through_a_restart():
    world = World(FOUR)
    members = weak_gang(world, "a", 4, [nodes(1)] * 4, "pause")
    job = world.run(nodes(1))
    world.restart()
    assert all(member.stopped for member in members)
    world.free(job)
    assert not any(member.stopped for member in members)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("mode", "after", "wait"), [("cancel", 0, 0), ("pause", 0, 0), ("cancel", 50, 50)])
def test_the_estimate_behind_a_claimant_is_its_end(policy, mode, after, wait):
    world = World(FOUR, policy=policy)
    weak(world, nodes(4), mode, after, duration=100)
    world.submit(nodes(4), 1000)
    behind = world.submit(nodes(4), priority=1)
    world.annotate()
    assert behind.estimate == world.why(behind).t_estimate == START + wait + 1000


@pytest.mark.parametrize("policy", ["easy", "sjbf", "swift"])
@pytest.mark.parametrize(("after", "firm_limit"), [(500, 100), (0, 500)])
def test_a_head_is_reserved_for_when_it_can_preempt(policy, after, firm_limit):
    world = World(FOUR, policy=policy)
    old, firm = weak(world, nodes(2), after=after, duration=9000), world.run(nodes(1), firm_limit)
    head, long = world.submit(nodes(4), priority=20), world.submit(nodes(1), 1000)
    world.annotate()
    assert long.state == "waiting" and head.estimate == START + 500
    assert sorted(world.why(head).running) == [old.id, firm.id]
    world.free(world.run(nodes(1), world.why(long).longest.duration))
    world.next_end()
    world.advance(START + 500 - world.now)
    world.free(*evicted(world))
    assert head.start == START + 500


def test_a_head_does_not_count_on_a_member_that_its_gang_will_need_by_then():
    world = World(FOUR)
    sched = {"gang": {"name": "a", "min": 2}}
    world.submit(nodes(1), 100, 1, sched=sched), world.submit(nodes(1), 5000, 1, sched=sched)
    world.run(nodes(2), 5000, 1, preemptible_after=200, sched=sched)
    head = world.submit(nodes(3))
    world.annotate()
    assert head.estimate == START + 5000


def test_the_end_of_a_floor_lets_a_job_preempt():
    world = World(FOUR)
    world.run(nodes(1), sched={"gang": {"name": "a", "min": 1, "floor": {"cores": 16}}})
    old = weak(world, nodes(2))
    world.submit(nodes(3))
    assert not old.orders
    world.advance(60)
    assert old.told == ["Evict"]


def fill_with_jobs_and_gangs(rng, world, after, names=("", "", "a", "b")):
    for _ in range(12):
        want, name = random_want(rng, RANKS, cores=2, gpus=1), rng.choice(names)
        system = {"sched": {"gang": {"name": name, "min": 2 if name == "a" else 1}}} if name else {}
        if rng.random() < 0.85:
            system["preemptible_after"] = rng.choice(after)
        world.submit(want.resources, rng.choice([100, 700, 5000]), 1, **system, **want.system)
        world.advance(1)
    for job in world.having("waiting"):
        world.cancel(job)


@pytest.mark.parametrize("seed", range(5 * SEEDS))
def test_no_gang_is_left_short_and_no_member_goes_needlessly(seed):
    rng, world = random.Random(seed), World(unlike_nodes())
    fill_with_jobs_and_gangs(rng, world, [0])
    want, sizes = random_want(rng, RANKS), sizes_of(world, RANKS)
    world.submit(want.resources, **want.system)
    gone = set(evicted(world))
    for job in gone:
        gang = job.submit.ask.gang
        members = {each for each in world.having("running") if gang and each.submit.ask.gang == gang}
        staying = len(members - gone)
        assert not staying or staying >= gang.min
        spared = members if gang and staying + 1 < gang.min else {job}
        assert not fits([want], free_of(world, gone - spared), sizes)


@pytest.mark.parametrize("policy", ["easy", "sjbf"])
@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_backfill_never_delays_a_head_that_will_preempt(policy, seed):
    rng, world = random.Random(seed), World(unlike_nodes(), policy=policy)
    fill_with_jobs_and_gangs(rng, world, [0, 200, 400], names=[""])
    want = random_want(rng, RANKS)
    head = world.submit(want.resources, 100, 20, **want.system)
    world.annotate()
    while head.state == "waiting":
        assert world.now <= head.estimate + 20
        want = random_want(rng, RANKS, cores=2, gpus=1)
        world.submit(want.resources, rng.choice([100, 300, 3000]), rng.choice([1, 5]), **want.system)
        world.advance(20)
        world.free(*(job for job in world.having("running") if job.orders or job.expiration <= world.now))

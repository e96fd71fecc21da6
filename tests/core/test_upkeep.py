"""Maintenance, housekeeping, jobs that others have placed, and what is learned."""

import pytest
from pyroaring import BitMap

from fluxsched.core import POLICIES, AccountSettings, JobState, Refused, events, status
from fluxsched.core.model.changes import Released
from fluxsched.core.model.job_state import TRANSITIONS
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.resource_set import Entry
from tests.core.world import START, World, jobspec, machine, nodes

FOUR = machine(("0-3", "0-7"))


def test_every_state_can_be_reached_and_has_its_transitions():
    assert set(TRANSITIONS) == set(JobState) == set().union(*TRANSITIONS.values())


def test_a_window_can_be_forced_over_running_jobs():
    world = World(FOUR)
    endless, brief = world.run(nodes(1), 0), world.run(nodes(1), 50)
    window = events.Reserve("repair", START + 100, START + 200, BitMap(range(4)))
    with pytest.raises(Refused, match=f"job {endless.id}.*--force"):
        world.tell(window)
    window.force = True
    world.tell(window)
    assert status.overrunning(world.core, world.core.reservations["repair"]) == [endless.id]
    assert world.submit(nodes(1), 150).state == "waiting"
    assert endless.told == brief.told == []


def test_a_reservation_by_count_replaces_its_lost_nodes_even_after_a_restart():
    world = World(FOUR)
    world.run(nodes(1), 9000, constraints={"ranks": ["2"]})
    world.tell(events.Reserve("course", START + 100, START + 200, count=2, users=(7,)))
    world.restart()
    taken = []
    for lost in "0", "1", "2":
        world.update(down=lost)
        taken.append(list(world.core.reservations["course"].ranks))
    world.update(up="0")
    assert taken == [[1, 3], [2, 3], [2, 3]]  # the idle node first, then the busy one, and then none is left
    assert world.notes["reservation/course"]["ranks"] == "0,3"


def test_a_paused_job_is_not_pushed_into_a_window():
    world = World(FOUR)
    job = world.run(nodes(1), 100)
    world.tell(events.Reserve("repair", START + 120, START + 200, BitMap(job.ranks)), events.Pause(job.id))
    world.advance(50)
    world.tell(events.Resume(job.id), events.Expire(job.id, START + 150, clamp=True))
    assert world.core.running[job.id].expiration == START + 120
    world.tell(events.Pause(job.id))
    world.advance(80)
    world.tell(events.Resume(job.id))
    assert job.stopped and "once the reservation 'repair' is over" in status.running_reason(
        world.core, job.id
    )
    world.advance(70)
    assert not job.stopped


def test_a_preempted_job_stays_paused_until_a_window_is_over():
    world = World(FOUR)
    victim = world.run(nodes(4), 0, preemptible_after=0, sched={"preempt": "pause"})
    urgent = world.run(nodes(4), 100, priority=31)
    world.tell(events.Reserve("repair", START + 10, START + 200, BitMap([0]), force=True))
    world.advance(100)
    world.free(urgent)
    assert victim.stopped
    world.advance(100)
    assert not victim.stopped


@pytest.mark.parametrize("policy", POLICIES)
def test_a_job_in_housekeeping_is_expected_to_free_soon(policy):
    world = World(FOUR, policy=policy)
    done, head = world.run(nodes(3), 9000), world.submit(nodes(4), priority=17)
    world.tell(events.Ending(done.id))
    world.annotate()
    assert head.estimate == START + 60
    assert world.submit(nodes(1), 3600).state == "waiting"


def foreign(job, ranks, cores, **more):
    ask = parse_jobspec(jobspec("slot/core", 0))
    return events.Restore(job, ask, 0, 16, START, [Entry(BitMap(ranks), cores, 0)], START, 0.0, **more)


def test_a_job_that_somebody_else_placed_takes_room_that_was_kept():
    world = World(FOUR)
    victim = world.run(nodes(4), preemptible_after=0)
    nominee = world.submit(nodes(4), priority=31)
    world.free_part(victim, [0])
    world.tell(foreign(900, [0], 1))
    world.free(victim)
    assert nominee.state == "waiting"
    world.tell(events.Free(900))
    assert nominee.state == "running"


@pytest.mark.parametrize("policy", ["easy", "sjbf", "conservative", "hybrid"])
def test_no_plan_counts_on_the_end_of_a_permanent_job(policy):
    world = World(FOUR, policy=policy)
    world.tell(foreign(900, range(4), 1, permanent=True))
    head = world.submit(nodes(1), 0)
    world.run("slot/core=7", 0)
    world.annotate()
    assert (head.state, head.estimate) == ("waiting", None)


@pytest.mark.parametrize("gang", [{}, {"gang": {"name": "g", "min": 1, "timeout": 0}}])
def test_where_nodes_can_join_a_job_waits_for_one_that_fits(gang):
    small = machine(("0", "0-1"))
    small.growing = True
    world = World(small)
    job = world.submit("slot/core=4", sched=gang)
    world.advance(100)
    world.annotate()
    assert job.state == "waiting" and "4 cores" in job.reason
    world.run("slot/core")
    world.up.add(1)
    world.tell(events.AddNodes(machine(("1", "0-7"))))
    assert job.ranks == [1]


def test_what_swift_has_learned_survives_a_restart():
    world = World(FOUR, policy="swift")
    for user, runs in [(1, 3000), (2, 20)] * 3:
        job = world.run(nodes(4), user=user)
        world.advance(runs)
        world.free(job)
    world.restart()
    first = world.run(nodes(4))
    slow, quick = world.submit(nodes(4), user=1), world.submit(nodes(4), user=2)
    world.free(first)
    assert (slow.state, quick.state) == ("waiting", "running")


def test_a_floor_is_not_kept_on_cores_that_a_paused_job_lends():
    world = World(machine(("0", "0-7")), accounts=AccountSettings(caps=(("cores", 8000),)))
    victim = world.run("slot/core=8", preemptible_after=0, sched={"preempt": "pause"})
    terms = {"name": "g", "min": 1, "floor": {"cores": 4}}
    member = world.submit("slot/core=2", priority=31, sched={"gang": terms})
    assert victim.stopped and member.state == "running"
    world.free(member)
    assert not victim.stopped
    assert world.submit("slot/core", user=2).state == "waiting"


def test_a_new_time_limit_wakes_no_more_jobs_after_a_snapshot_than_before():
    world = World(FOUR, policy="conservative")
    job, _ = world.run("slot/core=4", 500), world.run(nodes(3), 600)
    assert world.submit(nodes(2)).state == world.submit("slot/core=5").state == "waiting"
    world.split()
    released = []
    world.twin.state.changes.subscribe(released.append, Released)
    world.tell(events.Expire(job.id, START + 400))
    assert released == []


def test_pools_that_outlive_a_snapshot_still_find_their_jobs():
    world = World(machine(("0-39", "0-7")))
    first = [world.run(nodes(1), constraints={"ranks": [str(rank)]}) for rank in range(40)]
    second = [world.submit(nodes(1), constraints={"ranks": [str(rank)]}) for rank in range(4, 40)]
    world.split()
    assert len(world.core.state.pending.pools.all) == 36
    late = world.submit(nodes(1), constraints={"ranks": ["0-1"]})
    for job in first:
        world.free(job)
    assert [job.ranks for job in [late, *second]] == [[0], *([rank] for rank in range(4, 40))]

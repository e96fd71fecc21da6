import random
from itertools import combinations

import pytest

from fluxsched.core.model import events as e
from fluxsched.core.model.settings import POLICIES
from tests.core.brute_force import fits, free_of, random_want, sizes_of
from tests.core.test_state_machine import RANKS, SEEDS, unlike_nodes
from tests.core.world import World, machine, nodes

FOUR = machine(("0-3", "0-7"))
SPARK = {"roles": {"driver": {"min": 1, "max": 1}, "executor": {"min": 2, "max": 3}}}


def member(world, name, shape=None, terms=None, **keys):
    gang = {"name": name} | (terms or {})
    return world.submit(shape or nodes(1), sched={"gang": gang}, **keys)


def states(jobs):
    return [job.state for job in jobs]


@pytest.mark.parametrize("seed", range(20 * SEEDS))
def test_unlike_members_agree_with_brute_force(seed):
    rng, world = random.Random(seed), World(unlike_nodes())
    for _ in range(rng.randint(0, 3)):
        if (
            job := world.submit(
                f"slot/core={rng.randint(1, 3)}", constraints={"ranks": [str(rng.choice(RANKS))]}
            )
        ).state == "waiting":
            world.cancel(job)
    wants = [random_want(rng, RANKS, cores=3, gpus=1) for _ in range(rng.randint(1, 3))]
    wants += [rng.choice(wants) for _ in range(rng.randint(1, 2))]
    least = len(wants) - rng.choice([0, 0, 1])
    sizes, free = sizes_of(world, RANKS), free_of(world)
    jobs = [
        world.offer(want.resources, sched={"gang": {"name": "a", "min": least}}, **want.system)
        for want in wants
    ]
    world.tell(*(job.submit for job in jobs))
    world.advance(2)
    choices = list(combinations(wants, least))
    assert (states(jobs).count("running") >= least) == any(fits(each, free, sizes) for each in choices)
    assert (set(states(jobs)) == {"denied"}) == (not any(fits(each, sizes, sizes) for each in choices))
    for job, want in zip(jobs, wants, strict=True):
        if job.state == "running":
            assert want.ranks is None or set(job.ranks) <= want.ranks
            assert want.exclusive or len(job.ids("core")) == want.count * want.cores
            assert not (want.distinct or want.exclusive) or len(job.ranks) == want.count


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_interleaved_gangs_and_outages_never_start_in_part_or_deadlock(policy, seed):
    rng, world = random.Random(seed), World(unlike_nodes(), policy=policy)
    sizes = {name: rng.randint(2, 3) for name in "abcdefgh"}
    arrivals = [name for name, size in sizes.items() for _ in range(size)]
    rng.shuffle(arrivals)
    gangs = {name: [] for name in sizes}
    for name in arrivals:
        want = random_want(rng, RANKS, cores=2, gpus=1)._replace(ranks=None, exclusive=False)
        gangs[name].append(
            member(world, name, want.resources, {"min": sizes[name], "timeout": 0}, duration=100)
        )
        if rng.random() < 0.3:
            world.update(**{rng.choice(["up", "down"]): str(rng.choice(RANKS))})
        if rng.random() < 0.1:
            rng.choice([world.restart, world.next_end])()
    world.update(up="0-4")
    while world.next_end():
        pass
    for jobs in gangs.values():
        assert set(states(jobs)) == {"denied"} or any(set(jobs) <= set(batch) for batch in world.batches)


def test_a_gang_that_is_short_again_holds_nothing_and_its_timeout_begins_anew():
    world = World(FOUR)
    world.run(nodes(2), 500)
    jobs = [member(world, "a", terms={"min": 3}) for _ in range(3)]
    small = world.submit(nodes(2), 9000)
    world.advance(100)
    assert states([*jobs, small]) == ["waiting"] * 4
    world.cancel(jobs[0])
    assert small.state == "running"
    world.advance(59)
    assert states(jobs[1:]) == ["waiting"] * 2
    world.advance(2)
    assert states(jobs[1:]) == ["denied"] * 2 and "did not assemble within 1m: it has 2 of 3" in jobs[1].note


def test_gangs_of_two_users_with_one_name_are_two_gangs():
    world = World(FOUR)
    assert states([member(world, 7, terms={"min": 2}, user=user) for user in (1, 2)]) == ["waiting"] * 2


def test_an_impossible_member_takes_its_gang_with_it():
    world = World(FOUR)
    jobs = [member(world, "a", shape, {"min": 3}) for shape in (nodes(1), nodes(5), nodes(1))]
    world.advance(1)
    assert states(jobs) == ["denied"] * 3 and all("5 whole nodes" in job.note for job in jobs)


def test_a_search_that_reaches_its_bound_waits_and_is_not_denied():
    world = World(machine(("0-2", "0-6")), search_steps=2)
    jobs = [member(world, "a", f"slot/core={cores}", {"min": 4}) for cores in (5, 5, 5, 3)]
    assert states(jobs) == ["waiting"] * 4


def test_roles_have_their_own_minimum_and_maximum():
    world = World(machine(("0-7", "0-7")))
    executors = [member(world, "s", terms=SPARK | {"role": "executor"}) for _ in range(4)]
    assert states(executors) == ["waiting"] * 4
    member(world, "s", "slot/core", SPARK | {"role": "driver"})
    assert states(executors) == ["running"] * 3 + ["waiting"]
    world.free(executors[0])
    assert executors[3].state == "running"


def test_a_floor_is_kept_for_members_to_come_so_that_drivers_cannot_fill_the_machine():
    world = World(FOUR)
    terms = {"min": 1, "floor": {"cores": 20}}
    first, second = (member(world, name, "slot/core=4", terms) for name in "ab")
    world.restart()
    other = world.submit("slot=13/core", 10)
    assert states([first, second, other]) == ["running", "waiting", "waiting"]
    executors = [member(world, "a", "slot/core=4", terms) for _ in range(4)]
    assert states(executors) == ["running"] * 4 and not world.notes
    world.free(first, *executors)
    assert second.state == "running"
    world.advance(61)
    assert other.state == "running" and not world.notes


def test_a_floor_beyond_the_machine_is_denied():
    job = member(World(FOUR), "a", "slot/core", {"min": 1, "floor": {"cores": 33}})
    assert job.state == "denied" and "floor of 33 cores" in job.note


def test_a_gang_prefers_or_requires_one_rack_and_grows_near_its_siblings():
    world = World(machine(("0-8", "0-3"), levels={"rack": ["0-1", "2-5", "6-8"]}))
    jobs = [member(world, "a", shape, {"min": 2, "within": "rack"}) for shape in (nodes(2), "slot/core=3")]
    assert [job.ranks for job in jobs] == [[6, 7], [8]]
    assert member(world, "a", nodes(1), {"min": 2, "within": "rack"}).state == "waiting"
    jobs = [member(world, "b", shape, {"min": 2}) for shape in (nodes(2), "slot/core=3", nodes(1))]
    assert [job.ranks for job in jobs] == [[2, 3], [4], [5]]


def test_the_replacement_of_a_lost_member_goes_first():
    world = World(FOUR)
    jobs = [member(world, "a", terms={"min": 2}) for _ in range(3)]
    other = world.run(nodes(1))
    earlier = world.submit(nodes(1))
    world.update(down=str(jobs[2].ranks[0]))
    world.free(jobs[2])
    replacement = member(world, "a", terms={"min": 2})
    world.free(other)
    assert states([earlier, replacement]) == ["waiting", "running"]


def test_a_crash_between_the_grants_of_one_batch_is_mended_first():
    world = World(FOUR)
    jobs = [member(world, "a", terms={"min": 4}) for _ in range(4)]
    rival = world.submit(nodes(2), priority=99)
    for job in jobs[2:]:
        job.state = "unsent"
    world.restart()
    for job in jobs[2:]:
        job.state = "waiting"
    world.tell(*(job.submit for job in jobs[2:]))
    world.advance(1)
    assert states([*jobs, rival]) == ["running"] * 4 + ["waiting"]


def test_a_shrink_denies_a_waiting_gang_that_no_longer_fits():
    world = World(FOUR)
    world.run(nodes(1))
    jobs = [member(world, "a", terms={"min": 4}) for _ in range(4)]
    world.tell(e.Prioritize([(jobs[2].id, 99)]))
    world.update(down="3", shrink="3")
    assert states(jobs) == ["denied"] * 4


@pytest.mark.parametrize("policy", ["fcfs", "easy", "sjbf"])
def test_members_above_the_minimum_keep_their_place_in_line(policy):
    world = World(machine(("0-3", "0-7")), policy=policy)
    old = world.run(nodes(4), 1000)
    members = [world.submit(nodes(1), 500, sched={"gang": {"name": "a", "min": 2}}) for _ in range(4)]
    later = world.submit(nodes(2))
    world.annotate()
    assert [job.estimate - old.expiration for job in (*members, later)] == [0, 0, 0, 0, 500]
    world.free(old)
    assert world.batches[-1] == members

"""Work that takes many turns, while the clock moves and events come in between."""

import random

import pytest

from fluxsched.core import (
    POLICIES,
    AccountSettings,
    Annotator,
    Core,
    Grant,
    Settings,
    events,
    explain_wait,
    upcoming,
)
from fluxsched.core.engine import core as engine
from fluxsched.core.planning import agenda
from tests.core.test_planning import churn
from tests.core.test_state_machine import SEEDS, drain, random_step, random_submission, unlike_nodes
from tests.core.world import World, machine, nodes

FOUR = machine(("0-3", "0-7"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_event_may_come_between_two_slices_of_a_query(seed):
    rng = random.Random(seed)
    world = World(unlike_nodes(levels={"rack": ["0,3", "1-2,4"]}), policy=POLICIES[seed % len(POLICIES)])
    slices = 0
    for _ in range(3):
        while len(world.having("waiting")) < 12:
            random_submission(rng, world)
        core = world.core
        job = core.waiting.get(rng.choice(world.having("waiting")).id)
        queries = [explain_wait(core, job, world.now), upcoming(core, world.now), core.check_in_slices()]
        for query in [*queries, Annotator(core).front(world.now)]:
            epoch = core.epoch
            for notes in query:
                world.take(notes or [])
                slices += 1
                if rng.random() < 0.1:
                    random_step(rng, world)
                if world.core is not core or core.epoch != epoch:
                    break
    assert slices > 5
    drain(world)


def turns(world, tick, most):
    """Each turn comes later than the last, as in a daemon. Gives the jobs that each granted."""
    for _ in range(most):
        world.now += tick
        yield [each.id for each in world.core.decide(world.now) if isinstance(each, Grant)]


@pytest.mark.parametrize("policy", ["conservative", "hybrid"])
def test_promises_are_mended_and_kept_while_the_clock_moves(monkeypatch, policy):
    world = World(FOUR, policy=policy)
    world.tell(events.Reserve("repair", world.now, world.now + 4, count=4))
    world.tell(*(world.offer(shape, 900).submit for shape in [nodes(1), "slot/core"] * 40))
    monkeypatch.setattr(engine, "_TURN_STEPS", 40)
    world.now += 4
    assert sum(map(len, turns(world, 0.001, 200))) >= 4
    assert world.core.wake_at > world.now


def test_jobs_start_early_even_if_mending_never_gets_through(monkeypatch):
    world = World(FOUR, policy="conservative")
    first = world.run(nodes(4), 9000)
    world.tell(*(world.offer(shape, 900).submit for shape in [nodes(1), "slot/core"] * 40))
    monkeypatch.setattr(engine, "_TURN_STEPS", 40)
    world.core.apply(events.Free(first.id), world.now)
    started = []
    for turn, granted in enumerate(turns(world, 0.001, 20)):
        started += granted
        world.core.apply(events.Prioritize([(81, 15 - turn % 2)]), world.now)
    assert started


def test_a_reload_refiles_a_deep_queue_in_slices_and_grants_meanwhile(monkeypatch):
    world = World(FOUR)
    first = world.run(nodes(4))
    world.tell(*(world.offer(nodes(4), 9000 - at).submit for at in range(300)))
    monkeypatch.setattr(engine, "_TURN_STEPS", 40)
    world.core.apply(events.Configure(Settings(policy="swift")), world.now)
    world.core.apply(events.Free(first.id), world.now)
    ((second,),) = turns(world, 0, 1)
    assert not world.core.at_rest
    first.state, world.jobs[second].state = "done", "running"
    world.settle()
    assert world.core.at_rest
    world.free(world.jobs[second])
    assert [job.id for job in world.having("running")] == [301]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_snapshot_is_of_its_moment_whenever_its_jobs_are_read(seed):
    rng = random.Random(seed)
    world = World(
        FOUR, policy=rng.choice(["easy", "swift"]), accounts=AccountSettings(fair_share=seed % 2 == 1)
    )
    wishes = [(nodes(rng.randint(3, 4)), rng.randint(1, 9999)) for _ in range(600)]
    world.tell(*(world.offer(*wish, user=rng.randrange(9)).submit for wish in wishes))
    expected = world.core.snapshot()
    _, lists = world.core.checkpoint()
    read = []
    for at, record in enumerate(lists["waiting"]):
        read.append(record)
        if at % 40 == 0:
            job = rng.choice(world.having("waiting"))
            world.tell(
                events.Prioritize([(job.id, 99)]), events.Cancel(rng.choice(world.having("waiting")).id)
            )
            world.next_end()
        if at == 100:
            world.tell(events.Configure(Settings(policy=rng.choice(["sjbf", "swift"]))))
    assert sorted(read, key=lambda each: each.id) == sorted(expected.waiting, key=lambda each: each.id)
    assert (list(lists["running"]), list(lists["tenures"])) == (expected.running, expected.tenures)
    assert Core.from_snapshot(world.core.snapshot()).waiting.size == len(world.having("waiting"))


@pytest.mark.parametrize("policy", ["easy", "fcfs", "hybrid"])
@pytest.mark.parametrize("seed", range(4))
def test_waking_classes_one_at_a_time_starts_the_same_jobs(monkeypatch, policy, seed):
    def starts(many):
        monkeypatch.setattr(agenda, "_MANY_CLASSES", many)
        rng, world = random.Random(seed), World(unlike_nodes(), policy=policy, reservation_depth=2)
        for _ in range(80):
            churn(rng, world, "any")
        return [(job.start, job.lite) for job in world.jobs.values()]

    assert starts(0) == starts(10**6)

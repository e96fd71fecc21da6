"""`why` and `plan` tell of one moment, do no more than was asked, and end on time."""

import random
from itertools import count
from types import SimpleNamespace

import pytest
from pyroaring import BitMap

from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.server import scheduler_methods
from fluxsched.core import POLICIES, Settings, StartPredictor, events, explain_wait, finish, upcoming
from fluxsched.core.timeline.calendar import Calendar, Reservation
from fluxsched.daemon.job_managers.interface import JobManager
from tests.core.world import World, machine, nodes


def crowded(policy="easy", depth=60):
    world = World(machine(("0-3", "0-7")), policy=policy)
    world.run(nodes(4), 100)
    world.tell(events.Reserve("repair", world.now + 500, world.now + 900, BitMap([0, 1])))
    world.tell(*(world.offer(nodes(3 + at % 2), 100 + at).submit for at in range(depth)))
    return world


def starts(rows):
    return [(each.job.id, each.start) for each in rows]


def disturbed(work, disturb):
    """The result of the work, with a disturbance after each slice, and how many there were."""
    for step in count(1):
        try:
            next(work)
        except StopIteration as done:
            return done.value, step - 1
        disturb(step)


@pytest.mark.parametrize("seed", range(10))
def test_a_frozen_calendar_answers_as_it_did_whatever_is_added_or_removed(seed):
    rng, live, frozen = random.Random(seed), Calendar(), []

    def answers(calendar):
        return [
            (
                calendar.during(start, end),
                calendar.allow(BitMap(range(4)), start, end, user),
                calendar.next_gain(start, end, user),
                calendar.last_start(start, end, user),
                calendar.next_change(start),
            )
            for start, end in [(0, 1), (1, 3), (2, 3), (3, 99)]
            for user in (None, 7)
        ]

    for _ in range(60):
        if (name := rng.choice("abcde")) in live.reservations:
            live.remove(live.reservations[name])
        else:
            start, ranks = rng.randrange(4), BitMap([rng.randrange(4)])
            live.add(Reservation(name, start, start + rng.randint(1, 2), ranks, rng.choice([(), (7,)])))
        frozen.append((live.frozen(), answers(live)))
    for calendar, expected in frozen:
        assert answers(calendar) == expected


@pytest.mark.parametrize("policy", POLICIES)
def test_reservations_reloads_and_snapshots_do_not_disturb_an_answer(policy):
    world = crowded(policy)
    core, now, epoch = world.core, world.now, world.core.epoch

    def disturb(step):
        if "repair" in core.reservations:
            core.apply(events.Unreserve("repair"), now)
        core.apply(events.Reserve(f"r{step}", now + 999 + step, now + 1000 + step, BitMap([3])), now)
        core.apply(events.Configure(Settings(policy=["swift", "fcfs"][step % 2])), now)
        world.settle()
        core.snapshot()

    last = core.waiting.get(max(world.jobs))
    plan, why = upcoming(core, now), explain_wait(core, last, now)
    expected = starts(finish(upcoming(core, now))[0]), finish(explain_wait(core, last, now))
    next(plan), next(why)
    (rows, partial), steps = disturbed(plan, disturb)
    disturb(steps + 1)
    assert (starts(rows), finish(why)) == expected
    assert len(rows) == 60 and not partial and core.epoch == epoch


def test_a_short_plan_is_the_top_of_the_long_one_for_a_part_of_the_work():
    world = crowded()
    (whole, _), slices = disturbed(upcoming(world.core, world.now), lambda _: None)
    (top, partial), fewer = disturbed(upcoming(world.core, world.now, 5), lambda _: None)
    assert starts(top) == starts(whole[:5]) and not partial
    assert fewer < slices / 4


@pytest.mark.parametrize("told", [False, True])
def test_a_late_plan_has_its_first_starts_and_else_the_last_that_were_told(told):
    world = crowded()
    whole = starts(finish(upcoming(world.core, world.now))[0])
    if told:
        world.annotate()
    slices = count()
    rows, partial = finish(upcoming(world.core, world.now, None, lambda: next(slices) > 20))
    assert partial and starts(rows[:5]) == whole[:5]
    assert starts(rows)[-1] == (whole[-1] if told else (whole[-1][0], None))


def test_a_late_why_still_has_the_reason_and_the_nodes():
    world = crowded()
    world.annotate()
    job = world.core.waiting.get(max(world.jobs))
    whole = finish(explain_wait(world.core, job, world.now))
    late = finish(explain_wait(world.core, job, world.now, lambda: True))
    assert late.partial and not whole.partial
    assert (late.reason, late.nodes, late.t_estimate) == (whole.reason, whole.nodes, whole.t_estimate)


@pytest.mark.parametrize("method", [wire.WHY, wire.PLAN])
def test_an_answer_comes_while_the_hardware_keeps_changing(monkeypatch, method):
    world, ticks = crowded(), count(step=0.01)  # each look at the clock takes a while
    clock = SimpleNamespace(time=lambda: world.now, monotonic=ticks.__next__, perf_counter=ticks.__next__)
    monkeypatch.setattr(scheduler_methods, "time", clock)
    scheduler = SimpleNamespace(core=world.core, predictor=StartPredictor())
    handlers = scheduler_methods.SchedulerMethods(scheduler, JobManager(None)).handlers()
    wish = wire.AnyJob(max(world.jobs)) if method is wire.WHY else wire.PlanWish()

    def change(step):
        world.tell(events.Update(**{["property_add", "property_remove"][step % 2]: {"x": BitMap([0])}}))

    epoch = world.core.epoch
    answer, changes = disturbed(handlers[method](None, wish).__await__(), change)
    assert answer.partial and changes and world.core.epoch > epoch

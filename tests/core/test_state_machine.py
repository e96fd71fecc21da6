"""Random events of every kind. World checks each decision, and the core's own invariants after each."""

import os
import random
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.model import events as e
from fluxsched.core.model.decisions import Refused
from fluxsched.core.model.settings import POLICIES, QueueSpec, Settings
from fluxsched.formats.constraint import Constraint
from tests.core.brute_force import Want, fits, free_of, random_want, sizes_of
from tests.core.world import World, machine, nodes, tree

SEEDS = int(os.environ.get("FLUXSCHED_SEEDS", "12"))
RANKS = list(range(5))


def unlike_nodes(**keys):
    return machine(("0-1", "0-3", "0-1"), ("2", "0-5", "0"), ("3-4", "0-2"), **keys)


wants = st.builds(
    Want,
    st.integers(1, 5),
    st.integers(1, 6),
    st.sampled_from([0, 0, 1, 2]),
    st.booleans(),
    st.sampled_from([False, False, True]),
    st.none() | st.frozensets(st.sampled_from(RANKS), min_size=1),
)


class Scheduling(RuleBasedStateMachine):
    @initialize(policy=st.sampled_from(POLICIES))
    def start(self, policy):
        self.world = World(unlike_nodes(), policy=policy)
        self.wants = {}

    def possible(self, parts):
        sizes = sizes_of(self.world, self.world.core.cluster.present)
        return fits(parts, sizes, sizes)

    @rule(
        parts=st.lists(wants, min_size=1, max_size=2),
        duration=st.sampled_from([0, 10, 100]),
        priority=st.integers(1, 2),
    )
    def submit(self, parts, duration, priority):
        world = self.world
        parts = [part._replace(ranks=parts[0].ranks) for part in parts]
        alone = not world.having("waiting")
        fits_now = fits(parts, free_of(world), sizes_of(world, world.up))
        job = world.submit(
            [each for part in parts for each in part.resources], duration, priority, **parts[0].system
        )
        self.wants[job.id] = parts
        assert (job.state == "denied") == (not self.possible(parts))
        if alone or not fits_now:
            assert (job.state == "running") == fits_now
        if job.state == "running" and not any(part.exclusive for part in parts):
            assert len(job.ids("core")) == sum(part.count * part.cores for part in parts)
            assert len(job.ids("gpu")) == sum(part.count * part.gpus for part in parts)

    @precondition(lambda self: self.world.having("running"))
    @rule(data=st.data(), partly=st.booleans())
    def free(self, data, partly):
        job = data.draw(st.sampled_from(self.world.having("running")))
        self.world.free_part(job, job.ranks[:1]) if partly else self.world.free(job)

    @precondition(lambda self: self.world.having("waiting"))
    @rule(data=st.data())
    def cancel(self, data):
        job = data.draw(st.sampled_from(self.world.having("waiting")))
        self.world.cancel(job)
        assert job.state == "cancelled"

    @rule(rank=st.sampled_from(RANKS), change=st.sampled_from(["up", "up", "down", "down", "shrink"]))
    def update(self, rank, change):
        before = self.world.having("waiting")
        self.world.update(**{change: str(rank)})
        for job in before:
            assert (job.state == "denied") == (not self.possible(self.wants[job.id]))

    @rule(seconds=st.sampled_from([1, 50, 200]))
    def wait(self, seconds):
        self.world.advance(seconds)

    @rule()
    def restart(self):
        self.world.restart()

    def teardown(self):
        if hasattr(self, "world"):
            drain(self.world)


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(
    max_examples=60,
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def drain(world):
    """With every node up and every job ending, all get their answer and nothing stays held."""
    world.update(up="0-99")
    for name in list(world.core.reservations):
        world.tell(e.Unreserve(name))
    for _ in range(1000):
        world.advance(61)
        if not world.having("running"):
            world.annotate()
            for job in world.having("waiting"):
                if "reached its bound" in job.reason:
                    world.cancel(job)
        if not world.having("running"):
            world.advance(61)
            if not world.having("running"):
                break
        world.free(*world.having("running"))
    assert not world.having("waiting")
    assert world.core.state.timeline.view.idle == world.core.cluster.ranks
    assert all(key.startswith("policy/") for key in world.notes)
    assert not world.core.gangs.all and not world.core.waiting.size


def random_submission(rng, world):
    system = {"sched": {}, "queue": rng.choice("xy")}
    shape = rng.choice(
        ["slot=1+/core=2", nodes("1-3"), "slot/numa{x}", "slot=2/[core;memory=3]", "rack/node=2/slot/core"]
    )
    if rng.random() < 0.8:
        want = random_want(rng, RANKS)
        shape, system = want.resources, system | want.system
    if rng.random() < 0.5:
        system["preemptible_after"] = rng.choice([0, 0, 30])
        system["sched"]["preempt"] = rng.choice(["cancel", "pause", "pause", "hibernate"])
    if rng.random() < 0.1:
        system["sched"][rng.choice(["within", "spread"])] = "rack"
    copies = 1
    if rng.random() < 0.3:
        name, copies = rng.choice("abc"), rng.randint(1, 3)
        gang = {
            "a": {"min": 2},
            "b": {"min": 1, "floor": {"cores": 6, "gpus": 1}},
            "c": {"min": 2, "within": "rack"},
        }
        system["sched"]["gang"] = gang[name] | {"name": name}
    arguments = (shape, rng.choice([0, 20, 100, 500]), rng.randint(1, 3), rng.choice([1, 1, 2]))
    world.tell(*(world.offer(*arguments, **system).submit for _ in range(copies)))


def random_step(rng, world):
    running, waiting = world.having("running"), world.having("waiting")
    pick = rng.random()
    if pick < 0.36:
        random_submission(rng, world)
    elif pick < 0.56 and running:
        going = [job for job in running if {"Evict", "Hibernate"} & set(job.told)]
        world.free(rng.choice(going or running))
    elif pick < 0.59 and running:
        job = rng.choice(running)
        world.free_part(job, job.ranks[:1])
    elif pick < 0.63 and waiting:
        world.cancel(rng.choice(waiting))
    elif pick < 0.66 and waiting:
        job = rng.choice(waiting)
        job.submit.priority = rng.randint(1, 4)
        world.tell(e.Prioritize([(job.id, job.submit.priority)]))
    elif pick < 0.73:
        world.update(**{rng.choice(["up"] * 12 + ["down"] * 6 + ["shrink"]): str(rng.choice(RANKS))})
    elif pick < 0.81:
        world.advance(rng.choice([1, 15, 70]))
    elif pick < 0.83:
        world.restart()
    elif pick < 0.85:
        world.split()
    elif pick < 0.88:
        world.annotate()
        assert all(job.reason for job in waiting)
    elif pick < 0.91 and waiting:
        counts = world.why(rng.choice(waiting)).nodes
        assert min(counts.constraint, counts.size, counts.down, counts.busy, counts.reserved) >= 0
    else:
        with suppress(Refused):
            random_request(rng, world, rng.choice(running) if running else None)


def random_settings(rng):
    queues = [
        QueueSpec(
            name, rng.choice([None, Constraint("ranks", (ranks,))]), rng.choice(POLICIES), rng.choice([1, 3])
        )
        for name, ranks in [("x", "0-2"), ("y", rng.choice(["3-4", "2-4"]))]
    ]
    return Settings(
        policy=rng.choice(POLICIES),
        plan_depth=rng.choice([2, 1000]),
        reservation_depth=2,
        priority_passes=rng.random() < 0.3,
        preemption_gap=rng.choice([1, 1, 2]),
        backfill_depth=rng.choice([0, 0, 3]),
        queues=tuple(rng.choice([[], queues])),
    )


def random_request(rng, world, job):
    pick, start = rng.random(), world.now + rng.choice([0, 50, 600])
    if pick < 0.3:
        ranks = BitMap([rng.choice(RANKS)]) if rng.random() < 0.5 else None
        world.tell(
            e.Reserve(rng.choice("xyz"), start, start + 100, ranks, 0 if ranks else 2, rng.choice([(), (2,)]))
        )
    elif pick < 0.4:
        world.tell(e.Unreserve(rng.choice("xyz")))
    elif pick < 0.45:
        world.settings = random_settings(rng)
        world.tell(e.Configure(world.settings))
    elif pick < 0.65 and job:
        world.tell(e.Expire(job.id, start + 10))
        job.expiration = start + 10
    elif pick < 0.7 and job:
        world.tell(e.Ending(job.id))
    elif job:
        world.tell(rng.choice([e.Pause, e.Resume])(job.id))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_feature_at_once(policy, seed):
    rng = random.Random(seed)
    topo = {"numa": [{"cores": "0-1", "gpus": "0", "memory": 4}, {"cores": "2-3", "gpus": "1", "memory": 4}]}
    inventory = unlike_nodes(levels={"rack": ["0,3", "1-2,4"]}, scheduling=tree("0-1", topo))
    world = World(inventory, policy=policy)
    if seed % 2:
        world.settings = replace(random_settings(rng), policy=policy)
        world.tell(e.Configure(world.settings))
    for _ in range(150):
        random_step(rng, world)
    drain(world)

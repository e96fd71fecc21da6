import random
from math import inf

import pytest
from pyroaring import BitMap

from fluxsched.core.model import events as e
from fluxsched.core.model.decisions import Refused
from fluxsched.core.model.settings import POLICIES
from fluxsched.core.policies import queues
from fluxsched.core.queries.trials import varied
from tests.core.brute_force import Want, fits, free_of, random_want, sizes_of
from tests.core.test_state_machine import SEEDS, unlike_nodes
from tests.core.world import START, World, machine, nodes

FOUR = machine(("0-3", "0-7"))
POOLS = machine(("0-3", "0-7"), properties={"a": "0-1", "b": "2-3"})
STYLES = ["nodes", "slots", "any", "any"]  # the first two are planned by counts alone
PLANNERS = ["easy", "sjbf", "conservative"]


def pool(name):
    return {"constraints": {"properties": [name]}}


def earliest_start(world, want):
    """By brute force, were nothing else to start."""
    running = world.having("running")
    for time in sorted({world.now, *(job.expiration for job in running)}):
        gone = [job for job in running if job.expiration <= time]
        if fits([want], free_of(world, gone), sizes_of(world, world.up)):
            return time
    return inf


def churn(rng, world, style):
    """Submits a job or ends one, at or before its limit. Returns the new job and what it wants."""
    running = world.having("running")
    if running and rng.random() < 0.45:
        if rng.random() < 0.5:
            world.next_end()
        else:
            world.advance((min(job.expiration for job in running) - world.now) / 2)
            world.free(rng.choice(running))
        return {}
    want = random_want(rng, list(range(5)))
    if style == "nodes":
        want = want._replace(exclusive=True, cores=1, gpus=0, ranks=None)
    elif style == "slots":
        want = Want(rng.randint(1, 8), 2)
    return {world.submit(want.resources, rng.choice([10, 40, 100, 400]), **want.system).id: want}


@pytest.mark.parametrize("policy", ["easy", "sjbf"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_backfilled_job_delays_the_head(policy, seed):
    rng, world, wants, promised = random.Random(seed), World(unlike_nodes(), policy=policy), {}, {}
    for _ in range(120):
        wants |= churn(rng, world, STYLES[seed % 4])
        for head in world.having("waiting")[:1]:
            start = earliest_start(world, wants[head.id])
            assert world.now < start <= promised.get(head.id, inf)
            promised[head.id] = start
    assert promised and all(
        world.jobs[job].start <= time for job, time in promised.items() if world.jobs[job].start
    )


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_conservative_promises_only_move_earlier_and_are_kept(seed):
    rng, world, promised = random.Random(seed), World(unlike_nodes(), policy="conservative"), {}
    for step in range(120):
        churn(rng, world, STYLES[(seed + (seed % 2) * (step // 30)) % 4])
        if step == 70:
            world.split()
        world.annotate()
        for job in world.having("waiting"):
            assert world.now < job.estimate <= promised.get(job.id, inf)
            promised[job.id] = job.estimate
    while world.next_end():
        pass
    assert promised and all(world.jobs[job].start <= time for job, time in promised.items())


def test_an_early_end_costs_a_deep_conservative_queue_of_mixed_shapes_few_turns():
    rng, world = random.Random(1), World(machine(("0-7", "0-7", "0-1")), policy="conservative")
    shapes = [nodes(2), "slot=7/core", "slot/[core;gpu]", "slot=3/[core=2;gpu]"]
    world.tell(*(world.offer(rng.choice(shapes), rng.randint(200, 300)).submit for _ in range(300)))
    world.annotate()
    promised, turns = {job: job.estimate for job in world.having("waiting")}, len(world.batches)
    for _ in range(40):
        world.advance(0.5)
        world.free(world.having("running")[0])
    assert len(world.batches) - turns <= 40 * 6
    assert len(world.having("waiting")) <= len(promised) - 30
    while world.next_end():
        pass
    assert all(job.start <= time for job, time in promised.items())


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_estimates_come_true_when_jobs_run_to_their_limits(policy, seed):
    rng, world = random.Random(seed), World(machine(("0-4", "0-3", "0-1")), policy=policy)
    for _ in range(25):
        world.submit(nodes(rng.randint(1, 5)), rng.choice([10, 40, 100]))
    world.annotate()
    assert not world.annotate(), "nothing has changed, so nothing is sent again"
    estimates = {job: job.estimate for job in world.having("waiting")}
    while world.next_end():
        pass
    assert estimates and all(job.start == estimate for job, estimate in estimates.items())


@pytest.mark.parametrize("policy", POLICIES)
def test_a_variant_that_why_says_would_start_now_does_start(policy):
    tried = 0
    for seed in range(SEEDS):
        rng, world = random.Random(seed), World(unlike_nodes(), policy=policy)
        world.tell(e.Reserve("maintenance", START + 300, START + 400, BitMap([seed % 5])))
        for _ in range(60):
            churn(rng, world, STYLES[seed % 4])
            if waiting := world.having("waiting"):
                job = rng.choice(waiting)
                account = world.why(job)
                if variants := [each for each in (account.largest, account.longest) if each]:
                    twin = world.offer(nodes(1))
                    twin.submit.ask = varied(job.submit.ask, rng.choice(variants))
                    world.tell(twin.submit)
                    assert twin.state == "running"
                    tried += 1
    assert tried or policy == "fcfs"


@pytest.mark.parametrize("policy", POLICIES)
def test_asking_why_changes_nothing_that_a_journal_would_have_to_know(policy):
    world = World(FOUR, policy=policy)
    world.run(nodes(3), 7200)
    waiting = world.submit(nodes(4), 3600)
    world.advance(500)
    before = world.core.snapshot().swift, world.core.version
    assert world.why(waiting).reason
    assert (world.core.snapshot().swift, world.core.version) == before


def test_why_counts_each_node_under_one_cause():
    world = World(machine(("0-1", "0-1"), ("2-9", "0-7"), properties={"old": "9"}))
    world.update(down="2")
    running = world.run(nodes(2), 1000, constraints={"ranks": ["3-4"]})
    head = world.submit(nodes(4), 100, constraints={"ranks": ["3-6"]})
    job = world.submit("node=3/slot/core=4", 5000, constraints={"properties": ["^old"]})
    account = world.why(job)
    counts = account.nodes
    assert (counts.constraint, counts.size, counts.down, counts.busy, counts.reserved, counts.free) == (
        1,
        2,
        1,
        2,
        2,
        2,
    )
    assert (account.running, account.ahead, account.t_estimate) == ([running.id], [head.id], START + 1100)
    assert (account.largest.count, account.largest.duration) == (2, 5000)
    assert account.longest.count == 3 and 900 < account.longest.duration < 1000


def test_reasons_are_true_and_have_no_numbers_past_the_first_jobs():
    world = World(FOUR, plan_depth=3)
    world.update(down="3")
    world.run(nodes(2), 100)
    jobs = [world.submit(nodes(count), 500) for count in (3, 1, 2, 2, 4)]
    world.annotate()
    assert [job.reason.rpartition("; ")[2] for job in jobs] == [
        "the nodes that suit it are busy",
        "what is free is reserved for a job ahead of it",
        "the nodes that suit it are busy or down",
        "the resources that it needs are busy or reserved",
        "nodes that it needs are down",
    ]
    assert [job.estimate for job in jobs] == [START + 100, START + 600, START + 600, None, None]


def test_fcfs_lets_nobody_pass_and_sjbf_tries_the_shortest_first():
    started = {}
    for policy in ("fcfs", "easy", "sjbf"):
        world = World(FOUR, policy=policy)
        world.run(nodes(3), 1000)
        small = world.run(nodes(1), 1000)
        _, *others = (world.submit(nodes(n), limit) for n, limit in ((4, 10), (1, 2000), (1, 500), ("1", 50)))
        world.free(small)
        started[policy] = [job.state == "running" for job in others]
    assert started == {"fcfs": [False] * 3, "easy": [False, True, False], "sjbf": [False, False, True]}


@pytest.mark.parametrize("policy", POLICIES)
def test_pools_that_share_no_nodes_do_not_block_each_other(policy):
    world = World(POOLS, policy=policy, plan_depth=2)
    world.run(nodes(2), 0, **pool("a"))
    for _ in range(5):
        world.submit(nodes(2), **pool("a"))
    world.run(nodes(2), 0, **pool("b"))


@pytest.mark.parametrize("policy", PLANNERS)
def test_each_pool_has_its_own_head(policy):
    world = World(POOLS, policy=policy)
    for name in "ab":
        world.run(nodes(1), 100, **pool(name))
        world.submit(nodes(2), **pool(name))
    assert world.submit(nodes(1), 500, **pool("b")).state == "waiting"


@pytest.mark.parametrize("policy", PLANNERS)
@pytest.mark.parametrize("expiration", [0, START + 9000])
def test_jobs_without_a_limit_cannot_starve_a_head(policy, expiration):
    world = World(machine(("0-3", "0-7"), expiration=expiration), policy=policy)
    old = world.run(nodes(2), 0)
    head, first, second = (world.submit(nodes(count), 0) for count in (3, 1, 1))
    world.advance(5)
    world.free(world.run("slot/core", 60))
    assert (first.state, second.state) == ("running", "waiting")
    world.free(old)
    assert head.state == "running"


@pytest.mark.parametrize("policy", PLANNERS)
def test_an_overdue_job_keeps_its_nodes_and_the_head_its_place(policy):
    world = World(FOUR, policy=policy)
    late = world.run(nodes(3), 10)
    head, other = world.submit(nodes(4), 100), world.submit(nodes(1), 100)
    world.advance(500)
    assert (head.state, other.state) == ("waiting", "waiting")
    world.free(late)
    assert head.state == "running"


def test_another_package_can_order_the_queue(monkeypatch):
    monkeypatch.setattr(
        queues, "load_order", lambda name: lambda job: -job.nodes if job.nodes != 2 else 1 / 0
    )
    world = World(FOUR, policy="fcfs", order="widest")
    old = world.run(nodes(4))
    faulty, narrow, wide = (world.submit(nodes(count)) for count in (2, 1, 3))
    world.free(old)
    assert (faulty.state, narrow.ranks, wide.ranks) == ("waiting", [3], [0, 1, 2])


@pytest.mark.parametrize("policy", PLANNERS)
def test_jobs_backfill_right_up_to_a_reservation_which_survives_a_restart(policy):
    world = World(FOUR, policy=policy)
    world.tell(e.Reserve("upgrade", START + 100, START + 200, count=4))
    world.restart()
    long, exact = world.submit(nodes(1), 101), world.run(nodes(4), 100)
    with pytest.raises(Refused, match="would run into the reservation 'upgrade'"):
        world.tell(e.Expire(exact.id, START + 101))
    world.next_end()
    world.annotate()
    assert long.estimate == START + 200 and "'upgrade'" in long.reason
    world.advance(100)
    assert long.start == START + 200 and not world.notes


@pytest.mark.parametrize("policy", POLICIES)
def test_a_reservation_for_users_admits_only_them(policy):
    world = World(FOUR, policy=policy)
    world.tell(e.Reserve("course", START, START + 100, BitMap([2, 3]), users=(7,)))
    stranger = world.submit(nodes(3), 10)
    assert world.run(nodes(1), 50, user=7).ranks == [2] and stranger.state == "waiting"
    world.tell(e.Unreserve("course"))
    assert stranger.state == "running"


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (
            e.Reserve("new", START + 50, START + 60, BitMap([0, 1])),
            "job 1 on 'n0', which may run until 50s after",
        ),
        (e.Reserve("new", START + 150, START + 250, BitMap([2, 3])), "the reservation 'old' on 'n3'"),
        (e.Reserve("new", START + 50, START + 250, count=3), "only 2 of 4 nodes"),
        (e.Reserve("old", START + 900, START + 950, count=1), "already a reservation"),
        (e.Reserve("new", START - 20, START - 10, count=1), "in the future"),
        (e.Reserve("new", START, START + 1, BitMap([9])), "no targets '9'"),
    ],
)
def test_a_clash_is_refused_with_its_cause(event, cause):
    world = World(FOUR)
    world.run(nodes(1), 100)
    world.tell(e.Reserve("old", START + 200, START + 300, BitMap([3])))
    with pytest.raises(Refused, match=cause):
        world.tell(event)
    assert list(world.core.reservations) == ["old"]


def test_a_restart_lets_no_more_jobs_without_a_limit_pass_a_head():
    world = World(machine(("0-3", "0-7")))
    old = world.run(nodes(2), 0)
    world.advance(1)
    head, spare, late = (world.submit(nodes(count), 0) for count in (3, 1, 1))
    world.restart()
    assert (spare.state, late.state) == ("running", "waiting")
    world.free(old)
    assert head.state == "running"


def test_no_estimate_lies_beyond_the_end_of_the_instance():
    world = World(machine(("0-3", "0-7"), expiration=START + 1800))
    old, job = world.run(nodes(4), 9000), world.submit(nodes(4))
    world.annotate()
    assert job.estimate == old.expiration == START + 1800

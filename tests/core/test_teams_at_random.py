"""Random teams and random work. World checks each decision, and the core its gauges and its order."""

import random
from collections import Counter
from itertools import combinations

import pytest
from msgspec.structs import replace

from fluxsched.core import POLICIES
from fluxsched.core import events as e
from tests.core.teams_world import accounts, gpu_nodes, gpus, loose, team, told_to_go
from tests.core.test_state_machine import SEEDS, drain, random_step, unlike_nodes
from tests.core.world import World, nodes, tree

USERS = (1, 2, 3, 4)


def random_teams(rng, resources, most, bounded=True):
    def some(chance):
        return {name: rng.randint(0, most[name]) for name in resources if rng.random() < chance}

    teams = [team("top", **some(0.3), limit=some(0.1 * bounded))]
    for user in USERS[: rng.randint(2, 4)]:
        parent, weight = rng.choice(["", "top"]), rng.choice([1, 3])
        teams.append(
            team(f"t{user}", user, parent=parent, weight=weight, limit=some(0.1 * bounded), **some(0.7))
        )
    return accounts(*teams, caps=some(0.2 * bounded), fair_share=rng.random() < 0.5)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_teams_with_every_other_feature(seed):
    rng = random.Random(seed)
    topo = {"numa": [{"cores": "0-1", "gpus": "0", "memory": 4}, {"cores": "2-3", "gpus": "1", "memory": 4}]}
    inventory = unlike_nodes(
        levels={"rack": ["0,3", "1-2,4"]}, scheduling=tree("0-1", topo), properties={"h100": "0"}
    )
    most = {"nodes": 4, "cores": 14, "gpus": 4, "gpu_models__h100": 2}
    resources = rng.sample(sorted(most), rng.randint(1, 3))
    world = World(inventory, policy=POLICIES[seed % len(POLICIES)])
    for _ in range(120):
        if not world.settings.accounts or rng.random() < 0.01:
            world.settings = replace(world.settings, accounts=random_teams(rng, resources, most))
            world.tell(e.Configure(world.settings))
        random_step(rng, world)
    world.settings = replace(world.settings, accounts=accounts(fair_share=True))
    world.tell(e.Configure(world.settings))
    drain(world)


def random_job(rng, world):
    shape = rng.choice(
        ["slot/[core;gpu]", "slot/[core;gpu=2]", "slot=3/[core=2;gpu]", "slot/core=4", nodes(1)]
    )
    system = loose(rng.choice(["cancel", "hibernate", "pause"])) if rng.random() < 0.85 else {"sched": {}}
    members = rng.choice([1, 1, 1, 2])
    if members > 1:
        system["sched"]["gang"] = {"name": f"g{len(world.jobs)}", "min": members}
    arguments = (shape, 0, rng.randint(1, 3), rng.choice(USERS))
    world.tell(*(world.offer(*arguments, **system).submit for _ in range(members)))


def requeue_victims(world):
    """As a job manager does that puts preempted jobs back in line. Returns how many there were."""
    victims = told_to_go(world)
    world.free(*victims)
    for job in victims:
        job.state, job.orders, job.units, job.stopped = "waiting", [], set(), False
    world.tell(*(job.submit for job in victims))
    return len(victims)


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_no_two_teams_preempt_each_other_in_a_loop(seed):
    """No job ever ends and every victim comes back, so only a loop could keep the preemptions going."""
    rng = random.Random(seed)
    most = {"gpus": 8, "cores": 16, "nodes": 2}
    teams = random_teams(rng, rng.sample(sorted(most), rng.randint(1, 2)), most)
    world = World(
        gpu_nodes(3), accounts=teams, policy=rng.choice(POLICIES), reclaim_partly_borrowed=seed % 3 == 0
    )
    for _ in range(25):
        random_job(rng, world)
        rounds = 0
        while requeue_victims(world):
            rounds += 1
            assert rounds <= len(world.jobs), "the preemptions go on for ever"
    before = [len(job.orders) for job in world.jobs.values()]
    world.advance(30 * 86400)
    world.update(up="0")
    assert [len(job.orders) for job in world.jobs.values()] == before, "shares alone have preempted"


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_quotas_are_kept_by_a_count_of_the_tests_own(seed):
    """With jobs of one GPU nothing is fragmented, so each team gets all of its quota that it asks for."""
    rng = random.Random(seed)
    cuts = sorted(rng.randint(0, 12) for _ in USERS)
    quotas = {user: high - low for user, low, high in zip(USERS, [0, *cuts], cuts, strict=False)}
    teams = accounts(*(team(f"t{user}", user, gpus=quota) for user, quota in quotas.items()))
    world = World(gpu_nodes(3), accounts=teams, policy=rng.choice(POLICIES))

    def by_user(jobs):
        return Counter(job.submit.user for job in jobs)

    for _ in range(80):
        if rng.random() < 0.3 and (running := world.having("running")):
            world.free(rng.choice(running))
        else:
            system = loose() if rng.random() < 0.7 else {}
            world.submit(
                "slot/[core;gpu]", rng.choice([100, 9000]), rng.randint(1, 3), rng.choice(USERS), **system
            )
        while victims := told_to_go(world):
            for_others = by_user(job for job in victims if "quota" in job.orders[0].note)
            held = by_user(world.having("running"))
            assert all(held[user] - count >= quotas[user] for user, count in for_others.items())
            requeue_victims(world)
        running, waiting = world.having("running"), by_user(world.having("waiting"))
        held, firm = by_user(running), by_user(job for job in running if not job.submit.ask.preemption)
        assert all(firm[user] <= quota for user, quota in quotas.items())
        assert all(held[user] >= quota for user, quota in quotas.items() if waiting[user])


@pytest.mark.parametrize("seed", range(3 * SEEDS))
def test_an_owner_takes_as_few_victims_as_a_search_of_all_sets_finds(seed):
    rng = random.Random(seed)
    quotas = {user: rng.randint(0, 4) for user in USERS[1:]}
    teams = [team(f"t{user}", user, gpus=quota) for user, quota in {1: 8, **quotas}.items()]
    world = World(gpu_nodes(3), accounts=accounts(*teams))
    for _ in range(14):
        job = world.submit(gpus(rng.choice([1, 1, 2, 3])), user=rng.choice(USERS[1:]), **loose())
        world.free(*told_to_go(world))
        world.cancel(job) if job.state == "waiting" else world.advance(10)
    running, size, on_one_node = world.having("running"), rng.randint(1, 4), rng.random() < 0.6
    size *= 2 - on_one_node

    def will_do(victims):
        kept = [job for job in running if job not in victims]
        held = Counter(job.submit.user for job in kept for _ in job.ids("gpu"))
        used = Counter(job.ranks[0] for job in kept for _ in job.ids("gpu"))
        free = (max if on_one_node else sum)(4 - used[rank] for rank in range(3))
        return free >= size and all(held[job.submit.user] >= quotas[job.submit.user] for job in victims)

    sets = (each for count in range(len(running) + 1) for each in combinations(running, count))
    fewest = next(filter(will_do, sets), ())
    world.submit(gpus(size) if on_one_node else f"slot={size}/[core;gpu]", user=1)
    victims = told_to_go(world)
    assert len(victims) == len(fewest), (len(victims), len(fewest), size, on_one_node)
    assert not victims or will_do(victims)

"""The machines and jobs that the benchmarks share."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from fluxsched.core import AccountSettings, Inventory, Team
from fluxsched.formats.jobspec_builder import build_jobspec, build_resources
from fluxsched.formats.resource_set import ResourceSet, parse_resource_set
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.importers.cluster import parse_resources

CORES, GPUS, NUMA, RACK = 96, 4, 4, 32
TEAMS, USERS = 1000, 10_000


class Wish(NamedTuple):
    """Whole `nodes`, or else `slots` of `cores` and `gpus` each."""

    nodes: int
    slots: int
    cores: int
    gpus: int
    duration: int

    def jobspec(self, **system: Any) -> dict[str, Any]:
        resources = build_resources(self.nodes, self.slots, self.cores, self.gpus, exclusive=bool(self.nodes))
        return build_jobspec(resources, self.duration, system=system)

    @property
    def span(self) -> int:
        """The most nodes that it can touch."""
        return self.nodes or self.slots


def whole_nodes(count: int, duration: int = 3600) -> Wish:
    return Wish(count, 0, 1, 0, duration)


def mixed(rng: random.Random, nodes: int) -> Iterator[Wish]:
    """Two fifths whole-node jobs of up to 512 nodes, two fifths GPU slots, and a fifth core slots."""
    while True:
        duration, pick = rng.choice([1800, 3600, 14400, 86400]), rng.random()
        if pick < 0.4:
            yield whole_nodes(min(int(2 ** rng.uniform(0, 9)), nodes // 32), duration)
        elif pick < 0.8:
            yield Wish(0, 2 ** rng.randrange(5), rng.choice([4, 12, 24]), 1, duration)
        else:
            yield Wish(0, rng.randint(1, 8), rng.randint(1, 16), 0, duration)


def flat_machine(nodes: int, cores: int = CORES, gpus: int = GPUS) -> ResourceSet:
    children = {"core": f"0-{cores - 1}"} | ({"gpu": f"0-{gpus - 1}"} if gpus else {})
    lite = [{"rank": f"0-{nodes - 1}", "children": children}]
    return parse_resource_set(
        {"version": 1, "execution": {"R_lite": lite, "nodelist": [f"n[0-{nodes - 1}]"]}}
    )


def inventory(resources: ResourceSet) -> Inventory:
    key = read_scheduling(resources)
    return Inventory.of(resources, None, key.topology if key else None)


def racked_machine(nodes: int) -> ResourceSet:
    """The same nodes with NUMA domains and linked pairs of GPUs, in racks."""
    return parse_resources(f"""
        version = 1
        levels = {{ rack = {RACK} }}
        [[nodes]]
        hosts = "n[0-{nodes - 1}]"
        cores = {CORES}
        sockets = 2
        numa = {NUMA}
        gpus = {GPUS}
        gpu_links = ["0-1", "2-3"]
    """)


def churn(rng: random.Random, nodes: int, jobs: int, load: float = 0.75) -> list[tuple[int, Wish | None]]:
    """Mixed jobs to start, and between them random ones to free (None), so that every job fits at once."""
    steps: list[tuple[int, Wish | None]] = []
    running: list[tuple[int, int]] = []
    demand = 0
    for job, wish in zip(range(1, jobs + 1), mixed(rng, nodes), strict=False):
        while running and demand + wish.span > load * nodes:
            freed, span = running.pop(rng.randrange(len(running)))
            demand -= span
            steps.append((freed, None))
        running.append((job, wish.span))
        demand += wish.span
        steps.append((job, wish))
    return steps


def thousand_teams(gpus: int) -> AccountSettings:
    """Each owns so many GPUs, and its users share them fairly."""
    size = USERS // TEAMS
    members = (tuple(range(team * size, (team + 1) * size)) for team in range(TEAMS))
    teams = (Team(f"team{team}", users, (("gpus", 1000 * gpus),)) for team, users in enumerate(members))
    return AccountSettings(tuple(teams), fair_share=True)

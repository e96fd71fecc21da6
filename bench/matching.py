"""The core alone, in CPU time: placing and freeing, gangs, and the search for victims."""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import cache

from bench.workloads import Wish, churn, flat_machine, inventory, racked_machine, whole_nodes
from fluxsched.core import Core, Decision, Evict, Grant, Inventory, Settings
from fluxsched.core.model.events import Free, Submit
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.request import Ask

NODES = 16_384
_BATCH = 32
_REPEATS = 5


@cache
def ask_for(wish: Wish) -> Ask:
    return parse_jobspec(wish.jobspec())


def settle(core: Core, now: float = 0.0) -> list[Decision]:
    decisions = core.decide(now)
    while core.wake_at <= now:
        decisions += core.decide(now)
    return decisions


def _grants(decisions: list[Decision]) -> int:
    return sum(isinstance(each, Grant) for each in decisions)


def rate(machine: Inventory, nodes: int, jobs: int) -> float:
    """Jobs placed and freed in a second, deciding after every few events. The machine is filled first."""
    warm_up = nodes // 8
    steps = churn(random.Random(1), nodes, warm_up + jobs)
    events = [Free(job) if wish is None else Submit(job, ask_for(wish)) for job, wish in steps]
    core = Core(Settings(), machine)
    running, granted, began = core.running, 0, 0.0
    for count, event in enumerate(events, 1):
        if count % _BATCH == 0 or (type(event) is Free and event.id not in running):
            granted += _grants(settle(core))
            if not began and granted >= warm_up:
                granted, began = 0, time.process_time()
        core.apply(event, 0.0)
    return (granted + _grants(settle(core))) / (time.process_time() - began)


def _median_ms(prepare: Callable[[], Callable[[], None]]) -> float:
    times = []
    for _ in range(_REPEATS):
        work = prepare()
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return 1000 * statistics.median(times)


def _gang(machine: Inventory, wish: Wish, members: int = 4096) -> Callable[[], None]:
    """From the last member's arrival to the grants of all."""
    ask = parse_jobspec(wish.jobspec(sched={"gang": {"name": "train", "min": members}}))
    core = Core(Settings(), machine)
    for job in range(1, members):
        core.apply(Submit(job, ask), 0.0)
    assert not settle(core)

    def work() -> None:
        core.apply(Submit(members, ask), 0.0)
        assert _grants(settle(core)) == members

    return work


def _victims(nodes: int, wishes: list[Wish]) -> Callable[[], None]:
    """From the arrival of a 512-node job on a full machine to the choice of its victims."""
    core = Core(Settings(), inventory(flat_machine(nodes)))
    asks = {wish: parse_jobspec(wish.jobspec(**{"preemptible-after": 0})) for wish in set(wishes)}
    for job, wish in enumerate(wishes, 1):
        core.apply(Submit(job, asks[wish], priority=1), job / 10)
        assert _grants(settle(core, job / 10)) == 1
    claimant, now = Submit(0, ask_for(whole_nodes(512))), len(wishes) / 10

    def work() -> None:
        core.apply(claimant, now)
        assert any(isinstance(each, Evict) for each in settle(core, now))

    return work


def measure(quick: bool = False) -> dict[str, float]:
    jobs = 5000 if quick else 60_000
    flat, racked = inventory(flat_machine(NODES)), inventory(racked_machine(NODES))
    figures = {
        "flat_jobs_per_s": rate(flat, NODES, jobs),
        "racked_jobs_per_s": rate(racked, NODES, jobs),
        "tenfold_jobs_per_s": rate(inventory(flat_machine(10 * NODES)), 10 * NODES, jobs),
    }
    figures["racked_over_flat"] = figures["racked_jobs_per_s"] / figures["flat_jobs_per_s"]
    figures["tenfold_over_flat"] = figures["tenfold_jobs_per_s"] / figures["flat_jobs_per_s"]
    for name, wish in (("whole_nodes", whole_nodes(2)), ("gpu_slots", Wish(0, 1, 24, 1, 3600))):
        figures[f"gang_of_4096_{name}_ms"] = _median_ms(lambda wish=wish: _gang(racked, wish))
    whole = [whole_nodes(count) for count in [1] * 7872 + [4] * 2128]
    random.Random(1).shuffle(whole)
    figures["victims_among_whole_nodes_ms"] = _median_ms(lambda: _victims(NODES, whole))
    figures["victims_among_gpu_slots_ms"] = _median_ms(
        lambda: _victims(2500, [Wish(0, 1, 24, 1, 3600)] * 10_000)
    )
    return figures


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))

"""The figures of one replay. Their names are those of `--json`."""

import math
import statistics
from collections.abc import Iterator

from msgspec import Struct

from fluxsched.core.model.events import Inventory
from fluxsched.replay.machines import totals
from fluxsched.replay.simulator import Outcome
from fluxsched.replay.trace import Job, Trace

_SHORTEST_RUN = 10.0  # the bound of bounded slowdown


class Figures(Struct):
    policy: str
    jobs: int
    skipped: int
    mean_wait: float
    median_wait: float
    p99_wait: float
    max_wait: float
    mean_bounded_slowdown: float
    utilization: float
    gpu_utilization: float | None
    makespan: float
    preemptions: int
    preemptions_by_mode: dict[str, int]
    lost_gpu_hours: float
    lost_core_hours: float
    skipped_by_reason: dict[str, int]
    machine: dict[str, int]


def served(trace: Trace, outcome: Outcome) -> Iterator[tuple[int, Job, float]]:
    """Index, job and wait of each job that started. Time spent paused or hibernated is waiting too."""
    breaks = outcome.breaks
    for index, (job, start) in enumerate(zip(trace.jobs, outcome.start, strict=True)):
        if not math.isnan(start):
            wait = start - outcome.submit[index]
            if index in breaks:
                wait += sum(until - since for since, until in breaks[index])
            yield index, job, wait


def measure(trace: Trace, inventory: Inventory, policy: str, outcome: Outcome) -> Figures:
    waits = []
    slowdown = 0.0
    for _, job, wait in served(trace, outcome):
        waits.append(wait)
        slowdown += max(1.0, (wait + job.run) / max(job.run, _SHORTEST_RUN))
    count = len(waits)
    waits = sorted(waits) or [0.0]
    nodes, cores, gpus = totals(inventory)
    first = next((job.submit for _, job, _ in served(trace, outcome)), 0.0)
    span = max((end for end in outcome.end if not math.isnan(end)), default=first) - first
    skipped = trace.skipped + outcome.unserved
    return Figures(
        policy=policy,
        jobs=count,
        skipped=skipped.total(),
        mean_wait=statistics.fmean(waits),
        median_wait=statistics.median(waits),
        p99_wait=waits[math.ceil(0.99 * len(waits)) - 1],
        max_wait=waits[-1],
        mean_bounded_slowdown=slowdown / (count or 1),
        utilization=outcome.core_seconds / (cores * span or 1),
        gpu_utilization=outcome.gpu_seconds / (gpus * span or 1) if gpus else None,
        makespan=span,
        preemptions=sum(outcome.preemptions.values()),
        preemptions_by_mode=outcome.preemptions,
        lost_gpu_hours=outcome.lost_gpu_seconds / 3600,
        lost_core_hours=outcome.lost_core_seconds / 3600,
        skipped_by_reason=dict(skipped.most_common()),
        machine={"nodes": nodes, "cores": cores, "gpus": gpus},
    )

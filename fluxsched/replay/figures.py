"""The figures of one replay. Their names are those of `--json`."""

import math
import statistics
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import asdict

from fluxsched.core import Directory, Inventory, Settings
from fluxsched.replay.machines import totals
from fluxsched.replay.outcome import Outcome, served
from fluxsched.replay.trace import Job, Trace

_SHORTEST_RUN = 10.0  # the bound of bounded slowdown


class Work(Struct):
    """Of all jobs, or of one team's."""

    jobs: int
    mean_wait: float
    median_wait: float
    p99_wait: float
    max_wait: float
    mean_bounded_slowdown: float
    core_hours: float
    gpu_hours: float
    preempted: int  # jobs, each counted once


class Figures(Work, omit_defaults=True):
    policy: str
    skipped: int
    utilization: float
    gpu_utilization: float | None
    makespan: float
    preemptions: int
    preemptions_by_mode: dict[str, int]
    lost_gpu_hours: float
    lost_core_hours: float
    skipped_by_reason: dict[str, int]
    machine: dict[str, int]
    teams: dict[str, Work] = {}


def measure(
    trace: Trace, inventory: Inventory, name: str, outcome: Outcome, teams: Sequence[str] = ()
) -> Figures:
    """`teams` has each job's, if there are any."""
    whole = _sum_up(served(trace, outcome), outcome)
    nodes, cores, gpus = totals(inventory.entries)
    first = next((job.submit for _, job, _ in served(trace, outcome)), 0.0)
    span = max((end for end in outcome.end if not math.isnan(end)), default=first) - first
    skipped = trace.skipped + outcome.unserved
    return Figures(
        **asdict(whole),
        policy=name,
        skipped=skipped.total(),
        utilization=whole.core_hours * 3600 / (cores * span or 1),
        gpu_utilization=whole.gpu_hours * 3600 / (gpus * span or 1) if gpus else None,
        makespan=span,
        preemptions=sum(outcome.preemptions.values()),
        preemptions_by_mode=outcome.preemptions,
        lost_gpu_hours=outcome.lost_gpu_seconds / 3600,
        lost_core_hours=outcome.lost_core_seconds / 3600,
        skipped_by_reason=dict(skipped.most_common()),
        machine={"nodes": nodes, "cores": cores, "gpus": gpus},
        teams=_by_team(trace, outcome, teams) if teams else {},
    )


def teams_of(trace: Trace, settings: Settings) -> list[str]:
    if not settings.accounts.teams:
        return []
    directory = Directory(settings.accounts)
    return [directory.team_of(job.ask, job.user) for job in trace.jobs]


def _by_team(trace: Trace, outcome: Outcome, teams: Sequence[str]) -> dict[str, Work]:
    jobs: dict[str, list[tuple[int, Job, float]]] = {team: [] for team in sorted(set(teams))}
    for each in served(trace, outcome):
        jobs[teams[each[0]]].append(each)
    return {team: _sum_up(own, outcome) for team, own in jobs.items()}


def _sum_up(jobs: Iterable[tuple[int, Job, float]], outcome: Outcome) -> Work:
    waits, preempted = [], 0
    slowdown = core_seconds = gpu_seconds = 0.0
    for index, job, wait in jobs:
        waits.append(wait)
        slowdown += max(1.0, (wait + job.run) / max(job.run, _SHORTEST_RUN))
        cores, gpus = outcome.held(index)
        core_seconds += cores * outcome.worked[index]
        gpu_seconds += gpus * outcome.worked[index]
        preempted += index in outcome.evicted or index in outcome.breaks
    count = len(waits)
    waits = sorted(waits) or [0.0]
    return Work(
        jobs=count,
        mean_wait=statistics.fmean(waits),
        median_wait=statistics.median(waits),
        p99_wait=waits[math.ceil(0.99 * len(waits)) - 1],
        max_wait=waits[-1],
        mean_bounded_slowdown=slowdown / (count or 1),
        core_hours=core_seconds / 3600,
        gpu_hours=gpu_seconds / 3600,
        preempted=preempted,
    )

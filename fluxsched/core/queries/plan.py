"""The plan as a user sees it: the first jobs in line with their starts, and the next jobs to end."""

from itertools import islice
from math import inf

from msgspec import Struct

from fluxsched.core.engine.core import Core
from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.jobs.job import PendingJob, RunningJob
from fluxsched.core.matching.need import Size
from fluxsched.core.model.allocation import FOREVER, JOB
from fluxsched.core.model.job_state import QUEUED
from fluxsched.core.model.slices import Late, Slices, never_late
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.queries.forecast import forecast
from fluxsched.core.queries.plan_input import freeze, survey
from fluxsched.core.queries.reasons import entry_of


class Upcoming(Struct):
    """A waiting job, or a gang under its first member."""

    job: PendingJob
    size: Size
    start: float | None
    end: float | None


Estimate = tuple[QueueEntry, float | None]


def estimates(
    core: Core, now: float, limit: int | None = None, late: Late = never_late
) -> Slices[tuple[list[Estimate], bool]]:
    """The nominees, and those of the first entries that still wait, each with when it should start.

    The flag says that the time ran out before all had their starts.
    """
    plan = freeze(core, now, (yield from survey(core, now)))
    yield
    wanted = [entry.id for entry in plan.entries[:limit]]
    found = yield from forecast(plan, wanted, late)
    starts: list[Estimate] = [
        (each.entry, each.due(core.state.jobs)) for each in core.preemption.nominations.values()
    ]
    for job in filter(None, map(core.waiting.get, wanted)):  # by id, since it may have been filed anew
        if (entry := entry_of(core, job)) and entry.id == job.id and entry.state is QUEUED:
            starts.append((entry, found.time_of(plan, entry.id, job)))
    return starts, found.partial


def upcoming(
    core: Core, now: float, limit: int | None = None, late: Late = never_late
) -> Slices[tuple[list[Upcoming], bool]]:
    starts, partial = yield from estimates(core, now, limit, late)
    return [_upcoming(entry, start) for entry, start in starts[:limit]], partial


def _upcoming(entry: QueueEntry, start: float | None) -> Upcoming:
    job = entry.members[0] if isinstance(entry, GangEntry) else entry
    assert isinstance(job, PendingJob)
    end = start + entry.duration if start is not None and entry.duration < FOREVER else None
    return Upcoming(job, entry.shape.size, start, end)


def next_to_end(core: Core, limit: int) -> list[RunningJob]:
    booked = islice((each.owner.id for each in core.state.timeline.by_end if each.owner.kind is JOB), limit)
    jobs = map(
        core.running.__getitem__, dict.fromkeys([*booked, *core.state.loans])
    )  # a borrower may book nothing
    return sorted(jobs, key=lambda job: job.expiration or inf)[:limit]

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
from fluxsched.core.model.slices import Slices
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.queries.forecast import forecast, shown_time
from fluxsched.core.queries.plan_input import find_preemptors, freeze


class Upcoming(Struct):
    """A waiting job, or a gang under its first member."""

    job: PendingJob
    size: Size
    start: float | None
    end: float | None


def estimates(core: Core, now: float) -> Slices[list[tuple[QueueEntry, float | None]]]:
    """The nominees, and those of the first entries that still wait, each with when it should start."""
    plan = freeze(core, now, (yield from find_preemptors(core, now)))
    yield
    starts = yield from forecast(plan)
    nominees = [(each.entry, each.due(core.state.jobs)) for each in core.preemption.nominations.values()]
    queued = [(entry, shown_time(plan, starts.get(entry.id))) for entry in plan.live if entry.state is QUEUED]
    return [*nominees, *queued]


def upcoming(core: Core, now: float) -> Slices[list[Upcoming]]:
    return [_upcoming(entry, start) for entry, start in (yield from estimates(core, now))]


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

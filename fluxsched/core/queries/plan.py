"""The plan as a user sees it: the first jobs in line with their starts, and the next jobs to end."""

from itertools import islice
from math import inf

from msgspec import Struct

from fluxsched.core.engine.core import Core
from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.jobs.state import PendingJob, RunningJob
from fluxsched.core.matching.need import Size
from fluxsched.core.model.slices import Slices
from fluxsched.core.pending.job_class import FOREVER, QueueEntry
from fluxsched.core.queries.annotations import estimates, nomination_time


class Upcoming(Struct):
    """A waiting job, or a gang under its first member."""

    job: PendingJob
    size: Size
    start: float | None
    end: float | None


def upcoming(core: Core, now: float) -> Slices[list[Upcoming]]:
    lined_up = yield from estimates(core, now)
    nominees = [(each.entry, nomination_time(core, each)) for each in core.preemption.nominations.values()]
    return [_upcoming(*each) for each in [*nominees, *(each for each in lined_up if each[0].queued)]]


def _upcoming(entry: QueueEntry, start: float | None) -> Upcoming:
    job = entry.members[0] if isinstance(entry, GangEntry) else entry
    assert isinstance(job, PendingJob)
    end = start + entry.duration if start is not None and entry.duration < FOREVER else None
    return Upcoming(job, entry.shape.size, start, end)


def next_to_end(core: Core, limit: int) -> list[RunningJob]:
    running, timeline = core.running, core.state.timeline
    ids = list(islice((holder for _, holder, _ in timeline.by_end if holder in running), limit))
    ids += [job for job in core.state.borrowed if job not in timeline.allocations]  # wholly on lent cores
    return sorted(map(running.__getitem__, ids), key=lambda job: job.expiration or inf)[:limit]

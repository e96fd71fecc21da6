"""Why a job waits, in one line. The lines avoid numbers that change, so that few have to be sent again."""

from fluxsched.core.engine.core import Core
from fluxsched.core.gangs.gang import Gang
from fluxsched.core.jobs.state import PendingJob
from fluxsched.core.matching.denial import describe
from fluxsched.core.matching.matcher import Misfit
from fluxsched.core.pending.job_class import QueueEntry
from fluxsched.core.timeline.witness import allowed_at
from fluxsched.formats.errors import counted, quoted

DOWN = "nodes that it needs are down"
BUSY = "the resources that it needs are busy or reserved"
ASSEMBLING = "its gang is waiting for more members"
ROLE_FULL = "its role in the gang has as many members as it may"
GANG_ENDING = "its gang is being preempted, and must assemble again"


def entry_of(core: Core, job: PendingJob) -> QueueEntry | None:
    """What stands for the job in the queue, or has a nomination for it."""
    gang = core.gangs.of(job)
    return job if gang is None or job.id in gang.single else gang.entry


def gang_reason(gang: Gang, numbers: bool) -> str:
    """For a member that nothing stands for in the queue."""
    if gang.running:
        return GANG_ENDING if gang.ending else ROLE_FULL
    if gang.complete():  # as for a moment after a restart
        return "its gang has assembled, and is about to be queued"
    return (
        f"its gang {quoted(gang.key[1])} is assembling: it has {gang.shortfall()}" if numbers else ASSEMBLING
    )


def plain_reason(core: Core, job: PendingJob, numbers: bool = False) -> str:
    """True of any job, without looking at the machine."""
    entry = entry_of(core, job)
    if entry is None:
        gang = core.gangs.of(job)
        assert gang
        return gang_reason(gang, numbers)
    job_class = core.state.planner.queue.classes.get(entry.shape)
    return DOWN if job_class and job_class.aside else BUSY


def reason(core: Core, entry: QueueEntry, now: float) -> str:
    state, shape = core.state, entry.shape
    if nomination := core.preemption.nomination_of(entry):
        going = [job for job in nomination.victims if job in state.running]
        if not going:
            return "waiting for jobs that are ending or preempted to give way"
        return f"waiting for {counted(len(going), 'preempted job')} to give way"
    job_class = state.planner.queue.classes[shape]
    if job_class.aside:
        return DOWN
    timeline, pool = state.timeline, job_class.pool
    needs = f"{'its gang needs' if type(entry) is not PendingJob else 'needs'} {describe(shape.needs)}"
    if not shape.fits(timeline.view, pool.usable):
        if not shape.only and shape.match(timeline.view, pool.usable) is Misfit.UNKNOWN:
            return f"{needs}; the search for a placement among what is free reached its bound"
        also_down = len(pool.usable) < len(pool.ranks) and shape.fits(timeline.view, pool.ranks)
        return f"{needs}; the nodes that suit it are {'busy or down' if also_down else 'busy'}"
    if not shape.fits(timeline.view, allowed_at(timeline, entry, pool, now)):
        barring = timeline.calendar.barring(now, now + entry.duration, shape.reserved_for)
        name = next(each.name for each in barring if each.ranks.intersect(pool.usable))
        return f"{needs}; the free nodes are reserved before it would end, by the reservation {quoted(name)}"
    whom = "other jobs" if state.settings.policy == "conservative" else "a job ahead of it"
    return f"{needs}; what is free is reserved for {whom}"

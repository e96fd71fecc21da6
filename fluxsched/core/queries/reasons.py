"""Why a job waits, in one line. The lines avoid numbers that change, so that few have to be sent again."""

from fluxsched.core.engine.core import Core
from fluxsched.core.gangs.gang import Gang
from fluxsched.core.jobs.job import PendingJob
from fluxsched.core.matching.denial import describe
from fluxsched.core.matching.matcher import Misfit
from fluxsched.core.matching.shortage import shortage
from fluxsched.core.model.job_state import NOMINATED, QUEUED
from fluxsched.core.pending.job_class import JobClass
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.queries.quota_reasons import barred_reason
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.formats.errors import counted, quoted

DOWN = "nodes that it needs are down"
DRAINED = "devices that it needs are drained"
NO_NODE = "it waits for nodes to join"
BUSY = "the resources that it needs are busy or reserved"
ASSEMBLING = "its gang is waiting for more members"
ROLE_FULL = "its role in the gang has as many members as it may"
GANG_ENDING = "its gang is being preempted, and must assemble again"


def entry_of(core: Core, job: PendingJob) -> QueueEntry | None:
    """What stands for the job in the queue, or has a nomination for it."""
    gang = core.gangs.of(job)
    if gang is None or job.id in gang.single:
        return job
    return None if job.id in gang.impossible else gang.entry


def gang_reason(gang: Gang, numbers: bool) -> str:
    """For a member that nothing stands for in the queue."""
    if gang.running:
        return GANG_ENDING if gang.ending else ROLE_FULL
    if gang.impossible:
        return f"a member of its gang fits no node: {gang.waiting[next(iter(gang.impossible))].shape.refusal}"
    if gang.complete():  # as for a moment after a restart
        return "its gang has assembled, and is about to be queued"
    return (
        f"its gang {quoted(gang.key[1])} is assembling: it has {gang.shortfall()}" if numbers else ASSEMBLING
    )


def aside_reason(job_class: JobClass, view: FreeIndex | None = None) -> str:
    """With a view, it names the device that is drained."""
    if job_class.retired:
        return "the teams have changed, and it is about to be queued again"
    if job_class.shape.refusal:
        return f"{NO_NODE}: {job_class.shape.refusal}"
    if len(job_class.pool.usable) < len(job_class.pool.ranks):
        return DOWN
    return (view and shortage(job_class.shape, view, job_class.pool.usable)) or DRAINED


def plain_reason(core: Core, job: PendingJob, numbers: bool = False) -> str:
    """True of any job, without looking at the machine."""
    entry = entry_of(core, job)
    if entry is None:
        gang = core.gangs.of(job)
        assert gang
        return gang_reason(gang, numbers)
    if entry.state is QUEUED and (job_class := core.state.pending.class_of(entry)).aside:
        return aside_reason(job_class)
    return (entry.payer and entry.state is QUEUED and barred_reason(core, entry)) or BUSY


def reason(core: Core, entry: QueueEntry, now: float) -> str:
    state, shape = core.state, entry.shape
    if entry.state is NOMINATED:
        going = [job for job in core.preemption.nominations[entry.id].victims if job in core.running]
        if not going:
            return "waiting for jobs that are ending or preempted to give way"
        return f"waiting for {counted(len(going), 'preempted job')} to give way"
    job_class = state.pending.class_of(entry)
    if job_class.aside:
        return aside_reason(job_class, state.timeline.view)
    if entry.payer and (barred := barred_reason(core, entry)):
        return barred
    timeline, pool = state.timeline, job_class.pool
    needs = f"{'needs' if isinstance(entry, PendingJob) else 'its gang needs'} {describe(shape.needs)}"
    if not shape.fits(timeline.view, pool.usable):
        if short := shortage(shape, timeline.view, pool.usable):
            return short
        if not shape.only and shape.match(timeline.view, pool.usable) is Misfit.UNKNOWN:
            return f"{needs}; the search for a placement among what is free reached its bound"
        also_down = len(pool.usable) < len(pool.ranks) and shape.fits(timeline.view, pool.ranks)
        return f"{needs}; the nodes that suit it are {'busy or down' if also_down else 'busy'}"
    if not shape.fits(timeline.view, timeline.allowed(entry, pool.usable, now)):
        barring = timeline.calendar.barring(now, now + entry.duration, shape.reserved_for)
        name = next(each.name for each in barring if each.ranks.intersect(pool.usable))
        return f"{needs}; the free nodes are reserved before it would end, by the reservation {quoted(name)}"
    return f"{needs}; what is free is reserved for {state.queues[pool.queue].policy.reserved_for}"

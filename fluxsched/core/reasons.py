"""Why a job waits, in one line. The lines avoid numbers that change, so that few have to be sent again."""

from fluxsched.core.books import Job
from fluxsched.core.core import Core
from fluxsched.core.denial import describe
from fluxsched.core.gang import Gang
from fluxsched.core.lane import Group
from fluxsched.core.matcher import Misfit
from fluxsched.core.witness import allowed_at
from fluxsched.formats.errors import counted, quoted

DOWN = "nodes that it needs are down"
BUSY = "the resources that it needs are busy or reserved"
ASSEMBLING = "its gang is waiting for more members"
ROLE_FULL = "its role in the gang has as many members as it may"
GANG_ENDING = "its gang is being preempted, and must assemble again"


def group_of(core: Core, job: Job) -> Group | None:
    """What stands for the job in the queue, or has a claim for it."""
    gang = core.gangs.of(job)
    return job if gang is None or job.id in gang.single else gang.group


def gang_reason(gang: Gang, numbers: bool) -> str:
    """For a member that nothing stands for in the queue."""
    if gang.running:
        return GANG_ENDING if gang.ending else ROLE_FULL
    if gang.complete():  # as for a moment after a restart
        return "its gang has assembled, and is about to be queued"
    return (
        f"its gang {quoted(gang.key[1])} is assembling: it has {gang.shortfall()}" if numbers else ASSEMBLING
    )


def plain_reason(core: Core, job: Job, numbers: bool = False) -> str:
    """True of any job, without looking at the machine."""
    group = group_of(core, job)
    if group is None:
        gang = core.gangs.of(job)
        assert gang
        return gang_reason(gang, numbers)
    lane = core.books.planner.queue.lanes.get(group.shape)
    return DOWN if lane and lane.aside else BUSY


def reason(core: Core, group: Group, now: float) -> str:
    books, shape = core.books, group.shape
    if claim := core.preemption.claim_of(group):
        going = [job for job in claim.victims if job in books.running]
        if not going:
            return "waiting for jobs that are ending or preempted to give way"
        return f"waiting for {counted(len(going), 'preempted job')} to give way"
    lane = books.planner.queue.lanes[shape]
    if lane.aside:
        return DOWN
    board, pool = books.board, lane.pool
    needs = f"{'its gang needs' if type(group) is not Job else 'needs'} {describe(shape.needs)}"
    if not shape.fits(board.view, pool.usable):
        if not shape.only and shape.match(board.view, pool.usable) is Misfit.UNKNOWN:
            return f"{needs}; the search for a placement among what is free reached its bound"
        also_down = len(pool.usable) < len(pool.ranks) and shape.fits(board.view, pool.ranks)
        return f"{needs}; the nodes that suit it are {'busy or down' if also_down else 'busy'}"
    if not shape.fits(board.view, allowed_at(board, group, pool, now)):
        barring = board.calendar.barring(now, now + group.duration, shape.guest)
        name = next(each.name for each in barring if each.ranks.intersect(pool.usable))
        return f"{needs}; the free nodes are reserved before it would end, by the reservation {quoted(name)}"
    whom = "other jobs" if books.settings.policy == "conservative" else "a job ahead of it"
    return f"{needs}; what is free is reserved for {whom}"

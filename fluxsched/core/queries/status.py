"""Quick answers about the jobs and the machine as they are now."""

from collections import Counter
from collections.abc import Iterator
from math import inf
from typing import Literal

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.engine.core import Core
from fluxsched.core.gangs.gang import Gang
from fluxsched.core.jobs import accounting
from fluxsched.core.jobs.job import PendingJob
from fluxsched.core.model.allocation import JOB
from fluxsched.core.model.amounts import Totals
from fluxsched.core.model.job_state import LEAVING, PARKED, QUEUED, STOPPED, JobState
from fluxsched.core.model.placement import Placement
from fluxsched.core.queries.reasons import gang_reason, plain_reason, reason
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.timeline.calendar import Reservation
from fluxsched.formats.errors import quoted
from fluxsched.formats.request import Ask, GangTerms


class GangStatus(Struct):
    user: int
    name: str
    phase: Literal["assembling", "queued", "preempting", "running", "ending"]
    terms: GangTerms
    running: list[int]
    waiting: list[int]
    running_roles: Counter[str]
    waiting_roles: Counter[str]
    waits_for: str
    deadline: float | None  # for assembling
    kept: Totals  # for its floor


def state_of(core: Core, job_id: int) -> JobState | None:
    job = core.job(job_id)
    return job.state if job else None


def paused_by_hand(core: Core, job_id: int) -> bool:
    return job_id in core.running and core.running[job_id].by_hand


def paused_count(core: Core) -> int:
    return len(core.state.jobs.stopped)


def running_reason(core: Core, job_id: int) -> str:
    """Why a job that holds resources is paused or leaving; empty if it is neither."""
    job = core.running[job_id]
    text = (job.note or "paused by hand") if job.state in STOPPED | LEAVING else ""
    if job.state in STOPPED and not job.by_hand and (borrowers := core.state.loans.borrowers(job_id)):
        others = f" and {len(borrowers) - 1} more" * (len(borrowers) > 1)
        text += f"; it goes on once its cores are back from job {min(borrowers)}{others}"
    elif job.state in STOPPED and not job.by_hand and (window := core.preemption.pauses.window_on(job)):
        text += f"; it goes on once the reservation {quoted(window.name)} is over"
    return text


def last_told(core: Core, job: PendingJob) -> tuple[str, float | None]:
    """The reason and the estimate that the job manager has for a waiting job."""
    return (job.told.reason, job.told.estimate) if job.told else (plain_reason(core, job), None)


def refusal(core: Core, ask: Ask, user: int | None = None) -> str:
    """Why a job would be denied; empty if it would not. It leaves nothing in any cache."""
    state = core.state
    shape = state.shapes.peek(ask.request, state.scope(ask, user))
    if (why := state.queues.refusal(ask) or state.hopeless(shape)) or not state.ledger or user is None:
        return why
    return accounting.refusal(state.ledger, ask, user, shape)


def free_now(core: Core) -> FreeIndex:
    """What is free, on nodes that are up or not. It must not be changed."""
    return core.state.timeline.view


def held(core: Core, ranks: BitMap) -> Placement:
    """All that jobs hold on these nodes, or that is kept for them."""
    return core.state.timeline.held(ranks)


def holders(core: Core) -> Iterator[tuple[int | None, Placement]]:
    """What each job holds. None stands for room that is kept for a waiting job."""
    yield from ((job.id, job.placement) for job in core.running.values())
    yield from ((None, each.placement) for each in core.state.timeline.by_end if each.owner.kind is not JOB)


def overrunning(core: Core, reservation: Reservation) -> list[int]:
    """The jobs that may still run on a reservation's nodes when it begins, and are not its users'."""
    return sorted(
        job.id
        for job in core.running.values()
        if not 0 < job.expiration <= reservation.start
        and job.user not in reservation.users
        and job.placement.ranks.intersect(reservation.ranks)
    )


def queue_sizes(core: Core) -> dict[str, tuple[int, int]]:
    """How many jobs wait and how many hold resources, in each named queue."""
    queues = core.state.queues
    running = Counter(queues[job.ask.queue].name for job in core.running.values() if job.ask)
    waiting: Counter[str] = Counter()
    for job_class in core.state.pending.classes.values():
        waiting[job_class.shape.queue] += job_class.size
    for gang in core.gangs.all.values():  # its members count, and not the entry that stands for them
        waiting.update(job.shape.queue for job in gang.waiting.values() if job.state is PARKED)
        if gang.entry and gang.entry.state is QUEUED:
            waiting[gang.entry.shape.queue] -= 1
    nominees = (each.entry for each in core.preemption.nominations.values())
    waiting.update(entry.shape.queue for entry in nominees if isinstance(entry, PendingJob))
    return {queue.name: (waiting[queue.name], running[queue.name]) for queue in queues.all}


def gang_statuses(core: Core, now: float) -> list[GangStatus]:
    return [_gang_status(core, gang, now) for gang in core.gangs.all.values()]


def _gang_status(core: Core, gang: Gang, now: float) -> GangStatus:
    entry = gang.entry or next(iter(gang.single.values()), None)
    status = GangStatus(
        *gang.key,
        "assembling",
        gang.terms,
        list(gang.running),
        list(gang.waiting),
        gang.running_roles.copy(),
        Counter(job.ask.role for job in gang.waiting.values()),
        reason(core, entry, now) if entry else gang_reason(gang, numbers=True) if gang.waiting else "",
        None if gang.deadline == inf else gang.deadline,
        core.cluster.totals(core.gangs.floors.kept(gang)),
    )
    if gang.running:
        status.phase = "ending" if gang.ending else "running"
    elif gang.entry:
        status.phase = "queued" if gang.entry.state is QUEUED else "preempting"
    return status

"""Quick answers about the jobs and the machine as they are now."""

from collections import Counter
from collections.abc import Iterator
from math import inf
from typing import Literal

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.engine.core import Core
from fluxsched.core.gangs.gang import Gang
from fluxsched.core.jobs.state import PendingJob
from fluxsched.core.model.amounts import Totals
from fluxsched.core.model.job_state import ENDING, EVICTED, HIBERNATING, RUNNING, JobState
from fluxsched.core.model.placement import Placement
from fluxsched.core.queries.reasons import gang_reason, plain_reason, reason
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.timeline.calendar import Reservation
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
    pauses = core.preemption.pauses
    if job := core.waiting.get(job_id):
        return JobState.QUEUED if job.queued else JobState.PARKED
    if job_id in pauses.paused:
        return JobState(pauses.paused[job_id].state)
    if job_id in pauses.leaving:
        return HIBERNATING if pauses.leaving[job_id].deadline < inf else EVICTED
    return (ENDING if core.running[job_id].ending else RUNNING) if job_id in core.running else None


def paused_by_hand(core: Core, job_id: int) -> bool:
    paused = core.preemption.pauses.paused.get(job_id)
    return bool(paused and paused.by_hand)


def paused_count(core: Core) -> int:
    return len(core.preemption.pauses.paused)


def running_reason(core: Core, job_id: int) -> str:
    """Why a job that holds resources is paused or leaving; empty if it is neither."""
    pauses = core.preemption.pauses
    told = pauses.paused.get(job_id) or pauses.leaving.get(job_id)
    text = (told.note or "paused by hand") if told else ""
    if job_id in pauses.paused and not paused_by_hand(core, job_id):
        borrowers = sorted(each for each, loans in core.state.borrowed.items() if job_id in loans)
        if borrowers:
            others = f" and {len(borrowers) - 1} more" * (len(borrowers) > 1)
            text += f"; it goes on once its cores are back from job {borrowers[0]}{others}"
    return text


def last_told(core: Core, job: PendingJob) -> tuple[str, float | None]:
    """The reason and the estimate that the job manager has for a waiting job."""
    return job.told_reason or plain_reason(core, job), job.told_estimate


def refusal(core: Core, ask: Ask, user: int | None = None) -> str:
    """Why a job would be denied; empty if it would not. It leaves nothing in any cache."""
    return core.state.shapes.peek(ask.request).refusal


def free_now(core: Core) -> FreeIndex:
    """What is free, on nodes that are up or not. It must not be changed."""
    return core.state.timeline.view


def held(core: Core, ranks: BitMap) -> Placement:
    """All that jobs hold on these nodes, or that is kept for them."""
    return core.state.timeline.held(ranks)


def holders(core: Core) -> Iterator[tuple[int | None, Placement]]:
    """What each job holds. None stands for room that is kept for a waiting job."""
    yield from ((job.id, job.placement) for job in core.running.values())
    yield from ((None, placement) for _, holder, placement in core.state.timeline.by_end if holder < 0)


def overrunning(core: Core, reservation: Reservation) -> list[int]:
    """The jobs that may still run on a reservation's nodes when it begins, and are not its users'."""
    return sorted(
        job.id
        for job in core.running.values()
        if not 0 < job.expiration <= reservation.start
        and job.user not in reservation.users
        and job.placement.touches(reservation.ranks)
    )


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
        status.phase = "queued" if gang.entry.queued else "preempting"
    return status

"""Looks ahead by running the planner itself on a copy of the timeline, with every job running to its limit.

All of this only reads. It is written as generators that yield after each small slice of work, so that the
daemon can put grants first. They work from a copy, which the state may meanwhile leave behind.
"""

from collections.abc import Iterable, Mapping
from math import inf

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.engine.core import Core
from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.slices import Slices as Slices
from fluxsched.core.model.slices import finish as finish
from fluxsched.core.pending.job_class import FOREVER, QueueEntry, SortKey
from fluxsched.core.policies.planner import Planner
from fluxsched.core.preemption.victims import Victim
from fluxsched.core.timeline.witness import PlannedStart

_SLICE_STEPS = 40
_SLICE_GROUPS = 32
_PREEMPTORS = 4  # how many of the first entries are checked for a start by preemption


class Start(Struct, gc=False):
    time: float
    placement: Placement
    victims: frozenset[int] = frozenset()


def fork(state: SchedulerState, keys: Iterable[SortKey]) -> Slices[Planner]:
    """A planner of its own, with copies of these entries and of their reservations."""
    planner = Planner(state.timeline.copy(), state.settings)
    promises = dict(state.planner.policy.promises())
    planned_starts = {}
    yield
    for count, (priority, tier, rank, submitted, job, entry) in enumerate(keys, 1):
        twin = QueueEntry(
            job, -priority, submitted, entry.duration, entry.shape, tier, rank, entry.overdue_at
        )
        planner.add(twin)
        if old := promises.get(job):
            planned_starts[job] = PlannedStart(twin, old.start, old.fit, old.witness)
        if count % _SLICE_GROUPS == 0:
            yield
    planner.policy.adopt(planned_starts)
    return planner


def run_now(
    planner: Planner,
    now: float,
    starts: dict[int, Start],
    further: Mapping[int, list[QueueEntry]] | None = None,
) -> Slices[None]:
    """Start on a fork all that would start at this time. `further` queue once their gang has started."""

    def start(entry: QueueEntry, fit: Fit, in_order: bool) -> None:
        placement = planner.timeline.cluster.join(fit)
        starts[entry.id] = Start(now, placement)
        planner.hold(entry.id, now + entry.duration, placement, entry.shape.unit_count)
        for member in further.get(entry.id, ()) if further else ():
            planner.add(member)

    planner.catch_up(now)
    while not planner.run(now, Budget(_SLICE_STEPS), start):
        yield


def _further_members(core: Core, keys: list[SortKey]) -> Slices[dict[int, list[QueueEntry]]]:
    """Copies of each queued gang's members above its minimum, taking the oldest to be the minimum."""
    further: dict[int, list[QueueEntry]] = {}
    left = core.state.settings.plan_depth
    for key in keys if core.gangs.all else ():
        entry = key[5]
        gang = core.gangs.all.get(entry.gang) if isinstance(entry, GangEntry) else None
        if gang and gang.entry is entry and len(gang.waiting) > gang.terms.min and left > 0:
            further[entry.id] = [
                QueueEntry(job.id, job.priority, job.submitted, job.duration, job.shape, rank=job.rank)
                for job in gang.further(left)
                if job.id != entry.id and not job.shape.refusal
            ]
            left -= len(further[entry.id])
            yield
    return further


def _preemptors(
    core: Core, keys: list[SortKey], now: float
) -> Slices[list[tuple[PlannedStart, list[Victim]]]]:
    """Those of the first entries that will start by preempting, each on other nodes than the ones before."""
    state, preemption = core.state, core.preemption
    queue, taken = state.planner.queue, BitMap()
    found: list[tuple[PlannedStart, list[Victim]]] = []
    for key in keys[:_PREEMPTORS] if preemption.candidates.all else ():
        entry = key[5]
        if not entry.queued or (job_class := queue.classes[entry.shape]).aside:
            continue
        if state.settings.policy == "fcfs" and not queue.leads(entry.key(), job_class.pool) and not found:
            continue
        if each := preemption.plan.find(entry, job_class.pool.usable - taken, now):
            found.append(each)
            taken |= each[0].witness.ranks
        yield
    return found


def forecast(
    core: Core, keys: list[SortKey], now: float, until: int | None = None
) -> Slices[dict[int, Start]]:
    """When and where each of these entries should start. It stops once the entry `until` has."""
    state, preemption = core.state, core.preemption
    conservative = state.settings.policy == "conservative"
    preemptors = yield from _preemptors(core, keys, now)
    changed = preemption.plan.spoken_for(now)
    for promise, victims in preemptors:
        for job in (running_job.id for victim in victims for running_job in victim.jobs):
            allocation, terms = state.timeline.allocations.get(job), preemption.candidates.all.get(job)
            if allocation and terms and not terms.pausable:  # a paused job comes back
                changed.setdefault(job, [(min(promise.start, allocation[0]), job, allocation[2])])
    starts: dict[int, Start] = {}
    planner = state.planner
    if changed or not conservative:
        planner = yield from fork(state, keys)
        for holder, parts in changed.items():
            planner.release(holder)
            for end, part_holder, placement in parts:
                planner.hold(part_holder, end, placement)
            yield
        planner.policy.disturb()
        if conservative:
            yield from run_now(planner, now, starts)
        else:
            yield from _run_on(planner, now, starts, (yield from _further_members(core, keys)), until)
    if conservative:
        starts |= {job: Start(each.start, each.witness) for job, each in planner.policy.promises().items()}
    for promise, victims in preemptors:
        if (own := starts.get(promise.entry.id)) is None or promise.start <= own.time:
            gone = frozenset(running_job.id for victim in victims for running_job in victim.jobs)
            starts[promise.entry.id] = Start(promise.start, promise.witness, gone)
    return starts


def _run_on(
    planner: Planner,
    now: float,
    starts: dict[int, Start],
    further: dict[int, list[QueueEntry]],
    until: int | None,
) -> Slices[None]:
    timeline = planner.timeline
    while planner.queue.size and until not in starts:
        yield from run_now(planner, now, starts, further)
        later = min(
            timeline.by_end[0][0] if timeline.by_end else inf,
            planner.wake_at,
            timeline.calendar.next_change(now),
        )
        if later == inf or now >= FOREVER:
            break
        if later >= timeline.calendar.next_change(now):
            for job_class in planner.cluster_changed(timeline.cluster.ranks):
                planner.recheck(job_class, False)
                yield
        now = later
        while timeline.by_end and timeline.by_end[0][0] <= now:
            planner.release(timeline.by_end[0][1])
            yield

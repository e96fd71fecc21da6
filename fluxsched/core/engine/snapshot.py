"""The core's whole state as plain data. Indexes and projections are left out, and are built again from it."""

from collections import Counter
from copy import copy
from typing import Any

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.core.engine.lifecycle import Lifecycle
from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.jobs.state import PendingJob, RunningJob
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.model.events import Inventory, Restore
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.settings import Settings
from fluxsched.core.pending.job_class import FOREVER, NORMAL, URGENT, QueueEntry
from fluxsched.core.preemption.nomination import Nomination, holder_of
from fluxsched.core.preemption.pauses import Leaving, Paused
from fluxsched.core.timeline.calendar import Calendar, Reservation
from fluxsched.core.timeline.timeline import Allocation
from fluxsched.core.timeline.witness import PlannedStart
from fluxsched.formats.request import Ask


class Waiting(Struct, array_like=True, gc=False):
    id: int
    ask: Ask
    user: int
    priority: int
    submitted: float
    tier: int
    rank: float
    overdue_at: float
    told_reason: str | None
    told_estimate: float | None


class GangState(Struct, array_like=True):
    user: int
    name: str
    deadline: float | None
    floor_until: float | None
    floor_id: int
    impossible: dict[int, float]
    lost: dict[str, int]
    ending: bool
    recovering: bool


class Plan(Struct, array_like=True):
    """A reservation or a nomination. `members` are those of a gang's fit."""

    entry: int
    members: list[int]
    fit: Fit
    start: float = 0.0
    victims: list[int] = field(default_factory=list)


class Snapshot(Struct):
    settings: Settings
    inventory: Inventory
    shrunk: BitMap
    now: float
    hold_until: float
    reservations: list[Reservation]
    running: list[RunningJob]
    tenures: list[Allocation]
    borrowed: dict[int, dict[int, Placement]]
    noted_memory: list[int]
    waiting: list[Waiting]
    gangs: list[GangState]
    bookings: list[Plan]
    claims: list[Plan]
    paused: dict[int, Paused]
    leaving: dict[int, Leaving]
    swift: dict[str, Any] | None
    restored: list[Restore]


def _members(entry: QueueEntry) -> list[int]:
    return [job.id for job in entry.members] if isinstance(entry, GangEntry) else []


def take_snapshot(jobs: Lifecycle, hold_until: float, restored: list[Restore]) -> Snapshot:
    state, gangs, preemption = jobs.state, jobs.gangs, jobs.preemption
    waiting = [
        Waiting(
            job.id, job.ask, job.user, job.priority, job.submitted,
            job.tier, job.rank, job.overdue_at, job.told_reason, job.told_estimate,
        )
        for job in state.waiting
    ]  # fmt: skip
    waiting.sort(key=lambda job: job.submitted)
    gang_states = [
        GangState(
            *gang.key, gang.deadline, gang.floor_until, gang.floor_id,
            dict(gang.impossible), dict(gang.lost), gang.ending, gang.recovering,
        )
        for gang in gangs.all.values()
    ]  # fmt: skip
    promises = state.planner.policy.promises().values()
    return Snapshot(
        state.settings,
        state.cluster.inventory(),
        state.cluster.shrunk,
        state.now,
        hold_until,
        list(state.timeline.calendar.reservations.values()),
        list(state.running.values()),
        state.timeline.by_end.copy(),
        state.borrowed,
        sorted(state.noted_memory),
        waiting,
        gang_states,
        [Plan(each.entry.id, _members(each.entry), each.fit, each.start) for each in promises],
        [
            Plan(job, _members(each.entry), each.fit, each.since, each.victims)
            for job, each in preemption.nominations.items()
        ],
        preemption.pauses.paused,
        preemption.pauses.leaving,
        state.swift.state() if state.swift else None,
        list(restored),
    )


def load_snapshot(snapshot: Snapshot, jobs: Lifecycle) -> None:
    """Into empty state, which may have other settings. The snapshot itself stays as it is."""
    state, gangs, preemption = jobs.state, jobs.gangs, jobs.preemption
    state.now = snapshot.now
    state.timeline.calendar = Calendar(snapshot.reservations)
    state.borrowed = {job: dict(loans) for job, loans in snapshot.borrowed.items()}
    state.noted_memory = set(snapshot.noted_memory)
    preemption.pauses.paused = {job: copy(each) for job, each in snapshot.paused.items()}
    preemption.pauses.leaving = {job: copy(each) for job, each in snapshot.leaving.items()}
    for running_job in map(copy, snapshot.running):
        state.running[running_job.id] = running_job
        preemption.granted(running_job)
        if running_job.gone_by > state.now:
            preemption.pauses.freeing[running_job.id] = running_job.gone_by
        if running_job.ask and running_job.ask.gang:
            gangs.restore(running_job)
    for end, holder, placement in snapshot.tenures:
        state.planner.hold(holder, end, placement, state.unit_count(holder, placement))
    same_order = (snapshot.settings.policy, snapshot.settings.order) == (
        state.settings.policy,
        state.settings.order,
    )
    for each in snapshot.waiting:
        shape = state.shapes.get(each.ask.request, state.scope(each.user))
        job = PendingJob(
            each.id, each.priority, each.submitted, each.ask.duration or FOREVER, shape,
            ask=each.ask, user=each.user, told_reason=each.told_reason, told_estimate=each.told_estimate,
        )  # fmt: skip
        if same_order:
            job.rank, job.overdue_at = each.rank, each.overdue_at
            job.tier = URGENT if each.tier == URGENT else NORMAL  # a gang hurries its members anew
        elif state.order:
            state.rank(job, shape)
        state.waiting.add(job)
        jobs.line_up(job)
    for saved in snapshot.gangs:
        if gang := gangs.all.get((saved.user, saved.name)):
            gang.deadline, gang.ending, gang.recovering = saved.deadline, saved.ending, saved.recovering
            gang.impossible.update(
                {job: due for job, due in saved.impossible.items() if job in gang.impossible}
            )
            gang.lost = Counter(saved.lost)
            if saved.floor_until is not None:
                gangs.floors.enter(gang, saved.floor_until, saved.floor_id)
        elif saved.floor_until is not None:
            gangs.floors.discard((saved.user, saved.name), saved.floor_id)
    gangs.reconcile()
    _load_plans(snapshot, jobs)


def _load_plans(snapshot: Snapshot, jobs: Lifecycle) -> None:
    state, gangs, preemption = jobs.state, jobs.gangs, jobs.preemption

    def entry_of(plan: Plan) -> QueueEntry | None:
        job = state.waiting.get(plan.entry)
        gang = gangs.of(job) if job else None
        entry = gang.entry if gang and plan.members else job
        return (
            entry
            if entry and entry.queued and entry.id == plan.entry and _members(entry) == plan.members
            else None
        )

    join = state.cluster.join
    for plan in snapshot.claims:
        if entry := entry_of(plan):
            state.planner.remove(entry)
            preemption.nominations[plan.entry] = Nomination(
                entry, plan.fit, join(plan.fit), plan.victims, plan.start
            )
        elif holder_of(plan.entry) in state.timeline.allocations:
            state.planner.release(holder_of(plan.entry))
    if snapshot.settings.policy == state.settings.policy:
        groups = ((entry_of(plan), plan) for plan in snapshot.bookings)
        state.planner.policy.adopt(
            {
                plan.entry: PlannedStart(entry, plan.start, plan.fit, join(plan.fit))
                for entry, plan in groups
                if entry
            }
        )
    state.planner.policy.disturb()
    preemption.notice(more_room=True)

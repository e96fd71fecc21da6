"""The core's whole state as plain data. Indexes and shadows are left out, and are built again from it."""

from collections import Counter
from copy import copy
from typing import Any

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.core.board import Tenure
from fluxsched.core.books import Holding, Job
from fluxsched.core.calendar import Calendar, Reservation
from fluxsched.core.claim import Claim, holder_of
from fluxsched.core.events import Inventory, Restore
from fluxsched.core.gang import GangGroup
from fluxsched.core.lane import FOREVER, NORMAL, URGENT, Group
from fluxsched.core.lifecycle import Lifecycle
from fluxsched.core.matcher import Fit
from fluxsched.core.pauses import Leaving, Paused
from fluxsched.core.placement import Placement
from fluxsched.core.settings import Settings
from fluxsched.core.witness import Booking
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
    """A reservation or a claim. `members` are those of a gang's fit."""

    group: int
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
    running: list[Holding]
    tenures: list[Tenure]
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


def _members(group: Group) -> list[int]:
    return [job.id for job in group.members] if isinstance(group, GangGroup) else []


def take_snapshot(jobs: Lifecycle, hold_until: float, restored: list[Restore]) -> Snapshot:
    books, gangs, preemption = jobs.books, jobs.gangs, jobs.preemption
    waiting = [
        Waiting(
            job.id, job.ask, job.user, job.priority, job.submitted,
            job.tier, job.rank, job.overdue_at, job.told_reason, job.told_estimate,
        )
        for job in books.waiting
    ]  # fmt: skip
    waiting.sort(key=lambda job: job.submitted)
    gang_states = [
        GangState(
            *gang.key, gang.deadline, gang.floor_until, gang.floor_id,
            dict(gang.impossible), dict(gang.lost), gang.ending, gang.recovering,
        )
        for gang in gangs.all.values()
    ]  # fmt: skip
    promises = books.planner.rule.promises().values()
    return Snapshot(
        books.settings,
        books.machine.inventory(),
        books.machine.shrunk,
        books.now,
        hold_until,
        list(books.board.calendar.reservations.values()),
        list(books.running.values()),
        books.board.by_end.copy(),
        books.borrowed,
        sorted(books.noted_memory),
        waiting,
        gang_states,
        [Plan(each.group.id, _members(each.group), each.fit, each.start) for each in promises],
        [
            Plan(job, _members(each.group), each.fit, each.since, each.victims)
            for job, each in preemption.claims.items()
        ],
        preemption.pauses.paused,
        preemption.pauses.leaving,
        books.swift.state() if books.swift else None,
        list(restored),
    )


def load_snapshot(snapshot: Snapshot, jobs: Lifecycle) -> None:
    """Into empty books, which may have other settings. The snapshot itself stays as it is."""
    books, gangs, preemption = jobs.books, jobs.gangs, jobs.preemption
    books.now = snapshot.now
    books.board.calendar = Calendar(snapshot.reservations)
    books.borrowed = {job: dict(loans) for job, loans in snapshot.borrowed.items()}
    books.noted_memory = set(snapshot.noted_memory)
    preemption.pauses.paused = {job: copy(each) for job, each in snapshot.paused.items()}
    preemption.pauses.leaving = {job: copy(each) for job, each in snapshot.leaving.items()}
    for holding in map(copy, snapshot.running):
        books.running[holding.id] = holding
        preemption.granted(holding)
        if holding.gone_by > books.now:
            preemption.pauses.freeing[holding.id] = holding.gone_by
        if holding.ask and holding.ask.gang:
            gangs.restore(holding)
    for end, holder, placement in snapshot.tenures:
        books.planner.hold(holder, end, placement, books.price(holder, placement))
    same_order = (snapshot.settings.policy, snapshot.settings.order) == (
        books.settings.policy,
        books.settings.order,
    )
    for each in snapshot.waiting:
        shape = books.shapes.get(each.ask.request, books.siting(each.user))
        job = Job(
            each.id, each.priority, each.submitted, each.ask.duration or FOREVER, shape,
            ask=each.ask, user=each.user, told_reason=each.told_reason, told_estimate=each.told_estimate,
        )  # fmt: skip
        if same_order:
            job.rank, job.overdue_at = each.rank, each.overdue_at
            job.tier = URGENT if each.tier == URGENT else NORMAL  # a gang hurries its members anew
        elif books.order:
            books.rank(job, shape)
        books.waiting.add(job)
        jobs.line_up(job)
    for state in snapshot.gangs:
        if gang := gangs.all.get((state.user, state.name)):
            gang.deadline, gang.ending, gang.recovering = state.deadline, state.ending, state.recovering
            gang.impossible.update(
                {job: due for job, due in state.impossible.items() if job in gang.impossible}
            )
            gang.lost = Counter(state.lost)
            if state.floor_until is not None:
                gangs.floors.enter(gang, state.floor_until, state.floor_id)
        elif state.floor_until is not None:
            gangs.floors.discard((state.user, state.name), state.floor_id)
    gangs.tend()
    _load_plans(snapshot, jobs)


def _load_plans(snapshot: Snapshot, jobs: Lifecycle) -> None:
    books, gangs, preemption = jobs.books, jobs.gangs, jobs.preemption

    def group_of(plan: Plan) -> Group | None:
        job = books.waiting.get(plan.group)
        gang = gangs.of(job) if job else None
        group = gang.group if gang and plan.members else job
        return (
            group
            if group and group.queued and group.id == plan.group and _members(group) == plan.members
            else None
        )

    join = books.machine.join
    for plan in snapshot.claims:
        if group := group_of(plan):
            books.planner.remove(group)
            preemption.claims[plan.group] = Claim(group, plan.fit, join(plan.fit), plan.victims, plan.start)
        elif holder_of(plan.group) in books.board.tenures:
            books.planner.release(holder_of(plan.group))
    if snapshot.settings.policy == books.settings.policy:
        groups = ((group_of(plan), plan) for plan in snapshot.bookings)
        books.planner.rule.adopt(
            {
                plan.group: Booking(group, plan.start, plan.fit, join(plan.fit))
                for group, plan in groups
                if group
            }
        )
    books.planner.rule.disturb()
    preemption.notice(more_room=True)

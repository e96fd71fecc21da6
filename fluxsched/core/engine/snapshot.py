"""Turns the core's state into records and back.

A core goes on from its own snapshot, so that it and a restored one decide alike. The jobs and the timeline
are the same in both already. The rest is small, and both make it anew with `rebuild`.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from math import inf
from typing import Any

from msgspec import Struct

from fluxsched.core.engine import records
from fluxsched.core.engine.lifecycle import Lifecycle
from fluxsched.core.engine.records import GangState, Plan, QueuedGang, Snapshot, Waiting, holder_of, owner_of
from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.jobs import accounting
from fluxsched.core.jobs.job import PendingJob, RunningJob
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import UNBOUNDED, Budget
from fluxsched.core.model.allocation import JOB, NOMINATION, Allocation, Owner
from fluxsched.core.model.job_state import (
    ENDING,
    EVICTED,
    HIBERNATING,
    PARKED,
    QUEUED,
    RUNNING,
    STUCK,
    JobState,
)
from fluxsched.core.model.placement import NOTHING
from fluxsched.core.model.unit_count import WHOLE_NODE, UnitCount
from fluxsched.core.pending.queue_entry import NORMAL, URGENT, QueueEntry, SortKey
from fluxsched.core.planning.planner import Planner
from fluxsched.core.preemption.nomination import Nomination
from fluxsched.core.timeline.timeline import PlannedStart

Lists = dict[str, Iterator[Any]]
"""A snapshot's long lists, by field. They are of its moment, whenever they are read."""


class Unbuilt(Struct):
    """All that `rebuild` needs."""

    parked: list[PendingJob]  # members of gangs, and nominees
    gangs: list[GangState]
    planned_starts: list[Plan]
    nominations: list[Plan]


def _members(entry: QueueEntry) -> list[int]:
    return [job.id for job in entry.members] if isinstance(entry, GangEntry) else []


def _plan(entry: QueueEntry, fit: Fit, time: float, victims: list[int]) -> Plan:
    return Plan(entry.id, _members(entry), fit, time, victims)


def take_apart(lifecycle: Lifecycle, all_gangs: bool = False) -> Unbuilt:
    """Leaves only plain jobs and settled gangs in the queue. Room that is kept stays held."""
    state, gangs, nominations = lifecycle.state, lifecycle.gangs, lifecycle.preemption.nominations
    nominees = [each.entry for each in nominations.values()]
    unsettled = [gang for gang in gangs.all.values() if all_gangs or not gangs.is_settled(gang)]
    unbuilt = Unbuilt(
        [job for job in nominees if isinstance(job, PendingJob) and not job.ask.gang]
        + [job for gang in unsettled for job in gang.waiting.values()],
        [
            GangState(
                *gang.key, gang.deadline, gang.floor_until, holder_of(gang.floor_owner),
                dict(gang.impossible), dict(gang.lost), gang.ending, gang.recovering,
            )
            for gang in unsettled
        ],
        [_plan(each.entry, each.fit, each.start, []) for each in state.planner.backfill.promises().values()],
        [_plan(each.entry, each.fit, each.since, each.victims) for each in nominations.values()],
    )  # fmt: skip
    state.planner.close()
    if ledger := state.ledger:
        for owner in [*(each.owner for each in nominations.values()), *gangs.floors.open_gangs]:
            ledger.release(owner, state.now)
    nominations.clear()
    for entry in nominees:
        entry.move(PARKED)
    gangs.disband(unsettled)
    if state.pending.shared:  # a snapshot has the shares, and not what is due to change in the order
        state.pending.shared.renew()
        state.pending.reorder(state.now)
    return unbuilt


def rebuild(lifecycle: Lifecycle, unbuilt: Unbuilt) -> None:
    state, gangs, preemption = lifecycle.state, lifecycle.gangs, lifecycle.preemption
    state.timeline.planned_starts.clear()
    state.planner = Planner(state.timeline, state.pending, state.queues, state.settings)
    for running in state.jobs.running.values():
        if running.ask and running.ask.gang:
            gangs.restore(running)
    for job in unbuilt.parked:
        job.tier = URGENT if job.tier == URGENT else NORMAL  # a gang hurries its members anew
        lifecycle.line_up(job)
    for saved in unbuilt.gangs:
        if gang := gangs.all.get((saved.user, saved.name)):
            gang.deadline, gang.ending, gang.recovering = saved.deadline, saved.ending, saved.recovering
            gang.impossible.update(
                {job: due for job, due in saved.impossible.items() if job in gang.impossible}
            )
            gang.lost = Counter(saved.lost)
            if saved.floor_until is not None:
                gangs.floors.enter(gang, saved.floor_until, owner_of(saved.floor_holder))
        elif saved.floor_until is not None:
            gangs.floors.discard((saved.user, saved.name), owner_of(saved.floor_holder))
    gangs.reconcile(Budget(UNBOUNDED))

    def entry_of(plan: Plan) -> QueueEntry | None:
        job = state.jobs.waiting.get(plan.entry)
        gang = gangs.of(job) if job and plan.members else None
        entry = gang.entry if gang else job
        return (
            entry
            if entry and (entry.state, entry.id, _members(entry)) == (QUEUED, plan.entry, plan.members)
            else None
        )

    join = state.cluster.join
    for plan in unbuilt.nominations:
        if entry := entry_of(plan):
            preemption.nominations.add(Nomination(entry, plan.fit, join(plan.fit), plan.victims, plan.start))
        else:
            state.timeline.rebook(Owner(NOMINATION, plan.entry), 0, NOTHING)
    state.planner.backfill.adopt(
        PlannedStart(entry, plan.start, plan.fit, join(plan.fit))
        for plan in unbuilt.planned_starts
        if (entry := entry_of(plan))
    )
    preemption.reset()


def _waiting(key: SortKey) -> Waiting:
    """The key has all that may have changed since it was made."""
    job = key.entry
    assert isinstance(job, PendingJob)
    priority = int(-key.precedence) if key.tier else job.priority
    return Waiting(job.id, job.ask, job.user, priority, job.submitted, key.tier, key.rank, job.overdue_at)


def _running(job: RunningJob) -> records.Running:
    return records.Running(
        job.id, job.ask, job.user, job.priority, job.submitted, job.placement, job.start, job.expiration,
        job.state in (ENDING, STUCK), job.deadline if job.state is ENDING else 0.0,
    )  # fmt: skip


def _tenure(each: Allocation) -> records.Tenure:
    unit, amount = (None, 0) if each.units.unit is WHOLE_NODE else each.units
    return records.Tenure(each.end, holder_of(each.owner), each.placement, unit, amount)


def _paused(job: RunningJob) -> records.Paused:
    return records.Paused(job.state.value, job.deadline, job.note, job.by_hand)


def save(lifecycle: Lifecycle, unbuilt: Unbuilt) -> tuple[Snapshot, Lists]:
    """For a state that is taken apart. The long lists are empty in the snapshot, and come apart from it."""
    state, jobs = lifecycle.state, lifecycle.state.jobs
    settled = lifecycle.gangs.all.values()
    snapshot = Snapshot(
        settings=state.settings,
        inventory=state.cluster.inventory(),
        shrunk=state.cluster.shrunk,
        now=state.now,
        hold_until=0.0,
        reservations=list(state.timeline.calendar.reservations.values()),
        running=[],
        tenures=[],
        borrowed={job: dict(loans) for job, loans in state.loans.items()},
        noted_memory=[job.id for job in jobs.running.values() if job.noted],
        waiting=[],
        gangs=unbuilt.gangs,
        bookings=unbuilt.planned_starts,
        claims=unbuilt.nominations,
        paused={job.id: _paused(job) for job in jobs.stopped.values()},
        leaving={job.id: records.Leaving(job.note, job.deadline) for job in jobs.leaving.values()},
        restored=[],
        learned=state.queues.learned(),
        lessons=(lifecycle.holdings.observed, lifecycle.holdings.saved),
        demand=state.cluster.demand.state(),
        awaits_property=state.awaits_property,
    )
    queued_gangs = [
        QueuedGang(list(gang.waiting), _members(gang.entry), gang.entry.tier == URGENT)
        for gang in settled
        if gang.entry
    ]
    apart = [*unbuilt.parked, *(job for gang in settled for job in gang.waiting.values())]
    queued = (_waiting(key) for key in state.pending.freeze() if isinstance(key.entry, PendingJob))
    return snapshot, {
        "running": iter(list(map(_running, jobs.running.values()))),
        "tenures": map(_tenure, list(state.timeline.allocations.values())),
        "accounts": iter(state.ledger.save() if state.ledger else ()),
        "queued_gangs": iter(queued_gangs),
        "waiting": chain([_waiting(job.own_key()) for job in apart], queued),
    }


def load(lifecycle: Lifecycle, snapshot: Snapshot) -> Unbuilt:
    """Into an empty state, which is left taken apart. The snapshot itself stays as it is."""
    state, jobs = lifecycle.state, lifecycle.state.jobs
    state.planner.close()
    state.now, state.awaits_property = snapshot.now, snapshot.awaits_property
    state.queues.restore({"swift": snapshot.swift} if snapshot.swift else snapshot.learned)
    lifecycle.holdings.observed, lifecycle.holdings.saved = snapshot.lessons
    if snapshot.demand is not None:
        state.cluster.demand.load(snapshot.demand)
    for reservation in snapshot.reservations:
        state.timeline.calendar.add(reservation)
    _load_running(lifecycle, snapshot)
    if ledger := state.ledger:
        ledger.machine_changed()
        for running in jobs.running.values():
            accounting.charge(ledger, running, state.now)
        ledger.load(snapshot.accounts)
    unbuilt = Unbuilt([], snapshot.gangs, snapshot.bookings, snapshot.claims)
    nominees = {plan.entry for plan in snapshot.claims}
    settled = {job for gang in snapshot.queued_gangs for job in gang.waiting}
    for each in snapshot.waiting:
        ask = each.ask
        job = PendingJob(
            each.id, PARKED, each.priority, each.submitted, state.queues[ask.queue].duration(ask),
            state.shape(ask, each.user), ask.preempts, each.tier, each.rank, each.overdue_at,
            ledger.payer_of(ask, each.user) if ledger else None, ask=ask, user=each.user,
        )  # fmt: skip
        jobs.waiting.add(job)
        if not (ask.gang or job.id in nominees):
            state.pending.add(job)
        elif job.id not in settled:
            unbuilt.parked.append(job)
    for gang in snapshot.queued_gangs:
        lifecycle.gangs.settle(
            list(filter(None, map(jobs.waiting.get, gang.waiting))), gang.members, gang.urgent
        )
    if ledger:
        ledger.changed.clear()
    return unbuilt


def _load_running(lifecycle: Lifecycle, snapshot: Snapshot) -> None:
    state, jobs, noted = lifecycle.state, lifecycle.state.jobs, set(snapshot.noted_memory)
    for each in snapshot.running:
        job = jobs.running[each.id] = RunningJob(
            each.id, RUNNING, each.ask, each.user, each.priority, each.submitted, each.placement,
            each.start, each.expiration, Owner(JOB, each.id), noted=each.id in noted,
        )  # fmt: skip
        if each.ending and each.id not in snapshot.paused and each.id not in snapshot.leaving:
            job.state, job.deadline = (ENDING, each.gone_by) if each.gone_by else (STUCK, inf)
            jobs.file(job)
        lifecycle.preemption.granted(job)
    for job_id, paused in snapshot.paused.items():
        job = jobs.running[job_id]
        job.state, job.deadline, job.note, job.by_hand = (
            JobState(paused.state),
            paused.deadline,
            paused.note,
            paused.by_hand,
        )
        jobs.file(job)
    for job_id, leaving in snapshot.leaving.items():
        job = jobs.running[job_id]
        job.state, job.deadline, job.note = (
            HIBERNATING if leaving.deadline < inf else EVICTED,
            leaving.deadline,
            leaving.note,
        )
        jobs.file(job)
    for borrower, loans in snapshot.borrowed.items():
        for lender, loan in loans.items():
            state.loans.lend(lender, borrower, loan)
    for tenure in snapshot.tenures:
        units = UnitCount(tenure.unit, tenure.units or 0)
        if tenure.units is None and tenure.holder >= 0:
            units = lifecycle.holdings.units_of(jobs.running[tenure.holder], tenure.placement)
        state.timeline.hold(owner_of(tenure.holder), tenure.end, tenure.placement, units)

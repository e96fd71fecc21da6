"""Gangs: jobs that start together or not at all.

A gang that has not assembled is outside the queue. Once it has, it queues as one entry. While any member
runs, further members queue one by one. Events only mark a gang; `reconcile` then puts it where it belongs.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import islice
from math import inf

from msgspec.structs import replace
from pyroaring import FrozenBitMap

from fluxsched.core.gangs.floors import Floors
from fluxsched.core.gangs.gang import Gang, GangEntry, GangKey
from fluxsched.core.gangs.gang_payer import pay_together
from fluxsched.core.gangs.gang_shape import GangShape
from fluxsched.core.jobs.job import PendingJob, RunningJob
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.matching.shape import JobShape, ShapeScope
from fluxsched.core.model.allocation import FOREVER, JOB
from fluxsched.core.model.changes import Change, Delayed, NodesChanged, Released
from fluxsched.core.model.job_state import PARKED, QUEUED
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.queue_entry import FIRST_OF_ALL, HURRIED, NORMAL, URGENT, QueueEntry
from fluxsched.formats.duration import format_duration
from fluxsched.formats.errors import quoted

_DOOM_GRACE = 1.0  # seconds for the siblings of an impossible member to arrive and be denied with it
_GANG_STEPS = 8

Grant = Callable[[PendingJob, Placement, bool, dict[int, Placement] | None], RunningJob]


class Gangs:
    def __init__(self, state: SchedulerState, withdraw: Callable[[QueueEntry], None], grant: Grant) -> None:
        self._state, self._withdraw, self._grant = state, withdraw, grant
        self.all: dict[GangKey, Gang] = {}
        self.floors = Floors(state)
        self.marked: OrderedDict[GangKey, Gang] = OrderedDict()
        self._timers: list[tuple[float, GangKey]] = []
        state.changes.subscribe(self.on_change, Released, NodesChanged)

    def on_change(self, change: Change) -> None:
        """There may be room now for the members that a floor is kept for."""
        if type(change) is not Released:
            for gang in self.floors.open_gangs.values():
                self.mark(gang)
        elif self.floors.short and change.allocation.owner.kind is JOB:
            for gang in self.floors.short.values():
                self.mark(gang)

    def is_settled(self, gang: Gang) -> bool:
        """Whether it only waits in the queue."""
        queued = gang.entry is not None and gang.entry.state is QUEUED
        return queued and not (gang.running or gang.impossible or gang.key in self.marked)

    def disband(self, gangs: Iterable[Gang]) -> None:
        """Forget these, which are at least all that are not settled. Their floors' room stays held."""
        for gang in gangs:
            self._regroup(gang)
            self._park(gang)
            del self.all[gang.key]
        for gang in self.all.values():
            gang.forget_history()
        for known in self.marked, self._timers, self.floors.open_gangs, self.floors.short:
            known.clear()

    def settle(self, waiting: list[PendingJob], members: list[int], urgent: bool) -> None:
        """Make a settled gang again, with the entry that it had."""
        for job in waiting:
            self.join(job)
        _, gang = self.marked.popitem()
        self._queue(gang, [gang.waiting[job] for job in members], urgent)

    @property
    def wake_at(self) -> float:
        return self._timers[0][0] if self._timers else inf

    def of(self, job: PendingJob | RunningJob) -> Gang | None:
        return self.all.get((job.user, job.ask.gang.name)) if job.ask and job.ask.gang else None

    def _enter(self, job: PendingJob | RunningJob) -> Gang:
        assert job.ask and job.ask.gang
        terms, key = job.ask.gang, (job.user, job.ask.gang.name)
        gang = self.marked[key] = self.all[key] = self.all.get(key) or Gang(key, terms)
        gang.count_terms(terms, 1)
        return gang

    def join(self, job: PendingJob) -> None:
        gang = self._enter(job)
        gang.add_waiting(job)
        if job.shape.refusal:
            gang.impossible[job.id] = self._state.now + _DOOM_GRACE
        elif gang.entry and not gang.entry.covers(job):
            self._regroup(gang)

    def leave(self, job: PendingJob) -> None:
        """A waiting member is cancelled, denied or about to change."""
        gang = self.of(job)
        assert gang and job.ask.gang
        self.mark(gang)
        if gang.entry and job.id in gang.entry.member_ids:
            self._regroup(gang)
        self._withdraw(job)
        gang.drop_waiting(job)
        gang.count_terms(job.ask.gang, -1)

    def restore(self, running: RunningJob) -> None:
        self._enter(running).add_running(running)

    def started(self, job: PendingJob, running: RunningJob) -> None:
        gang = self.of(job)
        assert gang
        self.mark(gang)
        gang.drop_waiting(job)
        gang.add_running(running)

    def ended(self, running: RunningJob, placement: Placement) -> None:
        gang = self.of(running)
        assert gang and running.ask and running.ask.gang
        self.mark(gang)
        gang.drop_running(running)
        gang.count_terms(running.ask.gang, -1)
        if not placement.ranks <= self._state.cluster.up:
            gang.lost[running.ask.role] += 1

    def start(
        self, entry: GangEntry, fit: Fit, in_order: bool, lent: dict[int, Placement] | None = None
    ) -> None:
        gang = self.all[entry.gang]
        gang.entry = None
        for job, placement in zip(entry.members, fit, strict=False):
            if placement:
                self._grant(job, placement, in_order, lent)
        if room := fit[-1]:
            if lent:  # a paused job's cores stay booked in its name, so a floor cannot keep them
                cluster = self._state.cluster
                room = cluster.minus(room, cluster.common(room, cluster.join(lent.values())))
            self.floors.open(gang, room, self._state.now + entry.duration)
            self._set_timer(gang.floor_until, gang)

    def reshape(self) -> None:
        """The machine has changed, so each gang's shapes are to be worked out again."""
        for gang in self.all.values():
            gang.stale = True
            self.mark(gang)

    def _reshape(self, gang: Gang) -> None:
        gang.stale = False
        self._regroup(gang)
        self._park(gang)
        for job in gang.waiting.values():
            self._state.refresh(job)
        refused = (job.id for job in gang.waiting.values() if job.shape.refusal)
        gang.impossible = {job: gang.impossible.get(job, self._state.now) for job in refused}

    def mark(self, gang: Gang) -> None:
        self.marked[gang.key] = gang

    def _regroup(self, gang: Gang) -> None:
        if gang.entry:
            self._withdraw(gang.entry)
            gang.entry = None

    def _park(self, gang: Gang) -> None:
        for job in list(gang.single.values()):
            self._withdraw(job)
            gang.set_single(job, False)

    def _set_timer(self, time: float | None, gang: Gang) -> None:
        if time is not None and time < gang.timer:
            gang.timer = time
            heappush(self._timers, (time, gang.key))

    def reconcile(self, budget: Budget) -> None:
        """Nothing may start while gangs are left marked."""
        while self._timers and self._timers[0][0] <= self._state.now:
            if gang := self.all.get(heappop(self._timers)[1]):
                gang.timer = inf
                self.mark(gang)
        while self.marked and budget.steps > 0:
            gang = self.marked.popitem(last=False)[1]
            budget.steps -= _GANG_STEPS
            if gang.stale:
                self._reshape(gang)
            if gang.running and not gang.ending:
                self._grow(gang)
            else:
                self.floors.close(gang)
                self._park(gang)
                if not gang.running:
                    self._assemble(gang)
            if not gang.waiting and not gang.running:
                self.all.pop(gang.key, None)
                self.marked.pop(gang.key, None)

    def _deny(self, gang: Gang, jobs: Iterable[PendingJob], note: str = "") -> None:
        for job in list(jobs):
            self.leave(job)
            self._state.deny(job, f"gang {quoted(gang.key[1])} {note}" if note else job.shape.refusal)

    def _doomed(self, gang: Gang) -> list[PendingJob]:
        """Where nodes can join, an impossible member only waits."""
        return [] if self._state.cluster.growing else [gang.waiting[job] for job in gang.impossible]

    def _assemble(self, gang: Gang) -> None:
        state = self._state
        gang.ending = gang.recovering = False
        gang.lost.clear()
        if not gang.waiting:
            return
        if gang.complete():
            gang.deadline = None
            self._deny(gang, self._doomed(gang))
            if gang.entry and gang.entry.terms != gang.terms:
                self._regroup(gang)
            if not gang.entry:
                self._queue(gang, sorted(gang.waiting.values(), key=PendingJob.own_key))
            return
        self._regroup(gang)
        if gang.impossible and not state.cluster.growing:
            member, due = min(gang.impossible.items(), key=lambda item: item[1])
            if due <= state.now:
                refusal = gang.waiting[member].shape.refusal
                self._deny(gang, gang.waiting.values(), f"can never start: one of its members {refusal}")
                return
            self._set_timer(due, gang)
        if gang.deadline is None:
            gang.deadline = state.now + (gang.terms.timeout or inf)
        if gang.deadline <= state.now:
            waited = format_duration(gang.terms.timeout)
            self._deny(
                gang, gang.waiting.values(), f"did not assemble within {waited}: it has {gang.shortfall()}"
            )
        else:
            self._set_timer(gang.deadline, gang)

    def _queue(self, gang: Gang, in_order: list[PendingJob], urgent: bool = False) -> None:
        state, terms = self._state, gang.terms
        taken: Counter[tuple[str, JobShape]] = Counter()
        members = []
        for job in in_order:
            job.shape = shape = state.shape(job.ask, job.user)
            if not shape.refusal and taken[job.ask.role, shape] < terms.min:  # more could never be needed
                taken[job.ask.role, shape] += 1
                members.append((job, shape))
        gang_shape = GangShape(state.cluster, state.settings.search_steps, terms, members)
        if state.hopeless(gang_shape):
            self._deny(gang, gang.waiting.values(), f"of {terms.min} members {gang_shape.refusal}")
            return
        payer = None
        if state.ledger:
            payer, gang_shape, refusal = pay_together(state.ledger, gang_shape, members)
            if refusal:
                self._deny(gang, gang.waiting.values(), f"can never run: {refusal}")
                return
        jobs = gang_shape.members
        duration = max(job.duration for job in jobs) + ((terms.timeout or FOREVER) if terms.floor else 0)
        gang.entry = GangEntry(
            jobs[0].id,
            PARKED,
            jobs[0].priority,
            min(job.submitted for job in jobs),
            duration,
            gang_shape,
            preempts=all(job.preempts for job in jobs),
            tier=URGENT if urgent else NORMAL,
            rank=0.0 if urgent else max(job.rank for job in jobs),
            overdue_at=min(job.overdue_at for job in jobs),
            payer=payer,
            gang=gang.key,
            terms=terms,
            members=jobs,
            member_ids={job.id for job in jobs},
            full={(role, shape.request) for (role, shape), count in taken.items() if count == terms.min},
        )
        state.pending.add(gang.entry)

    def _grow(self, gang: Gang) -> None:
        """Queue the members of a running gang one by one, as far as their roles allow."""
        state = self._state
        gang.deadline = None
        self._regroup(gang)
        self._deny(gang, self._doomed(gang))
        nearby = None
        for role, parked in list(gang.parked.items()):
            for job in list(islice(parked.values(), gang.room(role))):
                nearby = nearby or self._nearby(gang)
                scope = replace(state.scope(job.ask, job.user), inside=nearby.inside, near=nearby.near)
                job.shape = state.shapes.get(job.ask.request, scope)
                if state.hopeless(job.shape):
                    self._deny(
                        gang, [job], f"runs in one {gang.terms.within}, and this member {job.shape.refusal}"
                    )
                else:
                    gang.set_single(job, True)
                    state.pending.add(job)
        self.floors.reconcile(gang, self._join_from_floor)
        self._set_timer(gang.floor_until, gang)
        self._hurry(gang)

    def _join_from_floor(self, job: PendingJob, placement: Placement) -> None:
        self._withdraw(job)
        self._grant(job, placement, False, None)
        self._state.changes.announce(Delayed())

    def _nearby(self, gang: Gang) -> ShapeScope:
        """Where further members must go, and where they had best."""
        cluster = self._state.cluster
        if not cluster.levels:
            return ShapeScope()
        ranks, within = gang.ranks(), cluster.level_named.get(gang.terms.within)
        inside = FrozenBitMap(within.around(ranks)) if within else None
        return ShapeScope(inside=inside, near=FrozenBitMap(cluster.levels[0].around(ranks)))

    def _hurry(self, gang: Gang) -> None:
        """Members that fill a gap go first in their priority; after a crash within a batch, first of all."""
        gaps = gang.gaps()
        if not gaps:
            gang.recovering = False
        for job in gang.single.values():
            if not gaps:
                break
            role = job.ask.role if gaps.get(job.ask.role) else None
            if not gaps.get(role):
                continue
            gaps -= Counter({role: 1})
            if job.state is QUEUED and job.tier > HURRIED:
                self._state.pending.remove(job)
                job.tier = FIRST_OF_ALL if gang.recovering else HURRIED
                self._state.pending.add(job)

"""Gangs: jobs that start together or not at all.

A gang that has not assembled is outside the queue. Once it has, it queues as one entry. While any member
runs, further members queue one by one. Events only mark a gang; `reconcile` then puts it where it belongs.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import islice
from math import inf

from pyroaring import FrozenBitMap

from fluxsched.core.gangs.floors import Floors
from fluxsched.core.gangs.gang import Gang, GangEntry, GangKey
from fluxsched.core.gangs.gang_shape import GangShape
from fluxsched.core.jobs.state import PendingJob, RunningJob, SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.shape import JobShape, ShapeScope
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import FIRST_OF_ALL, FOREVER, HURRIED, QueueEntry
from fluxsched.formats.duration import format_duration
from fluxsched.formats.errors import quoted

_DOOM_GRACE = 1.0  # seconds for the siblings of an impossible member to arrive and be denied with it


class Gangs:
    def __init__(
        self,
        state: SchedulerState,
        withdraw: Callable[[QueueEntry], None],
        granted: Callable[[RunningJob], None],
    ) -> None:
        self._state = state
        self._withdraw = withdraw
        self._granted = granted
        self.all: dict[GangKey, Gang] = {}
        self.floors = Floors(state)
        self.marked: dict[GangKey, Gang] = {}
        self._timers: list[tuple[float, GangKey]] = []

    @property
    def wake_at(self) -> float:
        return self._timers[0][0] if self._timers else inf

    def of(self, job: PendingJob | RunningJob) -> Gang | None:
        return self.all.get((job.user, job.ask.gang.name)) if job.ask and job.ask.gang else None

    def _enter(self, job: PendingJob | RunningJob) -> Gang:
        assert job.ask and job.ask.gang
        terms, key = job.ask.gang, (job.user, job.ask.gang.name)
        gang = self.marked[key] = self.all.setdefault(key, Gang(key, terms))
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

    def restore(self, running_job: RunningJob) -> None:
        self._enter(running_job).add_running(running_job)

    def started(self, job: PendingJob, running_job: RunningJob) -> None:
        gang = self.of(job)
        assert gang
        self.mark(gang)
        gang.drop_waiting(job)
        gang.add_running(running_job)

    def ended(self, running_job: RunningJob, placement: Placement) -> None:
        gang = self.of(running_job)
        assert gang and running_job.ask and running_job.ask.gang
        self.mark(gang)
        gang.drop_running(running_job)
        gang.count_terms(running_job.ask.gang, -1)
        if not placement.ranks <= self._state.cluster.up:
            gang.lost[running_job.ask.role] += 1

    def start(
        self, entry: GangEntry, fit: Fit, in_order: bool, lent: dict[int, Placement] | None = None
    ) -> None:
        gang = self.all[entry.gang]
        gang.entry = None
        for job, placement in zip(entry.members, fit, strict=False):
            if placement:
                running_job = self._state.grant(job, placement, in_order, lent)
                self.started(job, running_job)
                self._granted(running_job)
        if fit[-1]:
            self.floors.open(gang, fit[-1], self._state.now + entry.duration)
            self._set_timer(gang.floor_until, gang)

    def cluster_changed(self) -> None:
        """Shapes and sites are worked out again."""
        for gang in self.all.values():
            self.mark(gang)
            self._regroup(gang)
            self._park(gang)
            refused = (job for job in gang.waiting.values() if self._state.shape(job).refusal)
            gang.impossible = {job.id: gang.impossible.get(job.id, self._state.now) for job in refused}

    def mark(self, gang: Gang) -> None:
        self.marked[gang.key] = gang

    def mark_floors(self) -> None:
        """There may be room now for the members that a floor is kept for."""
        for gang in self.floors.open_gangs.values():
            self.mark(gang)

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

    def reconcile(self) -> None:
        while self._timers and self._timers[0][0] <= self._state.now:
            if gang := self.all.get(heappop(self._timers)[1]):
                gang.timer = inf
                self.mark(gang)
        while self.marked:
            gang = self.marked.pop(next(iter(self.marked)))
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
            self._state.deny(
                job, f"gang {quoted(gang.key[1])} {note}" if note else self._state.shape(job).refusal
            )

    def _assemble(self, gang: Gang) -> None:
        state = self._state
        gang.ending = gang.recovering = False
        gang.lost.clear()
        if not gang.waiting:
            return
        if gang.complete():
            gang.deadline = None
            self._deny(gang, [gang.waiting[job] for job in gang.impossible])
            if gang.entry and gang.entry.terms != gang.terms:
                self._regroup(gang)
            if not gang.entry:
                self._queue(gang)
            return
        self._regroup(gang)
        if gang.impossible:
            member, due = min(gang.impossible.items(), key=lambda item: item[1])
            if due <= state.now:
                refusal = state.shape(gang.waiting[member]).refusal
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

    def _queue(self, gang: Gang) -> None:
        state, terms = self._state, gang.terms
        taken: Counter[tuple[str, JobShape]] = Counter()
        members = []
        for job in sorted(gang.waiting.values(), key=PendingJob.key):
            shape = state.shape(job)
            if taken[job.ask.role, shape] < terms.min:  # more of one class could never be needed
                taken[job.ask.role, shape] += 1
                members.append((job, shape))
        gang_shape = GangShape(state.cluster, state.settings.search_steps, terms, members)
        if gang_shape.refusal:
            self._deny(gang, gang.waiting.values(), f"of {terms.min} members {gang_shape.refusal}")
            return
        jobs = gang_shape.members
        duration = max(job.duration for job in jobs) + ((terms.timeout or FOREVER) if terms.floor else 0)
        gang.entry = GangEntry(
            jobs[0].id,
            jobs[0].priority,
            min(job.submitted for job in jobs),
            duration,
            gang_shape,
            rank=max(job.rank for job in jobs),
            overdue_at=min(job.overdue_at for job in jobs),
            gang=gang.key,
            terms=terms,
            members=jobs,
            member_ids={job.id for job in jobs},
            full={(role, shape.request) for (role, shape), count in taken.items() if count == terms.min},
        )
        state.planner.add(gang.entry)

    def _grow(self, gang: Gang) -> None:
        """Queue the members of a running gang one by one, as far as their roles allow."""
        state = self._state
        gang.deadline = None
        self._regroup(gang)
        self._deny(gang, [gang.waiting[job] for job in gang.impossible])
        scope = None
        for role, parked in list(gang.parked.items()):
            for job in list(islice(parked.values(), gang.room(role))):
                scope = scope or self._scope(gang)
                job.shape = state.shapes.get(job.ask.request, scope)
                if job.shape.refusal:
                    self._deny(
                        gang, [job], f"runs in one {gang.terms.within}, and this member {job.shape.refusal}"
                    )
                else:
                    gang.set_single(job, True)
                    state.planner.add(job)
        self.floors.reconcile(gang, self._join_from_floor)
        self._set_timer(gang.floor_until, gang)
        self._hurry(gang)

    def _join_from_floor(self, job: PendingJob, placement: Placement) -> None:
        self._withdraw(job)
        running_job = self._state.grant(job, placement, False)
        self._state.planner.policy.disturb()
        self.started(job, running_job)
        self._granted(running_job)

    def _scope(self, gang: Gang) -> ShapeScope:
        state = self._state
        reserved_for = state.scope(gang.key[0]).reserved_for
        if not state.cluster.levels:
            return ShapeScope(reserved_for)
        ranks, within = gang.ranks(), state.cluster.level_named.get(gang.terms.within)
        near = state.cluster.levels[0].around(ranks)
        return ShapeScope(
            reserved_for, FrozenBitMap(within.around(ranks)) if within else None, FrozenBitMap(near)
        )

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
            if job.queued and job.tier > HURRIED:
                self._state.planner.remove(job)
                job.tier = FIRST_OF_ALL if gang.recovering else HURRIED
                self._state.planner.add(job)

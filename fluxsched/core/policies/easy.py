"""EASY backfill: each head has a reservation, and a later job may start if it delays no head.

A reservation is worked out only when a job that fits now has to be checked against it.
"""

from bisect import bisect_right
from collections.abc import Mapping
from math import inf

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import UNBOUNDED, Budget
from fluxsched.core.matching.shape import Shape
from fluxsched.core.pending.job_class import URGENT, QueueEntry, SortKey
from fluxsched.core.pending.pending_jobs import NodePool, PendingJobs
from fluxsched.core.policies.policy import Policy
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.timeline.timeline import Allocation, Projection, Timeline
from fluxsched.core.timeline.witness import (
    PlannedStart,
    Projections,
    Verdict,
    allowed_at,
    fit_now,
    still_works,
    thrifty,
)

_PLACED_STEPS = 8


class _Spare(Struct):
    """The most that a head can spare at its start."""

    version: int  # the timeline's
    whole: int
    cores: int
    gpus: int
    ranks: BitMap | None  # where it needs every node that is idle by then: the others

    def rules_out(self, shape: Shape, view: FreeIndex) -> bool:
        size = shape.size
        if size.whole > self.whole or size.cores > self.cores or size.gpus > self.gpus:
            return True
        return self.ranks is not None and shape.only is not None and not shape.fits(view, self.ranks)


class Easy(Policy):
    def __init__(self, timeline: Timeline, queue: PendingJobs, only_urgent: bool = False) -> None:
        """With `only_urgent`, a head that is not yet urgent is protected only from lower priorities."""
        super().__init__(timeline, queue)
        self._only_urgent = only_urgent
        self._projections = Projections(timeline, queue)
        self._checked: dict[int, _Spare] = {}  # by head
        self._counted: tuple[int, int, float, int] = (-1, 0, 0.0, 0)  # version, units, start, spare units

    def follow(self, allocation: Allocation, held: bool) -> None:
        self._projections.follow(allocation, held)
        self.listens = bool(self._projections.by_pool or self.planned_starts or self._checked)

    def moved(self, entry: QueueEntry, joined: bool) -> None:
        self.planned_starts.pop(entry.id, None)
        self._checked.pop(entry.id, None)

    def forget(self) -> None:
        self._projections.by_pool.clear()

    def adopt(self, planned_starts: Mapping[int, PlannedStart]) -> None:
        super().adopt(planned_starts)
        self._checked.clear()

    def _protects(self, head: QueueEntry, entry: QueueEntry) -> bool:
        return not self._only_urgent or head.tier <= URGENT or head.priority > entry.priority

    def admit(self, key: SortKey, pool: NodePool, leading: bool, now: float, budget: Budget) -> Verdict:
        entry, timeline = key[5], self.timeline
        if leading:
            verdict = fit_now(timeline, entry, pool, now)
            if (
                self.planned_starts
                and not isinstance(verdict, list)
                and (old := self.planned_starts.get(entry.id))
            ):
                # A bounded search may miss today what it found before.
                return (
                    old.fit
                    if still_works(old, timeline.view, allowed_at(timeline, entry, pool, now))
                    else verdict
                )
            return verdict
        free = timeline.free_units(self.queue.units_in_use)
        if free is None:
            verdict = self._squeeze(key, pool, now, budget)
            return self._heed(key, pool, verdict, now, budget) if self.foresee else verdict
        head, units = pool.fronts[0][5], entry.shape.unit_count[1]
        if units > free:
            return None
        if not self._only_urgent or self._protects(head, entry):
            version, wanted, start, spare = self._counted
            if version != timeline.version or wanted != head.shape.unit_count[1]:
                start, spare = self._count(head.shape.unit_count[1], free, now)
            if units > spare and now + entry.duration > start:
                return start - now
        verdict = fit_now(timeline, entry, pool, now)
        return self._heed(key, pool, verdict, now, budget) if self.foresee else verdict

    def _foreseen(
        self, key: SortKey, heads: list[tuple[SortKey, NodePool]], start: float
    ) -> list[PlannedStart]:
        """The reservations of the heads that will preempt before the entry would end."""
        entry, foresee = key[5], self.foresee
        found = (
            foresee(head[5], pool)
            for head, pool in heads
            if foresee and head < key and self._protects(head[5], entry)
        )
        return [each for each in found if each and each.start < start + entry.duration]

    def _heed(self, key: SortKey, pool: NodePool, verdict: Verdict, now: float, budget: Budget) -> Verdict:
        """Keep a backfilled job off the room that a head will take by preempting."""
        if not isinstance(verdict, list):
            return verdict
        cluster, heads = self.timeline.cluster, self.queue.heads(pool.usable)
        foreseen, taken = self._foreseen(key, heads, now), cluster.join(verdict)
        if not any(cluster.common(each.witness, taken) for each in foreseen):
            return verdict
        at_stake = [self._with_witness(each) for each in self._at_stake(key, heads, now, budget)]
        return fit_now(self.timeline, key[5], pool, now, foreseen + at_stake)

    def _count(self, wanted: int, free: int, now: float) -> tuple[float, int]:
        """When `wanted` units are free, and how many more are free then."""
        start, unit_counts = now, self.timeline.unit_counts
        for end, holder, _ in self.timeline.by_end:
            if free >= wanted and end > start:
                break
            free += unit_counts[holder][1]
            start = end
        self._counted = (self.timeline.version, wanted, start, free - wanted)
        return start, free - wanted

    def protected(
        self, key: SortKey, pool: NodePool, now: float, lag: float = 0
    ) -> list[PlannedStart] | None:
        heads = self.queue.heads(pool.usable)
        at_stake = self._at_stake(key, heads, now, Budget(UNBOUNDED), lag)
        return [self._with_witness(each) for each in at_stake] + self._foreseen(key, heads, now + lag)

    def _at_stake(
        self, key: SortKey, heads: list[tuple[SortKey, NodePool]], now: float, budget: Budget, lag: float = 0
    ) -> list[PlannedStart]:
        """The reservations of these heads that an entry could delay."""
        entry, found = key[5], []
        for head, pool in heads:
            if head < key and self._protects(head[5], entry):
                promise = self._reserve(head[5], pool, now, budget)
                if promise and promise.start < now + lag + entry.duration:
                    found.append(promise)
        return found

    def _squeeze(self, key: SortKey, pool: NodePool, now: float, budget: Budget) -> Verdict:
        """Compare counts; try the best fit, with the heads placed again; then keep off their witnesses."""
        entry, timeline, queue = key[5], self.timeline, self.queue
        if queue.leads(pool.fronts[0], pool):
            for promise in self._at_stake(key, [(pool.fronts[0], pool)], now, budget):
                if self._checked[promise.entry.id].rules_out(entry.shape, timeline.view):
                    return promise.start - now
        budget.steps -= _PLACED_STEPS
        least = fit_now(timeline, entry, pool, now, grow=False)
        if not isinstance(least, list):
            return least
        if not entry.shape.ranges and self._displace(key, least, now, budget):
            return least
        budget.steps -= _PLACED_STEPS
        avoid: list[PlannedStart] = []
        fit = fit_now(timeline, entry, pool, now) if entry.shape.ranges else least
        while isinstance(fit, list):
            at_stake = self._at_stake(key, queue.heads(timeline.cluster.join(fit).ranks), now, budget)
            if not (more := [self._with_witness(each) for each in at_stake if each not in avoid]):
                return fit
            avoid += more
            fit = fit_now(timeline, entry, pool, now, avoid)
        return least if entry.shape.ranges and self._displace(key, least, now, budget) else fit

    def _projection(self, promise: PlannedStart) -> tuple[NodePool, FreeIndex, BitMap]:
        pool = self.queue.classes[promise.entry.shape].pool
        projection = self._projections.of(pool)
        projection.move(promise.start)
        return pool, projection.view, allowed_at(self.timeline, promise.entry, pool, promise.start)

    def _displace(self, key: SortKey, fit: Fit, now: float, budget: Budget) -> bool:
        """Whether every head could still start on time."""
        cluster = self.timeline.cluster
        taken = cluster.join(fit)
        moved = []
        for promise in self._at_stake(key, self.queue.heads(taken.ranks), now, budget):
            head = promise.entry
            pool, view, allowed = self._projection(promise)
            part = taken if len(pool.ranks) == len(cluster.ranks) else taken.on(pool.ranks)
            view.take(part)
            again = head.shape.fits(view, allowed) if head.shape.only else head.shape.attempt(view, allowed)
            view.give(part)
            if not again:
                return False
            if isinstance(again, list):
                moved.append(PlannedStart(head, promise.start, again, cluster.join(again)))
        self.planned_starts.update((promise.entry.id, promise) for promise in moved)
        return True

    def _with_witness(self, promise: PlannedStart) -> PlannedStart:
        if not promise.witness:
            _, view, allowed = self._projection(promise)
            fit = thrifty(promise.entry.shape, view, allowed, self.timeline.view.idle)
            assert fit
            promise = PlannedStart(promise.entry, promise.start, fit, self.timeline.cluster.join(fit))
            self.planned_starts[promise.entry.id] = promise
        return promise

    def _reserve(self, head: QueueEntry, pool: NodePool, now: float, budget: Budget) -> PlannedStart | None:
        """A single need can always be placed again, so its witness is put off until somebody asks for it."""
        timeline, size = self.timeline, head.shape.size
        old, checked = self.planned_starts.get(head.id), self._checked.get(head.id)
        if checked and checked.version == timeline.version and (old is None or old.start >= now):
            return old
        self.listens = True
        projection = self._projections.of(pool)
        start = self._earliest(head, pool, projection, now, budget)
        idle, cores, gpus = projection.view.most(pool.usable)
        others = pool.usable - projection.view.idle if idle == size.whole > 0 else None
        spare = (idle - size.whole, cores - size.cores, gpus - size.gpus)
        self._checked[head.id] = _Spare(timeline.version, *spare, others)
        self.planned_starts.pop(head.id, None)
        if start == inf:
            return None
        promise = self.planned_starts[head.id] = PlannedStart(head, start, [])
        if head.shape.only:
            return promise
        if old and still_works(old, projection.view, allowed_at(timeline, head, pool, start)):
            promise = self.planned_starts[head.id] = PlannedStart(head, start, old.fit, old.witness)
        return self._with_witness(promise)

    def _earliest(
        self, head: QueueEntry, pool: NodePool, projection: Projection, now: float, budget: Budget
    ) -> float:
        """Leaves the projection at the time found. It keeps its place when the steps run out."""
        timeline, shape, old = self.timeline, head.shape, self.planned_starts.get(head.id)

        def fits(time: float) -> bool:
            budget.steps -= projection.move(time)
            allowed = allowed_at(timeline, head, pool, time)
            if not shape.may_fit(projection.view, allowed):
                return False
            budget.steps -= 1 + min(len(projection.view.open), shape.size.cores // shape.size.node_cores) // 4
            return bool(
                shape.fits(projection.view, allowed) or (old and still_works(old, projection.view, allowed))
            )

        # Without advance reservations a later time only has more room, so the search can start anywhere.
        ends = timeline.calendar.ends
        time = now if ends else max(now, projection.time)
        if fits(time):
            while time > now and fits(earlier := max(now, projection.previous_end(time))):
                time = earlier
                budget.spend()
            projection.move(time)
            return time
        while (
            time := min([projection.next_end(), *ends[bisect_right(ends, time) :][:1]])
        ) < inf and not fits(time):
            if not ends:
                budget.spend()
        return time

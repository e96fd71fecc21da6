"""EASY backfill: each head has a planned start, and a later job may start if it delays no head.

A planned start is worked out only when a job that fits now has to be checked against it.
"""

from collections.abc import Iterable
from math import inf

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import UNBOUNDED, Budget
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.changes import Change, Held, NodesChanged, Released, Retimed
from fluxsched.core.pending.job_class import NodePool
from fluxsched.core.pending.pending_jobs import Left, PendingJobs
from fluxsched.core.pending.pools import Head
from fluxsched.core.pending.queue_entry import QueueEntry, SortKey
from fluxsched.core.planning.backfill import Backfill
from fluxsched.core.policies.queues import Queues
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.timeline.projection import Projection
from fluxsched.core.timeline.timeline import PlannedStart, Timeline
from fluxsched.core.timeline.witness import (
    NO_ROOM,
    KeptBack,
    Starts,
    Verdict,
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


class HeadReservations(Backfill):
    def __init__(self, timeline: Timeline, pending: PendingJobs, queues: Queues) -> None:
        super().__init__(timeline, pending, queues)
        self._spare: dict[int, _Spare] = {}  # by head
        self._counted: tuple[int, int, float, int] = (-1, 0, 0.0, 0)  # version, units, start, spare units
        self._listening = False

    def _listen(self) -> None:
        """Where counts are the whole answer it keeps nothing, and hearing of changes would only cost time."""
        if not self._listening:
            self._listening = True
            self.timeline.changes.subscribe(self.on_change, Held, Released, Retimed, Left, NodesChanged)

    def on_change(self, change: Change) -> None:
        if type(change) is Left:
            self.planned_starts.pop(change.key.id, None)
            self._spare.pop(change.key.id, None)
        elif isinstance(change, Held | Released):
            self.projections.follow(change.allocation, type(change) is Held)
        elif type(change) is Retimed:
            self.projections.follow(change.old, False)
            self.projections.follow(change.new, True)
        else:
            self.projections.clear()

    def adopt(self, planned_starts: Iterable[PlannedStart]) -> None:
        super().adopt(planned_starts)
        self._spare.clear()
        if self.planned_starts:
            self._listen()

    def admit(self, key: SortKey, pool: NodePool, leading: bool, now: float, budget: Budget) -> Verdict:
        entry, timeline = key.entry, self.timeline
        if leading:
            verdict = fit_now(timeline, entry, pool, now)
            old = self.planned_starts.get(entry.id) if type(verdict) is not Starts else None
            if old and still_works(old, timeline.view, timeline.allowed(entry, pool.usable, now)):
                return Starts(old.fit)  # a bounded search may miss today what it found before
            return verdict
        free = timeline.free_units(self.pending.units_in_use)
        if free is None:
            verdict = self._squeeze(key, pool, now, budget)
            return self._heed(key, pool, verdict, now, budget) if self.foresee else verdict
        head, units = pool.fronts[0].entry, entry.shape.unit_count.amount
        if units > free:
            return NO_ROOM
        if self.queues[pool.queue].policy.protects(head, entry):
            version, wanted, start, spare = self._counted
            if version != timeline.version or wanted != head.shape.unit_count.amount:
                start, spare = self._count(head.shape.unit_count.amount, free, now)
            if units > spare and now + entry.duration > start:
                return KeptBack(start - now)
        verdict = fit_now(timeline, entry, pool, now)
        return self._heed(key, pool, verdict, now, budget) if self.foresee else verdict

    def _count(self, wanted: int, free: int, now: float) -> tuple[float, int]:
        """When `wanted` units are free, and how many more are free then."""
        start = now
        for allocation in self.timeline.by_end:
            if free >= wanted and allocation.end > start:
                break
            free += allocation.units.amount
            start = allocation.end
        self._counted = (self.timeline.version, wanted, start, free - wanted)
        return start, free - wanted

    def _guarded(self, key: SortKey, heads: list[Head]) -> list[Head]:
        """Those of the heads that an entry may not delay."""
        return [
            (head, pool)
            for head, pool in heads
            if head < key and self.queues[pool.queue].policy.protects(head.entry, key.entry)
        ]

    def _foreseen(self, key: SortKey, heads: list[Head], start: float) -> list[PlannedStart]:
        """The planned starts of the heads that will preempt before the entry would end."""
        foresee = self.foresee
        found = (foresee(head.entry, pool) for head, pool in self._guarded(key, heads) if foresee)
        return [each for each in found if each and each.start < start + key.entry.duration]

    def _heed(self, key: SortKey, pool: NodePool, verdict: Verdict, now: float, budget: Budget) -> Verdict:
        """Keep a backfilled job off the room that a head will take by preempting."""
        if type(verdict) is not Starts:
            return verdict
        cluster, heads = self.timeline.cluster, self.pending.pools.heads(pool.usable)
        foreseen, taken = self._foreseen(key, heads, now), cluster.join(verdict.fit)
        if not any(cluster.common(each.witness, taken) for each in foreseen):
            return verdict
        at_stake = [self._with_witness(each) for each in self._at_stake(key, heads, now, budget)]
        return fit_now(self.timeline, key.entry, pool, now, foreseen + at_stake)

    def protected(self, key: SortKey, pool: NodePool, now: float, lag: float) -> list[PlannedStart]:
        heads = self.pending.pools.heads(pool.usable)
        at_stake = self._at_stake(key, heads, now, Budget(UNBOUNDED), lag)
        return [self._with_witness(each) for each in at_stake] + self._foreseen(key, heads, now + lag)

    def _at_stake(
        self, key: SortKey, heads: list[Head], now: float, budget: Budget, lag: float = 0
    ) -> list[PlannedStart]:
        """The planned starts of these heads that an entry could delay."""
        found = [self._reserve(head.entry, pool, now, budget) for head, pool in self._guarded(key, heads)]
        return [each for each in found if each and each.start < now + lag + key.entry.duration]

    def _squeeze(self, key: SortKey, pool: NodePool, now: float, budget: Budget) -> Verdict:
        """Compare counts; try the best fit, with the heads placed again; then keep off their witnesses."""
        entry, timeline, pools = key.entry, self.timeline, self.pending.pools
        if pools.leads(pool.fronts[0], pool):
            for planned in self._at_stake(key, [(pool.fronts[0], pool)], now, budget):
                if self._spare[planned.entry.id].rules_out(entry.shape, timeline.view):
                    return KeptBack(planned.start - now)
        budget.steps -= _PLACED_STEPS
        least = fit_now(timeline, entry, pool, now, grow=False)
        if type(least) is not Starts or (
            not entry.shape.ranges and self._displace(key, least.fit, now, budget)
        ):
            return least
        budget.steps -= _PLACED_STEPS
        avoid: list[PlannedStart] = []
        verdict = fit_now(timeline, entry, pool, now) if entry.shape.ranges else least
        while type(verdict) is Starts:
            heads = pools.heads(timeline.cluster.reach(timeline.cluster.join(verdict.fit)))
            at_stake = self._at_stake(key, heads, now, budget)
            if not (more := [self._with_witness(each) for each in at_stake if each not in avoid]):
                return verdict
            avoid += more
            verdict = fit_now(timeline, entry, pool, now, avoid)
        return least if entry.shape.ranges and self._displace(key, least.fit, now, budget) else verdict

    def _projection(self, planned: PlannedStart) -> tuple[NodePool, FreeIndex, BitMap]:
        pool = self.pending.class_of(planned.entry).pool
        projection = self.projections[pool]
        projection.move(planned.start)
        return pool, projection.view, self.timeline.allowed(planned.entry, pool.usable, planned.start)

    def _displace(self, key: SortKey, fit: Fit, now: float, budget: Budget) -> bool:
        """Whether every head could still start on time."""
        cluster = self.timeline.cluster
        taken = cluster.join(fit)
        moved = []
        for planned in self._at_stake(key, self.pending.pools.heads(cluster.reach(taken)), now, budget):
            head = planned.entry
            pool, view, allowed = self._projection(planned)
            part = taken if len(pool.ranks) == len(cluster.ranks) else taken.on(pool.ranks)
            view.take(part)
            again = head.shape.fits(view, allowed) if head.shape.only else head.shape.attempt(view, allowed)
            view.give(part)
            if not again:
                return False
            if isinstance(again, list):
                moved.append(PlannedStart(head, planned.start, again, cluster.join(again)))
        self.planned_starts.update((planned.entry.id, planned) for planned in moved)
        return True

    def _with_witness(self, planned: PlannedStart) -> PlannedStart:
        if not planned.witness:
            _, view, allowed = self._projection(planned)
            fit = thrifty(planned.entry.shape, view, allowed, self.timeline.view.idle)
            assert fit
            planned = PlannedStart(planned.entry, planned.start, fit, self.timeline.cluster.join(fit))
            self.planned_starts[planned.entry.id] = planned
        return planned

    def _reserve(self, head: QueueEntry, pool: NodePool, now: float, budget: Budget) -> PlannedStart | None:
        """A single need can always be placed again, so its witness is put off until somebody asks for it."""
        timeline, size = self.timeline, head.shape.size
        old, known = self.planned_starts.get(head.id), self._spare.get(head.id)
        if known and known.version == timeline.version and (old is None or old.start >= now):
            return old
        self._listen()
        projection = self.projections[pool]
        start = self._earliest(head, pool, projection, now, budget)
        idle, cores, gpus = projection.view.most(pool.usable)
        others = pool.usable - projection.view.idle if idle == size.whole > 0 else None
        spare = (idle - size.whole, cores - size.cores, gpus - size.gpus)
        self._spare[head.id] = _Spare(timeline.version, *spare, others)
        self.planned_starts.pop(head.id, None)
        if start == inf:
            return None
        planned = self.planned_starts[head.id] = PlannedStart(head, start, [])
        if head.shape.only:
            return planned
        if old and still_works(old, projection.view, timeline.allowed(head, pool.usable, start)):
            planned = self.planned_starts[head.id] = PlannedStart(head, start, old.fit, old.witness)
        return self._with_witness(planned)

    def _earliest(
        self, head: QueueEntry, pool: NodePool, projection: Projection, now: float, budget: Budget
    ) -> float:
        """Leaves the projection at the time found. It keeps its place when the steps run out."""
        timeline, shape, old = self.timeline, head.shape, self.planned_starts.get(head.id)
        view, calendar = projection.view, timeline.calendar

        def fits(time: float) -> bool:
            budget.steps -= projection.move(time)
            allowed = timeline.allowed(head, pool.usable, time)
            if not shape.may_fit(view, allowed):
                return False
            budget.steps -= 1 + min(len(view.open), shape.size.units) // 4
            return bool(shape.fits(view, allowed) or (old and still_works(old, view, allowed)))

        # Without advance reservations a later time only has more room, so the search can start anywhere.
        time = now if calendar.ends else max(now, projection.time)
        if fits(time):
            while time > now and fits(earlier := max(now, projection.previous_end(time))):
                time = earlier
                budget.spend()
            projection.move(time)
            return time
        while True:
            barred = calendar.ends and shape.may_fit(view, pool.usable)
            gain = calendar.next_gain(time, time + head.duration, shape.reserved_for) if barred else inf
            time = min(projection.next_end(), gain)
            if time == inf or fits(time):
                return time
            if not calendar.ends:
                budget.spend()

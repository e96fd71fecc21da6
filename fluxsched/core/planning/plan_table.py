"""Where many promises are entered: by counts where those tell all, and else by witnesses."""

from bisect import bisect_right
from math import inf

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.allocation import Allocation
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import NodePool
from fluxsched.core.pending.pending_jobs import PendingJobs
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.timeline.profile import Profile
from fluxsched.core.timeline.projection import Projections
from fluxsched.core.timeline.timeline import PlannedStart, Timeline
from fluxsched.core.timeline.witness import (
    NO_ROOM,
    KeptBack,
    Starts,
    Verdict,
    fit_now,
    hidden,
    still_works,
    thrifty,
)

_MOST_TRIES = 48  # placements tried for one promise before it goes after all the others
_MOST_DISPLACED = 4
_PASS_STEPS = 3000  # after these, a pass only starts jobs, and moves no more promises


class CountedPlanTable:
    def __init__(self, timeline: Timeline, pending: PendingJobs, projections: Projections) -> None:
        self._timeline, self._pending, self._planned_starts = timeline, pending, timeline.planned_starts
        (self._unit,) = pending.units_in_use
        self._booked = {job: each.entry.shape.unit_count.amount for job, each in self._planned_starts.items()}
        changes = [(each.end, each.units.amount) for each in timeline.by_end]
        for job, promise in self._planned_starts.items():
            changes += [(promise.start, -self._booked[job]), (promise.end, self._booked[job])]
        self._profile = Profile(timeline.free_units(pending.units_in_use) or 0, changes)
        self._spoiled = False  # something in another unit has been held

    def is_current(self) -> bool:
        waiting = self._pending.units_in_use
        return not self._spoiled and len(waiting) == (self._unit in waiting)

    def trim(self, now: float) -> None:
        self._profile.trim(now)

    def begin_pass(self) -> None:
        """Counts are cheap enough to advance every promise in full."""

    def follow(self, allocation: Allocation, held: bool) -> None:
        unit, amount = allocation.units
        self._spoiled |= held and unit != self._unit
        self._profile.add(-inf, allocation.end, -amount if held else amount)

    def drop(self, promise: PlannedStart) -> None:
        del self._planned_starts[promise.entry.id]
        self._profile.add(promise.start, promise.end, self._booked.pop(promise.entry.id))

    def book(
        self, entry: QueueEntry, after: float, old: PlannedStart | None, budget: Budget
    ) -> PlannedStart | None:
        units = entry.shape.unit_count.amount
        start = self._profile.earliest(units, entry.duration, after)
        self._profile.add(start, start + entry.duration, -units)
        self._booked[entry.id] = units
        promise = self._planned_starts[entry.id] = PlannedStart(entry, start, [])
        return promise

    def advance(self, promise: PlannedStart, now: float, budget: Budget) -> PlannedStart:
        entry, old = promise.entry, promise.start
        units, duration = entry.shape.unit_count.amount, entry.duration
        start = self._profile.earliest(units, duration, now, old)
        if start < old:
            self._profile.add(start, min(old, start + duration), -units)
            self._profile.add(max(old, start + duration), old + duration, units)
            promise = self._planned_starts[entry.id] = PlannedStart(entry, start, [])
        return promise

    def admit(self, entry: QueueEntry, now: float, budget: Budget) -> Verdict:
        until = self._profile.lasts(entry.shape.unit_count.amount, now)
        if now + entry.duration > until:
            return KeptBack(until - now)
        return fit_now(self._timeline, entry, self._pending.class_of(entry).pool, now)

    def due(self, promise: PlannedStart, now: float) -> Verdict:
        return fit_now(self._timeline, promise.entry, self._pending.class_of(promise.entry).pool, now)


class PlacedPlanTable:
    """Counts of cores or GPUs, kept for each pool, say which times are worth a try at placing."""

    def __init__(self, timeline: Timeline, pending: PendingJobs, projections: Projections) -> None:
        self._timeline, self._pending, self._planned_starts = timeline, pending, timeline.planned_starts
        self._projections = projections
        self._profiles: dict[NodePool, dict[bool, Profile]] = {}  # of GPUs, or else of cores
        self.begin_pass()

    def begin_pass(self) -> None:
        """Room has come free. Until the next pass, what failed for one job is not tried for its like."""
        self._pass_steps = _PASS_STEPS
        self._too_long_now: dict[Shape, float] = {}
        self._found: dict[Shape, PlannedStart] = {}  # where the last search for each shape ended

    def _pool(self, entry: QueueEntry) -> NodePool:
        return self._pending.class_of(entry).pool

    def _amount(self, placement: Placement, pool: NodePool, gpus: bool) -> int:
        if not placement.touches(pool.usable):
            return 0
        cluster = self._timeline.cluster
        held = cluster.amounts(
            placement if len(pool.usable) == len(cluster.ranks) else placement.on(pool.usable)
        )
        return held.milligpus if gpus else held.millicores

    def _profile(self, pool: NodePool, gpus: bool, budget: Budget) -> Profile:
        profiles = self._profiles.setdefault(pool, {})
        if gpus not in profiles:
            timeline = self._timeline
            budget.steps -= (len(timeline.by_end) + len(self._planned_starts)) // 4
            changes = [(each.end, self._amount(each.placement, pool, gpus)) for each in timeline.by_end]
            for promise in self._planned_starts.values():
                amount = self._amount(promise.witness, pool, gpus)
                changes += [(promise.start, -amount), (promise.end, amount)]
            free = self._amount(timeline.view.available(Placement(pool.usable, {})), pool, gpus)
            profiles[gpus] = Profile(free, changes)
        return profiles[gpus]

    def _counted(self, entry: QueueEntry, after: float, before: float, budget: Budget) -> float:
        """The earliest start that counts allow. From `before` on, room is assumed."""
        wanted = entry.shape.size.amounts
        gpus = bool(wanted.milligpus) and not entry.shape.size.whole
        profile = self._profile(self._pool(entry), gpus, budget)
        return profile.earliest(
            wanted.milligpus if gpus else wanted.millicores, entry.duration, after, before
        )

    def _worth_trying_from(self, entry: QueueEntry, now: float) -> float:
        like = self._found.get(entry.shape)
        return max(now, like.start) if like and like.entry.duration <= entry.duration else now

    def _count(self, start: float, end: float, placement: Placement, sign: int) -> None:
        for pool in self._pending.pools.under(placement):
            for gpus, profile in self._profiles.get(pool, {}).items():
                profile.add(start, end, sign * self._amount(placement, pool, gpus))

    def trim(self, now: float) -> None:
        """Past steps cancel out as their jobs end, so there is nothing to drop."""

    def follow(self, allocation: Allocation, held: bool) -> None:
        self._projections.follow(allocation, held)
        self._count(-inf, allocation.end, allocation.placement, -1 if held else 1)

    def drop(self, promise: PlannedStart) -> None:
        del self._planned_starts[promise.entry.id]
        self._count(promise.start, promise.end, promise.witness, 1)

    def _enter(self, promise: PlannedStart) -> PlannedStart:
        self._planned_starts[promise.entry.id] = promise
        self._count(promise.start, promise.end, promise.witness, -1)
        return promise

    def _during(self, pool: NodePool, start: float, end: float, budget: Budget) -> list[PlannedStart]:
        found = [
            each
            for each in self._planned_starts.values()
            if each.start < end and each.start + each.entry.duration > start
        ]
        budget.steps -= len(self._planned_starts) // 32 + len(found) // 2
        if len(pool.ranks) == len(self._timeline.cluster.ranks):
            return found
        return [each for each in found if each.witness.touches(pool.ranks)]

    def _try(
        self,
        entry: QueueEntry,
        start: float,
        old: PlannedStart | None,
        budget: Budget,
        extra: PlannedStart | None = None,
    ) -> PlannedStart | None:
        timeline, pool = self._timeline, self._pool(entry)
        projection = self._projections[pool]
        budget.steps -= 8 + projection.move(start)
        others = self._during(pool, start, start + entry.duration, budget)
        with hidden(
            projection.view,
            timeline.allowed(entry, pool.usable, start),
            [*others, extra] if extra else others,
        ) as allowed:
            if old and still_works(old, projection.view, allowed):
                return PlannedStart(entry, start, old.fit, old.witness)
            fit = thrifty(entry.shape, projection.view, allowed, timeline.view.idle)
        return PlannedStart(entry, start, fit, timeline.cluster.join(fit)) if fit else None

    def _search(
        self, entry: QueueEntry, time: float, before: float, old: PlannedStart | None, budget: Budget
    ) -> PlannedStart | None:
        timeline, pool = self._timeline, self._pool(entry)
        ends: list[float] = []
        for _ in range(_MOST_TRIES):
            if (time := self._counted(entry, time, inf, budget)) >= before:
                return None
            if promise := self._try(entry, time, old, budget):
                return promise
            if not ends:
                others = self._during(pool, time, inf, budget)
                ends = sorted([*(each.end for each in others), *timeline.calendar.ends, inf])
            if (time := min(self._projections[pool].next_end(), ends[bisect_right(ends, time)])) == inf:
                return None
        last = max([time, *ends[-2:-1], *(allocation.end for allocation in timeline.by_end[-1:])])
        return self._try(entry, last, old, budget) if last < before else None

    def book(
        self, entry: QueueEntry, after: float, old: PlannedStart | None, budget: Budget
    ) -> PlannedStart | None:
        after = after if old else self._worth_trying_from(entry, after)
        promise = self._search(entry, after, inf, old, budget)
        if promise and not old:
            self._found[entry.shape] = promise
        return promise and self._enter(promise)

    def advance(self, promise: PlannedStart, now: float, budget: Budget) -> PlannedStart:
        entry, steps = promise.entry, budget.steps
        may_start = self._may_start(promise, now, budget)
        if not may_start and self._pass_steps <= 0:
            return promise
        after = self._counted(entry, self._worth_trying_from(entry, now), promise.start, budget)
        if not may_start and after >= promise.start:
            return promise
        self.drop(promise)
        if may_start:
            if isinstance(verdict := self.admit(entry, now, budget), Starts):
                self._too_long_now.clear()
                fit = verdict.fit
                return self._enter(PlannedStart(entry, now, fit, self._timeline.cluster.join(fit)))
            self._too_long_now[entry.shape] = entry.duration
        if self._pass_steps > 0:
            promise = self._search(entry, after, promise.start, promise, budget) or promise
            self._found[entry.shape] = promise
            self._pass_steps -= steps - budget.steps
        return self._enter(promise)

    def _may_start(self, promise: PlannedStart, now: float, budget: Budget) -> bool:
        """Quick checks, since a pass asks this of every promise."""
        entry, view = promise.entry, self._timeline.view
        shape, usable = entry.shape, self._pool(entry).usable
        if entry.duration >= (too_long := self._too_long_now.get(shape, inf)):
            # Its own promise may be what kept the other back.
            if not too_long or promise.start >= now + entry.duration or not view.covers(promise.witness):
                return False
        elif not (shape.fits if shape.only else shape.may_fit)(view, usable):
            self._too_long_now[shape] = 0
            return False
        return self._counted(entry, now, promise.start, budget) <= now

    def admit(self, entry: QueueEntry, now: float, budget: Budget) -> Verdict:
        timeline, pool = self._timeline, self._pool(entry)
        if not entry.shape.may_fit(timeline.view, pool.usable):
            return NO_ROOM
        budget.steps -= 8
        others = self._during(pool, now, now + entry.duration, budget)
        verdict = fit_now(timeline, entry, pool, now, others)
        if isinstance(verdict, KeptBack) and isinstance(
            least := fit_now(timeline, entry, pool, now, grow=False), Starts
        ):
            return least if self._displace(entry, least.fit, others, now, budget) else verdict
        return verdict

    def _displace(
        self, entry: QueueEntry, fit: Fit, others: list[PlannedStart], now: float, budget: Budget
    ) -> bool:
        """Place again, at the same times, the promises that share a node with the fit."""
        taken = self._timeline.cluster.join(fit)
        ranks = self._timeline.cluster.reach(taken)
        clashing = sorted(
            (each for each in others if each.witness.touches(ranks)), key=lambda each: each.start
        )
        if len(clashing) > _MOST_DISPLACED:
            return False
        for promise in clashing:
            self.drop(promise)
        moved = []
        for promise in clashing:
            if not (
                again := self._try(
                    promise.entry, promise.start, promise, budget, PlannedStart(entry, now, fit, taken)
                )
            ):
                break
            moved.append(self._enter(again))
        if len(moved) == len(clashing):
            return True
        for promise in moved:
            self.drop(promise)
        for promise in clashing:
            self._enter(promise)
        return False

    def due(self, promise: PlannedStart, now: float) -> Verdict:
        """For a planned start that has been dropped. A range may grow where it keeps off the others."""
        entry, pool = promise.entry, self._pool(promise.entry)
        verdict = fit_now(
            self._timeline, entry, pool, now, self._during(pool, now, now + entry.duration, Budget(0))
        )
        return verdict if isinstance(verdict, Starts) else Starts(promise.fit)


PlanTable = CountedPlanTable | PlacedPlanTable

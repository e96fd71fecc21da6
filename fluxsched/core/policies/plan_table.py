"""Where many reservations are entered: by counts where those tell all, and else by witnesses."""

from bisect import bisect_right
from math import inf

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import QueueEntry
from fluxsched.core.pending.pending_jobs import NodePool, PendingJobs
from fluxsched.core.timeline.profile import Profile
from fluxsched.core.timeline.timeline import Allocation, Timeline
from fluxsched.core.timeline.witness import (
    PlannedStart,
    Projections,
    Verdict,
    allowed_at,
    fit_now,
    hidden,
    still_works,
    thrifty,
)

_CORES, _GPUS = 1, 2  # places in Machine.totals
_MOST_TRIES = 48  # placements tried for one reservation before it goes after all the others
_MOST_DISPLACED = 4
_PASS_STEPS = 3000  # after these, a pass only starts jobs, and moves no more promises


class CountedPlanTable:
    def __init__(
        self, timeline: Timeline, queue: PendingJobs, planned_starts: dict[int, PlannedStart]
    ) -> None:
        self._timeline, self._queue, self._planned_starts = timeline, queue, planned_starts
        (self._unit,) = queue.units_in_use
        self._held = {holder: units for holder, (_, units) in timeline.unit_counts.items()}
        self._booked = {entry: each.entry.shape.unit_count[1] for entry, each in planned_starts.items()}
        changes = [(end, self._held[holder]) for end, holder, _ in timeline.by_end]
        for entry, each in planned_starts.items():
            changes += [(each.start, -self._booked[entry]), (each.end, self._booked[entry])]
        self._profile = Profile(timeline.free_units(queue.units_in_use) or 0, changes)
        self._spoiled = False  # something in another currency has been held

    def is_current(self) -> bool:
        return not self._spoiled and self._unit in self._queue.units_in_use

    def trim(self, now: float) -> None:
        self._profile.trim(now)

    def begin_pass(self) -> None:
        """Counts are cheap enough to advance every promise in full."""

    def follow(self, allocation: Allocation, held: bool) -> None:
        end, holder, _ = allocation
        if held:
            unit, self._held[holder] = self._timeline.unit_counts[holder]
            self._spoiled |= unit != self._unit
        self._profile.add(-inf, end, -self._held[holder] if held else self._held.pop(holder))

    def drop(self, promise: PlannedStart) -> None:
        del self._planned_starts[promise.entry.id]
        self._profile.add(promise.start, promise.end, self._booked.pop(promise.entry.id))

    def book(
        self, entry: QueueEntry, after: float, old: PlannedStart | None, budget: Budget
    ) -> PlannedStart | None:
        units = entry.shape.unit_count[1]
        start = self._profile.earliest(units, entry.duration, after)
        self._profile.add(start, start + entry.duration, -units)
        self._booked[entry.id] = units
        promise = self._planned_starts[entry.id] = PlannedStart(entry, start, [])
        return promise

    def advance(self, promise: PlannedStart, now: float, budget: Budget) -> PlannedStart:
        entry, old = promise.entry, promise.start
        units, duration = entry.shape.unit_count[1], entry.duration
        start = self._profile.earliest(units, duration, now, old)
        if start < old:
            self._profile.add(start, min(old, start + duration), -units)
            self._profile.add(max(old, start + duration), old + duration, units)
            promise = self._planned_starts[entry.id] = PlannedStart(entry, start, [])
        return promise

    def admit(self, entry: QueueEntry, now: float, budget: Budget) -> Verdict:
        until = self._profile.lasts(entry.shape.unit_count[1], now)
        return until - now if now + entry.duration > until else self.due(PlannedStart(entry, now, []), now)

    def due(self, promise: PlannedStart, now: float) -> Verdict:
        return fit_now(self._timeline, promise.entry, self._queue.classes[promise.entry.shape].pool, now)


class PlacedPlanTable:
    """Counts of cores or GPUs, kept for each pool, say which times are worth a try at placing."""

    def __init__(
        self, timeline: Timeline, queue: PendingJobs, planned_starts: dict[int, PlannedStart]
    ) -> None:
        self._timeline, self._queue, self._planned_starts = timeline, queue, planned_starts
        self._projections = Projections(timeline, queue)
        self._profiles: dict[NodePool, dict[int, Profile]] = {}
        self.begin_pass()

    def begin_pass(self) -> None:
        """Room has come free. Until the next pass, what failed for one job is not tried for its like."""
        self._pass_steps = _PASS_STEPS
        self._too_long_now: dict[Shape, float] = {}
        self._found: dict[Shape, PlannedStart] = {}  # where the last search for each shape ended

    def _pool(self, entry: QueueEntry) -> NodePool:
        return self._queue.classes[entry.shape].pool

    def _amount(self, placement: Placement, pool: NodePool, which: int) -> int:
        if not placement.touches(pool.usable):
            return 0
        cluster = self._timeline.cluster
        return cluster.totals(
            placement if len(pool.usable) == len(cluster.ranks) else placement.on(pool.usable)
        )[which]

    def _profile(self, pool: NodePool, which: int, budget: Budget) -> Profile:
        profiles = self._profiles.setdefault(pool, {})
        if which not in profiles:
            timeline = self._timeline
            budget.steps -= (len(timeline.by_end) + len(self._planned_starts)) // 4
            changes = [(end, self._amount(placement, pool, which)) for end, _, placement in timeline.by_end]
            for each in self._planned_starts.values():
                amount = self._amount(each.witness, pool, which)
                changes += [(each.start, -amount), (each.end, amount)]
            free = timeline.cluster.totals(timeline.view.available(Placement(pool.usable, {})))[which]
            profiles[which] = Profile(free, changes)
        return profiles[which]

    def _counted(self, entry: QueueEntry, after: float, before: float, budget: Budget) -> float:
        """The earliest start that counts allow. From `before` on, room is assumed."""
        size = entry.shape.size
        which, amount = (_GPUS, size.gpus) if size.gpus and not size.whole else (_CORES, size.cores)
        profile = self._profile(self._pool(entry), which, budget)
        return profile.earliest(amount, entry.duration, after, before)

    def _worth_trying_from(self, entry: QueueEntry, now: float) -> float:
        like = self._found.get(entry.shape)
        return max(now, like.start) if like and like.entry.duration <= entry.duration else now

    def _count(self, start: float, end: float, placement: Placement, sign: int) -> None:
        for pool in self._queue.under(placement):
            for which, profile in self._profiles.get(pool, {}).items():
                profile.add(start, end, sign * self._amount(placement, pool, which))

    def trim(self, now: float) -> None:
        """Past steps cancel out as their jobs end, so there is nothing to drop."""

    def follow(self, allocation: Allocation, held: bool) -> None:
        self._projections.follow(allocation, held)
        self._count(-inf, allocation[0], allocation[2], -1 if held else 1)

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
        return [each for each in found if each.witness.touches(pool.usable)]

    def _try(
        self,
        entry: QueueEntry,
        start: float,
        old: PlannedStart | None,
        budget: Budget,
        extra: PlannedStart | None = None,
    ) -> PlannedStart | None:
        timeline, pool = self._timeline, self._pool(entry)
        projection = self._projections.of(pool)
        budget.steps -= 8 + projection.move(start)
        others = self._during(pool, start, start + entry.duration, budget)
        with hidden(
            projection.view, allowed_at(timeline, entry, pool, start), [*others, extra] if extra else others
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
            if (time := min(self._projections.of(pool).next_end(), ends[bisect_right(ends, time)])) == inf:
                return None
        last = max([time, *ends[-2:-1], *(allocation[0] for allocation in timeline.by_end[-1:])])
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
            if isinstance(fit := self.admit(entry, now, budget), list):
                self._too_long_now.clear()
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
            return None
        budget.steps -= 8
        others = self._during(pool, now, now + entry.duration, budget)
        verdict = fit_now(timeline, entry, pool, now, others)
        if isinstance(verdict, float) and isinstance(
            least := fit_now(timeline, entry, pool, now, grow=False), list
        ):
            return least if self._displace(entry, least, others, now, budget) else verdict
        return verdict

    def _displace(
        self, entry: QueueEntry, fit: Fit, others: list[PlannedStart], now: float, budget: Budget
    ) -> bool:
        """Place again, at the same times, the reservations that share a node with the fit."""
        taken = self._timeline.cluster.join(fit)
        ranks = taken.ranks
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
        return verdict if isinstance(verdict, list) else promise.fit

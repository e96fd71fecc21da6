"""Where many reservations are entered: by counts where those tell all, and else by witnesses."""

from bisect import bisect_right
from math import inf

from fluxsched.core.board import Board, Tenure
from fluxsched.core.lane import Group
from fluxsched.core.matcher import Fit
from fluxsched.core.placement import Placement
from fluxsched.core.profile import Profile
from fluxsched.core.queue import Pool, Queue
from fluxsched.core.search import Budget
from fluxsched.core.shape import Shape
from fluxsched.core.witness import (
    Booking,
    Shadows,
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


class CountedDiary:
    def __init__(self, board: Board, queue: Queue, bookings: dict[int, Booking]) -> None:
        self._board, self._queue, self._bookings = board, queue, bookings
        (self._currency,) = queue.currencies
        self._held = {holder: units for holder, (_, units) in board.prices.items()}
        self._booked = {group: each.group.shape.price[1] for group, each in bookings.items()}
        changes = [(end, self._held[holder]) for end, holder, _ in board.by_end]
        for group, each in bookings.items():
            changes += [(each.start, -self._booked[group]), (each.end, self._booked[group])]
        self._profile = Profile(board.free_units(queue.currencies) or 0, changes)
        self._spoiled = False  # something in another currency has been held

    def is_current(self) -> bool:
        return not self._spoiled and self._currency in self._queue.currencies

    def trim(self, now: float) -> None:
        self._profile.trim(now)

    def begin_pass(self) -> None:
        """Counts are cheap enough to advance every promise in full."""

    def follow(self, tenure: Tenure, held: bool) -> None:
        end, holder, _ = tenure
        if held:
            currency, self._held[holder] = self._board.prices[holder]
            self._spoiled |= currency != self._currency
        self._profile.add(-inf, end, -self._held[holder] if held else self._held.pop(holder))

    def drop(self, booking: Booking) -> None:
        del self._bookings[booking.group.id]
        self._profile.add(booking.start, booking.end, self._booked.pop(booking.group.id))

    def book(self, group: Group, after: float, old: Booking | None, budget: Budget) -> Booking | None:
        units = group.shape.price[1]
        start = self._profile.earliest(units, group.duration, after)
        self._profile.add(start, start + group.duration, -units)
        self._booked[group.id] = units
        booking = self._bookings[group.id] = Booking(group, start, [])
        return booking

    def advance(self, booking: Booking, now: float, budget: Budget) -> Booking:
        group, old = booking.group, booking.start
        units, duration = group.shape.price[1], group.duration
        start = self._profile.earliest(units, duration, now, old)
        if start < old:
            self._profile.add(start, min(old, start + duration), -units)
            self._profile.add(max(old, start + duration), old + duration, units)
            booking = self._bookings[group.id] = Booking(group, start, [])
        return booking

    def admit(self, group: Group, now: float, budget: Budget) -> Verdict:
        until = self._profile.lasts(group.shape.price[1], now)
        return until - now if now + group.duration > until else self.due(Booking(group, now, []), now)

    def due(self, booking: Booking, now: float) -> Verdict:
        return fit_now(self._board, booking.group, self._queue.lanes[booking.group.shape].pool, now)


class PlacedDiary:
    """Counts of cores or GPUs, kept for each pool, say which times are worth a try at placing."""

    def __init__(self, board: Board, queue: Queue, bookings: dict[int, Booking]) -> None:
        self._board, self._queue, self._bookings = board, queue, bookings
        self._shadows = Shadows(board, queue)
        self._profiles: dict[Pool, dict[int, Profile]] = {}
        self.begin_pass()

    def begin_pass(self) -> None:
        """Room has come free. Until the next pass, what failed for one job is not tried for its like."""
        self._pass_steps = _PASS_STEPS
        self._too_long_now: dict[Shape, float] = {}
        self._found: dict[Shape, Booking] = {}  # where the last search for each shape ended

    def _pool(self, group: Group) -> Pool:
        return self._queue.lanes[group.shape].pool

    def _amount(self, placement: Placement, pool: Pool, which: int) -> int:
        if not placement.touches(pool.usable):
            return 0
        machine = self._board.machine
        return machine.totals(
            placement if len(pool.usable) == len(machine.ranks) else placement.on(pool.usable)
        )[which]

    def _profile(self, pool: Pool, which: int, budget: Budget) -> Profile:
        profiles = self._profiles.setdefault(pool, {})
        if which not in profiles:
            board = self._board
            budget.steps -= (len(board.by_end) + len(self._bookings)) // 4
            changes = [(end, self._amount(placement, pool, which)) for end, _, placement in board.by_end]
            for each in self._bookings.values():
                amount = self._amount(each.witness, pool, which)
                changes += [(each.start, -amount), (each.end, amount)]
            free = board.machine.totals(board.view.available(Placement(pool.usable, {})))[which]
            profiles[which] = Profile(free, changes)
        return profiles[which]

    def _counted(self, group: Group, after: float, before: float, budget: Budget) -> float:
        """The earliest start that counts allow. From `before` on, room is assumed."""
        size = group.shape.size
        which, amount = (_GPUS, size.gpus) if size.gpus and not size.whole else (_CORES, size.cores)
        profile = self._profile(self._pool(group), which, budget)
        return profile.earliest(amount, group.duration, after, before)

    def _worth_trying_from(self, group: Group, now: float) -> float:
        like = self._found.get(group.shape)
        return max(now, like.start) if like and like.group.duration <= group.duration else now

    def _count(self, start: float, end: float, placement: Placement, sign: int) -> None:
        for pool in self._queue.under(placement):
            for which, profile in self._profiles.get(pool, {}).items():
                profile.add(start, end, sign * self._amount(placement, pool, which))

    def trim(self, now: float) -> None:
        """Past steps cancel out as their jobs end, so there is nothing to drop."""

    def follow(self, tenure: Tenure, held: bool) -> None:
        self._shadows.follow(tenure, held)
        self._count(-inf, tenure[0], tenure[2], -1 if held else 1)

    def drop(self, booking: Booking) -> None:
        del self._bookings[booking.group.id]
        self._count(booking.start, booking.end, booking.witness, 1)

    def _enter(self, booking: Booking) -> Booking:
        self._bookings[booking.group.id] = booking
        self._count(booking.start, booking.end, booking.witness, -1)
        return booking

    def _during(self, pool: Pool, start: float, end: float, budget: Budget) -> list[Booking]:
        found = [
            each
            for each in self._bookings.values()
            if each.start < end and each.start + each.group.duration > start
        ]
        budget.steps -= len(self._bookings) // 32 + len(found) // 2
        return [each for each in found if each.witness.touches(pool.usable)]

    def _try(
        self, group: Group, start: float, old: Booking | None, budget: Budget, extra: Booking | None = None
    ) -> Booking | None:
        board, pool = self._board, self._pool(group)
        shadow = self._shadows.of(pool)
        budget.steps -= 8 + shadow.move(start)
        others = self._during(pool, start, start + group.duration, budget)
        with hidden(
            shadow.view, allowed_at(board, group, pool, start), [*others, extra] if extra else others
        ) as allowed:
            if old and still_works(old, shadow.view, allowed):
                return Booking(group, start, old.fit, old.witness)
            fit = thrifty(group.shape, shadow.view, allowed, board.view.idle)
        return Booking(group, start, fit, board.machine.join(fit)) if fit else None

    def _search(
        self, group: Group, time: float, before: float, old: Booking | None, budget: Budget
    ) -> Booking | None:
        board, pool = self._board, self._pool(group)
        ends: list[float] = []
        for _ in range(_MOST_TRIES):
            if (time := self._counted(group, time, inf, budget)) >= before:
                return None
            if booking := self._try(group, time, old, budget):
                return booking
            if not ends:
                others = self._during(pool, time, inf, budget)
                ends = sorted([*(each.end for each in others), *board.calendar.ends, inf])
            if (time := min(self._shadows.of(pool).next_end(), ends[bisect_right(ends, time)])) == inf:
                return None
        last = max([time, *ends[-2:-1], *(tenure[0] for tenure in board.by_end[-1:])])
        return self._try(group, last, old, budget) if last < before else None

    def book(self, group: Group, after: float, old: Booking | None, budget: Budget) -> Booking | None:
        after = after if old else self._worth_trying_from(group, after)
        booking = self._search(group, after, inf, old, budget)
        if booking and not old:
            self._found[group.shape] = booking
        return booking and self._enter(booking)

    def advance(self, booking: Booking, now: float, budget: Budget) -> Booking:
        group, steps = booking.group, budget.steps
        may_start = self._may_start(booking, now, budget)
        if not may_start and self._pass_steps <= 0:
            return booking
        after = self._counted(group, self._worth_trying_from(group, now), booking.start, budget)
        if not may_start and after >= booking.start:
            return booking
        self.drop(booking)
        if may_start:
            if isinstance(fit := self.admit(group, now, budget), list):
                self._too_long_now.clear()
                return self._enter(Booking(group, now, fit, self._board.machine.join(fit)))
            self._too_long_now[group.shape] = group.duration
        if self._pass_steps > 0:
            booking = self._search(group, after, booking.start, booking, budget) or booking
            self._found[group.shape] = booking
            self._pass_steps -= steps - budget.steps
        return self._enter(booking)

    def _may_start(self, booking: Booking, now: float, budget: Budget) -> bool:
        """Quick checks, since a pass asks this of every promise."""
        group, view = booking.group, self._board.view
        shape, usable = group.shape, self._pool(group).usable
        if group.duration >= (too_long := self._too_long_now.get(shape, inf)):
            # Its own promise may be what kept the other back.
            if not too_long or booking.start >= now + group.duration or not view.covers(booking.witness):
                return False
        elif not (shape.fits if shape.only else shape.may_fit)(view, usable):
            self._too_long_now[shape] = 0
            return False
        return self._counted(group, now, booking.start, budget) <= now

    def admit(self, group: Group, now: float, budget: Budget) -> Verdict:
        board, pool = self._board, self._pool(group)
        if not group.shape.may_fit(board.view, pool.usable):
            return None
        budget.steps -= 8
        others = self._during(pool, now, now + group.duration, budget)
        verdict = fit_now(board, group, pool, now, others)
        if isinstance(verdict, float) and isinstance(
            least := fit_now(board, group, pool, now, grow=False), list
        ):
            return least if self._displace(group, least, others, now, budget) else verdict
        return verdict

    def _displace(self, group: Group, fit: Fit, others: list[Booking], now: float, budget: Budget) -> bool:
        """Place again, at the same times, the reservations that share a node with the fit."""
        taken = self._board.machine.join(fit)
        ranks = taken.ranks
        clashing = sorted(
            (each for each in others if each.witness.touches(ranks)), key=lambda each: each.start
        )
        if len(clashing) > _MOST_DISPLACED:
            return False
        for booking in clashing:
            self.drop(booking)
        moved = []
        for booking in clashing:
            if not (
                again := self._try(
                    booking.group, booking.start, booking, budget, Booking(group, now, fit, taken)
                )
            ):
                break
            moved.append(self._enter(again))
        if len(moved) == len(clashing):
            return True
        for booking in moved:
            self.drop(booking)
        for booking in clashing:
            self._enter(booking)
        return False

    def due(self, booking: Booking, now: float) -> Verdict:
        """For a booking that has been dropped. A range may grow where it keeps off the others."""
        group, pool = booking.group, self._pool(booking.group)
        verdict = fit_now(
            self._board, group, pool, now, self._during(pool, now, now + group.duration, Budget(0))
        )
        return verdict if isinstance(verdict, list) else booking.fit

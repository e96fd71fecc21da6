"""EASY backfill: each head has a reservation, and a later job may start if it delays no head.

A reservation is worked out only when a job that fits now has to be checked against it.
"""

from bisect import bisect_right
from collections.abc import Mapping
from math import inf

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.board import Board, Shadow, Tenure
from fluxsched.core.lane import URGENT, Group, Key
from fluxsched.core.matcher import Fit
from fluxsched.core.queue import Pool, Queue
from fluxsched.core.rule import Rule
from fluxsched.core.search import UNBOUNDED, Budget
from fluxsched.core.shape import Shape
from fluxsched.core.view import View
from fluxsched.core.witness import Booking, Shadows, Verdict, allowed_at, fit_now, still_works, thrifty

_PLACED_STEPS = 8


class _Spare(Struct):
    """The most that a head can spare at its start."""

    version: int  # the board's
    whole: int
    cores: int
    gpus: int
    ranks: BitMap | None  # where it needs every node that is idle by then: the others

    def rules_out(self, shape: Shape, view: View) -> bool:
        size = shape.size
        if size.whole > self.whole or size.cores > self.cores or size.gpus > self.gpus:
            return True
        return self.ranks is not None and shape.only is not None and not shape.fits(view, self.ranks)


class Easy(Rule):
    def __init__(self, board: Board, queue: Queue, only_urgent: bool = False) -> None:
        """With `only_urgent`, a head that is not yet urgent is protected only from lower priorities."""
        super().__init__(board, queue)
        self._only_urgent = only_urgent
        self._shadows = Shadows(board, queue)
        self._checked: dict[int, _Spare] = {}  # by head
        self._counted: tuple[int, int, float, int] = (-1, 0, 0.0, 0)  # version, units, start, spare units

    def follow(self, tenure: Tenure, held: bool) -> None:
        self._shadows.follow(tenure, held)
        self.listens = bool(self._shadows.by_pool or self.bookings or self._checked)

    def moved(self, group: Group, joined: bool) -> None:
        self.bookings.pop(group.id, None)
        self._checked.pop(group.id, None)

    def forget(self) -> None:
        self._shadows.by_pool.clear()

    def adopt(self, bookings: Mapping[int, Booking]) -> None:
        super().adopt(bookings)
        self._checked.clear()

    def _protects(self, head: Group, group: Group) -> bool:
        return not self._only_urgent or head.tier <= URGENT or head.priority > group.priority

    def admit(self, key: Key, pool: Pool, leading: bool, now: float, budget: Budget) -> Verdict:
        group, board = key[5], self.board
        if leading:
            verdict = fit_now(board, group, pool, now)
            if self.bookings and not isinstance(verdict, list) and (old := self.bookings.get(group.id)):
                # A bounded search may miss today what it found before.
                return (
                    old.fit if still_works(old, board.view, allowed_at(board, group, pool, now)) else verdict
                )
            return verdict
        free = board.free_units(self.queue.currencies)
        if free is None:
            verdict = self._squeeze(key, pool, now, budget)
            return self._heed(key, pool, verdict, now, budget) if self.foresee else verdict
        head, units = pool.fronts[0][5], group.shape.price[1]
        if units > free:
            return None
        if not self._only_urgent or self._protects(head, group):
            version, wanted, start, spare = self._counted
            if version != board.version or wanted != head.shape.price[1]:
                start, spare = self._count(head.shape.price[1], free, now)
            if units > spare and now + group.duration > start:
                return start - now
        verdict = fit_now(board, group, pool, now)
        return self._heed(key, pool, verdict, now, budget) if self.foresee else verdict

    def _foreseen(self, key: Key, heads: list[tuple[Key, Pool]], start: float) -> list[Booking]:
        """The reservations of the heads that will preempt before the group would end."""
        group, foresee = key[5], self.foresee
        found = (
            foresee(head[5], pool)
            for head, pool in heads
            if foresee and head < key and self._protects(head[5], group)
        )
        return [each for each in found if each and each.start < start + group.duration]

    def _heed(self, key: Key, pool: Pool, verdict: Verdict, now: float, budget: Budget) -> Verdict:
        """Keep a backfilled job off the room that a head will take by preempting."""
        if not isinstance(verdict, list):
            return verdict
        machine, heads = self.board.machine, self.queue.heads(pool.usable)
        foreseen, taken = self._foreseen(key, heads, now), machine.join(verdict)
        if not any(machine.common(each.witness, taken) for each in foreseen):
            return verdict
        at_stake = [self._with_witness(each) for each in self._at_stake(key, heads, now, budget)]
        return fit_now(self.board, key[5], pool, now, foreseen + at_stake)

    def _count(self, wanted: int, free: int, now: float) -> tuple[float, int]:
        """When `wanted` units are free, and how many more are free then."""
        start, prices = now, self.board.prices
        for end, holder, _ in self.board.by_end:
            if free >= wanted and end > start:
                break
            free += prices[holder][1]
            start = end
        self._counted = (self.board.version, wanted, start, free - wanted)
        return start, free - wanted

    def protected(self, key: Key, pool: Pool, now: float, lag: float = 0) -> list[Booking] | None:
        heads = self.queue.heads(pool.usable)
        at_stake = self._at_stake(key, heads, now, Budget(UNBOUNDED), lag)
        return [self._with_witness(each) for each in at_stake] + self._foreseen(key, heads, now + lag)

    def _at_stake(
        self, key: Key, heads: list[tuple[Key, Pool]], now: float, budget: Budget, lag: float = 0
    ) -> list[Booking]:
        """The reservations of these heads that a group could delay."""
        group, found = key[5], []
        for head, pool in heads:
            if head < key and self._protects(head[5], group):
                booking = self._reserve(head[5], pool, now, budget)
                if booking and booking.start < now + lag + group.duration:
                    found.append(booking)
        return found

    def _squeeze(self, key: Key, pool: Pool, now: float, budget: Budget) -> Verdict:
        """Compare counts; try the best fit, with the heads placed again; then keep off their witnesses."""
        group, board, queue = key[5], self.board, self.queue
        if queue.leads(pool.fronts[0], pool):
            for booking in self._at_stake(key, [(pool.fronts[0], pool)], now, budget):
                if self._checked[booking.group.id].rules_out(group.shape, board.view):
                    return booking.start - now
        budget.steps -= _PLACED_STEPS
        least = fit_now(board, group, pool, now, grow=False)
        if not isinstance(least, list):
            return least
        if not group.shape.ranges and self._displace(key, least, now, budget):
            return least
        budget.steps -= _PLACED_STEPS
        avoid: list[Booking] = []
        fit = fit_now(board, group, pool, now) if group.shape.ranges else least
        while isinstance(fit, list):
            at_stake = self._at_stake(key, queue.heads(board.machine.join(fit).ranks), now, budget)
            if not (more := [self._with_witness(each) for each in at_stake if each not in avoid]):
                return fit
            avoid += more
            fit = fit_now(board, group, pool, now, avoid)
        return least if group.shape.ranges and self._displace(key, least, now, budget) else fit

    def _shadow(self, booking: Booking) -> tuple[Pool, View, BitMap]:
        pool = self.queue.lanes[booking.group.shape].pool
        shadow = self._shadows.of(pool)
        shadow.move(booking.start)
        return pool, shadow.view, allowed_at(self.board, booking.group, pool, booking.start)

    def _displace(self, key: Key, fit: Fit, now: float, budget: Budget) -> bool:
        """Whether every head could still start on time."""
        machine = self.board.machine
        taken = machine.join(fit)
        moved = []
        for booking in self._at_stake(key, self.queue.heads(taken.ranks), now, budget):
            head = booking.group
            pool, view, allowed = self._shadow(booking)
            part = taken if len(pool.ranks) == len(machine.ranks) else taken.on(pool.ranks)
            view.take(part)
            again = head.shape.fits(view, allowed) if head.shape.only else head.shape.attempt(view, allowed)
            view.give(part)
            if not again:
                return False
            if isinstance(again, list):
                moved.append(Booking(head, booking.start, again, machine.join(again)))
        self.bookings.update((booking.group.id, booking) for booking in moved)
        return True

    def _with_witness(self, booking: Booking) -> Booking:
        if not booking.witness:
            _, view, allowed = self._shadow(booking)
            fit = thrifty(booking.group.shape, view, allowed, self.board.view.idle)
            assert fit
            booking = Booking(booking.group, booking.start, fit, self.board.machine.join(fit))
            self.bookings[booking.group.id] = booking
        return booking

    def _reserve(self, head: Group, pool: Pool, now: float, budget: Budget) -> Booking | None:
        """A single need can always be placed again, so its witness is put off until somebody asks for it."""
        board, size = self.board, head.shape.size
        old, checked = self.bookings.get(head.id), self._checked.get(head.id)
        if checked and checked.version == board.version and (old is None or old.start >= now):
            return old
        self.listens = True
        shadow = self._shadows.of(pool)
        start = self._earliest(head, pool, shadow, now, budget)
        idle, cores, gpus = shadow.view.most(pool.usable)
        others = pool.usable - shadow.view.idle if idle == size.whole > 0 else None
        spare = (idle - size.whole, cores - size.cores, gpus - size.gpus)
        self._checked[head.id] = _Spare(board.version, *spare, others)
        self.bookings.pop(head.id, None)
        if start == inf:
            return None
        booking = self.bookings[head.id] = Booking(head, start, [])
        if head.shape.only:
            return booking
        if old and still_works(old, shadow.view, allowed_at(board, head, pool, start)):
            booking = self.bookings[head.id] = Booking(head, start, old.fit, old.witness)
        return self._with_witness(booking)

    def _earliest(self, head: Group, pool: Pool, shadow: Shadow, now: float, budget: Budget) -> float:
        """Leaves the shadow at the time found. It keeps its place when the steps run out."""
        board, shape, old = self.board, head.shape, self.bookings.get(head.id)

        def fits(time: float) -> bool:
            budget.steps -= shadow.move(time)
            allowed = allowed_at(board, head, pool, time)
            if not shape.may_fit(shadow.view, allowed):
                return False
            budget.steps -= 1 + min(len(shadow.view.open), shape.size.cores // shape.size.node_cores) // 4
            return bool(shape.fits(shadow.view, allowed) or (old and still_works(old, shadow.view, allowed)))

        # Without advance reservations a later time only has more room, so the search can start anywhere.
        ends = board.calendar.ends
        time = now if ends else max(now, shadow.time)
        if fits(time):
            while time > now and fits(earlier := max(now, shadow.previous_end(time))):
                time = earlier
                budget.spend()
            shadow.move(time)
            return time
        while (time := min([shadow.next_end(), *ends[bisect_right(ends, time) :][:1]])) < inf and not fits(
            time
        ):
            if not ends:
                budget.spend()
        return time

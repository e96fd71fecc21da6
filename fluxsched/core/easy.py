"""EASY backfill: each head has a reservation, and a later job may start if it delays no head.

A reservation is worked out only when a job that fits now has to be checked against it.
"""

from bisect import bisect_right
from collections.abc import Mapping
from math import inf

from pyroaring import BitMap

from fluxsched.core.board import Board, Shadow, Tenure
from fluxsched.core.lane import URGENT, Group, Key
from fluxsched.core.matcher import Fit
from fluxsched.core.queue import Pool, Queue
from fluxsched.core.rule import Rule
from fluxsched.core.search import Budget
from fluxsched.core.witness import Booking, Shadows, Verdict, allowed_at, fit_now, still_works, thrifty

_PLACED_STEPS = 8
_UNBOUNDED = 2**62


class Easy(Rule):
    def __init__(self, board: Board, queue: Queue, only_urgent: bool = False) -> None:
        """With `only_urgent`, a head that is not yet urgent is protected only from lower priorities."""
        super().__init__(board, queue)
        self._only_urgent = only_urgent
        self._shadows = Shadows(board, queue)
        self._checked: dict[int, int] = {}  # the board's version when each booking was last found right
        self._counted: tuple[int, int, float, int] = (-1, 0, 0.0, 0)  # version, nodes, start, spare nodes

    def follow(self, tenure: Tenure, held: bool) -> None:
        self._shadows.follow(tenure, held)
        self.listens = bool(self._shadows.by_pool or self.bookings)

    def moved(self, group: Group, joined: bool) -> None:
        self.bookings.pop(group.id, None)
        self._checked.pop(group.id, None)

    def forget(self) -> None:
        self._shadows.by_pool.clear()

    def adopt(self, bookings: Mapping[int, Booking]) -> None:
        super().adopt(bookings)
        self._checked.clear()

    def _protects(self, head: Group, group: Group) -> bool:
        return not self._only_urgent or head.tier == URGENT or head.priority > group.priority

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
        nodes = group.shape.nodes
        if not self.queue.irregular and board.countable(
            idle := board.view.idle.intersection_cardinality(pool.usable)
        ):
            head = pool.fronts[0][5]
            if not self._only_urgent or self._protects(head, group):
                version, wanted, start, spare = self._counted
                if version != board.version or wanted != head.shape.nodes:
                    start, spare = self._count(head.shape.nodes, idle, now)
                if nodes > spare and now + group.duration > start:
                    return start - now
            return fit_now(board, group, pool, now)
        budget.steps -= _PLACED_STEPS
        return self._squeeze(key, pool, now, budget)

    def _count(self, wanted: int, idle: int, now: float) -> tuple[float, int]:
        """When `wanted` nodes are free, and how many more are free then."""
        start = now
        for end, _, placement in self.board.by_end:
            if idle >= wanted and end > start:
                break
            idle += len(placement.whole)
            start = end
        self._counted = (self.board.version, wanted, start, idle - wanted)
        return start, idle - wanted

    def protected(self, key: Key, pool: Pool, now: float) -> list[Booking] | None:
        return self._at_stake(key, pool.usable, now, Budget(_UNBOUNDED))

    def _at_stake(self, key: Key, ranks: BitMap, now: float, budget: Budget) -> list[Booking]:
        """The reservations that a group could delay by running on `ranks`."""
        group = key[5]
        heads = [
            each for each in self.queue.heads(ranks) if each[0] < key and self._protects(each[0][5], group)
        ]
        bookings = (self._reserve(head[5], pool, now, budget) for head, pool in heads)
        return [each for each in bookings if each and each.start < now + group.duration]

    def _squeeze(self, key: Key, pool: Pool, now: float, budget: Budget) -> Verdict:
        """Keep off the witnesses if that can be done, or else move them."""
        group, board = key[5], self.board
        avoid: list[Booking] = []
        while isinstance(fit := fit_now(board, group, pool, now, avoid), list):
            at_stake = self._at_stake(key, board.machine.join(fit).ranks, now, budget)
            if not (more := [each for each in at_stake if each not in avoid]):
                return fit
            avoid += more
        if avoid and isinstance(least := fit_now(board, group, pool, now, grow=False), list):
            return least if self._displace(key, least, now, budget) else fit
        return fit

    def _displace(self, key: Key, fit: Fit, now: float, budget: Budget) -> bool:
        board = self.board
        taken = board.machine.join(fit)
        moved = []
        for booking in self._at_stake(key, taken.ranks, now, budget):
            head = booking.group
            pool = self.queue.lanes[head.shape].pool
            shadow = self._shadows.of(pool)
            shadow.move(booking.start)
            part = taken.on(pool.ranks)
            shadow.view.take(part)
            again = head.shape.attempt(shadow.view, allowed_at(board, head, pool, booking.start))
            shadow.view.give(part)
            if not again:
                return False
            moved.append(Booking(head, booking.start, again, board.machine.join(again)))
        self.bookings.update((booking.group.id, booking) for booking in moved)
        return True

    def _reserve(self, head: Group, pool: Pool, now: float, budget: Budget) -> Booking | None:
        board = self.board
        old = self.bookings.get(head.id)
        if self._checked.get(head.id) == board.version and (old is None or old.start >= now):
            return old
        self.listens = True
        shadow = self._shadows.of(pool)
        start = self._earliest(head, pool, shadow, now, budget)
        self._checked[head.id] = board.version
        self.bookings.pop(head.id, None)
        if start == inf:
            return None
        allowed = allowed_at(board, head, pool, start)
        if old and still_works(old, shadow.view, allowed):
            booking = Booking(head, start, old.fit, old.witness)
        else:
            fit = thrifty(head.shape, shadow.view, allowed, board.view.idle)
            assert fit
            booking = Booking(head, start, fit, board.machine.join(fit))
        self.bookings[head.id] = booking
        return booking

    def _earliest(self, head: Group, pool: Pool, shadow: Shadow, now: float, budget: Budget) -> float:
        """Leaves the shadow at the time found. It keeps its place when the steps run out."""
        board, shape, old = self.board, head.shape, self.bookings.get(head.id)

        def fits(time: float) -> bool:
            budget.steps -= shadow.move(time)
            allowed = allowed_at(board, head, pool, time)
            if not shape.may_fit(shadow.view, allowed):
                return False
            budget.steps -= 1 + min(len(shadow.view.open), shape.size.cores // shape.size.node_cores) // 4
            return bool(
                shape.attempt(shadow.view, allowed) or (old and still_works(old, shadow.view, allowed))
            )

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

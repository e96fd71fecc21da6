"""Conservative backfill: every job is promised a start, and promises only ever move earlier.

Only what the scheduler cannot help (an outage, a job that overruns) breaks a promise. The jobs are then
entered again in the order of their promises, so that none loses its place.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from math import inf

from fluxsched.core.board import Board, Tenure
from fluxsched.core.diary import CountedDiary, PlacedDiary
from fluxsched.core.lane import Group, Key
from fluxsched.core.matcher import Fit
from fluxsched.core.queue import Pool, Queue
from fluxsched.core.rule import Rule
from fluxsched.core.search import Budget
from fluxsched.core.witness import Booking, Verdict


class Conservative(Rule):
    def __init__(self, board: Board, queue: Queue, depth: int) -> None:
        super().__init__(board, queue)
        self.listens = True
        self._depth = depth
        self._diary: CountedDiary | PlacedDiary | None = None
        self._mending: dict[int, Booking] = {}  # promises to enter again, the latest first
        self._to_advance: deque[Group] = deque()
        self._to_book: deque[Key] = deque()
        self._disturbed = self._loosened = self._joined = self._wants_witnesses = False
        self._freed_until = -inf  # the latest planned end of what was released since the last pass
        self._tight = False  # no promise can move, so an end on time needs no pass

    def idle(self) -> bool:
        return not (self._disturbed or self._loosened or self._joined) and self._freed_until == -inf

    def promises(self) -> dict[int, Booking]:
        return self._mending | self.bookings

    def follow(self, tenure: Tenure, held: bool) -> None:
        if self._diary:
            self._diary.follow(tenure, held)
        if not held:
            self._freed_until = max(self._freed_until, tenure[0])

    def moved(self, group: Group, joined: bool) -> None:
        self._joined |= joined or self.queue.size > len(self.bookings)
        self._mending.pop(group.id, None)
        if booking := self.bookings.get(group.id):
            self._loosened = True
            if self._diary:
                self._diary.drop(booking)
            else:
                del self.bookings[group.id]

    def disturb(self) -> None:
        self._disturbed = True

    def forget(self) -> None:
        self._diary = None

    def adopt(self, bookings: Mapping[int, Booking]) -> None:
        super().adopt(bookings)
        self._mending = {}
        self.forget()

    def _open(self, now: float) -> CountedDiary | PlacedDiary:
        board = self.board
        counted = not self._wants_witnesses and board.free_units(self.queue.currencies) is not None
        if isinstance(self._diary, CountedDiary) and not self._diary.is_current():
            self._diary = None
        diary = CountedDiary if counted else PlacedDiary
        if type(self._diary) is not diary and not counted:
            self._disturbed |= not all(each.witness for each in self.bookings.values())
        if self._disturbed or self.wake_at < now:
            promises = sorted(
                self.promises().values(), key=lambda each: (each.start, each.group.key()), reverse=True
            )
            self._mending = {each.group.id: each for each in promises}
            self.bookings = {}
            self._disturbed, self.wake_at = False, inf
            self._loosened = self._joined = True
            self.forget()
        if type(self._diary) is not diary:
            self._diary = diary(board, self.queue, self.bookings)
        assert self._diary
        self._diary.trim(now)
        return self._diary

    def _in_line(self, group: Group) -> bool:
        return group.queued and not self.queue.lanes[group.shape].aside

    def tend(self, now: float, budget: Budget) -> Iterator[tuple[Key, Fit]]:
        if not self.queue.size:
            self._diary, self.wake_at, self._freed_until = None, inf, -inf
            self._disturbed = self._loosened = self._joined = self._wants_witnesses = False
            return
        diary = self._open(now)
        self._loosened |= self._freed_until > (now if self._tight else -inf)
        self._freed_until = -inf
        try:
            while self._mending:
                budget.spend()
                broken = self._mending.popitem()[1]
                if self._in_line(broken.group):
                    diary.book(broken.group, max(now, broken.start), broken, budget)
            for booking in sorted(
                (each for each in self.bookings.values() if each.start <= now), key=_in_order
            ):
                yield from self._start(diary, self.bookings[booking.group.id], now)
            if self._loosened:
                self._to_advance = deque(each.group for each in sorted(self.bookings.values(), key=_in_order))
                self._loosened, self._tight = False, isinstance(diary, CountedDiary)
                diary.begin_pass()
            while self._to_advance:
                budget.spend()
                if old := self.bookings.get(self._to_advance.popleft().id):
                    promise = diary.advance(old, now, budget)
                    self._tight &= promise is old
                    if promise.start <= now:
                        yield from self._start(diary, promise, now)
            yield from self._book_newcomers(diary, now, budget)
        finally:
            self.wake_at = min([each.start for each in self.bookings.values()], default=inf)
            self.settled = self.queue.size == len(self.bookings)

    def _book_newcomers(
        self, diary: CountedDiary | PlacedDiary, now: float, budget: Budget
    ) -> Iterator[tuple[Key, Fit]]:
        while self._joined or self._to_book:
            if self._joined:
                keys = self.queue.first(self._depth)
                self._to_book = deque(key for key in keys if key[4] not in self.bookings)
                self._joined = False
                budget.steps -= len(keys) // 8
            while self._to_book:
                key = self._to_book.popleft()
                if self._in_line(key[5]) and key[4] not in self.bookings:
                    if isinstance(fit := diary.admit(key[5], now, budget), list):
                        yield key, fit
                    elif (booking := diary.book(key[5], now, None, budget)) and booking.start <= now:
                        yield from self._start(diary, booking, now)
                    budget.spend(4)

    def _start(
        self, diary: CountedDiary | PlacedDiary, booking: Booking, now: float
    ) -> Iterator[tuple[Key, Fit]]:
        diary.drop(booking)
        fit = diary.due(booking, now)
        assert isinstance(fit, list)
        yield booking.group.key(), fit

    def admit(self, key: Key, pool: Pool, leading: bool, now: float, budget: Budget) -> Verdict:
        """For the jobs beyond the plan's depth, which may start where they delay no promise."""
        return inf if key[4] in self.bookings else self._open(now).admit(key[5], now, budget)

    def protected(self, key: Key, pool: Pool, now: float, lag: float = 0) -> list[Booking] | None:
        ahead = [
            each
            for each in self.promises().values()
            if each.start < now + lag + key[5].duration and _in_order(each) < key
        ]
        if all(each.witness for each in ahead):
            return ahead
        self._wants_witnesses = self._disturbed = True
        return None


def _in_order(booking: Booking) -> Key:
    return booking.group.key()

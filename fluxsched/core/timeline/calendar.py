"""Advance reservations: nodes set aside for a window, for maintenance or for given users."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from math import inf
from typing import Any
from weakref import WeakSet

from msgspec import Struct
from pyroaring import BitMap, FrozenBitMap

from fluxsched.core.resources.cluster import union


class Reservation(Struct, array_like=True, eq=False):
    """Never changed once made."""

    name: str
    start: float
    end: float
    ranks: BitMap
    users: tuple[int, ...] = ()
    count: int = 0  # not 0: any so many nodes will do, so one that goes down is replaced


def _next(times: list[float], now: float) -> float:
    at = bisect_right(times, now)
    return times[at] if at < len(times) else inf


class Calendar:
    """The tree is slow, so questions near a grant are answered without it."""

    def __init__(self) -> None:
        self.reservations: dict[str, Reservation] = {}
        self.users: Counter[int] = Counter()
        self.first_start = inf
        self.ends: list[float] = []
        self._starts: list[float] = []
        self._openings: list[float] = []  # the starts of those for users
        self._ends_on: dict[tuple[FrozenBitMap, tuple[int, ...]], list[float]] = {}  # by nodes and users
        self._frozen: FrozenCalendar | None = None  # until the next change
        self._frozen_before: WeakSet[FrozenCalendar] = WeakSet()

    def frozen(self) -> "FrozenCalendar":
        """A copy that later changes leave alone."""
        if self._frozen is None:
            self._frozen = FrozenCalendar(self)
            self._frozen_before.add(self._frozen)
        return self._frozen

    @cached_property
    def _tree(self) -> Any:
        from intervaltree import IntervalTree  # most daemons never need it

        return IntervalTree()

    def _listed(self, each: Reservation) -> list[tuple[list[float], float]]:
        alike = self._ends_on.setdefault((FrozenBitMap(each.ranks), each.users), [])
        places = [(self._starts, each.start), (self.ends, each.end), (alike, each.end)]
        return [*places, (self._openings, each.start)] if each.users else places

    def add(self, each: Reservation) -> None:
        self._frozen = None
        self.reservations[each.name] = each
        self._tree.addi(each.start, each.end, each.name)
        self.users.update(each.users)
        for times, time in self._listed(each):
            insort(times, time)
        self.first_start = self._starts[0]

    def remove(self, each: Reservation) -> None:
        self._frozen = None
        for frozen in self._frozen_before:
            frozen.keep(each)
        del self.reservations[each.name]
        self._tree.removei(each.start, each.end, each.name)
        if each.users:
            self.users -= Counter(each.users)
        for times, time in self._listed(each):
            del times[bisect_left(times, time)]
        if not self._ends_on[alike := (FrozenBitMap(each.ranks), each.users)]:
            del self._ends_on[alike]
        self.first_start = self._starts[0] if self._starts else inf

    def next_gain(self, start: float, end: float, user: int | None) -> float:
        """No window that starts before this, and is as long, is allowed any node that this one is not."""
        if self._starts and end > self._starts[-1]:
            lasts = [ends[-1] for (_, users), ends in self._ends_on.items() if user not in users]
            return min([last for last in lasts if last > start], default=inf)
        alike = {FrozenBitMap(each.ranks): each.end for each in self.barring(start, end, user)}
        return min(alike.values(), default=inf)

    def next_change(self, now: float) -> float:
        """When a job could next be allowed more."""
        return min(_next(self.ends, now), _next(self._openings, now))

    def during(self, start: float, end: float) -> list[Reservation]:
        if end <= self.first_start:
            return []
        return [self.reservations[found.data] for found in sorted(self._overlapping(start, end))]

    def _overlapping(self, start: float, end: float) -> Iterable[Any]:
        intervals: set[Any] = self._tree.overlap(start, end)
        return intervals

    def barring(self, start: float, end: float, user: int | None) -> list[Reservation]:
        return [each for each in self.during(start, end) if user not in each.users]

    def last_start(self, start: float, end: float, user: int | None) -> float:
        """Of the reservations in the way of a window. It may be later than the truth, and is never sooner."""
        if not self.users and self.first_start < end:
            return self._starts[bisect_left(self._starts, end) - 1]
        return max((each.start for each in self.barring(start, end, user)), default=-inf)

    def allow(self, ranks: BitMap, start: float, end: float, user: int | None) -> BitMap:
        """Those of `ranks` that this user may have from `start` to `end`."""
        if end <= self.first_start:
            return ranks
        if end <= self._starts[-1]:
            return ranks - union(each.ranks for each in self.barring(start, end, user))
        alike = self._ends_on.items()  # as for a job without a limit: all that have not ended are in its way
        barred = [nodes for (nodes, users), ends in alike if ends[-1] > start and user not in users]
        return ranks.difference(*barred) if barred else ranks

    def own(self, start: float, end: float, user: int) -> BitMap:
        """The nodes that are set aside for this user all through a window."""
        windows = self.during(start, end)
        return union(
            each.ranks for each in windows if user in each.users and each.start <= start and end <= each.end
        )


class FrozenCalendar(Calendar):
    """A tree takes long to copy, so it asks the live one, and its own has only what that has lost since."""

    def __init__(self, live: Calendar) -> None:
        self._live = live
        self.reservations, self.users = live.reservations.copy(), live.users.copy()
        self.first_start, self.ends = live.first_start, live.ends.copy()
        self._starts, self._openings = live._starts.copy(), live._openings.copy()
        self._ends_on = {alike: ends[-1:] for alike, ends in live._ends_on.items()}  # only the last is read

    def frozen(self) -> "FrozenCalendar":
        return self

    def keep(self, removed: Reservation) -> None:
        if self.reservations.get(removed.name) is removed:
            self._tree.addi(removed.start, removed.end, removed.name)

    def _overlapping(self, start: float, end: float) -> Iterable[Any]:
        return [
            found
            for found in {*self._live._overlapping(start, end), *super()._overlapping(start, end)}
            if (each := self.reservations.get(found.data)) and (each.start, each.end) == found[:2]
        ]

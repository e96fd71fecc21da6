"""Advance reservations: nodes set aside for a window, for maintenance or for given users."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.resources.cluster import union


class Reservation(Struct, array_like=True, eq=False):
    name: str
    start: float
    end: float
    ranks: BitMap
    users: tuple[int, ...] = ()


class Calendar:
    """Never changed once made. The tree is slow, so questions near a grant are answered without it."""

    def __init__(self, reservations: Iterable[Reservation] = ()) -> None:
        self.reservations = {
            each.name: each for each in sorted(reservations, key=lambda each: (each.start, each.name))
        }
        self.users = frozenset(user for each in self.reservations.values() for user in each.users)
        self.ends = sorted({each.end for each in self.reservations.values()})
        self.first_start = min((each.start for each in self.reservations.values()), default=math.inf)
        self._changes = sorted(
            {*self.ends, *(each.start for each in self.reservations.values() if each.users)}
        )
        self._tree: Any = None
        if self.reservations:
            from intervaltree import Interval, IntervalTree  # most daemons never need it

            self._tree = IntervalTree(
                Interval(each.start, each.end, each.name) for each in self.reservations.values()
            )

    def next_change(self, now: float) -> float:
        at = bisect_right(self._changes, now)
        return self._changes[at] if at < len(self._changes) else math.inf

    def during(self, start: float, end: float) -> list[Reservation]:
        if end <= self.first_start:
            return []
        return [self.reservations[found.data] for found in sorted(self._tree.overlap(start, end))]

    def barring(self, start: float, end: float, user: int | None) -> list[Reservation]:
        return [each for each in self.during(start, end) if user not in each.users]

    def allow(self, ranks: BitMap, start: float, end: float, user: int | None) -> BitMap:
        """Those of `ranks` that this user may have from `start` to `end`."""
        if end <= self.first_start:
            return ranks
        return ranks - union(each.ranks for each in self.barring(start, end, user))

    def own(self, start: float, end: float, user: int) -> BitMap:
        """The nodes that are set aside for this user all through a window."""
        windows = self.during(start, end)
        return union(
            each.ranks for each in windows if user in each.users and each.start <= start and end <= each.end
        )

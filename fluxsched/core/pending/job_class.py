"""The waiting entries of one shape, in order."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import chain
from math import inf
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from fluxsched.core.matching.shape import Shape

if TYPE_CHECKING:
    from fluxsched.core.pending.pending_jobs import NodePool

FOREVER = 1e13
"""The duration of a job without a limit. It is finite so that plans can still put such jobs in a row."""

# Tiers within a priority. An entry of the first tier goes ahead of every priority.
FIRST_OF_ALL, HURRIED, URGENT, NORMAL = range(4)
_ABOVE_ALL = 2**32
_BLOCK = 256


class QueueEntry(Struct, gc=False, eq=False):
    """What the queue holds: one job, or a gang's members. Its key may change only outside the queue."""

    id: int
    priority: int
    submitted: float
    duration: float
    shape: Shape
    tier: int = NORMAL
    rank: float = 0.0
    overdue_at: float = inf  # when it becomes urgent
    queued: bool = False

    def key(self) -> "SortKey":
        """Made anew each time: were it kept here, the cycle would need the garbage collector."""
        priority = self.priority if self.tier else _ABOVE_ALL
        return (-priority, self.tier, self.rank, self.submitted, self.id, self)

    def __lt__(self, other: object) -> bool:
        return False  # only a stale key and that of a job which came back with its id get this far


SortKey = tuple[int, int, float, float, int, QueueEntry]
WorkItem = tuple[Any, ...]
"""A place in the planner's work list. Like a key, it ends in the entry."""


class JobClass:
    """Sorted keys in blocks, each with its shortest duration, so that no search scans the jobs."""

    __slots__ = (
        "_blocks",
        "_lasts",
        "_shortest",
        "aside",
        "blocked",
        "first",
        "pool",
        "shape",
        "size",
        "work_item",
    )

    def __init__(self, shape: Shape, pool: "NodePool") -> None:
        self.shape = shape
        self.pool = pool
        self.first: SortKey | None = None
        self.size = 0
        self.aside = False  # it cannot run on what is up
        self.blocked = False  # it did not fit, and nothing that it could use has come free since
        self.work_item: WorkItem | None = None
        self._blocks: list[list[SortKey]] = []
        self._lasts: list[SortKey] = []  # of all blocks but the last
        self._shortest: list[float] = []

    def __iter__(self) -> Iterator[SortKey]:
        return chain.from_iterable(self._blocks)

    def blocks(self) -> list[list[SortKey]]:
        return self._blocks.copy()

    def add(self, key: SortKey) -> None:
        duration = key[5].duration
        self.size += 1
        if self.size == 1:
            self._blocks, self._shortest, self.first = [[key]], [duration], key
            return
        at = bisect_left(self._lasts, key)
        block = self._blocks[at]
        if block[-1] < key:
            block.append(key)
        else:
            insort(block, key)
        if duration < self._shortest[at]:
            self._shortest[at] = duration
        if len(block) > _BLOCK:
            halves = [block[: _BLOCK // 2], block[_BLOCK // 2 :]]
            self._blocks[at : at + 1] = halves
            self._shortest[at : at + 1] = map(_shortest_in, halves)
            self._lasts.insert(at, halves[0][-1])
        self.first = self._blocks[0][0]

    def remove(self, key: SortKey) -> None:
        self.size -= 1
        if not self.size:
            self._blocks, self._shortest, self.first = [], [], None
            return
        at = bisect_left(self._lasts, key)
        block = self._blocks[at]
        del block[bisect_left(block, key)]
        if not block:
            del self._blocks[at], self._shortest[at], self._lasts[min(at, len(self._lasts) - 1)]
        else:
            if at < len(self._lasts):
                self._lasts[at] = block[-1]
            duration = key[5].duration
            if duration == self._shortest[at] and block[0][5].duration != duration:
                self._shortest[at] = _shortest_in(block)
        self.first = self._blocks[0][0]

    def first_within(self, limit: float) -> SortKey | None:
        """The first entry whose duration is at most `limit`."""
        for block, shortest in zip(self._blocks, self._shortest, strict=True):
            if shortest <= limit:
                for key in block:
                    if key[5].duration <= limit:
                        return key
        return None

    def shortest(self) -> SortKey | None:
        return self.first_within(min(self._shortest)) if self.size else None


def _shortest_in(block: list[SortKey]) -> float:
    return min([key[5].duration for key in block])

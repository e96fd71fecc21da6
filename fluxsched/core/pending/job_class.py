"""The waiting entries of one shape, in order."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import inf

from pyroaring import BitMap

from fluxsched.core.matching.shape import Shape
from fluxsched.core.pending.queue_entry import QueueEntry, SortKey

_BLOCK = 256
_NONE: set[int] = set()
_ALL = {0}  # stands for the ids of all blocks


class NodePool:
    """One named queue's classes that can use the same nodes. It lists those with jobs that are not aside."""

    __slots__ = ("by_size", "fronts", "queue", "ranks", "usable")

    def __init__(self, ranks: BitMap, queue: str) -> None:
        self.ranks = ranks
        self.queue = queue
        self.usable = ranks  # those that are up, as of the last check of any of its classes
        self.fronts: list[SortKey] = []  # the first entry of each class
        self.by_size: list[tuple[int, int, int, JobClass]] = []  # idle nodes, cores, a tie-break


class Line:
    """Sorted keys in blocks, each with its shortest duration, so that no search scans the jobs."""

    __slots__ = ("_blocks", "_frozen", "_lasts", "_shortest", "duration_bound", "first", "size")

    def __init__(self) -> None:
        self.first: SortKey | None = None
        self.size = 0
        self.duration_bound = inf  # no entry is shorter, which answers most searches
        self._blocks: list[list[SortKey]] = []
        self._lasts: list[SortKey] = []  # of all blocks but the last
        self._shortest: list[float] = []
        self._frozen: set[int] = _NONE

    def __iter__(self) -> Iterator[SortKey]:
        return chain.from_iterable(self._blocks)

    def freeze(self) -> Sequence[Iterable[SortKey]]:
        """The blocks, to be taken at once. Each then stays as it is, since the line changes only a copy."""
        self._frozen = _ALL
        return self._blocks

    def _thaw(self, at: int) -> None:
        if self._frozen is _ALL:
            self._frozen = set(map(id, self._blocks))
        if id(block := self._blocks[at]) in self._frozen:
            self._frozen.remove(id(block))
            self._blocks[at] = block.copy()

    def add(self, key: SortKey) -> None:
        duration = key.entry.duration
        self.size += 1
        if duration < self.duration_bound:
            self.duration_bound = duration
        if self.size == 1:
            self._blocks, self._shortest, self.first = [[key]], [duration], key
            return
        at = bisect_left(self._lasts, key)
        if self._frozen:
            self._thaw(at)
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
        if self._frozen:
            self._thaw(at)
        block = self._blocks[at]
        del block[bisect_left(block, key)]
        if not block:
            del self._blocks[at], self._shortest[at], self._lasts[min(at, len(self._lasts) - 1)]
        else:
            if at < len(self._lasts):
                self._lasts[at] = block[-1]
            duration = key.entry.duration
            if duration == self._shortest[at] and block[0].entry.duration != duration:
                self._shortest[at] = _shortest_in(block)
        self.first = self._blocks[0][0]

    def first_within(self, limit: float) -> SortKey | None:
        """The first entry whose duration is at most `limit`. If none is, `duration_bound` is above it."""
        if limit < self.duration_bound:
            return None
        for block, shortest in zip(self._blocks, self._shortest, strict=True):
            if shortest <= limit:
                for key in block:
                    if key.entry.duration <= limit:
                        return key
        self.duration_bound = min(self._shortest, default=inf)
        return None

    def shortest(self) -> SortKey | None:
        return self.first_within(min(self._shortest)) if self.size else None


class JobClass(Line):
    def __init__(self, shape: Shape, pool: NodePool) -> None:
        super().__init__()
        self.shape = shape
        self.pool = pool
        self.aside = False  # it cannot run on what is up
        self.retired = False  # it is aside because the accounts are new
        self.blocked = False  # it did not fit, and nothing that it could use has come free since
        self.work_item: object = None  # its turn to be tried; the planner skips any older one

    def admits(self, entry: QueueEntry) -> bool:
        """Whether no quota, limit or cap bars one of its entries."""
        return True

    def own_first(self) -> SortKey | None:
        """The first key, whatever the shares and gauges say."""
        return self.first

    def entries(self) -> Iterator[QueueEntry]:
        """All of them, barred or not."""
        return (key.entry for key in self)


def read_once(blocks: Iterable[Iterable[SortKey]]) -> Iterator[SortKey]:
    """Each block is let go when it has been read, and not all of them in the last step."""
    left = list(blocks)[::-1]
    return (key for _ in range(len(left)) for key in left.pop())


def _shortest_in(block: list[SortKey]) -> float:
    return min([key.entry.duration for key in block])

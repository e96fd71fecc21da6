"""Finds the partly free nodes that have at least so much of something, without a scan.

For each measure of a node, such as its free memory, there is one bitmap for each amount that has been asked
about lately. A node that changes moves only in the bitmaps whose amounts it crosses.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy

from pyroaring import BitMap

from fluxsched.core.model.parts import Unit
from fluxsched.core.model.placement import NO_SHARE, NodeShare
from fluxsched.core.resources import stocks
from fluxsched.core.resources.arithmetic import thousandths
from fluxsched.core.resources.node_type import NodeType
from fluxsched.formats.idset import bits
from fluxsched.formats.share import WHOLE

_MOST_AMOUNTS = 128
COUNT = "count:"
PER_GPU = 1000  # the measures for each GPU are in these parts of a unit
_NO_GPUS = 2**62


def _most_gpu_memory(node_type: NodeType, free: NodeShare) -> int:
    each = [*((gpu, WHOLE) for gpu in bits(free.gpus)), *free.gpu_parts]
    return max((amount * node_type.gpu_memory(gpu) // WHOLE for gpu, amount in each), default=0)


def _per_gpu(amount: int, free: NodeShare) -> int:
    milligpus = thousandths(free.gpus, free.gpu_parts)
    return PER_GPU * amount // milligpus if milligpus > 0 else _NO_GPUS


_MEASURES: dict[str, Callable[[NodeType, NodeShare], int]] = {
    "cores": lambda _, free: free.cores.bit_count(),
    "gpus": lambda _, free: free.gpus.bit_count(),
    "memory": lambda _, free: free.memory,
    "millicores": lambda _, free: thousandths(free.cores, free.core_parts),
    "milligpus": lambda _, free: thousandths(free.gpus, free.gpu_parts),
    "core_share": lambda _, free: WHOLE if free.cores else max([0, *(part[1] for part in free.core_parts)]),
    "gpu_share": lambda _, free: WHOLE if free.gpus else max([0, *(part[1] for part in free.gpu_parts)]),
    "gpu_memory": _most_gpu_memory,
    "millicores_per_gpu": lambda _, free: _per_gpu(thousandths(free.cores, free.core_parts), free),
    "memory_per_gpu": lambda _, free: _per_gpu(free.memory, free),
}


def measure(name: str) -> Callable[[NodeType, NodeShare], int]:
    if name in _MEASURES:
        return _MEASURES[name]
    stock = name.removeprefix(COUNT)
    return lambda _, free: sum(amount for _, amount in stocks.of_type(free.counts, stock))


def wants(unit: Unit, times: int = 1) -> list[tuple[str, int]]:
    """The least of each measure that a node must have to hold so many units."""
    each = [
        ("gpu_share", unit.gpu_share),
        ("gpu_memory", unit.gpu_memory),
        ("gpus", 0 if unit.shares_gpus else times * unit.gpus),
        ("core_share", unit.core_share),
        ("cores", 0 if unit.core_share else times * unit.cores),
        ("millicores", times * unit.millicores),
        ("memory", times * unit.memory),
        *((COUNT + name, times * amount) for name, amount in unit.counts),
    ]
    return [want for want in each if want[1]]


class Measure:
    def __init__(self, of: Callable[[NodeType, NodeShare], int]) -> None:
        self.of = of
        self.values: dict[int, int] = {}  # by rank; only those above 0
        self.total = 0
        self._amounts = [1]  # ascending
        self._having = [BitMap()]  # for each of them, the nodes with at least that much
        self._last_asked: dict[int, None] = {}  # the amounts above 1, the latest last

    def copy(self) -> "Measure":
        other = copy(self)
        other.values, other._amounts = self.values.copy(), self._amounts.copy()
        other._having, other._last_asked = [each.copy() for each in self._having], self._last_asked.copy()
        return other

    def enter(self, rank: int, value: int) -> None:
        old = self.values.pop(rank, 0)
        if value > 0:
            self.values[rank] = value
        self.total += max(0, value) - old
        before, after = bisect_right(self._amounts, old), bisect_right(self._amounts, value)
        for having in self._having[after:before]:
            having.remove(rank)
        for having in self._having[before:after]:
            having.add(rank)

    def at_least(self, amount: int) -> BitMap:
        """The bitmap is the index's own, and changes with it."""
        if amount <= 1:
            return self._having[0]
        if self._last_asked.pop(amount, True):
            self._insert(amount)
        self._last_asked[amount] = None
        return self._having[bisect_right(self._amounts, amount) - 1]

    def ascending(self, ranks: BitMap, bound: int = 125) -> Iterator[BitMap]:
        """These nodes in classes: those below the bound, below twice that, and so on."""
        while ranks:
            above = ranks & self.at_least(bound)
            if len(above) < len(ranks):
                yield ranks - above
            ranks, bound = above, 2 * bound

    def _insert(self, amount: int) -> None:
        if len(self._last_asked) >= _MOST_AMOUNTS:
            del self._last_asked[oldest := next(iter(self._last_asked))]
            at = self._amounts.index(oldest)
            del self._amounts[at], self._having[at]
        at, values = bisect_right(self._amounts, amount), self.values
        above = self._having[at] if at < len(self._having) else BitMap()
        between = [rank for rank in self._having[at - 1] - above if values[rank] >= amount]
        self._amounts.insert(at, amount)
        self._having.insert(at, above | BitMap(between))


class Thresholds:
    """Measures are made when first asked for, and catch up with the nodes that changed when next asked."""

    def __init__(self, type_of: Mapping[int, NodeType], partial: dict[int, NodeShare]) -> None:
        self._type_of, self._partial = type_of, partial
        self._measures: dict[str, Measure] = {}
        self.changed: set[int] = set(partial)
        self._remainders: dict[int, BitMap] = {}
        self._remainders_of: dict[int, set[int]] = {}  # by rank

    def copy(self, partial: dict[int, NodeShare]) -> "Thresholds":
        other = Thresholds(self._type_of, partial)
        other._measures = {name: each.copy() for name, each in self._measures.items()}
        other.changed, other._remainders_of = self.changed.copy(), self._remainders_of.copy()
        other._remainders = {left: ranks.copy() for left, ranks in self._remainders.items()}
        return other

    def __getitem__(self, name: str) -> Measure:
        if self.changed:
            self._catch_up()
        if name not in self._measures:
            self._measures[name] = Measure(measure(name))
            self._enter(self._measures[name], self._partial)
        return self._measures[name]

    @property
    def remainders(self) -> Mapping[int, BitMap]:
        """For each number of thousandths, the nodes that have just that left of some GPU."""
        self._catch_up()
        return self._remainders

    def _catch_up(self) -> None:
        for each in self._measures.values():
            self._enter(each, self.changed)
        for rank in self.changed:
            for left in self._remainders_of.pop(rank, ()):
                self._remainders[left].remove(rank)
                if not self._remainders[left]:
                    del self._remainders[left]
            if parts := self._partial.get(rank, NO_SHARE).gpu_parts:
                self._remainders_of[rank] = {left for _, left in parts}
                for left in self._remainders_of[rank]:
                    self._remainders.setdefault(left, BitMap()).add(rank)
        self.changed.clear()

    def _enter(self, each: Measure, ranks: Iterable[int]) -> None:
        for rank in ranks:
            free = self._partial.get(rank)
            each.enter(rank, 0 if free is None else each.of(self._type_of[rank], free))

    def holding(self, unit: Unit, times: int, among: BitMap) -> BitMap:
        """Those of some partly free nodes whose amounts allow so many units."""
        for name, amount in wants(unit, times):
            if not among:
                break
            among = among & self[name].at_least(amount)
        return among

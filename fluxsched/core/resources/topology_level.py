"""Racks and the other levels above the node, and the choice of the fewest, tightest groups."""

from collections.abc import Sequence
from functools import cached_property

from pyroaring import BitMap

from fluxsched.formats.idset import bits
from fluxsched.formats.topology import Level

ByCount = dict[int, int]
"""For each number of candidate nodes, a mask of the groups that have that many."""


def first(ranks: BitMap, count: int) -> BitMap:
    """The lowest `count` of `ranks`. Select and mask is far quicker than a slice."""
    if count >= len(ranks):
        return ranks
    chosen = BitMap()
    chosen.add_range(0, ranks[count])
    return chosen & ranks


class TopologyLevel:
    """The groups of one level. Nodes that are in none form a last group without a name."""

    def __init__(self, level: Level, ranks: BitMap) -> None:
        self.type = level.type
        present = [(name, part) for name, group in level.groups.items() if (part := group & ranks)]
        present.sort(key=lambda item: item[1].min())
        self.names = [name for name, _ in present]
        self.ranks = [part for _, part in present]
        self.grouped = BitMap.union(BitMap(), BitMap(), *self.ranks)
        if outside := ranks - self.grouped:
            self.ranks.append(outside)
        self.largest = max(map(len, self.ranks), default=0)
        unbroken = all(group.max() - group.min() + 1 == len(group) for group in self.ranks)
        self._ends = [group.max() + 1 for group in self.ranks] if unbroken else []
        self._seen = BitMap()
        self._counts = [0] * len(self.ranks)
        self._by_count: ByCount = {0: (1 << len(self.ranks)) - 1}

    @cached_property
    def index_of(self) -> dict[int, int]:
        """Made when first needed, since nodes that join one by one each get a new level."""
        return {rank: index for index, group in enumerate(self.ranks) for rank in group}

    def touched(self, ranks: BitMap) -> list[int]:
        """The groups that have any of `ranks`."""
        if not ranks:
            return []
        found, index_of = [], self.index_of
        if self._ends:
            rank, last = ranks.min(), ranks.max()
            while True:
                found.append(index := index_of[rank])
                if self._ends[index] > last:
                    return found
                rank = ranks.next_set_bit(self._ends[index])
        rest = ranks.copy()
        while rest:
            found.append(index := index_of[rest.min()])
            rest -= self.ranks[index]
        return found

    def around(self, ranks: BitMap) -> BitMap:
        """All nodes of the groups that have any of `ranks`."""
        return BitMap.union(BitMap(), BitMap(), *(self.ranks[index] for index in self.touched(ranks)))

    def count(self, candidates: BitMap) -> ByCount:
        by_count: ByCount = {}
        for index in self.touched(candidates):
            size = candidates.intersection_cardinality(self.ranks[index])
            by_count[size] = by_count.get(size, 0) | 1 << index
        return by_count

    def recount(self, candidates: BitMap) -> ByCount:
        """As `count`, but only groups that changed since the last call are looked at."""
        if len(candidates) <= 2 * self.largest:  # a question about one group must not undo the counts of all
            return self.count(candidates)
        by_count, counts = self._by_count, self._counts
        for index in self.touched(candidates ^ self._seen):
            old, new = counts[index], candidates.intersection_cardinality(self.ranks[index])
            if old != new:
                counts[index] = new
                by_count[new] = by_count.get(new, 0) | 1 << index
                if rest := by_count[old] ^ 1 << index:
                    by_count[old] = rest
                else:
                    del by_count[old]
        self._seen = candidates
        return by_count

    def tightest(self, by_count: ByCount, count: int, without: int = 0) -> BitMap | None:
        for size in sorted(by_count):
            if size >= count and (groups := by_count[size] & ~without):
                return self.ranks[(groups & -groups).bit_length() - 1]
        return None


def compact(levels: Sequence[TopologyLevel], candidates: BitMap, count: int) -> BitMap:
    """`count` of the candidates, in the tightest group of the lowest level that has one with room."""
    if count >= len(candidates):
        return candidates
    if not levels or candidates <= levels[0].ranks[levels[0].index_of[candidates.min()]]:
        return first(candidates, count)
    for depth, level in enumerate(levels):
        if level.largest >= count and (group := level.tightest(level.recount(candidates), count)):
            return _cover(levels[:depth], candidates & group, count)
    return _cover(levels, candidates, count, levels[-1].recount(candidates))


def _cover(
    levels: Sequence[TopologyLevel], candidates: BitMap, count: int, by_count: ByCount | None = None
) -> BitMap:
    """Take the roomiest groups of the top level until one can hold the rest."""
    if not levels:
        return first(candidates, count)
    level = levels[-1]
    by_count = by_count or level.count(candidates)
    chosen = BitMap()
    used = 0
    for size in sorted(by_count, reverse=True):
        for index in bits(by_count[size]):
            if size >= count:
                last = level.tightest(by_count, count, used)
                assert last is not None
                return chosen & candidates | _cover(levels[:-1], candidates & last, count)
            chosen |= level.ranks[index]
            used |= 1 << index
            count -= size
    raise AssertionError("fewer candidates than asked for")

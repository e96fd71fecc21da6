"""The queue: lanes of one shape each, gathered into pools by the nodes that they can use."""

import heapq
from bisect import bisect_left, insort
from itertools import islice
from math import inf

from pyroaring import BitMap, FrozenBitMap

from fluxsched.core.lane import Key, Lane
from fluxsched.core.machine import Machine
from fluxsched.core.placement import Placement
from fluxsched.core.prices import Currencies
from fluxsched.core.shape import Shape

_NARROW = 16  # pools of up to so many nodes are found by rank, so that thousands of them cost nothing


class Pool:
    """The lanes that can use the same nodes. Its lists hold only lanes that have jobs and are not aside."""

    __slots__ = ("by_size", "fronts", "ranks", "usable")

    def __init__(self, ranks: BitMap) -> None:
        self.ranks = ranks
        self.usable = ranks  # those that are up, as of the last check of any of its lanes
        self.fronts: list[Key] = []
        self.by_size: list[tuple[int, int, int, Lane]] = []  # idle nodes, cores, a tie-break


class Queue:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.lanes: dict[Shape, Lane] = {}  # empty lanes stay until `prune`
        self.size = 0
        self.currencies = Currencies()  # of the lanes that are in line
        self._pools: dict[FrozenBitMap, Pool] = {}
        self._wide: list[Pool] = []
        self._narrow: dict[int, list[Pool]] = {}
        self._narrow_ranks = BitMap()

    def add(self, key: Key) -> Lane:
        shape = key[5].shape
        lane = self.lanes.get(shape)
        if lane is None:
            lane = self.lanes[shape] = Lane(shape, self._pool(shape.eligible))
            lane.aside = self._is_aside(lane)
        before = lane.first
        lane.add(key)
        self.size += 1
        if lane.first is key and not lane.aside:
            self._move_front(lane, before, key)
        return lane

    def remove(self, key: Key) -> Lane:
        lane = self.lanes[key[5].shape]
        before = lane.first
        lane.remove(key)
        self.size -= 1
        if lane.first is not before and not lane.aside:
            self._move_front(lane, before, lane.first)
        return lane

    def _move_front(self, lane: Lane, old: Key | None, new: Key | None) -> None:
        pool = lane.pool
        if old:
            del pool.fronts[bisect_left(pool.fronts, old)]
        if new:
            insort(pool.fronts, new)
        if not (old and new):
            shape = lane.shape
            entry = (shape.size.whole, shape.size.cores, id(lane), lane)
            if new:
                insort(pool.by_size, entry)
            else:
                del pool.by_size[bisect_left(pool.by_size, entry)]
            self.currencies.count(shape.price[0], 1 if new else -1)

    def recheck(self, lane: Lane, resolve: bool) -> None:
        """Nodes went up or down; or, with `resolve`, the machine itself changed."""
        if lane.first and not lane.aside:
            self._move_front(lane, lane.first, None)
        if resolve:
            lane.shape.resolve()
            lane.pool = self._pool(lane.shape.eligible)
        lane.aside = self._is_aside(lane)
        if lane.first and not lane.aside:
            self._move_front(lane, None, lane.first)

    def _is_aside(self, lane: Lane) -> bool:
        pool, shape = lane.pool, lane.shape
        pool.usable = pool.ranks & self._machine.up
        return bool(shape.refusal) or (len(pool.usable) < len(pool.ranks) and shape.never_fits(pool.usable))

    def lanes_on(self, ranks: BitMap) -> list[Lane]:
        return [lane for lane in self.lanes.values() if lane.pool.ranks.intersect(ranks)]

    def _pool(self, ranks: BitMap) -> Pool:
        frozen = FrozenBitMap(ranks)
        if frozen not in self._pools:
            self._index(frozen, Pool(ranks))
        return self._pools[frozen]

    def _index(self, frozen: FrozenBitMap, pool: Pool) -> None:
        self._pools[frozen] = pool
        if len(frozen) > _NARROW or len(frozen) == len(self._machine.present):
            self._wide.append(pool)
            return
        self._narrow_ranks |= pool.ranks
        for rank in frozen:
            self._narrow.setdefault(rank, []).append(pool)

    def prune(self) -> None:
        """Forget the lanes and pools that have no jobs."""
        self.lanes = {shape: lane for shape, lane in self.lanes.items() if lane.size}
        used = {lane.pool for lane in self.lanes.values()}
        if len(used) < len(self._pools):
            pools, self._pools, self._wide, self._narrow = self._pools, {}, [], {}
            self._narrow_ranks.clear()
            for frozen, pool in pools.items():
                if pool in used:
                    self._index(frozen, pool)

    def touching(self, ranks: BitMap) -> list[Pool]:
        pools = [pool for pool in self._wide if pool.ranks.intersect(ranks)]
        if self._narrow:
            pools += dict.fromkeys(pool for rank in ranks & self._narrow_ranks for pool in self._narrow[rank])
        return pools

    def under(self, placement: Placement) -> list[Pool]:
        """The pools that a placement touches, and perhaps more."""
        return self._wide if len(self._pools) == len(self._wide) == 1 else self.touching(placement.ranks)

    def leads(self, key: Key, pool: Pool) -> bool:
        """Whether no job ahead of this one can use any of its nodes."""
        if pool.fronts[0] < key:
            return False
        if len(self._pools) == 1:
            return True
        others = self.touching(pool.ranks) if len(pool.ranks) <= _NARROW else self._pools.values()
        return not any(
            other.fronts and other.fronts[0] < key and other.ranks.intersect(pool.ranks) for other in others
        )

    def heads(self, ranks: BitMap) -> list[tuple[Key, Pool]]:
        """The head of each set of jobs that can use any of `ranks`. No two heads share a node."""
        pools = (pool for pool in self.touching(ranks) if pool.fronts)
        return sorted((pool.fronts[0], pool) for pool in pools if self.leads(pool.fronts[0], pool))

    def fronts(self, above: float = -inf) -> list[Key]:
        """The first group of each lane in line, if its priority is above the given one. In no order."""
        pools = self._pools.values()
        return [key for pool in pools for key in pool.fronts[: bisect_left(pool.fronts, (-above,))]]

    def first(self, count: int) -> list[Key]:
        """The first groups that are in line."""
        fronts = [key for pool in self._pools.values() for key in pool.fronts]
        if self.size <= count:
            return sorted([key for front in fronts for key in self.lanes[front[5].shape]])
        lanes = (self.lanes[key[5].shape] for key in heapq.nsmallest(count, fronts))
        return list(islice(heapq.merge(*lanes), count))

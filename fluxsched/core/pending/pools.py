"""Finds the pools on given nodes, and which entries are first in line there, without a look at every pool."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

from pyroaring import BitMap, FrozenBitMap

from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import NodePool
from fluxsched.core.pending.queue_entry import SortKey
from fluxsched.core.resources.cluster import Cluster

_NARROW = 16  # pools of up to so many nodes are filed by rank, so that thousands of them cost nothing

Head = tuple[SortKey, NodePool]


class _Shelf:
    """Some pools, in an order that no decision may depend on, and the first entry of each, in order."""

    def __init__(self) -> None:
        self.pools: list[NodePool] = []
        self.firsts: list[Head] = []


class Pools:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.all: dict[NodePool, list[_Shelf]] = {}
        self._by_ranks: dict[tuple[FrozenBitMap, str], NodePool] = {}
        self.several = False  # `first_changed` is called only then, so that a lone pool costs nothing
        self._wide = _Shelf()
        self._narrow: dict[int, _Shelf] = {}
        self._narrow_ranks = BitMap()
        self._present = len(cluster.present)

    def get(self, ranks: BitMap, queue: str) -> NodePool:
        return self._by_ranks.get((FrozenBitMap(ranks), queue)) or self._file(NodePool(ranks, queue))

    def _file(self, pool: NodePool) -> NodePool:
        self._by_ranks[FrozenBitMap(pool.ranks), pool.queue] = pool
        if len(pool.ranks) > _NARROW or len(pool.ranks) == len(self._cluster.present):
            self.all[pool] = [self._wide]
        else:
            self.all[pool] = [self._narrow.setdefault(rank, _Shelf()) for rank in pool.ranks]
            self._narrow_ranks |= pool.ranks
        for shelf in self.all[pool]:
            shelf.pools.append(pool)
        if len(self.all) > 1:
            for each in (pool,) if self.several else self.all:
                self.first_changed(each, None)
            self.several = True
        return pool

    def keeping(self, kept: set[NodePool]) -> "Pools":
        """An index as if only these had been filed. The others must have no entry in line."""
        if len(kept) <= max(1, len(self.all) // 2) or self._present != len(self._cluster.present):
            fresh = Pools(self._cluster)
            for pool in filter(kept.__contains__, self.all):
                fresh._file(pool)
            return fresh
        gone = {pool: self.all.pop(pool) for pool in self.all.keys() - kept}
        for pool in gone:
            del self._by_ranks[FrozenBitMap(pool.ranks), pool.queue]
        for shelf in {shelf for shelves in gone.values() for shelf in shelves}:
            shelf.pools = [pool for pool in shelf.pools if pool in kept]
        for rank in {rank for pool in gone if gone[pool] != [self._wide] for rank in pool.ranks}:
            if not self._narrow[rank].pools:
                del self._narrow[rank]
                self._narrow_ranks.remove(rank)
        return self

    def first_changed(self, pool: NodePool, old: SortKey | None) -> None:
        for shelf in self.all[pool]:
            if old:
                del shelf.firsts[bisect_left(shelf.firsts, (old,))]
            if pool.fronts:
                insort(shelf.firsts, (pool.fronts[0], pool))

    def _narrow_on(self, ranks: BitMap) -> Iterable[_Shelf]:
        return map(self._narrow.__getitem__, ranks & self._narrow_ranks) if self._narrow else ()

    def touching(self, ranks: BitMap) -> list[NodePool]:
        pools = [pool for pool in self._wide.pools if pool.ranks.intersect(ranks)]
        if self._narrow:
            pools += dict.fromkeys(pool for shelf in self._narrow_on(ranks) for pool in shelf.pools)
        return pools

    def under(self, placement: Placement) -> list[NodePool]:
        """The pools whose jobs could want some of a placement, and perhaps more."""
        if self.several or self._narrow:
            return self.touching(self._cluster.reach(placement))
        return self._wide.pools

    def ahead(self, key: SortKey, ranks: BitMap) -> Iterator[NodePool]:
        """The pools on these nodes that have an entry ahead of `key`. One may come more than once."""
        if not self.several:
            lone = self.touching(ranks)
            yield from (pool for pool in lone if pool.fronts and pool.fronts[0] < key)
            return
        for shelves in (self._wide,), self._narrow_on(ranks):
            for shelf in shelves:
                for first, pool in shelf.firsts:
                    if not first < key:
                        break
                    if pool.ranks.intersect(ranks):
                        yield pool

    def leads(self, key: SortKey, pool: NodePool) -> bool:
        """Whether no job ahead of this one can use any of its nodes."""
        return not (
            (pool.fronts and pool.fronts[0] < key) or (self.several and any(self.ahead(key, pool.ranks)))
        )

    def leads_its_queue(self, key: SortKey, pool: NodePool) -> bool:
        return not any(other.queue == pool.queue for other in self.ahead(key, pool.ranks))

    def heads(self, ranks: BitMap) -> list[Head]:
        """The head of each set of jobs that can use any of `ranks`. No two heads share a node."""
        if not self.several:
            return [(pool.fronts[0], pool) for pool in self.touching(ranks) if pool.fronts]
        firsts = dict.fromkeys(shelf.firsts[0][1] for shelf in self._narrow_on(ranks) if shelf.firsts)
        for _, pool in self._wide.firsts:
            if pool.ranks.intersect(ranks):
                firsts[pool] = None
                if not (ranks := ranks - pool.ranks):
                    break
        return sorted((pool.fronts[0], pool) for pool in firsts if self.leads(pool.fronts[0], pool))

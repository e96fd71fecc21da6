"""The free index: what is free, now or at some planned time, whether it is in service or not."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pyroaring import BitMap

from fluxsched.core.model.amounts import Amounts, StockUse
from fluxsched.core.model.parts import Unit, Wanted
from fluxsched.core.model.placement import NO_RANKS, NO_SHARE, NodeShare, Placement, Pooled, PoolKey
from fluxsched.core.resources.arithmetic import add, common, covers, subtract, without
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.resources.drains import NO_DRAINS, Drains
from fluxsched.core.resources.thresholds import Thresholds

_CORE_BITS = 17
_CORE_FIELD = (1 << _CORE_BITS) - 1
_FEW = 12


class FreeIndex:
    """Idle nodes are one bitmap. Only a partly free node has a record, filed by its free counts."""

    __slots__ = (
        "_buckets", "_keys", "_ranks", "_thresholds", "cluster", "drains",
        "held_pooled", "idle", "open", "partial", "partial_cores", "partial_gpus",
    )  # fmt: skip

    def __init__(self, cluster: Cluster, idle: BitMap, drains: Drains | None = None) -> None:
        self.cluster = cluster
        self.drains = cluster.drains if drains is None else drains  # what the matcher keeps off
        self.idle = idle.copy()
        self.partial: dict[int, NodeShare] = {}
        self.open = BitMap()  # the ranks in `partial`
        self.partial_cores = self.partial_gpus = 0  # whole ones
        self.held_pooled: dict[PoolKey, int] = {}
        self._buckets: dict[int, BitMap] = {}
        self._keys: list[int] = []
        self._thresholds: Thresholds | None = None  # only for jobs that ask for more than plain units
        self._ranks = cluster.ranks  # those that it knows of

    def copy(self, ranks: BitMap | None = None) -> "FreeIndex":
        """A scratch view, of `ranks` alone if they are given."""
        view = FreeIndex(self.cluster, self.idle if ranks is None else self.idle & ranks, self.drains)
        view.held_pooled, view._ranks = self.held_pooled.copy(), self._ranks if ranks is None else ranks
        if ranks is not None and not self.open <= ranks:
            for rank in self.open & ranks:
                view._refile(rank, None, self.partial[rank])
            return view
        view.partial, view.open, view._keys = self.partial.copy(), self.open.copy(), self._keys.copy()
        view.partial_cores, view.partial_gpus = self.partial_cores, self.partial_gpus
        view._buckets = {key: self._buckets[key].copy() for key in self._keys}
        view._thresholds = self._thresholds.copy(view.partial) if self._thresholds else None
        return view

    @property
    def thresholds(self) -> Thresholds:
        if self._thresholds is None:
            self._thresholds = Thresholds(self.cluster.type_of, self.partial)
        return self._thresholds

    def take(self, placement: Placement) -> None:
        if placement.whole:
            self.idle -= placement.whole
        for rank, share in placement.shares.items():
            free = old = self.partial.get(rank)
            if free is None:
                free = self.cluster.type_of[rank].full if rank in self.idle else NO_SHARE
                self.idle.discard(rank)
            left = subtract(free, share)
            self._refile(rank, old, left if left.cores or left != NO_SHARE else None)
        if placement.pooled:
            self._hold_pooled(placement.pooled, 1)

    def give(self, placement: Placement) -> None:
        if placement.whole:
            self.idle |= placement.whole
        for rank, free in placement.shares.items():
            old = self.partial.get(rank)
            if old is not None:
                free = add(old, free)
            full = self.cluster.type_of[rank].full
            if free.cores == full.cores and free == full:
                self.idle.add(rank)
                self._refile(rank, old, None)
            else:
                self._refile(rank, old, free if free.cores or free != NO_SHARE else None)
        if placement.pooled:
            self._hold_pooled(placement.pooled, -1)

    def _hold_pooled(self, pooled: Pooled, sign: int) -> None:
        for key, amount in pooled:
            if held := self.held_pooled.pop(key, 0) + sign * amount:
                self.held_pooled[key] = held

    def refill(self, ranks: BitMap, held: Iterable[Placement]) -> None:
        """These nodes have joined, or have new hardware. `held` is read only if one of them is busy."""
        busy = (ranks & self._ranks) - self.idle
        self._ranks = self.cluster.ranks
        for rank in busy & self.open:
            self._refile(rank, self.partial[rank], None)
        self.idle |= ranks
        for placement in held if busy else ():
            if placement.touches(busy):
                part = placement.on(busy)
                self.take(Placement(part.whole, part.shares))

    def _refile(self, rank: int, old: NodeShare | None, new: NodeShare | None) -> None:
        if self._thresholds is not None:
            self._thresholds.changed.add(rank)
        if old is None:
            if new is None:
                return
            self.open.add(rank)
        else:
            cores, gpus = old.cores.bit_count(), old.gpus.bit_count()
            self.partial_cores -= cores
            self.partial_gpus -= gpus
            if cores:
                key = gpus << _CORE_BITS | cores
                bucket = self._buckets[key]
                bucket.remove(rank)
                if not bucket:
                    del self._keys[bisect_left(self._keys, key)]
            if new is None:
                del self.partial[rank]
                self.open.remove(rank)
                return
        self.partial[rank] = new
        cores, gpus = new.cores.bit_count(), new.gpus.bit_count()
        self.partial_cores += cores
        self.partial_gpus += gpus
        if cores:
            key = gpus << _CORE_BITS | cores
            filed = self._buckets.get(key)
            if not filed:
                insort(self._keys, key)
                if filed is None:
                    filed = self._buckets[key] = BitMap()
            filed.add(rank)

    def most(self, allowed: BitMap) -> tuple[int, int, int]:
        """Upper bounds on the idle nodes, whole cores and whole GPUs that are free on these nodes."""
        idle, cluster = self.idle.intersection_cardinality(allowed), self.cluster
        return (
            idle,
            idle * cluster.most_cores + self.partial_cores,
            idle * cluster.most_gpus + self.partial_gpus,
        )

    def most_on_a_node(self, freed: Placement) -> tuple[int, int]:
        """Upper bounds on the whole free cores and GPUs of any one node that can use what was freed."""
        if freed.whole or freed.pooled:
            return self.cluster.most_cores, self.cluster.most_gpus
        cores = gpus = 0
        for rank in freed.shares:
            free = self.free(rank)
            cores, gpus = max(cores, free.cores.bit_count()), max(gpus, free.gpus.bit_count())
        return cores, gpus

    def free(self, rank: int) -> NodeShare:
        return self.cluster.type_of[rank].full if rank in self.idle else self.partial.get(rank, NO_SHARE)

    def free_cores(self, rank: int) -> int:
        return self.free(rank).cores.bit_count()

    def usable(self, rank: int) -> NodeShare:
        """What is free of a node, and not drained."""
        drained = self.drains.shares.get(rank)
        return self.free(rank) if drained is None else without(self.free(rank), drained)

    def room(self, rank: int, unit: Unit, most: int) -> int:
        """How many units fit on one node, up to `most`."""
        return self.cluster.type_of[rank].capacity(self.usable(rank), unit, most)

    def draw(self, wanted: Wanted, rank: int | None, most: int) -> tuple[Pooled, int]:
        """What up to `most` units on a node would take of its groups' and the cluster's stocks."""
        return self.cluster.pools.draw(wanted, rank, most, self.held_pooled, self.drains.pooled)

    def free_in_pools(self, name: str) -> int:
        """An upper bound on what is free of one type, in all groups and the cluster."""
        sizes = self.cluster.pools.sizes
        held = sum(
            min(amount, sizes.get(key, 0)) for key, amount in self.held_pooled.items() if key[1] == name
        )
        return self.cluster.pools.totals.get(name, 0) - held

    @contextmanager
    def hiding(self, witnesses: Iterable[Placement], allowed: BitMap) -> Iterator[None]:
        """For a while, their shares of these nodes and their pooled stocks are not free. They may overlap."""
        left: dict[int, NodeShare] = {}
        held_pooled, partial = self.held_pooled, self.partial
        pooled: Pooled = ()
        for witness in witnesses:
            for rank, share in witness.shares.items():
                if rank in allowed and (rank in partial or rank in self.idle):
                    free = left[rank] if rank in left else self.free(rank)
                    if self.cluster.type_of[rank].unpinned:  # what it owes there must stay owed
                        left[rank] = subtract(free, common(free, share))
                    elif free.cores or free != NO_SHARE:
                        left[rank] = without(free, share)
            pooled += witness.pooled
        before = [(rank, partial.get(rank)) for rank in left]
        for rank, old in before:
            self.idle.discard(rank)
            self._refile(rank, old, None if left[rank] == NO_SHARE else left[rank])
        if pooled:
            self.held_pooled = held_pooled.copy()
            self._hold_pooled(pooled, 1)
        try:
            yield
        finally:
            self.held_pooled = held_pooled
            for rank, old in before:
                self._refile(rank, partial.get(rank), old)
                if old is None:
                    self.idle.add(rank)

    @contextmanager
    def without_drained(self, allowed: BitMap) -> Iterator[None]:
        """For a while, the drained devices of these nodes are not free, and the matcher minds no others."""
        drains, self.drains = self.drains, NO_DRAINS
        try:
            with self.hiding([drains.on(allowed)], allowed):
                yield
        finally:
            self.drains = drains

    def available(self, placement: Placement) -> Placement:
        """The part of a placement that is free here."""
        shares = {}
        for rank in placement.whole & self.open:
            free = self.partial[rank]
            may_owe = free.memory < 0 or free.core_parts or free.gpu_parts or free.counts
            if (share := without(free, NO_SHARE) if may_owe else free) != NO_SHARE:
                shares[rank] = share
        for rank, wanted in placement.shares.items():
            if (share := common(self.free(rank), wanted)) != NO_SHARE:
                shares[rank] = share
        pooled = [(key, min(amount, self._free_pooled(key))) for key, amount in placement.pooled]
        return Placement(
            placement.whole & self.idle, shares, 0, tuple(each for each in pooled if each[1] > 0)
        )

    def _free_pooled(self, key: PoolKey) -> int:
        return self.cluster.pools.sizes.get(key, 0) - self.held_pooled.get(key, 0)

    def covers(self, placement: Placement) -> bool:
        for rank, share in placement.shares.items():
            if not covers(self.free(rank), share):
                return False
        for key, amount in placement.pooled:
            if amount > self._free_pooled(key):
                return False
        return placement.whole <= self.idle

    def clashes(self, placement: Placement) -> bool:
        """Whether some id of it is held already.

        Unlike `covers`, it forgives amounts, which may have been lowered, and ids that the node has lost.
        """
        for rank, share in placement.shares.items():
            node_type, missing = self.cluster.type_of[rank], without(share, self.free(rank))
            if missing == NO_SHARE or node_type.unpinned:
                continue
            missing = common(missing, node_type.full)
            if missing.core_ids or missing.gpu_ids or any(id for (_, id), _ in missing.counts):
                return True
        return not placement.whole <= self.idle or any(
            key[2] and key in self.held_pooled for key, _ in placement.pooled
        )

    def same_as(self, other: "FreeIndex") -> bool:
        """A view of some nodes follows only the pools that serve no others."""
        fields = ("idle", "open", "partial", "partial_cores", "partial_gpus")
        differing = {pool for (pool, _, _), _ in self.held_pooled.items() ^ other.held_pooled.items()}
        return all(getattr(self, name) == getattr(other, name) for name in fields) and not any(
            self.cluster.pools.nodes_of.get(pool, NO_RANKS) <= self._ranks for pool in differing
        )

    def held(self) -> Amounts:
        """All that is held, on nodes that are up or not."""
        cluster = self.cluster
        busy = cluster.amounts(Placement(cluster.ranks - self.idle, {}, 0, tuple(self.held_pooled.items())))
        return busy.lacking(cluster.amounts(Placement(NO_RANKS, self.partial)))

    def stocks(self) -> dict[str, StockUse]:
        """For each type of count or device, whether of nodes, groups or the cluster."""
        cluster = self.cluster
        if not (cluster.node_stocks or cluster.pools.level_of):
            return {}
        pooled = tuple(each for each in cluster.pools.sizes.items() if each[0] not in self.drains.pooled)
        up = cluster.amounts(Placement(cluster.up, {}, 0, pooled))
        in_service = up.lacking(cluster.amounts(self.drains.on(cluster.up))).counts
        held = self.held().counts
        return {
            name: StockUse(total, in_service.get(name, 0), held.get(name, 0))
            for name, total in sorted(cluster.capacity().counts.items())
        }

    def holding(self, unit: Unit, times: int, allowed: BitMap) -> Iterator[int]:
        """Partly free nodes that may hold so many units: the fewest free GPUs first, then cores."""
        if unit.plain:
            return self.tightest(unit.cores * times, unit.gpus * times, allowed)
        return self._roughly_tightest(self.thresholds.holding(unit, times, self.open & allowed))

    def _roughly_tightest(self, ranks: BitMap) -> Iterator[int]:
        """Nodes whose free amounts are within a factor of two count as equally tight."""
        thresholds = self.thresholds
        for alike in thresholds["milligpus"].ascending(ranks):
            for tight in thresholds["millicores"].ascending(alike):
                yield from tight

    def tightest(self, cores: int, gpus: int, allowed: BitMap) -> Iterator[int]:
        """Partly free nodes with at least so many whole ones: the fewest free GPUs first, then cores."""
        if len(allowed) < len(self.open) and len(few := allowed & self.open) <= _FEW:
            counted = [
                (self.partial[rank].gpus.bit_count(), self.partial[rank].cores.bit_count(), rank)
                for rank in few
            ]
            yield from [node[2] for node in sorted(counted) if node[0] >= gpus and node[1] >= cores]
            return
        if cores > _CORE_FIELD:
            return
        keys = self._keys
        at = bisect_left(keys, gpus << _CORE_BITS | cores)
        while at < len(keys):
            key = keys[at]
            if key & _CORE_FIELD < cores:
                at = bisect_left(keys, key & ~_CORE_FIELD | cores, at)
                continue
            at += 1
            bucket = self._buckets[key]
            lowest = bucket.min()
            if lowest in allowed:  # most searches end here, so the intersection is put off
                yield lowest
            if len(bucket) > 1:
                for rank in bucket & allowed:
                    if rank != lowest:
                        yield rank

"""The free index: what is free, now or at some planned time, whether its node is up or not."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from pyroaring import BitMap

from fluxsched.core.model.parts import Unit
from fluxsched.core.model.placement import NO_RANKS, NOTHING, NodeShare, Placement
from fluxsched.core.resources.cluster import NO_SHARE, Cluster

_CORE_BITS = 17
_CORE_FIELD = (1 << _CORE_BITS) - 1
_FEW = 12


class FreeIndex:
    """Idle nodes are one bitmap. Only a partly free node has a record, filed by its free counts."""

    __slots__ = ("_buckets", "_keys", "cluster", "idle", "open", "partial", "partial_cores", "partial_gpus")

    def __init__(self, cluster: Cluster, idle: BitMap) -> None:
        self.cluster = cluster
        self.idle = idle.copy()
        self.partial: dict[int, NodeShare] = {}
        self.open = BitMap()  # the ranks in `partial`
        self.partial_cores = self.partial_gpus = 0
        self._buckets: dict[int, BitMap] = {}
        self._keys: list[int] = []

    def copy(self, ranks: BitMap | None = None) -> "FreeIndex":
        """A scratch view, of `ranks` alone if they are given."""
        view = FreeIndex(self.cluster, self.idle if ranks is None else self.idle & ranks)
        if ranks is not None and not self.open <= ranks:
            for rank in self.open & ranks:
                view._refile(rank, None, self.partial[rank])
            return view
        view.partial, view.open, view._keys = self.partial.copy(), self.open.copy(), self._keys.copy()
        view.partial_cores, view.partial_gpus = self.partial_cores, self.partial_gpus
        view._buckets = {key: self._buckets[key].copy() for key in self._keys}
        return view

    def take(self, placement: Placement) -> None:
        if placement.whole:
            self.idle -= placement.whole
        for rank, (cores, gpus, memory) in placement.shares.items():
            free = old = self.partial.get(rank)
            if free is None:
                self.idle.remove(rank)
                free = self.cluster.type_of[rank].full
            left = (free[0] ^ cores, free[1] ^ gpus, free[2] - memory)
            self._refile(rank, old, None if left == NO_SHARE else left)

    def give(self, placement: Placement) -> None:
        if placement.whole:
            self.idle |= placement.whole
        for rank, free in placement.shares.items():
            old = self.partial.get(rank)
            if old:
                free = (old[0] | free[0], old[1] | free[1], old[2] + free[2])
            if free == self.cluster.type_of[rank].full:
                self.idle.add(rank)
                self._refile(rank, old, None)
            else:
                self._refile(rank, old, free)

    def _refile(self, rank: int, old: NodeShare | None, new: NodeShare | None) -> None:
        if old:
            cores, gpus = old[0].bit_count(), old[1].bit_count()
            self.partial_cores -= cores
            self.partial_gpus -= gpus
            if cores:
                key = gpus << _CORE_BITS | cores
                bucket = self._buckets[key]
                bucket.remove(rank)
                if not bucket:
                    del self._keys[bisect_left(self._keys, key)]
            if not new:
                del self.partial[rank]
                self.open.remove(rank)
        if new:
            self.partial[rank] = new
            if not old:
                self.open.add(rank)
            cores, gpus = new[0].bit_count(), new[1].bit_count()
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
        """Upper bounds on the idle nodes, cores and GPUs that are free on these nodes."""
        idle, cluster = self.idle.intersection_cardinality(allowed), self.cluster
        return (
            idle,
            idle * cluster.most_cores + self.partial_cores,
            idle * cluster.most_gpus + self.partial_gpus,
        )

    def most_on_a_node(self, freed: Placement) -> tuple[int, int]:
        """Upper bounds on the free cores and GPUs of any one node that can use what was freed."""
        if freed.whole:
            return self.cluster.most_cores, self.cluster.most_gpus
        cores = gpus = 0
        for rank in freed.shares:
            free = self.free(rank)
            cores, gpus = max(cores, free[0].bit_count()), max(gpus, free[1].bit_count())
        return cores, gpus

    def free_cores(self, rank: int) -> int:
        return self.free(rank)[0].bit_count()

    def room(self, rank: int, unit: Unit, most: int) -> int:
        """How many units fit on one node, up to `most`."""
        return self.cluster.type_of[rank].capacity(self.free(rank), unit, most)

    def hide(self, witness: Placement, allowed: BitMap) -> Placement:
        """Take what is free of a witness, but for its whole nodes. Returns what to give back."""
        shares = {rank: share for rank, share in witness.shares.items() if rank in allowed}
        if not shares:
            return NOTHING
        self.take(taken := self.available(Placement(NO_RANKS, shares)))
        return taken

    def clashes(self, placement: Placement) -> bool:
        """Whether some of it is held already. Unlike `covers`, it forgives a count that has been lowered."""
        return not self.covers(placement)

    def same_as(self, other: "FreeIndex") -> bool:
        return (self.idle, self.partial, self.partial_cores) == (
            other.idle,
            other.partial,
            other.partial_cores,
        )

    def free(self, rank: int) -> NodeShare:
        return self.cluster.type_of[rank].full if rank in self.idle else self.partial.get(rank, NO_SHARE)

    def available(self, placement: Placement) -> Placement:
        """The part of a placement that is free here."""
        shares = {rank: self.partial[rank] for rank in placement.whole & self.open}
        for rank, (cores, gpus, memory) in placement.shares.items():
            free = self.free(rank)
            if (share := (free[0] & cores, free[1] & gpus, min(free[2], memory))) != NO_SHARE:
                shares[rank] = share
        return Placement(placement.whole & self.idle, shares)

    def covers(self, placement: Placement) -> bool:
        for rank, (cores, gpus, memory) in placement.shares.items():
            free = self.free(rank)
            if cores & ~free[0] or gpus & ~free[1] or memory > free[2]:
                return False
        return placement.whole <= self.idle

    def tightest(self, cores: int, gpus: int, allowed: BitMap) -> Iterator[int]:
        """Partly free nodes with at least these counts: the fewest free GPUs first, then cores."""
        if len(allowed) < len(self.open) and len(few := allowed & self.open) <= _FEW:
            counted = [
                (self.partial[rank][1].bit_count(), self.partial[rank][0].bit_count(), rank) for rank in few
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

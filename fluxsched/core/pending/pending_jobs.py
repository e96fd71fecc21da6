"""The queue: classes of one shape each, gathered into pools by the nodes that they can use."""

import heapq
from bisect import bisect_left, insort
from itertools import islice
from math import inf

from pyroaring import BitMap, FrozenBitMap

from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.unit_count import UnitsInUse
from fluxsched.core.pending.job_class import JobClass, SortKey
from fluxsched.core.resources.cluster import Cluster

_NARROW = 16  # pools of up to so many nodes are found by rank, so that thousands of them cost nothing


class NodePool:
    """The classes that can use the same nodes. It lists only those that have jobs and are not aside."""

    __slots__ = ("by_size", "fronts", "ranks", "usable")

    def __init__(self, ranks: BitMap) -> None:
        self.ranks = ranks
        self.usable = ranks  # those that are up, as of the last check of any of its classes
        self.fronts: list[SortKey] = []
        self.by_size: list[tuple[int, int, int, JobClass]] = []  # idle nodes, cores, a tie-break


class PendingJobs:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.classes: dict[Shape, JobClass] = {}  # empty classes stay until `prune`
        self.size = 0
        self.units_in_use = UnitsInUse()  # of the classes that are in line
        self._pools: dict[FrozenBitMap, NodePool] = {}
        self._wide: list[NodePool] = []
        self._narrow: dict[int, list[NodePool]] = {}
        self._narrow_ranks = BitMap()

    def add(self, key: SortKey) -> JobClass:
        shape = key[5].shape
        job_class = self.classes.get(shape)
        if job_class is None:
            job_class = self.classes[shape] = JobClass(shape, self._pool(shape.eligible))
            job_class.aside = self._is_aside(job_class)
        before = job_class.first
        job_class.add(key)
        self.size += 1
        if job_class.first is key and not job_class.aside:
            self._move_front(job_class, before, key)
        return job_class

    def remove(self, key: SortKey) -> JobClass:
        job_class = self.classes[key[5].shape]
        before = job_class.first
        job_class.remove(key)
        self.size -= 1
        if job_class.first is not before and not job_class.aside:
            self._move_front(job_class, before, job_class.first)
        return job_class

    def _move_front(self, job_class: JobClass, old: SortKey | None, new: SortKey | None) -> None:
        pool = job_class.pool
        if old:
            del pool.fronts[bisect_left(pool.fronts, old)]
        if new:
            insort(pool.fronts, new)
        if not (old and new):
            shape = job_class.shape
            entry = (shape.size.whole, shape.size.cores, id(job_class), job_class)
            if new:
                insort(pool.by_size, entry)
            else:
                del pool.by_size[bisect_left(pool.by_size, entry)]
            self.units_in_use.count(shape.unit_count[0], 1 if new else -1)

    def recheck(self, job_class: JobClass, resolve: bool) -> None:
        """Nodes went up or down; or, with `resolve`, the machine itself changed."""
        if job_class.first and not job_class.aside:
            self._move_front(job_class, job_class.first, None)
        if resolve:
            job_class.shape.resolve()
            job_class.pool = self._pool(job_class.shape.eligible)
        job_class.aside = self._is_aside(job_class)
        if job_class.first and not job_class.aside:
            self._move_front(job_class, None, job_class.first)

    def _is_aside(self, job_class: JobClass) -> bool:
        pool, shape = job_class.pool, job_class.shape
        pool.usable = pool.ranks & self._cluster.up
        return bool(shape.refusal) or (len(pool.usable) < len(pool.ranks) and shape.never_fits(pool.usable))

    def classes_on(self, ranks: BitMap) -> list[JobClass]:
        return [job_class for job_class in self.classes.values() if job_class.pool.ranks.intersect(ranks)]

    def _pool(self, ranks: BitMap) -> NodePool:
        frozen = FrozenBitMap(ranks)
        if frozen not in self._pools:
            self._index(frozen, NodePool(ranks))
        return self._pools[frozen]

    def _index(self, frozen: FrozenBitMap, pool: NodePool) -> None:
        self._pools[frozen] = pool
        if len(frozen) > _NARROW or len(frozen) == len(self._cluster.present):
            self._wide.append(pool)
            return
        self._narrow_ranks |= pool.ranks
        for rank in frozen:
            self._narrow.setdefault(rank, []).append(pool)

    def prune(self) -> None:
        """Forget the classes and pools that have no jobs."""
        self.classes = {shape: job_class for shape, job_class in self.classes.items() if job_class.size}
        used = {job_class.pool for job_class in self.classes.values()}
        if len(used) < len(self._pools):
            pools, self._pools, self._wide, self._narrow = self._pools, {}, [], {}
            self._narrow_ranks.clear()
            for frozen, pool in pools.items():
                if pool in used:
                    self._index(frozen, pool)

    def touching(self, ranks: BitMap) -> list[NodePool]:
        pools = [pool for pool in self._wide if pool.ranks.intersect(ranks)]
        if self._narrow:
            pools += dict.fromkeys(pool for rank in ranks & self._narrow_ranks for pool in self._narrow[rank])
        return pools

    def under(self, placement: Placement) -> list[NodePool]:
        """The pools that a placement touches, and perhaps more."""
        return self._wide if len(self._pools) == len(self._wide) == 1 else self.touching(placement.ranks)

    def leads(self, key: SortKey, pool: NodePool) -> bool:
        """Whether no job ahead of this one can use any of its nodes."""
        if pool.fronts[0] < key:
            return False
        if len(self._pools) == 1:
            return True
        others = self.touching(pool.ranks) if len(pool.ranks) <= _NARROW else self._pools.values()
        return not any(
            other.fronts and other.fronts[0] < key and other.ranks.intersect(pool.ranks) for other in others
        )

    def heads(self, ranks: BitMap) -> list[tuple[SortKey, NodePool]]:
        """The head of each set of jobs that can use any of `ranks`. No two heads share a node."""
        pools = (pool for pool in self.touching(ranks) if pool.fronts)
        return sorted((pool.fronts[0], pool) for pool in pools if self.leads(pool.fronts[0], pool))

    def fronts(self, above: float = -inf) -> list[SortKey]:
        """The first entry of each class in line, if its priority is above the given one. In no order."""
        pools = self._pools.values()
        return [key for pool in pools for key in pool.fronts[: bisect_left(pool.fronts, (-above,))]]

    def first(self, count: int) -> list[SortKey]:
        """The first entries that are in line."""
        fronts = [key for pool in self._pools.values() for key in pool.fronts]
        if self.size <= count:
            return sorted([key for front in fronts for key in self.classes[front[5].shape]])
        classes = (self.classes[key[5].shape] for key in heapq.nsmallest(count, fronts))
        return list(islice(heapq.merge(*classes), count))

"""What will be free at a later time."""

from bisect import bisect_left, bisect_right
from math import inf
from operator import attrgetter

from pyroaring import BitMap

from fluxsched.core.model.allocation import Allocation
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import NodePool
from fluxsched.core.pending.pending_jobs import PendingJobs
from fluxsched.core.timeline.timeline import Timeline

_END = attrgetter("end")
_FEW = 8


class Projection:
    """Some nodes as they will be at `time`, if no more jobs start. It can move both ways in time.

    Told of every hold and release, it stays true, so a planned start is mended and not made anew.
    """

    def __init__(self, timeline: Timeline, ranks: BitMap) -> None:
        self._by_end = timeline.by_end
        self._ranks = None if len(ranks) == len(timeline.cluster.ranks) else ranks
        self.view = timeline.view.copy(self._ranks)
        self.time = -inf

    def _part(self, placement: Placement) -> Placement:
        """What is in no node, such as a licence, counts wherever its job runs."""
        if self._ranks is None:
            return placement
        part = placement.on(self._ranks)
        return Placement(part.whole, part.shares, 0, placement.pooled) if placement.pooled else part

    def _counts(self, placement: Placement) -> bool:
        return self._ranks is None or bool(placement.pooled) or placement.touches(self._ranks)

    def follow(self, allocation: Allocation, held: bool) -> None:
        if allocation.end > self.time:
            (self.view.take if held else self.view.give)(self._part(allocation.placement))

    def _nearest(self, indices: range, otherwise: float) -> float:
        found = map(self._by_end.__getitem__, indices)
        return next((each.end for each in found if self._counts(each.placement)), otherwise)

    def next_end(self) -> float:
        return self._nearest(range(bisect_right(self._by_end, self.time, key=_END), len(self._by_end)), inf)

    def previous_end(self, time: float) -> float:
        """The last end before `time`."""
        return self._nearest(range(bisect_left(self._by_end, time, key=_END) - 1, -1, -1), -inf)

    def move(self, time: float) -> int:
        """Returns the steps that it took."""
        here = bisect_right(self._by_end, self.time, key=_END)
        there = bisect_right(self._by_end, time, key=_END)
        change = self.view.give if there > here else self.view.take
        steps = 1 + abs(there - here) // 16
        for allocation in self._by_end[min(here, there) : max(here, there)]:
            placement = allocation.placement
            if self._counts(placement):
                change(self._part(placement))
                steps += 1 + len(placement.shares) // 2
        self.time = time
        return steps


class Projections(dict[NodePool, Projection]):
    """One for each pool that has needed one."""

    def __init__(self, timeline: Timeline, pending: PendingJobs) -> None:
        self._timeline, self._pending = timeline, pending

    def __missing__(self, pool: NodePool) -> Projection:
        projection = self[pool] = Projection(self._timeline, pool.ranks)
        return projection

    def follow(self, allocation: Allocation, held: bool) -> None:
        placement = allocation.placement
        for pool in (
            list(self) if len(self) <= _FEW or placement.pooled else self._pending.pools.under(placement)
        ):
            if pool in self and pool.fronts:
                self[pool].follow(allocation, held)
            elif pool in self:
                del self[pool]

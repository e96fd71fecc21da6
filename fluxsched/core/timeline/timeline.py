"""What is held until when, and views of the machine at later times."""

from bisect import bisect_left, bisect_right, insort
from math import inf

from pyroaring import BitMap

from fluxsched.core.model.parts import Unit
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.unit_count import WHOLE_NODE, UnitCount, UnitsInUse
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.timeline.calendar import Calendar

Allocation = tuple[float, int, Placement]
"""Resources held until a planned end, under a job's id. A negative id is room kept for jobs to come."""


class Timeline:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.view = FreeIndex(cluster, cluster.ranks)
        self.calendar = Calendar()
        self.allocations: dict[int, Allocation] = {}
        self.by_end: list[Allocation] = []
        self.version = 0
        self.unit_counts: dict[int, UnitCount] = {}
        self._units_in_use = UnitsInUse()
        self._units = 0
        self._stock: tuple[Unit | None, BitMap, BitMap, int] | None = None  # a currency, up, not up, units up

    def copy(self) -> "Timeline":
        timeline = Timeline(self.cluster)
        timeline.view, timeline.calendar, timeline.by_end = (
            self.view.copy(),
            self.calendar,
            self.by_end.copy(),
        )
        timeline.allocations, timeline.unit_counts = self.allocations.copy(), self.unit_counts.copy()
        timeline._units_in_use, timeline._units = UnitsInUse(self._units_in_use), self._units
        return timeline

    def hold(self, allocation: Allocation, unit_count: UnitCount) -> None:
        _, holder, placement = allocation
        if unit_count[0] is None and not placement.shares:
            unit_count = UnitCount(WHOLE_NODE, len(placement.whole))
        self.view.take(placement)
        insort(self.by_end, allocation)
        self.allocations[holder], self.unit_counts[holder] = allocation, unit_count
        self._units_in_use.count(unit_count[0], 1)
        self._units += unit_count[1]
        self.version += 1

    def release(self, holder: int) -> Allocation:
        allocation, unit_count = self.allocations.pop(holder), self.unit_counts.pop(holder)
        self.view.give(allocation[2])
        del self.by_end[bisect_left(self.by_end, allocation)]
        self._units_in_use.count(unit_count[0], -1)
        self._units -= unit_count[1]
        self.version += 1
        return allocation

    def retime(self, old: Allocation, end: float) -> Allocation:
        allocation = self.allocations[old[1]] = (end, old[1], old[2])
        del self.by_end[bisect_left(self.by_end, old)]
        insort(self.by_end, allocation)
        self.version += 1
        return allocation

    def held(self, ranks: BitMap) -> Placement:
        """All that is not free on these nodes."""
        nodes = Placement(ranks, {})
        return self.cluster.minus(nodes, self.view.available(nodes))

    def free_units(self, waiting: UnitsInUse) -> int | None:
        """How many units are free, if one currency tells the whole future. Nothing held may be down."""
        if len(waiting) != 1 or len(self._units_in_use) > 1 or self.calendar.ends:
            return None
        (unit,) = waiting
        if unit is None or (self._units_in_use and unit not in self._units_in_use):
            return None
        cluster, stock = self.cluster, self._stock
        if stock is None or stock[1] is not cluster.up or stock[0] != unit:
            units = sum(
                cluster.up.intersection_cardinality(node_type.ranks)
                * (1 if unit is WHOLE_NODE else node_type.capacity(node_type.full, unit, node_type.cores))
                for node_type in cluster.node_types
            )
            stock = self._stock = (unit, cluster.up, cluster.ranks - cluster.up, units)
        return stock[3] - self._units if not stock[2] or stock[2] <= self.view.idle else None


class Projection:
    """Some nodes as they will be at `time`, if no more jobs start. It can move both ways in time.

    Told of every hold and release, it stays true, so a reservation is mended and not made anew.
    """

    def __init__(self, timeline: Timeline, ranks: BitMap) -> None:
        self._timeline = timeline
        self._ranks = None if len(ranks) == len(timeline.cluster.ranks) else ranks
        self.view = timeline.view.copy(self._ranks)
        self.time = -inf

    def _part(self, placement: Placement) -> Placement:
        return placement if self._ranks is None else placement.on(self._ranks)

    def held(self, allocation: Allocation) -> None:
        if allocation[0] > self.time:
            self.view.take(self._part(allocation[2]))

    def released(self, allocation: Allocation) -> None:
        if allocation[0] > self.time:
            self.view.give(self._part(allocation[2]))

    def _after(self, time: float) -> int:
        return bisect_right(self._timeline.by_end, (time, inf))

    def _nearest(self, indices: range, otherwise: float) -> float:
        by_end, ranks = self._timeline.by_end, self._ranks
        return next(
            (by_end[at][0] for at in indices if ranks is None or by_end[at][2].touches(ranks)), otherwise
        )

    def next_end(self) -> float:
        return self._nearest(range(self._after(self.time), len(self._timeline.by_end)), inf)

    def previous_end(self, time: float) -> float:
        """The last end before `time`."""
        return self._nearest(range(bisect_left(self._timeline.by_end, (time,)) - 1, -1, -1), -inf)

    def move(self, time: float) -> int:
        """Returns the steps that it took."""
        here, there = self._after(self.time), self._after(time)
        change = self.view.give if there > here else self.view.take
        steps = 1 + abs(there - here) // 16
        for _, _, placement in self._timeline.by_end[min(here, there) : max(here, there)]:
            if self._ranks is None or placement.touches(self._ranks):
                change(self._part(placement))
                steps += 1 + len(placement.shares) // 2
        self.time = time
        return steps

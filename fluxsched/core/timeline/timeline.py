"""What is held until when, and which starts are planned."""

from bisect import bisect_left, insort
from copy import copy

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.model.allocation import Allocation, Owner
from fluxsched.core.model.changes import ChangeFeed, Delayed, Held, NodesChanged, Released, Retimed
from fluxsched.core.model.parts import Unit
from fluxsched.core.model.placement import NOTHING, Placement
from fluxsched.core.model.unit_count import UNCOUNTED, WHOLE_NODE, UnitCount, UnitsInUse
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.timeline.calendar import Calendar


class PlannedStart(Struct, eq=False):
    """Never changed once made. Where counts are the whole answer, it has no witness."""

    entry: QueueEntry
    start: float
    fit: Fit
    witness: Placement = field(default_factory=lambda: NOTHING)

    @property
    def end(self) -> float:
        return self.start + self.entry.duration


class Timeline:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.changes = ChangeFeed()
        self.view = FreeIndex(cluster, cluster.ranks)
        self.calendar = Calendar()
        self.allocations: dict[Owner, Allocation] = {}
        self.by_end: list[Allocation] = []
        self.planned_starts: dict[int, PlannedStart] = {}  # by entry, of all queues
        self.version = 0
        self._units_in_use = UnitsInUse()
        self._units_held = 0
        self._stock: tuple[Unit, BitMap, int] | None = None  # a unit, the nodes not up, and the units up

    def copy(self) -> "Timeline":
        """Without the planned starts and the listeners. Which nodes are up, and the calendar, stay as now."""
        twin = copy(self)
        twin.cluster, twin.changes, twin.view = copy(self.cluster), ChangeFeed(), self.view.copy()
        twin.allocations, twin.by_end, twin.planned_starts = self.allocations.copy(), self.by_end.copy(), {}
        twin.calendar, twin._units_in_use = self.calendar.frozen(), UnitsInUse(self._units_in_use)
        return twin

    def hold(self, owner: Owner, end: float, placement: Placement, units: UnitCount = UNCOUNTED) -> None:
        if units.unit is None and placement.only_whole_nodes:
            units = UnitCount(WHOLE_NODE, len(placement.whole))
        allocation = self.allocations[owner] = Allocation(end, owner, placement, units)
        self.view.take(placement)
        insort(self.by_end, allocation)
        self._units_in_use.count(units.unit, 1)
        self._units_held += units.amount
        self.version += 1
        for on_change in self.changes.listeners[Held]:
            on_change(Held(allocation))

    def release(self, owner: Owner) -> None:
        allocation = self.allocations.pop(owner)
        self.view.give(allocation.placement)
        del self.by_end[bisect_left(self.by_end, allocation)]
        self._units_in_use.count(allocation.units.unit, -1)
        self._units_held -= allocation.units.amount
        self.version += 1
        for on_change in self.changes.listeners[Released]:
            on_change(Released(allocation))

    def retime(self, old: Allocation, end: float) -> None:
        new = self.allocations[old.owner] = Allocation(end, old.owner, old.placement, old.units)
        del self.by_end[bisect_left(self.by_end, old)]
        insort(self.by_end, new)
        self.version += 1
        self.changes.announce(Retimed(old, new))
        if end > old.end:
            self.changes.announce(Delayed())

    def rebook(self, owner: Owner, end: float, placement: Placement, units: UnitCount = UNCOUNTED) -> None:
        """Hold something that no plan has chosen, in place of whatever the owner had."""
        old = self.allocations.get(owner)
        if old and placement and old.placement == placement:  # two objects, after a snapshot
            self.retime(old, end)
            return
        if old:
            self.release(owner)
        if placement:
            self.hold(owner, end, placement, units)
            if not old or end > old.end or self.cluster.minus(placement, old.placement):
                self.changes.announce(Delayed())

    def nodes_changed(self) -> None:
        """Call it once the cluster or the calendar has been changed."""
        self.version += 1
        self._stock = None
        self.changes.announce(NodesChanged())

    def held_by(self, owner: Owner) -> Placement:
        allocation = self.allocations.get(owner)
        return allocation.placement if allocation else NOTHING

    def held(self, ranks: BitMap) -> Placement:
        """All that is not free on these nodes."""
        nodes = Placement(ranks, {})
        return self.cluster.minus(nodes, self.view.available(nodes))

    def allowed(self, entry: QueueEntry, nodes: BitMap, start: float, lag: float = 0.0) -> BitMap:
        """Those of `nodes` that no advance reservation bars, if the entry takes them `lag` before it runs."""
        return self.calendar.allow(nodes, start, start + lag + entry.duration, entry.shape.reserved_for)

    def free_units(self, waiting: UnitsInUse) -> int | None:
        """How many units are free, if one unit tells the whole future. Nothing held may be down."""
        if len(waiting) != 1 or len(self._units_in_use) > 1 or self.calendar.ends:
            return None
        (unit,) = waiting
        if unit is None or (self._units_in_use and unit not in self._units_in_use):
            return None
        if self._stock is None or self._stock[0] != unit:
            cluster = self.cluster
            self._stock = (unit, cluster.ranks - cluster.up, cluster.units(unit, cluster.up))
        _, not_up, units = self._stock
        return units - self._units_held if not not_up or not_up <= self.view.idle else None

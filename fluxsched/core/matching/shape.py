"""Shapes: what equal requests share, with the constraint already a bitmap and without a time limit."""

from bisect import bisect_left
from collections.abc import Container

from msgspec import Struct
from pyroaring import BitMap, FrozenBitMap

from fluxsched.core.matching.denial import explain
from fluxsched.core.matching.matcher import Answer, Fit, Misfit, match
from fluxsched.core.matching.need import AnyNeed, Need, Size, level_named, resolve, size_of
from fluxsched.core.matching.packing import capacity, place
from fluxsched.core.matching.search import Budget
from fluxsched.core.model.parts import count_slots, flatten, pinned, ranges
from fluxsched.core.model.placement import NO_RANKS, Placement
from fluxsched.core.model.unit_count import UNCOUNTED, WHOLE_NODE, UnitCount
from fluxsched.core.resources.cluster import Cluster, union
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.topology_level import TopologyLevel
from fluxsched.formats.constraint import Constraint
from fluxsched.formats.count import Count
from fluxsched.formats.errors import FormatError
from fluxsched.formats.request import Request, Vertex

_SPARE_SHAPES = 4096


class Shape:
    """What a group in the queue asks for. A fit has one placement for each of the group's members."""

    def __init__(self, cluster: Cluster, steps: int, reserved_for: int | None) -> None:
        self.cluster = cluster
        self.steps = steps
        self.reserved_for = reserved_for  # the user, where an advance reservation names them
        self.queue = ""
        self.matching = NO_RANKS  # the nodes that meet its constraints
        self.eligible = NO_RANKS  # those of them that are large enough
        self.needs: list[AnyNeed] = []
        self.size = Size()
        self.unit_count = UNCOUNTED
        self.only: Need | None = None  # its one need, where that says all
        self.ranges: list[Count] = []
        self.refusal = ""  # why it can never run

    def resolve(self) -> None:
        """Tie the shape to the machine as it is now."""
        raise NotImplementedError

    def match(self, view: FreeIndex, allowed: BitMap) -> Answer:
        """The least that it asks for, on a subset of `eligible`."""
        raise NotImplementedError

    def grow(self, fit: Fit, view: FreeIndex, allowed: BitMap) -> Fit:
        """The most that it will take."""
        return fit

    def may_fit(self, view: FreeIndex, allowed: BitMap) -> bool:
        size, idle = self.size, view.idle.intersection_cardinality(allowed)
        return (
            idle >= size.whole
            and idle * self.cluster.most_cores + view.partial_cores >= size.cores
            and idle * self.cluster.most_gpus + view.partial_gpus >= size.gpus
        )

    def attempt(self, view: FreeIndex, allowed: BitMap) -> Fit | None:
        if not self.may_fit(view, allowed):
            return None
        answer = self.match(view, allowed)
        return None if isinstance(answer, Misfit) else answer

    def fits(self, view: FreeIndex, allowed: BitMap) -> bool:
        """As `attempt`, but a single need is only counted."""
        if self.only:
            return self.may_fit(view, allowed) and capacity(self.only, view, allowed) == self.only.count
        return self.attempt(view, allowed) is not None

    @property
    def reach(self) -> BitMap:
        """The nodes whose jobs it competes with."""
        return self.eligible

    def stalled(self, usable: BitMap) -> bool:
        """Whether it must wait for nodes or devices to come back. `usable` is what is up of `reach`."""
        return len(usable) < len(self.reach) and self.never_fits(usable)

    def serviceable(self, allowed: BitMap) -> BitMap:
        """Without the nodes that it would take whole, and that have too many devices drained for it."""
        return allowed

    def never_fits(self, ranks: BitMap) -> bool:
        """Whether it is proven not to fit on these nodes, even when they are empty."""
        allowed = self.eligible & ranks
        empty = FreeIndex(self.cluster, allowed)
        return not self.fits(empty, allowed) if self.only else self.match(empty, allowed) is Misfit.NO


class ShapeScope(Struct, frozen=True, cache_hash=True):
    """What sets a job apart from others with the same request."""

    reserved_for: int | None = None
    inside: FrozenBitMap | None = None  # its gang's group
    near: FrozenBitMap | None = None  # its siblings' groups
    exclusive: bool = False  # every node that it gets is whole
    queue: str = ""
    among: Constraint | None = None  # the queue's nodes


class JobShape(Shape):
    def __init__(self, cluster: Cluster, steps: int, request: Request, scope: ShapeScope) -> None:
        super().__init__(cluster, steps, scope.reserved_for)
        self.request = request
        self.scope, self.queue = scope, scope.queue
        self.slots = count_slots(request.resources) or 1
        self.ranges = ranges(request.resources)
        self.within: TopologyLevel | None = None
        self._near = BitMap(scope.near) if scope.near else None
        self.resolve()

    def resolve(self) -> None:
        cluster, request = self.cluster, self.request
        self.matching = cluster.present
        for constraint in filter(None, (self.scope.among, request.constraint)):
            self.matching = constraint.select(self.matching, cluster.properties, cluster.hosts)
        if self.scope.inside is not None:
            self.matching = self.matching & BitMap(self.scope.inside)
        try:
            self.within = level_named(cluster, request.within) if request.within else None
            self.needs = self.needs_of(request.resources)
        except FormatError as fault:
            self.refusal = str(fault)
            return
        first = self.needs[0]
        self.only = first if len(self.needs) == 1 and isinstance(first, Need) and not self.within else None
        self.eligible = first.eligible if self.only else union(need.eligible for need in self.needs)
        self.size = size_of(self.needs)
        self.unit_count = self._unit_count(self.only) if self.only and not self.ranges else UNCOUNTED
        self.refusal = ""
        if self.never_fits(cluster.present):
            self.refusal = explain(cluster, self.needs, self.matching, self.within, bool(request.constraint))

    def _unit_count(self, need: Need) -> UnitCount:
        cluster = self.cluster
        if need.whole and len(need.eligible) == len(cluster.present):
            return UnitCount(WHOLE_NODE, need.count)
        anywhere = len(self.matching) == len(cluster.present) and need.per_node >= need.count
        return (
            UnitCount(need.unit, need.count)
            if anywhere and not (need.unit.structured or need.unit.exclusive)
            else UNCOUNTED
        )

    def needs_of(self, resources: tuple[Vertex, ...]) -> list[AnyNeed]:
        cluster, spread = self.cluster, self.request.spread
        level = None
        if spread == "true":
            level = cluster.levels[0] if cluster.levels else None
        elif spread not in ("", "false"):
            level = level_named(cluster, spread)
        return [
            resolve(cluster, part, self.matching, level) for part in flatten(resources, cluster.level_named)
        ]

    def match(self, view: FreeIndex, allowed: BitMap) -> Answer:
        if self.only and not self._near:
            placement = place(self.only, view, allowed)
            if placement is None:
                return Misfit.NO
            placement.slots = self.slots
            return [placement]
        if self._near and not isinstance(
            near := self.match_needs(self.needs, self.slots, view, allowed & self._near), Misfit
        ):
            return near
        return self.match_needs(self.needs, self.slots, view, allowed)

    def match_needs(self, needs: list[AnyNeed], slots: int, view: FreeIndex, allowed: BitMap) -> Answer:
        answer = match(needs, view, allowed, Budget(self.steps), self.within)
        if isinstance(answer, Misfit):
            return answer
        joined = self.cluster.join(answer)
        return [Placement(joined.whole, joined.shares, slots)]

    def match_counts(self, counts: list[int], view: FreeIndex, allowed: BitMap) -> Answer:
        resources = pinned(self.request.resources, iter(counts))
        return self.match_needs(self.needs_of(resources), count_slots(resources) or 1, view, allowed)

    def grow(self, fit: Fit, view: FreeIndex, allowed: BitMap) -> Fit:
        """Each range in turn, the outermost first, takes the largest count that fits."""
        if not self.ranges:
            return fit
        counts = [count.min for count in self.ranges]
        limit = len(allowed) * max(self.cluster.most_cores, self.cluster.most_gpus)
        for at, count in enumerate(self.ranges):

            def too_many(value: int, at: int = at) -> bool:
                trial = [*counts[:at], value, *counts[at + 1 :]]
                return isinstance(self.match_counts(trial, view, allowed), Misfit)

            values = count.values(limit)
            counts[at] = values[bisect_left(values, True, lo=1, key=too_many) - 1]
        grown = self.match_counts(counts, view, allowed)
        return fit if isinstance(grown, Misfit) else grown


NO_SCOPE = ShapeScope()


class Shapes:
    """Hands out one shape for each distinct request."""

    def __init__(self, cluster: Cluster, steps: int) -> None:
        self._cluster = cluster
        self._steps = steps
        self._known: dict[Request | tuple[Request, ShapeScope], JobShape] = {}
        self._limit = _SPARE_SHAPES

    def get(self, request: Request, scope: ShapeScope = NO_SCOPE) -> JobShape:
        key = request if scope is NO_SCOPE else (request, scope)
        shape = self._known.get(key)
        if shape is None:
            shape = self._known[key] = JobShape(self._cluster, self._steps, request, scope)
        return shape

    def peek(self, request: Request, scope: ShapeScope = NO_SCOPE) -> JobShape:
        """A shape that is true to the machine now, for a question that must change nothing."""
        return JobShape(self._cluster, self._steps, request, scope)

    @property
    def crowded(self) -> bool:
        return len(self._known) > self._limit

    def keep(self, wanted: Container[Shape]) -> None:
        self._known = {key: shape for key, shape in self._known.items() if shape in wanted}
        self._limit = 2 * len(self._known) + _SPARE_SHAPES

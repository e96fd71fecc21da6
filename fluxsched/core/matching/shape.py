"""Shapes: what equal requests share, with the constraint already a bitmap and without a time limit."""

from bisect import bisect_left
from collections.abc import Container
from weakref import WeakValueDictionary

from msgspec import Struct
from pyroaring import BitMap, FrozenBitMap

from fluxsched.core.matching.denial import explain, unsatisfiable
from fluxsched.core.matching.matcher import Answer, Fit, Misfit, match
from fluxsched.core.matching.need import (
    AnyNeed,
    CountNeed,
    Need,
    Size,
    leaves,
    level_named,
    pooled_of,
    resolve,
    size_of,
)
from fluxsched.core.matching.packing import capacity, place, serviceable
from fluxsched.core.matching.search import Budget
from fluxsched.core.matching.selection import select
from fluxsched.core.model.parts import Flattener, GpuFilter, count_slots, pinned, ranges
from fluxsched.core.model.placement import NO_RANKS
from fluxsched.core.model.unit_count import UNCOUNTED, WHOLE_NODE, UnitCount
from fluxsched.core.resources.cluster import Cluster, union
from fluxsched.core.resources.drains import NO_DRAINS, Drains
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.topology_level import TopologyLevel
from fluxsched.formats.constraint import Constraint
from fluxsched.formats.count import Count
from fluxsched.formats.errors import FormatError
from fluxsched.formats.request import Request, Vertex, walk

_SPARE_WEIGHT = 4096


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
        self._reach: tuple[object, BitMap] = (None, NO_RANKS)  # and the needs that it was worked out for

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
        """The nodes whose jobs it competes with: its own, and those that draw on the same stocks."""
        if not self.size.counts:
            return self.eligible
        if self._reach[0] is not self.needs:
            sharing = [
                self.cluster.pools.sharing(name, self.eligible) for name in dict(pooled_of(self.needs))
            ]
            self._reach = (self.needs, union([self.eligible, *sharing]) if sharing else self.eligible)
        return self._reach[1]

    def stalled(self, usable: BitMap) -> bool:
        """Whether it must wait for nodes or devices to come back. `usable` is what is up of `reach`."""
        drains = self.cluster.drains
        if len(usable) == len(self.reach) and not (drains.pooled or drains.ranks.intersect(usable)):
            return False
        return self.never_fits(usable, drains)

    def serviceable(self, allowed: BitMap) -> BitMap:
        """Without the nodes that it would take whole, and that have too many devices drained for it."""
        if self.only and self.only.whole and self.cluster.drains.shares:
            return serviceable(self.only, self.cluster, allowed)
        return allowed

    def never_fits(self, ranks: BitMap, drains: Drains = NO_DRAINS) -> bool:
        """Whether it is proven not to fit on these nodes, even when they are empty."""
        allowed = self.eligible & ranks
        empty = FreeIndex(self.cluster, allowed, drains)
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
        self.weight = 0  # in `Shapes`
        self.within: TopologyLevel | None = None
        self.plain = True  # it asks only for whole cores and GPUs, and memory
        self._gpu_filter: GpuFilter = ()
        self._near = BitMap(scope.near) if scope.near else None
        self.resolve()

    def resolve(self) -> None:
        cluster, request = self.cluster, self.request
        self.matching = cluster.present
        if constraints := [each for each in (self.scope.among, request.constraint) if each]:
            for_gpus = any(vertex.type == "gpu" for vertex in walk(request.resources))
            self.matching, self._gpu_filter = select(cluster, constraints, for_gpus)
        if self.scope.inside is not None:
            self.matching = self.matching & BitMap(self.scope.inside)
        try:
            self.within = level_named(cluster, request.within) if request.within else None
            self.needs = self.needs_of(request.resources)
        except FormatError as fault:
            self.refusal = unsatisfiable(str(fault))
            return
        first = self.needs[0]
        alone = len(self.needs) == 1 and not self.within
        self.only = first if alone and isinstance(first, Need) and not first.drawn else None
        self.eligible = first.eligible if self.only else union(need.eligible for need in self.needs)
        self.size = size_of(self.needs)
        self.plain = not self.size.counts and all(need.unit.plain for need, _ in leaves(self.needs))
        self.unit_count = self._unit_count(self.only) if self.only and not self.ranges else UNCOUNTED
        self.refusal = ""
        if self.never_fits(cluster.present):
            queue = self.queue if self.scope.among else ""
            self.refusal = explain(
                cluster, self.needs, self.matching, self.within, bool(request.constraint), queue
            )

    def _unit_count(self, need: Need) -> UnitCount:
        cluster, unit = self.cluster, need.unit
        if cluster.drains.shares and (unit.gpus or not unit.plain):
            return UNCOUNTED
        if need.whole and len(need.eligible) == len(cluster.present):
            return UnitCount(WHOLE_NODE, need.count)
        anywhere = len(self.matching) == len(cluster.present) and need.per_node >= need.count
        interchangeable = unit.plain and not (unit.structured or unit.exclusive)
        return UnitCount(unit, need.count) if anywhere and interchangeable else UNCOUNTED

    def needs_of(self, resources: tuple[Vertex, ...]) -> list[AnyNeed]:
        cluster, request = self.cluster, self.request
        level = None
        if request.spread == "true":
            level = cluster.levels[0] if cluster.levels else None
        elif request.spread not in ("", "false"):
            level = level_named(cluster, request.spread)
        flattener = Flattener(
            request,
            cluster.level_named,
            cluster.domain_types,
            cluster.node_stocks,
            cluster.pools.level_of,
            self._gpu_filter,
            self.scope.exclusive,
        )
        needs: list[AnyNeed] = [
            resolve(cluster, part, self.matching, level) for part in flattener.flatten(resources)
        ]
        return [*needs, CountNeed(request.counts)] if request.counts else needs

    def attempt(self, view: FreeIndex, allowed: BitMap) -> Fit | None:
        only = self.only
        if only is None or self._near:
            return super().attempt(view, allowed)
        # Placing whole nodes or one unit fails as quickly as counting does.
        if not (only.whole or only.count == 1 or self.may_fit(view, allowed)):
            return None
        if (placement := place(only, view, allowed)) is None:
            return None
        placement.slots = self.slots
        return [placement]

    def match(self, view: FreeIndex, allowed: BitMap) -> Answer:
        if self.only and not self._near:
            return self.attempt(view, allowed) or Misfit.NO
        if self._near and not isinstance(
            near := self.match_needs(self.needs, self.slots, view, allowed & self._near), Misfit
        ):
            return near
        return self.match_needs(self.needs, self.slots, view, allowed)

    def match_needs(self, needs: list[AnyNeed], slots: int, view: FreeIndex, allowed: BitMap) -> Answer:
        answer = match(needs, view, allowed, Budget(self.steps), self.within)
        if isinstance(answer, Misfit):
            return answer
        return [self.cluster.join(answer).with_slots(slots)]

    def match_counts(self, counts: list[int], view: FreeIndex, allowed: BitMap) -> Answer:
        resources = pinned(self.request.resources, iter(counts))
        return self.match_needs(self.needs_of(resources), count_slots(resources) or 1, view, allowed)

    def grow(self, fit: Fit, view: FreeIndex, allowed: BitMap) -> Fit:
        """Each range in turn, the outermost first, takes the largest count that fits."""
        if not self.ranges:
            return fit
        counts = [count.min for count in self.ranges]
        limit = len(allowed) * max(self.cluster.most_cores, self.cluster.most_gpus)
        if self.size.counts and not any(count.listed for count in self.ranges):  # a list is spelled out
            limit = max([limit, *self.cluster.capacity().counts.values()])
        for at, count in enumerate(self.ranges):

            def too_many(value: int, at: int = at) -> bool:
                trial = [*counts[:at], value, *counts[at + 1 :]]
                return isinstance(self.match_counts(trial, view, allowed), Misfit)

            values = count.values(limit)
            counts[at] = values[bisect_left(values, True, lo=1, key=too_many) - 1]
        grown = self.match_counts(counts, view, allowed)
        return fit if isinstance(grown, Misfit) else grown


NO_SCOPE = ShapeScope()
_Key = Request | tuple[Request, ShapeScope]


class Shapes:
    """Hands out one shape for each distinct request. A refused one lasts only while a job has it."""

    def __init__(self, cluster: Cluster, steps: int) -> None:
        self._cluster = cluster
        self._steps = steps
        self._known: dict[_Key, JobShape] = {}
        self._refused: WeakValueDictionary[_Key, JobShape] = WeakValueDictionary()
        self._weight = 0
        self._limit = _SPARE_WEIGHT

    def get(self, request: Request, scope: ShapeScope = NO_SCOPE) -> JobShape:
        key = request if scope is NO_SCOPE else (request, scope)
        shape = self._known.get(key) or self._refused.get(key)
        if shape is None:
            shape = JobShape(self._cluster, self._steps, request, scope)
            if shape.refusal and not self._cluster.growing:
                self._refused[key] = shape
            else:
                self._known[key], shape.weight = shape, _weight(shape)
                self._weight += shape.weight
        return shape

    def peek(self, request: Request, scope: ShapeScope = NO_SCOPE) -> JobShape:
        """A shape that is true to the machine now, for a question that must change nothing."""
        return JobShape(self._cluster, self._steps, request, scope)

    @property
    def crowded(self) -> bool:
        return self._weight > self._limit

    def keep(self, wanted: Container[Shape]) -> None:
        for key in [key for key, shape in self._known.items() if shape not in wanted]:
            self._weight -= self._known.pop(key).weight
        self._refused.clear()
        self._limit = 2 * self._weight + _SPARE_WEIGHT


def _weight(shape: JobShape) -> int:
    """About what it takes of memory, in ordinary shapes."""
    request = shape.request
    size = 256 * sum(1 for _ in walk(request.resources))
    for term in request.constraint.walk() if request.constraint else ():
        size += 128 + sum(64 + len(value) for value in term.values)
    return 1 + size // 4096

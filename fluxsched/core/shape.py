"""Shapes: what equal requests share, with the constraint already a bitmap and without a time limit."""

from bisect import bisect_left
from collections.abc import Container

from msgspec import Struct
from pyroaring import BitMap, FrozenBitMap

from fluxsched.core.denial import explain
from fluxsched.core.levels import Groups
from fluxsched.core.machine import Machine, union
from fluxsched.core.matcher import Answer, Fit, Misfit, match
from fluxsched.core.need import AnyNeed, Need, Size, level_named, resolve, size_of
from fluxsched.core.packing import capacity, place
from fluxsched.core.parts import count_slots, flatten, pinned, ranges
from fluxsched.core.placement import NO_RANKS, Placement
from fluxsched.core.prices import NO_PRICE, WHOLE_NODE, Price
from fluxsched.core.search import Budget
from fluxsched.core.view import View
from fluxsched.formats.count import Count
from fluxsched.formats.errors import FormatError
from fluxsched.formats.request import Request, Vertex

_SPARE_SHAPES = 4096


class Shape:
    """What a group in the queue asks for. A fit has one placement for each of the group's members."""

    def __init__(self, machine: Machine, steps: int, guest: int | None) -> None:
        self.machine = machine
        self.steps = steps
        self.guest = guest  # the user, where an advance reservation names them
        self.matching = NO_RANKS  # the nodes that meet its constraints
        self.eligible = NO_RANKS  # those of them that are large enough
        self.needs: list[AnyNeed] = []
        self.size = Size()
        self.price = NO_PRICE
        self.only: Need | None = None  # its one need, where that says all
        self.ranges: list[Count] = []
        self.refusal = ""  # why it can never run

    def resolve(self) -> None:
        """Tie the shape to the machine as it is now."""
        raise NotImplementedError

    def match(self, view: View, allowed: BitMap) -> Answer:
        """The least that it asks for, on a subset of `eligible`."""
        raise NotImplementedError

    def grow(self, fit: Fit, view: View, allowed: BitMap) -> Fit:
        """The most that it will take."""
        return fit

    def may_fit(self, view: View, allowed: BitMap) -> bool:
        size, idle = self.size, view.idle.intersection_cardinality(allowed)
        return (
            idle >= size.whole
            and idle * self.machine.most_cores + view.partial_cores >= size.cores
            and idle * self.machine.most_gpus + view.partial_gpus >= size.gpus
        )

    def attempt(self, view: View, allowed: BitMap) -> Fit | None:
        if not self.may_fit(view, allowed):
            return None
        answer = self.match(view, allowed)
        return None if isinstance(answer, Misfit) else answer

    def fits(self, view: View, allowed: BitMap) -> bool:
        """As `attempt`, but a single need is only counted."""
        if self.only:
            return self.may_fit(view, allowed) and capacity(self.only, view, allowed) == self.only.count
        return self.attempt(view, allowed) is not None

    def never_fits(self, ranks: BitMap) -> bool:
        """Whether it is proven not to fit on these nodes, even when they are empty."""
        allowed = self.eligible & ranks
        empty = View(self.machine, allowed)
        return not self.fits(empty, allowed) if self.only else self.match(empty, allowed) is Misfit.NO


class Siting(Struct, frozen=True, cache_hash=True):
    """What sets a job apart from others with the same request."""

    guest: int | None = None
    inside: FrozenBitMap | None = None  # its gang's group
    near: FrozenBitMap | None = None  # its siblings' groups


class JobShape(Shape):
    def __init__(self, machine: Machine, steps: int, request: Request, siting: Siting) -> None:
        super().__init__(machine, steps, siting.guest)
        self.request = request
        self.siting = siting
        self.slots = count_slots(request.resources) or 1
        self.ranges = ranges(request.resources)
        self.within: Groups | None = None
        self._near = BitMap(siting.near) if siting.near else None
        self.resolve()

    def resolve(self) -> None:
        machine, request = self.machine, self.request
        self.matching = machine.present
        if request.constraint:
            self.matching = request.constraint.select(self.matching, machine.properties, machine.hosts)
        if self.siting.inside is not None:
            self.matching = self.matching & BitMap(self.siting.inside)
        try:
            self.within = level_named(machine, request.within) if request.within else None
            self.needs = self.needs_of(request.resources)
        except FormatError as fault:
            self.refusal = str(fault)
            return
        first = self.needs[0]
        self.only = first if len(self.needs) == 1 and isinstance(first, Need) and not self.within else None
        self.eligible = first.eligible if self.only else union(need.eligible for need in self.needs)
        self.size = size_of(self.needs)
        self.price = self._price(self.only) if self.only and not self.ranges else NO_PRICE
        self.refusal = ""
        if self.never_fits(machine.present):
            self.refusal = explain(machine, self.needs, self.matching, self.within, bool(request.constraint))

    def _price(self, need: Need) -> Price:
        machine = self.machine
        if need.whole and len(need.eligible) == len(machine.present):
            return WHOLE_NODE, need.count
        anywhere = len(self.matching) == len(machine.present) and need.per_node >= need.count
        return (
            (need.unit, need.count)
            if anywhere and not (need.unit.structured or need.unit.exclusive)
            else NO_PRICE
        )

    def needs_of(self, resources: tuple[Vertex, ...]) -> list[AnyNeed]:
        machine, spread = self.machine, self.request.spread
        level = None
        if spread == "true":
            level = machine.levels[0] if machine.levels else None
        elif spread not in ("", "false"):
            level = level_named(machine, spread)
        return [
            resolve(machine, part, self.matching, level) for part in flatten(resources, machine.level_named)
        ]

    def match(self, view: View, allowed: BitMap) -> Answer:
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

    def match_needs(self, needs: list[AnyNeed], slots: int, view: View, allowed: BitMap) -> Answer:
        answer = match(needs, view, allowed, Budget(self.steps), self.within)
        if isinstance(answer, Misfit):
            return answer
        joined = self.machine.join(answer)
        return [Placement(joined.whole, joined.shares, slots)]

    def match_counts(self, counts: list[int], view: View, allowed: BitMap) -> Answer:
        resources = pinned(self.request.resources, iter(counts))
        return self.match_needs(self.needs_of(resources), count_slots(resources) or 1, view, allowed)

    def grow(self, fit: Fit, view: View, allowed: BitMap) -> Fit:
        """Each range in turn, the outermost first, takes the largest count that fits."""
        if not self.ranges:
            return fit
        counts = [count.min for count in self.ranges]
        limit = len(allowed) * max(self.machine.most_cores, self.machine.most_gpus)
        for at, count in enumerate(self.ranges):

            def too_many(value: int, at: int = at) -> bool:
                trial = [*counts[:at], value, *counts[at + 1 :]]
                return isinstance(self.match_counts(trial, view, allowed), Misfit)

            values = count.values(limit)
            counts[at] = values[bisect_left(values, True, lo=1, key=too_many) - 1]
        grown = self.match_counts(counts, view, allowed)
        return fit if isinstance(grown, Misfit) else grown


NO_SITING = Siting()


class Shapes:
    """Hands out one shape for each distinct request."""

    def __init__(self, machine: Machine, steps: int) -> None:
        self._machine = machine
        self._steps = steps
        self._known: dict[Request | tuple[Request, Siting], JobShape] = {}
        self._limit = _SPARE_SHAPES

    def get(self, request: Request, siting: Siting = NO_SITING) -> JobShape:
        key = request if siting is NO_SITING else (request, siting)
        shape = self._known.get(key)
        if shape is None:
            shape = self._known[key] = JobShape(self._machine, self._steps, request, siting)
        return shape

    def peek(self, request: Request, siting: Siting = NO_SITING) -> JobShape:
        """A shape that is true to the machine now, for a question that must change nothing."""
        return JobShape(self._machine, self._steps, request, siting)

    @property
    def crowded(self) -> bool:
        return len(self._known) > self._limit

    def keep(self, wanted: Container[Shape]) -> None:
        self._known = {key: shape for key, shape in self._known.items() if shape in wanted}
        self._limit = 2 * len(self._known) + _SPARE_SHAPES

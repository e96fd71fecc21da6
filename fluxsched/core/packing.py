"""Places one need by best fit. It finds a placement whenever there is one, and leaves the view alone."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.levels import Groups, compact, first
from fluxsched.core.machine import Machine
from fluxsched.core.need import Need
from fluxsched.core.placement import NO_RANKS, Placement, Share
from fluxsched.core.view import View

_NO_SHARES: dict[int, Share] = {}
# How many partly used nodes may be passed over for poor locality before an idle node is opened;
# and, where none is idle, before locality is given up.
_PATIENCE, _LAST_PATIENCE = 8, 256
_MOST_GROUPS = 64


def place(need: Need, view: View, allowed: BitMap) -> Placement | None:
    """`allowed` is a subset of the need's eligible nodes."""
    if need.spread:
        return _spread(need, need.spread, view, allowed)
    machine = view.machine
    if need.whole:
        idle = view.idle & allowed
        return (
            Placement(pick_nodes(machine, idle, need.count), _NO_SHARES) if len(idle) >= need.count else None
        )
    if machine.levels and need.count > 1 and not need.roomy:
        return _gather(need, view, allowed)
    return _fill(need, view, allowed)


def capacity(need: Need, view: View, allowed: BitMap) -> int:
    """How many of the need's units fit, up to its count."""
    if need.whole:
        return min(need.count, view.idle.intersection_cardinality(allowed))
    machine, unit = view.machine, need.unit
    total = 0
    for kind in machine.kinds:
        ranks = allowed & kind.ranks if len(machine.kinds) > 1 else allowed
        if idle := view.idle.intersection_cardinality(ranks):
            total += idle * kind.capacity(kind.full, unit, need.per_node)
    if total < need.count:
        for rank in view.tightest(unit.cores, unit.gpus, allowed):
            total += machine.kind_of[rank].capacity(view.partial[rank], unit, need.per_node)
            if total >= need.count:
                break
    return min(need.count, total)


def pick_nodes(machine: Machine, idle: BitMap, count: int) -> BitMap:
    """Whole nodes: those without GPUs and the smallest first, in few groups."""
    if len(machine.sizes) == 1:
        return compact(machine.levels, idle, count)
    tiers = machine.sizes
    if machine.levels and count > 1:
        tiers = [machine.ranks - machine.with_gpus, machine.with_gpus]
    chosen = NO_RANKS
    for tier in tiers:
        chosen = chosen | compact(machine.levels, idle & tier, count - len(chosen))
        if len(chosen) == count:
            break
    return chosen


class _Filling:
    """A placement of shared nodes in the making."""

    __slots__ = ("left", "need", "shares", "units_on", "view", "whole")

    def __init__(self, need: Need, view: View) -> None:
        self.need, self.view, self.left = need, view, need.count
        self.whole = NO_RANKS
        self.shares: dict[int, Share] = {}
        self.units_on: dict[int, int] = {}

    def use_partial(self, allowed: BitMap, least: int, patience: int) -> None:
        """Fill the tightest nodes that take `least` units. With patience, only where locality is ideal."""
        unit, per_node, view = self.need.unit, self.need.per_node, self.view
        kind_of = view.machine.kind_of
        local = patience > 0
        for rank in view.tightest(unit.cores * least, unit.gpus * least, allowed):
            had = self.units_on.get(rank, 0)
            most = self.left + had
            cores, gpus, units = kind_of[rank].carve(view.partial[rank], unit, min(most, per_node), local)
            if units >= least and units > had:
                self.shares[rank] = (cores, gpus, units * unit.memory)
                self.units_on[rank] = units
                self.left = most - units
                if not self.left:
                    return
            elif local and not (patience := patience - 1):
                return

    def use_idle(self, idle: BitMap) -> None:
        unit, machine = self.need.unit, self.view.machine
        for kind in machine.kinds:
            candidates = idle & kind.ranks if len(machine.kinds) > 1 else idle
            if not candidates:
                continue
            cores, gpus, each = kind.carve(kind.full, unit, min(self.left, self.need.per_node))
            chosen = compact(machine.levels, candidates, -(-self.left // each))
            self.left -= len(chosen) * each
            if self.left < 0:
                last, units = chosen.max(), each + self.left
                self.shares[last] = (*kind.carve(kind.full, unit, units)[:2], units * unit.memory)
                chosen, self.left = first(chosen, len(chosen) - 1), 0
            if not unit.memory and (cores, gpus) == kind.full[:2]:
                self.whole = self.whole | chosen
            else:
                self.shares.update(dict.fromkeys(chosen, (cores, gpus, each * unit.memory)))
            if not self.left:
                return


def _fill(need: Need, view: View, allowed: BitMap) -> Placement | None:
    machine = view.machine
    tiers = [allowed]
    if machine.some_have_gpus and not need.unit.gpus:
        tiers = [allowed - machine.with_gpus, allowed & machine.with_gpus]
    filling = _Filling(need, view)
    for tier in tiers:
        patience = 0 if machine.flat else _PATIENCE if view.idle.intersect(tier) else _LAST_PATIENCE
        if view.partial_cores >= need.unit.cores and not need.roomy:
            if 1 < filling.left <= need.per_node:
                filling.use_partial(tier, filling.left, patience)
            if filling.left:
                filling.use_partial(tier, 1, patience)
        if filling.left:
            filling.use_idle(view.idle & tier)
        if filling.left and (patience or need.roomy):
            filling.use_partial(tier, 1, 0)
        if not filling.left:
            return Placement(filling.whole, filling.shares)
    return None


def _gather(need: Need, view: View, allowed: BitMap) -> Placement | None:
    """On one partly used node, or in one group of the lowest level that has room, or else in few groups."""
    machine, unit = view.machine, need.unit
    spills = False  # onto GPU nodes, and so it takes all the others first, wherever they are
    if machine.some_have_gpus and not unit.gpus:
        room = capacity(need, view, without_gpus := allowed - machine.with_gpus)
        allowed, spills = without_gpus if room == need.count else allowed, 0 < room < need.count
    if need.count <= need.per_node:
        filling = _Filling(need, view)
        filling.use_partial(allowed, need.count, 0 if machine.flat else _PATIENCE)
        if not filling.left:
            return Placement(NO_RANKS, filling.shares)
    if capacity(need, view, allowed) < need.count:
        return None
    idle = view.idle & allowed
    hosts = [kind for kind in machine.kinds if kind.ranks.intersect(allowed)]
    nodes = -(-need.count // max(kind.capacity(kind.full, unit, need.per_node) for kind in hosts))
    tightest = next(view.tightest(unit.cores, unit.gpus, allowed), None)

    def groups(level: Groups) -> Iterator[BitMap | None]:
        yield None if tightest is None else level.ranks[level.index_of[tightest]]
        yield level.tightest(level.recount(idle), nodes)
        yield from (level.ranks[index] for index in level.touched(view.open & allowed | idle)[:_MOST_GROUPS])

    def in_few(levels: Sequence[Groups], inside: BitMap) -> Placement:
        """Best fit, unless fewer groups would do."""
        lowest, found = levels[0], _fill(need, view, inside)
        assert found
        used, least = len(lowest.touched(found.ranks)), max(2, -(-nodes // lowest.largest))
        if used <= least or spills:
            return found
        if len(lowest.ranks) > _MOST_GROUPS and len(lowest.touched(inside)) > _MOST_GROUPS:
            inside = inside & idle
        else:
            for level in reversed(levels):
                inside = _fewest(need, level, view, inside)
        other = _fill(need, view, inside)
        return other if other and len(lowest.touched(other.ranks)) < used else found

    for depth, level in enumerate(machine.levels):
        for group in groups(level) if level.largest >= nodes else ():
            if group and capacity(need, view, inside := allowed & group) == need.count:
                return in_few(machine.levels[:depth], inside) if depth else _fill(need, view, inside)
    return in_few(machine.levels, allowed)


def _fewest(need: Need, level: Groups, view: View, allowed: BitMap) -> BitMap:
    """The nodes of the roomiest groups, and then of the tightest one that holds the rest."""
    groups = [allowed & level.ranks[index] for index in level.touched(allowed)]
    rooms = sorted((-capacity(need, view, group), at) for at, group in enumerate(groups))
    chosen, left = NO_RANKS, need.count
    for done, (room, at) in enumerate(rooms):
        if -room >= left:
            return chosen | groups[min((-each, at) for each, at in rooms[done:] if -each >= left)[1]]
        chosen, left = chosen | groups[at], left + room
    return allowed


def _spread(need: Need, level: Groups, view: View, allowed: BitMap) -> Placement | None:
    """As evenly over the level's groups as their room allows."""
    groups = [allowed & level.ranks[index] for index in level.touched(allowed)]
    rooms = sorted((capacity(need, view, group), -at) for at, group in enumerate(groups))
    if sum(room for room, _ in rooms) < need.count:
        return None
    left = need.count
    placements = []
    for done, (room, at) in enumerate(rooms):
        if quota := min(room, left // (len(rooms) - done)):
            placement = place(replace(need, count=quota, spread=None), view, groups[-at])
            assert placement is not None
            placements.append(placement)
            left -= quota
    return view.machine.join(placements)

"""Places one need by best fit. It finds a placement whenever there is one, and leaves the view alone."""

from collections.abc import Iterator, Sequence
from itertools import chain

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.matching.fragmentation import least_wasteful
from fluxsched.core.matching.need import Need
from fluxsched.core.model.placement import NO_RANKS, NodeShare, Placement
from fluxsched.core.resources.arithmetic import without
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.topology_level import TopologyLevel, compact, first

_NO_SHARES: dict[int, NodeShare] = {}
# How many partly used nodes may be passed over for poor locality before an idle node is opened;
# and, where none is idle, before locality is given up.
_PATIENCE, _LAST_PATIENCE = 8, 256
_MOST_GROUPS = 64
_MOST_PRICED = 16  # a job on more nodes gets them by best fit


def place(need: Need, view: FreeIndex, allowed: BitMap) -> Placement | None:
    """`allowed` is a subset of the need's eligible nodes. What the need draws from pools is left out."""
    if need.spread:
        return _spread(need, need.spread, view, allowed)
    if view.drains.shares and minds_drains(need, view, allowed):
        return _around_drains(need, view, allowed)
    cluster = view.cluster
    if need.whole:
        idle = view.idle & allowed
        if len(idle) < need.count:
            return None
        alike = not cluster.levels and len(cluster.sizes) == 1
        return Placement(
            first(idle, need.count) if alike else pick_nodes(cluster, idle, need.count), _NO_SHARES
        )
    return (_gather if cluster.levels and need.count > 1 and not need.roomy else _fill)(need, view, allowed)


def _around_drains(need: Need, view: FreeIndex, allowed: BitMap) -> Placement | None:
    if found := place(need, view, allowed - view.drains.ranks):  # nodes with a fault go last
        return found
    if need.whole:
        ready = serviceable(need, view.cluster, view.idle & allowed)
        impaired = first(ready & view.drains.ranks, need.count - len(sound := ready - view.drains.ranks))
        return (
            Placement(sound, {rank: view.usable(rank) for rank in impaired})
            if len(ready) >= need.count
            else None
        )
    useful, room = BitMap(), 0
    for rank, units in _room_on_impaired(need, view, allowed):
        useful.add(rank)
        if (room := room + units) >= need.count:
            break
    if not useful:
        return None
    allowed = (allowed - view.drains.ranks) | useful
    with view.without_drained(useful):
        return place(need, view, allowed)


def _room_on_impaired(need: Need, view: FreeIndex, allowed: BitMap) -> Iterator[tuple[int, int]]:
    """The nodes with a drained device that hold some units, each with how many."""
    impaired = allowed & view.drains.ranks
    begun = () if need.whole else view.holding(need.unit, 1, impaired)
    for rank in chain(begun, impaired & view.idle):
        if units := view.room(rank, need.unit, 1 if need.whole else need.per_node):
            yield rank, units


def minds_drains(need: Need, view: FreeIndex, allowed: BitMap) -> bool:
    """Whether it could be given a drained device on these nodes."""
    unit = need.unit
    return bool(need.whole or unit.gpus or unit.structured or not unit.plain) and allowed.intersect(
        view.drains.ranks
    )


def serviceable(need: Need, cluster: Cluster, allowed: BitMap) -> BitMap:
    """For whole nodes: without those that have too little left in service."""
    type_of, drained = cluster.type_of, cluster.drains.shares
    return allowed - BitMap(
        rank
        for rank in allowed & cluster.drains.ranks
        if not type_of[rank].capacity(without(type_of[rank].full, drained[rank]), need.unit, 1)
    )


def capacity(need: Need, view: FreeIndex, allowed: BitMap) -> int:
    """How many of the need's units fit, up to its count."""
    cluster, unit = view.cluster, need.unit
    total = 0
    if view.drains.shares and minds_drains(need, view, allowed):
        for _, units in _room_on_impaired(need, view, allowed):
            if (total := total + units) >= need.count:
                return need.count
        allowed = allowed - view.drains.ranks
    if need.whole:
        return min(need.count, total + view.idle.intersection_cardinality(allowed))
    idle = view.idle & allowed if len(cluster.node_types) > 1 else None
    for node_type in cluster.node_types if idle is None else cluster.types_of(idle):
        if nodes := (
            view.idle.intersection_cardinality(allowed)
            if idle is None
            else idle.intersection_cardinality(node_type.ranks)
        ):
            total += nodes * node_type.capacity(node_type.full, unit, need.per_node)
            if total >= need.count:
                return need.count
    if total < need.count:
        for rank in view.holding(unit, 1, allowed):
            total += cluster.type_of[rank].capacity(view.partial[rank], unit, need.per_node)
            if total >= need.count:
                break
    return min(need.count, total)


def pick_nodes(cluster: Cluster, idle: BitMap, count: int) -> BitMap:
    """Whole nodes: those without GPUs and the smallest first, in few groups."""
    if len(cluster.sizes) == 1:
        return compact(cluster.levels, idle, count)
    tiers = cluster.sizes
    if cluster.levels and count > 1:
        tiers = [cluster.ranks - cluster.with_gpus, cluster.with_gpus]
    chosen = NO_RANKS
    for tier in tiers:
        chosen = chosen | compact(cluster.levels, idle & tier, count - len(chosen))
        if len(chosen) == count:
            break
    return chosen


class _Filling:
    """A placement of shared nodes in the making."""

    __slots__ = ("left", "need", "shares", "units_on", "view", "whole")

    def __init__(self, need: Need, view: FreeIndex) -> None:
        self.need, self.view, self.left = need, view, need.count
        self.whole = NO_RANKS
        self.shares: dict[int, NodeShare] = {}
        self.units_on: dict[int, int] = {}

    def use_partial(self, allowed: BitMap, least: int, patience: int) -> None:
        """Fill the tightest nodes that take `least` units. With patience, only where locality is ideal."""
        unit, per_node, view = self.need.unit, self.need.per_node, self.view
        type_of = view.cluster.type_of
        local = patience > 0
        for rank in view.holding(unit, least, allowed):
            had = self.units_on.get(rank, 0)
            most = self.left + had
            share, units = type_of[rank].cut(view.partial[rank], unit, min(most, per_node), local)
            if units >= least and units > had:
                self.shares[rank] = share
                self.units_on[rank] = units
                self.left = most - units
                if not self.left:
                    return
            elif local and not (patience := patience - 1):
                return

    def use_idle(self, idle: BitMap, least: int = 1) -> None:
        """Fill the smallest idle nodes that take `least` units."""
        unit, cluster = self.need.unit, self.view.cluster
        for node_type in cluster.types_of(idle):
            candidates = idle & node_type.ranks if len(cluster.node_types) > 1 else idle
            if not candidates:
                continue
            share, each = node_type.cut(node_type.full, unit, min(self.left, self.need.per_node))
            if each < least:
                continue
            chosen = compact(cluster.levels, candidates, -(-self.left // each))
            self.left -= len(chosen) * each
            if self.left < 0 and not unit.alone:
                self.shares[chosen.max()] = node_type.cut(node_type.full, unit, each + self.left)[0]
                chosen = first(chosen, len(chosen) - 1)
            if node_type.is_filled_by(share):
                self.whole = self.whole | chosen
            else:
                self.shares.update(dict.fromkeys(chosen, share))
            if self.left <= 0:
                self.left = 0
                return

    def use_least_wasteful(self, allowed: BitMap, units: int) -> bool:
        """So many units on one node, if there is a reason to be careful with it."""
        cluster, unit = self.view.cluster, self.need.unit
        if (
            not cluster.demand.waste
            or unit.structured
            or unit.alone
            or not allowed.intersect(cluster.with_gpus)
        ):
            return False
        if not (found := least_wasteful(self.need, units, self.view, allowed, cluster.demand.waste)):
            return False
        rank, share = found
        if rank in self.view.idle and cluster.type_of[rank].is_filled_by(share):
            self.whole = self.whole | BitMap([rank])
        else:
            self.shares[rank] = share
        self.left -= units
        return True

    def use_one_node(self, allowed: BitMap, patience: int) -> None:
        """A job that fits one node is not split over two."""
        units = self.left
        if self.view.cluster.demand.waste and self.use_least_wasteful(allowed, units):
            return
        self.use_partial(allowed, units, patience)
        if self.left and units * self.need.unit.cores <= self.view.cluster.most_cores:
            self.use_idle(self.view.idle & allowed, units)


def _fill(need: Need, view: FreeIndex, allowed: BitMap) -> Placement | None:
    cluster = view.cluster
    tiers = [allowed]
    if cluster.some_have_gpus and not need.unit.gpus:
        tiers = [allowed - cluster.with_gpus, allowed & cluster.with_gpus]
    filling = _Filling(need, view)
    for tier in tiers:
        patience = 0 if cluster.flat else _PATIENCE if view.idle.intersect(tier) else _LAST_PATIENCE
        if not need.roomy:
            if 1 < filling.left <= need.per_node:
                filling.use_one_node(tier, patience)
            elif cluster.demand.waste and need.per_node == 1 and filling.left <= _MOST_PRICED:
                while filling.left and filling.use_least_wasteful(tier, 1):
                    tier = tier - filling.whole - BitMap(filling.shares) if filling.left else tier
            if filling.left and (view.partial_cores >= need.unit.cores or not need.unit.plain):
                filling.use_partial(tier, 1, patience)
        if filling.left:
            filling.use_idle(view.idle & tier)
        if filling.left and (patience or need.roomy):
            filling.use_partial(tier, 1, 0)
        if not filling.left:
            return Placement(filling.whole, filling.shares)
    return None


def _gather(need: Need, view: FreeIndex, allowed: BitMap) -> Placement | None:
    """On one partly used node, or in one group of the lowest level that has room, or else in few groups."""
    cluster, unit = view.cluster, need.unit
    spills = False  # onto GPU nodes, and so it takes all the others first, wherever they are
    if cluster.some_have_gpus and not unit.gpus:
        room = capacity(need, view, without_gpus := allowed - cluster.with_gpus)
        allowed, spills = without_gpus if room == need.count else allowed, 0 < room < need.count
    if need.count <= need.per_node:
        filling = _Filling(need, view)
        filling.use_one_node(allowed, 0 if cluster.flat else _PATIENCE)
        if not filling.left:
            return Placement(filling.whole, filling.shares)
    if capacity(need, view, allowed) < need.count:
        return None
    idle = view.idle & allowed
    hosts = [node_type for node_type in cluster.node_types if node_type.ranks.intersect(allowed)]
    nodes = -(
        -need.count // max(node_type.capacity(node_type.full, unit, need.per_node) for node_type in hosts)
    )
    tightest = next(view.holding(unit, 1, allowed), None)

    def groups(level: TopologyLevel) -> Iterator[BitMap | None]:
        yield None if tightest is None else level.ranks[level.index_of[tightest]]
        yield level.tightest(level.recount(idle), nodes)
        yield from (level.ranks[index] for index in level.touched(view.open & allowed | idle)[:_MOST_GROUPS])

    def in_few(levels: Sequence[TopologyLevel], inside: BitMap) -> Placement:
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

    for depth, level in enumerate(cluster.levels):
        for group in groups(level) if level.largest >= nodes else ():
            if group and capacity(need, view, inside := allowed & group) == need.count:
                return in_few(cluster.levels[:depth], inside) if depth else _fill(need, view, inside)
    return in_few(cluster.levels, allowed)


def _fewest(need: Need, level: TopologyLevel, view: FreeIndex, allowed: BitMap) -> BitMap:
    """The nodes of the roomiest groups, and then of the tightest one that holds the rest."""
    groups = [allowed & level.ranks[index] for index in level.touched(allowed)]
    rooms = sorted((-capacity(need, view, group), at) for at, group in enumerate(groups))
    chosen, left = NO_RANKS, need.count
    for done, (room, at) in enumerate(rooms):
        if -room >= left:
            return chosen | groups[min((-each, at) for each, at in rooms[done:] if -each >= left)[1]]
        chosen, left = chosen | groups[at], left + room
    return allowed


def _spread(need: Need, level: TopologyLevel, view: FreeIndex, allowed: BitMap) -> Placement | None:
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
    return view.cluster.join(placements)

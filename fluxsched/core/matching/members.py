"""The needs of a gang: equal members placed as one, and stand-ins for the members still to come."""

from collections.abc import Iterator

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.matching.need import AnyNeed, CountNeed, Need, resolve
from fluxsched.core.matching.packing import capacity
from fluxsched.core.matching.shape import JobShape
from fluxsched.core.model.amounts import Amounts
from fluxsched.core.model.parts import Part, Unit, plain_unit
from fluxsched.core.model.placement import NO_RANKS, NodeShare, Placement
from fluxsched.core.resources.arithmetic import subtract, thousandths
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.resources.drains import NO_DRAINS
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.node_type import NodeType
from fluxsched.formats.request import Floor
from fluxsched.formats.share import WHOLE

_FINE_GRAIN = 100  # millicores
_NO_CORES = Unit((), 0, 0, 0, plain=False)


def mergeable(shape: JobShape) -> Need | None:
    """The shape's one need, if several members of this shape can be placed as one need.

    Shares cannot: one need never takes two of one GPU or core, and two members may.
    """
    need = shape.only
    if need is None or need.spread or (need.count > 1 and not (need.unit.plain or need.whole)):
        return None
    unit = need.unit
    return None if unit.structured or unit.alone or unit.core_share or unit.shares_gpus else need


def merged(need: Need, members: int) -> Need:
    return replace(need, count=need.count * members, per_node=need.per_node * members)


def split(cluster: Cluster, need: Need, merged: Placement, members: int) -> list[Placement]:
    """Deal out what was placed for several equal members as one."""
    if need.whole:
        ranks = merged.ranks.to_array()
        hands = (BitMap(ranks[at : at + need.count]) for at in range(0, len(ranks), need.count))
        return [merged.on(hand) if merged.shares else Placement(hand, {}) for hand in hands]
    units: list[tuple[int, NodeShare]] = []
    known: dict[tuple[NodeType, NodeShare], list[NodeShare]] = {}  # most nodes are cut alike
    for rank in merged.ranks:
        if (key := (cluster.type_of[rank], cluster.share(merged, rank))) not in known:
            known[key] = list(_each_unit(*key, need.unit))
        units += [(rank, share) for share in known[key]]
    if need.count == 1:
        return [Placement(NO_RANKS, {rank: share}) for rank, share in units]
    # No node has more units than there are members, so dealing round gives each member distinct nodes.
    distinct = need.per_node == 1
    dealt = (
        units[at::members] if distinct else units[at * need.count : (at + 1) * need.count]
        for at in range(members)
    )
    return [cluster.join(Placement(NO_RANKS, {rank: share}) for rank, share in hand) for hand in dealt]


def _each_unit(node_type: NodeType, share: NodeShare, unit: Unit) -> Iterator[NodeShare]:
    while (cut := node_type.cut(share, unit, 1))[1]:
        yield cut[0]
        share = subtract(share, cut[0])


def floor_amounts(floor: Floor) -> Amounts:
    return Amounts(
        WHOLE * floor.cores + floor.millicores, WHOLE * floor.gpus, floor.memory, dict(floor.counts)
    )


def fillers(cluster: Cluster, floor: Floor, has: Amounts, matching: BitMap) -> list[AnyNeed]:
    """Needs that stand in for what a gang still lacks of its floor, on nodes as empty as can be had."""
    lacks = floor_amounts(floor).lacking(has)
    of_cluster = {name: lacks.counts.pop(name) for name in cluster.pools.of_cluster if name in lacks.counts}
    needs = _node_fillers(cluster, lacks, matching, bool(floor.millicores))
    # Pods that are still to come may run where the first ones cannot, as Spark's executors do.
    if cluster.growing and any(
        capacity(need, FreeIndex(cluster, need.eligible, NO_DRAINS), need.eligible) < need.count
        for need in needs
    ):
        needs = _node_fillers(cluster, lacks, cluster.present, bool(floor.millicores))
    return [*needs, *([CountNeed(tuple(of_cluster.items()))] if of_cluster else [])]


def _node_fillers(cluster: Cluster, lacks: Amounts, matching: BitMap, in_millicores: bool) -> list[Need]:
    """The cores are kept in equal grains, each with its part of the memory."""
    grain = _FINE_GRAIN if in_millicores else WHOLE
    grains = lacks.millicores // grain if in_millicores else -(-lacks.millicores // grain)
    gpus, memory = -(-lacks.milligpus // WHOLE), lacks.memory
    node_types = [node_type for node_type in cluster.node_types if node_type.ranks.intersect(matching)]
    most_memory = max((node_type.memory for node_type in node_types), default=0) or memory
    grains = max(grains, gpus, -(-memory // most_memory) if memory else 0)
    for_each_gpu = (
        thousandths(each.full.cores, each.full.core_parts) // grain // each.gpus
        for each in node_types
        if each.gpus
    )
    beside_gpu = max(1, min([grains // (gpus or 1), *for_each_gpu]))
    parts = []
    for count, each, gpu in (gpus, beside_gpu, 1), (grains - gpus * beside_gpu, 1, 0):
        if count:
            unit = plain_unit(each, gpu, memory * each // grains)
            unit = replace(unit, plain=False, cores=0, millicores=each * grain) if in_millicores else unit
            parts.append(Part(unit, count, count))
    for name, count in sorted(lacks.counts.items()):
        if name in cluster.pools.level_of and name not in cluster.node_stocks:
            parts.append(Part(replace(_NO_CORES, millicores=1), 1, 1, ((name, count),), 1))
        else:
            parts.append(Part(replace(_NO_CORES, counts=((name, 1),)), count, count))
    needs = (resolve(cluster, part, matching) for part in parts)
    return [replace(need, roomy=True) for need in needs if isinstance(need, Need)]

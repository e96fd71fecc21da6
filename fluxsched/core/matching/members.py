"""The needs of a gang: equal members placed as one, and stand-ins for the members still to come."""

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.matching.need import AnyNeed, Need, resolve
from fluxsched.core.matching.shape import JobShape
from fluxsched.core.model.amounts import Amounts
from fluxsched.core.model.parts import Part, plain_unit
from fluxsched.core.model.placement import NO_RANKS, NodeShare, Placement
from fluxsched.core.resources.cluster import Cluster
from fluxsched.formats.request import Floor


def mergeable(shape: JobShape) -> Need | None:
    """The shape's one need, if several members of this shape can be placed as one need."""
    return shape.only if shape.only and not shape.only.unit.structured and not shape.only.spread else None


def merged(need: Need, members: int) -> Need:
    return replace(need, count=need.count * members, per_node=need.per_node * members)


def split(cluster: Cluster, need: Need, merged: Placement, members: int) -> list[Placement]:
    """Deal out what was placed for several equal members as one."""
    if need.whole:
        ranks = merged.whole.to_array()
        return [Placement(BitMap(ranks[at : at + need.count]), {}) for at in range(0, len(ranks), need.count)]
    unit = need.unit
    units: list[tuple[int, NodeShare]] = []
    for rank in merged.ranks:
        node_type = cluster.type_of[rank]
        cores, gpus, memory = cluster.share(merged, rank)
        while cores:
            own_cores, own_gpus, _ = node_type.carve((cores, gpus, memory), unit, 1)
            units.append((rank, (own_cores, own_gpus, unit.memory)))
            cores, gpus = cores ^ own_cores, gpus ^ own_gpus
    if need.count == 1:
        return [Placement(NO_RANKS, {rank: share}) for rank, share in units]
    # No node has more units than there are members, so dealing round gives each member distinct nodes.
    distinct = need.per_node == 1
    hands = (
        units[at::members] if distinct else units[at * need.count : (at + 1) * need.count]
        for at in range(members)
    )
    return [cluster.join(Placement(NO_RANKS, {rank: share}) for rank, share in hand) for hand in hands]


def floor_amounts(floor: Floor) -> Amounts:
    return Amounts(1000 * floor.cores, 1000 * floor.gpus, floor.memory)


def fillers(cluster: Cluster, floor: Floor, has: Amounts, matching: BitMap) -> list[AnyNeed]:
    """Needs that stand in for what a gang still lacks of its floor, on nodes as empty as can be had."""
    lacks = floor_amounts(floor).lacking(has)
    cores, gpus, memory = lacks.millicores // 1000, lacks.milligpus // 1000, lacks.memory
    node_types = [node_type for node_type in cluster.node_types if node_type.ranks.intersect(matching)]
    most_memory = max((node_type.memory for node_type in node_types), default=0) or memory
    cores = max(cores, gpus, -(-memory // most_memory) if memory else 0)
    if not cores:
        return []
    beside_gpu = max(
        1,
        min(
            [
                cores // (gpus or 1),
                *(node_type.cores // node_type.gpus for node_type in node_types if node_type.gpus),
            ]
        ),
    )
    wanted = [(gpus, beside_gpu, 1), (cores - gpus * beside_gpu, 1, 0)]
    parts = [
        Part(plain_unit(each, gpu, memory * each // cores), count, count)
        for count, each, gpu in wanted
        if count
    ]
    return [replace(resolve(cluster, part, matching), roomy=True) for part in parts]

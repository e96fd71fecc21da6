"""A part of a request, tied to the nodes of this machine that could ever hold it."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.model.amounts import Amounts
from fluxsched.core.model.parts import Grouped, Part, Unit
from fluxsched.core.resources.cluster import Cluster, union
from fluxsched.core.resources.topology_level import TopologyLevel
from fluxsched.formats.errors import FormatError, quoted


class Need(Struct, eq=False):
    unit: Unit
    count: int
    per_node: int
    eligible: BitMap
    whole: bool  # each unit is a whole node
    least: tuple[int, int, int]  # the cores, GPUs and memory that a unit takes at least
    spread: TopologyLevel | None = None
    roomy: bool = False  # take the emptiest nodes, not the fullest


class GroupedNeed(Struct, eq=False):
    level: TopologyLevel
    count: int
    needs: "list[Need | GroupedNeed]"
    eligible: BitMap


AnyNeed = Need | GroupedNeed


def level_named(cluster: Cluster, name: str) -> TopologyLevel:
    if name not in cluster.level_named:
        known = ", ".join(cluster.level_named) or "none"
        raise FormatError(f"asks for {quoted(name)}, but the machine's levels above the node are: {known}")
    return cluster.level_named[name]


def resolve(
    cluster: Cluster, part: Part | Grouped, matching: BitMap, spread: TopologyLevel | None = None
) -> AnyNeed:
    """`matching` are the nodes that meet the job's constraint."""
    if isinstance(part, Grouped):
        needs = [resolve(cluster, inner, matching) for inner in part.parts]
        level = level_named(cluster, part.level)
        return GroupedNeed(level, part.count, needs, union(need.eligible for need in needs))
    unit = part.unit
    hosts = [
        node_type
        for node_type in cluster.node_types
        if node_type.capacity(node_type.full, unit, 1) and node_type.ranks.intersect(matching)
    ]
    fills = all(
        (node_type.cores, node_type.gpus, node_type.memory) == (unit.cores, unit.gpus, unit.memory)
        for node_type in hosts
    )
    eligible = (
        matching
        if len(hosts) == len(cluster.node_types)
        else matching & union(node_type.ranks for node_type in hosts)
    )
    leasts = [node_type.least(unit) for node_type in hosts] or [(unit.cores, unit.gpus, unit.memory)]
    least = (
        min(each[0] for each in leasts),
        min(each[1] for each in leasts),
        min(each[2] for each in leasts),
    )
    return Need(unit, part.count, part.per_node, eligible, unit.exclusive or fills, least, spread)


def leaves(needs: Iterable[AnyNeed], times: int = 1) -> Iterator[tuple[Need, int]]:
    """Each plain need, with how many of its units are wanted in all."""
    for need in needs:
        if isinstance(need, Need):
            yield need, need.count * times
        else:
            yield from leaves(need.needs, need.count * times)


class Size(Struct, frozen=True):
    """Lower bounds, for comparing counts before a placement is tried."""

    whole: int = 0  # idle nodes
    cores: int = 0
    gpus: int = 0
    memory: int = 0
    node_cores: int = 0  # the smallest unit
    node_gpus: int = 0
    units: int = 0

    @property
    def amounts(self) -> Amounts:
        return Amounts(1000 * self.cores, 1000 * self.gpus, self.memory)


def size_of(needs: Iterable[AnyNeed]) -> Size:
    wanted = list(leaves(needs))
    cores, gpus, memory = (sum(count * need.least[which] for need, count in wanted) for which in range(3))
    node_cores, node_gpus = (min(need.least[which] for need, _ in wanted) for which in range(2))
    whole = sum(count for need, count in wanted if need.whole)
    return Size(whole, cores, gpus, memory, node_cores, node_gpus, sum(count for _, count in wanted))

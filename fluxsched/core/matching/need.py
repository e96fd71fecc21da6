"""A part of a request, tied to the nodes of this cluster that could ever hold it."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.model.amounts import Amounts
from fluxsched.core.model.parts import Grouped, Part, Unit, Wanted
from fluxsched.core.model.placement import NO_RANKS, Placement
from fluxsched.core.resources.cluster import Cluster, union
from fluxsched.core.resources.demand import GpuAsk
from fluxsched.core.resources.node_type import NodeType
from fluxsched.core.resources.topology_level import TopologyLevel
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import bits
from fluxsched.formats.share import WHOLE


class Need(Struct, eq=False):
    unit: Unit
    count: int
    per_node: int
    eligible: BitMap
    whole: bool  # each unit is a whole node
    least: tuple[int, int, int]  # the core ids, GPU ids and memory that a unit takes at least
    spread: TopologyLevel | None = None
    roomy: bool = False  # take the emptiest nodes, not the fullest
    gpu_share: int = WHOLE  # the thousandths of each GPU that it takes at least
    drawn: Wanted = ()  # from the stocks of a unit's group or of the cluster
    drawers: int = 0  # how many of the units draw that
    gpu_ask: GpuAsk | None = None  # what packing learns from


class GroupedNeed(Struct, eq=False):
    level: TopologyLevel
    count: int
    needs: "list[AnyNeed]"
    eligible: BitMap
    gpu_ask: None = None


class CountNeed(Struct, eq=False):
    """So much of the cluster's counts, such as licences, wherever the job runs."""

    wanted: Wanted
    gpu_ask: None = None

    @property
    def eligible(self) -> BitMap:
        return NO_RANKS


AnyNeed = Need | GroupedNeed | CountNeed


def level_named(cluster: Cluster, name: str) -> TopologyLevel:
    if name not in cluster.level_named:
        known = ", ".join(cluster.level_named) or "none"
        raise FormatError(f"asks for {quoted(name)}, but the machine's levels above the node are: {known}")
    return cluster.level_named[name]


def resolve(
    cluster: Cluster, part: Part | Grouped, matching: BitMap, spread: TopologyLevel | None = None
) -> Need | GroupedNeed:
    """`matching` are the nodes that meet the job's constraint."""
    if isinstance(part, Grouped):
        needs: list[AnyNeed] = [resolve(cluster, inner, matching) for inner in part.parts]
        level = level_named(cluster, part.level)
        return GroupedNeed(level, part.count, needs, union(need.eligible for need in needs))
    unit = part.unit
    hosts = [
        node_type
        for node_type in cluster.types_of(matching)
        if node_type.ranks.intersect(matching) and node_type.capacity(node_type.full, unit, 1)
    ]
    if unit.alone and not part.drawn and (whole := _as_whole_nodes(part, hosts)):
        return resolve(cluster, whole, matching, spread)
    fills = unit.plain and all(
        (node_type.cores, node_type.gpus, node_type.memory) == (unit.cores, unit.gpus, unit.memory)
        and not node_type.full.counts
        for node_type in hosts
    )
    eligible = (
        matching
        if len(hosts) == len(cluster.node_types)
        else matching & union(node_type.ranks for node_type in hosts)
    )
    leasts = [node_type.least(unit) for node_type in hosts] or [(unit.cores, unit.gpus, unit.memory)]
    cores, gpus, memory = map(min, zip(*leasts, strict=True))
    whole_nodes = unit.exclusive or (fills and bool(hosts))
    need = Need(unit, part.count, part.per_node, eligible, whole_nodes, (cores, gpus, memory), spread)
    need.drawn, need.drawers = part.drawn, part.drawers
    if unit.shares_gpus and not whole_nodes:
        shares = (each.gpu_share(unit, gpu) for each in hosts for gpu in bits(each.gpu_ids))
        need.gpu_share = min(shares, default=unit.gpu_share or WHOLE)
    if not whole_nodes:
        need.gpu_ask = GpuAsk(unit.gpus, min(need.gpu_share, WHOLE), unit.thousandths_of_cores, unit.memory)
    return need


def _as_whole_nodes(part: Part, hosts: list[NodeType]) -> Part | None:
    """Slots that take their nodes whole are a number of nodes, if every node holds as many of them."""
    rooms = {node_type.capacity(node_type.full, part.unit, part.per_node) for node_type in hosts}
    if len(rooms) != 1:
        return None
    each = rooms.pop()
    unit = replace(part.unit.times(each), exclusive=True, alone=False)
    return Part(unit, -(-part.count // each), 1)


def leaves(needs: Iterable[AnyNeed], times: int = 1) -> Iterator[tuple[Need, int]]:
    """Each plain need, with how many of its units are wanted in all."""
    for need in needs:
        if isinstance(need, Need):
            yield need, need.count * times
        elif isinstance(need, GroupedNeed):
            yield from leaves(need.needs, need.count * times)


def units_on(need: Need, placement: Placement, cluster: Cluster) -> Iterator[tuple[int, int]]:
    """Each node of what was placed for a need, and how many of its units lie there."""
    left = need.count
    for rank in placement.ranks:
        units = cluster.type_of[rank].capacity(
            cluster.share(placement, rank), need.unit, min(left, need.per_node)
        )
        yield rank, units
        left -= units


def pooled_of(needs: Iterable[AnyNeed], times: int = 1) -> Iterator[tuple[str, int]]:
    """What the needs take of stocks that are in no node. A type may come more than once."""
    for need in needs:
        if isinstance(need, GroupedNeed):
            yield from pooled_of(need.needs, need.count * times)
        elif isinstance(need, CountNeed):
            yield from ((name, amount * times) for name, amount in need.wanted)
        elif need.drawn:
            yield from ((name, amount * need.drawers * times) for name, amount in need.drawn)


class Size(Struct, frozen=True):
    """Lower bounds, for comparing counts before a placement is tried."""

    whole: int = 0  # idle nodes
    cores: int = 0  # whole ones: shares are not counted here
    gpus: int = 0
    memory: int = 0
    node_cores: int = 0  # the smallest unit
    node_gpus: int = 0
    units: int = 0
    shared_millicores: int = 0  # beyond `cores`
    shared_milligpus: int = 0
    counts: Wanted = ()  # of nodes, groups and the cluster

    @property
    def amounts(self) -> Amounts:
        millicores = WHOLE * self.cores + self.shared_millicores
        return Amounts(millicores, WHOLE * self.gpus + self.shared_milligpus, self.memory, dict(self.counts))


def size_of(needs: Sequence[AnyNeed]) -> Size:
    whole = cores = gpus = memory = units = millicores = milligpus = 0
    unit_cores, unit_gpus = [], []
    wanted = list(pooled_of(needs))
    for need, count in leaves(needs):
        unit, (own_cores, own_gpus, own_memory) = need.unit, need.least
        if not (unit.plain or need.whole):
            if unit.core_share or unit.millicores:
                own_cores, millicores = 0, millicores + count * unit.thousandths_of_cores
            if need.gpu_share < WHOLE:
                own_gpus, milligpus = 0, milligpus + count * own_gpus * need.gpu_share
        wanted += [(name, count * amount) for name, amount in unit.counts]
        whole, units = whole + count * need.whole, units + count
        cores, gpus, memory = cores + count * own_cores, gpus + count * own_gpus, memory + count * own_memory
        unit_cores.append(own_cores)
        unit_gpus.append(own_gpus)
    counts: dict[str, int] = {}
    for name, amount in sorted(wanted):
        counts[name] = counts.get(name, 0) + amount
    smallest = min(unit_cores, default=0), min(unit_gpus, default=0)
    return Size(whole, cores, gpus, memory, *smallest, units, millicores, milligpus, tuple(counts.items()))

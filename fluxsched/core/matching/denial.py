"""Puts requests into words, and says in numbers why one can never run."""

from collections.abc import Sequence

from pyroaring import BitMap

from fluxsched.core.matching.need import AnyNeed, GroupedNeed, Need, leaves, size_of
from fluxsched.core.matching.packing import capacity
from fluxsched.core.model.parts import Piece, Unit
from fluxsched.core.model.placement import Placement
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.topology_level import TopologyLevel
from fluxsched.formats.errors import counted, quoted
from fluxsched.formats.memory import format_memory

_MOST_PARTS = 3


def amounts(cores: int, gpus: int, memory: int = 0) -> str:
    words = [counted(cores, "core")] if cores else []
    words += [counted(gpus, "GPU")] if gpus else []
    words += [f"{format_memory(memory)} of memory"] if memory else []
    return " and ".join(words) or "nothing"


def _describe_domain(piece: Piece) -> str:
    name = piece.domain if piece.domain.isalnum() and len(piece.domain) < 30 else quoted(piece.domain)
    inside = f" of {amounts(piece.cores, piece.gpus)}" if piece.inner else ""
    return f"{piece.count} {'whole ' * piece.whole}{name}{inside}"


def _describe_unit(unit: Unit) -> str:
    if not unit.structured:
        return amounts(unit.cores, unit.gpus, unit.memory)
    domains = " and ".join(_describe_domain(piece) for piece in unit.pieces if piece.domain)
    return f"{domains} and {amounts(0, 0, unit.memory)}" if unit.memory else domains


def describe(needs: Sequence[AnyNeed]) -> str:
    words = []
    for need in needs[:_MOST_PARTS]:
        if isinstance(need, GroupedNeed):
            words.append(f"{need.count} {need.level.type} with {describe(need.needs)} in each")
            continue
        unit = need.unit
        if unit.exclusive:
            plain = (unit.cores, unit.gpus, unit.memory, unit.structured) == (1, 0, 0, False)
            words.append(
                counted(need.count, "whole node") + ("" if plain else f" with {_describe_unit(unit)}")
            )
        elif need.count == 1:
            words.append(f"{_describe_unit(unit)} on one node")
        else:
            noun = "node" if need.per_node == 1 else "slot"
            words.append(f"{counted(need.count, noun)} with {_describe_unit(unit)} each")
    more = f" and {counted(len(needs) - _MOST_PARTS, 'more part')}" if len(needs) > _MOST_PARTS else ""
    return " plus ".join(words) + more


def explain(
    cluster: Cluster,
    needs: Sequence[AnyNeed],
    matching: BitMap,
    within: TopologyLevel | None,
    constrained: bool,
) -> str:
    """What was asked for and what exists."""
    asked = f"asks for {describe(needs)}" + (f" inside one {within.type}" if within else "")
    if constrained and not matching:
        return f"{asked}, but 0 of the machine's {counted(len(cluster.present), 'node')} meet its constraints"
    nodes = f"the machine's {counted(len(matching), 'node')}"
    if constrained:
        nodes = f"the {len(matching)} of {counted(len(cluster.present), 'node')} meeting its constraints"
    _, cores, gpus = cluster.totals(Placement(matching, {}))
    for need, _ in leaves(needs):
        if matching and not need.eligible:
            return f"{asked}, but {_largest(cluster, need, matching, nodes)}"
        room = capacity(need, FreeIndex(cluster, need.eligible), need.eligible)
        if room < need.count:
            return f"{asked}, but {nodes} ({amounts(cores, gpus)} in all) can hold only {room}"
    levels = [within] if within else [need.level for need in needs if isinstance(need, GroupedNeed)]
    if levels:
        sizes = [len(group & matching) for group in levels[0].ranks[: len(levels[0].names)]]
        largest = counted(max(sizes, default=0), "node")
        return f"{asked}, but the largest {levels[0].type} of {len(sizes)} has {largest} for it"
    size = size_of(needs)
    total = amounts(size.cores, size.gpus)
    return f"{asked} ({total} at least), which cannot lie together on {nodes} ({amounts(cores, gpus)} in all)"


def _largest(cluster: Cluster, need: Need, matching: BitMap, nodes: str) -> str:
    node_types = [node_type for node_type in cluster.node_types if node_type.ranks.intersect(matching)]
    unit = need.unit
    for piece in unit.pieces:
        if (
            piece.domain
            and (most := max(len(node_type.domains.get(piece.domain, ())) for node_type in node_types))
            < piece.count
        ):
            return f"the most {quoted(piece.domain)} on any of {nodes} is {most}"
    if unit.memory and not any(node_type.memory for node_type in node_types):
        return f"0 of {nodes} have a known amount of memory"
    largest = max(
        node_types,
        key=lambda node_type: (
            min(node_type.gpus, unit.gpus),
            min(node_type.cores, unit.cores),
            node_type.memory,
        ),
    )
    has = amounts(largest.cores, largest.gpus, largest.memory if unit.memory else 0)
    return f"the largest of {nodes} has {has}" + (" and 0 GPUs" if unit.gpus and not largest.gpus else "")

"""Puts requests into words, and says in numbers why one can never run."""

import re
from collections import Counter
from collections.abc import Sequence

from pyroaring import BitMap

from fluxsched.core.matching.drawing import by_pools
from fluxsched.core.matching.need import AnyNeed, CountNeed, GroupedNeed, leaves, pooled_of, size_of
from fluxsched.core.matching.packing import capacity
from fluxsched.core.model.parts import Piece, Unit, Wanted
from fluxsched.core.model.placement import Placement
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.resources.drains import NO_DRAINS
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.thresholds import COUNT, measure
from fluxsched.core.resources.topology_level import TopologyLevel
from fluxsched.formats.errors import counted, quoted
from fluxsched.formats.memory import format_memory
from fluxsched.formats.share import WHOLE, format_thousandths

_MOST_PARTS = 3
_MOST_NAMES = 8
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_./-]{1,40}")


def amounts(cores: int, gpus: int, memory: int = 0) -> str:
    words = [counted(cores, "core")] if cores else []
    words += [counted(gpus, "GPU")] if gpus else []
    words += [f"{format_memory(memory)} of memory"] if memory else []
    return " and ".join(words) or "nothing"


def _describe_domain(piece: Piece) -> str:
    inside = f" of {amounts(piece.cores, piece.gpus)}" if piece.inner else ""
    return f"{piece.count} {'whole ' * piece.whole}{_plain(piece.domain)}{inside}"


def stock(name: str, amount: int) -> str:
    return f"{amount} {_plain(name)}"


def _plain(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else quoted(name)


def _stocks(wanted: Wanted) -> list[str]:
    more = [counted(len(wanted) - _MOST_PARTS, "more count")] if len(wanted) > _MOST_PARTS else []
    return [stock(*each) for each in wanted[:_MOST_PARTS]] + more


def cores_of(millicores: int) -> str:
    return f"{format_thousandths(millicores)} {'core' if millicores == WHOLE else 'cores'}"


def share_of(noun: str, count: int, share: str) -> str:
    return f"{share} of a {noun}" if count == 1 else f"{share} of each of {count} {noun}s"


def _describe_unit(unit: Unit) -> str:
    words = []
    if unit.structured:
        words += [_describe_domain(piece) for piece in unit.pieces if piece.domain]
    elif unit.core_share:
        words.append(share_of("core", unit.cores, format_thousandths(unit.core_share)))
    elif unit.thousandths_of_cores:
        words.append(cores_of(unit.thousandths_of_cores))
    if unit.shares_gpus:
        share = format_memory(unit.gpu_memory) if unit.gpu_memory else format_thousandths(unit.gpu_share)
        words.append(share_of("GPU", unit.gpus, share))
    elif unit.gpus and not unit.structured:
        words.append(amounts(0, unit.gpus))
    words += [amounts(0, 0, unit.memory)] if unit.memory else []
    return " and ".join(words + _stocks(unit.counts))


def _describe_need(need: AnyNeed) -> str:
    if isinstance(need, CountNeed):
        return " and ".join(_stocks(need.wanted))
    if isinstance(need, GroupedNeed):
        return f"{need.count} {need.level.type} with {describe(need.needs)} in each"
    unit = need.unit
    if unit.exclusive:
        bare = (unit.cores, unit.gpus, unit.memory, unit.structured, unit.counts) == (1, 0, 0, False, ())
        words = counted(need.count, "whole node") + ("" if bare else f" with {_describe_unit(unit)}")
    elif need.count == 1:
        words = f"{_describe_unit(unit)} on one node"
    else:
        noun = "node" if need.per_node == 1 else "slot"
        words = f"{counted(need.count, noun)} with {_describe_unit(unit)} each"
    if need.drawn:
        times = f"{need.drawers} times " if need.drawers > 1 else ""
        words += f" plus {times}{' and '.join(_stocks(need.drawn))}"
    return words


def describe(needs: Sequence[AnyNeed]) -> str:
    more = f" and {counted(len(needs) - _MOST_PARTS, 'more part')}" if len(needs) > _MOST_PARTS else ""
    return " plus ".join(map(_describe_need, needs[:_MOST_PARTS])) + more


def unsatisfiable(cause: str) -> str:
    """Flux's schedulers deny with this word, and scripts look for it."""
    return f"unsatisfiable: {cause}"


def explain(
    cluster: Cluster,
    needs: Sequence[AnyNeed],
    matching: BitMap,
    within: TopologyLevel | None,
    constrained: bool,
    queue: str = "",
) -> str:
    """What was asked for and what exists."""
    asked = f"asks for {describe(needs)}" + (f" inside one {within.type}" if within else "")
    if lack := _lack_in_pools(cluster, needs):
        return unsatisfiable(f"{asked}, but {lack}")
    every = counted(len(cluster.present), "node")
    in_queue = f" in the queue {quoted(queue)}" if queue else ""
    if (constrained or queue) and not matching:
        terms = [f"are{in_queue}"] * bool(queue) + ["meet its constraints"] * constrained
        return unsatisfiable(f"{asked}, but 0 of the machine's {every} {' and '.join(terms)}")
    nodes = f"the machine's {counted(len(matching), 'node')}"
    if constrained or queue:
        nodes = f"the {len(matching)} of {every}{in_queue}{' meeting its constraints' * constrained}"
    return unsatisfiable(asked + _lack_in_nodes(cluster, needs, matching, within, nodes))


def _lack_in_pools(cluster: Cluster, needs: Sequence[AnyNeed]) -> str:
    pools = cluster.pools
    for name, _ in (each for need in needs if isinstance(need, CountNeed) for each in need.wanted):
        if name in pools.of_cluster:
            continue
        if name in cluster.node_stocks or name in pools.level_of:
            return f"the cluster itself has 0: ask for it as a resource, as in slot/[core;{_plain(name)}=1]"
        known = ", ".join(map(_plain, pools.of_cluster[:_MOST_NAMES])) or "none"
        return f"the cluster has {stock(name, 0)}; its counts are: {known}"
    wanted: Counter[str] = Counter()
    for name, amount in pooled_of(needs):
        wanted[name] += amount
    for need, _ in leaves(needs):
        for name, amount in need.drawn:
            by_pool: Counter[str] = Counter()
            for (pool, kind, _), size in pools.sizes.items():
                by_pool[pool] += size * (kind == name)
            if (level := pools.level_of[name]) and (most := max(by_pool.values())) < amount:
                return f"the most in one {level.type} is {stock(name, most)}"
    for name, amount in wanted.items():
        if amount > (total := pools.totals.get(name, 0)):
            return f"the cluster has {stock(name, total)}" + (
                f", and it needs {amount}" if len(needs) > 2 else ""
            )
    return ""


def _lack_in_nodes(
    cluster: Cluster, needs: Sequence[AnyNeed], matching: BitMap, within: TopologyLevel | None, nodes: str
) -> str:
    _, cores, gpus = cluster.totals(Placement(matching, {}))
    in_all = f"{nodes} ({amounts(cores, gpus)} in all)"
    for need, _ in leaves(needs):
        if matching and not need.eligible:
            return f", but {_largest(cluster, need.unit, matching, nodes)}"
        room = capacity(need, FreeIndex(cluster, need.eligible, NO_DRAINS), need.eligible)
        if room < need.count:
            return f", but {in_all} can hold only {room}"
        if need.drawn:
            empty = FreeIndex(cluster, need.eligible, NO_DRAINS)
            groups = by_pools(need, empty, need.eligible)
            if (
                room := sum(empty.draw(need.drawn, each.min(), need.drawers)[1] for each in groups)
            ) < need.drawers:
                return f", but the pools of its nodes can serve only {room}"
    levels = [within] if within else [need.level for need in needs if isinstance(need, GroupedNeed)]
    if levels:
        sizes = [len(group & matching) for group in levels[0].ranks[: len(levels[0].names)]]
        largest = counted(max(sizes, default=0), "node")
        return f", but the largest {levels[0].type} of {len(sizes)} has {largest} for it"
    size = size_of(needs).amounts
    total = [cores_of(size.millicores)]
    if size.milligpus:
        total.append(f"{format_thousandths(size.milligpus)} {'GPU' if size.milligpus == WHOLE else 'GPUs'}")
    total += _stocks(tuple(size.counts.items()))
    return f" ({' and '.join(total)} at least), which cannot lie together on {in_all}"


def _largest(cluster: Cluster, unit: Unit, matching: BitMap, nodes: str) -> str:
    node_types = [node_type for node_type in cluster.node_types if node_type.ranks.intersect(matching)]
    lacks = [
        (piece.domain, piece.count, max(len(each.domains.get(piece.domain, ())) for each in node_types))
        for piece in unit.pieces
        if piece.domain
    ]
    for name, amount in unit.counts:
        lacks.append((name, amount, max(measure(COUNT + name)(each, each.full) for each in node_types)))
    for name, amount, most in lacks:
        if most < amount:
            return f"the most {quoted(name)} on any of {nodes} is {most}"
    if unit.memory and not any(node_type.memory for node_type in node_types):
        return f"0 of {nodes} have a known amount of memory"
    if (
        unit.gpu_memory
        and (most := max(measure("gpu_memory")(each, each.full) for each in node_types)) < unit.gpu_memory
    ):
        if most:
            return f"the largest GPU of {nodes} has {format_memory(most)}"
        return f"0 of {nodes} have a GPU whose memory is known"
    largest = max(
        node_types,
        key=lambda each: (
            min(each.gpus_for(each.full, unit).bit_count(), unit.gpus),
            min(measure("millicores")(each, each.full), unit.thousandths_of_cores),
            each.memory,
        ),
    )
    words = [cores_of(measure("millicores")(largest, largest.full))]
    if unit.gpus or largest.gpus:
        suitable = largest.gpus_for(largest.full, unit).bit_count()
        words.append(counted(suitable, "GPU") + " of that kind" * (suitable < largest.gpus))
    words += [amounts(0, 0, largest.memory)] if unit.memory and largest.memory else []
    return f"the largest of {nodes} has {' and '.join(words)}"

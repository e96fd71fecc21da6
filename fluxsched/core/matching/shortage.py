"""Says what a waiting job is short of, where that is not simply nodes, cores or whole GPUs."""

from collections import Counter

from pyroaring import BitMap

from fluxsched.core.matching.denial import share_of, stock
from fluxsched.core.matching.need import Need, leaves, pooled_of
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.placement import NO_RANKS, Placement
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.resources.drains import NO_DRAINS
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.thresholds import COUNT
from fluxsched.formats.errors import counted, quoted
from fluxsched.formats.memory import format_memory
from fluxsched.formats.share import format_thousandths
from fluxsched.formats.topology import Device


def shortage(shape: Shape, view: FreeIndex, allowed: BitMap) -> str:
    """Such as "waits for 1 solver: 2 of 2 in use". It is empty for a shape that fits, too."""
    if view.drains and (device := _drained_in_the_way(shape, view, allowed)):
        return _drained_words(view.cluster, device)
    size = shape.size
    if not (size.counts or size.shared_milligpus or size.shared_millicores) or shape.fits(view, allowed):
        return ""
    causes = (_on_nodes(need, view, allowed & need.eligible) for need, _ in leaves(shape.needs))
    return _in_pools(shape, view, allowed) or next(filter(None, causes), "")


def _drained_in_the_way(shape: Shape, view: FreeIndex, allowed: BitMap) -> Device | None:
    """A drained device without which it cannot start now, or cannot start at all."""
    if shape.fits(view, allowed):
        return None
    stalled = shape.never_fits(allowed, view.drains)
    undrained = FreeIndex(view.cluster, allowed, NO_DRAINS) if stalled else view
    with undrained.without_drained(NO_RANKS):
        fit = shape.attempt(undrained, allowed)
    cluster = view.cluster
    wanted = cluster.join(fit or ())
    nearby = (
        each for each in cluster.drained if each.rank is None or cluster.share(wanted, each.rank).core_ids
    )
    return (
        next((each for each in nearby if cluster.common(cluster.locate(each), wanted)), None) if fit else None
    )


def _drained_words(cluster: Cluster, device: Device) -> str:
    name = f"GPU {device.id}" if device.type == "gpu" else f"{quoted(device.type)} {quoted(device.id)}"
    where = "" if device.rank is None else f" of {cluster.hosts.name(device.rank)}"
    reason = f" ({quoted(cluster.drained[device])})" if cluster.drained[device] else ""
    others = (
        f", as {counted(len(cluster.drained) - 1, 'other device')} too" if len(cluster.drained) > 1 else ""
    )
    return f"waits for {name}{where}, which is drained{reason}{others}"


def _in_pools(shape: Shape, view: FreeIndex, allowed: BitMap) -> str:
    pools = view.cluster.pools
    wanted: Counter[str] = Counter()
    for name, amount in pooled_of(shape.needs):
        wanted[name] += amount
    for name, amount in wanted.items():
        total, free = pools.totals.get(name, 0), view.free_in_pools(name)
        if amount > free:
            return f"waits for {stock(name, amount)}: {total - free} of {total} in use"
    for need, _ in leaves(shape.needs):
        nodes = allowed & need.eligible & (view.idle | view.open)
        for name, amount in need.drawn if nodes else ():
            if level := pools.level_of[name]:
                groups = (level.ranks[index].min() for index in level.touched(nodes))
                if sum(view.draw(((name, amount),), rank, need.drawers)[1] for rank in groups) < need.drawers:
                    total = pools.totals[name]
                    in_use = f"{total - view.free_in_pools(name)} of {total} in use"
                    return f"waits for {stock(name, amount)} in a {level.type} that has a free node: {in_use}"
    return ""


def _on_nodes(need: Need, view: FreeIndex, allowed: BitMap) -> str:
    unit, begun = need.unit, view.open & allowed
    if need.whole or not allowed or view.idle.intersect(allowed):
        return ""

    def most(measure: str) -> int:
        values = view.thresholds[measure].values
        return max((values.get(rank, 0) for rank in begun), default=0)

    def none_has(measure: str, amount: int) -> bool:
        return bool(amount) and not view.thresholds[measure].at_least(amount).intersect(begun)

    for name, amount in unit.counts:
        if none_has(COUNT + name, amount):
            nodes = Placement(allowed, {})
            total, free = (
                view.cluster.amounts(each).counts.get(name, 0) for each in (nodes, view.available(nodes))
            )
            return f"waits for {stock(name, amount)} on one node: {total - free} of {total} in use"
    for measure, noun, amount, words in (
        ("gpu_share", "GPU", unit.gpu_share, format_thousandths),
        ("gpu_memory", "GPU", unit.gpu_memory, format_memory),
        ("core_share", "core", unit.core_share, format_thousandths),
    ):
        if none_has(measure, amount):
            wanted = share_of(noun, 1, words(amount))
            return f"waits for {wanted}: the most that is free of one is {words(most(measure))}"
    return ""

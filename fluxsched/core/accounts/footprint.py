"""A job in the resources that quotas name: the least that it will take, and what it really holds."""

from collections.abc import Iterable

from msgspec import Struct

from fluxsched.core.matching.need import leaves
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.amounts import Amounts
from fluxsched.core.model.placement import NO_RANKS, NOTHING, Placement
from fluxsched.core.model.teams import CORES, COUNT, GPUS, MEMORY, MODEL, NODES
from fluxsched.core.resources.cluster import Cluster


class Footprint(Struct, gc=False):
    """Never changed once made. It leaves out the resources of which it has none."""

    amounts: dict[str, int]
    placement: Placement = NOTHING  # unknown while the job waits
    whole_nodes: int = 0  # while it waits: the nodes that it cannot share with its account's other jobs


def _named(amounts: Amounts, nodes: int) -> dict[str, int]:
    named = {NODES: nodes, CORES: amounts.millicores, GPUS: amounts.milligpus, MEMORY: amounts.memory}
    for name, amount in amounts.counts.items():
        named[COUNT + name] = amount
    return {resource: amount for resource, amount in named.items() if amount}


def held_by(cluster: Cluster, placement: Placement, models: Iterable[str]) -> Footprint:
    named = _named(cluster.amounts(placement), len(placement.whole) + len(placement.shares))
    for model in models if GPUS in named else ():
        part = placement.on(cluster.properties.get(model, NO_RANKS))
        if gpus := cluster.amounts(part).milligpus:
            named[MODEL + model] = gpus
    return Footprint(named, placement)


def least_of(shape: Shape, models: Iterable[str]) -> Footprint:
    """A job is known to take a model's GPUs only if it can run nowhere else."""
    size, cluster = shape.size, shape.cluster
    named = _named(size.amounts, max(size.whole, _fewest_nodes(shape)))
    for model in models if GPUS in named else ():
        if shape.eligible & cluster.with_gpus <= cluster.properties.get(model, NO_RANKS):
            named[MODEL + model] = named[GPUS]
    return Footprint(named, whole_nodes=size.whole)


def _fewest_nodes(shape: Shape) -> int:
    cluster, amounts = shape.cluster, shape.size.amounts
    return max(
        -(-amounts.millicores // (1000 * cluster.most_cores or 1)),
        -(-amounts.milligpus // (1000 * cluster.most_gpus or 1)),
        *(-(-need.count // max(1, need.per_node)) for need, _ in leaves(shape.needs)),
    )

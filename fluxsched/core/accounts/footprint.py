"""A job in the resources that quotas name: the least that it will take, and what it really holds."""

from collections.abc import Iterable

from msgspec import Struct, field

from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.amounts import Amounts
from fluxsched.core.model.placement import NO_RANKS, NOTHING, Placement
from fluxsched.core.model.teams import CORES, COUNT, GPUS, MEMORY, MODEL, NODES
from fluxsched.core.resources.cluster import Cluster


class Footprint(Struct, gc=False):
    """Never changed once made. It leaves out the resources of which it has none."""

    amounts: dict[str, int]
    placement: Placement = field(default_factory=lambda: NOTHING)  # unknown while the job waits
    whole_nodes: int = 0  # while it waits: the nodes that it cannot share with its account's other jobs


def named(amounts: Amounts, nodes: int) -> dict[str, int]:
    figures = {NODES: nodes, CORES: amounts.millicores, GPUS: amounts.milligpus, MEMORY: amounts.memory}
    for name, amount in amounts.counts.items():
        figures[COUNT + name] = amount
    return {resource: amount for resource, amount in figures.items() if amount}


def held_by(cluster: Cluster, placement: Placement, models: Iterable[str]) -> Footprint:
    figures = named(cluster.amounts(placement), len(placement.whole) + len(placement.shares))
    for model in models if GPUS in figures else ():
        part = placement.on(cluster.properties.get(model, NO_RANKS))
        if gpus := cluster.amounts(part).milligpus:
            figures[MODEL + model] = gpus
    return Footprint(figures, placement)


def without_cores(footprint: Footprint) -> Footprint:
    """Of a job that is paused."""
    amounts = {resource: amount for resource, amount in footprint.amounts.items() if resource != CORES}
    return Footprint(amounts, footprint.placement)


def least_of(shape: Shape, models: Iterable[str]) -> Footprint:
    """A job is known to take a model's GPUs only if it can run nowhere else."""
    size, cluster = shape.size, shape.cluster
    figures = named(size.amounts, max(size.whole, _fewest_nodes(shape)))
    for model in models if GPUS in figures else ():
        if shape.eligible & cluster.with_gpus <= cluster.properties.get(model, NO_RANKS):
            figures[MODEL + model] = figures[GPUS]
    return Footprint(figures, whole_nodes=size.whole)


def _fewest_nodes(shape: Shape) -> int:
    cluster, amounts = shape.cluster, shape.size.amounts
    return max(
        -(-amounts.millicores // (1000 * cluster.most_cores or 1)),
        -(-amounts.milligpus // (1000 * cluster.most_gpus or 1)),
        -(-shape.only.count // max(1, shape.only.per_node)) if shape.only else 1,
    )

"""The nodes that meet a job's constraints, and where GPUs of one node differ, the GPUs that do."""

from collections import ChainMap
from collections.abc import Mapping, Sequence

from pyroaring import BitMap

from fluxsched.core.model.parts import GpuFilter, GpuProperties
from fluxsched.core.model.placement import NO_RANKS
from fluxsched.core.resources.cluster import Cluster
from fluxsched.formats.constraint import Constraint
from fluxsched.formats.idset import bits


def select(cluster: Cluster, constraints: Sequence[Constraint], for_gpus: bool) -> tuple[BitMap, GpuFilter]:
    """A property that only some GPUs of a node have, such as a MIG profile, is judged for each GPU."""

    def meeting(ranks: BitMap, properties: Mapping[str, BitMap]) -> BitMap:
        for constraint in constraints:
            ranks = constraint.select(ranks, properties, cluster.hosts)
        return ranks

    matching = meeting(cluster.present, cluster.properties)
    if not (for_gpus and cluster.gpu_properties):
        return matching, ()
    terms = (term for constraint in constraints for term in constraint.walk())
    named = cluster.gpu_properties.intersection(
        name.removeprefix("^") for term in terms for name in term.values
    )
    masks: dict[GpuProperties, int] = {}
    for node_type in cluster.node_types:
        if not (of_gpus := {name: mask for name, mask in node_type.layout.gpu_properties if name in named}):
            continue
        ranks, key = node_type.ranks & cluster.present, node_type.layout.gpu_properties
        matching = matching - ranks
        met: dict[tuple[int, ...], BitMap] = {}  # by which of the properties a GPU has
        for gpu in bits(node_type.gpu_ids):
            if (has := tuple(mask >> gpu & 1 for mask in of_gpus.values())) not in met:
                own = {name: ranks if mask >> gpu & 1 else NO_RANKS for name, mask in of_gpus.items()}
                met[has] = meeting(ranks, ChainMap(own, cluster.properties))
                matching |= met[has]
            masks[key] = masks.get(key, 0) | bool(met[has]) << gpu
    return matching, tuple(masks.items())

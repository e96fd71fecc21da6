"""Turns placements into R."""

from fluxsched.core import Cluster, Placement
from fluxsched.formats.extras import write_extras
from fluxsched.formats.idset import format_idset, format_mask, format_runs, runs, sorted_runs
from fluxsched.formats.resource_set import Children, Execution, R, RLite, write_entries
from fluxsched.formats.scheduling import SchedulingKey


def write_r(
    cluster: Cluster,
    placement: Placement,
    start: float = 0.0,
    expiration: float = 0.0,
    scheduling: SchedulingKey | None = None,
    local_properties: bool = False,
) -> R:
    """`local_properties` is for an R that is no job's. Those begin with `+`, and describe this instance."""
    whole, shares = placement.whole, placement.shares
    if whole and not shares and len(cluster.node_types) == 1:
        spans = runs(whole)
        cores, gpus = cluster.node_types[0].core_ids, cluster.node_types[0].gpu_ids
        lite = [RLite(format_runs(spans), Children(format_mask(cores), format_mask(gpus)))]
    elif whole or not all(share.cores for share in shares.values()):
        spans = runs(placement.ranks)
        lite = write_entries(cluster.entries(placement))
    else:
        ranks = sorted(shares)
        spans = sorted_runs(ranks)
        by_ids: dict[tuple[int, int], list[int]] = {}
        for rank in ranks:
            share = shares[rank]
            by_ids.setdefault((share.core_ids, share.gpu_ids), []).append(rank)
        lite = [
            RLite(format_runs(sorted_runs(alike)), Children(format_mask(cores), format_mask(gpus)))
            for (cores, gpus), alike in by_ids.items()
        ]
    nodelist = [cluster.hosts.hostlist_of_runs(spans)] if spans else []
    execution = Execution(lite, nodelist, start, expiration, placement.slots or None)
    if cluster.properties:
        held = placement.ranks
        execution.properties = {
            name: format_idset(having & held)
            for name, having in cluster.properties.items()
            if having.intersect(held) and (local_properties or not name.startswith("+"))
        } or None
    if extras := None if local_properties else cluster.extras(placement):
        execution.fluxsched = write_extras(extras, lambda rank: cluster.type_of[rank].layout)
    if scheduling is None or scheduling.match_format == "rv1_nosched":
        return R(1, execution)
    return R(1, execution, scheduling.part(cluster.entries(placement), extras))

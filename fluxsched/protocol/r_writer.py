"""Turns placements into R."""

from fluxsched.core import Cluster, Placement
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
    """Properties that begin with `+` describe this instance, so RFC 20 keeps them out of a job's R."""
    whole, shares = placement.whole, placement.shares
    if whole and not shares and len(cluster.node_types) == 1:
        spans = runs(whole)
        cores, gpus = cluster.node_types[0].core_ids, cluster.node_types[0].gpu_ids
        lite = [RLite(format_runs(spans), Children(format_mask(cores), format_mask(gpus)))]
    elif whole:
        spans = runs(placement.ranks)
        lite = write_entries(cluster.entries(placement))
    else:
        ranks = sorted(shares)
        spans = sorted_runs(ranks)
        by_ids: dict[tuple[int, int], list[int]] = {}
        for rank in ranks:
            by_ids.setdefault(shares[rank][:2], []).append(rank)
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
    if scheduling is None or scheduling.match_format == "rv1_nosched":
        return R(1, execution)
    return R(1, execution, scheduling.part(cluster.entries(placement)))

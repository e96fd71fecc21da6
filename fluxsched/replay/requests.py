"""Requests from the totals that logs have."""

import math
from functools import lru_cache
from typing import Any

from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.jobspec_builder import build_resources
from fluxsched.formats.request import Request

GPUS_IN_A_NODE = 8  # where a trace does not say

Counts = tuple[tuple[str, int], ...]


@lru_cache(maxsize=2**16)
def request_for(
    nodes: int,
    cores: int,
    gpus: int,
    *,
    workers: int = 0,
    memory: int = 0,
    gpu_share: float = 1.0,
    millicores: int = 0,
    models: tuple[str, ...] = (),
    counts: Counts = (),
    node_counts: Counts = (),
) -> Request | None:
    """None if no total is positive. Any of the GPU `models` will do. `counts` are the cluster's.

    `millicores` is each worker's exact part of the `cores`.
    """
    nodes, cores, gpus = max(nodes, 0), max(cores, 0), max(gpus, 0)
    if not (nodes or cores or gpus):
        return None
    sched: dict[str, Any] = {"counts": dict(counts)} if counts else {}
    sched |= {"millicores": millicores} if millicores else {}
    system: dict[str, Any] = {"sched": sched | ({"gpu_share": gpu_share} if gpus and gpu_share < 1 else {})}
    if models:
        system["constraints"] = {"or": [{"properties": [model]} for model in models]}
    resources = resources_for(nodes, cores, gpus, workers, max(memory, 0), node_counts)
    return parse_jobspec({"resources": resources, "attributes": {"system": system}}).request


def resources_for(
    nodes: int, cores: int, gpus: int, workers: int = 0, memory: int = 0, node_counts: Counts = ()
) -> list[dict[str, Any]]:
    """A log does not say how uneven totals were divided, so these resources fit where the job ran.

    Nodes alone are whole. `workers` are equal parts, each on one node. `memory` is in MiB.
    """
    whole = not cores and not gpus
    if workers > 0 and not (cores % workers or gpus % workers):
        nodes, slots = 0 if not nodes or workers % nodes else nodes, workers
    elif nodes and not gpus % nodes and (gpus or not cores % nodes):
        slots = nodes
    else:
        slots = math.gcd(cores, gpus) if 0 < cores < gpus else gpus or cores
        if gpus and (nodes or gpus // slots > GPUS_IN_A_NODE):
            slots = gpus
        nodes = 0
    resources = build_resources(
        nodes, slots, cores // slots or 1, gpus // slots, memory // slots, whole and bool(nodes)
    )
    slot = resources[0]["with"][0] if nodes else resources[0]
    slot["with"] += [{"type": name, "count": total // slots} for name, total in node_counts if total >= slots]
    return resources

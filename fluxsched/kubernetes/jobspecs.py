"""A pod as an RFC 14 jobspec."""

from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from fluxsched.formats.jobspec_builder import build_resources
from fluxsched.kubernetes.sizes import Quantities, Size


class Wish(Struct, frozen=True, gc=False):
    """All that the scheduler is told of a pod but its id and age. Pods of one template have equal ones."""

    requests: Quantities
    priority: int
    deadline: int
    preemptible: bool
    preempts: bool = True
    locks: tuple[str, ...] = ()
    team: str = ""
    gang: bytes = b""  # as JSON
    node_set: str = ""
    avoided: str = ""  # an idset


@lru_cache(4096)
def shared(wish: Wish) -> Wish:
    return wish


@lru_cache(4096)
def write_jobspec(wish: Wish) -> Raw:
    size = Size.of(wish.requests)
    resources = build_resources(gpus=size.gpus, memory=size.memory)
    counts = (*size.counts, *((name, 1) for name in wish.locks))
    resources[0]["with"] += [{"type": name, "count": amount} for name, amount in counts]
    sched: dict[str, Any] = {"millicores": size.millicores, "preempts": wish.preempts, "team": wish.team}
    if wish.gang:
        sched["gang"] = Raw(wish.gang)
    system: dict[str, Any] = {"duration": wish.deadline, "sched": sched}
    if wish.preemptible:
        system["preemptible-after"] = 0
    if wish.node_set:
        system["constraints"] = {"properties": [wish.node_set]}
        if wish.avoided:
            system["constraints"]["not"] = [{"ranks": [wish.avoided]}]
    return Raw(msgspec.json.encode({"version": 1, "resources": resources, "attributes": {"system": system}}))

"""Machines for traces that come without one."""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core import Inventory, union
from fluxsched.formats.errors import FormatError, counted
from fluxsched.formats.hostlist import MAX_HOSTS, HostMap
from fluxsched.formats.request import Vertex
from fluxsched.formats.resource_set import Entry, ResourceSet
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.formats.topology import Topology
from fluxsched.replay.requests import GPUS_IN_A_NODE
from fluxsched.replay.trace import Job, Trace

_LOAD = 0.8
_MOST_IN_A_NODE = 4096
_REMEDY = "describe the machine with --resources"


class _Need(NamedTuple):
    nodes: int = 0
    cores: int = 0
    gpus: float = 0
    node_cores: int = 0  # the most that must be in one node
    node_gpus: int = 0
    whole: bool = False


def uniform(nodes: int, cores: int, gpus: int = 0) -> Inventory:
    if nodes > MAX_HOSTS:
        raise FormatError(f"a machine has at most {MAX_HOSTS:,} nodes, not {nodes:,}: {_REMEDY}")
    ranks = BitMap(range(nodes))
    entry = Entry(ranks, (1 << cores) - 1, (1 << gpus) - 1)
    return Inventory([entry], f"node[0-{nodes - 1}]", {}, ranks.copy())


def totals(entries: list[Entry]) -> tuple[int, int, int]:
    """Nodes, cores and GPUs."""
    return (
        sum(len(entry.ranks) for entry in entries),
        sum(len(entry.ranks) * entry.cores.bit_count() for entry in entries),
        sum(len(entry.ranks) * entry.gpus.bit_count() for entry in entries),
    )


def has_memory(inventory: Inventory | None) -> bool:
    """Whether jobs can ask for memory on this machine."""
    return bool(inventory and any(layout.memory for _, layout in inventory.topology.layouts))


def count_names(inventory: Inventory | None) -> tuple[set[str], set[str]]:
    """The counts that the whole cluster has, and those that nodes or groups of nodes have."""
    topology = inventory.topology if inventory else Topology()
    local = [layout.stocks for _, layout in topology.layouts]
    local += [stocks for level in topology.levels for stocks in level.stocks.values()]
    return {each.type for each in topology.stocks}, {each.type for stocks in local for each in stocks}


def inventory_of(resources: ResourceSet, notes: list[str]) -> Inventory:
    """The machine for a replay, whose clock has nothing to do with the times in an R."""
    try:
        key = read_scheduling(resources)
    except FormatError as fault:  # the daemon goes on too
        notes.append(f"Replayed without the machine's topology: {fault}.")
        key = None
    return replace(Inventory.of(resources, topology=key.topology if key else None), expiration=0.0)


def resources_of(inventory: Inventory) -> ResourceSet:
    ranks = union(entry.ranks for entry in inventory.entries)
    return ResourceSet(inventory.entries, ranks, HostMap(ranks, [inventory.nodelist]), inventory.properties)


def describe(inventory: Inventory) -> str:
    nodes, cores, gpus = totals(inventory.entries)
    return f"{counted(nodes, 'node')}, {counted(cores, 'core')}" + (f", {counted(gpus, 'GPU')}" * bool(gpus))


def time_to_serve(jobs: Iterable[Job], inventory: Inventory) -> float:
    """About how long these jobs keep the whole machine busy."""
    nodes, cores, gpus = (max(total, 1) for total in totals(inventory.entries))
    needs = ((job.run, _need(job.ask.request.resources)) for job in jobs)
    return sum(run * min(_width(need, cores / nodes, gpus / nodes) / nodes, 1) for run, need in needs)


def choose(trace: Trace) -> Inventory:
    """Equal nodes that hold any job: as many as were once busy, or else enough for a high load."""
    jobs = trace.jobs
    needs = {request: _need(request.resources) for request in {job.ask.request for job in jobs}}
    cores, gpus = _node_size(list(needs.values()))
    for request, need in needs.items():
        if request.gpu_share:
            needs[request] = need._replace(gpus=need.gpus * request.gpu_share / 1000)
    widths = {request: _width(need, cores, gpus) for request, need in needs.items()}
    largest = max(
        max(widths[job.ask.request], needs[job.ask.request].nodes) * (job.ask.gang.min if job.ask.gang else 1)
        for job in jobs
    )
    began = [job.submit if job.started is None else job.started for job in jobs]
    changes = [(time, widths[job.ask.request]) for time, job in zip(began, jobs, strict=True)]
    changes += [(time + job.run, -width) for (time, width), job in zip(changes, jobs, strict=True)]
    nodes = max(accumulate(width for _, width in sorted(changes)))
    basis = "the most that the trace has running at once"
    stragglers = len(jobs) // 20  # a few early or late jobs would make the load seem low
    most = jobs[stragglers : len(jobs) - stragglers]
    if any(job.started is None for job in jobs) and (span := most[-1].submit - most[0].submit):
        loaded = sum(widths[job.ask.request] * job.run for job in most) / span / _LOAD
        if loaded < nodes:
            nodes, basis = loaded, f"a load of {_LOAD:.0%}"
    if largest > nodes:
        nodes, basis = largest, "the largest job"
    trace.notes.append(f"The trace names no machine, so this one is sized for {basis}; --resources sets it.")
    return uniform(math.ceil(round(nodes, 6)), cores, gpus)


def _node_size(needs: list[_Need]) -> tuple[int, int]:
    gpus = max(need.node_gpus for need in needs)
    if any(need.gpus and not need.nodes for need in needs):
        gpus = max(gpus, GPUS_IN_A_NODE)
    beside_gpus = [int(need.cores * gpus // need.gpus) for need in needs if need.gpus and not need.nodes]
    cores = max(1, *(need.node_cores for need in needs), *beside_gpus)
    if max(cores, gpus) > _MOST_IN_A_NODE:
        raise FormatError(f"a job needs more than {_MOST_IN_A_NODE} cores or GPUs in one node: {_REMEDY}")
    return cores, gpus


def _width(need: _Need, cores: float, gpus: float) -> float:
    """How many nodes' worth the job takes."""
    return max(need.nodes * need.whole, need.cores / cores, need.gpus / (gpus or 1))


def _need(vertices: Iterable[Vertex]) -> _Need:
    nodes, cores, gpus, node_cores, node_gpus, whole = _Need()
    for vertex in vertices:
        count, inner = vertex.count.min, _need(vertex.children)
        if vertex.type == "node":
            inner = _Need(1, inner.cores, inner.gpus, inner.cores, int(inner.gpus), vertex.whole)
        elif vertex.type == "core":
            inner = _Need(cores=1, node_cores=count)
        elif vertex.type == "gpu":
            inner = _Need(gpus=1, node_gpus=count)
        nodes += count * inner.nodes
        cores += count * inner.cores
        gpus += count * inner.gpus
        node_cores, node_gpus = max(node_cores, inner.node_cores), max(node_gpus, inner.node_gpus)
        whole |= inner.whole
    return _Need(nodes, cores, gpus, node_cores, node_gpus, whole)

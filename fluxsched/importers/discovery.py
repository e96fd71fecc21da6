"""Finds a node's hardware: this host's, or that in files which hardware tools wrote."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from pyroaring import BitMap

from fluxsched.formats.errors import FluxschedError, FormatError
from fluxsched.formats.hostlist import HostMap, parse_hostlist
from fluxsched.formats.idset import bits, parse_mask
from fluxsched.formats.resource_set import Entry, R, ResourceSet
from fluxsched.formats.scheduling.treepool import write_treepool
from fluxsched.formats.topology import Topology
from fluxsched.importers.devices.interface import Device, DevicePlugin
from fluxsched.importers.devices.registry import blaming, load_plugins
from fluxsched.importers.host import Host
from fluxsched.importers.node import Gpus, Node
from fluxsched.importers.sources import read_node


def discover(source: Path | None = None) -> ResourceSet:
    """This host, or the node that `source` describes, as rank 0."""
    return resources_of(find_node([source] if source else []))


def find_node(sources: Sequence[Path | BinaryIO]) -> Node:
    """The node that these sources describe together; with none, this host."""
    if not sources:
        node = Host().node()
        node.gpus = _local_gpus(load_plugins())
        return node
    node = Node()
    for source in sources:
        node.merge(read_node(source))
    return node


def resources_of(node: Node, hosts: str = "") -> ResourceSet:
    """An R of one such node, or of one for each of `hosts`. Where no cores are known it has one a GPU."""
    if not node.cores:
        node = node.with_cores((1 << max(node.gpu_mask.bit_count(), 1)) - 1)
    hosts = hosts or re.sub(r"[^A-Za-z0-9._-]", "-", node.name) or "node0"
    ranks = BitMap(range(sum(run.size for run in parse_hostlist(hosts))))
    if not ranks:
        raise FormatError("the list of hosts is empty")
    entries = [Entry(ranks, node.cores, node.gpu_mask)]
    return ResourceSet(
        entries,
        ranks,
        HostMap(ranks, [hosts]),
        {name: ranks.copy() for name in node.properties()},
        scheduling=write_treepool(entries, Topology([(ranks, node.layout())])),
    )


def _local_gpus(plugins: Mapping[str, DevicePlugin]) -> dict[str, Gpus]:
    found: dict[str, Gpus] = {}
    for vendor, plugin in plugins.items():
        with blaming(vendor):
            for device in plugin.devices():
                found.setdefault(vendor, Gpus()).add(device)
            if vendor in found:
                found[vendor].links = list(plugin.links())
    return found


def cpus_of_cores(cores: Iterable[int]) -> set[int]:
    """The operating system's CPU numbers, for `os.sched_setaffinity`, of these core ids of this host."""
    return Host().cpus(cores)


def job_environment(r: R, environ: Mapping[str, str], warn: Callable[[str], None] = print) -> dict[str, str]:
    """The variables to lay over `environ`, so that a process keeps to what this R holds of this host."""
    return gpu_environment(bits(parse_mask(r.execution.R_lite[0].children.gpu)))


def gpu_environment(gpus: Iterable[int]) -> dict[str, str]:
    """The variables that show a process these GPU ids of this host, and hide all the others.

    Where no GPU can be found, a resource file must have declared them, and every vendor is given the ids.
    """
    wanted = sorted(gpus)
    plugins = load_plugins()
    node = Node(gpus=_local_gpus(plugins))
    by_id = {gpu: key for key, gpu in node.gpu_ids().items()}
    if by_id and (missing := [gpu for gpu in wanted if gpu not in by_id]):
        raise FluxschedError(
            f"this host has no GPU {missing[0]}: compare `fluxsched discover` with the daemon's"
        )
    environment: dict[str, str] = {}
    for vendor, plugin in plugins.items():
        with blaming(vendor):
            if not by_id:
                environment |= plugin.environment([Device(index=gpu) for gpu in wanted])
            elif vendor in node.gpus:
                indexes = [by_id[gpu][1] for gpu in wanted if by_id[gpu][0] == vendor]
                environment |= plugin.environment([node.gpus[vendor].devices[index] for index in indexes])
    return environment

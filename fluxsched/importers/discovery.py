"""Finds a node's hardware: this host's, or that in files which hardware tools wrote."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import structlog
from pyroaring import BitMap

from fluxsched.formats.errors import FluxschedError, FormatError, counted, quoted
from fluxsched.formats.hostlist import HostMap, parse_hostlist
from fluxsched.formats.resource_set import Entry, ResourceSet
from fluxsched.formats.scheduling.treepool import write_treepool
from fluxsched.formats.topology import Topology
from fluxsched.importers.devices.registry import load_vendors
from fluxsched.importers.gpus import Gpus
from fluxsched.importers.host import Host
from fluxsched.importers.node import Node
from fluxsched.importers.sources import read_node

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def discover(source: Path | None = None) -> ResourceSet:
    """This host, or the node that `source` describes, as rank 0."""
    node = find_node([source] if source else [])
    for warning in node.warnings():
        structlog.get_logger().warning(warning)
    return resources_of(node)


def find_node(sources: Sequence[Path | BinaryIO]) -> Node:
    """The node that these sources describe together; with none, this host."""
    if not sources:
        return _this_host()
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


def _this_host() -> Node:
    """A vendor that fails costs its own devices, and nothing else."""
    node = Host().node()
    node.architecture = _ARCHITECTURES.get(machine := os.uname().machine, machine)
    for name, vendor in load_vendors().items():
        try:
            gpus = vendor.find()
            gpus.hidden = vendor.hidden(gpus, os.environ)
        except FluxschedError as fault:
            gpus = Gpus(warnings=[f"no {name} devices are offered: {fault}"])
        for variable in sorted(set(gpus.hidden.values())):
            lost = counted(list(gpus.hidden.values()).count(variable), f"{name} GPU")
            gpus.warnings.append(f"{variable} is {quoted(os.environ[variable])}, which leaves out {lost}")
        node.gpus[name] = gpus
    return node

"""The file of `--resources`: RFC 20 JSON, or a short TOML description of groups of nodes."""

import re
import tomllib
from itertools import combinations
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from pyroaring import BitMap

from fluxsched.formats.constraint import check_property_name
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.hostlist import MAX_HOSTS, HostMap, expand_hostlist, parse_hostlist
from fluxsched.formats.idset import MAX_UNIT_ID, bits, parse_mask
from fluxsched.formats.invisible import invisible_cause
from fluxsched.formats.memory import parse_memory
from fluxsched.formats.resource_set import Entry, ResourceSet, merge_entries, parse_resource_set
from fluxsched.formats.scheduling import condense
from fluxsched.formats.scheduling.fitting import merge_layouts
from fluxsched.formats.scheduling.treepool import write_treepool
from fluxsched.formats.text import name_of, read_text
from fluxsched.formats.topology import Layout, Topology
from fluxsched.importers.counts import Counts, LevelCounts, check_scopes, read_counts, with_level_counts
from fluxsched.importers.device import Device, DeviceLink
from fluxsched.importers.gpus import MAX_GPUS, Gpus, mig_instance
from fluxsched.importers.levels import Levels, read_levels, smallest_first
from fluxsched.importers.link_weights import fabric
from fluxsched.importers.node import Node, Numa

VERSION = 1
MAX_JSON = 2**29  # a graph in Fluxion's form has a vertex for every core
MAX_TOML = 2**22

_Domains = Annotated[int, Meta(ge=0, le=1024)]
_FABRICS = {"nvidia": "nvlink", "amd": "xgmi"}


class _Group(Struct, forbid_unknown_fields=True):
    hosts: str
    cores: Annotated[int, Meta(ge=1, le=MAX_UNIT_ID + 1)]
    gpus: Annotated[int, Meta(ge=0, le=MAX_GPUS)] = 0
    memory: str | int | float = 0
    sockets: _Domains = 0
    numa: _Domains = 0  # in the whole node
    gpu_vendor: str = ""
    gpu_model: str = ""
    gpu_memory: str | int | float = 0  # of each
    gpu_links: list[str] = []  # sets that a fabric joins
    mig: dict[int, list[str]] = {}  # the profiles of the instances of each card that is split
    properties: list[str] = []
    counts: Counts = {}


class _Cluster(Struct, forbid_unknown_fields=True):
    nodes: Annotated[list[_Group], Meta(min_length=1)]
    version: Literal[1] = 1
    levels: Levels = {}
    level_counts: LevelCounts = {}
    counts: Counts = {}


def load_resources(path: Path) -> ResourceSet:
    text = read_text(path, MAX_JSON)
    try:
        resources = parse_resources(text)
        if not resources.ranks:
            raise FormatError("it has no nodes")
    except FormatError as fault:
        raise FormatError(f"{name_of(path)}: {fault}") from None
    return resources


def parse_resources(text: str) -> ResourceSet:
    if not (first := re.search(r"\S", text)):
        raise FormatError("it is empty")
    try:
        resources = parse_resource_set(text) if first[0] == "{" else _parse_toml(text)
    except FormatError as fault:
        raise FormatError(f"{fault}{invisible_cause(fault, text)}") from None
    condense(resources)
    return resources


def _parse_toml(text: str) -> ResourceSet:
    if len(text) > MAX_TOML:
        raise FormatError(f"a cluster file has at most {MAX_TOML:,} characters")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as fault:
        raise FormatError(f"it is neither RFC 20 JSON nor TOML ({fault})") from None
    if isinstance(version := table.get("version"), int) and version > VERSION:
        raise FormatError(f"its version is {quoted(version)}, newer than {VERSION}: upgrade fluxsched")
    try:
        return _build(msgspec.convert(table, _Cluster, str_keys=True))
    except msgspec.ValidationError as fault:
        raise FormatError(f"bad cluster file: {fault}") from None


def _build(cluster: _Cluster) -> ResourceSet:
    entries: list[Entry] = []
    layouts: list[tuple[BitMap, Layout]] = []
    properties: dict[str, BitMap] = {}
    size = 0
    for group in cluster.nodes:
        count = sum(run.size for run in parse_hostlist(group.hosts))
        if not count or size + count > MAX_HOSTS:
            raise FormatError(f"each group of nodes needs hosts, and all together at most {MAX_HOSTS:,}")
        ranks = BitMap(range(size, size := size + count))
        try:
            node = _node(group)
            for name in (*group.properties, *node.properties()):
                check_property_name(name)
                properties.setdefault(name, BitMap()).update(ranks)
        except FormatError as fault:
            raise FormatError(f"in the nodes {quoted(group.hosts)}: {fault}") from None
        entries.append(Entry(ranks, node.cores, node.gpu_mask))
        layouts.append((ranks, node.layout()))
    ranks = BitMap(range(size))
    hosts = HostMap(ranks, [group.hosts for group in cluster.nodes])
    resources = ResourceSet(merge_entries(entries), ranks, hosts, properties)
    _check_hosts(cluster)
    levels = smallest_first(with_level_counts(read_levels(cluster.levels, resources), cluster.level_counts))
    topology = Topology(merge_layouts(layouts), levels, stocks=read_counts(cluster.counts))
    check_scopes(topology)
    if topology != Topology():
        resources.scheduling = write_treepool(resources.entries, topology)
    return resources


def _check_hosts(cluster: _Cluster) -> None:
    known: set[str] = set()
    for group in cluster.nodes:
        for name in expand_hostlist(group.hosts):
            if name in known:
                raise FormatError(f"the host {name} is listed twice")
            known.add(name)
    for kind, groups in cluster.levels.items():
        for hosts in () if isinstance(groups, int) else groups.values():
            if unknown := set(expand_hostlist(hosts)) - known:
                raise FormatError(
                    f"the level {quoted(kind)} has {min(unknown)}, which no group of nodes lists"
                )


def _node(group: _Group) -> Node:
    """Cores, GPUs and memory are dealt out in order, evenly, to the sockets and NUMA domains."""
    node = Node(
        cores=(1 << group.cores) - 1, memory=parse_memory(group.memory), counts=read_counts(group.counts)
    )
    node.sockets = _divide(group.cores, group.sockets, "sockets")
    numas = _divide(group.cores, group.numa, "NUMA domains")
    if group.sockets and group.numa % group.sockets:
        raise FormatError(
            f"numa counts the whole node's domains, so it must be a multiple of {group.sockets}"
        )
    node.numas = {number: Numa(cores, node.memory // len(numas)) for number, cores in enumerate(numas)}
    if not group.gpus and (group.gpu_vendor or group.gpu_model or group.gpu_memory):
        raise FormatError("it names a kind of GPU, but `gpus` does not say how many")
    gpus = node.gpus[group.gpu_vendor] = Gpus()
    places = numas or node.sockets or [0]
    for index in range(group.gpus):
        gpus.add(Device(index=index, model=group.gpu_model, memory=parse_memory(group.gpu_memory)))
        gpus.near[index] = places[index * len(places) // group.gpus]
    for card, profiles in group.mig.items():
        if card not in gpus.devices:
            raise FormatError(f"mig names the card {card}, but there are {group.gpus} GPUs, counted from 0")
        gpus.instances[card] = [mig_instance(profile) for profile in profiles]
    linked = 0
    for joined in map(parse_mask, group.gpu_links):
        if joined >> group.gpus or joined & linked:
            raise FormatError(f"gpu_links must be separate sets of its {group.gpus} GPUs, counted from 0")
        linked |= joined
        kind = _FABRICS.get(group.gpu_vendor.lower(), "fabric")
        gpus.links += [DeviceLink(*pair, kind, fabric()) for pair in combinations(bits(joined), 2)]
    return node


def _divide(cores: int, parts: int, what: str) -> list[int]:
    if parts and cores % parts:
        raise FormatError(f"{cores} cores cannot be shared evenly by {parts} {what}")
    return [(1 << cores // parts) - 1 << part * (cores // parts) for part in range(parts)]

"""Fluxion's form of the `scheduling` key (RFC 40)."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import msgspec
from msgspec import Raw, Struct
from pyroaring import BitMap

from fluxsched.formats.constraint import check_property_name
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.extras import Extras
from fluxsched.formats.hostlist import expand_hostlist
from fluxsched.formats.idset import bits
from fluxsched.formats.resource_set import Entry, ResourceSet
from fluxsched.formats.scheduling.fitting import (
    Partition,
    RankMap,
    cores_held,
    fit_layout,
    is_nested,
    merge_layouts,
)
from fluxsched.formats.scheduling.graph import ROOT, Graph, Host
from fluxsched.formats.scheduling.key import SchedulingKey
from fluxsched.formats.scheduling.subgraph import Fit, Subgraph
from fluxsched.formats.scheduling.tree import Branch, NodeKind, containment, grow
from fluxsched.formats.topology import Device, Layout, Level, Stock, Topology

_SHORTHAND = "fluxion:jgf_shorthand"
_DOWN = "it is down in the resource graph"


class _Paths(Struct, gc=False):
    containment: str = ""


class _Claim(Struct, gc=False):
    type: str = ""
    paths: _Paths | None = None


class _GrantedVertex(Struct, gc=False):
    metadata: _Claim


class _GrantedGraph(Struct, gc=False):
    nodes: list[_GrantedVertex] = []


class _GrantedKey(Struct, gc=False):
    graph: _GrantedGraph | None = None


class JgfKey(SchedulingKey):
    def __init__(self, graph: Graph, resources: ResourceSet) -> None:
        self._graph = graph
        self._groups = grow(graph.groups)
        self._hosts = _match_ranks(graph.hosts, resources)
        self._fits: dict[int, Fit] = {}
        self._members: dict[int, BitMap] = {}  # of each group that has nodes in the graph, if not in R
        for host in graph.hosts:
            for group in self._above(host.parent):
                self._members.setdefault(group.index, BitMap())
        for rank, host in self._hosts.items():
            for group in self._above(host.parent):
                self._members[group.index].add(rank)
        group_types = {self._groups[index].metadata.type for index in self._members}
        self._shared = {  # the devices that are in no node
            each.path: each
            for each in self._groups
            if each.device and each.depth and each.metadata.type not in group_types
        }
        stocks = self._shared_stocks()
        self.topology = Topology(
            self._read_layouts(resources),
            self._levels(stocks),
            self._properties(),
            stocks.get(ROOT, ()),
            [(device, _DOWN) for device in self._down({each.id for own in stocks.values() for each in own})],
        )
        self._device_types = {each.type for _, layout in self.topology.layouts for each in layout.stocks}
        self._device_types |= {each.metadata.type for each in self._shared.values()}

    @property
    def ignored(self) -> dict[str, int]:
        outside = (
            each for each in self._groups if each.index not in self._members and each.path not in self._shared
        )
        inside = (each for fit in self._fits.values() for each in fit.kind.ignored)
        return Counter(each.metadata.type for each in chain(outside, inside))

    def _above(self, parent: int) -> Iterator[Branch]:
        while parent != ROOT:
            yield self._groups[parent]
            parent = self._graph.groups[parent].parent

    def _read_layouts(self, resources: ResourceSet) -> list[tuple[BitMap, Layout]]:
        by_entry = Partition([entry.ranks for entry in resources.entries], "entries of R_lite")
        alike: dict[tuple[int, int], BitMap] = {}
        for rank, host in self._hosts.items():
            alike.setdefault((host.inside, by_entry.index(rank)), BitMap()).add(rank)
        nested = is_nested(resources)
        layouts = []
        for (inside, index), ranks in alike.items():
            kind = NodeKind(self._graph.insides[inside].vertices, self._graph.insides[inside].paths)
            node, entry = kind.domain, resources.entries[index]
            held = cores_held(node.cores, entry.cores, nested)
            layout = Layout(node.children, node.memory, stocks=kind.stocks)
            layouts.append((ranks, fit_layout(layout, entry, held)))
            # Where it is not known which cores R has, any will do to give a job's graph enough of them.
            cores = dict(zip(bits(node.cores if held is None else held), bits(entry.cores), strict=False))
            self._fits |= dict.fromkeys(ranks, Fit(kind, entry, None if held == entry.cores else cores))
        return merge_layouts(layouts)

    def _shared_stocks(self) -> dict[int, tuple[Stock, ...]]:
        """By the nearest group that has nodes; ROOT for the cluster. Not those of a group that R lacks."""
        stocks: dict[int, list[Stock]] = {}
        for device in self._shared.values():
            group = next((each for each in self._above(device.index) if each.index in self._members), None)
            if group is None or _is_cluster(group):
                stocks.setdefault(ROOT, []).append(device.stock)
            elif self._members[group.index]:
                stocks.setdefault(group.index, []).append(device.stock)
        return {index: tuple(own) for index, own in stocks.items()}

    def _down(self, offered: set[str]) -> Iterator[Device]:
        for path, branch in self._shared.items():
            if branch.down and path in offered:
                yield Device(branch.metadata.type, path)
        for rank, fit in self._fits.items():
            yield from self._devices_inside(fit.kind.down, rank)

    def _devices_inside(self, branches: list[Branch], rank: int) -> Iterator[Device]:
        for branch in branches:
            own = branch.metadata
            if branch.device:
                yield Device(own.type, branch.path, rank)
            elif own.type == "gpu" and self._fits[rank].entry.gpus >> (own.id or 0) & 1:
                yield Device("gpu", str(own.id), rank)

    def _levels(self, stocks: dict[int, tuple[Stock, ...]]) -> list[Level]:
        """A level for each type above the nodes. Where switches hold switches, the upper are `switch2`."""
        tiers: dict[int, int] = {}
        heights: dict[int, int] = {}
        for parent in dict.fromkeys(host.parent for host in self._hosts.values()):
            below: dict[str, int] = {}
            for height, group in enumerate(self._above(parent)):
                if not _is_cluster(group):
                    key, kind = group.index, group.metadata.type
                    below[kind] = tiers[key] = max(tiers.get(key, 0), below.get(kind, 0) + 1)
                    heights[key] = max(heights.get(key, 0), height)
        by_type: dict[str, list[Branch]] = {}
        for key in sorted(heights, key=heights.__getitem__):
            group = self._groups[key]
            by_type.setdefault(f"{group.metadata.type}{tiers[key] if tiers[key] > 1 else ''}", []).append(
                group
            )
        levels = []
        for kind, groups in by_type.items():
            Partition([self._members[group.index] for group in groups], f"groups of {quoted(kind)}")
            uses = Counter(group.metadata.name for group in groups)
            level = Level(kind, {})
            for group in groups:
                name = str(group.metadata.name)
                name += f".{self._graph.written_id(group.vertex.id)}" if uses[name] > 1 else ""
                level.groups[name] = self._members[group.index]
                if group.index in stocks:
                    level.stocks[name] = stocks[group.index]
            levels.append(level)
        return levels

    def _properties(self) -> dict[str, BitMap]:
        properties: dict[str, BitMap] = {}
        for rank, host in self._hosts.items():
            for name in host.metadata.properties or ():
                with suppress(FormatError):  # no constraint could name it
                    check_property_name(name)
                    properties.setdefault(name, BitMap()).add(rank)
        return properties

    def part(self, granted: list[Entry], extras: Extras | None = None) -> dict[str, Any]:
        part = Subgraph(self._graph, extras, self.match_format == "rv1_shorthand")
        for entry in granted:
            for rank in entry.ranks:
                if host := self._hosts.get(rank):
                    part.add_host(host, self._fits[rank], rank, entry)
        for device in extras.devices if extras else ():
            if device.rank is None and device.id in self._shared:
                part.add_group(self._shared[device.id].index, claimed=True)
        # No writer means the same as "fluxion:jgf", and is the only spelling that Fluxion starts with.
        writer = {} if part.complete and self._graph.writer != _SHORTHAND else {"writer": _SHORTHAND}
        return {**writer, "graph": {"nodes": part.nodes, "edges": part.edges}}

    def devices_in(self, part: Raw) -> list[Device]:
        graph = msgspec.json.decode(part, type=_GrantedKey | None) if self._device_types else None
        return [
            device
            for vertex in (graph.graph.nodes if graph and graph.graph else ())
            if vertex.metadata.type in self._device_types and vertex.metadata.paths
            if (found := self.find(vertex.metadata.paths.containment))
            for device in found[1]
        ]

    @cached_property
    def _by_path(self) -> dict[str, Branch | int]:
        """Groups, and the rank of each node."""
        found: dict[str, Branch | int] = {group.path: group for group in self._groups}
        for rank, host in self._hosts.items():
            found[
                containment(host.metadata, "" if host.parent == ROOT else self._groups[host.parent].path)
            ] = rank
        return found

    def find(self, path: str) -> tuple[BitMap, list[Device]] | None:
        found = self._by_path.get(path)
        if isinstance(found, int):
            return BitMap([found]), []
        if found:
            devices = [
                Device(each.metadata.type, each.path) for each in found.walk() if each.path in self._shared
            ]
            return self._members.get(found.index, BitMap()), devices
        node = path
        while node and node not in self._by_path:
            node = node.rpartition("/")[0]
        if isinstance(rank := self._by_path.get(node), int):
            for branch in self._fits[rank].kind.branches:
                if branch.path == path[len(node) + 1 :]:
                    return BitMap(), list(self._devices_inside(list(branch.walk()), rank))
        return None


def _is_cluster(group: Branch) -> bool:
    return group.metadata.type == "cluster" and not group.depth


def _match_ranks(hosts: list[Host], resources: ResourceSet) -> dict[int, Host]:
    """By host name, which renumbering keeps; by rank where names repeat or are not R's."""
    names = expand_hostlist(resources.hosts.hostlist(resources.ranks))
    ranks = dict(zip(names, resources.ranks, strict=True))
    by_name = {host.metadata.name: host for host in hosts}
    unique = len(ranks) == len(names) and len(by_name) == len(hosts)
    if unique and (ranks.keys() <= by_name.keys() or by_name.keys() <= ranks.keys()):
        return {rank: by_name[name] for name, rank in ranks.items() if name in by_name}
    by_rank = {rank: host for host in hosts if (rank := host.metadata.rank) >= 0}
    to_ranks = RankMap(BitMap(by_rank), resources)
    return {own: by_rank[rank] for rank in sorted(by_rank) for own in to_ranks(BitMap([rank]))}

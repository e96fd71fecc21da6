"""Fluxion's form of the `scheduling` key (RFC 40)."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.formats.constraint import check_property_name
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.hostlist import expand_hostlist
from fluxsched.formats.idset import MAX_UNIT_ID, bits
from fluxsched.formats.memory import mebibytes
from fluxsched.formats.resource_set import Entry, ResourceSet
from fluxsched.formats.scheduling.fitting import (
    MAX_DEPTH,
    Partition,
    RankMap,
    cores_held,
    enclose,
    fit_layout,
    is_nested,
    merge_layouts,
)
from fluxsched.formats.scheduling.graph import Vertex, read_roots
from fluxsched.formats.topology import Domain, Layout, Level, Topology

_NODE_TYPES = ("node", "storage_node")
_DOMAIN_TYPES = {"numanode": "numa", "package": "socket"}


class _Host(Struct, gc=False):
    vertex: Vertex
    above: tuple[Vertex, ...]  # from the root down
    entry: Entry | None = None
    cores: dict[int, int] | None = None  # from the graph's core ids to R's, where they differ


class JgfKey:
    def __init__(self, key: dict[str, Any], resources: ResourceSet) -> None:
        roots = read_roots(key.get("graph"))
        # No writer means the same as "fluxion:jgf", and is the only spelling that Fluxion starts with.
        self._others = {"writer": key["writer"]} if key.get("writer") == "fluxion:jgf_shorthand" else {}
        self._graph = {name: value for name, value in key["graph"].items() if name not in ("nodes", "edges")}
        self._hosts = _match_ranks([host for root in roots for host in _find_hosts(root, ())], resources)
        self.topology = Topology(
            self._read_layouts(resources), _levels(self._hosts), _properties(self._hosts)
        )

    def _read_layouts(self, resources: ResourceSet) -> list[tuple[BitMap, Layout]]:
        by_entry = Partition([entry.ranks for entry in resources.entries], "entries of R_lite")
        alike: dict[tuple[Domain, int], BitMap] = {}
        for rank, host in self._hosts.items():
            alike.setdefault((_read_domain(host.vertex, 0), by_entry.index(rank)), BitMap()).add(rank)
        nested = is_nested(resources)
        layouts = []
        for (node, index), ranks in alike.items():
            entry = resources.entries[index]
            held = cores_held(node.cores, entry.cores, nested)
            layouts.append((ranks, fit_layout(Layout(node.children, node.memory), entry, held)))
            # Where it is not known which cores R has, any will do to give a job's graph enough of them.
            cores = dict(zip(bits(node.cores if held is None else held), bits(entry.cores), strict=False))
            for rank in ranks:
                self._hosts[rank].entry = entry
                self._hosts[rank].cores = None if held == entry.cores else cores
        return merge_layouts(layouts)

    def part(self, granted: list[Entry]) -> dict[str, Any]:
        part = _Part()
        for entry in granted:
            for rank in entry.ranks:
                if host := self._hosts.get(rank):
                    part.add_host(host, rank, entry)
        return {**self._others, "graph": {**self._graph, "nodes": part.nodes, "edges": part.edges}}


class _Part:
    """A job's subgraph: its cores and GPUs, what holds them, and the pools of what it has whole."""

    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.edges: list[dict[str, Any]] = []
        self._groups: set[int] = set()

    def add_host(self, host: _Host, rank: int, granted: Entry) -> None:
        for group in host.above:
            if id(group) not in self._groups:
                self._groups.add(id(group))
                self._add(group, {})
        inside, _ = _granted_inside(host.vertex, host, granted)
        self._add(host.vertex, {"rank": rank})
        for vertex, changes in inside:
            ranked = vertex.source["metadata"].get("rank", -1) >= 0
            self._add(vertex, changes | {"rank": rank} if ranked else changes)

    def _add(self, vertex: Vertex, changes: dict[str, Any]) -> None:
        self.nodes.append({**vertex.source, "metadata": vertex.source["metadata"] | changes})
        if vertex.edge:
            self.edges.append(vertex.edge)


def _granted_inside(
    parent: Vertex, host: _Host, granted: Entry
) -> tuple[list[tuple[Vertex, dict[str, Any]]], bool]:
    """The vertices under `parent` that go with a grant, with their changes; and whether it has all."""
    assert host.entry
    kept: list[tuple[Vertex, dict[str, Any]]] = []
    pools: list[tuple[Vertex, dict[str, Any]]] = []
    whole = True
    for vertex in parent.children or ():
        if vertex.type in ("core", "gpu"):
            core = vertex.type == "core"
            unit = host.cores.get(vertex.id, MAX_UNIT_ID + 1) if core and host.cores else vertex.id
            if (granted.cores if core else granted.gpus) >> unit & 1:
                kept.append((vertex, _claim(vertex, unit)))
            elif (host.entry.cores if core else host.entry.gpus) >> unit & 1:
                whole = False
        elif not vertex.children:
            pools.append((vertex, {"exclusive": True}))
        else:
            inside, all_of_it = _granted_inside(vertex, host, granted)
            kept += [(vertex, {}), *inside] if inside else []
            whole &= all_of_it
    return kept + pools if whole else kept, whole


def _claim(vertex: Vertex, unit: int) -> dict[str, Any]:
    """Fluxion takes `exclusive` to mean allocated, should it take over while the job runs."""
    if unit == vertex.id:
        return {"exclusive": True}
    metadata = vertex.metadata
    name = f"{metadata.basename or vertex.type}{unit}"
    paths = {system: f"{path.rpartition('/')[0]}/{name}" for system, path in (metadata.paths or {}).items()}
    return {"exclusive": True, "id": unit, "name": name, "paths": paths}


def _find_hosts(vertex: Vertex, above: tuple[Vertex, ...]) -> Iterator[_Host]:
    if vertex.type in _NODE_TYPES:
        yield _Host(vertex, above)
        return
    above = (*above, vertex)
    _check_depth(len(above))
    for child in vertex.children or ():
        yield from _find_hosts(child, above)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise FormatError(f"its graph is more than {MAX_DEPTH} levels deep")


def _match_ranks(hosts: list[_Host], resources: ResourceSet) -> dict[int, _Host]:
    """By host name, which renumbering keeps; by rank where names repeat or are not R's."""
    names = expand_hostlist(resources.hosts.hostlist(resources.ranks))
    ranks = dict(zip(names, resources.ranks, strict=True))
    by_name = {host.vertex.name: host for host in hosts}
    unique = len(ranks) == len(names) and len(by_name) == len(hosts)
    if unique and (ranks.keys() <= by_name.keys() or by_name.keys() <= ranks.keys()):
        return {rank: by_name[name] for name, rank in ranks.items() if name in by_name}
    by_rank = {rank: host for host in hosts if (rank := host.vertex.metadata.rank) >= 0}
    to_ranks = RankMap(BitMap(by_rank), resources)
    return {own: by_rank[rank] for rank in sorted(by_rank) for own in to_ranks(BitMap([rank]))}


def _read_domain(parent: Vertex, depth: int) -> Domain:
    _check_depth(depth)
    masks = {"core": 0, "gpu": 0}
    memory = 0
    inside = []
    for vertex in parent.children or ():
        if vertex.type in masks:
            if not 0 <= vertex.id <= MAX_UNIT_ID:
                raise FormatError(
                    f"the {vertex.type} {quoted(vertex.name)} has no id from 0 to {MAX_UNIT_ID}"
                )
            masks[vertex.type] |= 1 << vertex.id
        elif vertex.children:
            inside.append(_read_domain(vertex, depth + 1))
        elif vertex.type == "memory":
            pool = vertex.metadata
            memory += mebibytes(pool.size, pool.unit)
    memory += sum(domain.memory for domain in inside)
    return enclose(_DOMAIN_TYPES.get(parent.type, parent.type), masks["core"], masks["gpu"], memory, inside)


def _levels(hosts: dict[int, _Host]) -> list[Level]:
    """A level for each type above the nodes. Where switches hold switches, the upper are `switch2`."""
    groups: dict[int, tuple[Vertex, BitMap]] = {}
    tiers: dict[int, int] = {}
    heights: dict[int, int] = {}
    for rank, host in hosts.items():
        below: dict[str, int] = {}
        for height, group in enumerate(reversed(host.above)):
            if group.type != "cluster" or group.edge:
                key = id(group)
                groups.setdefault(key, (group, BitMap()))[1].add(rank)
                below[group.type] = tiers[key] = max(tiers.get(key, 0), below.get(group.type, 0) + 1)
                heights[key] = max(heights.get(key, 0), height)
    by_type: dict[str, list[tuple[Vertex, BitMap]]] = {}
    for key in sorted(groups, key=heights.__getitem__):
        tier = tiers[key] if tiers[key] > 1 else ""
        by_type.setdefault(f"{groups[key][0].type}{tier}", []).append(groups[key])
    levels = []
    for kind, members in by_type.items():
        Partition([ranks for _, ranks in members], f"groups of {quoted(kind)}")
        uses = Counter(group.name for group, _ in members)
        named = {
            group.name if uses[group.name] == 1 else f"{group.name}.{group.source['id']}": ranks
            for group, ranks in members
        }
        levels.append(Level(kind, named))
    return levels


def _properties(hosts: dict[int, _Host]) -> dict[str, BitMap]:
    properties: dict[str, BitMap] = {}
    for rank, host in hosts.items():
        for name in host.vertex.metadata.properties or ():
            with suppress(FormatError):  # no constraint could name it
                check_property_name(name)
                properties.setdefault(name, BitMap()).add(rank)
    return properties

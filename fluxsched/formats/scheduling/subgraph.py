"""The part of Fluxion's graph that goes with a grant.

Fluxion reads it back should it take over while the job runs, and then takes `exclusive` to mean allocated.
"""

from typing import Any

from msgspec import Struct

from fluxsched.formats.extras import Extras
from fluxsched.formats.idset import MAX_UNIT_ID
from fluxsched.formats.resource_set import Entry
from fluxsched.formats.scheduling.graph import ROOT, Graph, Host, Vertex
from fluxsched.formats.scheduling.tree import UNITS, Branch, NodeKind
from fluxsched.formats.topology import Device

_CLAIMED = {"exclusive": True}

_Kept = list[tuple[Branch, dict[str, Any]]]  # each with the changes to its metadata


class Fit(Struct, gc=False):
    """How the nodes of one kind stand in R."""

    kind: NodeKind
    entry: Entry
    cores: dict[int, int] | None  # from the graph's core ids to R's, where they differ


class Subgraph:
    """A job's cores, GPUs and devices, what holds them, and the memory of what it has whole."""

    def __init__(self, graph: Graph, extras: Extras | None, shorthand: bool) -> None:
        self._graph, self._shorthand = graph, shorthand
        self._devices = set(extras.devices if extras else ())
        self._shared = {share[:3] for share in extras.shares} if extras else set()
        self._sharing = {rank for _, rank, _ in self._shared}
        self._groups: set[int] = set()
        self.nodes: list[dict[str, Any]] = []
        self.edges: list[dict[str, Any]] = []
        self.complete = True

    def add_group(self, index: int, claimed: bool = False) -> None:
        if index != ROOT and index not in self._groups:
            self._groups.add(index)
            vertex = self._graph.groups[index]
            changes = {"rank": vertex.metadata.rank} | _CLAIMED if claimed else {}
            self._add(vertex.id, self._group_id(vertex.parent), vertex, changes)

    def _group_id(self, index: int) -> int | None:
        self.add_group(index)
        return None if index == ROOT else self._graph.groups[index].id

    def add_host(self, host: Host, fit: Fit, rank: int, granted: Entry) -> None:
        whole = (granted.cores, granted.gpus) == (
            fit.entry.cores,
            fit.entry.gpus,
        ) and rank not in self._sharing
        changes: dict[str, Any] = {"rank": rank} | (_CLAIMED if whole else {})
        self._add(host.id, self._group_id(host.parent), host, changes)
        if whole and self._shorthand:
            self.complete = False
            return
        ids, own_paths = self._graph.ids_inside(host), host.metadata.paths or {}
        for branch, changes in self._granted_under(fit.kind.top, fit, rank, granted)[0]:
            if paths := changes.get("paths", branch.metadata.paths):
                changes["paths"] = {
                    system: _moved(path, fit.kind.paths.get(system), own_paths.get(system))
                    for system, path in paths.items()
                }
            if branch.metadata.rank >= 0:
                changes["rank"] = rank
            parent = host.id if branch.vertex.parent == ROOT else ids[branch.vertex.parent]
            self._add(ids[branch.index], parent, branch.vertex, changes)

    def _add(self, own: int, parent: int | None, vertex: Vertex, changes: dict[str, Any]) -> None:
        graph = self._graph
        metadata = vertex.written
        metadata.pop("exclusive", None)
        if "uniq_id" in metadata and "id" in metadata and not graph.names:
            metadata["uniq_id"] = own
        metadata.update(changes)
        self.nodes.append({"id": graph.written_id(own), "metadata": metadata})
        if parent is not None:
            self.edges.append(
                {"source": graph.written_id(parent), "target": graph.written_id(own), **graph.edge}
            )

    def _granted_under(
        self, branches: list[Branch], fit: Fit, rank: int, granted: Entry
    ) -> tuple[_Kept, bool]:
        """The vertices that go with a grant, and whether it has all the cores and GPUs there."""
        kept: _Kept = []
        pools: _Kept = []
        whole = True
        for branch in branches:
            kind, unit = branch.metadata.type, branch.metadata.id or 0
            if kind in UNITS:
                core = kind == "core"
                unit = fit.cores.get(unit, MAX_UNIT_ID + 1) if core and fit.cores else unit
                if not (granted.cores if core else granted.gpus) >> unit & 1:
                    whole &= not (fit.entry.cores if core else fit.entry.gpus) >> unit & 1
                elif (kind, rank, unit) in self._shared:
                    kept.append((branch, _renumbered(branch, unit)))
                    whole = False
                else:
                    kept.append((branch, _renumbered(branch, unit) | _CLAIMED))
            elif branch.device:
                if Device(kind, branch.path, rank) in self._devices:
                    kept.append((branch, dict(_CLAIMED)))
            elif not branch.children:
                pools.append((branch, dict(_CLAIMED)))
            else:
                inside, all_of_it = self._granted_under(branch.children, fit, rank, granted)
                kept += [(branch, {}), *inside] if inside else []
                whole &= all_of_it
        return kept + pools if whole else kept, whole


def _moved(path: str, old: str | None, new: str | None) -> str:
    """From under the first node of a kind to under another."""
    return new + path[len(old) :] if old and new and path.startswith(old) else path


def _renumbered(branch: Branch, unit: int) -> dict[str, Any]:
    metadata = branch.metadata
    if unit == metadata.id:
        return {}
    name = f"{metadata.basename or metadata.type}{unit}"
    paths = {system: f"{path.rpartition('/')[0]}/{name}" for system, path in (metadata.paths or {}).items()}
    return {"id": unit, "name": name, "paths": paths}

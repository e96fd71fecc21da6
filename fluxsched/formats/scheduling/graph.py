"""The containment tree of a Fluxion resource graph (RFC 40), with the defaults that Fluxion applies."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import MAX_ID


class Metadata(Struct, gc=False):
    type: str
    name: str | None = None
    basename: str | None = None
    id: int | None = None
    uniq_id: int | None = None
    rank: Annotated[int, Meta(le=MAX_ID)] = -1
    size: Annotated[int, Meta(ge=0, le=2**60)] = 1
    unit: str = ""
    properties: dict[str, Any] | None = None
    paths: dict[str, str] | None = None


class _Node(Struct, gc=False):
    id: str | int
    metadata: Metadata


class _EdgeMetadata(Struct, gc=False):
    subsystem: str = "containment"
    relationship: str = "contains"
    name: dict[str, str] | str | None = None  # older writers: {subsystem: relationship}

    @property
    def contains(self) -> bool:
        if isinstance(self.name, dict):
            return self.name.get("containment", "in") != "in"
        return self.subsystem == "containment" and self.relationship != "in"


class _Edge(Struct, gc=False):
    source: str | int
    target: str | int
    metadata: _EdgeMetadata | None = None


class Vertex(Struct, gc=False):
    """A vertex as it was written, with the edge from its parent."""

    source: dict[str, Any]
    type: str
    id: int
    edge: dict[str, Any] | None = None
    children: "list[Vertex] | None" = None

    @property
    def metadata(self) -> Metadata:
        return msgspec.convert(self.source["metadata"], Metadata)

    @property
    def name(self) -> str:
        metadata = self.metadata
        return metadata.name or f"{metadata.basename or self.type}{self.id}"


def read_roots(graph: object) -> list[Vertex]:
    if not isinstance(graph, dict) or not all(isinstance(graph.get(key), list) for key in ("nodes", "edges")):
        raise FormatError("it has no graph with lists of nodes and edges")
    vertices: dict[str | int, Vertex] = {}
    for source in graph["nodes"]:
        node = msgspec.convert(source, _Node)
        if node.id in vertices:
            raise FormatError(f"two vertices have the id {quoted(node.id)}")
        vertices[node.id] = Vertex(source, node.metadata.type, _local_id(node))
    for source in graph["edges"]:
        edge = msgspec.convert(source, _Edge)
        if edge.metadata and not edge.metadata.contains:
            continue
        parent, child = vertices.get(edge.source), vertices.get(edge.target)
        if parent is None or child is None:
            raise FormatError(f"the edge from {quoted(edge.source)} to {quoted(edge.target)} lacks a vertex")
        if child.edge is None:  # one parent each, so that what hangs from a root is a tree
            child.edge = source
            if parent.children is None:
                parent.children = []
            parent.children.append(child)
    return [vertex for vertex in vertices.values() if vertex.edge is None]


def _local_id(node: _Node) -> int:
    if node.metadata.id is not None:
        return node.metadata.id
    if node.metadata.uniq_id is not None:
        return node.metadata.uniq_id
    text = str(node.id)
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else -1

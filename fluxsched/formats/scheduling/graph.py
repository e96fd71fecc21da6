"""The containment tree of a Fluxion resource graph (RFC 40), condensed.

A large site's graph has millions of vertices, nearly all inside nodes that are alike. So metadata stays
text, the text inside each node is compared with what has been seen, and only the first of a kind is decoded.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from operator import attrgetter, sub
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct, field

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import MAX_ID
from fluxsched.formats.scheduling.fitting import MAX_DEPTH

CONDENSED = "fluxsched:graph-1"  # the writer of a key that holds a `Graph`
NODE_TYPES = ("node", "storage_node")
ROOT = -1

Id = TypeVar("Id")

_RANK = re.compile(rb'"rank"\s*:\s*[0-9]+')
_UNIQUE_ID = re.compile(rb'"uniq_id"\s*:\s*[0-9]+')


class Metadata(Struct, gc=False):
    type: str
    name: str | None = None
    basename: str | None = None
    id: int | None = None
    uniq_id: int | None = None
    rank: Annotated[int, Meta(le=MAX_ID)] = -1
    size: Annotated[int, Meta(ge=0, le=2**60)] = 1
    unit: str = ""
    status: int = 0  # 1: down
    properties: dict[str, Any] | None = None
    paths: dict[str, str] | None = None


class Vertex(Struct, array_like=True, gc=False):
    id: int
    parent: int  # its index in the list of groups; inside a node, in the same list. ROOT: none, or the node
    text: str  # its metadata, which takes a quarter of the room as JSON

    @property
    def written(self) -> dict[str, Any]:
        return _decode_written(self.text)

    @property
    def metadata(self) -> Metadata:
        """With the defaults that Fluxion applies."""
        metadata = _decode_metadata(self.text)
        if metadata.id is None:
            metadata.id = self.id if metadata.uniq_id is None else metadata.uniq_id
        metadata.name = metadata.name or f"{metadata.basename or metadata.type}{metadata.id}"
        return metadata


class Inside(Struct, array_like=True, gc=False):
    """The vertices under the first node of a kind, parents first; and that node's own paths."""

    vertices: list[Vertex]
    paths: dict[str, str]


class Host(Vertex, array_like=True, gc=False):
    inside: int
    first_id: int  # of the vertices inside
    offsets: int  # which of the graph's `offsets` lead from there to the id of each


class Graph(Struct, gc=False):
    writer: Any = "fluxion"
    groups: list[Vertex] = field(default_factory=list)  # all vertices outside the nodes, parents first
    hosts: list[Host] = field(default_factory=list)
    insides: list[Inside] = field(default_factory=list)
    offsets: list[bytes] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # the vertices' ids as written, unless all are numbers
    edge: dict[str, Any] = field(default_factory=dict)  # what an edge has besides its ends

    def ids_inside(self, host: Host) -> list[int]:
        return [host.first_id + offset for offset in array("q", self.offsets[host.offsets])]

    def written_id(self, vertex: int) -> str:
        return self.names[vertex] if self.names else str(vertex)

    def checked(self) -> "Graph":
        """For one that comes from outside."""
        trees = [self.groups, *(inside.vertices for inside in self.insides)]
        if not all(ROOT <= each.parent < at for tree in trees for at, each in enumerate(tree)) or not all(
            ROOT <= host.parent < len(self.groups)
            and 0 <= host.inside < len(self.insides)
            and 0 <= host.offsets < len(self.offsets)
            and len(self.offsets[host.offsets]) == 8 * len(self.insides[host.inside].vertices)
            for host in self.hosts
        ):
            raise FormatError("its condensed graph is damaged")
        return self


class _Node(Struct, Generic[Id], gc=False):
    id: Id
    metadata: Raw


class _Relation(Struct, frozen=True, omit_defaults=True, gc=False):
    subsystem: str | None = None
    relationship: str | None = None
    name: dict[str, str] | str | None = None  # older writers: {subsystem: relationship}

    @property
    def contains(self) -> bool:
        if isinstance(self.name, dict):
            return self.name.get("containment", "in") != "in"
        return self.subsystem in (None, "containment") and self.relationship != "in"


class _Edge(Struct, Generic[Id], gc=False):
    source: Id
    target: Id
    metadata: _Relation | None = None


class _Lists(Struct, Generic[Id], gc=False):
    nodes: list[_Node[Id]] | None = None
    edges: list[_Edge[Id]] | None = None


class _Key(Struct, Generic[Id], gc=False):
    writer: Any = "fluxion"
    graph: _Lists[Id] | None = None


class _Paths(Struct, gc=False):
    paths: dict[str, Raw] | None = None


# Fluxion's ids are numbers in quotes. As numbers they take less time and room.
_decode_numbered = msgspec.json.Decoder(_Key[Annotated[int, Meta(ge=0, lt=2**62)]], strict=False).decode
_decode_named = msgspec.json.Decoder(_Key[str | int]).decode
_decode_written = msgspec.json.Decoder(dict[str, Any]).decode
_decode_metadata = msgspec.json.Decoder(Metadata).decode
_decode_paths = msgspec.json.Decoder(_Paths).decode


def read_graph(key: bytes | Raw) -> Graph | None:
    """None where the key has no lists of nodes and edges."""
    decoded: _Key[Any]
    try:
        decoded, numbered = _decode_numbered(key), True
    except msgspec.ValidationError:
        decoded, numbered = _decode_named(key), False
    if not decoded.graph or decoded.graph.nodes is None or decoded.graph.edges is None:
        return None
    graph = Graph(decoded.writer)
    nodes: list[_Node[Any]] = decoded.graph.nodes
    edges: list[_Edge[Any]] = decoded.graph.edges
    if any(map(attrgetter("metadata"), edges)):
        edges = [edge for edge in edges if edge.metadata is None or edge.metadata.contains]
        if edges and edges[0].metadata:
            graph.edge = _decode_written(msgspec.json.encode({"metadata": edges[0].metadata}))
    if not numbered:
        graph.names = _number(nodes, edges)
    _Condenser(graph, nodes, edges).run()
    return graph


def _number(nodes: list[_Node[Any]], edges: list[_Edge[Any]]) -> list[str]:
    numbers: dict[str, int] = {}
    for node in nodes:
        node.id = numbers.setdefault(str(node.id), len(numbers))
    for edge in edges:
        edge.source = numbers.setdefault(str(edge.source), len(numbers))
        edge.target = numbers.setdefault(str(edge.target), len(numbers))
    return list(numbers)


class _Condenser:
    """It keeps no object that the decoder made: a few, scattered, would hold on to all their memory."""

    def __init__(self, graph: Graph, nodes: list[_Node[int]], edges: list[_Edge[int]]) -> None:
        self._graph = graph
        self._text = {node.id: node.metadata for node in nodes}
        if len(self._text) < len(nodes):
            twice = next(node.id for node in nodes if self._text[node.id] is not node.metadata)
            raise FormatError(f"two vertices have the id {quoted(graph.written_id(twice))}")
        targets = set(map(attrgetter("target"), edges))
        if len(targets) < len(edges):  # one parent each, so that what hangs from a root is a tree
            edges = list({edge.target: edge for edge in reversed(edges)}.values())[::-1]
        children: dict[int, list[int]] = defaultdict(list)
        for edge in edges:
            children[edge.source].append(edge.target)
        for own in children.values():
            own.sort()  # so that nodes compare alike in whatever order their edges come
        self._children = dict(children)
        self._roots = sorted(self._text.keys() - targets)
        if len(self._roots) + len(targets) > len(nodes) or not children.keys() <= self._text.keys():
            edge = next(each for each in edges if not {each.source, each.target} <= self._text.keys())
            source, target = (quoted(graph.written_id(end)) for end in (edge.source, edge.target))
            raise FormatError(f"the edge from {source} to {target} lacks a vertex")
        self._insides: dict[tuple[tuple[int, ...], bytes], int] = {}
        self._offsets: dict[bytes, int] = {}

    def run(self) -> None:
        self._add(self._roots, ROOT, 0)
        self._graph.offsets = list(self._offsets)

    def _add(self, ids: Sequence[int], parent: int, depth: int) -> None:
        _check_depth(depth)
        groups = self._graph.groups
        for own in array("q", ids):
            vertex = self._vertex(own, parent)
            if vertex.metadata.type in NODE_TYPES:
                self._add_host(vertex)
            else:
                groups.append(vertex)
                self._add(self._children.get(own, ()), len(groups) - 1, depth + 1)

    def _vertex(self, own: int, parent: int) -> Vertex:
        try:
            vertex = Vertex(own, parent, str(self._text[own], "utf-8"))
            _decode_metadata(vertex.text)
        except msgspec.ValidationError as fault:
            raise FormatError(f"in the vertex {quoted(self._graph.written_id(own))}: {fault}") from None
        return vertex

    def _add_host(self, host: Vertex) -> None:
        ids, widths = self._descendants(host.id)
        kind = (widths, self._text_inside(host.id, ids))
        insides = self._graph.insides
        if (index := self._insides.get(kind)) is None:
            parents = chain(_parents(widths), repeat(ROOT))
            vertices = [self._vertex(*pair) for pair in zip(array("q", ids), parents, strict=False)]
            index = len(insides)
            insides.append(Inside(vertices, host.metadata.paths or {}))
            if all("id" in each.written for each in vertices):
                self._insides[kind] = index  # otherwise the text alone does not say what a vertex is
        first = array("q", ids[:1] or [0])[0]
        offsets = array("q", map(sub, ids, repeat(first))).tobytes()
        shared = self._offsets.setdefault(offsets, len(self._offsets))
        self._graph.hosts.append(Host(host.id, host.parent, host.text, index, first, shared))

    def _descendants(self, host: int) -> tuple[list[int], tuple[int, ...]]:
        """Breadth first. Also how many children the host and each has, up to the last level with any."""
        children = self._children
        ids: list[int] = []
        widths: list[int] = []
        level, depth = [host], 0
        while not children.keys().isdisjoint(level):
            _check_depth(depth := depth + 1)
            below = [children.get(each, ()) for each in level]
            widths += map(len, below)
            level = list(chain.from_iterable(below))
            ids += level
        return ids, tuple(widths)

    def _text_inside(self, host: int, ids: Iterable[int]) -> bytes:
        """Without what tells this node from others of its kind: its paths, its rank and serial numbers."""
        own = self._text[host]
        text = b"".join(map(self._text.__getitem__, ids))
        for path in (_decode_paths(own).paths or {}).values():
            text = text.replace(bytes(path)[:-1], b"\0")
        if rank := _RANK.search(own):
            text = text.replace(rank[0], b"\1")
        # A grant gets `uniq_id` back from the vertex's id, if that is a number.
        return _UNIQUE_ID.sub(b"", text) if _UNIQUE_ID.search(own) and not self._graph.names else text


def _parents(widths: Iterable[int]) -> Iterator[int]:
    for parent, width in enumerate(widths, ROOT):
        yield from repeat(parent, width)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise FormatError(f"its graph is more than {MAX_DEPTH} levels deep")

"""The vertices of a condensed graph as trees: those outside the nodes, and those inside a kind of node."""

from collections.abc import Iterator

from msgspec import Struct, field

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import MAX_UNIT_ID
from fluxsched.formats.memory import mebibytes
from fluxsched.formats.scheduling.fitting import MAX_DEPTH, enclose
from fluxsched.formats.scheduling.graph import ROOT, Metadata, Vertex
from fluxsched.formats.topology import Domain, Stock

UNITS = ("core", "gpu")

_DOMAIN_TYPES = {"numanode": "numa", "package": "socket"}
_NO_DEVICES = {*UNITS, "memory", "socket", "numa", *_DOMAIN_TYPES, "group", "cache", "pu", "cluster", "rack"}


class Branch(Struct, eq=False):
    index: int  # in its list of vertices
    vertex: Vertex
    metadata: Metadata
    path: str  # in containment. Inside a node it starts below the node
    down: bool  # by its own status or by that of a vertex above
    depth: int
    children: "list[Branch]" = field(default_factory=list)
    device: bool = False

    @property
    def stock(self) -> Stock:
        return Stock(self.metadata.type, self.metadata.size, self.path)

    def walk(self) -> "Iterator[Branch]":
        yield self
        for child in self.children:
            yield from child.walk()


def containment(metadata: Metadata, above: str) -> str:
    return (metadata.paths or {}).get("containment") or f"{above}/{metadata.name}"


def grow(vertices: list[Vertex], top: str = "") -> list[Branch]:
    """A branch for each vertex, in order. Paths begin after `top`. Leaves of unknown types are devices."""
    branches: list[Branch] = []
    for index, vertex in enumerate(vertices):
        metadata = vertex.metadata
        parent = None if vertex.parent == ROOT else branches[vertex.parent]
        path = containment(metadata, top + parent.path if parent else top).removeprefix(top)
        down = metadata.status == 1 or bool(parent and parent.down)
        branches.append(Branch(index, vertex, metadata, path, down, parent.depth + 1 if parent else 0))
        if branches[-1].depth > MAX_DEPTH:
            raise FormatError(f"its graph is more than {MAX_DEPTH} levels deep")
        if parent:
            parent.children.append(branches[-1])
    for branch in branches:
        contained = "containment" in (branch.metadata.paths or ["containment"])
        branch.device = contained and not branch.children and branch.metadata.type not in _NO_DEVICES
    return branches


class NodeKind:
    """The inside of the nodes that are alike."""

    def __init__(self, vertices: list[Vertex], paths: dict[str, str]) -> None:
        self.paths = paths
        self.branches = grow(vertices, paths.get("containment", ""))
        for branch in self.branches:
            branch.path = branch.path.removeprefix("/")
        self.top = [each for each in self.branches if not each.depth]
        self.domain = _read_domain("node", self.top)
        units = (each for each in self.branches if each.metadata.type in UNITS)
        self.ignored = [each for unit in units for child in unit.children for each in child.walk()]
        for branch in self.ignored:  # hardware threads and the like go with what they are in
            branch.device = False
        self.stocks = tuple(each.stock for each in self.branches if each.device)
        self.down = [each for each in self.branches if each.down]


def _read_domain(kind: str, children: list[Branch]) -> Domain:
    masks = dict.fromkeys(UNITS, 0)
    memory = 0
    inside = []
    for branch in children:
        own = branch.metadata
        if own.type in masks:
            if own.id is None or not 0 <= own.id <= MAX_UNIT_ID:
                raise FormatError(f"the {own.type} {quoted(own.name)} has no id from 0 to {MAX_UNIT_ID}")
            masks[own.type] |= 1 << own.id
        elif branch.children:
            inside.append(_read_domain(own.type, branch.children))
        elif own.type == "memory":
            memory += mebibytes(own.size, own.unit)
    memory += sum(domain.memory for domain in inside)
    return enclose(_DOMAIN_TYPES.get(kind, kind), masks["core"], masks["gpu"], memory, inside)

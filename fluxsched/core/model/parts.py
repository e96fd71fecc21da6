"""A request's tree of vertices, flattened into the parts that the matcher places."""

from collections.abc import Container, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fluxsched.formats.count import Count
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.memory import mebibytes
from fluxsched.formats.request import Vertex, walk

_LEAVES = ("core", "gpu", "memory")


class Piece(Struct, frozen=True):
    """`count` slots that each want locality; or, with `domain`, that many domains that each hold `inner`."""

    count: int
    cores: int
    gpus: int
    domain: str = ""
    whole: bool = False
    inner: "tuple[Piece, ...]" = ()


class Unit(Struct, frozen=True, cache_hash=True):
    """What must lie on one node. The totals are the least that it takes."""

    pieces: tuple[Piece, ...]
    cores: int
    gpus: int
    memory: int
    exclusive: bool = False
    structured: bool = False  # it names domains, so counts alone cannot say whether it fits


class Part(Struct, frozen=True):
    unit: Unit
    count: int
    per_node: int  # the most units on one node


class Grouped(Struct, frozen=True):
    """`count` groups of a level, such as racks, that each hold `parts`."""

    level: str
    count: int
    parts: "tuple[Part | Grouped, ...]"


def plain_unit(cores: int, gpus: int = 0, memory: int = 0) -> Unit:
    return Unit((Piece(1, cores, gpus),), cores, gpus, memory)


def flatten(vertices: Sequence[Vertex], levels: Container[str], times: int = 1) -> tuple[Part | Grouped, ...]:
    """The parts of a request at its least counts. `levels` are the machine's types above the node."""
    parts: list[Part | Grouped] = []
    if loose := [vertex for vertex in vertices if vertex.type in _LEAVES]:
        parts.append(Part(_unit(loose), times, times))
    for vertex in vertices:
        count = vertex.count.min * times
        if vertex.type in _LEAVES:
            continue
        if vertex.type == "node":
            parts.append(Part(_unit(vertex.children, vertex.whole), count, 1))
        elif not any(each.type == "node" or each.type in levels for each in walk([vertex])):
            parts.append(Part(_unit([replace(vertex, count=Count(1, 1))]), count, count))
        elif vertex.type == "slot" or (vertex.type == "cluster" and count == 1 and "cluster" not in levels):
            parts += flatten(vertex.children, levels, count)
        elif not vertex.children or vertex.exclusive:
            raise FormatError(f"a whole {quoted(vertex.type)} cannot be asked for; ask for nodes in it")
        else:
            parts.append(Grouped(vertex.type, count, flatten(vertex.children, levels)))
    return tuple(parts)


def _unit(vertices: Sequence[Vertex], exclusive: bool = False) -> Unit:
    pieces, memory = _pieces(vertices)
    cores, gpus = _totals(pieces)
    if not cores:  # an R cannot name a node without a core
        pieces, cores = (Piece(1, 1, 0), *pieces), 1
    return Unit(pieces, cores, gpus, memory, exclusive, any(piece.domain for piece in pieces))


def _pieces(vertices: Sequence[Vertex]) -> tuple[tuple[Piece, ...], int]:
    cores, gpus = (sum(each.count.min for each in vertices if each.type == kind) for kind in ("core", "gpu"))
    pieces = [Piece(1, cores, gpus)] if cores or gpus else []
    memory = 0
    for vertex in vertices:
        count = vertex.count.min
        if vertex.type == "memory":
            memory += mebibytes(count, vertex.unit)
        elif vertex.type == "node":
            raise FormatError("a node cannot hold another node")
        elif vertex.type not in _LEAVES:
            inner, inner_memory = _pieces(vertex.children)
            memory += count * inner_memory
            inner_cores, inner_gpus = _totals(inner)
            if vertex.type != "slot":
                pieces.append(
                    Piece(count, inner_cores or vertex.whole, inner_gpus, vertex.type, vertex.whole, inner)
                )
            elif inner_cores:
                pieces += [replace(piece, count=piece.count * count) for piece in inner]
            else:
                pieces.append(Piece(count, 1, inner_gpus))  # every task needs a core
    pieces.sort(key=lambda piece: (not piece.whole, not piece.domain, -piece.gpus, -piece.cores))
    return tuple(pieces), memory


def _totals(pieces: Sequence[Piece]) -> tuple[int, int]:
    return sum(each.count * each.cores for each in pieces), sum(each.count * each.gpus for each in pieces)


def count_slots(vertices: Sequence[Vertex]) -> int:
    return sum(each.count.min * (count_slots(each.children) or each.type == "slot") for each in vertices)


def _grows(vertex: Vertex) -> bool:
    return not vertex.count.fixed and vertex.type != "memory"


def ranges(vertices: Sequence[Vertex]) -> list[Count]:
    """The counts that may grow, outermost first. Memory is always granted at its least."""
    return [vertex.count for vertex in walk(vertices) if _grows(vertex)]


def pinned(vertices: Sequence[Vertex], values: Iterator[int]) -> tuple[Vertex, ...]:
    """The tree with its ranges set to `values`, in the order of `ranges`."""
    fixed = []
    for vertex in vertices:
        value = next(values) if _grows(vertex) else vertex.count.min
        fixed.append(replace(vertex, count=Count(value, value), children=pinned(vertex.children, values)))
    return tuple(fixed)

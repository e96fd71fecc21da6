"""A request's tree of vertices, flattened into the parts that the matcher places."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fluxsched.formats.count import Count
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.memory import mebibytes
from fluxsched.formats.request import Request, Vertex, walk
from fluxsched.formats.share import WHOLE

_LEAVES = ("core", "gpu", "memory")
_OWN_TYPES = (*_LEAVES, "node", "slot")


class Piece(Struct, frozen=True):
    """`count` slots that each want locality; or, with `domain`, that many domains that each hold `inner`."""

    count: int
    cores: int
    gpus: int
    domain: str = ""
    whole: bool = False
    inner: "tuple[Piece, ...]" = ()


Wanted = tuple[tuple[str, int], ...]
"""Amounts of stocks, sorted by type."""

GpuProperties = tuple[tuple[str, int], ...]
GpuFilter = tuple[tuple[GpuProperties, int], ...]
"""For layouts with these `gpu_properties`, the mask of the GPUs that will do. Elsewhere any GPU will."""


class Unit(Struct, frozen=True, cache_hash=True):
    """What must lie on one node. The totals are the least that it takes."""

    pieces: tuple[Piece, ...]
    cores: int  # distinct ids; 0 where it asks in millicores
    gpus: int
    memory: int
    exclusive: bool = False
    structured: bool = False  # it names domains, so counts alone cannot say whether it fits
    plain: bool = True  # whole cores, any whole GPUs and memory: none of the fields below is set
    core_share: int = 0  # thousandths of each core
    gpu_share: int = 0
    gpu_memory: int = 0  # MiB of each GPU
    millicores: int = 0  # from any cores
    counts: Wanted = ()
    gpu_filter: GpuFilter = ()
    alone: bool = False  # the job's units on a node get all of that node

    @property
    def shares_gpus(self) -> bool:
        return bool(self.gpu_share or self.gpu_memory)

    @property
    def thousandths_of_cores(self) -> int:
        return self.millicores or self.cores * (self.core_share or WHOLE)

    def times(self, factor: int) -> "Unit":
        return replace(
            self,
            pieces=tuple(replace(piece, count=piece.count * factor) for piece in self.pieces),
            cores=self.cores * factor,
            gpus=self.gpus * factor,
            memory=self.memory * factor,
            millicores=self.millicores * factor,
            counts=tuple((name, amount * factor) for name, amount in self.counts),
        )


class Part(Struct, frozen=True):
    unit: Unit
    count: int
    per_node: int  # the most units on one node
    drawn: Wanted = ()  # from the stocks of a unit's group, such as its chassis, or of the cluster
    drawers: int = 0  # how many of the units draw that


class Grouped(Struct, frozen=True):
    """`count` groups of a level, such as racks, that each hold `parts`."""

    level: str
    count: int
    parts: "tuple[Part | Grouped, ...]"


def plain_unit(cores: int, gpus: int = 0, memory: int = 0) -> Unit:
    return Unit((Piece(1, cores, gpus),), cores, gpus, memory)


class Flattener(Struct):
    """Reads a request's tree in the terms of one cluster."""

    request: Request
    levels: Container[str]  # the types above the node
    domains: Container[str]  # those inside nodes
    node_stocks: Container[str]
    pooled_stocks: Container[str]
    gpu_filter: GpuFilter = ()
    exclusive: bool = False  # every node is taken whole

    def flatten(self, vertices: Sequence[Vertex], times: int = 1) -> tuple[Part | Grouped, ...]:
        """The parts of a request at its least counts."""
        parts: list[Part | Grouped] = []
        if loose := [vertex for vertex in vertices if vertex.type in _LEAVES]:
            parts.append(self._part(loose, times, times))
        beside = []
        for vertex in vertices:
            count = vertex.count.min * times
            if vertex.type in _LEAVES:
                continue
            if vertex.type == "node":
                parts.append(self._part(vertex.children, count, 1, vertex.whole or self.exclusive))
            elif self._is_stock(vertex):
                beside.append(vertex)
            elif not any(each.type == "node" or each.type in self.levels for each in walk([vertex])):
                parts.append(self._part([replace(vertex, count=Count(1, 1))], count, count))
            elif vertex.type == "slot" or (
                vertex.type == "cluster" and count == 1 and "cluster" not in self.levels
            ):
                parts += self.flatten(vertex.children, count)
            elif not vertex.children or vertex.exclusive:
                raise FormatError(f"a whole {quoted(vertex.type)} cannot be asked for; ask for nodes in it")
            else:
                parts.append(Grouped(vertex.type, count, self.flatten(vertex.children)))
        if beside:
            first = parts[0] if parts else self._part((), times, times)
            parts[:1] = [self._beside(first, self._stocks(beside), times)]
        return tuple(parts)

    def _is_stock(self, vertex: Vertex) -> bool:
        """A type that the cluster does not know is a stock of which it has none."""
        kind = vertex.type
        return not (vertex.children or kind in _OWN_TYPES or kind in self.levels or kind in self.domains)

    def _stocks(self, vertices: Sequence[Vertex]) -> dict[str, int]:
        wanted: dict[str, int] = {}
        for vertex in vertices:
            inside = {vertex.type: 1} if self._is_stock(vertex) else self._stocks(vertex.children)
            for name, amount in inside.items():
                wanted[name] = wanted.get(name, 0) + amount * vertex.count.min
        return wanted

    def _beside(self, part: Part | Grouped, wanted: dict[str, int], times: int) -> Part | Grouped:
        """Stocks beside nodes come from the first node's group, or else evenly from the nodes themselves."""
        if isinstance(part, Grouped):
            each = {name: -(-amount * times // part.count) for name, amount in wanted.items()}
            return replace(part, parts=(self._beside(part.parts[0], each, 1), *part.parts[1:]))
        counts, drawn = Counter(dict(part.unit.counts)), Counter(dict(part.drawn))
        for name, amount in wanted.items():
            if name not in self.pooled_stocks:
                counts[name] += -(-amount * times // part.count)
            elif part.drawers not in (0, times):
                raise FormatError(f"{quoted(name)} cannot be asked for both inside and beside the same nodes")
            else:
                drawn[name] += amount
        unit = replace(part.unit, plain=False, counts=_sorted(counts)) if counts else part.unit
        return Part(unit, part.count, part.per_node, _sorted(drawn), part.drawers or (times if drawn else 0))

    def _part(self, vertices: Sequence[Vertex], count: int, per_node: int, exclusive: bool = False) -> Part:
        request = self.request
        pieces, memory = self._pieces(vertices)
        cores, gpus = _totals(pieces)
        if not cores:  # an R cannot name a node without a core
            pieces, cores = (Piece(1, 1, 0), *pieces), 1
        unit = Unit(pieces, cores, gpus, memory, exclusive, any(piece.domain for piece in pieces))
        wanted = self._stocks(vertices)
        drawn = {
            name: wanted.pop(name)
            for name in list(wanted)
            if name in self.pooled_stocks and name not in self.node_stocks
        }
        terms: dict[str, Any] = {
            "core_share": request.core_share,
            "gpu_share": gpus and request.gpu_share,
            "gpu_memory": gpus and request.gpu_memory,
            "gpu_filter": self.gpu_filter if gpus else (),
            "counts": _sorted(wanted),
            "alone": self.exclusive and not exclusive,
        }
        if request.millicores is not None:
            if unit.structured:
                raise FormatError("sched.millicores are from any cores, so the job cannot name a domain")
            # A share must have something in it, or its node would seem idle.
            millicores = request.millicores * (count_slots(vertices) or 1) or int(
                not (wanted or memory or gpus)
            )
            unit = replace(unit, plain=False, cores=0, millicores=millicores, **terms)
        elif any(terms.values()):
            unit = replace(unit, plain=False, **terms)
        if (unit.core_share or unit.shares_gpus) and (whole := next((p for p in pieces if p.whole), None)):
            raise FormatError(f"a whole {quoted(whole.domain)} cannot be had in shares")
        return Part(unit, count, per_node, _sorted(drawn), count if drawn else 0)

    def _pieces(self, vertices: Sequence[Vertex]) -> tuple[tuple[Piece, ...], int]:
        cores, gpus = (
            sum(each.count.min for each in vertices if each.type == kind) for kind in ("core", "gpu")
        )
        pieces = [Piece(1, cores, gpus)] if cores or gpus else []
        memory = 0
        for vertex in vertices:
            count = vertex.count.min
            if vertex.type == "memory":
                memory += mebibytes(count, vertex.unit)
            elif vertex.type == "node":
                raise FormatError("a node cannot hold another node")
            elif vertex.type not in _LEAVES and not self._is_stock(vertex):
                inner, inner_memory = self._pieces(vertex.children)
                memory += count * inner_memory
                inner_cores, inner_gpus = _totals(inner)
                if vertex.type != "slot":
                    pieces.append(
                        Piece(
                            count, inner_cores or vertex.whole, inner_gpus, vertex.type, vertex.whole, inner
                        )
                    )
                elif inner_cores:
                    pieces += [replace(piece, count=piece.count * count) for piece in inner]
                else:
                    pieces.append(Piece(count, 1, inner_gpus))  # every task needs a core
        pieces.sort(key=lambda piece: (not piece.whole, not piece.domain, -piece.gpus, -piece.cores))
        return tuple(pieces), memory


def _sorted(wanted: Mapping[str, int]) -> Wanted:
    return tuple(sorted(wanted.items()))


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

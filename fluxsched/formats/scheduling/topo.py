"""The `topo` object of RFC 49: the inside of one node.

What the RFC lacks stands in an object under `fluxsched`. Flux's TreePool looks only into lists.
"""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import bits, format_mask, parse_mask
from fluxsched.formats.scheduling.fitting import MAX_DEPTH, enclose
from fluxsched.formats.topology import Domain, GpuLink, Layout, Stock

EXTENSION = "fluxsched"
MAX_DOMAINS = 4096
MAX_LINKS = 2**15


class _Resources(Struct):
    cores: str = ""
    gpus: str = ""
    memory: Annotated[float, Meta(ge=0, le=2**40)] = 0  # GiB


class _Links(Struct):
    gpu: Annotated[int, Meta(ge=0, lt=2**16)]
    to: str
    type: str
    weight: Annotated[int, Meta(ge=0, le=2**31)]


class Counted(Struct, omit_defaults=True):
    """A stock as JSON has it."""

    type: str
    size: Annotated[int, Meta(ge=0, le=2**60)]
    id: str = ""


def read_stocks(listed: Iterable[Counted]) -> tuple[Stock, ...]:
    return tuple(Stock(each.type, each.size, each.id) for each in listed)


def write_stocks(stocks: Iterable[Stock]) -> Any:
    return msgspec.to_builtins([Counted(each.type, each.size, each.id) for each in stocks])


class _Extension(Struct):
    links: list[_Links] = []
    cards: list[str] = []
    memory_mib: Annotated[int, Meta(ge=0, le=2**50)] = 0
    counts: list[Counted] = []
    gpu_memory_mib: list[Annotated[int, Meta(ge=0, le=2**50)]] = []  # by GPU id
    gpu_properties: dict[str, str] = {}


def read_topo(topo: dict[str, Any]) -> tuple[Layout, int]:
    """The layout, and all the cores that it names."""
    node = _read_domain("node", topo, 0, [])
    extension = msgspec.convert(topo.get(EXTENSION, {}), _Extension)
    if sum(parse_mask(row.to).bit_count() for row in extension.links) > MAX_LINKS:
        raise FormatError(f"a node has more than {MAX_LINKS} GPU links")
    links = {
        (min(row.gpu, other), max(row.gpu, other)): (row.type, row.weight)
        for row in extension.links
        for other in bits(parse_mask(row.to))
        if other != row.gpu
    }
    layout = Layout(
        node.children,
        extension.memory_mib or node.memory,
        tuple(GpuLink(*pair, *link) for pair, link in sorted(links.items())),
        tuple(map(parse_mask, extension.cards)),
        read_stocks(extension.counts),
        tuple(extension.gpu_memory_mib),
        tuple((name, parse_mask(ids)) for name, ids in extension.gpu_properties.items()),
    )
    return layout, node.cores


def _read_domain(kind: str, topo: dict[str, Any], depth: int, seen: list[str]) -> Domain:
    seen.append(kind)
    if depth > MAX_DEPTH or len(seen) > MAX_DOMAINS:
        raise FormatError(f"a node has more than {MAX_DOMAINS} domains, or more than {MAX_DEPTH} levels")
    own = msgspec.convert(topo, _Resources)
    inside = [
        _read_domain(name, child, depth + 1, seen)
        for name, children in topo.items()
        if name != "storage" and isinstance(children, list)
        for child in children
        if isinstance(child, dict)
    ]
    return enclose(kind, parse_mask(own.cores), parse_mask(own.gpus), int(own.memory * 1024), inside)


def write_topo(layout: Layout, cores: int, gpus: int) -> dict[str, Any]:
    topo = _write_domain(Domain("node", cores, gpus, layout.memory, layout.domains))
    rows: dict[tuple[int, str, int], int] = {}
    for link in layout.links:
        row = (link.first, link.type, link.weight)
        rows[row] = rows.get(row, 0) | 1 << link.second
    extension = {
        "links": [
            {"gpu": gpu, "to": format_mask(others), "type": kind, "weight": weight}
            for (gpu, kind, weight), others in rows.items()
        ],
        "cards": [format_mask(card) for card in layout.cards],
        "memory_mib": layout.memory if layout.memory % 1024 else 0,
        "counts": write_stocks(layout.stocks),
        "gpu_memory_mib": list(layout.gpu_memory),
        "gpu_properties": {name: format_mask(having) for name, having in layout.gpu_properties},
    }
    if used := {key: value for key, value in extension.items() if value}:
        topo[EXTENSION] = used
    return topo


def _write_domain(domain: Domain) -> dict[str, Any]:
    cores, gpus, memory = domain.cores, domain.gpus, domain.memory // 1024
    for child in domain.children:
        cores, gpus, memory = cores & ~child.cores, gpus & ~child.gpus, memory - child.memory // 1024
    topo: dict[str, Any] = {}
    if cores:  # Flux's TreePool does not look below a domain that lists cores, so this lists all
        topo["cores"], gpus = format_mask(domain.cores), domain.gpus
    if gpus:
        topo["gpus"] = format_mask(gpus)
    if memory:
        topo["memory"] = domain.memory // 1024
    for child in domain.children:
        topo.setdefault(child.type, []).append(_write_domain(child))
    return topo

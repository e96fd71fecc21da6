"""The TreePool form of the `scheduling` key (RFC 49), with this project's levels above the node."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError
from fluxsched.formats.extras import Extras
from fluxsched.formats.idset import format_idset, format_mask, parse_idset, parse_mask
from fluxsched.formats.resource_set import Entry, ResourceSet
from fluxsched.formats.scheduling.fitting import (
    Partition,
    RankMap,
    cores_held,
    fit_layout,
    is_nested,
    merge_layouts,
    ranks_of,
    split_by_layout,
)
from fluxsched.formats.scheduling.key import SchedulingKey
from fluxsched.formats.scheduling.topo import (
    EXTENSION,
    Counted,
    read_stocks,
    read_topo,
    write_stocks,
    write_topo,
)
from fluxsched.formats.topology import Layout, Level, Stock, Topology

VERSION = 1


class _Child(Struct):
    ranks: str
    topo: dict[str, Any]


class _Level(Struct):
    type: str
    groups: dict[str, str]
    counts: dict[str, list[Counted]] = {}  # by group


class _Granted(Struct):
    ranks: str
    cores: str


class _Extension(Struct):
    """It names its own ranks, because Flux's TreePool trims `children` and passes this on unchanged."""

    ranks: str
    levels: list[_Level] = []
    counts: list[Counted] = []  # the whole cluster's; in a job's R, what it holds of those
    granted: list[_Granted] = []  # in a job's R: its cores, which a nested instance can no longer tell


class _Key(Struct):
    children: list[_Child] = []


class TreePoolKey(SchedulingKey):
    def __init__(self, key: dict[str, Any], resources: ResourceSet) -> None:
        self._others = {name: value for name, value in key.items() if name not in ("children", EXTENSION)}
        self._extended = EXTENSION in key
        children = msgspec.convert(key, _Key).children
        described = [parse_idset(child.ranks) for child in children]
        named = Partition(described, "entries of children").ranks
        to_ranks = RankMap(named, resources)
        extension = _read_extension(key[EXTENSION]) if self._extended else _Extension("")
        levels, granted = _map_extension(extension, named, resources)
        nodes = _Nodes(resources, granted, to_ranks.renumbered or is_nested(resources))
        pieces = [
            piece
            for child, ranks in zip(children, described, strict=True)
            for piece in nodes.fit(child.topo, to_ranks(ranks))
        ]
        self.topology = Topology(merge_layouts(nodes.layouts), levels, stocks=read_stocks(extension.counts))
        self._topos = [topo for _, topo in pieces]
        self._children = Partition([ranks for ranks, _ in pieces], "entries of children")
        self._levels = [
            (
                level.type,
                list(level.groups),
                Partition(list(level.groups.values()), f"groups of {level.type}"),
            )
            for level in levels
        ]

    def part(self, granted: list[Entry], extras: Extras | None = None) -> dict[str, Any]:
        ranks = ranks_of(granted)
        children = [
            {"ranks": format_idset(part), "topo": self._topos[index]}
            for index, part in sorted(self._children.split(ranks))
        ]
        key = {**self._others, "children": children}
        if self._extended:
            levels = [
                {"type": kind, "groups": {names[at]: format_idset(part) for at, part in groups.split(ranks)}}
                for kind, names, groups in self._levels
            ]
            held = [{"ranks": format_idset(each.ranks), "cores": format_mask(each.cores)} for each in granted]
            counts = extras.counts if extras else {}
            stocks = [
                replace(each, size=counts[each.type]) for each in self.topology.stocks if each.type in counts
            ]
            key[EXTENSION] = _write_extension(ranks, levels, stocks) | {"granted": held}
        return key


class _Nodes:
    """Fits each `topo` to R's entries. Equal ones are read once, however many children repeat them."""

    def __init__(self, resources: ResourceSet, granted: list[Entry], nested: bool) -> None:
        self._entries, self._granted, self._nested = resources.entries, granted, nested
        self._by_entry = Partition([entry.ranks for entry in resources.entries], "entries of R_lite")
        self._by_grant = Partition([entry.ranks for entry in granted], "granted entries")
        self._read: dict[bytes, tuple[Layout, int, dict[str, Any]]] = {}
        self._fitted: dict[tuple[bytes, int, int | None], tuple[BitMap, Layout, dict[str, Any]]] = {}

    @property
    def layouts(self) -> list[tuple[BitMap, Layout]]:
        return [(ranks, layout) for ranks, layout, _ in self._fitted.values()]

    def fit(self, topo: dict[str, Any], ranks: BitMap) -> list[tuple[BitMap, dict[str, Any]]]:
        """These ranks, by the `topo` that describes them in R's own ids."""
        try:
            text = msgspec.json.encode(topo)
        except (RecursionError, UnicodeError):
            raise FormatError("a topo is nested too deeply, or is not text") from None
        if text not in self._read:
            self._read[text] = (*read_topo(topo), topo)
        layout, described, topo = self._read[text]
        pieces: dict[int, tuple[BitMap, dict[str, Any]]] = {}
        for index, alike in self._by_entry.split(ranks):
            entry = self._entries[index]
            known = [(self._granted[at].cores, part) for at, part in self._by_grant.split(alike)]
            for cores, part in [*known, (described, alike - self._by_grant.ranks)]:
                held = cores_held(cores, entry.cores, self._nested and bool(cores))
                if (text, index, held) not in self._fitted:
                    fitted = fit_layout(layout, entry, held)
                    if self._nested and entry.cores.bit_count() < described.bit_count():
                        fitted = replace(fitted, stocks=())  # the parent still grants them to others
                    own = topo if held == entry.cores else _rewrite(topo, fitted, entry)
                    self._fitted[text, index, held] = (BitMap(), fitted, own)
                having, _, own = self._fitted[text, index, held]
                having.update(part)
                pieces.setdefault(id(own), (BitMap(), own))[0].update(part)
        return [piece for piece in pieces.values() if piece[0]]


def _rewrite(topo: dict[str, Any], layout: Layout, entry: Entry) -> dict[str, Any]:
    storage = {"storage": topo["storage"]} if "storage" in topo else {}
    return storage | write_topo(layout, entry.cores, entry.gpus)


def _read_extension(value: Any) -> _Extension:
    if not isinstance(value, dict) or value.get("version") != VERSION:
        raise FormatError(f"its {EXTENSION} key is not of version {VERSION}: upgrade fluxsched to read it")
    return msgspec.convert(value, _Extension)


def _map_extension(
    extension: _Extension, children: BitMap, resources: ResourceSet
) -> tuple[list[Level], list[Entry]]:
    """Its levels and granted cores, in R's ranks."""
    named = parse_idset(extension.ranks)
    if children and len(named) != len(children):
        return [], []
    to_ranks = RankMap(named, resources)
    levels = [
        Level(
            level.type,
            groups,
            {name: read_stocks(own) for name, own in level.counts.items() if name in groups},
        )
        for level in extension.levels
        if (
            groups := {
                name: ranks for name, ids in level.groups.items() if (ranks := to_ranks(parse_idset(ids)))
            }
        )
    ]
    return levels, [
        Entry(to_ranks(parse_idset(each.ranks)), parse_mask(each.cores)) for each in extension.granted
    ]


def _write_extension(ranks: BitMap, levels: list[dict[str, Any]], stocks: Iterable[Stock]) -> dict[str, Any]:
    optional = {"levels": levels, "counts": write_stocks(stocks)}
    return {"version": VERSION, "ranks": format_idset(ranks)} | {
        name: value for name, value in optional.items() if value
    }


def _write_level(level: Level) -> dict[str, Any]:
    groups = {name: format_idset(ranks) for name, ranks in level.groups.items()}
    counts = {name: write_stocks(stocks) for name, stocks in level.stocks.items()}
    return {"type": level.type, "groups": groups} | ({"counts": counts} if counts else {})


def write_treepool(entries: list[Entry], topology: Topology) -> dict[str, Any]:
    """A whole machine's key. Flux's TreePool needs every rank in it, so a plain node gets a plain `topo`."""
    children = []
    extended = bool(topology.levels or topology.stocks)
    for entry in entries:
        for ranks, layout in split_by_layout(entry.ranks, topology.layouts):
            topo = write_topo(layout, entry.cores, entry.gpus)
            children.append({"ranks": format_idset(ranks), "topo": topo})
            extended |= EXTENSION in topo
    key: dict[str, Any] = {"writer": "TreePool", "children": children}
    if extended:
        levels = [_write_level(level) for level in topology.levels]
        key[EXTENSION] = _write_extension(ranks_of(entries), levels, topology.stocks)
    return key

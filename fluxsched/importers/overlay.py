"""Lays the topology that the daemon's configuration names over the R that a job manager gives it."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import structlog
from msgspec import Struct
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.hostlist import parse_hostlist
from fluxsched.formats.memory import parse_memory
from fluxsched.formats.resource_set import Entry, ResourceSet
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.formats.scheduling.fitting import (
    cores_held,
    fit_layout,
    is_nested,
    merge_layouts,
    split_by_layout,
)
from fluxsched.formats.text import name_of, open_text
from fluxsched.formats.topology import Layout, Level, Stock, Topology
from fluxsched.importers.counts import (
    Counts,
    LevelCounts,
    check_scopes,
    overlaid,
    read_counts,
    with_level_counts,
)
from fluxsched.importers.levels import Levels, read_levels, smallest_first
from fluxsched.importers.slurm import load_slurm_topologies
from fluxsched.importers.slurm.topology import slurm_levels

# A node's layout, for a host with these cores; the cores that it describes; and its properties.
_Template = Callable[[int], tuple[Layout, int, list[str]]]


class NodeSettings(Struct, frozen=True, forbid_unknown_fields=True):
    source: str = ""  # what `fluxsched discover` reads, or what it printed
    hosts: str = ""  # empty: all that no earlier entry has a source for
    counts: Counts = {}
    gpu_memory: str | int | float = 0  # of each GPU


class TopologySettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The configuration's [topology] table."""

    nodes: tuple[NodeSettings, ...] = ()
    slurm: str = ""  # a topology.conf or topology.yaml
    slurm_levels: tuple[str, ...] = ()  # names for its levels, from the lowest up
    levels: Levels = {}
    level_counts: LevelCounts = {}


class _Nodes(NamedTuple):
    hosts: str
    template: _Template | None
    stocks: tuple[Stock, ...]
    gpu_memory: int


def load_overlay(
    settings: TopologySettings, base: Path, counts: Counts | None = None
) -> Callable[[ResourceSet, Topology], Topology]:
    """Reads the files now. Where they speak of a host, a level or a count, they replace what R's key said."""
    return _Overlay(settings, base, counts or {})


class _Overlay:
    def __init__(self, settings: TopologySettings, base: Path, counts: Counts) -> None:
        self._settings = settings
        self._stocks = read_counts(counts)
        self._nodes = [_read_nodes(each, base) for each in settings.nodes]
        self._slurm = load_slurm_topologies(base / settings.slurm) if settings.slurm else []
        self._warned: set[str] = set()

    def __call__(self, resources: ResourceSet, topology: Topology) -> Topology:
        layouts, properties = self._layouts(resources, topology)
        added = [*self._slurm_levels(resources), *read_levels(self._settings.levels, resources)]
        levels = {level.type: level for level in topology.levels}
        for level in added:
            if level.type in self._settings.levels and not any(level.groups.values()):
                self._matches_no_host(f"topology.levels.{level.type}", "", resources)
            levels[level.type] = replace(level, stocks=levels.get(level.type, level).stocks)
        stocks = overlaid(topology.stocks, self._stocks)
        laid = Topology(layouts, list(levels.values()), properties, stocks, topology.drained)
        try:
            laid.levels = with_level_counts(laid.levels, self._settings.level_counts)
            check_scopes(laid)
        except FormatError as fault:  # it shows only now, and must not keep jobs from running
            self._warn(f"in the configuration's topology: {fault}")
        return replace(laid, levels=smallest_first(laid.levels))

    def _layouts(
        self, resources: ResourceSet, topology: Topology
    ) -> tuple[list[tuple[BitMap, Layout]], dict[str, BitMap]]:
        layouts, properties = topology.layouts, dict(topology.properties)
        left = resources.ranks
        for hosts, template, stocks, gpu_memory in self._nodes:
            ranks = resources.hosts.ranks(hosts) if hosts else left
            if hosts and not ranks:
                self._matches_no_host("an entry of topology.nodes", hosts, resources)
            changed = [(having - ranks, layout) for having, layout in layouts]
            for entry in resources.subset(ranks).entries:
                for having, layout in split_by_layout(entry.ranks, layouts):
                    if template and (described := having & left):
                        fitted, names = _fit(template, entry, is_nested(resources))
                        properties |= {name: properties.get(name, BitMap()) | described for name in names}
                        fitted = replace(fitted, stocks=overlaid(layout.stocks, fitted.stocks))
                        changed.append((described, _amended(fitted, entry, stocks, gpu_memory)))
                        having = having - described
                    changed.append((having, _amended(layout, entry, stocks, gpu_memory)))
            layouts, left = merge_layouts(changed), left - ranks if template else left
        return layouts, properties

    def _slurm_levels(self, resources: ResourceSet) -> list[Level]:
        names = self._settings.slurm_levels
        levels = slurm_levels(self._slurm, resources.hosts)
        outside = resources.ranks.difference(
            BitMap(), *(own for level in levels for own in level.groups.values())
        )
        what = f"the topology {self._settings.slurm}"
        if levels and outside == resources.ranks:
            self._matches_no_host(what, next(each.first_host for each in self._slurm if each), resources)
        elif levels and outside:
            self._warn(f"{what} leaves out {quoted(resources.hosts.hostlist(outside))}")
        return [
            Level(names[at] if at < len(names) else level.type, level.groups)
            for at, level in enumerate(levels)
        ]

    def _matches_no_host(self, what: str, example: str, resources: ResourceSet) -> None:
        if resources.ranks:
            has = f"it has {quoted(example)}, but " if example else ""
            hosts = quoted(resources.hosts.hostlist(resources.ranks))
            self._warn(f"{what} matches no host: {has}the hosts are {hosts}", what + example)

    def _warn(self, text: str, about: str = "") -> None:
        if (about or text) not in self._warned:
            self._warned.add(about or text)
            structlog.get_logger().warning(text)


def _read_nodes(settings: NodeSettings, base: Path) -> _Nodes:
    parse_hostlist(settings.hosts)
    if not (settings.source or settings.counts or settings.gpu_memory):
        raise FormatError("an entry of topology.nodes needs a source, counts or gpu_memory")
    template = _load_node(base / settings.source) if settings.source else None
    return _Nodes(settings.hosts, template, read_counts(settings.counts), parse_memory(settings.gpu_memory))


def _amended(layout: Layout, entry: Entry, stocks: tuple[Stock, ...], gpu_memory: int) -> Layout:
    sizes = (gpu_memory,) * entry.gpus.bit_length() if gpu_memory else layout.gpu_memory
    return replace(layout, stocks=overlaid(layout.stocks, stocks), gpu_memory=sizes)


def _fit(template: _Template, entry: Entry, nested: bool) -> tuple[Layout, list[str]]:
    layout, cores, properties = template(entry.cores)
    return fit_layout(layout, entry, cores_held(cores, entry.cores, nested)), properties if entry.gpus else []


def _load_node(path: Path) -> _Template:
    from fluxsched.importers.cluster import load_resources
    from fluxsched.importers.sources import read_node

    if _is_resource_set(path):
        saved = load_resources(path)
        key, first = read_scheduling(saved), saved.ranks.min()
        layouts = [layout for ranks, layout in (key.topology.layouts if key else ()) if first in ranks]
        properties = [name for name, ranks in saved.properties.items() if first in ranks]
        return lambda _: (layouts[0] if layouts else Layout(), saved.entries[0].cores, properties)
    node = read_node(path)
    for warning in node.warnings():
        structlog.get_logger().warning(f"{name_of(path)}: {warning}")

    def template(cores: int) -> tuple[Layout, int, list[str]]:
        sized = node.with_cores(cores) if node.counted or not node.cores else node
        return sized.layout(), sized.cores, sized.properties()

    return template


def _is_resource_set(path: Path) -> bool:
    if path.is_dir():
        return False
    with open_text(path) as text:
        return '"R_lite"' in text.read(2**20)

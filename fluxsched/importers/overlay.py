"""Lays the topology that the daemon's configuration names over the R that a job manager gives it."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError
from fluxsched.formats.hostlist import parse_hostlist
from fluxsched.formats.resource_set import Entry, ResourceSet
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.formats.scheduling.fitting import cores_held, fit_layout, is_nested, merge_layouts
from fluxsched.formats.text import name_of, open_text, read_text
from fluxsched.formats.topology import Layout, Level, Topology
from fluxsched.importers.counts import Counts, overlaid, read_counts
from fluxsched.importers.levels import Levels, read_levels, smallest_first

# A node's layout, for a host with these cores; the cores that it describes; and its properties.
_Template = Callable[[int], tuple[Layout, int, list[str]]]


class NodeSettings(Struct, frozen=True, forbid_unknown_fields=True):
    source: str  # what `fluxsched discover` reads, or what it printed
    hosts: str = ""  # empty: all that no earlier entry has


class TopologySettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The configuration's [topology] table."""

    nodes: tuple[NodeSettings, ...] = ()
    slurm: str = ""  # a topology.conf
    slurm_levels: tuple[str, ...] = ()  # names for its levels, from the lowest up
    levels: Levels = {}


def load_overlay(
    settings: TopologySettings, base: Path, counts: Counts | None = None
) -> Callable[[ResourceSet, Topology], Topology]:
    """Reads the files now. Where they speak of a host or a level, they replace what R's own key said."""
    for node in settings.nodes:
        parse_hostlist(node.hosts)
    stocks = read_counts(counts or {})
    templates = [(node.hosts, _load_node(base / node.source)) for node in settings.nodes]
    slurm_levels = _load_slurm(base / settings.slurm, settings.slurm_levels) if settings.slurm else None

    def overlay(resources: ResourceSet, topology: Topology) -> Topology:
        layouts: list[tuple[BitMap, Layout]] = []
        properties = dict(topology.properties)
        left = resources.ranks
        for hosts, template in templates:
            ranks = left & resources.hosts.ranks(hosts) if hosts else left
            left = left - ranks
            for entry in resources.subset(ranks).entries:
                layout, names = _fit(template, entry, is_nested(resources))
                layouts.append((entry.ranks, layout))
                properties |= {name: properties.get(name, BitMap()) | entry.ranks for name in names}
        layouts += [(ranks & left, layout) for ranks, layout in topology.layouts]
        added = [*(slurm_levels(resources) if slurm_levels else ()), *read_levels(settings.levels, resources)]
        levels = {level.type: level for level in (*topology.levels, *added)}
        return Topology(
            merge_layouts(layouts),
            smallest_first(list(levels.values())),
            properties,
            overlaid(topology.stocks, stocks),
            topology.drained,
        )

    return overlay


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

    def template(cores: int) -> tuple[Layout, int, list[str]]:
        sized = node.with_cores(cores) if node.counted or not node.cores else node
        return sized.layout(), sized.cores, sized.properties()

    return template


def _is_resource_set(path: Path) -> bool:
    if path.is_dir():
        return False
    with open_text(path) as text:
        return '"R_lite"' in text.read(2**20)


def _load_slurm(path: Path, names: tuple[str, ...]) -> Callable[[ResourceSet], list[Level]]:
    from fluxsched.importers.slurm_topology import parse_slurm_topology

    text = read_text(path, 2**24)
    try:
        topology = parse_slurm_topology(text)
    except FormatError as fault:
        raise FormatError(f"{name_of(path)}: {fault}") from None
    return lambda resources: [
        Level(names[at] if at < len(names) else level.type, level.groups)
        for at, level in enumerate(topology.levels(resources.hosts))
    ]

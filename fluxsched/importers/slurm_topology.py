"""Slurm's topology.conf: a tree of switches, or blocks."""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.hostlist import MAX_HOSTS, HostMap, expand_hostlist
from fluxsched.formats.topology import Level
from fluxsched.importers.sources.numbers import whole

MAX_LEVELS = 32

_SETTING = re.compile(r'\s*(\w+)\s*=\s*("[^"]*"|\S*)\s*')
_KEYS = {
    "switchname": {"switches", "nodes", "linkspeed"},
    "blockname": {"nodes"},
    "blocksizes": set[str](),
}
_ONE_RANGE = re.compile(r"[^\[\]]*(?:\[[^\]]*\])?")
_EXPRESSION = re.compile(r"(?:[^,\[]|\[[^\]]*\]?)+")

Groups = dict[str, list[str]]


class SlurmTopology(Struct):
    nodes: Groups = field(default_factory=dict)  # of each switch
    switches: Groups = field(default_factory=dict)  # under each switch
    heights: dict[str, int] = field(default_factory=dict)  # of each switch, children first
    blocks: Groups = field(default_factory=dict)
    block_sizes: list[int] = field(default_factory=list)

    def levels(self, hosts: HostMap) -> list[Level]:
        """`block`, `block2`, ... for each of BlockSizes; `switch` for leaves, and `switch2`, ... above."""
        return [
            Level(f"{kind}{height + 1 if height else ''}", _disjoint(groups))
            for kind, tiers in (("block", self._block_tiers(hosts)), ("switch", self._switch_tiers(hosts)))
            for height, groups in enumerate(tiers)
        ]

    def _switch_tiers(self, hosts: HostMap) -> list[dict[str, BitMap]]:
        ranks: dict[str, BitMap] = {}
        for name in self.heights:
            own = hosts.ranks(",".join(self.nodes[name]))
            ranks[name] = BitMap.union(own, BitMap(), *(ranks[child] for child in self.switches[name]))
        return [
            {name: ranks[name] for name in self.switches if self.heights[name] == height}
            for height in sorted(set(self.heights.values()))
        ]

    def _block_tiers(self, hosts: HostMap) -> list[dict[str, BitMap]]:
        base = {name: hosts.ranks(",".join(nodes)) for name, nodes in self.blocks.items()}
        tiers = [base] if base else []
        names = list(base)
        for size in self.block_sizes[1:]:
            step = size // self.block_sizes[0]
            joined = [names[start : start + step] for start in range(0, len(names), step)]
            tiers.append(
                {
                    f"{run[0]}..{run[-1]}": BitMap.union(BitMap(), *map(base.__getitem__, run))
                    for run in joined
                }
            )
        return tiers


def _disjoint(groups: dict[str, BitMap]) -> dict[str, BitMap]:
    """Slurm lets a node hang from several switches. It stays with the first."""
    seen = BitMap()
    kept = {}
    for name, ranks in groups.items():
        kept[name] = ranks - seen
        seen |= ranks
    return kept


def parse_slurm_topology(text: str) -> SlurmTopology:
    topology = SlurmTopology()
    names = _Names()
    for number, line in _lines(text):
        try:
            _add(topology, _settings(line), names)
        except FormatError as fault:
            raise FormatError(f"line {number}: {fault}") from None
    if not topology.switches and not topology.blocks:
        raise FormatError("it has no SwitchName or BlockName lines")
    try:
        for name in TopologicalSorter(topology.switches).static_order():
            if name not in topology.switches:
                raise FormatError(f"the switch {quoted(name)} is used, but has no SwitchName line")
            topology.heights[name] = max(
                (topology.heights[each] + 1 for each in topology.switches[name]), default=0
            )
    except CycleError as fault:
        raise FormatError(f"the switch {quoted(fault.args[1][0])} is under itself") from None
    if max(len(topology.block_sizes), *topology.heights.values(), 0) > MAX_LEVELS:
        raise FormatError(f"it has more than {MAX_LEVELS} levels")
    return topology


def _lines(text: str) -> Iterator[tuple[int, str]]:
    pieces = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        content = line.partition("#")[0].rstrip()
        pieces.append(content.removesuffix("\\"))
        if not content.endswith("\\"):
            if joined := "".join(pieces).strip():
                yield number, joined
            pieces = []


def _settings(line: str) -> dict[str, str]:
    settings = {}
    at = 0
    while at < len(line):
        if not (match := _SETTING.match(line, at)):
            raise FormatError(f"expected Name=value, not {quoted(line[at:])}")
        settings[match[1].lower()], at = match[2].strip('"'), match.end()
    return settings


def _add(topology: SlurmTopology, settings: dict[str, str], names: "_Names") -> None:
    kind, name = next(iter(settings.items()))
    if kind not in _KEYS:
        raise FormatError(f"a line starts with SwitchName, BlockName or BlockSizes, not {quoted(kind)}")
    if unknown := settings.keys() - _KEYS[kind] - {kind}:
        raise FormatError(f"{quoted(min(unknown))} is not a setting of such a line")
    if not name or "=" in name:
        raise FormatError(f"expected a name or sizes after the first =, not {quoted(name)}")
    if kind == "blocksizes":
        sizes = topology.block_sizes = sorted({whole(size, "a block size") for size in name.split(",")})
        if not sizes[0] or any(size % sizes[0] for size in sizes):
            raise FormatError("each of BlockSizes must be a multiple of the smallest")
    elif name in (topology.blocks if kind == "blockname" else topology.switches):
        raise FormatError(f"{quoted(name)} is defined twice")
    elif kind == "blockname":
        topology.blocks[name] = names.expand(settings.get("nodes", ""))
    else:
        topology.nodes[name] = names.expand(settings.get("nodes", ""))
        topology.switches[name] = names.expand(settings.get("switches", ""))


class _Names:
    """Expands Slurm's hostlists, which may have several ranges in a name, within one limit for the file."""

    def __init__(self) -> None:
        self._left = 2 * MAX_HOSTS

    def expand(self, text: str) -> list[str]:
        found = []
        for expression in _EXPRESSION.findall(text):
            parts = [part for part in _ONE_RANGE.findall(expression) if part]
            if "".join(parts) != expression:
                raise FormatError(f"bad hostlist {quoted(text)}: its brackets do not match")
            names = [""]
            for part in parts:
                endings = expand_hostlist(part)
                self._left -= len(names) * len(endings)
                if self._left < 0:
                    raise FormatError(f"it names more than {2 * MAX_HOSTS:,} hosts and switches")
                names = [name + ending for name in names for ending in endings]
            found += names
        return found

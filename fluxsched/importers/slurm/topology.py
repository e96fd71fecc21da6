"""One of Slurm's topologies: a tree of switches, or blocks."""

import re
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from pyroaring import BitMap

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.hostlist import MAX_HOSTS, MAX_NAME, HostMap, parse_hostlist
from fluxsched.formats.topology import Level

MAX_LEVELS = 32

_ONE_RANGE = re.compile(r"[^\[\]]*(?:\[[^\]]*\])?")
_EXPRESSION = re.compile(r"(?:[^,\s\[]|\[[^\]]*\]?)+")
_CHARACTERS_A_NAME = 32  # a longer one counts as several

Tier = dict[str, BitMap]


class Names:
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
                runs = parse_hostlist(part, from_flux=True)
                length = len(names[0]) + len(next(runs[0].names()))
                if length > MAX_NAME:
                    raise FormatError(
                        f"bad hostlist {quoted(text)}: a name has at most {MAX_NAME} characters"
                    )
                self._left -= len(names) * sum(run.size for run in runs) * (1 + length // _CHARACTERS_A_NAME)
                if self._left < 0:
                    raise FormatError(f"it names more than {2 * MAX_HOSTS:,} hosts and switches")
                names = [name + ending for name in names for run in runs for ending in run.names()]
            found += names
        return found


class SlurmTopology:
    def __init__(self, names: Names, name: str = "") -> None:
        self.name = name
        self._names = names
        self._nodes: dict[str, list[str]] = {}  # of each switch
        self._switches: dict[str, list[str]] = {}  # under each switch
        self._heights: dict[str, int] = {}  # of each switch, children first
        self._blocks: dict[str, list[str]] = {}
        self._block_sizes: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._switches or self._blocks)

    @property
    def first_host(self) -> str:
        return next((name for nodes in (*self._nodes.values(), *self._blocks.values()) for name in nodes), "")

    def add_switch(self, name: str, nodes: str, switches: str) -> None:
        _check_new(name, self._switches)
        self._nodes[name], self._switches[name] = self._names.expand(nodes), self._names.expand(switches)

    def add_block(self, name: str, nodes: str) -> None:
        _check_new(name, self._blocks)
        self._blocks[name] = self._names.expand(nodes)

    def set_block_sizes(self, sizes: Iterable[int]) -> None:
        ascending = self._block_sizes = sorted(set(sizes))
        if any(not ascending[0] or size % ascending[0] for size in ascending):
            raise FormatError("each block size must be a multiple of the smallest")

    def finish(self) -> None:
        try:
            for name in TopologicalSorter(self._switches).static_order():
                if name not in self._switches:
                    raise FormatError(f"the switch {quoted(name)} is used, but is not defined")
                self._heights[name] = max(
                    (self._heights[each] + 1 for each in self._switches[name]), default=0
                )
        except CycleError as fault:
            raise FormatError(f"the switch {quoted(fault.args[1][0])} is under itself") from None
        if max(len(self._block_sizes), *self._heights.values(), 0) > MAX_LEVELS:
            raise FormatError(f"it has more than {MAX_LEVELS} levels")

    def switch_tiers(self, hosts: HostMap) -> list[Tier]:
        ranks: Tier = {}
        for name in self._heights:
            own = hosts.named(self._nodes[name])
            ranks[name] = BitMap.union(own, BitMap(), *(ranks[child] for child in self._switches[name]))
        return [
            {name: ranks[name] for name in self._switches if self._heights[name] == height}
            for height in sorted(set(self._heights.values()))
        ]

    def block_tiers(self, hosts: HostMap) -> list[Tier]:
        """Without sizes Slurm joins blocks in twos, fours and so on."""
        base = {name: hosts.named(nodes) for name, nodes in self._blocks.items()}
        if not base:
            return []
        names = list(base)
        sizes = self._block_sizes or [2**power for power in range((len(names) - 1).bit_length() + 1)]
        tiers = [base]
        for step in (size // sizes[0] for size in sizes[1:]):
            joined = (names[start : start + step] for start in range(0, len(names), step))
            tiers.append(
                {
                    f"{run[0]}..{run[-1]}": BitMap.union(BitMap(), *map(base.__getitem__, run))
                    for run in joined
                }
            )
        return tiers


def _check_new(name: str, known: dict[str, list[str]]) -> None:
    if name in known:
        raise FormatError(f"{quoted(name)} is defined twice")


def slurm_levels(topologies: list[SlurmTopology], hosts: HostMap) -> list[Level]:
    """`block`, `block2`, ... for each block size; `switch` for leaves, and `switch2`, ... above.

    Slurm lets a node hang from several switches, and be in several topologies. It stays with the first.
    """
    levels: dict[str, tuple[Level, BitMap]] = {}
    for kind, tiers_of in (("block", SlurmTopology.block_tiers), ("switch", SlurmTopology.switch_tiers)):
        for topology in topologies:
            for height, tier in enumerate(tiers_of(topology, hosts)):
                name = f"{kind}{height + 1 if height else ''}"
                level, seen = levels.setdefault(name, (Level(name, {}), BitMap()))
                for group, ranks in tier.items():
                    level.groups[f"{topology.name}.{group}" if group in level.groups else group] = (
                        ranks - seen
                    )
                    seen.update(ranks)
    return [level for level, _ in levels.values()]

"""The inventory, and which of its execution targets are drained or shrunk."""

from functools import lru_cache

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.formats.constraint import Constraint
from fluxsched.formats.hostlist import expand_hostlist
from fluxsched.formats.idset import format_idset, parse_idset
from fluxsched.formats.resource_set import R, ResourceSet, read_entries
from fluxsched.formats.targets import select_targets
from fluxsched.manager.job import Totals


class Marked(Struct):
    """Targets by rank and by host, so that a mark follows its host when the inventory is renumbered."""

    ranks: str = ""
    hosts: str = ""


class SavedTargets(Struct):
    drained: dict[str, Marked] = field(default_factory=dict)
    shrunk: Marked = field(default_factory=Marked)


class Targets:
    def __init__(self, resources: ResourceSet, saved: SavedTargets) -> None:
        self.resources = resources
        self.shrunk = self._find(saved.shrunk)
        self.drained = {reason: self._find(marked) for reason, marked in saved.drained.items()}
        self.node_sizes = lru_cache(maxsize=1024)(self._node_sizes)

    def _node_sizes(self, constraint: Constraint | None) -> frozenset[Totals]:
        resources = self.resources
        ranks = resources.ranks
        if constraint:
            ranks = constraint.select(ranks, resources.properties, resources.hosts)
        return frozenset(
            Totals(1, entry.cores.bit_count(), entry.gpus.bit_count())
            for entry in resources.entries
            if entry.ranks.intersect(ranks)
        )

    def _same_hosts(self, ranks: BitMap, hosts: str) -> bool:
        if not ranks <= self.resources.ranks:
            return False
        current = self.resources.hosts.hostlist(ranks)
        return current == hosts or expand_hostlist(current) == expand_hostlist(hosts)

    def _find(self, marked: Marked) -> BitMap:
        ranks = parse_idset(marked.ranks)
        return ranks if self._same_hosts(ranks, marked.hosts) else self.resources.hosts.ranks(marked.hosts)

    def saved(self) -> SavedTargets:
        def mark(ranks: BitMap) -> Marked:
            return Marked(format_idset(ranks), self.resources.hosts.hostlist(ranks))

        return SavedTargets(
            {why: mark(ranks) for why, ranks in self.drained.items() if ranks}, mark(self.shrunk)
        )

    @property
    def down(self) -> BitMap:
        return BitMap.union(BitMap(), BitMap(), *self.drained.values())

    @property
    def up(self) -> BitMap:
        return self.resources.ranks - self.shrunk - self.down

    def contains(self, granted: R) -> bool:
        """Whether the inventory still has these very cores and GPUs, on the same hosts."""
        entries = read_entries(granted.execution.R_lite)
        ranks = BitMap.union(BitMap(), BitMap(), *(entry.ranks for entry in entries))
        return self._same_hosts(ranks, ",".join(granted.execution.nodelist)) and not any(
            (entry.cores & ~have.cores or entry.gpus & ~have.gpus) and entry.ranks.intersect(have.ranks)
            for entry in entries
            for have in self.resources.entries
        )

    def select(self, text: str) -> BitMap:
        return select_targets(text, self.resources.ranks, self.resources.hosts)

    def drain(self, ranks: BitMap, reason: str) -> None:
        self._unmark(ranks)
        self.drained[reason] = self.drained.get(reason, BitMap()) | (ranks - self.shrunk)

    def undrain(self, ranks: BitMap) -> None:
        """Shrink wins: a shrunk target stays out."""
        self._unmark(ranks)

    def shrink(self, ranks: BitMap) -> None:
        self._unmark(ranks)
        self.shrunk = self.shrunk | ranks

    def _unmark(self, ranks: BitMap) -> None:
        self.drained = {why: rest for why, marked in self.drained.items() if (rest := marked - ranks)}

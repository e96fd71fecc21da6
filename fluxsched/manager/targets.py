"""The inventory, and which of its execution targets are drained or shrunk."""

from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct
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


class Targets:
    """`unsaved` has the parts of the store that have changed, as `Changes.parts` takes them."""

    def __init__(self, resources: ResourceSet, drained: Mapping[str, Marked], shrunk: Marked) -> None:
        self.resources = resources
        self.cached_node_sizes = lru_cache(maxsize=1024)(self.node_sizes)
        self.unsaved: dict[tuple[str, str], Marked | None] = {}
        self.shrunk = self._find(shrunk)
        self.down = BitMap()
        self.drained: dict[str, BitMap] = {}
        self.reasons: dict[str, str] = {}  # as clients are told them
        self._reason_of: dict[int, str] = {}
        self._marks = dict(drained)
        for key, marked in drained.items():
            self._add(key.removeprefix("="), self._find(marked))
        if (mark := self._mark(self.shrunk)) != shrunk:
            self.unsaved["shrunk", ""] = mark

    def renewed(self, resources: ResourceSet) -> "Targets":
        """The same marks, on another inventory."""
        return Targets(resources, self._marks, self._mark(self.shrunk))

    def node_sizes(self, constraint: Constraint | None) -> frozenset[Totals]:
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

    def _mark(self, ranks: BitMap) -> Marked:
        return Marked(format_idset(ranks), self.resources.hosts.hostlist(ranks))

    @property
    def up(self) -> BitMap:
        return self.resources.ranks - self.shrunk - self.down

    def contains(self, granted: R, with_gpus: bool = True) -> bool:
        """Whether the inventory still has these very cores and GPUs, on the same hosts."""
        entries = read_entries(granted.execution.R_lite)
        ranks = BitMap.union(BitMap(), BitMap(), *(entry.ranks for entry in entries))
        return self._same_hosts(ranks, ",".join(granted.execution.nodelist)) and not any(
            (entry.cores & ~have.cores or (with_gpus and entry.gpus & ~have.gpus))
            and entry.ranks.intersect(have.ranks)
            for entry in entries
            for have in self.resources.entries
        )

    def select(self, text: str) -> BitMap:
        return select_targets(text, self.resources.ranks, self.resources.hosts)

    def drain(self, ranks: BitMap, reason: str) -> None:
        """A target that has a reason keeps it."""
        if reason:
            self.undrain(ranks & self.drained.get("", BitMap()))
        self._add(reason, ranks - self.shrunk - self.down)

    def undrain(self, ranks: BitMap) -> None:
        """Shrink wins: a shrunk target stays out."""
        for reason in {self._reason_of.pop(rank) for rank in ranks & self.down}:
            self._set(reason, self.drained[reason] - ranks)
        self.down = self.down - ranks

    def shrink(self, ranks: BitMap) -> None:
        self.undrain(ranks)
        self.shrunk = self.shrunk | ranks
        self.unsaved["shrunk", ""] = self._mark(self.shrunk)

    def _add(self, reason: str, ranks: BitMap) -> None:
        self.down = self.down | ranks
        self._reason_of.update(dict.fromkeys(ranks, reason))
        self._set(reason, self.drained.get(reason, BitMap()) | ranks)

    def _set(self, reason: str, ranks: BitMap) -> None:
        key, mark = f"={reason}", self._mark(ranks) if ranks else None
        if mark != self._marks.get(key):
            self.unsaved["drained", key] = mark
        if mark:
            self.drained[reason], self._marks[key] = ranks, mark
            if reason:
                self.reasons[reason] = mark.ranks
        else:
            self.drained.pop(reason, None)
            self.reasons.pop(reason, None)
            self._marks.pop(key, None)

"""Fits a description of hardware to the R that it came with.

A nested Flux instance renumbers its ranks, and the cores of each, from zero and in order. It keeps GPU
ids, and leaves the `scheduling` key as its parent wrote it.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import bits, runs
from fluxsched.formats.resource_set import Entry, ResourceSet
from fluxsched.formats.topology import Domain, Layout

MAX_DEPTH = 32


def is_nested(resources: ResourceSet) -> bool:
    """Whether this R was a job's, and has been renumbered. Only a scheduler sets a start time or slots."""
    return (
        bool(resources.nslots or resources.starttime)
        and _from_zero(resources.ranks)
        and all(entry.cores & (entry.cores + 1) == 0 for entry in resources.entries)
    )


def _from_zero(ranks: BitMap) -> bool:
    return not ranks or ranks.max() == len(ranks) - 1


class RankMap:
    """From the ranks that a key names to those of R."""

    def __init__(self, named: BitMap, resources: ResourceSet) -> None:
        self._named, self._ranks = named, resources.ranks
        self.renumbered = named != self._ranks and len(named) == len(self._ranks) and _from_zero(self._ranks)
        # Where the counts differ, a job's ranks cannot be matched up, unless the key is the whole machine's.
        self._lost = len(named) < len(self._ranks) and bool(resources.nslots) and is_nested(resources)

    def __call__(self, ranks: BitMap) -> BitMap:
        if not self.renumbered:
            return BitMap() if self._lost else ranks & self._ranks
        found = BitMap()
        for first, last in runs(ranks & self._named):
            found.add_range(self._named.rank(first) - 1, self._named.rank(last))
        return found


class Partition:
    """Disjoint sets of ranks. Splitting a job along them costs by the sets that it touches."""

    def __init__(self, sets: Sequence[BitMap], what: str) -> None:
        self._sets = sets
        self.ranks = BitMap.union(BitMap(), BitMap(), *sets)
        if len(self.ranks) != sum(map(len, sets)):
            raise FormatError(f"a node is in two {what}")
        starts = sorted((first, index) for index, ranks in enumerate(sets) for first, _ in runs(ranks))
        self._starts = [first for first, _ in starts]
        self._indexes = [index for _, index in starts]

    def index(self, rank: int) -> int:
        return self._indexes[bisect_right(self._starts, rank) - 1]

    def split(self, ranks: BitMap) -> Iterator[tuple[int, BitMap]]:
        """The index of each set that has some of these ranks, and those ranks."""
        left = ranks & self.ranks
        while left:
            index = self.index(left.min())
            part = left & self._sets[index]
            left -= part
            yield index, part


def ranks_of(entries: Sequence[Entry]) -> BitMap:
    if len(entries) == 1:
        return entries[0].ranks
    return BitMap.union(BitMap(), BitMap(), *(entry.ranks for entry in entries))


def cores_held(described: int, cores: int, nested: bool) -> int | None:
    """Which of a key's cores are R's `cores`, in order. None where that cannot be known."""
    if described.bit_count() == cores.bit_count() and cores & (cores + 1) == 0:
        return described
    return None if nested else cores


def fit_layout(layout: Layout, entry: Entry, held: int | None) -> Layout:
    """Cut a layout to the entry's ids. `held` is from `cores_held`."""
    renumber = (
        None if held in (None, entry.cores) else dict(zip(bits(held or 0), bits(entry.cores), strict=True))
    )

    def fit(domains: Iterable[Domain]) -> tuple[Domain, ...]:
        kept = []
        for domain in domains:
            cores, gpus = domain.cores & (held or 0), domain.gpus & entry.gpus
            if renumber:
                cores = sum(1 << renumber[core] for core in bits(cores))
            if cores or gpus:
                kept.append(Domain(domain.type, cores, gpus, domain.memory, fit(domain.children)))
        return tuple(kept)

    gpus = entry.gpus
    return replace(
        layout,
        domains=() if held is None else fit(layout.domains),
        links=tuple(link for link in layout.links if gpus >> link.first & gpus >> link.second & 1),
        cards=tuple(card & gpus for card in layout.cards if card & gpus),
        gpu_memory=layout.gpu_memory[: gpus.bit_length()],
        gpu_properties=tuple(
            (name, having & gpus) for name, having in layout.gpu_properties if having & gpus
        ),
    )


def enclose(kind: str, cores: int, gpus: int, memory: int, inside: Iterable[Domain]) -> Domain:
    """A domain that has these resources and all those of the domains `inside` it."""
    inside = list(inside)
    for child in inside:
        cores, gpus = cores | child.cores, gpus | child.gpus
    children = _nest(inside)
    bare = sum(child.memory for child in inside if not child.cores | child.gpus)
    return Domain(kind, cores, gpus, max(memory, bare + sum(child.memory for child in children)), children)


def _nest(domains: list[Domain], depth: int = 0) -> tuple[Domain, ...]:
    """Make a tree of domains that were listed side by side. One that straddles two others is left out."""
    if depth > MAX_DEPTH:
        raise FormatError(f"a node's domains are nested more than {MAX_DEPTH} deep")
    outer: list[tuple[Domain, list[Domain]]] = []
    cores = gpus = 0
    for domain in sorted(domains, key=lambda each: (-each.cores.bit_count(), each.type != "socket")):
        if domain.cores & cores or (not domain.cores and domain.gpus & gpus):
            for parent, children in outer:
                if not (domain.cores & ~parent.cores if domain.cores else domain.gpus & ~parent.gpus):
                    children.append(domain)
                    break
        elif domain.cores | domain.gpus:
            outer.append((domain, []))
            cores, gpus = cores | domain.cores, gpus | domain.gpus
    nested = []
    gpus = 0
    for parent, extra in sorted(outer, key=lambda pair: (not pair[0].cores, pair[0].cores & -pair[0].cores)):
        if extra:
            inner = _nest([*parent.children, *extra], depth + 1)
            memory = max(parent.memory, sum(child.memory for child in inner))
            own = parent.gpus
            for child in inner:
                own |= child.gpus
            parent = Domain(parent.type, parent.cores, own, memory, inner)
        nested.append(_without_gpus(parent, gpus))  # a GPU that is listed twice stays with the first
        gpus |= parent.gpus
    return tuple(nested)


def _without_gpus(domain: Domain, gpus: int) -> Domain:
    if not domain.gpus & gpus:
        return domain
    children = tuple(_without_gpus(child, gpus) for child in domain.children)
    return replace(domain, gpus=domain.gpus & ~gpus, children=children)


def split_by_layout(ranks: BitMap, layouts: list[tuple[BitMap, Layout]]) -> Iterator[tuple[BitMap, Layout]]:
    """Those that have none come last, with an empty one."""
    for having, layout in [*layouts, (ranks, Layout())]:
        if part := ranks & having:
            ranks = ranks - part
            yield part, layout


def merge_layouts(layouts: Iterable[tuple[BitMap, Layout]]) -> list[tuple[BitMap, Layout]]:
    """One item for each distinct layout that says anything."""
    merged: dict[Layout, BitMap] = {}
    for ranks, layout in layouts:
        merged.setdefault(layout, BitMap()).update(ranks)
    return [(ranks, layout) for layout, ranks in merged.items() if ranks and layout != Layout()]

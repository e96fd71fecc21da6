"""The machine: its kinds of node, levels and properties, and which targets are up, down or gone."""

from collections.abc import Iterable, Iterator

from pyroaring import BitMap

from fluxsched.core.model.amounts import Amounts, Totals
from fluxsched.core.model.events import Inventory, Update
from fluxsched.core.model.parts import Unit
from fluxsched.core.model.placement import NO_RANKS, NOTHING, NodeShare, Placement
from fluxsched.core.model.unit_count import WHOLE_NODE
from fluxsched.core.resources.node_type import NodeType
from fluxsched.core.resources.topology_level import TopologyLevel
from fluxsched.formats.hostlist import HostMap
from fluxsched.formats.resource_set import Entry, merge_entries
from fluxsched.formats.topology import Layout, Topology

NO_SHARE: NodeShare = (0, 0, 0)


def union(bitmaps: Iterable[BitMap]) -> BitMap:
    return BitMap.union(NO_RANKS, NO_RANKS, *bitmaps)


class _TypeOf(dict[int, NodeType]):
    """Filled as ranks are asked for, since only partly used nodes ever are."""

    def __init__(self, node_types: list[NodeType]) -> None:
        self._node_types = node_types

    def __missing__(self, rank: int) -> NodeType:
        node_type = self[rank] = next(node_type for node_type in self._node_types if rank in node_type.ranks)
        return node_type


class Cluster:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.ranks = union(entry.ranks for entry in inventory.entries)
        self.hosts = HostMap(self.ranks, [inventory.nodelist])
        self.node_types = sorted(
            _node_types(inventory),
            key=lambda node_type: (node_type.gpus, node_type.cores, node_type.memory, node_type.ranks.min()),
        )
        self.type_of = _TypeOf(self.node_types)
        by_size: dict[tuple[int, int], list[BitMap]] = {}
        for node_type in self.node_types:
            by_size.setdefault((node_type.gpus, node_type.cores), []).append(node_type.ranks)
        self.sizes = [union(ranks) for ranks in by_size.values()]  # the smallest nodes first
        self.with_gpus = union(node_type.ranks for node_type in self.node_types if node_type.gpus)
        self.some_have_gpus = 0 < len(self.with_gpus) < len(self.ranks)
        self.most_cores = max((node_type.cores for node_type in self.node_types), default=0)
        self.most_gpus = max((node_type.gpus for node_type in self.node_types), default=0)
        self.counts_memory = any(node_type.memory for node_type in self.node_types)
        self.flat = all(node_type.flat for node_type in self.node_types)
        self.levels = [TopologyLevel(level, self.ranks) for level in inventory.topology.levels]
        self.level_named = {level.type: level for level in self.levels}
        self.properties: dict[str, BitMap] = {}
        self._change_properties(inventory.properties, {})
        self._change_properties(inventory.topology.properties, {})
        self.present = self.ranks  # all but the shrunk
        self.up = inventory.up & self.ranks
        self.expiration = inventory.expiration

    @property
    def down(self) -> BitMap:
        return self.present - self.up

    @property
    def shrunk(self) -> BitMap:
        return self.ranks - self.present

    def update(self, change: Update) -> None:
        """Bitmaps are replaced, never changed, so that whoever holds one may keep it."""
        self.present = self.present - change.shrink
        self.up = ((self.up | change.up) - change.down) & self.present
        self._change_properties(change.property_add, change.property_remove)
        if change.expiration is not None:
            self.expiration = change.expiration

    def _change_properties(self, add: dict[str, BitMap], remove: dict[str, BitMap]) -> None:
        for name, ranks in add.items():
            self.properties[name] = self.properties.get(name, NO_RANKS) | (ranks & self.ranks)
        for name, ranks in remove.items():
            if name in self.properties:
                self.properties[name] = self.properties[name] - ranks

    def inventory(self) -> Inventory:
        """The machine as it is now, but with its shrunk targets only down."""
        first = self._inventory
        topology = Topology(first.topology.layouts, first.topology.levels)
        return Inventory(
            first.entries, first.nodelist, dict(self.properties), self.up, self.expiration, topology
        )

    def totals(self, placement: Placement) -> Totals:
        cores = gpus = 0
        whole = placement.whole
        if whole and len(self.sizes) == 1:
            cores, gpus = len(whole) * self.most_cores, len(whole) * self.most_gpus
        elif whole:
            for node_type in self.node_types:
                nodes = whole.intersection_cardinality(node_type.ranks)
                cores += nodes * node_type.cores
                gpus += nodes * node_type.gpus
        for share in placement.shares.values():
            cores += share[0].bit_count()
            gpus += share[1].bit_count()
        return Totals(len(whole) + len(placement.shares), cores, gpus)

    def amounts(self, placement: Placement) -> Amounts:
        _, cores, gpus = self.totals(placement)
        return Amounts(1000 * cores, 1000 * gpus, self.memory(placement))

    def units(self, unit: Unit, ranks: BitMap) -> int:
        """How many of a unit these nodes hold when they are empty."""
        return sum(
            ranks.intersection_cardinality(node_type.ranks)
            * (1 if unit is WHOLE_NODE else node_type.capacity(node_type.full, unit, node_type.cores))
            for node_type in self.node_types
        )

    def reach(self, placement: Placement) -> BitMap:
        """The nodes whose waiting jobs could want some of it."""
        return placement.ranks

    def in_service(self, placement: Placement) -> bool:
        """Whether it has no drained device."""
        return True

    def lendable(self, placement: Placement, keeps_memory: bool) -> Placement:
        """What a paused job can lend: its cores, and the memory of its whole nodes if it asked for none."""
        shares = {rank: (share[0], 0, 0) for rank, share in placement.shares.items()}
        whole = NO_RANKS
        for node_type in self.node_types:
            ranks = placement.whole & node_type.ranks
            if node_type.gpus or (node_type.memory and keeps_memory):
                lent = (node_type.full[0], 0, 0 if keeps_memory else node_type.memory)
                shares.update(dict.fromkeys(ranks, lent))
            else:
                whole = whole | ranks
        return Placement(whole, shares)

    def memory(self, placement: Placement) -> int:
        whole = sum(
            placement.whole.intersection_cardinality(node_type.ranks) * node_type.memory
            for node_type in self.node_types
        )
        return whole + sum(share[2] for share in placement.shares.values())

    def entries(self, placement: Placement) -> list[Entry]:
        whole = (
            Entry(part, *node_type.full[:2])
            for node_type in self.node_types
            if (part := placement.whole & node_type.ranks)
        )
        by_ids: dict[tuple[int, int], list[int]] = {}
        for rank, (cores, gpus, _) in placement.shares.items():
            by_ids.setdefault((cores, gpus), []).append(rank)
        return merge_entries([*whole, *(Entry(BitMap(ranks), *ids) for ids, ranks in by_ids.items())])

    def placement(self, entries: Iterable[Entry]) -> Placement:
        """What `entries` name on this machine. Whatever it no longer has is left out."""
        whole = NO_RANKS
        shares: dict[int, NodeShare] = {}
        for entry in entries:
            for node_type in self.node_types:
                share = (entry.cores & node_type.full[0], entry.gpus & node_type.full[1], 0)
                if share[:2] == node_type.full[:2]:
                    whole = whole | (entry.ranks & node_type.ranks)
                elif share != NO_SHARE:
                    shares.update(dict.fromkeys(entry.ranks & node_type.ranks, share))
        return Placement(whole, shares)

    def share(self, placement: Placement, rank: int) -> NodeShare:
        return self.type_of[rank].full if rank in placement.whole else placement.shares.get(rank, NO_SHARE)

    def join(self, placements: Iterable[Placement]) -> Placement:
        """The sum of placements that do not overlap."""
        given = [each for each in placements if each]
        if len(given) < 2:
            return given[0] if given else NOTHING
        shares: dict[int, NodeShare] = {}
        for placement in given:
            for rank, share in placement.shares.items():
                old = shares.get(rank)
                shares[rank] = (old[0] | share[0], old[1] | share[1], old[2] + share[2]) if old else share
        return self._tidy(union(each.whole for each in given if each.whole), shares.items())

    def cover(self, one: Placement, other: Placement) -> Placement:
        """The sum of two placements that may overlap."""
        return self.join([one, self.minus(other, one)])

    def common(self, one: Placement, other: Placement) -> Placement:
        shares = []
        for rank in self._shared_ranks(one, other):
            mine, theirs = self.share(one, rank), self.share(other, rank)
            shares.append((rank, (mine[0] & theirs[0], mine[1] & theirs[1], min(mine[2], theirs[2]))))
        return self._tidy(one.whole & other.whole, shares)

    def minus(self, one: Placement, other: Placement) -> Placement:
        if not other:
            return one
        shares = dict(one.shares)
        for rank in self._shared_ranks(one, other):
            mine, theirs = self.share(one, rank), self.share(other, rank)
            shares[rank] = (mine[0] & ~theirs[0], mine[1] & ~theirs[1], max(0, mine[2] - theirs[2]))
        return self._tidy(one.whole - other.ranks, shares.items())

    def _shared_ranks(self, one: Placement, other: Placement) -> BitMap:
        """The nodes that both are on, but for those that both have whole."""
        return (one.ranks & other.ranks) - (one.whole & other.whole)

    def _tidy(self, whole: BitMap, shares: Iterable[tuple[int, NodeShare]]) -> Placement:
        partial = {}
        for rank, share in shares:
            if share == self.type_of[rank].full:
                whole.add(rank)
            elif share != NO_SHARE:
                partial[rank] = share
        return Placement(whole, partial)


def _node_types(inventory: Inventory) -> Iterator[NodeType]:
    alike: dict[tuple[int, int, Layout], list[BitMap]] = {}
    for entry in inventory.entries:
        rest = entry.ranks
        for ranks, layout in [*inventory.topology.layouts, (rest, Layout())]:
            if part := rest & ranks:
                alike.setdefault((entry.cores, entry.gpus, layout), []).append(part)
                rest = rest - part
    return (NodeType(union(parts), *description) for description, parts in alike.items())

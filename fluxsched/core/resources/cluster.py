"""Placements on the cluster: what they amount to, how R names them, and their sums and differences."""

from collections.abc import Callable, Iterable

from pyroaring import BitMap

from fluxsched.core.model.amounts import Amounts, Totals
from fluxsched.core.model.events import Inventory
from fluxsched.core.model.parts import Unit
from fluxsched.core.model.placement import (
    NO_RANKS,
    NO_SHARE,
    NOTHING,
    NodeShare,
    Placement,
    Pooled,
)
from fluxsched.core.model.unit_count import WHOLE_NODE
from fluxsched.core.resources import arithmetic
from fluxsched.core.resources.arithmetic import add_tallies, combine_tallies, thousandths
from fluxsched.core.resources.demand import Demand
from fluxsched.core.resources.node_type import NodeType
from fluxsched.core.resources.nodes import Nodes, union
from fluxsched.formats.extras import Extras, Share
from fluxsched.formats.resource_set import Entry, merge_entries
from fluxsched.formats.topology import Device

__all__ = ["Cluster", "union"]


class Cluster(Nodes):
    def __init__(self, inventory: Inventory) -> None:
        super().__init__(inventory)
        self.demand = Demand(self.capacity)

    def _whole_by_type(self, placement: Placement) -> list[tuple[NodeType, int]]:
        whole = placement.whole
        if len(self.node_types) == 1 or not whole:
            return [(self.node_types[0], len(whole))] if whole else []
        return [
            (each, nodes)
            for each in self.types_of(whole)
            if (nodes := whole.intersection_cardinality(each.ranks))
        ]

    def totals(self, placement: Placement) -> Totals:
        cores = gpus = 0
        whole = placement.whole
        if whole and len(self.sizes) == 1:
            cores, gpus = len(whole) * self.most_cores, len(whole) * self.most_gpus
        elif whole:
            for node_type, nodes in self._whole_by_type(placement):
                cores += nodes * node_type.cores
                gpus += nodes * node_type.gpus
        for share in placement.shares.values():
            cores += share.cores.bit_count() + len(share.core_parts)
            gpus += share.gpus.bit_count() + len(share.gpu_parts)
        return Totals(len(whole) + len(placement.shares), cores, gpus)

    def amounts(self, placement: Placement) -> Amounts:
        total = Amounts()
        for node_type, nodes in self._whole_by_type(placement):
            _count_in(total, node_type.full, nodes)
        for share in placement.shares.values():
            _count_in(total, share, 1)
        for (_, name, _), amount in placement.pooled:
            total.counts[name] = total.counts.get(name, 0) + amount
        return total

    def capacity(self) -> Amounts:
        """All that the cluster has, up or not."""
        return self.amounts(Placement(self.present, {}, 0, tuple(self.pools.sizes.items())))

    def units(self, unit: Unit, ranks: BitMap) -> int:
        """How many of a plain unit these nodes hold when they are empty."""
        return sum(
            nodes * (1 if unit is WHOLE_NODE else node_type.capacity(node_type.full, unit, node_type.cores))
            for node_type, nodes in self._whole_by_type(Placement(ranks, {}))
        )

    def reach(self, placement: Placement) -> BitMap:
        """The nodes whose waiting jobs could want some of it."""
        return (
            placement.ranks | self.pools.served_by(placement.pooled) if placement.pooled else placement.ranks
        )

    def in_service(self, placement: Placement) -> bool:
        """Whether it has no drained device."""
        return not (self.drained and self.drains.touch(placement))

    def lendable(self, placement: Placement, keeps_memory: bool) -> Placement:
        """What a paused job can lend: its cores, and the memory of its whole nodes if it asked for none."""
        shares = {
            rank: NodeShare(share.cores, core_parts=share.core_parts)
            for rank, share in placement.shares.items()
            if share.core_ids
        }
        whole = NO_RANKS
        for node_type, _ in self._whole_by_type(placement):
            ranks, full = placement.whole & node_type.ranks, node_type.full
            lent = NodeShare(full.cores, 0, 0 if keeps_memory else full.memory, full.core_parts)
            if lent == full:
                whole = whole | ranks
            else:
                shares.update(dict.fromkeys(ranks, lent))
        return Placement(whole, shares)

    def entries(self, placement: Placement) -> list[Entry]:
        """The ids of which it has any. R cannot name a node without a core, so the lowest stands in."""
        whole = (
            Entry(placement.whole & node_type.ranks, node_type.core_ids, node_type.gpu_ids)
            for node_type, _ in self._whole_by_type(placement)
        )
        by_ids: dict[tuple[int, int], list[int]] = {}
        for rank, share in placement.shares.items():
            cores = share.core_ids or (ids := self.type_of[rank].core_ids) & -ids
            by_ids.setdefault((cores, share.gpu_ids), []).append(rank)
        return merge_entries([*whole, *(Entry(BitMap(ranks), *ids) for ids, ranks in by_ids.items())])

    def extras(self, placement: Placement) -> Extras | None:
        """What `entries` cannot say, if there is any: shares of ids, devices and counts."""
        shares = [
            Share(kind, rank, id, amount)
            for rank, share in placement.shares.items()
            if share.core_parts or share.gpu_parts
            for kind, parts in (("core", share.core_parts), ("gpu", share.gpu_parts))
            for id, amount in parts
        ]
        if not (shares or placement.pooled or self.node_stocks):
            return None
        held: list[tuple[int | None, str, str, int]] = []
        for node_type, _ in self._whole_by_type(placement):
            for rank in placement.whole & node_type.ranks if node_type.full.counts else ():
                held += [(rank, *key, amount) for key, amount in node_type.full.counts]
        held += [
            (rank, *key, amount) for rank, share in placement.shares.items() for key, amount in share.counts
        ]
        held += [(None, name, id, amount) for (_, name, id), amount in placement.pooled]
        counts: dict[str, int] = {}
        for _, name, id, amount in held:
            if not id:
                counts[name] = counts.get(name, 0) + amount
        devices = [Device(name, id, rank) for rank, name, id, _ in held if id]
        return Extras(shares, devices, counts) if shares or held else None

    def placement(self, entries: Iterable[Entry]) -> Placement:
        """The cores and GPUs that `entries` name. Whatever the cluster no longer has is left out."""
        whole = NO_RANKS
        shares: dict[int, NodeShare] = {}
        for entry in entries:
            for node_type, _ in self._whole_by_type(Placement(entry.ranks & self.ranks, {})):
                share = NodeShare(entry.cores & node_type.core_ids, entry.gpus & node_type.gpu_ids)
                if (share.cores, share.gpus) == (node_type.core_ids, node_type.gpu_ids):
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
        pooled: dict[tuple[str, str, str], int] = {}
        for placement in given:
            for rank, share in placement.shares.items():
                shares[rank] = arithmetic.add(shares[rank], share) if rank in shares else share
            for key, amount in placement.pooled:
                pooled[key] = pooled.get(key, 0) + amount
        whole = union(each.whole for each in given if each.whole)
        return self.tidy(whole, shares.items(), tuple(sorted(pooled.items())))

    def cover(self, one: Placement, other: Placement) -> Placement:
        """The sum of two placements that may overlap: an id counts once, and amounts add up to the node's."""
        whole = one.whole | other.whole
        shares = {rank: share for rank, share in (one.shares | other.shares).items() if rank not in whole}
        for rank in shares.keys() & one.shares.keys() & other.shares.keys():
            both = arithmetic.add(one.shares[rank], other.shares[rank])
            shares[rank] = arithmetic.common(both, self.type_of[rank].full)
        return self.tidy(whole, shares.items(), add_tallies(one.pooled, other.pooled))

    def common(self, one: Placement, other: Placement) -> Placement:
        shares = self._on_shared_nodes(arithmetic.common, one, other)
        pooled = combine_tallies(arithmetic.least, one.pooled, other.pooled)
        return self.tidy(one.whole & other.whole, shares.items(), pooled)

    def minus(self, one: Placement, other: Placement) -> Placement:
        if not other:
            return one
        shares = one.shares | self._on_shared_nodes(arithmetic.without, one, other)
        pooled = combine_tallies(arithmetic.beyond, one.pooled, other.pooled)
        return self.tidy(one.whole - other.ranks, shares.items(), pooled)

    def _on_shared_nodes(
        self, operation: Callable[[NodeShare, NodeShare], NodeShare], one: Placement, other: Placement
    ) -> dict[int, NodeShare]:
        """For the nodes that both are on, but for those that both have whole."""
        ranks = (one.ranks & other.ranks) - (one.whole & other.whole)
        return {rank: operation(self.share(one, rank), self.share(other, rank)) for rank in ranks}

    def tidy(self, whole: BitMap, shares: Iterable[tuple[int, NodeShare]], pooled: Pooled = ()) -> Placement:
        """Full shares are added to `whole`, which must be a new bitmap, and empty ones are dropped."""
        partial = {}
        for rank, share in shares:
            if share == self.type_of[rank].full:
                whole.add(rank)
            elif share != NO_SHARE:
                partial[rank] = share
        return Placement(whole, partial, 0, pooled)


def _count_in(total: Amounts, share: NodeShare, times: int) -> None:
    total.millicores += times * thousandths(share.cores, share.core_parts)
    total.milligpus += times * thousandths(share.gpus, share.gpu_parts)
    total.memory += times * share.memory
    for (name, _), amount in share.counts:
        total.counts[name] = total.counts.get(name, 0) + times * amount

"""The cluster as it stands: its nodes and their groups, what is up, and what has joined, changed or gone."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.model.events import Inventory, Update
from fluxsched.core.model.placement import NO_RANKS, NodeShare, Placement, only_pooled
from fluxsched.core.resources.drains import Drains
from fluxsched.core.resources.node_type import NodeType
from fluxsched.core.resources.pools import Pools
from fluxsched.core.resources.topology_level import TopologyLevel
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.hostlist import HostMap
from fluxsched.formats.idset import format_mask
from fluxsched.formats.resource_set import Entry, merge_entries
from fluxsched.formats.topology import Device, Layout, Level, Stock, Topology

_Hardware = tuple[int, int, Layout]  # core ids, GPU ids, and the rest
_NO_LAYOUT = Layout()


def union(bitmaps: Iterable[BitMap]) -> BitMap:
    return BitMap.union(NO_RANKS, NO_RANKS, *bitmaps)


class _TypeOf(dict[int, NodeType]):
    """Filled as ranks are asked for, since only partly used nodes ever are."""

    def __init__(self, node_types: Iterable[NodeType]) -> None:
        self._node_types = node_types

    def __missing__(self, rank: int) -> NodeType:
        node_type = self[rank] = next(node_type for node_type in self._node_types if rank in node_type.ranks)
        return node_type


class Nodes:
    """Its bitmaps are replaced, never changed, so that whoever holds one may keep it."""

    def __init__(self, inventory: Inventory) -> None:
        self.growing = inventory.growing
        self.expiration = inventory.expiration
        self.ranks = self.present = self.up = NO_RANKS  # present: all but the shrunk
        self.hosts = HostMap(NO_RANKS, [])
        self.properties: dict[str, BitMap] = {}
        self.drained: dict[Device, str] = {}  # with their reasons
        self.drains = Drains()
        self._types: dict[_Hardware, NodeType] = {}
        self._levels: dict[str, Level] = {}
        self._stocks: tuple[Stock, ...] = ()
        self.type_of = _TypeOf(self._types.values())
        self.add(inventory)

    @property
    def down(self) -> BitMap:
        return self.present - self.up

    @property
    def shrunk(self) -> BitMap:
        return self.ranks - self.present

    def update(self, change: Update) -> None:
        self.present = self.present - change.shrink
        self.up = ((self.up | change.up) - change.down) & self.present
        self._change_properties(change.property_add, change.property_remove, self.ranks)
        if change.expiration is not None:
            self.expiration = change.expiration

    def _change_properties(self, add: dict[str, BitMap], remove: dict[str, BitMap], among: BitMap) -> None:
        for name, ranks in add.items():
            self.properties[name] = self.properties.get(name, NO_RANKS) | (ranks & among)
        for name, ranks in remove.items():
            if name in self.properties:
                self.properties[name] = self.properties[name] - ranks

    def add(self, inventory: Inventory) -> BitMap:
        """These nodes join, or replace those of the same ranks. Returns the ranks with new hardware.

        A rank that has been shrunk stays so. The cluster's stocks replace those of the same type.
        """
        topology = inventory.topology
        ranks = union(entry.ranks for entry in inventory.entries)
        if ranks:
            self.hosts.add(ranks, [inventory.nodelist])  # first, since only this can fail
        known = ranks & self.ranks
        self.ranks, self.present = self.ranks | ranks, self.present | (ranks - known)
        self.up = self.up | (inventory.up & ranks & self.present)
        changed = self._sort_into_types(inventory, known)
        if known:
            self.properties = {name: having - known for name, having in self.properties.items()}
        for properties in (inventory.properties, topology.properties):
            self._change_properties(properties, {}, ranks)
        self._regroup(topology.levels, ranks, known)
        replaced = {stock.type for stock in topology.stocks}
        self._stocks = (*(stock for stock in self._stocks if stock.type not in replaced), *topology.stocks)
        self._summarize()
        if known or replaced or topology.drained:
            self._drain_again([*self.drained.items(), *topology.drained])
        return changed

    def _sort_into_types(self, inventory: Inventory, known: BitMap) -> BitMap:
        changed = BitMap()
        for hardware, ranks in _by_hardware(inventory):
            if hardware not in self._types:
                self._types[hardware] = NodeType(NO_RANKS, *hardware)
            node_type = self._types[hardware]
            if not (moved := ranks - node_type.ranks):
                continue
            for other in self._types.values() if moved.intersect(known) else ():
                if other.ranks.intersect(moved):
                    other.ranks = other.ranks - moved
            node_type.ranks = node_type.ranks | moved
            changed |= moved
        for rank in changed & known:
            self.type_of.pop(rank, None)
        for hardware in [hardware for hardware, node_type in self._types.items() if not node_type.ranks]:
            del self._types[hardware]
        return changed

    def _regroup(self, levels: list[Level], ranks: BitMap, known: BitMap) -> None:
        for name, level in self._levels.items() if known else ():
            groups = {group: rest for group, nodes in level.groups.items() if (rest := nodes - known)}
            self._levels[name] = Level(name, groups, {k: v for k, v in level.stocks.items() if k in groups})
        if self._levels.keys() <= {level.type for level in levels}:  # then their order is the new one
            self._levels = {each.type: self._levels.get(each.type, Level(each.type, {})) for each in levels}
        for level in levels:
            old = self._levels.get(level.type, Level(level.type, {}))
            joined = {
                name: old.groups.get(name, NO_RANKS) | (nodes & ranks) for name, nodes in level.groups.items()
            }
            self._levels[level.type] = Level(level.type, old.groups | joined, old.stocks | level.stocks)
        self._levels = {name: level for name, level in self._levels.items() if any(level.groups.values())}

    def _summarize(self) -> None:
        node_types = self.node_types = sorted(
            self._types.values(), key=lambda each: (each.gpus, each.cores, each.memory, each.ranks.min())
        )
        self._place_of = {node_type: at for at, node_type in enumerate(node_types)}
        by_size: dict[tuple[int, int], list[BitMap]] = {}
        for node_type in node_types:
            by_size.setdefault((node_type.gpus, node_type.cores), []).append(node_type.ranks)
        self.sizes = [union(ranks) for ranks in by_size.values()]  # the smallest nodes first
        self.with_gpus = union(ranks for (gpus, _), ranks in zip(by_size, self.sizes, strict=True) if gpus)
        self.some_have_gpus = 0 < len(self.with_gpus) < len(self.ranks)
        self.most_cores = max((cores for _, cores in by_size), default=0)
        self.most_gpus = max((gpus for gpus, _ in by_size), default=0)
        self.flat = all(node_type.flat for node_type in node_types)
        self.domain_types = {name for node_type in node_types for name in node_type.domains}
        self.node_stocks = {stock.type for node_type in node_types for stock in node_type.layout.stocks}
        self.gpu_properties = {name for each in node_types for name, _ in each.layout.gpu_properties}
        self.levels = [TopologyLevel(level, self.ranks) for level in self._levels.values()]
        self.level_named = {level.type: level for level in self.levels}
        self.pools = Pools(zip(self._levels.values(), self.levels, strict=True), self._stocks, self.ranks)

    def types_of(self, ranks: BitMap) -> Sequence[NodeType]:
        """The types of these nodes and perhaps others, smallest first, at a cost that follows the fewer."""
        if len(ranks) >= len(self.node_types):
            return self.node_types
        return sorted(
            {self.type_of[rank] for rank in ranks if rank in self.ranks}, key=self._place_of.__getitem__
        )

    def inventory(self) -> Inventory:
        """The cluster as it is now, but with its shrunk targets only down."""
        types = self.node_types
        layouts = [(each.ranks, each.layout) for each in types if each.layout != _NO_LAYOUT]
        return Inventory(
            merge_entries(Entry(each.ranks, each.core_ids, each.gpu_ids) for each in types),
            self.hosts.hostlist(self.ranks),
            dict(self.properties),
            self.up,
            self.expiration,
            Topology(layouts, list(self._levels.values()), {}, self._stocks, list(self.drained.items())),
            self.growing,
        )

    def locate(self, device: Device) -> Placement:
        """All of one device. Raises FormatError, which says what there is instead."""
        name, id, rank = device.type, device.id, device.rank
        if rank is None:
            if (key := self.pools.devices.get((name, id))) is None:
                raise FormatError(f"there is no {quoted(name)} named {quoted(id)} outside the nodes")
            return only_pooled(((key, self.pools.sizes[key]),))
        if rank not in self.ranks:
            raise FormatError(f"there is no execution target {rank}")
        node_type = self.type_of[rank]
        if name == "gpu":
            if id.isascii() and id.isdigit() and len(id) < 10 and node_type.gpu_ids >> int(id) & 1:
                return Placement(NO_RANKS, {rank: NodeShare(gpus=1 << int(id))})
            has = f"its GPUs are {format_mask(node_type.gpu_ids)}" if node_type.gpus else "it has 0 GPUs"
            raise FormatError(f"{self.hosts.name(rank)} has no GPU {quoted(id)}: {has}")
        if id and (size := dict(node_type.full.counts).get((name, id))):
            return Placement(NO_RANKS, {rank: NodeShare(counts=(((name, id), size),))})
        raise FormatError(f"{self.hosts.name(rank)} has no {quoted(name)} named {quoted(id)}")

    def drain(self, device: Device, reason: str = "") -> None:
        """Without a reason, a device that is drained already keeps the one it has."""
        located, device = self.locate(device), _canonical(device)
        if device not in self.drained:
            self.drains.mark(located, True)
        self.drained[device] = reason or self.drained.get(device, "")

    def undrain(self, device: Device) -> None:
        located = self.locate(device)
        if self.drained.pop(_canonical(device), None) is not None:
            self.drains.mark(located, False)

    def _drain_again(self, drained: list[tuple[Device, str]]) -> None:
        """After a change of hardware. A device that is gone is forgotten."""
        self.drained.clear()
        self.drains.clear()
        for device, reason in drained:
            with suppress(FormatError):
                self.drain(device, reason)


def _canonical(device: Device) -> Device:
    return replace(device, id=str(int(device.id))) if device.type == "gpu" else device


def _by_hardware(inventory: Inventory) -> Iterator[tuple[_Hardware, BitMap]]:
    for entry in inventory.entries:
        rest = entry.ranks
        for ranks, layout in inventory.topology.layouts:
            if rest.intersect(ranks):
                yield (entry.cores, entry.gpus, layout), rest & ranks
                rest = rest - ranks
        if rest:
            yield (entry.cores, entry.gpus, _NO_LAYOUT), rest

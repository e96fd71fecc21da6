"""The nodes in RFC 28's terms: each response says what has changed since the last."""

from collections import defaultdict

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.formats.hostlist import HostMap, compress_hosts
from fluxsched.formats.idset import format_idset
from fluxsched.formats.resource_set import Entry, R, ResourceSet
from fluxsched.formats.topology import Layout, Level, Stock, Topology
from fluxsched.importers.kubernetes.quantities import GPU_VENDORS
from fluxsched.importers.models import gpu_properties
from fluxsched.kubernetes.locks import Locks
from fluxsched.kubernetes.node_sets import NodeSets
from fluxsched.kubernetes.nodes import Node, Nodes
from fluxsched.kubernetes.settings import KubernetesSettings
from fluxsched.kubernetes.sizes import Size
from fluxsched.protocol.payloads import AcquireResponse

_MODEL_LABELS = {"nvidia.com/gpu": "nvidia.com/gpu.product", "amd.com/gpu": "amd.com/gpu.product-name"}
_MOST_IDS = 2**16


class _Description(Struct, frozen=True):
    """What the scheduler cannot be told of a node without being told all of it again."""

    size: Size
    groups: tuple[str | None, ...]  # by level
    properties: tuple[str, ...]


class Inventory:
    def __init__(self, nodes: Nodes, node_sets: NodeSets, locks: Locks, settings: KubernetesSettings) -> None:
        self._locks = locks
        self._lock_names: tuple[str, ...] = ()
        self._nodes, self._node_sets, self._settings = nodes, node_sets, settings
        self._described: dict[int, _Description] = {}
        self._up = BitMap()
        self._properties: dict[str, BitMap] = {}
        self.touched = BitMap()  # the ranks that may have changed

    def first(self) -> AcquireResponse:
        self.touched = self._nodes.present.copy()
        resources, topology = self._write(self._changed_nodes())
        self._up = self._node_sets.up
        return AcquireResponse(resources, format_idset(self._up), topology=topology, growing=True)

    def changes(self) -> AcquireResponse | None:
        news = AcquireResponse()
        if gone := BitMap(rank for rank in self.touched if rank not in self._nodes.present):
            known = [rank for rank in gone if self._described.pop(rank, None)]
            news.shrink = format_idset(BitMap(known))
        changed = self._changed_nodes()
        added = BitMap(node.rank for node in changed)
        if changed:
            news.add, news.topology = self._write(changed)
            self._node_sets.nodes_changed()
        if changed or gone:
            self._properties = {name: ranks - added - gone for name, ranks in self._properties.items()}
        up = self._node_sets.up
        news.up, news.down = format_idset(up - (self._up - added)), format_idset(self._up - up - gone)
        self._up = up
        for node_set in self._node_sets.refresh():
            before = self._properties.get(node_set.name, BitMap())
            self._properties[node_set.name] = node_set.ranks
            if more := node_set.ranks - before:
                news.property_add[node_set.name] = format_idset(more)
            if fewer := before - node_set.ranks:
                news.property_remove[node_set.name] = format_idset(fewer)
        return news if news != AcquireResponse() else None

    def _changed_nodes(self) -> list[Node]:
        if self._locks.names != self._lock_names:
            self._lock_names = self._locks.names
            self.touched |= self._nodes.present
        changed = []
        for rank in self.touched & self._nodes.present:
            node = self._nodes.ranked[rank]
            if (description := self._describe(node)) != self._described.get(rank):
                self._described[rank] = description
                changed.append(node)
        self.touched.clear()
        return changed

    def _describe(self, node: Node) -> _Description:
        labels = node.labels
        properties = [f"{key}={labels[key]}" for key in self._settings.property_labels if key in labels]
        for resource, vendor in GPU_VENDORS.items():
            if resource in node.allocatable:
                properties += gpu_properties(vendor, labels.get(_MODEL_LABELS[resource], ""))
        groups = tuple(map(labels.get, self._settings.level_labels.values()))
        locks = ((name, 1) for name in self._lock_names)
        return _Description(Size.of([*self._nodes.capacity(node).items(), *locks]), groups, tuple(properties))

    def _write(self, nodes: list[Node]) -> tuple[R, Topology]:
        """The nodes are in the order of their ranks."""
        by_size: defaultdict[Size, BitMap] = defaultdict(BitMap)
        properties: defaultdict[str, BitMap] = defaultdict(BitMap)
        levels = [Level(name, {}) for name in self._settings.level_labels]
        for node in nodes:
            description = self._described[node.rank]
            by_size[description.size].add(node.rank)
            for name in description.properties:
                properties[name].add(node.rank)
            for level, group in zip(levels, description.groups, strict=True):
                if group:
                    level.groups.setdefault(group, BitMap()).add(node.rank)
        entries = [
            Entry(ranks, _ids(max(1, -(-size.millicores // 1000))), _ids(size.gpus))
            for size, ranks in by_size.items()
        ]
        layouts = [(ranks, _layout(size)) for size, ranks in by_size.items()]
        ranks = BitMap(node.rank for node in nodes)
        hosts = HostMap(ranks, [compress_hosts(node.name for node in nodes)] if nodes else [])
        resources = ResourceSet(entries, ranks, hosts, dict(properties))
        return resources.to_r(), Topology(layouts, [level for level in levels if level.groups])


def _ids(count: int) -> int:
    return (1 << min(count, _MOST_IDS)) - 1


def _layout(size: Size) -> Layout:
    stocks = tuple(Stock(name, amount) for name, amount in size.counts)
    return Layout(memory=size.memory, stocks=stocks, millicores=min(size.millicores, 1000 * _MOST_IDS))

"""One node's hardware as its sources tell it, and the layout that the scheduler makes of that."""

from itertools import combinations, islice

from msgspec import Struct, field
from msgspec.structs import replace

from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import MAX_UNIT_ID, bits
from fluxsched.formats.scheduling.fitting import enclose
from fluxsched.formats.topology import Domain, GpuLink, Layout, Stock
from fluxsched.importers.devices.interface import Device, DeviceLink
from fluxsched.importers.devices.weights import SAME_CARD
from fluxsched.importers.models import gpu_properties

MAX_GPUS = 256

_FACTS = ("model", "card", "memory", "uuid", "profile")


class Gpus(Struct):
    """One vendor's devices, by its own indexes."""

    devices: dict[int, Device] = field(default_factory=dict)
    links: list[DeviceLink] = field(default_factory=list)
    near: dict[int, int] = field(default_factory=dict)  # the nearest cores, where a source names them

    def add(self, device: Device) -> None:
        """Add a device, or what was not yet known of it."""
        if not 0 <= device.index < MAX_GPUS:
            raise FormatError(f"a GPU's number must be below {MAX_GPUS}")
        known = self.devices.get(device.index, device)
        numa = device.numa if known.numa is None else known.numa
        facts = {name: getattr(known, name) or getattr(device, name) for name in _FACTS}
        self.devices[device.index] = replace(known, numa=numa, **facts)

    def merge(self, other: "Gpus") -> None:
        for device in other.devices.values():
            self.add(device)
        self.links += other.links


class Numa(Struct):
    cores: int = 0
    memory: int = 0  # MiB


class Node(Struct):
    name: str = ""
    cores: int = 0
    sockets: list[int] = field(default_factory=list)
    numas: dict[int, Numa] = field(default_factory=dict)  # by the operating system's number
    memory: int = 0  # MiB, where that is not the sum of the NUMA nodes'
    gpus: dict[str, Gpus] = field(default_factory=dict)  # by vendor
    counted: bool = False  # the source has only counts of CPUs, which may be hardware threads
    counts: tuple[Stock, ...] = ()

    def merge(self, other: "Node") -> None:
        """Add what another source says of the same node. Cores come from the first that names any."""
        take_cores = not self.cores
        self.name = self.name or other.name
        if take_cores:
            self.cores, self.sockets, self.numas = other.cores, other.sockets, other.numas
            self.memory, self.counted = other.memory, other.counted
        for vendor, gpus in other.gpus.items():
            own = self.gpus.setdefault(vendor, Gpus())
            own.merge(gpus)
            own.near = gpus.near if take_cores else own.near

    def with_cores(self, cores: int) -> "Node":
        """The node with these cores. Where the source only counted CPUs, they are shared out alike."""
        numas = self.numas
        if self.counted and self.cores:
            ids, total, before = bits(cores), self.cores.bit_count(), 0
            numas = {}
            for number, numa in self.numas.items():
                after = before + numa.cores.bit_count()
                share = after * cores.bit_count() // total - before * cores.bit_count() // total
                numas[number], before = (
                    Numa(sum(1 << core for core in islice(ids, share)), numa.memory),
                    after,
                )
        return replace(self, cores=cores, numas=numas)

    def gpu_ids(self) -> dict[tuple[str, int], int]:
        """R's id for each (vendor, index). It is the index; further vendors' ids follow the first's."""
        ids: dict[tuple[str, int], int] = {}
        for vendor in sorted(self.gpus, key=lambda name: (name != "nvidia", name != "amd", name)):
            start = max(ids.values(), default=-1) + 1
            ids |= {(vendor, index): start + index for index in sorted(self.gpus[vendor].devices)}
        if len(ids) > MAX_GPUS or max(ids.values(), default=0) > MAX_UNIT_ID:
            raise FormatError(f"a node can have at most {MAX_GPUS} GPUs")
        return ids

    @property
    def gpu_mask(self) -> int:
        return sum(1 << gpu for gpu in self.gpu_ids().values())

    def properties(self) -> list[str]:
        models = {
            (vendor, each.model) for vendor, gpus in self.gpus.items() for each in gpus.devices.values()
        }
        return sorted({name for vendor, model in models for name in gpu_properties(vendor, model)})

    def layout(self) -> Layout:
        ids = self.gpu_ids()
        cards: dict[tuple[str, str], int] = {}
        for (vendor, index), gpu in ids.items():
            if card := self.gpus[vendor].devices[index].card:
                cards[vendor, card] = cards.get((vendor, card), 0) | 1 << gpu
        split = tuple(card for card in cards.values() if card.bit_count() > 1)
        node = enclose("node", 0, 0, 0, self._domains(ids))
        devices = {gpu: self.gpus[vendor].devices[index] for (vendor, index), gpu in ids.items()}
        last_known = max((gpu for gpu, device in devices.items() if device.memory), default=-1)
        gpu_memory = tuple(devices[gpu].memory if gpu in devices else 0 for gpu in range(last_known + 1))
        return Layout(
            node.children, self.memory or node.memory, self._links(ids, split), split, self.counts, gpu_memory
        )

    def _domains(self, ids: dict[tuple[str, int], int]) -> list[Domain]:
        near: dict[int, int] = {}
        coreless: dict[int, int] = {}
        for (vendor, index), gpu in ids.items():
            number = self.gpus[vendor].devices[index].numa
            numa = Numa() if number is None else self.numas.get(number, Numa())
            if cores := (self.gpus[vendor].near.get(index) or numa.cores) & self.cores:
                near[gpu] = cores
            elif number is not None and not self.numas:
                coreless[number] = coreless.get(number, 0) | 1 << gpu
        places = [("socket", socket, 0) for socket in self.sockets]
        places += [("numa", numa.cores, numa.memory) for numa in self.numas.values()]
        return [
            Domain(kind, cores & self.cores, sum(1 << gpu for gpu in near if not near[gpu] & ~cores), memory)
            for kind, cores, memory in places
            if cores & self.cores
        ] + [Domain("numa", 0, gpus) for _, gpus in sorted(coreless.items())]

    def _links(self, ids: dict[tuple[str, int], int], cards: tuple[int, ...]) -> tuple[GpuLink, ...]:
        best: dict[tuple[int, int], tuple[int, str]] = {}
        for vendor, gpus in self.gpus.items():
            for link in gpus.links:
                first, second = sorted(ids.get((vendor, end), -1) for end in (link.first, link.second))
                if 0 <= first < second and link.weight > best.get((first, second), (0, ""))[0]:
                    best[first, second] = (link.weight, link.type)
        for card in cards:
            for pair in combinations(bits(card), 2):
                best[pair] = (SAME_CARD, best.get(pair, (0, "card"))[1])
        return tuple(GpuLink(*pair, kind, weight) for pair, (weight, kind) in sorted(best.items()))

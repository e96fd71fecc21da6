"""One node's hardware as its sources tell it, and the layout that the scheduler makes of that."""

from itertools import combinations

from msgspec import Struct, field
from msgspec.structs import replace

from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import bits
from fluxsched.formats.scheduling.fitting import enclose
from fluxsched.formats.topology import Domain, GpuLink, Layout, Stock
from fluxsched.importers.device import Device
from fluxsched.importers.gpus import MAX_GPUS, Gpus
from fluxsched.importers.link_weights import SAME_CARD
from fluxsched.importers.models import gpu_properties, is_display

_Numbered = tuple[int, str, Device]


def vendor_order(name: str) -> tuple[bool, bool, str]:
    return name != "nvidia", name != "amd", name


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
    counted: bool = False  # the source gives the sizes of NUMA nodes, and no core ids
    threads: bool = False  # its CPUs may be hardware threads
    counts: tuple[Stock, ...] = ()
    architecture: str = ""  # as Kubernetes spells it

    def merge(self, other: "Node") -> None:
        """Add what another source says of the same node. Cores come from the first that knows them best."""
        take_cores = not self.cores or bool(other.cores and self.counted and not other.counted)
        self.name = self.name or other.name
        if take_cores:
            self.cores, self.sockets, self.numas = other.cores, other.sockets, other.numas
            self.memory, self.counted, self.threads = other.memory, other.counted, other.threads
        for vendor, gpus in other.gpus.items():
            own = self.gpus.setdefault(vendor, Gpus())
            own.merge(gpus)
            own.near = gpus.near if take_cores else own.near

    def with_cores(self, cores: int) -> "Node":
        """The node with these cores. Where the source only counted CPUs, they are shared out alike."""
        numas = self.numas
        if self.counted and self.cores:
            ids, total = list(bits(cores)), self.cores.bit_length()
            numas = {
                number: Numa(
                    sum(1 << core for at, core in enumerate(ids) if numa.cores >> at * total // len(ids) & 1),
                    numa.memory,
                )
                for number, numa in self.numas.items()
            }
        return replace(self, cores=cores, numas=numas, threads=False)

    def numbered_gpus(self) -> list[_Numbered]:
        """Each with its id in R, and its vendor. The id is its index; further vendors' follow the first's."""
        numbered: list[_Numbered] = []
        start = 0
        for vendor in sorted(self.gpus, key=vendor_order):
            usable = self.gpus[vendor].usable()
            numbered += [(start + index, vendor, device) for index, device in usable.items()]
            start += max([*self.gpus[vendor].devices, *usable], default=-1) + 1
        if len(numbered) > MAX_GPUS:
            raise FormatError(f"a node can have at most {MAX_GPUS} GPUs")
        return numbered

    def _visible_gpus(self) -> list[_Numbered]:
        return [each for each in self.numbered_gpus() if each[2].index not in self.gpus[each[1]].hidden]

    def offered_gpus(self) -> list[_Numbered]:
        """The others keep their ids, so that processes that see different GPUs agree on them."""
        visible = self._visible_gpus()
        return [each for each in visible if not (each[2].display or is_display(each[2].model))] or visible

    def other_devices(self) -> dict[tuple[str, str], tuple[str, Device]]:
        """Those that are no GPUs, by type and id, with their vendors. Each type is numbered as GPUs are."""
        found = {}
        ends: dict[str, int] = {}
        for vendor in sorted(self.gpus, key=vendor_order):
            starts = dict(ends)
            for (kind, index), device in sorted(self.gpus[vendor].others.items()):
                ends[kind] = starts.get(kind, 0) + index + 1
                found[kind, str(ends[kind] - 1)] = vendor, device
        return found

    @property
    def gpu_mask(self) -> int:
        return sum(1 << gpu for gpu, _, _ in self.offered_gpus())

    def _gpus_by_property(self) -> dict[str, int]:
        masks: dict[str, int] = {}
        for gpu, vendor, device in self.offered_gpus():
            mig = ["mig"] if device.profile and vendor.lower() in ("nvidia", "") else []
            for name in (*gpu_properties(vendor, device.model), *filter(None, [device.profile]), *mig):
                masks[name] = masks.get(name, 0) | 1 << gpu
        return masks

    def properties(self) -> list[str]:
        others = self.other_devices().values()
        names = {name for vendor, device in others for name in gpu_properties(vendor, device.model)}
        return sorted(filter(None, {*names, *self._gpus_by_property(), self.architecture}))

    def warnings(self) -> list[str]:
        """What is there but is not offered, and why."""
        found = [warning for gpus in self.gpus.values() for warning in gpus.warnings]
        offered = self.gpu_mask
        found += [
            f"GPU {gpu} ({device.model or vendor}) is left out: it is an integrated or display GPU"
            for gpu, vendor, device in self._visible_gpus()
            if not offered >> gpu & 1
        ]
        found += [
            f"GPU {card} is left out: it is in MIG mode, and `nvidia-smi -L` lists no instance of it here"
            for gpus in self.gpus.values()
            for card, instances in sorted(gpus.instances.items())
            if not instances
        ]
        return found

    def layout(self) -> Layout:
        offered = self.offered_gpus()
        cards: dict[tuple[str, str], int] = {}
        for gpu, vendor, device in offered:
            if device.card:
                cards[vendor, device.card] = cards.get((vendor, device.card), 0) | 1 << gpu
        split = tuple(card for card in cards.values() if card.bit_count() > 1)
        node = enclose("node", 0, 0, 0, self._domains(offered))
        sizes = {gpu: device.memory for gpu, _, device in offered if device.memory}
        every = self.gpu_mask
        return Layout(
            node.children,
            self.memory or node.memory,
            self._links({(vendor, device.index): gpu for gpu, vendor, device in offered}, split),
            split,
            (*self.counts, *(Stock(kind, 1, name) for kind, name in self.other_devices())),
            tuple(sizes.get(gpu, 0) for gpu in range(max(sizes, default=-1) + 1)),
            # What all the GPUs have in common, the node's own properties say.
            tuple(each for each in sorted(self._gpus_by_property().items()) if each[1] != every),
        )

    def _domains(self, offered: list[_Numbered]) -> list[Domain]:
        near: dict[int, int] = {}
        coreless: dict[int, int] = {}
        for gpu, vendor, device in offered:
            number = device.numa
            numa = Numa() if number is None else self.numas.get(number, Numa())
            if cores := (self.gpus[vendor].cores_near(device) or numa.cores) & self.cores:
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

"""hwloc's XML, versions 1 to 3. Cores get their logical indexes, as in Flux; GPUs their vendor's numbers."""

import re
from collections.abc import Iterator
from itertools import combinations
from xml.etree.ElementTree import Element

from msgspec import Struct

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import MAX_UNIT_ID, bits
from fluxsched.importers.device import Device, DeviceLink
from fluxsched.importers.gpus import MAX_GPUS, Gpus
from fluxsched.importers.link_weights import PCIE, fabric
from fluxsched.importers.models import is_display
from fluxsched.importers.node import Node, Numa
from fluxsched.importers.numbers import optional, whole

MAX_DOMAINS = 1024

_BACKENDS = {"nvml": "nvidia", "rsmi": "amd", "cuda": "nvidia", "ze": "intel", "opencl": ""}  # best first
_GPU_NAME = re.compile(r"(nvml|rsmi|cuda|ze|opencl)(?:[0-9]{1,4}d)?([0-9]{1,4})")
_PCI_VENDORS = {"[10de:": "nvidia", "[1002:": "amd", "[8086:": "intel"}
_FABRICS = {"NVLinkBandwidth": "nvlink", "XGMIBandwidth": "xgmi", "XeLinkBandwidth": "xelink"}
_MEMORY_SIZES = ("CUDAGlobalMemorySize", "OpenCLGlobalMemorySize", "RSMIVRAMSize", "LevelZeroHBMSize")  # KiB
_WORD = re.compile(r"(?:0x)?[0-9a-fA-F]{1,8}|")


class _Gpu(Struct):
    element: Element
    path: tuple[Element, ...]  # from the machine down to the PCI device
    backend: str
    index: int
    aliases: list[Element]  # the same GPU under each backend
    vendor: str = ""
    near: int = 0


def read_hwloc(root: Element) -> Node:
    machine = root.find("object")
    if root.tag != "topology" or machine is None:
        raise FormatError("it is XML, but not hwloc's: write it with `lstopo --of xml`")
    if root.get("version", "1").partition(".")[0] not in ("1", "2", "3"):
        raise FormatError(f"it is hwloc XML of version {quoted(root.get('version'))}; 1 to 3 can be read")
    cores = _Cores(machine)
    node = Node(_info(machine, "HostName").partition(".")[0], cores.all)
    sockets, numas = _of_type(machine, "Package", "Socket"), _of_type(machine, "NUMANode")
    if len(sockets) + len(numas) > MAX_DOMAINS:
        raise FormatError(f"it has more than {MAX_DOMAINS} packages and NUMA nodes")
    node.sockets = [cores.of(socket) for socket in sockets]
    node.numas = _read_numas(numas, cores)
    node.memory = 0 if node.numas else _memory(machine)
    _add_gpus(node, root, _find_gpus(machine), cores)
    return node


def _of_type(machine: Element, *types: str) -> list[Element]:
    return [element for element in machine.iter("object") if element.get("type") in types]


def _info(element: Element, name: str) -> str:
    return next((each.get("value", "") for each in element.findall("info") if each.get("name") == name), "")


def _memory(element: Element) -> int:
    return whole(element.get("local_memory", "0"), "local_memory") >> 20


def _bitmap(text: str) -> int:
    words = text.split(",")
    mask = -1 if words[0] == "0xf...f" else 0  # which stands for endless ones
    if len(words) * 32 > MAX_UNIT_ID + 1 or not all(map(_WORD.fullmatch, words[-mask:])):
        raise FormatError(f"{quoted(text)} is not a cpuset")
    for word in words[-mask:]:
        mask = mask << 32 | int(word or "0", 16)
    return mask


class _Cores:
    def __init__(self, machine: Element) -> None:
        allowed = _bitmap(machine.get("allowed_cpuset", "0xf...f"))
        self._by_cpu: dict[int, int] = {}  # by each core's first CPU
        for core in _of_type(machine, "Core") or _of_type(machine, "PU"):
            if (cpus := _bitmap(core.get("cpuset", "")) & allowed) > 0:
                self._by_cpu.setdefault(next(bits(cpus)), len(self._by_cpu))
        self._firsts = sum(1 << cpu for cpu in self._by_cpu)
        self.all = (1 << len(self._by_cpu)) - 1
        if not self.all:
            raise FormatError("it has no cores")

    def of(self, element: Element) -> int:
        return sum(1 << self._by_cpu[cpu] for cpu in bits(_bitmap(element.get("cpuset", "")) & self._firsts))


def _read_numas(elements: list[Element], cores: _Cores) -> dict[int, Numa]:
    """Memory without cores of its own, such as a GPU's, is left out; HBM beside DRAM is added to it."""
    numas: dict[int, Numa] = {}
    by_cores: dict[int, Numa] = {}
    taken = 0
    found = [(cores.of(each), each) for each in elements if each.get("subtype") != "GPUMemory"]
    for mask, element in sorted(found, key=lambda pair: pair[0].bit_count()):
        if mask in by_cores:
            by_cores[mask].memory += _memory(element)
        elif mask and not mask & taken:
            number = whole(element.get("os_index", str(len(numas))), "a NUMA node's os_index")
            numas[number] = by_cores[mask] = Numa(mask, _memory(element))
            taken |= mask
    return numas


def _find_gpus(machine: Element) -> list[_Gpu]:
    gpus = list(_gpus_under((machine,)))
    if len(gpus) > MAX_GPUS:
        raise FormatError(f"it has more than {MAX_GPUS} GPUs")
    for gpu in gpus:
        pci = gpu.path[-1].get("pci_type", "")[:16]
        by_pci = next((name for code, name in _PCI_VENDORS.items() if code in pci), "gpu")
        gpu.vendor = _BACKENDS[gpu.backend] or by_pci
    for vendor in {gpu.vendor for gpu in gpus}:
        own = [gpu for gpu in gpus if gpu.vendor == vendor]
        if len({gpu.backend for gpu in own}) > 1 or len({gpu.index for gpu in own}) < len(own):
            for index, gpu in enumerate(own):
                gpu.index = index
    return gpus


def _gpus_under(path: tuple[Element, ...]) -> Iterator[_Gpu]:
    """One device may be listed by several backends, and by one backend once for each partition."""
    by_backend: dict[str, list[tuple[Element, int]]] = {backend: [] for backend in _BACKENDS}
    for child in path[-1].findall("object"):
        if child.get("type") != "OSDev":
            yield from _gpus_under((*path, child))
        elif match := _GPU_NAME.fullmatch(child.get("name", "")):
            by_backend[match[1]].append((child, int(match[2])))
    backend = max(by_backend, key=lambda name: len(by_backend[name]))
    for at, (element, index) in enumerate(by_backend[backend]):
        aliases = [listed[at][0] for listed in by_backend.values() if at < len(listed)]
        yield _Gpu(element, path, backend, index, aliases)


def _add_gpus(node: Node, root: Element, found: list[_Gpu], cores: _Cores) -> None:
    for gpu in found:
        pci = gpu.path[-1]
        gpu.near = cores.of(next((each for each in reversed(gpu.path) if "cpuset" in each.attrib), pci))
        models = [_info(each, "GPUModel") or _info(each, "LevelZeroModel") for each in gpu.aliases]
        model = next(filter(None, models), _info(pci, "PCIDevice"))
        gpus = node.gpus.setdefault(gpu.vendor, Gpus())
        sizes = (_info(each, name).removesuffix("KiB") for name in _MEMORY_SIZES for each in gpu.aliases)
        memory = next(filter(None, map(optional, sizes)), 0) >> 10
        card = pci.get("pci_busid", "").partition(".")[0]
        display = any(is_display(name.partition(":")[0]) for name in (*models, _info(pci, "PCIDevice")))
        gpus.add(Device(index=gpu.index, model=model, card=card, memory=memory, display=display))
        gpus.near[gpu.index] = gpu.near
    links = [*_plain_links(found, node), *_fabric_links(root, found)]
    for first, second, kind, weight in links:
        if first.vendor == second.vendor:
            node.gpus[first.vendor].links.append(DeviceLink(first.index, second.index, kind, weight))


def _plain_links(gpus: list[_Gpu], node: Node) -> Iterator[tuple[_Gpu, _Gpu, str, int]]:
    """What the tree itself shows: xGMI hives, and how much of the PCIe path two GPUs share."""
    hives = {id(gpu): _info(gpu.element, "XGMIHiveID").strip("0") for gpu in gpus}
    local = {
        id(gpu): not node.numas or any(not gpu.near & ~numa.cores for numa in node.numas.values())
        for gpu in gpus
    }
    for first, second in combinations(gpus, 2):
        bridges = sum(each.get("type") == "Bridge" for each in first.path if each in second.path)
        if hives[id(first)] and hives[id(first)] == hives[id(second)]:
            yield first, second, "xgmi", fabric()
        elif bridges:
            yield first, second, "pcie", min(PCIE["PHB"] + bridges // 2, PCIE["PIX"])
        else:
            yield (
                first,
                second,
                "pcie",
                PCIE["NODE" if first.near == second.near and local[id(first)] else "SYS"],
            )


def _fabric_links(root: Element, gpus: list[_Gpu]) -> Iterator[tuple[_Gpu, _Gpu, str, int]]:
    by_name = {f"OSDev:{alias.get('gp_index')}": gpu for gpu in gpus for alias in gpu.aliases}
    for name, kind in _FABRICS.items():
        matrix = next((each for each in root if each.get("name") == name), None)
        if matrix is None:
            continue
        ends = [end if ":" in end else f"{matrix.get('type')}:{end}" for end in _words(matrix, "indexes")]
        values = [optional(word) or 0 for word in _words(matrix, "u64values")]
        if len(values) != len(ends) ** 2 or len(set(ends)) != len(ends):
            raise FormatError(f"its {name} matrix is not square")
        rows = {end: values[at * len(ends) : (at + 1) * len(ends)] for at, end in enumerate(ends)}
        switches = [at for at, end in enumerate(ends) if end.startswith("PCIDev:")]
        switched = {end: sum(row[at] for at in switches) for end, row in rows.items()}
        for (_, one), (at, other) in combinations(
            [pair for pair in enumerate(ends) if pair[1] in by_name], 2
        ):
            if bandwidth := rows[one][at] + min(switched[one], switched[other]):
                yield by_name[one], by_name[other], kind, fabric(bandwidth)


def _words(matrix: Element, tag: str) -> list[str]:
    return [word for part in matrix.findall(tag) for word in (part.text or "").split()]

"""AMD's KFD topology tree, as a folder or a tar archive. GPUs are numbered in its order, as ROCr does."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import MAX_UNIT_ID
from fluxsched.formats.text import read_text
from fluxsched.importers.device import Device, DeviceLink
from fluxsched.importers.gpus import Gpus
from fluxsched.importers.link_weights import ONE_ROOT_COMPLEX, PCIE, fabric
from fluxsched.importers.models import amd_model
from fluxsched.importers.node import Node, Numa
from fluxsched.importers.numbers import whole

MAX_FILES = 100_000

_LARGEST_FILE = 2**16
_PARTS = ("io_links", "p2p_links", "mem_banks")
_WANTED = re.compile(rf"(?:^|/)([0-9]{{1,6}})/(?:({'|'.join(_PARTS)})/[0-9]+/)?properties$")
_XGMI = 11
_HEAPS = (0, 1, 2)  # the system's memory; a GPU's that the CPU can reach, and that it cannot

_PLACES = ("", "nodes", "*/nodes", "*/*/nodes", "*/*/*/nodes", "sys/class/kfd/kfd/topology/nodes")

Files = dict[str, str]  # the text of each `properties` file, by a path such as 2/io_links/0/properties
Properties = dict[str, int]


def files_in_folder(folder: Path) -> Files:
    """Of the topology folder, its `nodes`, or a folder a little above them."""
    for place in _PLACES:
        if first := next(folder.glob(f"{place}/[0-9]*/properties".lstrip("/")), None):
            return dict(islice(_read_folder(first.parent.parent), MAX_FILES))
    return {}


def _read_folder(nodes: Path) -> Iterator[tuple[str, str]]:
    for pattern in ("*/properties", *(f"*/{part}/*/properties" for part in _PARTS)):
        for path in filter(Path.is_file, nodes.glob(pattern)):
            try:
                with path.open("rb") as file:
                    data = file.read(_LARGEST_FILE)
            except PermissionError:
                continue  # a GPU outside this cgroup, which ROCr does not count either
            except OSError as fault:
                raise FormatError(f"{quoted(str(path), 200)}: {fault.strerror}") from None
            yield str(path.relative_to(nodes)), read_text(io.BytesIO(data), _LARGEST_FILE)


def files_in_archive(data: bytes) -> Files:
    import tarfile

    files = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            for member in archive:
                match = _WANTED.search(member.name)
                wanted = match and member.isfile() and member.name[: match.start()].endswith("nodes")
                if wanted and (file := archive.extractfile(member)):
                    # An archive made straight from sysfs pads each file with zeros.
                    content = file.read(_LARGEST_FILE).rstrip(b"\0")
                    files[member.name] = read_text(io.BytesIO(content), _LARGEST_FILE)
    except (tarfile.TarError, ValueError) as fault:
        raise FormatError(f"the archive is damaged ({fault})") from None
    return files


def _parse(path: str, text: str) -> Properties:
    rows = [line.split() for line in text.splitlines() if line.strip()]
    if bad := next((row for row in rows if len(row) != 2), None):
        raise FormatError(f"{quoted(path)} has the line {quoted(' '.join(bad))}, not a name and a number")
    return {name: whole(value, f"{quoted(name)} in {quoted(path)}") for name, value in rows}


def read_kfd(files: Files) -> Node:
    nodes: dict[int, Properties] = {}
    links: list[Properties] = []
    memory: dict[int, int] = {}
    video_memory: dict[int, int] = {}
    for path, text in files.items():
        if match := _WANTED.search(path):
            number, values = int(match[1]), _parse(path, text)
            if not match[2]:
                nodes[number] = values
            elif match[2] != "mem_banks":
                links.append({"node_from": number, "node_to": -1} | values)
            elif (heap := values.get("heap_type", 0)) in _HEAPS:
                sizes = video_memory if heap else memory
                sizes[number] = sizes.get(number, 0) + (values.get("size_in_bytes", 0) >> 20)
    if not any("simd_count" in values for values in nodes.values()):
        raise FormatError("it has no nodes/N/properties: give a copy of /sys/class/kfd/kfd/topology")
    nodes = dict(sorted(nodes.items()))
    node = Node(counted=True, threads=True)
    for number, values in nodes.items():
        if count := values.get("cpu_cores_count", 0):
            if count + node.cores.bit_length() > MAX_UNIT_ID:
                raise FormatError(f"it has more than {MAX_UNIT_ID} CPUs")
            node.numas[number] = Numa((1 << count) - 1 << node.cores.bit_length(), memory.get(number, 0))
            node.cores |= node.numas[number].cores
    node.gpus["amd"] = _read_gpus(nodes, links, video_memory, node)
    return node


def _read_gpus(
    nodes: dict[int, Properties], links: list[Properties], memory: dict[int, int], node: Node
) -> Gpus:
    indexes = {number: at for at, number in enumerate(n for n in nodes if nodes[n].get("simd_count"))}
    gpus = Gpus()
    nearest = {number: number for number in indexes if number in node.numas}  # an APU is its own
    for link in sorted(links, key=lambda link: link.get("weight", 0)):
        source, target = link["node_from"], link["node_to"]
        if source in indexes and target in indexes:
            gpus.links.append(DeviceLink(indexes[source], indexes[target], *_path(link)))
        elif target in node.numas:
            nearest.setdefault(source, target)
    for number, index in indexes.items():
        values = nodes[number]
        units = min(values["simd_count"] // (values.get("simd_per_cu") or 4), MAX_UNIT_ID)
        gpus.add(
            Device(
                index=index,
                model=amd_model(values.get("device_id"), units) or _architecture(values),
                numa=nearest.get(number),
                card=_card(values),
                memory=memory.get(number, 0),
                uuid=f"GPU-{values['unique_id']:016x}" if values.get("unique_id") else "",
                compute_units=units,
            )
        )
    return gpus


def _path(link: Properties) -> tuple[str, int]:
    if link.get("type") == _XGMI:
        return "xgmi", fabric(link.get("max_bandwidth", 0))
    return "pcie", PCIE["NODE" if link.get("weight", 0) <= ONE_ROOT_COMPLEX else "SYS"]


def _card(values: Properties) -> str:
    """Partitions differ only in the PCI function, which is the low three bits of their location."""
    if location := values.get("location_id"):
        return f"{values.get('domain', 0)}:{location >> 3}"
    return str(values.get("unique_id") or "")


def _architecture(values: Properties) -> str:
    version = values.get("gfx_target_version", 0)
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else ""

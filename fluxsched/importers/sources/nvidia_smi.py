"""nvidia-smi's output: `--query-gpu` as CSV, `-q` as text or XML, `-L` and `topo -m`, alone or joined."""

import re
from xml.etree.ElementTree import Element

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.importers.devices.interface import Device, DeviceLink
from fluxsched.importers.devices.weights import PCIE, fabric
from fluxsched.importers.node import MAX_GPUS, Gpus, Node, Numa
from fluxsched.importers.sources.numbers import cpu_list, optional, whole

MAX_LINES = 100_000

_ESCAPES = re.compile(r"\x1b?\[[0-9]{1,2}m")  # the matrix's heading is underlined, even in a pipe
_GPU = re.compile(r"GPU([0-9]{1,6})")
_LISTED = re.compile(r"GPU ([0-9]{1,6}): (.{1,200}?) \(UUID: .*")
_PRODUCT = re.compile(r"Product Name +: (.*)")
_BONDED = re.compile(r"NV([0-9]{1,3})")
_PATH = re.compile(rf"X|C2C|NV[0-9]{{1,3}}|{'|'.join(PCIE)}")
_MODEL = re.compile(r"(?:NVIDIA|Tesla|GeForce|Quadro|GRID|TITAN) .*|[A-Z]{1,2}[0-9]{2,3}-.*")
_COLUMNS = {"index", "name", "gpu_name", "uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id"}
_ONE_NVLINK = 25_000  # MB/s


def read_nvidia_smi(text: str) -> Node:
    if text.count("\n") > MAX_LINES:
        raise FormatError(f"it has more than {MAX_LINES:,} lines")
    lines = [line.strip() for line in _ESCAPES.sub("", text).splitlines() if line.strip()]
    node = Node(gpus={"nvidia": Gpus()})
    products = [match[1] for line in lines if (match := _PRODUCT.fullmatch(line))]
    listed = {int(match[1]): match[2] for line in lines if (match := _LISTED.fullmatch(line))}
    for index, model in (dict(enumerate(products)) or listed or _read_query(lines)).items():
        node.gpus["nvidia"].add(Device(index=index, model=model))
    _read_matrix(lines, node)
    if not node.gpus["nvidia"].devices:
        raise FormatError(
            "it is not hwloc XML, a KFD tree, rocm-smi JSON, or nvidia-smi's query or `topo -m` output"
        )
    return node


def is_nvidia_xml(root: Element) -> bool:
    return root.tag == "nvidia_smi_log"


def read_nvidia_xml(root: Element) -> Node:
    gpus = Gpus()
    for index, gpu in enumerate(root.findall("gpu")):
        gpus.add(Device(index=index, model=gpu.findtext("product_name", "")))
    return Node(gpus={"nvidia": gpus})


def _read_query(lines: list[str]) -> dict[int, str]:
    rows = [[cell.strip(' "') for cell in re.split(r"[,;\t]", line)] for line in lines]
    start = next((at for at, row in enumerate(rows) if _COLUMNS & {cell.lower() for cell in row}), None)
    if start is None:  # --format=csv,noheader
        named = [(row[0], model) for row in rows if (model := next(filter(_MODEL.fullmatch, row), ""))]
        indexed = len({optional(first) for first, _ in named} & set(range(MAX_GPUS))) == len(named)
        return {int(first) if indexed else at: model for at, (first, model) in enumerate(named)}
    header = [cell.lower() for cell in rows[start]]
    models: dict[int, str] = {}
    for line, row in zip(lines[start + 1 :], rows[start + 1 :], strict=True):
        if _GPU.match(line):
            break  # the matrix follows
        if not any(row) or row == rows[start]:
            continue
        if len(row) != len(header):
            raise FormatError(
                f"the line {quoted(line)} does not have the {len(header)} columns of its heading"
            )
        cells = dict(zip(header, row, strict=True))
        index = whole(cells.get("index", str(len(models))), "a GPU's index")
        models[index] = cells.get("name") or cells.get("gpu_name", "")
    return models


def _read_matrix(lines: list[str], node: Node) -> None:
    rows = [words for line in lines if _GPU.fullmatch((words := line.split())[0])]
    if not rows:
        return
    columns = [int(match[1]) for word in rows[0] if (match := _GPU.fullmatch(word))]
    if len(columns) > MAX_GPUS or [row[0] for row in rows[1:]] != [f"GPU{index}" for index in columns]:
        raise FormatError("its GPU matrix does not have one row for each GPU in its heading")
    gpus = node.gpus["nvidia"]
    numbers: dict[int, int] = {}  # of NUMA nodes by their CPUs, where an older tool does not give them
    for index, (name, *cells) in zip(columns, rows[1:], strict=True):
        paths = next((at for at, cell in enumerate(cells) if not _PATH.fullmatch(cell)), len(cells))
        if paths < len(columns):
            raise FormatError(f"the row of {name} has {quoted(cells[paths:][:1])} where a link should be")
        for other, path in zip(columns, cells, strict=False):
            if bonded := _BONDED.fullmatch(path):
                gpus.links.append(DeviceLink(index, other, "nvlink", fabric(int(bonded[1]) * _ONE_NVLINK)))
            elif path in PCIE:
                gpus.links.append(DeviceLink(index, other, "pcie", PCIE[path]))
        affinity, numa_text = [*cells[paths:], "N/A", "N/A"][:2]
        cpus = cpu_list(affinity) if affinity[0].isdigit() else 0
        numa = optional(numa_text)
        gpus.add(Device(index=index, numa=numa))
        if cpus:
            gpus.near[index] = cpus
            node.cores |= cpus
            node.numas[numbers.setdefault(cpus, len(numbers)) if numa is None else numa] = Numa(cpus)

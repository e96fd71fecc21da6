"""nvidia-smi's output: `--query-gpu` as CSV, `-q` as text or XML, `-L` and `topo -m`, alone or joined."""

import re
import unicodedata
from itertools import pairwise
from xml.etree.ElementTree import Element

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import bits, sorted_runs
from fluxsched.importers.device import Device, DeviceLink
from fluxsched.importers.gpus import MAX_GPUS, Gpus, mig_instance
from fluxsched.importers.link_weights import PCIE, fabric
from fluxsched.importers.node import Node, Numa
from fluxsched.importers.numbers import cpu_list, optional, whole

MAX_LINES = 100_000

# The matrix's heading is underlined, even in a pipe.
_UNSEEN = re.compile(r"\x1b?\[[0-9]{1,2}m|[\u200b-\u200f\u2060\ufeff]")
_GPU = re.compile(r"GPU([0-9]{1,6})")
_LISTED = re.compile(r"GPU ([0-9]{1,6}): (.{1,200}?) \(UUID: ([^)]*).*")
_INSTANCE = re.compile(r"MIG (\S{1,40})\s+Device\s+[0-9]+: \(UUID: ([^)]*).*")
_SETTING = re.compile(r"(Product Name|GPU UUID|Current|Total)\s+: (.*)")
_SIZE = re.compile(r"([0-9]{1,9})(?: ?MiB)?")
_BONDED = re.compile(r"NV([0-9]{1,3})")
_PATH = re.compile(rf"X|C2C|NV[0-9]{{1,3}}|{'|'.join(PCIE)}")
_MODEL = re.compile(r"(?:NVIDIA|Tesla|GeForce|Quadro|GRID|TITAN) .*|[A-Z]{1,2}[0-9]{2,3}-.*")
_COLUMNS = {"index", "name", "gpu_name", "uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id"}
_ONE_NVLINK = 25_000  # MB/s


def read_nvidia_smi(text: str) -> Node:
    if text.count("\n") > MAX_LINES:
        raise FormatError(f"it has more than {MAX_LINES:,} lines")
    text = _UNSEEN.sub("", unicodedata.normalize("NFKC", text))  # as it may be pasted from a web page
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    gpus = Gpus()
    node = Node(gpus={"nvidia": gpus})
    _read_report(lines, gpus)
    if not gpus.devices:
        _read_query([line for line in lines if not line.startswith(("GPU ", "MIG "))], gpus)
    _read_list(lines, gpus)
    _read_matrix(lines, node)
    if not gpus.devices:
        raise FormatError(
            "it is not hwloc XML, a KFD tree, amd-smi or rocm-smi JSON, "
            "or nvidia-smi's query or `topo -m` output"
        )
    return node


def is_nvidia_xml(root: Element) -> bool:
    return root.tag == "nvidia_smi_log"


def read_nvidia_xml(root: Element) -> Node:
    gpus = Gpus()
    for index, gpu in enumerate(root.findall("gpu")):
        paths = ("product_name", "uuid", "fb_memory_usage/total", "mig_mode/current_mig")
        _add(gpus, index, *(gpu.findtext(path, "").strip() for path in paths))
    return Node(gpus={"nvidia": gpus})


def _add(gpus: Gpus, index: int, model: str, uuid: str = "", memory: str = "", mig_mode: str = "") -> None:
    size = _SIZE.fullmatch(memory)
    gpus.add(Device(index=index, model=model, uuid=uuid, memory=int(size[1]) if size else 0))
    if mig_mode.lower() == "enabled":
        gpus.instances.setdefault(index, [])


def _read_report(lines: list[str], gpus: Gpus) -> None:
    """Of `-q`. Many headings have a `Total` or a `Current`, and a card's memory follows its instances'."""
    cards: list[dict[str, str]] = []
    for heading, line in pairwise(["", *lines]):
        if match := _SETTING.fullmatch(line):
            cards += [{}] if match[1] == "Product Name" else []
            if cards:
                cards[-1][heading if match[1] in ("Current", "Total") else match[1]] = match[2]
    for index, card in enumerate(cards):
        _add(
            gpus,
            index,
            *(card.get(key, "") for key in ("Product Name", "GPU UUID", "FB Memory Usage", "MIG Mode")),
        )


def _read_list(lines: list[str], gpus: Gpus) -> None:
    card = None
    for line in lines:
        if match := _LISTED.fullmatch(line):
            _add(gpus, card := int(match[1]), match[2], match[3])
        elif (match := _INSTANCE.fullmatch(line)) and card is not None:
            gpus.instances.setdefault(card, []).append(mig_instance(match[1], match[2]))


def _read_query(lines: list[str], gpus: Gpus) -> None:
    rows = [[cell.strip(' "') for cell in re.split(r"[,;\t]", line)] for line in lines]
    start = next((at for at, row in enumerate(rows) if _COLUMNS & {cell.lower() for cell in row}), None)
    if start is None:  # --format=csv,noheader
        named = [(row, model) for row in rows if (model := next(filter(_MODEL.fullmatch, row), ""))]
        indexed = len({optional(row[0]) for row, _ in named} & set(range(MAX_GPUS))) == len(named)
        for at, (row, model) in enumerate(named):
            _add(gpus, int(row[0]) if indexed else at, model)
        return
    header = [cell.lower().partition(" [")[0] for cell in rows[start]]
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
        _add(
            gpus,
            whole(cells.get("index", str(len(gpus.devices))), "a GPU's index"),
            cells.get("name") or cells.get("gpu_name", ""),
            cells.get("uuid") or cells.get("gpu_uuid", ""),
            cells.get("memory.total", ""),
            cells.get("mig.mode.current", ""),
        )


def _read_matrix(lines: list[str], node: Node) -> None:
    rows = [words for line in lines if _GPU.fullmatch((words := line.split())[0])]
    if not rows:
        return
    columns = [int(match[1]) for word in rows[0] if (match := _GPU.fullmatch(word))]
    if len(columns) > MAX_GPUS or [row[0] for row in rows[1:]] != [f"GPU{index}" for index in columns]:
        raise FormatError("its GPU matrix does not have one row for each GPU in its heading")
    gpus = node.gpus["nvidia"]
    places: dict[int, tuple[int, int | None]] = {}  # each GPU's CPUs and NUMA node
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
        places[index] = cpus, optional(numa_text)
    lists = sorted({cpus for cpus, _ in places.values() if cpus}, key=lambda cpus: cpus & -cpus)
    cores = _cores_of(lists, node)
    for index, (cpus, numa) in places.items():
        if cpus:
            numa = lists.index(cpus) if numa is None else numa  # an older tool does not give it
            node.numas[numa] = Numa(cores[cpus])
        gpus.add(Device(index=index, numa=numa))


def _cores_of(lists: list[int], node: Node) -> dict[int, int]:
    """The core ids of each list of CPU numbers. It also sets the node's cores.

    Linux numbers the first threads of all cores, then the second ones: `0-7,16-23` is 8 cores of 16.
    Some machines deal the numbers to their sockets in turn, while core ids go socket by socket.
    """
    spans = {cpus: sorted_runs(bits(cpus)) for cpus in lists}
    steps = {(b[0] - a[0], b[1] - a[1]) for runs in spans.values() for a, b in pairwise(runs)}
    step = min(steps, default=(0, 0))[0]
    firsts = {cpus: (2 << runs[0][1]) - (1 << runs[0][0]) for cpus, runs in spans.items()}
    threaded = steps == {(step, step)} and all(
        len(runs) > 1 and runs[0][0] < runs[0][1] < step for runs in spans.values()
    )
    total = step if threaded else max((cpus.bit_length() for cpus in lists), default=0)
    if steps and not threaded:
        total = 0
        for cpus in lists:
            firsts[cpus] = (1 << cpus.bit_count()) - 1 << total
            total += cpus.bit_count()
    node.cores, node.counted, node.threads = (1 << total) - 1, bool(lists), bool(lists) and not threaded
    return firsts

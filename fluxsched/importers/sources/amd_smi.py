"""The output of `amd-smi static --json`, `list --json` and `topology --json`."""

import re
from typing import Any

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.memory import parse_memory
from fluxsched.importers.device import Device, DeviceLink
from fluxsched.importers.gpus import Gpus
from fluxsched.importers.link_weights import ONE_ROOT_COMPLEX, PCIE, fabric
from fluxsched.importers.models import amd_model, is_display
from fluxsched.importers.node import Node
from fluxsched.importers.numbers import hexadecimal, optional

Row = dict[str, Any]


def amd_smi_rows(document: object) -> list[Row]:
    """One for each GPU. They stand in a list, under `gpu_data` in newer releases, or one alone."""
    rows = document.get("gpu_data", [document]) if isinstance(document, dict) else document
    return [row for row in rows if isinstance(row, dict) and "gpu" in row] if isinstance(rows, list) else []


def read_amd_smi(rows: list[Row]) -> Node:
    gpus = Gpus()
    for row in rows:
        if (index := optional(row["gpu"])) is None:
            raise FormatError(f"a GPU's number is {quoted(row['gpu'])}")
        gpus.add(_read_gpu(index, row))
        gpus.links += [
            DeviceLink(index, other, *_path(link))
            for link in amd_smi_rows(row.get("links"))
            if (other := optional(link["gpu"])) is not None and _text(link, "link_type") in ("XGMI", "PCIE")
        ]
    return Node(gpus={"amd": gpus})


def _text(value: Any, *path: str) -> str:
    """Empty where it is missing or `N/A`, as a whole section may be. An amount is joined to its unit."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, dict):
        return _text(value, "value") and f"{_text(value, 'value')} {_text(value, 'unit')}"
    return str(value) if isinstance(value, str | int) and value != "N/A" else ""


def _read_gpu(index: int, row: Row) -> Device:
    units = optional(_text(row, "asic", "num_compute_units")) or 0
    architecture = _text(row, "asic", "target_graphics_version")
    by_id = amd_model(hexadecimal(_text(row, "asic", "device_id")), units)
    size = _text(row, "vram", "size") or _text(row, "vram", "vram_size_mb")
    return Device(
        index=index,
        model=by_id or _text(row, "asic", "market_name") or architecture,
        numa=optional(_text(row, "numa", "node")),
        card=(_text(row, "bus", "bdf") or _text(row, "bdf")).partition(".")[0],
        memory=parse_memory(f"{size} MB" if size.isdigit() else size) if size else 0,
        compute_units=units,
        display=is_display(architecture),
    )


def _path(link: Row) -> tuple[str, int]:
    if _text(link, "link_type") == "XGMI":
        most = optional(re.sub(r".*-", "", _text(link, "bandwidth")))  # such as 50000-100000, in MB/s
        return "xgmi", fabric(most or 50_000 // (optional(_text(link, "num_hops")) or 1))
    return "pcie", PCIE["NODE" if (optional(_text(link, "weight")) or 0) <= ONE_ROOT_COMPLEX else "SYS"]

"""Readers of what hardware tools write. A source is told by its content, never by its name.

It imports from `formats`, and the descriptions of a node and its devices in `importers`.
"""

import io
import json
import re
from pathlib import Path
from typing import BinaryIO

from fluxsched.formats.errors import FormatError
from fluxsched.formats.invisible import invisible_cause
from fluxsched.formats.text import name_of, read_bytes, read_text
from fluxsched.importers.node import Node
from fluxsched.importers.sources.amd_smi import amd_smi_rows, read_amd_smi
from fluxsched.importers.sources.hwloc import read_hwloc
from fluxsched.importers.sources.kfd import files_in_archive, files_in_folder, read_kfd
from fluxsched.importers.sources.nvidia_smi import is_nvidia_xml, read_nvidia_smi, read_nvidia_xml
from fluxsched.importers.sources.rocm_smi import read_rocm_smi
from fluxsched.importers.sources.safe_xml import parse_xml

MAX_TEXT = 2**24

_JSON = re.compile(r'^[ \t]{0,80}(?=\{|\[\s{0,80}[{\]])|(?=\{\s{0,80}"card)', re.MULTILINE)


def read_node(source: Path | BinaryIO) -> Node:
    data = None if isinstance(source, Path) and source.is_dir() else read_bytes(source)
    try:
        node = read_kfd(files_in_folder(Path(str(source)))) if data is None else _read_file(data)
        node.layout()  # so that its faults name the source
    except FormatError as fault:
        raise FormatError(f"cannot read {name_of(source)}: {fault}") from None
    return node


def _read_file(data: bytes) -> Node:
    if data[257:262] == b"ustar":
        return read_kfd(files_in_archive(data))
    text = read_text(io.BytesIO(data), MAX_TEXT).strip()
    if not text:
        raise FormatError("it is empty")
    try:
        if text.startswith("<"):
            root = parse_xml(text)
            return read_nvidia_xml(root) if is_nvidia_xml(root) else read_hwloc(root)
        if found := _JSON.search(text):
            return _read_json(text, found.end())
        return read_nvidia_smi(text)
    except FormatError as fault:
        raise FormatError(f"{fault}{invisible_cause(fault, text)}") from None


def _read_json(text: str, start: int) -> Node:
    """AMD's tools print warnings around their JSON."""
    try:
        document = json.JSONDecoder().raw_decode(text, start)[0]
    except (ValueError, RecursionError) as fault:
        raise FormatError(f"it is not the JSON that amd-smi or rocm-smi writes ({fault})") from None
    if rows := amd_smi_rows(document):
        return read_amd_smi(rows)
    return read_rocm_smi(document if isinstance(document, dict) else {})

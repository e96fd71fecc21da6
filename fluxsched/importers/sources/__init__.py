"""Readers of what hardware tools write. A source is told by its content, never by its name."""

import io
from pathlib import Path
from typing import BinaryIO

from fluxsched.formats.errors import FormatError
from fluxsched.formats.text import name_of, read_bytes, read_text
from fluxsched.importers.node import Node
from fluxsched.importers.sources.hwloc import read_hwloc
from fluxsched.importers.sources.kfd import files_in_archive, files_in_folder, read_kfd
from fluxsched.importers.sources.nvidia_smi import is_nvidia_xml, read_nvidia_smi, read_nvidia_xml
from fluxsched.importers.sources.rocm_smi import read_rocm_smi
from fluxsched.importers.sources.safe_xml import parse_xml

MAX_TEXT = 2**24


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
    if text.startswith("<"):
        root = parse_xml(text)
        return read_nvidia_xml(root) if is_nvidia_xml(root) else read_hwloc(root)
    if text.startswith("{") or '"card' in text:
        return read_rocm_smi(text)
    return read_nvidia_smi(text)

"""The machine of `--resources`: a cluster file, or a CSV list with one node a row, as Alibaba's openb has."""

import json
from collections import defaultdict
from pathlib import Path

from fluxsched.core import Inventory
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.hostlist import compress_hosts
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.formats.text import name_of, read_text
from fluxsched.importers.cluster import MAX_JSON, parse_resources
from fluxsched.replay.machines import inventory_of
from fluxsched.replay.readers.columns import Column, locate
from fluxsched.replay.readers.rows import Header, headers, plain, read_each, rows, wrong_width
from fluxsched.replay.readers.values import Spelling, is_missing

_HOSTS = ("sn", "host", "hostname", "node", "nodename", "name")
_SIZES = ("cores", "gpus", "memory")
_SUMS = ("total", "totals", "sum", "grandtotal")
_HEAD = 2**16


def read_machine(path: Path, notes: list[str]) -> Inventory:
    text = read_text(path, MAX_JSON)
    head = [] if text.lstrip().startswith("{") else text[:_HEAD].split("\n")
    header = next((each for each in headers(head) if _is_header(each)), None)
    try:
        resources = _read_table(text, header, notes) if header else parse_resources(text)
        if not resources.ranks:
            raise FormatError("it has no nodes")
    except FormatError as fault:
        raise FormatError(f"{name_of(path)}: {fault}") from None
    return inventory_of(resources, notes)


def _is_header(header: Header) -> bool:
    return "cores" in locate(header, {}) and not set(_HOSTS).isdisjoint(header.names)


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)  # which TOML reads alike


def _read_table(text: str, header: Header, notes: list[str]) -> ResourceSet:
    """By way of a cluster file, with a group for each kind of node."""
    found = locate(header, {"gpu_models": ("model", 1.0)} if "model" in header.names else {})
    found["host"] = next(
        Column(header.names.index(name), name, 1.0) for name in _HOSTS if name in header.names
    )
    found = {field: found[field] for field in ("host", "gpu_models", *_SIZES) if field in found}
    spelling = Spelling(delimiter=header.delimiter)
    groups: dict[tuple[str, int, int, int], list[str]] = defaultdict(list)

    def read(_: int, cells: list[str]) -> None:
        if len(cells) <= max(column.place for column in found.values()):
            raise wrong_width(cells, header)
        row = {field: cells[column.place].strip() for field, column in found.items()}
        if plain(row["host"]) in _SUMS:
            notes.append(f"The node list's row {quoted(row['host'])} is taken as a sum, and left out.")
            return
        cores, gpus, memory = (
            int(round(max(spelling.number(row[field]), 0) * found[field].unit, 6)) if field in row else 0
            for field in _SIZES
        )
        if not cores or is_missing(row["host"]):
            raise FormatError("a node needs a name, and at least one core")
        model = row.get("gpu_models", "")
        groups["" if is_missing(model) or not gpus else model, cores, gpus, memory].append(row["host"])

    read_each(rows(text.splitlines(keepends=True), header), read)
    if not groups:
        raise FormatError("it has no nodes")
    if unused := [name for name in header.names if name not in {"", *(each.name for each in found.values())}]:
        notes.append(f"Columns of the node list that are not used: {quoted(unused, 300)}.")
    return parse_resources(
        "".join(
            f"[[nodes]]\nhosts = {_text(compress_hosts(hosts))}\ncores = {cores}\ngpus = {gpus}\n"
            + (f'memory = "{memory}MiB"\n' if memory else "")
            + (f"gpu_model = {_text(model)}\n" if model else "")
            for (model, cores, gpus, memory), hosts in groups.items()
        )
    )

"""Which column of a job table holds what: by the usual names, or through a column map."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.replay.readers.rows import Header, plain


def _sizes(nouns: str) -> Iterator[str]:
    """The names of a size column, best first: what a job was given goes before what it asked for."""
    counts = [f"{before}{noun}{after}" for noun in nouns.split() for before, after in _COUNTING]
    for words in (_GIVEN, [""], _ASKED):
        for word, count in product(words, counts):
            yield from (word + count, count + word)


_GIVEN, _ASKED = ("alloc", "allocated", "assigned"), ("req", "request", "requests", "requested")
_COUNTING = (*product(("", "n", "num", "numberof", "total"), [""]), ("", "num"), ("", "count"))
_NODES, _CORES = "nodes node hosts", "cores core cpus cpu procs processors"
_GPUS, _WORKERS = "gpus gpu", "workers worker replicas instances inst tasks"
_EACH = [f"per{part}" for part in ("node", "worker", "task", "replica", "instance", "pod")]
_USUAL_NAMES = {
    "id": "jobid id job jobnumber",
    "submit": "submit submittime submitted submittedtime submissiontime arrival arrivaltime timestamp "
    "creationtime",
    "eligible": "eligible eligibletime",
    "start": "start starttime started scheduledtime",
    "end": "end endtime ended finishtime deletiontime",
    "run": "run runtime duration elapsed",
    "limit": "limit timelimit requestedtime reqtime estimate walltime",
    "nodes": " ".join(name for name in _sizes(_NODES) if name not in ("node", "hosts")),
    "workers": " ".join(name for name in _sizes(_WORKERS) if name not in ("worker", "inst")),
    "cores": " ".join([*_sizes(_CORES), "cpumilli", *map("".join, product(_CORES.split(), _EACH))]),
    "gpus": " ".join([*_sizes(_GPUS), *map("".join, product(_GPUS.split(), _EACH))]),
    "gpu_share": "gpushare gpufraction gpumilli",
    "gpu_models": "gpuspec gpumodel gputype",
    "memory": " ".join(map("".join, product(("memory", "mem"), ("mib", "mb", "gib", "gb")))),
    "user": "user username userid uid cluster",
    "team": "team account bank project group organization vc",
    "priority": "priority",
}
_NAMES = {field: dict.fromkeys(names.split()) for field, names in _USUAL_NAMES.items()}
_SIZES = {"nodes", "workers", "cores", "gpus", "gpu_share", "memory"}
_NEEDED = (("submit",), ("run", "end"), ("nodes", "cores", "gpus"))
_UNITS = {
    "ms": 0.001,
    "s": 1.0,
    "m": 60.0,
    "h": 3600.0,
    "d": 86400.0,
    "milli": 0.001,
    "%": 0.01,
    "gib": 1024.0,
}
_UNIT_IN_A_NAME = {"milli": 0.001, "gib": 1024.0, "gb": 1024.0}
_BEARS_ON_A_JOB = re.compile(
    "gpu|cpu|core|node|proc|mem|worker|task|replica|inst|depend|suspend|exclusive|shard"
)
_ONLY_MEASURED = re.compile("time|hours|seconds|util|usage")

ColumnMap = Mapping[str, tuple[str, float]]
"""For a field, the name of its column and what one of that column's units is worth."""


class Column(NamedTuple):
    place: int
    name: str
    unit: float

    @property
    def per(self) -> str:
        """The field that a size is to be multiplied by, where the name says so."""
        if self.name.endswith("pernode"):
            return "nodes"
        return "workers" if self.name.endswith(tuple(_EACH)) else ""

    @property
    def is_request(self) -> bool:
        """Named as Kubernetes names what one pod asks for."""
        return self.name.endswith(("request", "requests", "milli"))


def parse_column_map(pairs: Iterable[str]) -> ColumnMap:
    columns = {}
    for pair in (pair for text in pairs for pair in text.split(",")):
        field, _, column = (part.strip() for part in pair.partition("="))
        if field not in _NAMES or not column:
            raise FormatError(
                f"--columns takes FIELD=COLUMN, not {quoted(pair)}; the fields are {', '.join(_NAMES)}"
            )
        name, _, unit = column.rpartition(":")
        columns[field] = (name, _UNITS[unit]) if name and unit in _UNITS else (column, 1.0)
    return columns


def locate(header: Header, columns: ColumnMap) -> dict[str, Column]:
    """Each field that the header has."""
    unmapped = set(header.names) - {plain(name) for name, _ in columns.values()}
    found = {}
    for field, usual in _NAMES.items():
        given, unit = columns.get(field, ("", 1.0))
        names = {plain(given)} & set(header.names) - {""} if given else usual.keys() & unmapped
        if names:
            name = min(names, key=list(usual).index) if len(names) > 1 else names.pop()
            if unit == 1 and field in _SIZES:
                unit = next((worth for end, worth in _UNIT_IN_A_NAME.items() if name.endswith(end)), 1.0)
            found[field] = Column(header.names.index(name), name, unit)
    return found


def check(header: Header, columns: ColumnMap, found: dict[str, Column]) -> None:
    where = f"line {header.line}: the header"
    for field, (name, _) in columns.items():
        if field not in found and name != "-":
            raise FormatError(f"{where} has no column {quoted(name)}; it has {quoted(header.names, 200)}")
    usable = found.keys() - (() if "start" in found else ("end",))
    for fields in (*_NEEDED, *((column.per,) for column in found.values() if column.per)):
        if usable.isdisjoint(fields):
            raise FormatError(
                f"{where} has no known column for {' or '.join(fields)}: "
                f"name one of {quoted(header.names, 200)} with --columns {fields[0]}=COLUMN"
            )
    for field, column in found.items():
        if header.names.count(column.name) > 1:
            raise FormatError(f"{where} has two columns for {field}: rename one")


def unused(header: Header, found: dict[str, Column]) -> list[str]:
    """The columns that are not read, though their names suggest a job's size or time."""
    read = {column.name for column in found.values()}
    return [
        name
        for name in header.names
        if name not in read and _BEARS_ON_A_JOB.search(name) and not _ONLY_MEASURED.search(name)
    ]

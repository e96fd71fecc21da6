"""CSV job tables. Columns are known by their usual names, or through a column map."""

from collections.abc import Callable, Iterable, Mapping

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.replay.readers.rows import Header, plain, read_each, rows, wrong_width
from fluxsched.replay.readers.values import UNKNOWN, Spelling, is_missing
from fluxsched.replay.trace import DEFAULT_PRIORITY, MAX_PRIORITY, Trace, job_name, request_for

_USUAL_NAMES = {
    "id": "jobid id job jobnumber",
    "submit": "submit submittime submitted submittedtime submissiontime arrival arrivaltime timestamp",
    "start": "start starttime started",
    "end": "end endtime ended finishtime",
    "run": "run runtime duration elapsed",
    "limit": "limit timelimit requestedtime reqtime estimate walltime",
    "nodes": "nodes nnodes numnodes nodenum",
    "cores": "cores ncores numcores cpus ncpus numcpus cpunum procs processors",
    "gpus": "gpus ngpus numgpus numgpu gpunum",
    "user": "user username userid uid cluster",
    "priority": "priority",
}
_NEEDED = (("submit",), ("run", "end"), ("nodes", "cores", "gpus"))
_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}

ColumnMap = Mapping[str, tuple[str, float]]
"""For a field, the name of its column and the seconds in that column's unit."""


def parse_column_map(pairs: Iterable[str]) -> ColumnMap:
    columns = {}
    for pair in (pair for text in pairs for pair in text.split(",")):
        field, _, column = (part.strip() for part in pair.partition("="))
        if field not in _USUAL_NAMES or not column:
            raise FormatError(
                f"--columns takes FIELD=COLUMN, not {quoted(pair)}; the fields are {', '.join(_USUAL_NAMES)}"
            )
        name, _, unit = column.rpartition(":")
        columns[field] = (name, _UNITS[unit]) if name and unit in _UNITS else (column, 1.0)
    return columns


def locate(header: Header, columns: ColumnMap) -> dict[str, int]:
    """Where each field is that the header has."""
    mapped = {plain(name) for name, _ in columns.values()}
    found = {}
    for field, usual in _USUAL_NAMES.items():
        names = (
            [plain(columns[field][0])] if field in columns else [n for n in usual.split() if n not in mapped]
        )
        if name := next((name for name in names if name in header.names), None):
            found[field] = header.names.index(name)
    return found


def read_table(lines: Iterable[str], header: Header, columns: ColumnMap, spelling: Spelling) -> Trace:
    places = locate(header, columns)
    _check(header, columns, places)
    trace = Trace("job table")
    width, last = len(header.names), max(places.values())

    def reader(field: str, parse: Callable[..., float]) -> Callable[[list[str]], float]:
        if (place := places.get(field)) is None:
            return lambda cells: UNKNOWN
        unit = columns[field][1] if field in columns else 1.0

        def read(cells: list[str]) -> float:
            try:
                return parse(cells[place], unit)
            except FormatError as fault:
                raise type(fault)(f"{field}: {fault}") from None

        return read

    submit, start, end = (reader(field, spelling.time) for field in ("submit", "start", "end"))
    run, limit = (reader(field, spelling.duration) for field in ("run", "limit"))
    nodes, cores, gpus, priority = (
        reader(field, lambda text, _: spelling.count(text))
        for field in ("nodes", "cores", "gpus", "priority")
    )
    id_place, user_place = places.get("id"), places.get("user")

    def read(count: int, cells: list[str]) -> None:
        if len(cells) <= last or (len(cells) > width and "".join(cells[width:]).strip()):
            raise wrong_width(cells, header)
        name = "" if id_place is None else cells[id_place].strip()
        began, ran, rank = start(cells), run(cells), int(priority(cells))
        if ran < 0 <= began:
            ran = end(cells) - began
        trace.add(
            count if is_missing(name) else job_name(name),
            submit(cells),
            ran,
            limit(cells),
            request_for(int(nodes(cells)), int(cores(cells)), int(gpus(cells))),
            "" if user_place is None else cells[user_place].strip(),
            DEFAULT_PRIORITY if rank < 0 else min(rank, MAX_PRIORITY),
            None if began < 0 else began,
        )

    read_each(rows(lines, header), read)
    return trace


def _check(header: Header, columns: ColumnMap, places: dict[str, int]) -> None:
    where = f"line {header.line}: the header"
    for field, (name, _) in columns.items():
        if field not in places:
            raise FormatError(f"{where} has no column {quoted(name)}; it has {quoted(header.names, 200)}")
    usable = places.keys() - (() if "start" in places else ("end",))
    for fields in _NEEDED:
        if usable.isdisjoint(fields):
            raise FormatError(
                f"{where} has no known column for {' or '.join(fields)}: "
                f"name one of {quoted(header.names, 200)} with --columns {fields[0]}=COLUMN"
            )
    for field, place in places.items():
        if header.names.count(header.names[place]) > 1:
            raise FormatError(f"{where} has two columns for {field}: rename one")

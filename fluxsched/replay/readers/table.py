"""CSV job tables, one job a row."""

import math
from collections.abc import Callable, Iterable
from sys import intern

from fluxsched.core import Inventory
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.request import Request
from fluxsched.replay.machines import has_memory
from fluxsched.replay.readers.columns import Column, ColumnMap, check, locate, unused
from fluxsched.replay.readers.rows import Header, read_each, rows, wrong_width
from fluxsched.replay.readers.values import UNKNOWN, Spelling, is_missing
from fluxsched.replay.requests import request_for
from fluxsched.replay.trace import DEFAULT_PRIORITY, MAX_PRIORITY, NEVER_RAN, Trace, job_name

_SIZES = ("nodes", "workers", "cores", "gpus", "gpu_share", "memory", "gpu_models")


def read_table(
    lines: Iterable[str], header: Header, columns: ColumnMap, spelling: Spelling, machine: Inventory | None
) -> Trace:
    reader = _Reader(header, columns, spelling, machine)
    read_each(rows(lines, header), reader.read)
    return reader.trace


class _Reader:
    def __init__(
        self, header: Header, columns: ColumnMap, spelling: Spelling, machine: Inventory | None
    ) -> None:
        self.trace = Trace("job table")
        self._header, self._spelling = header, spelling
        self._found = found = locate(header, columns)
        check(header, columns, found)
        self._per = {field: found[field].per for field in ("cores", "gpus", "memory") if field in found}
        self._are_pods = "gpu_share" in found and found["gpu_share"].is_request
        if self._are_pods and "name" in header.names:
            found.setdefault("id", Column(header.names.index("name"), "name", 1.0))
        self._properties = {*machine.properties, *machine.topology.properties} if machine else set()
        if "workers" in found and "workers" not in self._per.values():
            self._settle_workers("workers" in columns)
        if names := unused(header, found):
            self.trace.notes.append(f"Columns that are not used: {quoted(names, 300)}; --columns maps them.")
        if "memory" in found and not has_memory(machine):
            del found["memory"]
            self.trace.notes.append("Replayed without memory, since the machine's is not known.")
        self._last = max(column.place for column in found.values())
        self._size_places = [found[field].place for field in _SIZES if field in found]
        self._requests: dict[tuple[str, ...], tuple[Request | None, list[str]]] = {}

    def _settle_workers(self, is_mapped: bool) -> None:
        """Beside a number of workers, sizes may be for each or for all. Requests are for each."""
        name = quoted(self._found["workers"].name)
        if is_mapped or any(self._found[field].is_request for field in self._per):
            self._per = {field: per or "workers" for field, per in self._per.items()}
            self.trace.notes.append(f"Sizes are taken to be for each worker, and multiplied by {name}.")
        else:
            del self._found["workers"]
            self.trace.notes.append(
                f"Sizes are taken as totals. If they are for each of {name}, map workers."
            )

    def _text(self, cells: list[str], field: str) -> str:
        return cells[column.place].strip() if (column := self._found.get(field)) else ""

    def _value(self, cells: list[str], field: str, parse: Callable[[str, float], float]) -> float:
        if not (column := self._found.get(field)):
            return UNKNOWN
        try:
            return parse(cells[column.place], column.unit)
        except FormatError as fault:
            raise type(fault)(f"{field}: {fault}") from None

    def _amount(self, text: str, unit: float) -> float:
        return round(self._spelling.number(text) * unit, 6)

    def read(self, count: int, cells: list[str]) -> None:
        value, time, duration = self._value, self._spelling.time, self._spelling.duration
        if len(cells) <= self._last or "".join(cells[len(self._header.names) :]).strip():
            raise wrong_width(cells, self._header)
        began, ran = value(cells, "start", time), value(cells, "run", duration)
        if ran < 0 <= began:
            ran = value(cells, "end", time) - began
        elif ran < 0 and "start" in self._found:
            self.trace.skipped[NEVER_RAN] += 1
            return
        if (size := tuple(cells[place] for place in self._size_places)) not in self._requests:
            self._requests[size] = self._request(cells)
        request, left_out = self._requests[size]
        name, team = self._text(cells, "id"), self._text(cells, "team")
        rank = value(cells, "priority", self._amount)
        job = self.trace.add(
            count if is_missing(name) else job_name(name),
            value(cells, "submit", time),
            ran,
            value(cells, "limit", duration),
            request,
            self._text(cells, "user"),
            DEFAULT_PRIORITY if rank < 0 else min(math.ceil(rank), MAX_PRIORITY),
            began,
            value(cells, "eligible", time),
            "" if is_missing(team) else intern(team),
        )
        for what in left_out if job else ():
            self.trace.leave_out(what)

    def _request(self, cells: list[str]) -> tuple[Request | None, list[str]]:
        """Also what it leaves out."""
        size = {field: max(self._value(cells, field, self._amount), 0) for field in _SIZES[:-1]}
        share = size["gpus"] if 0 < size["gpus"] < 1 else size["gpu_share"] or 1.0
        if share > 1:
            raise FormatError(f"gpu_share: {share:g} is more than one GPU")
        if "gpus" not in self._found and size["gpu_share"]:
            size["gpus"] = 1
        whole = {field: math.ceil(amount) for field, amount in size.items()}
        for field, per in self._per.items():
            whole[field] *= max(whole[per], 1) if per else 1
        text = self._text(cells, "gpu_models")
        named = [] if is_missing(text) else [model.strip().lower() for model in text.split("|")]
        models = tuple(dict.fromkeys(model for model in named if model in self._properties))
        workers = whole["workers"] or int(self._are_pods or (0 < size["cores"] < 1 and whole["gpus"] <= 1))
        is_each = workers == 1 or self._per.get("cores") == "workers"
        millicores = (
            round(size["cores"] * 1000) if size["cores"] % 1 and is_each and not whole["nodes"] else 0
        )
        request = request_for(
            whole["nodes"],
            whole["cores"],
            whole["gpus"],
            workers=workers,
            millicores=millicores,
            memory=whole["memory"],
            gpu_share=max(round(share, 3), 0.001),
            models=models,
        )
        sizes = (field for field in _SIZES[:4] if field in self._found)
        left_out = [
            f"{field}, where the cell has no number"
            for field in sizes
            if is_missing(self._text(cells, field))
        ]
        left_out += ["GPU models that the machine does not name"] if named and not models else []
        left_out += (
            ["fractions of a core, which are rounded up"] if size["cores"] % 1 and not millicores else []
        )
        left_out += (
            ["fractions of a GPU, which are rounded up"] if size["gpus"] > 1 and size["gpus"] % 1 else []
        )
        return request, left_out

"""Slurm accounting dumps as text: `sacct --parsable2`, or sacct's aligned columns."""

import re
from collections.abc import Iterable
from functools import lru_cache
from sys import intern

from msgspec.structs import replace

from fluxsched.core import Inventory
from fluxsched.formats.errors import FormatError, counted, quoted
from fluxsched.formats.memory import mebibytes
from fluxsched.replay.readers.rows import Header, read_each, rows, wrong_width
from fluxsched.replay.readers.slurm import Record, Tres, add_records
from fluxsched.replay.readers.values import UNKNOWN, Spelling, is_missing
from fluxsched.replay.trace import NEVER_RAN, Trace

_IDS = ("jobid", "jobidraw")
_SIZES = (  # what was asked for counts only where what was given is not known
    *("reqmem", "reqnodes", "reqcpus", "reqgres", "reqtres"),
    *("nnodes", "ncpus", "allocnodes", "alloccpus", "allocgres", "alloctres"),
)
_ONLY_IN_SACCT = {"jobidraw", "elapsedraw", "timelimitraw", *_SIZES} - {"nnodes", "ncpus"}
_FREE_TEXT = ("jobname", "constraints", "submitline", "comment", "admincomment", "workdir")
_NOT_OF_STEPS = {"user", "uid", "partition", "timelimit", "timelimitraw", "qos"}
_UNREAD = {"constraints": "constraints", "reservation": "reservations", "priority": "Slurm's priorities"}
_NEEDED = {"Submit": ("submit",), "Elapsed": ("elapsedraw", "elapsed", "end"), "AllocTRES": _SIZES[1:]}
_ID = re.compile(r"[0-9]+(?:[_+]\S*?)?(\.\S+)?")
_AMOUNT = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)([KMGTP]?)")
_GRES = re.compile(r"(?:gres[/:])?([^,(]+?)(?:[:=]([0-9]{1,9}))?(?:\([^)]*\))?(?:,|$)")
_MULTIPLES = {"K": 1024, "M": 1024**2}
_STEP = "a step of a job"
_WIDER = "use sacct --parsable2"


def is_sacct(header: Header) -> bool:
    names = set(header.names)
    slurm_words = names & _ONLY_IN_SACCT or ("state" in names and names & {"ncpus", "nnodes"})
    slurm_form = "|" in header.delimiter or header.spans
    return not names.isdisjoint(_IDS) and bool(slurm_words or (slurm_form and "state" in names))


def read_sacct(
    lines: Iterable[str], header: Header, spelling: Spelling, machine: Inventory | None, gpu_parts: int
) -> Trace:
    for name, any_of in _NEEDED.items():
        if set(any_of).isdisjoint(header.names):
            raise FormatError(f"line {header.line}: the dump has no {name}: add it to sacct's --format")
    reader = _Reader(header, spelling)
    read_each(rows(lines, header), reader.read)
    trace, records = reader.trace, reader.records
    if not reader.last_job and (records := list(reader.orphans.values())):
        trace.skipped[_STEP] -= len(records)
        trace.notes.append(f"The dump has only steps; rebuilt from them: {counted(len(records), 'job')}.")
    add_records(trace, records, machine, gpu_parts)
    if "eligible" not in header.names:
        trace.notes.append("The dump has no Eligible, so dependencies, holds and begin times are left out.")
    if {"alloctres", "reqtres", "allocgres", "reqgres"}.isdisjoint(header.names):
        trace.notes.append("The dump has no AllocTRES, so GPUs are left out.")
    if not any(name in header.names for name in ("alloctres", "alloccpus", "ncpus")):
        trace.notes.append("The dump has no allocated CPUs, and a job may have held more than it asked for.")
    if "jobid" not in header.names:
        trace.notes.append("The dump has no JobID, so the parts of a heterogeneous job are separate jobs.")
    return trace


class _Reader:
    def __init__(self, header: Header, spelling: Spelling) -> None:
        self.header, self.spelling = header, spelling
        self.places = {name: place for place, name in reversed(list(enumerate(header.names)))}
        self.trace = Trace("Slurm accounting dump")
        self.records: list[Record] = []
        self.orphans: dict[str, Record] = {}  # for a dump that has nothing but steps
        self.last_job = ""
        self._size_columns = [name for name in _SIZES if name in self.places]
        self._tres = lru_cache(maxsize=2**16)(self._read_tres)

    def read(self, count: int, cells: list[str]) -> None:
        extra = len(cells) - len(self.header.names)
        if len(cells) == 1:
            self.trace.skipped["a line that is not a row"] += 1
        elif extra == 0 or (extra > 0 and not self._free_text() and not "".join(cells[-extra:])):
            self._read(count, cells)
        else:  # sacct does not escape a delimiter in a job's name: find the field that makes the row right
            for place in self._free_text() if extra > 0 else ():
                try:
                    return self._read(count, [*cells[: place + 1], *cells[place + 1 + extra :]])
                except FormatError:
                    continue
            raise wrong_width(cells, self.header)

    def _free_text(self) -> list[int]:
        return [self.places[name] for name in _FREE_TEXT if name in self.places]

    def _first(self, cells: list[str], *names: str) -> str:
        for name in names:
            if name in self.places and (text := cells[self.places[name]].strip()) and text != "0":
                return text
        return ""

    def _read(self, count: int, cells: list[str]) -> None:
        text = self._first(cells, *_IDS)
        if text.endswith("+") and "." not in text and "[" not in text:
            text = self._whole_id(count, cells, text)
        if not (match := _ID.fullmatch(text)):
            raise FormatError(f"{quoted(text)} is not a Slurm job id")
        name = text.removesuffix(match[1] or "")
        if match[1]:
            if not self.last_job:
                self._add_step(self._record(name, cells))
            self.trace.skipped[_STEP] += 1
            return
        record, self.last_job = self._record(name, cells), name
        if "start" in self.places and record.start < 0:
            self.trace.skipped[NEVER_RAN] += 1
        else:
            self.records.append(record)

    def _whole_id(self, count: int, cells: list[str], cut: str) -> str:
        """Aligned output ends a value that is too long in +. Such an id may be a job's or a step's."""
        if (raw := self._first(cells, "jobidraw")) and not raw.endswith("+"):
            return raw
        if telling := _NOT_OF_STEPS & self.places.keys():
            return f"{cut[:-1]}_row{count}" if self._first(cells, *telling) else f"{cut[:-1]}.step"
        if self.last_job.startswith(cut[:-1]):
            return f"{self.last_job}.step"
        raise FormatError(f"the job id {quoted(cut)} is cut short: {_WIDER}")

    def _record(self, name: str, cells: list[str]) -> Record:
        first, spelling = self._first, self.spelling
        start, elapsed = spelling.time(first(cells, "start")), first(cells, "elapsedraw", "elapsed")
        run = self._duration(elapsed)
        ended = spelling.time(first(cells, "end")) if run < 0 or elapsed.endswith("+") else UNKNOWN
        if ended >= 0 and start >= 0:
            run = ended - start - max(self._duration(first(cells, "suspended")), 0)
        sizes = tuple(first(cells, column) for column in self._size_columns)
        unread = [what for column, what in _UNREAD.items() if first(cells, column)]
        if any(text.endswith("+") for text in sizes):
            unread.append(f"the end of a list of resources that sacct cut short ({_WIDER})")
        if self._duration(first(cells, "suspended")) > 0:
            unread.append("the time spent suspended")
        return Record(
            name,
            intern(first(cells, "state").upper()),
            spelling.time(first(cells, "submit")),
            spelling.time(first(cells, "eligible")),
            start,
            run,
            self._duration(first(cells, "timelimitraw", "timelimit"), 60),
            self._tres(sizes),
            intern(first(cells, "user", "uid", "account")),
            intern(first(cells, "account")),
            intern(first(cells, "cluster")),
            intern(first(cells, "partition")),
            tuple(unread),
        )

    def _duration(self, text: str, unit: float = 1.0) -> float:
        """From ten days on, the seconds do not fit in sacct's usual width."""
        if text.endswith("+"):
            if not text[0].isdigit():
                return UNKNOWN
            if not (days := re.match(r"[0-9]+-[0-9]{2}:[0-9]{2}", text)):
                raise FormatError(f"the time {quoted(text)} is cut short: {_WIDER}")
            text = days[0]
        return self.spelling.duration(text, unit)

    def _read_tres(self, texts: tuple[str, ...]) -> Tres:
        tres: dict[str, int] = {}
        for column, text in zip(self._size_columns, texts, strict=True):
            cut = text.endswith("+")
            if is_missing(text := text.rpartition(",")[0] if cut else text):
                continue
            if column.endswith("tres"):
                items = (item.strip().rpartition("=") for item in text.split(","))
                listed = {name: self._amount(name, amount) for name, _, amount in items if name or amount}
            elif column.endswith("gres"):
                listed = {f"gres/{name}": int(amount or 1) for name, amount in _GRES.findall(text)}
            else:
                name = "mem" if "mem" in column else "node" if "nodes" in column else "cpu"
                listed = {name: self._amount(name, text)} if name != "mem" or text[-1] not in "nc?" else {}
            kinds = {name.partition(":")[0] for name in listed}
            tres = {
                name: count for name, count in tres.items() if name.partition(":")[0] not in kinds
            } | listed
        return tres

    def _amount(self, name: str, text: str) -> int:
        if is_missing(text):
            return 0
        if not name:
            raise FormatError(f"{quoted(text)} is not a resource such as cpu=4")
        if name in ("node", "cpu"):
            least = text.partition("-")[0] or text  # a pending job can ask for a range of nodes
            return round(self.spelling.number(least.rstrip("KM")) * _MULTIPLES.get(least[-1], 1))
        if not (match := _AMOUNT.fullmatch(text)):
            raise FormatError(f"{quoted(text)} is not an amount of {quoted(name)}")
        if name == "mem":
            return mebibytes(float(match[1]), match[2] or "M")
        return round(float(match[1]) * _MULTIPLES.get(match[2], 1))

    def _add_step(self, step: Record) -> None:
        known = self.orphans.get(step.name, step)
        start = min(known.start, step.start)
        self.orphans[step.name] = replace(
            step,
            submit=min(known.submit, step.submit),
            eligible=UNKNOWN,
            start=start,
            run=max(known.start + known.run, step.start + step.run) - start,
            tres=max(known.tres, step.tres, key=lambda tres: (tres.get("node", 0), tres.get("cpu", 0))),
        )

"""The Standard Workload Format of the Parallel Workloads Archive."""

import re
from collections.abc import Iterable
from sys import intern

from fluxsched.formats.errors import FormatError
from fluxsched.replay.machines import uniform
from fluxsched.replay.readers.values import Spelling
from fluxsched.replay.requests import request_for
from fluxsched.replay.trace import Trace, job_name

_FIELDS = 18
_FIELDS_READ = 12
_MACHINE = re.compile(r"\bmax(procs|nodes)\W+?([-0-9]{1,12})", re.IGNORECASE)
_ROW = re.compile(rf"[\s\"]*[0-9]+(?:[\s;,\"]+[-+.0-9eE]+){{{_FIELDS_READ - 1}}}")
_DAMAGED_ROW = re.compile(r"[\s\"]*[0-9]+(?:[\s;,\"]+-?[0-9][.0-9]*){2}(?!\w)")  # no title opens so
_PARTS = (2, 3, 4)  # the statuses of lines that hold one part of a job that was checkpointed or swapped out
_PART = "a part of a checkpointed job"
_UNSET = frozenset({"-1", "0", "-1.0", "-1.00", ""})


_Row = tuple[float, float, float, int, str, str]  # submit, run, limit, processors, user, group


def is_swf(head: list[str]) -> bool:
    return any(_ROW.match(line) or (line.startswith(";") and _MACHINE.search(line)) for line in head)


def read_swf(lines: Iterable[str], own_machine: bool) -> Trace:
    """On the log's own machine a processor is a node; on another it is a core."""
    trace = Trace("SWF log")
    machine: dict[str, int] = {}
    width = largest = 0
    spelling = Spelling()
    parts: dict[str, _Row] = {}

    def add(name: str, row: _Row) -> None:
        nonlocal largest
        submit, run, limit, size, user, group = row
        request = request_for(size, 0, 0) if own_machine else request_for(0, size, 0)
        trace.add(job_name(name), submit, run, limit, request, user, team=group)
        if size > largest:
            largest = size

    for line, text in enumerate(lines, 1):
        fields = text.split()
        if len(fields) != width or not width or not fields[0].isdigit():
            if (
                not text.strip(' \t\n;,"')
                or text.lstrip(' \t"\ufeff')[:1] in ";#"
                or not (width or _ROW.match(text) or _DAMAGED_ROW.match(text))
            ):
                machine |= {key.lower(): int(size) for key, size in _MACHINE.findall(text) if size.isdigit()}
                continue
            fields = _split(text)
            width = width or min(len(fields), _FIELDS)
            if len(fields) < max(width, _FIELDS_READ):
                raise FormatError(f"line {line}: an SWF row has {_FIELDS} fields, but this has {len(fields)}")
        try:
            try:
                submit, run, limit = float(fields[1]), float(fields[3]), float(fields[8])
                given, asked, status = int(fields[4]), int(fields[7]), int(fields[10])
            except ValueError:
                submit, run, limit = (spelling.number(fields[place]) for place in (1, 3, 8))
                given, asked, status = (spelling.count(fields[place]) for place in (4, 7, 10))
            group = intern(fields[12]) if len(fields) > 12 and fields[12] != "-1" else ""
            row = (submit, run, limit, asked if asked > 0 else given, fields[11], group)
            if status in _PARTS:
                parts[fields[0]] = _joined(parts[fields[0]], row) if fields[0] in parts else row
                trace.skipped[_PART] += 1
                continue
            add(fields[0], row)
        except FormatError as fault:
            raise FormatError(f"line {line}: {fault}") from None
        if 0 < asked != given > 0:
            trace.remarks["Sized by the processors requested, though another number was allocated"] += 1
        if fields[9] not in _UNSET:
            trace.leave_out("the memory requested")
        if len(fields) > 16 and fields[16] not in _UNSET:
            trace.leave_out("the dependency on a preceding job")
    whole = {str(job.name) for job in trace.jobs} if parts else set()
    for name, row in parts.items():
        if name not in whole:  # under `Preemption: Yes` no line sums the parts up
            add(name, row)
            trace.skipped[_PART] -= 1
            trace.remarks["Logged in parts, and replayed as one run of their sum"] += 1
    if own_machine and trace.jobs:
        if not (processors := machine.get("procs") or machine.get("nodes")):
            trace.notes.append("The log has no MaxProcs, so the machine is as large as the largest job.")
        trace.inventory = uniform(processors or largest, 1)
    return trace


def _joined(first: _Row, later: _Row) -> _Row:
    """Only the first part has the submit time. A limit that each part kept to does not cut their sum."""
    submit = min((time for time in (first[0], later[0]) if time >= 0), default=-1.0)
    run, limit = max(first[1], 0) + max(later[1], 0), max(first[2], later[2])
    return submit, run, max(limit, run) if limit > 0 else limit, max(first[3], later[3]), first[4], first[5]


def _split(text: str) -> list[str]:
    """The fields of a row that a spreadsheet may have saved."""
    delimiter = next((mark for mark in ";," if text.count(mark) >= _FIELDS_READ - 1), None)
    return [field.strip(' \t\n"') for field in text.split(delimiter)]

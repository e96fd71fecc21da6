"""The Standard Workload Format of the Parallel Workloads Archive."""

import re
from collections.abc import Iterable

from fluxsched.formats.errors import FormatError
from fluxsched.replay.machines import uniform
from fluxsched.replay.readers.values import Spelling
from fluxsched.replay.trace import Trace, job_name, request_for

_FIELDS = 18
_FIELDS_READ = 12
_MACHINE = re.compile(r"\bmax(procs|nodes)\W+?([-0-9]{1,12})", re.IGNORECASE)
_ROW = re.compile(rf"[\s\"]*[0-9]+(?:[\s;,\"]+[-+.0-9eE]+){{{_FIELDS_READ - 1}}}")
_DAMAGED_ROW = re.compile(r"[\s\"]*[0-9]+(?:[\s;,\"]+-?[0-9][.0-9]*){2}(?!\w)")  # no title opens so
_PARTS = ("2", "3", "4")  # the statuses of lines that repeat a part of a checkpointed job


def is_swf(head: list[str]) -> bool:
    return any(_ROW.match(line) or (line.startswith(";") and _MACHINE.search(line)) for line in head)


def read_swf(lines: Iterable[str], own_machine: bool) -> Trace:
    """On the log's own machine a processor is a node; on another it is a core."""
    trace = Trace("SWF log")
    machine: dict[str, int] = {}
    width = largest = 0
    spelling = Spelling()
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
                size = size if (size := int(fields[7])) > 0 else int(fields[4])
            except ValueError:
                submit, run, limit = (spelling.number(fields[place]) for place in (1, 3, 8))
                size = size if (size := spelling.count(fields[7])) > 0 else spelling.count(fields[4])
            if fields[10] in _PARTS:
                trace.skipped["a part of a checkpointed job"] += 1
                continue
            request = request_for(size, 0, 0) if own_machine else request_for(0, size, 0)
            trace.add(job_name(fields[0]), submit, run, limit, request, fields[11])
        except FormatError as fault:
            raise FormatError(f"line {line}: {fault}") from None
        if size > largest:
            largest = size
    if own_machine and trace.jobs:
        if not (processors := machine.get("procs") or machine.get("nodes")):
            trace.notes.append("The log has no MaxProcs, so the machine is as large as the largest job.")
        trace.inventory = uniform(processors or largest, 1)
    return trace


def _split(text: str) -> list[str]:
    """The fields of a row that a spreadsheet may have saved."""
    delimiter = next((mark for mark in ";," if text.count(mark) >= _FIELDS_READ - 1), None)
    return [field.strip(' \t\n"') for field in text.split(delimiter)]

"""The project's own trace: one JSON object a line, for the header, each job and each change of nodes."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct, field

from fluxsched.core import events
from fluxsched.formats.attributes import read_seconds
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import parse_idset
from fluxsched.formats.jobspec import MAX_DURATION, parse_jobspec
from fluxsched.formats.request import Ask
from fluxsched.formats.resource_set import parse_resource_set
from fluxsched.replay.machines import inventory_of
from fluxsched.replay.readers.values import Spelling
from fluxsched.replay.requests import request_for, resources_for
from fluxsched.replay.trace import CUT, DEFAULT_PRIORITY, MAX_PRIORITY, Job, Trace

VERSION = 1

_Seconds = Annotated[float, Meta(ge=0, le=MAX_DURATION)]
_Count = Annotated[int, Meta(ge=0)]


class _Line(Struct, gc=False):
    type: Literal["trace", "job", "down", "up", "shrink"] = "job"


class _Header(_Line):
    version: int = VERSION
    resources: dict[str, Any] | None = None


class _Change(_Line, kw_only=True, forbid_unknown_fields=True):
    time: _Seconds | str
    targets: str | int


class _Job(_Line, kw_only=True, forbid_unknown_fields=True):
    submit: _Seconds | str
    run: _Seconds | str
    id: int | str | None = None
    jobspec: Raw = Raw()
    nodes: _Count | None = None
    cores: _Count | None = None
    gpus: _Count | None = None
    limit: _Seconds | str | None = None
    sched: dict[str, Any] | None = None
    preemptible_after: _Seconds | str | None = field(default=None, name="preemptible-after")
    user: int | str | None = None
    priority: Annotated[int, Meta(ge=0, le=MAX_PRIORITY)] | None = None
    save: _Seconds | str | None = None
    overrun: bool = False
    queue: str | None = None


_kind = msgspec.json.Decoder(_Line).decode
_header = msgspec.json.Decoder(_Header, strict=False).decode
_change = msgspec.json.Decoder(_Change).decode
_job = msgspec.json.Decoder(_Job, strict=False).decode


def read_json_lines(lines: Iterable[str], first: int, spelling: Spelling) -> Trace:
    """`first` is the number of the line at which the JSON begins."""
    trace = Trace("JSON Lines trace")
    for line, text in enumerate(lines, 1):
        text = text.strip(" \t\n\ufeff")
        if line < first or not text or text.startswith(("#", "//")):
            continue
        try:
            if text[0] != "{" or text[-1] != "}":
                raise FormatError(f"JSON Lines has one whole object on each line, not {quoted(text)}")
            kind = _kind(text).type
            if kind == "job":
                _add_job(trace, _job(text), spelling)
            elif kind == "trace":
                _read_header(trace, _header(text))
            else:
                change = _change(text)
                changed: dict[str, Any] = {kind: parse_idset(str(change.targets))}
                trace.events.append((_time(change.time, spelling), events.Update(**changed)))
        except (msgspec.DecodeError, FormatError) as fault:
            raise FormatError(f"line {line}: {fault}") from None
        except RecursionError:
            raise FormatError(f"line {line} is nested too deeply") from None
    return trace


def _read_header(trace: Trace, header: _Header) -> None:
    if header.version > VERSION:
        raise FormatError(
            f"the trace has version {header.version}, and this fluxsched reads {VERSION}: upgrade"
        )
    if header.resources is not None:
        trace.inventory = inventory_of(parse_resource_set(header.resources), trace.notes)


def _time(value: float | str, spelling: Spelling) -> float:
    seconds = spelling.time(value) if isinstance(value, str) else value
    if not 0 <= seconds <= MAX_DURATION:
        raise FormatError(f"a time is a date, or from 0 to {MAX_DURATION:.0e} seconds")
    return seconds


def _seconds(name: str, value: float | str) -> float:
    seconds = read_seconds(name, value) if isinstance(value, str) else value
    if seconds > MAX_DURATION:
        raise FormatError(f"{name} is over {MAX_DURATION:.0e} seconds")
    return seconds


def _add_job(trace: Trace, line: _Job, spelling: Spelling) -> None:
    run = _seconds("run", line.run)
    ask = _ask(line, run)
    if not run:
        trace.skipped["no run time"] += 1
        return
    longest = math.inf if line.overrun else ask.duration or math.inf
    trace.remarks[CUT] += run > longest
    job = Job(
        len(trace.jobs) + 1 if line.id is None else line.id,
        _time(line.submit, spelling),
        min(run, longest),
        ask,
        trace.user(str(line.user)),
        DEFAULT_PRIORITY if line.priority is None else line.priority,
        save=None if line.save is None else _seconds("save", line.save),
    )
    trace.jobs.append(job)


def _ask(line: _Job, run: float) -> Ask:
    sizes = line.nodes or 0, line.cores or 0, line.gpus or 0
    request = request_for(*sizes)
    given = {"sched": line.sched, "preemptible-after": line.preemptible_after, "queue": line.queue}
    system = {name: value for name, value in given.items() if value is not None}
    if len(line.jobspec) > len("null"):
        if request or system or line.limit is not None:
            raise FormatError("a job with a jobspec takes its size, limit and attributes from there alone")
        return parse_jobspec(line.jobspec)
    if request is None:
        raise FormatError("a job needs a jobspec, or one of nodes, cores and gpus")
    limit = run if line.limit is None else _seconds("limit", line.limit)
    if not system:
        return Ask(request, limit)
    attributes = {"system": system | {"duration": limit}}
    return parse_jobspec({"resources": resources_for(*sizes), "attributes": attributes})

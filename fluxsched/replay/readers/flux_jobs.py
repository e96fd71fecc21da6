"""The output of `flux jobs -a --json`, also several of them in a row or one job a line."""

import json
import re
from typing import Any

import msgspec
from msgspec import Struct

from fluxsched.formats.errors import FormatError
from fluxsched.replay.readers.values import UNKNOWN
from fluxsched.replay.trace import DEFAULT_PRIORITY, MAX_PRIORITY, NEVER_RAN, Trace, request_for

_SPACE = re.compile(r"\s*")
_MARK = re.compile(r'"t_submit"\s*:|\{\s*"jobs"\s*:')


class _Record(Struct, gc=False):
    id: int
    t_submit: float
    t_run: float | None = None
    t_cleanup: float | None = None
    t_inactive: float | None = None
    runtime: float | None = None
    duration: float | None = None
    nnodes: int | None = None
    ncores: int | None = None
    ntasks: int | None = None
    userid: int | None = None
    priority: int | None = None


def is_flux_jobs(head: str) -> bool:
    return bool(_MARK.search(head))


def read_flux_jobs(text: str, position: int) -> Trace:
    """`position` is where the JSON begins."""
    records: dict[int, _Record] = {}
    trace = Trace("Flux job list")

    def take(value: dict[str, Any]) -> None:
        """Keeps only what is needed of each object, as soon as it is parsed."""
        if "t_submit" not in value and not ("id" in value and "state" in value):
            return
        try:
            known = {key: item for key, item in value.items() if item != ""}
            record = msgspec.convert(known, _Record, strict=False)
        except msgspec.ValidationError as fault:
            raise FormatError(f"job {len(records) + 1} of the list: {fault}") from None
        if record.id in records:
            trace.skipped["a repeated row"] += 1
        records[record.id] = record

    decoder = json.JSONDecoder(object_hook=take)
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            position = decoder.raw_decode(text, space.end())[1]
    except json.JSONDecodeError as fault:
        raise FormatError(f"line {fault.lineno}, column {fault.colno}: bad JSON: {fault.msg}") from None
    except FormatError:
        raise
    except (RecursionError, ValueError):
        raise FormatError("the JSON is nested too deeply, or has a number that is too long") from None
    trace.note_unfinished(sum(_add(trace, record) for record in records.values()))
    return trace


def _add(trace: Trace, job: _Record) -> bool:
    """Whether the job was still running."""
    if not job.t_run:
        trace.skipped[NEVER_RAN] += 1
        return False
    end = job.t_cleanup or job.t_inactive
    run = end - job.t_run if end else job.runtime or UNKNOWN
    request = request_for(job.nnodes or 0, job.ncores or job.ntasks or 0, 0)
    priority = DEFAULT_PRIORITY if job.priority is None else min(max(job.priority, 0), MAX_PRIORITY)
    limit = job.duration or UNKNOWN
    try:
        trace.add(job.id, job.t_submit, run, limit, request, job.userid, priority, job.t_run)
    except FormatError as fault:
        raise FormatError(f"job {job.id}: {fault}") from None
    return not end and run > 0

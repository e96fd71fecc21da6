"""The output of `flux jobs -a --json`, also several of them in a row or one job a line."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from fluxsched.formats.errors import FormatError
from fluxsched.replay.readers.documents import take_objects
from fluxsched.replay.readers.values import UNKNOWN
from fluxsched.replay.requests import request_for
from fluxsched.replay.trace import DEFAULT_PRIORITY, MAX_PRIORITY, NEVER_RAN, UNFINISHED, Trace

_MARK = re.compile(r'"t_submit"\s*:|\{\s*"jobs"\s*:')


class _Record(Struct, gc=False):
    id: int
    t_submit: float
    t_priority: float | None = None  # when its dependencies were met
    t_sched: float | None = None  # when it had a priority too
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
    queue: str = ""
    bank: str = ""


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

    take_objects(text, position, take)
    for record in records.values():
        try:
            _add(trace, record)
        except FormatError as fault:
            raise FormatError(f"job {record.id}: {fault}") from None
    trace.notes.append("Flux lists no GPUs, exclusive nodes or constraints: `fluxsched shadow` records them.")
    return trace


def _add(trace: Trace, job: _Record) -> None:
    if not job.t_run:
        trace.skipped[NEVER_RAN] += 1
        return
    end = job.t_cleanup or job.t_inactive
    run = end - job.t_run if end else job.runtime or UNKNOWN
    request = request_for(job.nnodes or 0, job.ncores or job.ntasks or 0, 0)
    priority = DEFAULT_PRIORITY if job.priority is None else min(max(job.priority, 0), MAX_PRIORITY)
    limit, ready = job.duration or UNKNOWN, job.t_sched or job.t_priority or UNKNOWN
    user = str(job.userid)
    if trace.add(job.id, job.t_submit, run, limit, request, user, priority, job.t_run, ready, job.bank):
        trace.remarks[UNFINISHED] += not end
        trace.leave_out("dependencies, since the list has no t_priority", ready < 0)
        trace.leave_out("queues", bool(job.queue))

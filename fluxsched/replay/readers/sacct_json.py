"""The output of `sacct --json`. Newer releases write many numbers as objects that say if they are set."""

import re
from typing import Any

import msgspec
from msgspec import Struct, field

from fluxsched.core import Inventory
from fluxsched.formats.errors import FormatError
from fluxsched.replay.readers.documents import take_objects
from fluxsched.replay.readers.slurm import Record, Tres, add_records
from fluxsched.replay.readers.values import UNKNOWN
from fluxsched.replay.trace import NEVER_RAN, Trace

_LIST = re.compile(r'"jobs"\s*:|"allocation_nodes"\s*:')
_SLURM = re.compile(r'"(?:[sS]lurm|tres|job_id)"\s*:')
_NO_VALUE = 2**32 - 2  # and one more is infinity


class _Time(Struct):
    submission: float | None = None
    eligible: float | None = None
    start: float | None = None
    end: float | None = None
    elapsed: float | None = None
    suspended: float | None = None
    limit: float | None = None  # minutes


class _Amount(Struct, frozen=True):
    type: str
    name: str | None = None
    count: int | None = None


class _Amounts(Struct):
    allocated: tuple[_Amount, ...] = ()
    requested: tuple[_Amount, ...] = ()


class _Member(Struct):
    """A job's place in an array or in a heterogeneous job."""

    job_id: int | None = None
    task_id: int | None = None
    job_offset: int | None = None


class _State(Struct):
    current: list[str] | str = ""


class _Named(Struct):
    name: str | None = None


class _Job(Struct):
    job_id: int
    time: _Time
    tres: _Amounts = field(default_factory=_Amounts)
    state: _State = field(default_factory=_State)
    array: _Member = field(default_factory=_Member)
    het: _Member = field(default_factory=_Member)
    reservation: _Named = field(default_factory=_Named)
    allocation_nodes: int | None = None
    priority: int | None = None
    user: str | None = None
    account: str | None = None
    cluster: str | None = None
    partition: str | None = None
    constraints: str | None = None


def is_sacct_json(head: str) -> bool:
    return bool(_LIST.search(head) and _SLURM.search(head))


def read_sacct_json(text: str, position: int, machine: Inventory | None, gpu_parts: int) -> Trace:
    trace = Trace("Slurm accounting dump")
    records: list[Record] = []
    sizes: dict[object, Tres] = {}  # equal ones are shared

    def take(value: dict[str, Any]) -> Any:
        if "set" in value and "number" in value:
            return value["number"] if value["set"] and not value.get("infinite") else None
        if "job_id" in value and "job_state" in value:
            raise FormatError("it is from squeue or scontrol, which list no past jobs: use sacct --json")
        if "job_id" not in value or "time" not in value:
            return value
        try:
            job = msgspec.convert(value, _Job, strict=False)
        except msgspec.ValidationError as fault:
            raise FormatError(f"job {len(records) + 1} of sacct's list: {fault}") from None
        if job.time.start:
            tres = _tres(job)
            records.append(_record(job, sizes.setdefault(tuple(tres.items()), tres)))
        else:
            trace.skipped[NEVER_RAN] += 1
        return None

    take_objects(text, position, take)
    add_records(trace, records, machine, gpu_parts)
    return trace


def _known(number: float | None) -> float:
    return number if number and number < _NO_VALUE else UNKNOWN


def _tres(job: _Job) -> Tres:
    amounts = job.tres.allocated or job.tres.requested
    tres = {
        f"{each.type}/{each.name}" if each.name else each.type: max(each.count or 0, 0) for each in amounts
    }
    return tres | ({"node": job.allocation_nodes} if job.allocation_nodes else {})


def _record(job: _Job, tres: Tres) -> Record:
    time, name, state = job.time, str(job.job_id), job.state.current
    if job.het.job_id and job.het.job_offset is not None:
        name = f"{job.het.job_id}+{job.het.job_offset}"
    elif job.array.job_id and job.array.task_id is not None:
        name = f"{job.array.job_id}_{job.array.task_id}"
    unread = {
        "constraints": job.constraints,
        "reservations": job.reservation.name,
        "Slurm's priorities": job.priority,
        "the time spent suspended": time.suspended,
    }
    start = _known(time.start)
    return Record(
        name,
        state if isinstance(state, str) else "".join(state[:1]),
        _known(time.submission),
        _known(time.eligible),
        start,
        _known(time.end) - start - (time.suspended or 0) if time.elapsed is None else time.elapsed,
        _known(time.limit) * 60,
        tres,
        job.user or job.account or "",
        job.account or "",
        job.cluster or "",
        job.partition or "",
        tuple(what for what, value in unread.items() if value),
    )

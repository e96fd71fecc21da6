"""The table of jobs, in which an array is one row."""

import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fluxsched.api.schema.messages import FINISHED, ArrayRecord, Job, Progress, has_failed
from fluxsched.cli.connection import Daemon
from fluxsched.cli.output import table
from fluxsched.cli.times import from_now, span

_HEADER = ("ID", "USER", "NAME", "GANG", "STATE", "PRIO", "NODES", "CORES", "GPUS", "TIME", "LIMIT", "INFO")


def job_table(daemon: Daemon, records: Iterable[Job], arrays: Iterable[ArrayRecord] = ()) -> Iterator[str]:
    """The tasks of `arrays` are folded into their rows."""
    now, folded = time.time(), {array.ids: array for array in arrays}
    rows: dict[int | str, tuple[object, ...]] = {}
    for job in records:
        if job.array not in folded:
            rows[job.id] = _job_row(daemon, job, now)
        elif job.array not in rows:
            rows[job.array] = _array_row(daemon, folded[job.array], now)
    rows |= {ids: _array_row(daemon, array, now) for ids, array in folded.items() if ids not in rows}
    return table(_HEADER, rows.values())


def ending(job: Job) -> str:
    """Why it ended badly."""
    if job.cause != "failed" or job.note:
        return job.note
    with suppress(ValueError):
        if job.signal:
            return f"killed by {signal.Signals(job.signal).name}"
    return "it failed" if job.exit_code is None else f"exit code {job.exit_code}"


def counts(progress: Progress) -> str:
    stages = ("running", "waiting", "succeeded", "failed")
    return ", ".join(f"{count} {stage}" for stage in stages if (count := getattr(progress, stage)))


def _waiting(job: Job, now: float) -> list[str]:
    return [f"starts {from_now(job.t_estimate, now)}" if job.t_estimate else "", job.reason_pending]


def _job_row(daemon: Daemon, job: Job, now: float) -> tuple[object, ...]:
    if job.state == "pending":
        info = _waiting(job, now)
    elif job.state in FINISHED:
        info = [job.hosts, ending(job), job.log if has_failed(job) else ""]
    elif job.notice:
        info = [job.hosts, "ending" if job.notice.action == "end" else "hibernating", job.note]
    else:
        info = [job.hosts, "NOTHING EXECUTES: it only holds resources" * job.unexecuted]
    if job.attempt > 1 or (job.attempt and job.state == "pending"):
        info.insert(0, f"attempt {job.attempt + (job.state == 'pending')}")
    name = job.name if job.index is None else f"{job.name}[{job.index}]"
    state = "failed" if job.state == "done" and job.cause else job.state
    took = span((job.t_end or now) - job.t_start) if job.t_start else "-"
    return _row(daemon, daemon.label(job.id), job, name, state, took, info)


def _array_row(daemon: Daemon, array: ArrayRecord, now: float) -> tuple[object, ...]:
    task, progress = array.task, array.progress
    if progress.running or progress.waiting:
        state, more = ("running", []) if progress.running else ("pending", _waiting(task, now))
    else:
        state, more = "failed" if progress.failed and task.state == "done" else task.state, [task.note]
    return _row(
        daemon, array.ids, task, f"{task.name}[{array.indices}]", state, "-", [counts(progress), *more]
    )


def _row(
    daemon: Daemon, label: str, job: Job, name: str, state: str, took: str, info: list[str]
) -> tuple[object, ...]:
    return (
        *(
            label,
            daemon.user(job.user),
            name,
            job.gang,
            state,
            job.priority,
            job.nodes or "-",
            job.cores,
            f"{job.gpus * job.gpu_share:g}" if job.gpu_share else job.gpus,
        ),
        *(took, span(job.duration) if job.duration else "-", "; ".join(filter(None, info))),
    )

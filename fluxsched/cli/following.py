"""The commands that follow jobs to their end."""

import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import click

from fluxsched.api.schema.batch_messages import Joined
from fluxsched.api.schema.id_sets import Runs, idset_of_runs
from fluxsched.api.schema.messages import FINISHED, Job
from fluxsched.api.schema.rpc import ApiError, Code, Unreachable
from fluxsched.cli.connection import Daemon, connected, job_argument, parsed
from fluxsched.cli.job_ids import jobs_argument
from fluxsched.cli.job_table import counts, ending
from fluxsched.cli.output import complain, json_option, plain, show_json
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.errors import FluxschedError

_TIMED_OUT = 124
_LOOK_AGAIN = 0.2


@contextmanager
def _progress_bar() -> Iterator[Callable[[Joined], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=None)

        def update(joined: Joined) -> None:
            now = joined.progress
            ended = now.succeeded + now.failed
            bar.update(
                task, completed=ended, total=ended + now.waiting + now.running, description=counts(now)
            )

        yield update


@click.command()
@jobs_argument(required=True)
@click.option(
    "--timeout", type=parsed(parse_duration), metavar="TIME", help="Give up then, with exit code 124."
)
@json_option
@connected
def wait(daemon: Daemon, runs: Runs, timeout: float | None, as_json: bool) -> None:
    """Wait until jobs have ended. The exit code is 0 if all have succeeded, and 1 if not.

    A range such as 8-47 names an array's tasks. On a terminal it shows a progress bar.
    """
    try:
        if sys.stderr.isatty():
            with _progress_bar() as update:
                joined = daemon.client.join(idset_of_runs(runs), timeout, update)
        else:
            joined = daemon.client.join(idset_of_runs(runs), timeout)
    except TimeoutError:
        complain("they have not ended yet")
        raise click.exceptions.Exit(_TIMED_OUT) from None
    if as_json:
        show_json(joined)
    for job in joined.failures:
        what = "failed" if job.state == "done" else f"was {job.state}"
        name = f"job {job.id}" + ("" if job.index is None else f" (index {job.index})")
        complain(": ".join(filter(None, [f"{name} {what}", ending(job)])) + (job.log and f"; see {job.log}"))
    if (more := joined.progress.failed - len(joined.failures)) > 0:
        complain(f"and {more} more; see `fluxsched jobs --failed`")
    if joined.progress.failed:
        raise click.exceptions.Exit(1)


@click.command()
@job_argument("job_id", "JOB")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended, through its retries.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="[default: the latest]")
@connected
def logs(daemon: Daemon, job_id: int, follow: bool, attempt: int | None) -> None:
    """Print the output of a batch job, or of `run --detach`."""
    job = daemon.client.job(job_id)
    if not job.command:
        raise ApiError(Code.WRONG_STATE, f"job {job_id} executes nothing, so it has no log")
    if not follow or (attempt and attempt < job.attempt):
        with _open_log(_log_of(job, attempt or job.attempt)) as log:
            return _copy(log, job)
    _follow(daemon, job, attempt)


def _log_of(job: Job, attempt: int) -> str:
    known = {each.attempt: each.log for each in job.attempts} | ({job.attempt: job.log} if job.log else {})
    if known.get(attempt):
        return known[attempt]
    if not job.attempt:
        raise ApiError(Code.WRONG_STATE, f"job {job.id} is {job.state}, and has not been started")
    if not job.batch:
        raise ApiError(Code.WRONG_STATE, f"job {job.id} writes to its terminal")
    raise ApiError(Code.NOT_FOUND, f"job {job.id} has no attempt {attempt}; its latest is {job.attempt}")


def _open_log(path: str) -> BinaryIO:
    try:
        log = open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb")  # noqa: SIM115
    except OSError as fault:
        raise FluxschedError(f"cannot read the log {path}: {fault.strerror}") from None
    if not stat.S_ISREG(os.fstat(log.fileno()).st_mode):
        log.close()
        raise FluxschedError(f"the log {path} is not a plain file")
    return log


def _copy(log: BinaryIO, job: Job) -> None:
    """Another user's output must not act on this terminal."""
    escape = job.user != os.getuid() and sys.stdout.isatty()
    while data := log.read(2**16):
        if escape:
            data = "\n".join(map(plain, data.decode(errors="replace").split("\n"))).encode()
        sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _follow(daemon: Daemon, job: Job, only: int | None) -> None:
    attempt, path, log = only or job.attempt or 1, "", None
    try:
        while True:
            over = job.state in FINISHED or job.attempt > attempt  # known before the last read
            if job.attempt >= attempt and (named := _log_of(job, attempt)) != path and os.path.exists(named):
                if log:
                    log.close()
                path, log = named, _open_log(named)
            if log:
                _copy(log, job)
            if over and (only or job.attempt <= attempt):
                if not log:
                    _open_log(_log_of(job, attempt))  # which says why not
                return
            if over:
                complain(f"attempt {(attempt := attempt + 1)} of job {job.id}")
                continue
            try:
                with suppress(TimeoutError):
                    daemon.client.join(job.id, _LOOK_AGAIN)
                job = daemon.client.job(job.id)
            except Unreachable:  # the job goes on without it
                time.sleep(_LOOK_AGAIN)
    finally:
        if log:
            log.close()

"""The commands that list jobs and change them."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, get_args

import click

from fluxsched.api.schema import batch_messages as sets
from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.id_sets import Runs, idset_of_runs, parse_ids
from fluxsched.api.schema.messages import FINISHED, Job, has_failed
from fluxsched.api.schema.rpc import ApiError, Method
from fluxsched.api.transport.users import user_id
from fluxsched.cli.connection import Daemon, connected, job_argument, parsed
from fluxsched.cli.job_ids import has_ranges, jobs_argument, spelt_out
from fluxsched.cli.job_table import job_table
from fluxsched.cli.output import json_option, show, show_json
from fluxsched.cli.times import from_now, span
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.job_id import parse_job_id

T = TypeVar("T")

_MANY = 100
_FINISHED_SHOWN = 1000
_FOR_SETS = {api.CANCEL: sets.CANCEL_MANY, api.HOLD: sets.HOLD_MANY, api.UNHOLD: sets.UNHOLD_MANY}


@click.command()
@jobs_argument("[JOB]...")
@click.option("-a", "--all", "everything", is_flag=True, help=f"Also the last {_FINISHED_SHOWN} that ended.")
@click.option("--failed", is_flag=True, help="Only those that ran and failed, with their logs.")
@click.option("-u", "--user", type=parsed(user_id), metavar="USER", help="Only this user's.")
@click.option("--state", "states", type=click.Choice(get_args(api.State)), multiple=True, help="Only these.")
@click.option("--tasks", is_flag=True, help="A row for each task of an array.")
@click.option("--quiet", "-q", is_flag=True, help="Print only the ids.")
@json_option
@connected
def jobs(
    daemon: Daemon,
    runs: Runs,
    everything: bool,
    failed: bool,
    user: int | None,
    states: tuple[str, ...],
    tasks: bool,
    quiet: bool,
    as_json: bool,
) -> None:
    """List the active jobs, or the given ones. An array is one row."""
    ended = _FINISHED_SHOWN if everything or FINISHED.intersection(states) else 0
    found = api.Jobs([])
    if not runs:
        found = daemon.call(api.JOBS, api.JobFilter(user, api.MAX_SUBMIT if failed else ended, failed))

    def report(named: list[Job]) -> None:
        chosen = [
            job
            for job in found.jobs or named
            if user in (None, job.user)
            and (not states or job.state in states)
            and (has_failed(job) or not failed)
        ]
        arrays = [] if states else found.arrays
        if as_json:
            show_json(api.Jobs(chosen, arrays))
        elif quiet:
            show(daemon.label(job.id) for job in chosen)
        elif named or not runs:
            show(job_table(daemon, chosen, [] if tasks else arrays))

    daemon.call_each(api.JOB, [api.JobRef(job_id) for job_id in spelt_out(runs)], report)


def _report(changed: list[Job], as_json: bool) -> None:
    if as_json:
        show_json(api.Jobs(changed))


def _is_a_set(daemon: Daemon, runs: Runs) -> bool:
    """A range, or all that `batch` printed for a large array. Other jobs get a request and an error each."""
    with suppress(ApiError):
        return has_ranges(runs) or (len(runs) > _MANY and bool(daemon.client.job(runs[-1][0]).array))
    return False


def _change(daemon: Daemon, method: Method[Any, Job], runs: Runs, as_json: bool) -> None:
    if method in _FOR_SETS and _is_a_set(daemon, runs):
        return _change_set(daemon, _FOR_SETS[method], sets.JobSet(idset_of_runs(runs)), as_json)
    wishes = [method.params(job_id) for job_id in spelt_out(runs)]
    daemon.call_each(method, wishes, lambda changed: _report(changed, as_json))


def _change_set(daemon: Daemon, method: Method[Any, sets.Changed], wish: sets.JobSet, as_json: bool) -> None:
    changed = daemon.call(method, wish)
    if as_json:
        show_json({"ids": changed.ids})


def _tell_scheduler(daemon: Daemon, method: Method[Any, api.Done], runs: Runs, as_json: bool) -> None:
    changed: list[Job] = []

    def act(job_id: int) -> None:
        daemon.call(method, wire.AnyJob(job_id))
        changed.append(job := daemon.client.job(job_id))
        if method is wire.RESUME and job.state == "paused" and not as_json:
            show([f"job {daemon.label(job_id)} goes on once its cores are back"])

    daemon.for_each(spelt_out(runs), act, lambda: _report(changed, as_json))


def _simple(
    method: Method[Any, T], act: Callable[[Daemon, Method[Any, T], Runs, bool], None], text: str
) -> click.Command:
    @click.command(method.name, help=text)
    @jobs_argument(required=True)
    @json_option
    @connected
    def command(daemon: Daemon, runs: Runs, as_json: bool) -> None:
        act(daemon, method, runs, as_json)

    return command


release = _simple(api.RELEASE, _change, "Free the resources of jobs that are done.")
hold = _simple(api.HOLD, _change, "Keep waiting jobs out of the queue.")
unhold = _simple(api.UNHOLD, _change, "Let held jobs into the queue.")
pause = _simple(
    wire.PAUSE,
    _tell_scheduler,
    "Stop running jobs until `fluxsched resume`.\n\nA job is `pausing` until its holder confirms.",
)
resume = _simple(wire.RESUME, _tell_scheduler, "Let paused jobs go on, once their cores are back.")


@click.command()
@jobs_argument()
@click.option("--array", type=parsed(parse_job_id), metavar="JOB", help="All tasks of this job's array.")
@click.option("--gang", default="", metavar="NAME", help="All members of this gang of yours.")
@click.option("--all", "everything", is_flag=True, help="All of your own jobs.")
@json_option
@connected
def cancel(daemon: Daemon, runs: Runs, array: int | None, gang: str, everything: bool, as_json: bool) -> None:
    """End jobs, waiting or running. A range such as 8-47 names an array's tasks.

    A job's holder, such as `fluxsched run`, is told first and has a grace time to stop.
    """
    if bool(runs) + everything + bool(gang) + (array is not None) != 1:
        raise click.UsageError("give the jobs' ids, or else one of --array, --gang and --all")
    if gang or array is not None:
        return _change_set(daemon, sets.CANCEL_MANY, sets.JobSet(array=array, gang=gang), as_json)
    if everything:
        if daemon.endpoint:
            raise click.UsageError(
                "your user id here may be another's on a remote daemon: give the jobs' ids"
            )
        own = daemon.call(api.JOBS, api.JobFilter(os.getuid()))
        # The waiting go first, or they would start in the room that the others leave.
        if tasks := [run for each in own.arrays for run in parse_ids(each.ids)]:
            daemon.call(sets.CANCEL_MANY, sets.JobSet(idset_of_runs(tasks)))
        plain = sorted((job for job in own.jobs if not job.array), key=lambda job: job.state != "pending")
        runs = [(job.id, job.id) for job in plain]
    _change(daemon, api.CANCEL, runs, as_json)


@click.command()
@job_argument("job_id", "JOB")
@click.argument("duration", type=parsed(parse_duration))
@json_option
@connected
def extend(daemon: Daemon, job_id: int, duration: float, as_json: bool) -> None:
    """Add DURATION, such as 30m, to a job's time limit."""
    job = daemon.client.extend(job_id, duration)
    if as_json:
        show_json(job)
    else:
        ends = f" and ends {from_now(job.expiration, time.time())}" if job.expiration else ""
        show([f"job {job.id} has a time limit of {span(job.duration)}{ends}"])

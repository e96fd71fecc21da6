"""The commands that list jobs and change them."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, get_args

import click

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.messages import FINISHED, Job
from fluxsched.api.schema.rpc import Method
from fluxsched.api.transport.users import user_id
from fluxsched.cli.connection import Daemon, connected, job_argument, parsed
from fluxsched.cli.output import json_option, show, show_json, table, user_name
from fluxsched.cli.times import from_now, span
from fluxsched.formats.duration import parse_duration

T = TypeVar("T")

_FINISHED_SHOWN = 1000
_CAUSES = {"failed": "it failed"}
_HEADER = ("ID", "USER", "NAME", "GANG", "STATE", "PRIO", "NODES", "CORES", "GPUS", "TIME", "LIMIT", "INFO")


@click.command()
@job_argument("ids", "[JOB]...", nargs=-1)
@click.option("-a", "--all", "everything", is_flag=True, help=f"Also the last {_FINISHED_SHOWN} that ended.")
@click.option("-u", "--user", type=parsed(user_id), metavar="USER", help="Only this user's.")
@click.option("--state", "states", type=click.Choice(get_args(api.State)), multiple=True, help="Only these.")
@click.option("--quiet", "-q", is_flag=True, help="Print only the ids.")
@json_option
@connected
def jobs(
    daemon: Daemon,
    ids: tuple[int, ...],
    everything: bool,
    user: int | None,
    states: tuple[str, ...],
    quiet: bool,
    as_json: bool,
) -> None:
    """List the active jobs, or the given ones."""
    ended = _FINISHED_SHOWN if everything or FINISHED.intersection(states) else 0
    found = [] if ids else daemon.client.jobs(user=user, finished=ended)

    def report() -> None:
        chosen = [job for job in found if user in (None, job.user) and (not states or job.state in states)]
        if as_json:
            show_json(api.Jobs(chosen))
        elif quiet:
            show(daemon.label(job.id) for job in chosen)
        elif found or not ids:
            show(job_table(daemon, chosen))

    daemon.for_each(ids, lambda job_id: found.append(daemon.client.job(job_id)), report)


def job_table(daemon: Daemon, records: Iterable[Job]) -> Iterator[str]:
    now = time.time()
    return table(_HEADER, (_row(daemon, job, now) for job in records))


def _row(daemon: Daemon, job: Job, now: float) -> tuple[object, ...]:
    if job.state == "pending":
        info = [f"starts {from_now(job.t_estimate, now)}" if job.t_estimate else "", job.reason_pending]
    else:
        doing = job.notice and ("ending" if job.notice.action == "end" else "hibernating")
        note = job.note or _CAUSES.get(job.cause, "")
        info = [job.hosts, doing or "", note if job.notice or job.state in FINISHED else ""]
    return (
        daemon.label(job.id),
        user_name(job.user),
        job.name,
        job.gang,
        job.state,
        job.priority,
        job.nodes or "-",
        job.cores,
        job.gpus,
        span((job.t_end or now) - job.t_start) if job.t_start else "-",
        span(job.duration) if job.duration else "-",
        "; ".join(filter(None, info)),
    )


def _report(changed: list[Job], as_json: bool) -> None:
    if as_json:
        show_json(api.Jobs(changed))


def _change(daemon: Daemon, method: Method[Any, Job], ids: Sequence[int], as_json: bool) -> None:
    wishes = [method.params(job_id) for job_id in ids]
    daemon.call_each(method, wishes, lambda changed: _report(changed, as_json))


def _tell_scheduler(daemon: Daemon, method: Method[Any, api.Done], ids: Sequence[int], as_json: bool) -> None:
    changed: list[Job] = []

    def act(job_id: int) -> None:
        daemon.call(method, wire.AnyJob(job_id))
        changed.append(job := daemon.client.job(job_id))
        if method is wire.RESUME and job.state == "paused" and not as_json:
            show([f"job {daemon.label(job_id)} goes on once its cores are back"])

    daemon.for_each(ids, act, lambda: _report(changed, as_json))


def _simple(
    method: Method[Any, T], act: Callable[[Daemon, Method[Any, T], Sequence[int], bool], None], text: str
) -> click.Command:
    @click.command(method.name, help=text)
    @job_argument("ids", "JOB...", nargs=-1, required=True)
    @json_option
    @connected
    def command(daemon: Daemon, ids: tuple[int, ...], as_json: bool) -> None:
        act(daemon, method, ids, as_json)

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
@job_argument("ids", "JOB...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="All of your own jobs.")
@json_option
@connected
def cancel(daemon: Daemon, ids: tuple[int, ...], everything: bool, as_json: bool) -> None:
    """End jobs, waiting or running.

    A job's holder, such as `fluxsched run`, is told first and has a grace time to stop.
    """
    if bool(ids) == everything:
        raise click.UsageError("give the jobs' ids, or else --all")
    if everything:
        if daemon.endpoint:
            raise click.UsageError(
                "your user id here may be another's on a remote daemon: give the jobs' ids"
            )
        own = daemon.client.jobs(user=os.getuid())
        # The waiting go first, or they would start in the room that the others leave.
        ids = tuple(job.id for job in sorted(own, key=lambda job: job.state != "pending"))
    _change(daemon, api.CANCEL, ids, as_json)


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


@click.command()
@json_option
@connected
def usage(daemon: Daemon, as_json: bool) -> None:
    """Show core- and GPU-hours by user.

    SHARE is the user's part of recent usage. NODES, CORES and GPUS are held now.
    """
    users = daemon.client.usage()
    if as_json:
        return show_json(api.Usage(users))
    rows = (
        (
            *(user_name(each.user), f"{each.core_hours:.2f}", f"{each.gpu_hours:.2f}", each.jobs),
            *(f"{each.share:.0%}", each.nodes, each.cores, each.gpus),
        )
        for each in sorted(users, key=lambda each: (-each.gpu_hours, -each.core_hours))
    )
    show(table(("USER", "CORE-HOURS", "GPU-HOURS", "JOBS", "SHARE", "NODES", "CORES", "GPUS"), rows))

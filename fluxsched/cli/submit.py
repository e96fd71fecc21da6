"""`fluxsched submit`."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fluxsched.api.client.jobspecs import copies_of
from fluxsched.api.schema.messages import MAX_SUBMIT, SUBMIT_MANY, SubmitMany
from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.cli.connection import Daemon, connected
from fluxsched.cli.job_flags import JobFlags, job_options, submission_options
from fluxsched.cli.output import complain, json_option, show, show_json
from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.formats.shape import parse_shape

if TYPE_CHECKING:
    from fluxsched.importers.kubernetes.members import Submission

_SHAPE = re.compile(r"\[|[a-z]+=|(slot|node)([={/]|$)")
_FILE = re.compile(r"-|.*\.(ya?ml|json)(\.gz)?", re.IGNORECASE)


@click.command()
@click.argument("arguments", nargs=-1, type=click.Path(), metavar="[FILE... | SHAPE]")
@job_options
@submission_options
@json_option
@connected
def submit(
    daemon: Daemon,
    arguments: tuple[str, ...],
    copies: int,
    hold: bool,
    once: str | None,
    wait: bool,
    dry_run: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Ask for resources, and print the job's id.

    Describe the job with flags, an RFC 46 shape, or FILEs (- is standard input) of YAML or JSON jobspecs
    or Kubernetes manifests. All of the jobs are taken, or none.

    Nothing is executed; `fluxsched batch` and `run` do that. The job has no holder process, so it keeps
    its resources until `fluxsched release` or `cancel`, or a grace time after its time limit or preemption.
    It cannot be paused unless a client attaches to it.
    """
    flags = JobFlags(**given)
    submission = _read(arguments, flags)
    if len(submission.jobspecs) * copies > MAX_SUBMIT:
        raise click.UsageError(f"at most {MAX_SUBMIT} jobs can be submitted at once")
    jobspecs = [jobspec for jobspec in submission.jobspecs for _ in range(copies)]
    for note in submission.notes:
        complain(note)
    if dry_run:
        if submission.gangs and as_json:
            show_json({"gangs": submission.gangs, "jobspecs": jobspecs})
        elif submission.gangs:
            show(map(str, submission.gangs))
        else:
            for jobspec in jobspecs:
                show_json(jobspec)
        return
    chosen = (
        click.get_current_context().get_parameter_source("priority") != click.core.ParameterSource.DEFAULT
    )
    classes = {} if chosen else submission.priorities
    priorities = (classes.get(at // copies) for at in range(len(jobspecs)))
    wish = SubmitMany(
        copies_of(jobspecs, priorities), flags.priority, once, hold, end_together=flags.end_together
    )
    ids = daemon.call(SUBMIT_MANY, wish).ids
    if as_json:
        show_json({"id": ids[0], "ids": ids})
    else:
        show(map(str, ids))
    if wait:
        await_starts(daemon, ids)


def await_starts(daemon: Daemon, ids: Iterable[int]) -> None:
    for job in map(daemon.client.wait, ids):
        if job.t_start is None:
            code = Code.IMPOSSIBLE if job.state == "denied" else Code.WRONG_STATE
            raise ApiError(code, f"job {job.id} was {job.state} before it started: {job.note}".rstrip(": "))


def _read(arguments: tuple[str, ...], flags: JobFlags) -> "Submission":
    from fluxsched.importers.kubernetes.members import Submission
    from fluxsched.importers.submission import read_submission

    sized = flags.has_counts or flags.shape
    if not arguments:
        return Submission([flags.jobspec(["lease"])])
    first = arguments[0]
    if len(arguments) == 1 and not flags.shape and _SHAPE.match(first) and not os.path.exists(first):
        flags.shape = parse_shape(first)
        return Submission([flags.jobspec(["lease"])])
    if sized and _FILE.fullmatch(first):
        raise click.UsageError(
            "a file says which resources it needs: leave out -N, -n, -c, -g, -x and --shape"
        )
    if sized:  # as people write it for Flux
        complain(
            f"{quoted(first)} will NOT be executed: `submit` only holds resources until they are released. "
            "To execute a command, use `fluxsched batch` or `fluxsched run`"
        )
        return Submission([flags.jobspec(arguments)])
    if not _FILE.fullmatch(first) and not os.path.exists(first):
        raise FluxschedError(
            f"there is no file {quoted(first)}; to execute a command, use `fluxsched run` or `batch`"
        )
    submission = read_submission([sys.stdin.buffer if name == "-" else Path(name) for name in arguments])
    submission.jobspecs = [flags.applied_to(jobspec) for jobspec in submission.jobspecs]
    return submission

"""`fluxsched run`."""

from pathlib import Path
from typing import Any

import click

from fluxsched.cli.connection import Daemon, complete_file, connected
from fluxsched.cli.job_flags import JobFlags, host_option, job_options, lap_option, require
from fluxsched.cli.output import complain, show_json


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, shell_complete=complete_file)
@job_options
@host_option
@lap_option
@click.option("--detach", "-d", is_flag=True, help="Print the job's id and go on in the background.")
@click.option(
    "--log", type=click.Path(dir_okay=False, readable=False, path_type=Path), metavar="FILE",
    help="With --detach: append the output here. [default: fluxsched-ID.log]",
)  # fmt: skip
@click.option("--kill-leftovers", is_flag=True, help="When COMMAND exits, end its other processes too.")
@click.option("--quiet", is_flag=True, help="Say nothing about waiting, pausing and resuming.")
@click.option("--dry-run", is_flag=True, help="Print the jobspec; run nothing.")
@connected
def run(
    daemon: Daemon,
    command: tuple[str, ...],
    host: str | None,
    hibernate_at_limit: int,
    detach: bool,
    log: Path | None,
    kill_leftovers: bool,
    quiet: bool,
    dry_run: bool,
    **given: Any,
) -> None:
    """Wait for resources on this host, and run COMMAND on them.

    \b
      fluxsched run -c4 -g1 -- python train.py

    COMMAND runs once, bound to the job's cores, and sees only its GPUs. The job is freed when the last
    of its processes has gone. $FLUXSCHED_JOB_ID is set, and after hibernation $FLUXSCHED_RESUMING.

    The exit code is COMMAND's, or 128 plus the signal that ended it. It is 124 at the time limit, 125 if
    the job could not be had, 126 if COMMAND cannot be executed, and 127 if it is not found.
    """
    from fluxsched.runner.front import run_job
    from fluxsched.runner.order import Order

    flags = JobFlags(**given)
    flags.check_one_host()
    if log and not detach:
        raise click.UsageError("--log needs --detach")
    jobspec = flags.jobspec(command)
    if dry_run:
        return show_json(jobspec)

    def on_host(name: str) -> dict[str, Any]:
        require(jobspec, {"hostlist": [name]})
        return jobspec

    order = Order(
        command=command,
        jobspec_for=on_host,
        priority=flags.priority,
        end_together=flags.end_together,
        hibernate_at_limit=hibernate_at_limit,
        address=daemon.address,
        security=daemon.security,
        host=host,
        detach=detach,
        log=log,
        kill_leftovers=kill_leftovers,
        warn=complain,
        inform=(lambda text: None) if quiet else complain,
    )
    raise click.exceptions.Exit(run_job(order))

"""The commands for batch work: queueing it, retrying it, and the launcher that executes it."""

import os
import sys
from typing import Any

import click
from msgspec.structs import replace

from fluxsched.api.schema.batch_messages import DEFAULT_LOG, MAX_TASKS
from fluxsched.api.schema.id_sets import Runs, idset_of_runs
from fluxsched.api.schema.messages import MAX_RESTARTS, MAX_SUBMIT
from fluxsched.api.transport.users import user_id
from fluxsched.cli.connection import Daemon, complete_file, connected, parsed
from fluxsched.cli.job_flags import JobFlags, host_option, job_options, lap_option, submission_options
from fluxsched.cli.job_ids import jobs_argument
from fluxsched.cli.output import complain, json_option, show, show_json
from fluxsched.formats.errors import FormatError, counted, quoted
from fluxsched.formats.idset import format_idset, format_runs, parse_idset, sorted_runs


def _array(text: str) -> tuple[str, int]:
    """The indices, and the bound after a %, as Slurm writes it."""
    indices, bounded, bound = text.partition("%")
    if bounded and not (bound.isascii() and bound.isdecimal() and 0 < int(bound[:9]) <= MAX_TASKS):
        raise FormatError(f"bad array {quoted(text)}: write 1-40, or 1-40%4 to run four at a time")
    if not (ids := parse_idset(indices)):
        raise FormatError("an array needs indices, as in 1-40")
    return format_idset(ids), int(bound or 0)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, shell_complete=complete_file)
@click.option(
    "-a", "--array", type=parsed(_array), metavar="IDSET",
    help="One task for each index, as in 1-40, which is its $FLUXSCHED_ARRAY_INDEX.",
)  # fmt: skip
@click.option("--max-running", type=click.IntRange(1, MAX_TASKS), metavar="N", help="Of the array's tasks.")
@click.option(
    "--retries", type=click.IntRange(0, MAX_RESTARTS), default=0, metavar="N", help="After a failure."
)
@click.option(
    "--gang", type=click.IntRange(1, MAX_SUBMIT), metavar="N",
    help="N members that start together, get RANK and the like, and end together if one fails.",
)  # fmt: skip
@click.option(
    "--log", default=DEFAULT_LOG, metavar="FILE", show_default=True, shell_complete=complete_file,
    help="Append the output here. It may have {id}, {index} and {attempt}.",
)  # fmt: skip
@lap_option
@host_option
@job_options
@submission_options
@json_option
@connected
def batch(
    daemon: Daemon,
    command: tuple[str, ...],
    array: tuple[str, int] | None,
    max_running: int | None,
    retries: int,
    gang: int | None,
    log: str,
    hibernate_at_limit: int,
    host: str | None,
    copies: int,
    hold: bool,
    once: str | None,
    wait: bool,
    dry_run: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Queue COMMAND, print the job's id, and return.

    \b
      fluxsched batch -g1 --array 1-40 -- sh -c 'python train.py --seed $FLUXSCHED_ARRAY_INDEX'

    It runs later on this host, as you, in this folder and environment, bound to the job's cores and GPUs.
    It outlives the terminal and the daemon. See `fluxsched wait`, `logs` and `retry`.
    """
    from fluxsched.runner.programs import check_program

    flags = JobFlags(**given)
    flags.check_one_host()
    if bool(array) + bool(gang) + (copies > 1) > 1:
        raise click.UsageError("give only one of --array, --gang and --copies")
    indices, bound = array or (format_runs([(0, (gang or copies) - 1)]) if gang or copies > 1 else "", 0)
    if gang:
        name = f"{(flags.name or os.path.basename(command[0]))[:40]}-{os.urandom(3).hex()}"
        flags.make_gang(name, gang)
    jobspec = flags.jobspec(command, recorded=False)
    if dry_run:
        return show_json(jobspec)
    if command[0].isdecimal() and flags.dependencies:
        raise click.UsageError('put several ids in quotes, as in --after-ok "$SWEEP"')
    if not (flags.dependencies and "/" in command[0]):  # an earlier job may be what makes it
        check_program(command[0])
    ids = daemon.client.batch(
        command, jobspec, array=indices, max_running=max_running or bound, retries=retries,
        hibernate_at_limit=hibernate_at_limit, end_together=flags.end_together, log=log, host=host,
        priority=flags.priority, key=once, hold=hold,
    )  # fmt: skip
    if as_json:
        show_json({"id": ids[0], "ids": list(ids)})
    else:
        click.echo(format_runs([(ids[0], ids[-1])]) if sys.stdout.isatty() else "\n".join(map(str, ids)))
    if wait:
        from fluxsched.cli.submit import await_starts

        await_starts(daemon, ids)


@click.command()
@jobs_argument(required=True)
@json_option
@connected
def retry(daemon: Daemon, runs: Runs, as_json: bool) -> None:
    """Queue again those of these batch jobs that failed or were cancelled.

    They keep their ids. Jobs that were cancelled because they depended on them wait again too.
    """
    ids = daemon.client.retry(idset_of_runs(runs))
    if as_json:
        show_json({"ids": ids})
    elif ids:
        show([f"queued {counted(len(ids), 'job')} again: {format_runs(sorted_runs(ids))}"])
    else:
        complain("there is nothing to retry: none of them has ended badly")


@click.command()
@host_option
@click.option(
    "--owner", type=parsed(user_id), metavar="USER", help="The daemon's. [default: whose socket it is]"
)
@click.option("--print-unit", is_flag=True, help="Print a systemd user unit that runs this launcher.")
@click.option("--on-demand", "lock", type=int, hidden=True)
@connected
def launcher(daemon: Daemon, host: str | None, owner: int | None, print_unit: bool, lock: int | None) -> None:
    """Execute your batch jobs on this host, until SIGTERM.

    `fluxsched batch` starts one when there is none. To have one after a reboot too:

    \b
      fluxsched launcher --print-unit > ~/.config/systemd/user/fluxsched-launcher.service
      systemctl --user enable --now fluxsched-launcher
      loginctl enable-linger
    """
    import asyncio

    from fluxsched.api.client.async_client import AsyncClient
    from fluxsched.launcher.launcher import Launcher
    from fluxsched.launcher.unit import unit_text

    async def find_host() -> str:
        async with client:
            return await client.find_host()

    client = AsyncClient(daemon.address, **daemon.security)  # the blocking one has a thread, and this forks
    post = client._post(host or asyncio.run(find_host()))
    if owner is not None:
        post = replace(post, owner=owner)
    if print_unit:
        click.echo(unit_text(post), nl=False)
    else:
        Launcher(post, lock).run()

"""The commands about the future: why a job waits, the plan, and advance reservations."""

import math
import shutil
import time
from collections.abc import Iterator

import click

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.transport.users import user_id
from fluxsched.cli.connection import Daemon, connected, id_or_name, job_argument, parsed
from fluxsched.cli.output import json_option, show, show_json, table, user_name
from fluxsched.cli.timeline import LEGEND, draw_plan, fetch_plan
from fluxsched.cli.times import clock, from_now, parse_time, span
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.errors import counted

_CAUSES = {
    "constraint": "ruled out by its constraint",
    "size": "too small",
    "down": "down",
    "busy": "busy",
    "reserved": "reserved",
}
_PARTIAL = "The daemon had no time to look all the way ahead, so a start shown may be out of date or missing."


@click.command()
@job_argument("job_id", "JOB", id_or_name)
@json_option
@connected
def why(daemon: Daemon, job_id: int | str, as_json: bool) -> None:
    """Say why a job waits, and what would start now.

    JOB is an id, or on Kubernetes a pod's NAMESPACE/NAME.
    """
    account = daemon.call(wire.WHY, wire.AnyJob(daemon.job_id(job_id)))
    if as_json:
        show_json(account)
    else:
        show(_account(daemon, account, time.time()))


def _account(daemon: Daemon, account: wire.Why, now: float) -> Iterator[str]:
    yield daemon.relabel(f"job {account.id} is {account.state}" + (account.reason and f": {account.reason}"))
    if not (nodes := account.nodes):
        return
    ruled_out = [f"{count} {text}" for cause, text in _CAUSES.items() if (count := getattr(nodes, cause))]
    blockers = [
        f"{kind} job{'s' * (len(ids) > 1)} {daemon.labels(ids)}"
        for kind, ids in (("running", account.running), ("waiting", account.ahead))
        if ids
    ]

    def when(time: float | None) -> str:
        return f"{from_now(time, now)} ({clock(time, now)})" if time else ""

    start, likely, variants = account.t_estimate, account.t_likely, []
    if account.largest:
        variants.append(f"with {counted(account.largest.count, account.largest.type)}")
    if account.longest:  # rounded down, so that the limit shown does fit
        seconds = int(account.longest.duration)
        limit = f"{seconds // 60}m" if seconds >= 600 else f"{seconds}s"
        variants.append(
            f"with {counted(account.longest.count, account.longest.type)} and a time limit of {limit}"
        )
    lines = {
        "needs": account.needs,
        "nodes": f"{nodes.total} in all: {', '.join([*ruled_out, f'{nodes.free} free'])}",
        "waits for": "; ".join(blockers),
        "should start": when(start) + ", if every job runs to its limit" * bool(likely) or "at no known time",
        "likely starts": when(likely),
        "would start now": ", or ".join(variants),
    }
    yield from (f"  {name:<17}{text}" for name, text in lines.items() if text)
    if account.partial:
        yield _PARTIAL


@click.command()
@click.option(
    "--limit", type=click.IntRange(1, 2**16), default=20, metavar="N", show_default=True,
    help="The most running jobs, and the most waiting ones.",
)  # fmt: skip
@json_option
@connected
def plan(daemon: Daemon, limit: int, as_json: bool) -> None:
    """Show when jobs should end and start."""
    if as_json:
        return show_json(daemon.call(wire.PLAN, wire.PlanWish(limit)))
    found = fetch_plan(daemon, limit)
    if found.running or found.waiting or found.reservations:
        show([*draw_plan(found, daemon, shutil.get_terminal_size((110, 24)).columns), LEGEND])
        if limit in (len(found.running), len(found.waiting)):
            show([f"Only the first {limit} running and waiting jobs are shown; see --limit."])
        if found.partial:
            show([_PARTIAL])
    else:
        show(["nothing runs, waits or is reserved"])


class _MakesByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["make", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_MakesByDefault)
def reserve() -> None:
    """Set nodes aside for a window of time.

    \b
    `make` may be left out:
      fluxsched reserve 'gpu[0-3]' --start '2027-01-05 08:00' --duration 4h
      fluxsched reserve --nodes 2 --start +2h --end 18:00 --user 1001
    """


@reserve.command("make")
@click.argument("targets", default="")
@click.option("-N", "--nodes", type=click.IntRange(1), metavar="N", help="Any N nodes, in place of TARGETS.")
@click.option("--start", metavar="TIME", help="As in +2h, 18:00 or '2027-01-05 08:00'. [default: now]")
@click.option("--end", metavar="TIME", help="As for --start; +2h and 18:00 count from the start.")
@click.option("-d", "--duration", type=parsed(parse_duration), metavar="DURATION", help="As in 90m or 2d.")
@click.option("-u", "--user", "users", multiple=True, metavar="USER,...", help="Whose jobs may run in it.")
@click.option("--force", is_flag=True, help="Book it even over running jobs. They run on, and are named.")
@click.option("--name", default="", metavar="NAME", help="[default: r1, r2, ...]")
@json_option
@connected
def make_reservation(
    daemon: Daemon,
    targets: str,
    nodes: int | None,
    start: str | None,
    end: str | None,
    duration: float | None,
    users: tuple[str, ...],
    force: bool,
    name: str,
    as_json: bool,
) -> None:
    """Reserve TARGETS, an idset or host names. With no --user it is for maintenance."""
    if bool(targets) == bool(nodes):
        raise click.UsageError(
            "name the nodes or give --nodes; `fluxsched reserve list` shows what is reserved"
        )
    if (end is None) == (duration is None):
        raise click.UsageError(
            "give either --end or --duration; `fluxsched reserve list` shows what is reserved"
        )
    if duration == math.inf:
        raise click.UsageError(
            "a reservation must end; `fluxsched drain` takes nodes out until further notice"
        )
    now = time.time()
    begins = None if start is None else parse_time(start, now)
    ends = None if end is None else parse_time(end, begins or now)
    guests = [user_id(user.strip()) for text in users for user in text.split(",")]
    wish = wire.Reserve(name, begins, ends, duration, targets, nodes or 0, guests, force)
    made = daemon.call(wire.RESERVE, wish)
    if as_json:
        show_json(made)
    else:
        _show_reservations([made])
        if jobs := made.running:
            show([f"{counted(len(jobs), 'job')} may run into it: {daemon.labels(jobs, len(jobs))}"])


@reserve.command("list")
@json_option
@connected
def list_reservations(daemon: Daemon, as_json: bool) -> None:
    """List the reservations."""
    found = daemon.call(wire.RESERVATIONS, api.Nothing())
    if as_json:
        show_json(found)
    else:
        _show_reservations(found.reservations)


@reserve.command("delete")
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@connected
def delete_reservations(daemon: Daemon, names: tuple[str, ...]) -> None:
    """Delete reservations."""
    daemon.for_each(names, lambda name: daemon.call(wire.UNRESERVE, wire.ReservationRef(name)))


def _show_reservations(reservations: list[wire.Reservation]) -> None:
    now = time.time()
    rows = (
        (
            *(each.name, clock(each.start, now), clock(each.end, now), span(each.end - each.start)),
            *(",".join(map(user_name, each.users)) or "maintenance", each.nodes, each.hosts),
        )
        for each in sorted(reservations, key=lambda each: each.start)
    )
    show(table(("NAME", "START", "END", "LENGTH", "FOR", "NODES", "HOSTS"), rows))

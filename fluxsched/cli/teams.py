"""The commands about teams and usage, and the teams' screen of `top`."""

import csv
import re
import sys
import time
from collections.abc import Iterator
from datetime import date, timedelta
from typing import Literal

import click

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import team_messages as wire
from fluxsched.cli.connection import Daemon, connected, parsed
from fluxsched.cli.output import complain, json_option, plain, show, show_json, table, user_name
from fluxsched.cli.times import parse_time
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.memory import format_memory

_NO_TEAM = "(no team)"
_FORMULA_MARKS = ("=", "+", "-", "@")


@click.command()
@json_option
@connected
def teams(daemon: Daemon, as_json: bool) -> None:
    """Show each team's quota, use, borrowing and queue.

    A parent's figures include the teams below it.
    """
    found = daemon.call(wire.TEAMS, api.Nothing())
    if as_json:
        return show_json(found)
    show(team_table(found.teams))
    for warning in found.warnings:
        complain(warning)


def team_table(found: list[wire.Team]) -> Iterator[str]:
    if not found:
        return iter(["There are no teams: add [teams.NAME] tables to the daemon's configuration."])
    header = ("TEAM", "RESOURCE", "QUOTA", "HELD", "BORROWED", "LIMIT", "WEIGHT", "RUNNING", "WAITING")
    return table(header, _team_rows(found))


def _team_rows(found: list[wire.Team]) -> Iterator[tuple[object, ...]]:
    """One row for each resource that the team has a quota or limit of."""
    depths: dict[str, int] = {}
    for team in found:
        depths[team.name] = depths[team.parent] + 1 if team.parent else 0
        name = "  " * depths[team.name] + (team.name or _NO_TEAM)
        about: tuple[object, ...] = (f"{team.weight:g}", team.running, team.waiting)
        for resource in team.quota | team.limit or ["gpus" if team.held.get("gpus") else "cores"]:
            figures = (team.quota, team.held, team.borrowed, team.limit)
            yield (name, resource, *(_figure(resource, each.get(resource)) for each in figures), *about)
            name, about = " ", (" ", " ", "")


def _figure(resource: str, amount: float | None) -> str:
    if amount is None:
        return ""
    return format_memory(int(amount)) if resource == "memory" else f"{amount:.12g}"


def _past_time(text: str) -> float:
    """A time of day alone is today's, and a length of time is so long ago."""
    now, word = time.time(), text.strip().lower()
    try:
        if re.fullmatch(r"-?[0-9.]+[smhd]", word):
            return now - parse_duration(word.removeprefix("-"))
        if word == "yesterday":
            return parse_time(str(date.fromtimestamp(now) - timedelta(days=1)), now)
        return parse_time(text, now if word == "now" or word.startswith("+") else parse_time("today", now))
    except FormatError:
        raise FormatError(
            f"bad time {quoted(text)}: write it like 2027-01-05, '2027-01-05 08:00', yesterday or 30d (ago)"
        ) from None


@click.command()
@click.option("--by", type=click.Choice(["user", "team"]), default="user", show_default=True)
@click.option(
    "--since", type=parsed(_past_time), metavar="TIME", help="Such as 2027-01-01, 8:00 or 30d (ago)."
)
@click.option("--until", type=parsed(_past_time), metavar="TIME", help="A date alone is that day's start.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@json_option
@connected
def usage(
    daemon: Daemon,
    by: Literal["user", "team"],
    since: float | None,
    until: float | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show core- and GPU-hours by user or by team.

    JOBS began in the period. SHARE is the part of recent usage. NODES, CORES and GPUS are held now.
    """
    if as_csv and as_json:
        raise click.UsageError("give only one of --csv and --json")
    report = daemon.call(wire.USAGE_REPORT, wire.UsageWish(by, since, until))
    if as_json:
        return show_json(report)
    named: list[tuple[str, api.UserUsage | wire.TeamUsage]] = [
        *((user_name(each.user), each) for each in report.users or ()),
        *((each.name or _NO_TEAM, each) for each in report.teams or ()),
    ]
    named.sort(key=lambda row: (-row[1].gpu_hours, -row[1].core_hours))
    if as_csv:
        return _write_csv(by, named)
    rows = (
        (
            *(name, f"{each.core_hours:.2f}", f"{each.gpu_hours:.2f}", each.jobs),
            *(f"{each.share:.0%}", each.nodes, each.cores, each.gpus),
        )
        for name, each in named
    )
    show(table((by.upper(), "CORE-HOURS", "GPU-HOURS", "JOBS", "SHARE", "NODES", "CORES", "GPUS"), rows))


def _write_csv(by: str, named: list[tuple[str, api.UserUsage | wire.TeamUsage]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow((by, "core_hours", "gpu_hours", "jobs"))
    for name, each in named:
        text = "'" * name.startswith(_FORMULA_MARKS) + plain(name)  # or a spreadsheet would run it
        writer.writerow((text, f"{each.core_hours:.6f}", f"{each.gpu_hours:.6f}", each.jobs))

"""The commands about gangs."""

import time

import click

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.transport.users import user_id
from fluxsched.cli.connection import Daemon, connected, parsed
from fluxsched.cli.output import json_option, show, show_json, table
from fluxsched.cli.times import from_now
from fluxsched.formats.errors import counted

_HEADER = ("GANG", "USER", "PHASE", "MIN", "RUNNING", "WAITING", "ROLES", "JOBS", "WAITS FOR")


@click.command()
@json_option
@connected
def gangs(daemon: Daemon, as_json: bool) -> None:
    """List each gang's phase, members and what it waits for.

    ROLES shows, for each role, its running members out of all of its members.
    """
    found = daemon.call(wire.GANGS, api.Nothing())
    _add_withheld(found.gangs, daemon.withheld(api.MAX_SUBMIT).jobs)
    if as_json:
        show_json(found)
    else:
        show(table(_HEADER, (_row(daemon, each) for each in found.gangs), widest=60))


def _add_withheld(gangs: list[wire.Gang], jobs: list[api.Job]) -> None:
    """Members that a hold or a dependency keeps from the scheduler, which may be all of a gang."""
    known = {(each.user, each.name): each for each in gangs}
    for job in jobs:
        if not job.gang:
            continue
        if (found := known.get((job.user, job.gang))) is None:
            found = wire.Gang(job.gang, job.user, "withheld", 0, [], [], [], "", None, 0, 0)
            gangs.append(known.setdefault((job.user, job.gang), found))
        found.waiting.append(job.id)
        found.waits_for = found.waits_for or job.reason_pending
        for role in found.roles:
            role.waiting += role.name == job.role


def _row(daemon: Daemon, gang: wire.Gang) -> tuple[object, ...]:
    notes = [gang.waits_for]
    if gang.kept_cores or gang.kept_gpus:
        kept = f"{counted(gang.kept_cores, 'core')} and {counted(gang.kept_gpus, 'GPU')}"
        notes.append(f"{kept} are kept for members to come")
    if gang.deadline:
        notes.append(f"times out {from_now(gang.deadline, time.time())}")
    return (
        *(
            gang.name,
            daemon.user(gang.user),
            gang.phase,
            gang.min or "-",
            len(gang.running),
            len(gang.waiting),
        ),
        ", ".join(f"{role.name} {role.running}/{role.running + role.waiting}" for role in gang.roles),
        daemon.labels(gang.running + gang.waiting, most=3),
        "; ".join(filter(None, notes)),
    )


@click.group()
def gang() -> None:
    """Change a gang."""


@gang.command()
@click.argument("name")
@click.argument("count", type=click.IntRange(0, api.MAX_SUBMIT))
@click.option("--role", default="", metavar="ROLE", help="The role to scale, in a gang that has roles.")
@click.option("-u", "--user", type=parsed(user_id), metavar="USER", help="Whose gang it is. [default: you]")
@json_option
@connected
def scale(daemon: Daemon, name: str, count: int, role: str, user: int | None, as_json: bool) -> None:
    """Set how many members a gang, or one of its roles, has.

    New members are copies of an existing one. Waiting members are removed first, and then the newest.
    """
    scaled = daemon.client.scale(name, count, role=role, user=user)
    if as_json:
        return show_json(scaled)
    changes = {"added": scaled.added, "removed": scaled.removed}
    told = "".join(f"; {verb} {daemon.labels(ids)}" for verb, ids in changes.items() if ids)
    show([f"{name} has {counted(len(scaled.members), f'{role} member'.lstrip())}{told}"])

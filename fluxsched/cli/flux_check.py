"""Says what a switch from Flux's own scheduler would change."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from fluxsched.api.transport.locations import default_state_dir
from fluxsched.cli.output import plain, show_json
from fluxsched.core import POLICIES, PolicyName
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.job_id import format_f58

if TYPE_CHECKING:
    from fluxsched.fluxion.check import Findings, JobChange

_PATH = click.Path(path_type=Path)


def _describe(job: "JobChange") -> str:
    return (
        f"{format_f58(job.id, 'f')} ({'running' if job.running else 'waiting'}, user {job.user}): {job.what}"
    )


def _show(findings: "Findings") -> None:
    sections = {
        "Settings that keep their meaning": findings.kept,
        "Settings that would behave differently": findings.configuration,
        "The inventory": findings.inventory,
        "Jobs that would behave differently": list(map(_describe, findings.changed)),
        "Jobs that would be ended": list(map(_describe, findings.ended)),
    }
    for title, lines in sections.items():
        if lines:
            click.echo("\n  ".join([f"{title}:", *map(plain, lines)]) + "\n")
    count = findings.differences
    verdict = (
        f"A switch would change {count} thing{'s' * (count > 1)}."
        if count
        else "A switch would change nothing."
    )
    click.echo(verdict + " `serve --flux --replace` refuses it without --force." * bool(findings.ended))


@click.command()
@click.option("--flux", "uri", metavar="URI", help="The instance's broker. [default: as Flux's commands]")
@click.option(
    "--config", "path", type=_PATH, metavar="FILE", help="The TOML settings that `serve` would have."
)
@click.option("--policy", type=click.Choice(POLICIES), help="The policy that `serve` would be given.")
@click.option("--state-dir", type=_PATH, metavar="DIR", help="The state directory that `serve` would have.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def flux_check(
    uri: str | None, path: Path | None, policy: PolicyName | None, state_dir: Path | None, as_json: bool
) -> None:
    """List what a switch from Fluxion would change.

    It reads the instance's configuration, inventory and jobs as its owner, and changes nothing. It exits
    with 0 if nothing would behave differently, and otherwise with 1.
    """
    from fluxsched.daemon.config import load_config
    from fluxsched.daemon.job_managers.flux import check_instance
    from fluxsched.fluxion.broker import own_uri
    from fluxsched.fluxion.site import load_kept

    if not (uri := uri or own_uri()):
        raise FluxschedError("FLUX_URI is not set: run this inside a Flux instance, or give --flux its URI")
    config = load_config(path)
    if policy:
        given = config.given | {"scheduler.policy"}
        config = replace(config, scheduler=replace(config.scheduler, policy=policy), given=given)
    kept = load_kept(state_dir or default_state_dir(uri)).arguments
    findings = asyncio.run(check_instance(uri, config, path, kept))
    if as_json:
        show_json(findings)
    else:
        _show(findings)
    if findings.differences:
        raise click.exceptions.Exit(1)

"""The commands that start a daemon, and the one that makes its keys."""

import importlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fluxsched.api.transport.keys import is_literal_key, write_keys
from fluxsched.api.transport.locations import default_state_dir, host_state_dir
from fluxsched.core import POLICIES
from fluxsched.formats.errors import FluxschedError

_PATH = click.Path(path_type=Path, readable=False)
_FROM_ENVIRONMENT = "$FLUX_URI"


def _daemon_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option(
            "--resources", type=_PATH, metavar="FILE", help="RFC 20 JSON or TOML. [default: this host]"
        ),
        click.option(
            "--state-dir", type=_PATH, metavar="DIR", help="Holds the socket and the store; made if missing."
        ),
        click.option("--config", type=_PATH, metavar="FILE", help="TOML settings, read again on SIGHUP."),
        click.option(
            "--reset-resources", is_flag=True, help="Forget shrinks, and end jobs on resources that are gone."
        ),
        click.option(
            "--listen", metavar="ENDPOINT", help="Also serve clients over ZeroMQ, as in tcp://*:7411."
        ),
        click.option(
            "--key", type=_PATH, metavar="FILE", help="This daemon's .key_secret, from `fluxsched keygen`."
        ),
        click.option(
            "--allow",
            multiple=True,
            metavar="[USER=]KEY",
            help="A public key that may connect, as USER or as you.",
        ),
        click.option("--insecure", is_flag=True, help="Use TCP without keys: whoever connects acts as you."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def _import_structlog_alone() -> None:
    """It loads rich wherever that is installed: a fifth of the start, for tracebacks that go unused."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("structlog")
        finally:
            del sys.modules["rich"]


def _start(state_dir: Path | None, allow: tuple[str, ...], **given: Any) -> None:
    _import_structlog_alone()
    from fluxsched.daemon.app import Options, run_daemon
    from fluxsched.daemon.state_dir import held_by_another_host

    keys: dict[str, list[str]] = {}
    for text in allow:
        named = None if is_literal_key(text) else re.fullmatch(r"([\w.-]+)=(.+)", text)
        keys.setdefault(named[1] if named else str(os.getuid()), []).append(named[2] if named else text)
    if state_dir is None:
        state_dir = default_state_dir(given.get("flux"))
        if "FLUXSCHED_STATE_DIR" not in os.environ and held_by_another_host(state_dir):
            state_dir = host_state_dir(state_dir)
    run_daemon(Options(state_dir, allow=keys, **given))


@click.command()
@click.option(
    "--flux", is_flag=False, flag_value=_FROM_ENVIRONMENT, metavar="[URI]",
    help="Schedule a Flux instance. [default: $FLUX_URI]",
)  # fmt: skip
@click.option("--replace", is_flag=True, help="With --flux: unload Flux's own scheduler first.")
@click.option("--force", is_flag=True, help="With --replace: switch even if that would end a waiting job.")
@click.option("--connect", metavar="ENDPOINT", help="Schedule for a job manager at this ZeroMQ endpoint.")
@click.option("--server-key", metavar="KEY", help="With --connect: the job manager's public key.")
@click.option("--kubernetes", is_flag=True, help="Schedule the pods whose schedulerName is fluxsched.")
@click.option("--policy", type=click.Choice(POLICIES), help="How the queue is backfilled. [default: easy]")
@_daemon_options
def serve(flux: str | None, **given: Any) -> None:
    """Run the scheduler: alone, beside Flux, on Kubernetes, or beside any job manager."""
    outside = (flux is not None) + bool(given["connect"]) + given["kubernetes"]
    if outside > 1:
        raise click.UsageError("give only one of --flux, --connect and --kubernetes")
    if outside and (given["resources"] or given["reset_resources"]):
        raise click.UsageError("an outside job manager has its own resources: leave out --resources")
    if given["replace"] and flux is None:
        raise click.UsageError("--replace needs --flux")
    if given["force"] and not given["replace"]:
        raise click.UsageError("--force needs --replace")
    if flux in (_FROM_ENVIRONMENT, "") and not (flux := os.environ.get("FLUX_URI")):
        raise FluxschedError("FLUX_URI is not set: run this inside a Flux instance, or give --flux its URI")
    _start(flux=flux, **given)


@click.command()
@click.argument("endpoint")
@_daemon_options
def manager(endpoint: str, **given: Any) -> None:
    """Run the job manager alone, for `serve --connect ENDPOINT`."""
    _start(bind=endpoint, **given)


@click.command()
@click.argument("name", type=_PATH, default="fluxsched")
def keygen(name: Path) -> None:
    """Make a CURVE key pair: NAME.key to hand out, and NAME.key_secret to keep."""
    public, secret = write_keys(name)
    click.echo(f"public key: {public}\nsecret key: {secret}")

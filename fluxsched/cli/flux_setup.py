"""Installs the start-up task, with which Flux instances come up with this scheduler."""

import json
import os
import re
import shlex
import sys
from importlib.resources import files
from pathlib import Path

import click
import msgspec

from fluxsched.core import POLICIES, PolicyName
from fluxsched.formats.errors import FluxschedError, quoted

_TASK = "rc1.d/fluxsched.py"
_SEARCH_PATH = "FLUX_MODPROBE_PATH_APPEND"
_SYSTEM_FOLDER = Path("/etc/fluxsched/modprobe")
_SYSTEM_STATE = Path("/var/lib/flux/fluxsched")  # in the state directory of Flux's own unit
_PATH = click.Path(path_type=Path)


def _write_task(folder: Path, setup: object) -> None:
    values = {"PYTHON": sys.executable, "SETUP": msgspec.to_builtins(setup)}
    template = files("fluxsched.daemon").joinpath("rc1_task.py.in").read_text()
    task = folder / _TASK
    draft = task.with_suffix(f".{os.getpid()}")  # an instance that is starting must not read half a file
    try:
        task.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(re.sub(r"@([A-Z]+)@", lambda name: ascii(values[name[1]]), template))
            draft.replace(task)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as fault:
        raise FluxschedError(f"cannot write {task}: {fault.strerror}; name another folder") from None


def _exports(folder: Path) -> str:
    searched = os.environ.get(_SEARCH_PATH, "").split(":")
    others = [each for each in searched if each and not os.path.exists(os.path.join(each, _TASK))]
    search_path = shlex.quote(":".join([*others, str(folder)]))
    return f"export FLUX_SCHED_MODULE=none\nexport {_SEARCH_PATH}={search_path}"


def _drop_in(folder: Path) -> str:
    """systemd reads C's escapes between quotes, as JSON writes them, and expands `%`."""
    assignment = json.dumps(f"{_SEARCH_PATH}={folder}", ensure_ascii=False).replace("%", "%%")
    return f"[Service]\nEnvironment=FLUX_SCHED_MODULE=none\nEnvironment={assignment}"


@click.command()
@click.argument("folder", type=_PATH, required=False)
@click.option("--config", type=_PATH, metavar="FILE", help="TOML settings. Nested instances use [scheduler].")
@click.option("--policy", type=click.Choice(POLICIES), help="How the queue is backfilled. [default: easy]")
@click.option(
    "--state-dir",
    type=_PATH,
    metavar="DIR",
    help="For the outermost instance, so that its reservations outlive it. [default: in its rundir]",
)
@click.option(
    "--system",
    is_flag=True,
    help=f"Print a drop-in for flux.service instead. [FOLDER: {_SYSTEM_FOLDER}; DIR: {_SYSTEM_STATE}]",
)
def flux_setup(
    folder: Path | None, config: Path | None, policy: PolicyName | None, state_dir: Path | None, system: bool
) -> None:
    """Make new Flux instances start with this scheduler.

    Writes a start-up task in FOLDER (default: ~/.local/share/fluxsched/modprobe), and prints the variables
    that turn it on:

        eval "$(fluxsched flux-setup)"
    """
    from fluxsched.daemon.instance import VERSION, Setup, check_config

    if system:
        folder, state_dir = folder or _SYSTEM_FOLDER, state_dir or _SYSTEM_STATE
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    folder = (folder or data / "fluxsched/modprobe").absolute()
    if ":" in str(folder):
        raise FluxschedError(f"Flux cannot search {quoted(str(folder))}: name a folder without a colon")
    if config:
        check_config(config)
    config_path, state_path = (str(each.absolute()) if each else None for each in (config, state_dir))
    _write_task(folder, Setup(VERSION, config_path, policy, state_path))
    click.echo(os.fsencode(_drop_in(folder) if system else _exports(folder)))

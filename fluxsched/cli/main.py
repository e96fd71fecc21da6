"""The entry point. A command's module is imported only when it runs, so that `serve` starts quickly."""

import importlib
import os
import sys
from typing import Any

import click

from fluxsched.formats.errors import FluxschedError

_MODULES = {
    "serve": ("serve", "manager", "keygen"),
    "flux_setup": ("flux-setup",),
    "submit": ("submit",),
    "run": ("run",),
    "jobs": ("jobs", "cancel", "release", "extend", "hold", "unhold", "pause", "resume", "usage"),
    "resources": ("resources", "drain", "undrain", "shrink"),
    "planning": ("why", "plan", "reserve"),
    "gangs": ("gangs", "gang"),
    "top": ("top",),
    "replay": ("replay",),
    "discover": ("discover",),
}
_COMMANDS = {command: module for module, commands in _MODULES.items() for command in commands}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"fluxsched.cli.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FluxschedError as fault:
            click.echo(f"fluxsched: {fault}", err=True)
            ctx.exit(fault.exit_code)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush complains
            ctx.exit(141)


@click.group(cls=_LazyGroup, name="fluxsched", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fluxsched")
def main() -> None:
    """Decide which job gets which nodes, cores and GPUs."""

"""The entry point. A command's module is imported only when it runs, so that `serve` starts quickly."""

import errno
import importlib
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
from click.exceptions import Exit, NoArgsIsHelpError

from fluxsched.cli.output import complain
from fluxsched.formats.errors import FluxschedError, quoted

# For each use, its commands and the modules that they are in.
_USES: dict[str, dict[str, tuple[str, ...]]] = {
    "Run work": {
        "run": ("run",),
        "batch": ("batch", "retry"),
        "following": ("wait", "logs"),
        "submit": ("submit",),
        "jobs": ("jobs", "cancel", "release", "extend", "hold", "unhold", "pause", "resume"),
        "gangs": ("gangs", "gang"),
    },
    "See what is going on": {
        "top": ("top",),
        "planning": ("why", "plan"),
        "resources": ("resources", "queues"),
        "teams": ("teams", "usage"),
    },
    "Look after the machine": {
        "resources": ("drain", "undrain", "shrink"),
        "planning": ("reserve",),
        "discover": ("discover",),
    },
    "Start and set up": {
        "serve": ("serve", "manager", "keygen"),
        "batch": ("launcher",),
        "completion": ("completion",),
    },
    "Switch a Flux instance over": {
        "flux_check": ("flux-check",),
        "shadow": ("shadow",),
        "flux_setup": ("flux-setup",),
    },
    "Try a policy on past work": {"replay": ("replay",)},
}
_COMMANDS = {
    command: module
    for modules in _USES.values()
    for module, commands in modules.items()
    for command in commands
}


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except NoArgsIsHelpError:
        raise
    except click.UsageError as fault:
        cause = " ".join(fault.format_message().split()).rstrip(".")
        remedy = f" (see `{fault.ctx.command_path} --help`)" if fault.ctx else ""
        complain(cause + remedy)
        raise Exit(fault.exit_code) from None
    except FluxschedError as fault:
        complain(fault)
        raise Exit(fault.exit_code) from None
    except KeyboardInterrupt:
        raise Exit(130) from None
    except OSError as fault:
        if fault.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush complains
        if fault.errno == errno.EPIPE:
            raise Exit(141) from None
        complain(f"cannot write {fault.filename or 'the output'}: {fault.strerror}; make room on its disk")
        raise Exit(1) from None


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"fluxsched.cli.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write("\nCommands:\n")
        widest = max(map(len, _COMMANDS))
        for use, modules in _USES.items():
            found = ((name, self.get_command(ctx, name)) for names in modules.values() for name in names)
            room = formatter.width - widest - 6
            with formatter.section(use):
                formatter.write_dl(
                    [(name.ljust(widest), each.get_short_help_str(room)) for name, each in found if each]
                )

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not ctx.resilient_parsing:
            from difflib import get_close_matches

            guess = "".join(f"; did you mean {each}?" for each in get_close_matches(args[0], _COMMANDS, 1))
            ctx.fail(f"there is no command {quoted(args[0])}{guess}")
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_line_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a job's name must not fail in a narrow locale
            sys.stdout.reconfigure(errors="replace")
        with _one_line_errors():
            return super().invoke(ctx)


@click.group(
    cls=_LazyGroup,
    name="fluxsched",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 1 bad input or another failure, 2 bad usage, 3 no daemon answers, 4 not found, "
    "5 not allowed, 6 the job can never run, 7 the job is in the wrong state.",
)
@click.version_option(package_name="fluxsched")
def main() -> None:
    """Decide which job gets which nodes, cores and GPUs."""

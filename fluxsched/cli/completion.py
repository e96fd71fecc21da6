"""`fluxsched completion`."""

import os

import click


@click.command()
@click.argument(
    "shell",
    type=click.Choice(["bash", "zsh", "fish"]),
    default=lambda: os.path.basename(os.environ.get("SHELL", "bash")),
)
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and job ids.

    \b
    In ~/.bashrc or ~/.zshrc:         eval "$(fluxsched completion)"
    In ~/.config/fish/config.fish:    fluxsched completion fish | source
    """
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script
    click.echo(script(ctx.find_root().command, {}, "fluxsched", "_FLUXSCHED_COMPLETE").source())

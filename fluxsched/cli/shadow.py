"""`fluxsched shadow`."""

from pathlib import Path

import click

from fluxsched.cli.output import complain
from fluxsched.formats.errors import FluxschedError


@click.command()
@click.option(
    "--trace",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The record. An earlier one is continued.",
)
@click.option("--flux", "uri", metavar="URI", help="The instance's broker. [default: $FLUX_URI]")
def shadow(trace: Path, uri: str | None) -> None:
    """Record a Flux instance's work under its own scheduler, and change nothing.

    It watches until SIGTERM or Ctrl-C. `fluxsched replay FILE` then shows what really happened beside
    each policy, and lists the jobs that fluxsched would have denied.
    """
    import asyncio

    from fluxsched.fluxion.broker import own_uri
    from fluxsched.shadow.watch import watch

    if not (uri := uri or own_uri()):
        raise FluxschedError("FLUX_URI is not set: run this inside a Flux instance, or give --flux its URI")
    asyncio.run(watch(uri, trace, complain))

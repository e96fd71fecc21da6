"""`fluxsched discover`."""

import sys
from pathlib import Path

import click
import msgspec

from fluxsched.formats.idset import MAX_UNIT_ID


@click.command()
@click.argument("sources", nargs=-1, type=click.Path(path_type=Path, allow_dash=True), metavar="[SOURCE]...")
@click.option(
    "--cores",
    type=click.IntRange(1, MAX_UNIT_ID + 1),
    help="The number of cores, for a source that names none or counts hardware threads.",
)
@click.option(
    "--hosts", default="", metavar="HOSTLIST", help="Describe one such node for each of these hosts."
)
def discover(sources: tuple[Path, ...], cores: int | None, hosts: str) -> None:
    """Print this host's hardware, or SOURCE's, as RFC 20 JSON.

    SOURCE is hwloc XML, a copy of AMD's KFD topology folder, or the saved output of amd-smi,
    rocm-smi or nvidia-smi. It may be gzipped, or - for standard input. Several sources describe one
    node together.
    """
    from fluxsched.importers.discovery import find_node, resources_of

    node = find_node([sys.stdin.buffer if str(source) == "-" else source for source in sources])
    warnings = node.warnings()
    if cores:
        node = node.with_cores((1 << cores) - 1)
    elif not node.cores:
        warnings.append("the source names no cores, so there is one for each GPU; see --cores")
    elif node.threads:
        warnings.append(
            f"the source's {node.cores.bit_count()} CPUs may be hardware threads: "
            "if the node has fewer cores, give their number with --cores"
        )
    for warning in warnings:
        click.echo(f"fluxsched: {warning}", err=True)
    click.echo(msgspec.json.format(msgspec.json.encode(resources_of(node, hosts).to_r())))

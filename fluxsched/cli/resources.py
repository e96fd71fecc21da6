"""The commands that show the machine, and take nodes out of it."""

from collections.abc import Iterator

import click
from pyroaring import BitMap

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.cli.connection import Daemon, connected
from fluxsched.cli.output import json_option, show, show_json, table
from fluxsched.cli.tree import draw_graph
from fluxsched.formats.idset import format_idset, parse_idset
from fluxsched.formats.resource_set import Entry, parse_resource_set, read_entries
from fluxsched.formats.targets import select_targets

_HEADER = ("STATE", "NODES", "CORES", "GPUS", "REASON", "TARGETS", "HOSTS")


@click.command()
@click.argument("targets", default="")
@click.option(
    "--tree", is_flag=True, help="Draw racks, nodes, their domains and GPU links, and who holds what."
)
@click.option(
    "--limit", type=click.IntRange(1, 2**16), default=64, metavar="N", show_default=True,
    help="The most nodes in the tree.",
)  # fmt: skip
@json_option
@connected
def resources(daemon: Daemon, targets: str, tree: bool, limit: int, as_json: bool) -> None:
    """Show the nodes by state, or as a tree.

    TARGETS, an idset or host names, picks some of them. CORES and GPUS are shown as held/all.
    """
    if not tree:
        return _report(daemon.client.resources(), targets, as_json)
    graph = daemon.call(wire.GRAPH, wire.GraphWish(targets, limit))
    if as_json:
        show_json(graph)
    else:
        show(draw_graph(graph, daemon.label))


def _report(found: api.Resources, targets: str, as_json: bool) -> None:
    if as_json:
        show_json(found)
    else:
        show(table(_HEADER, _rows(found, targets), widest=60))


def _totals(entries: list[Entry], ranks: BitMap) -> tuple[int, int]:
    sizes = [(entry, entry.ranks.intersection_cardinality(ranks)) for entry in entries]
    return (
        sum(size * entry.cores.bit_count() for entry, size in sizes),
        sum(size * entry.gpus.bit_count() for entry, size in sizes),
    )


def _rows(found: api.Resources, targets: str) -> Iterator[tuple[object, ...]]:
    assert found.inventory
    inventory = parse_resource_set(found.inventory)
    held = read_entries(found.allocated.execution.R_lite) if found.allocated else []
    up, down, busy, shrunk = map(parse_idset, (found.up, found.down, found.busy, found.shrunk))
    wanted = select_targets(targets, inventory.ranks, inventory.hosts) if targets else up | down | shrunk
    states = [("idle", "", up - busy), ("busy", "", up & busy)]
    explained = {reason: parse_idset(ranks) & down for reason, ranks in found.reasons.items()}
    for reason, ranks in {**explained, "": down - BitMap().union(BitMap(), *explained.values())}.items():
        states += [("draining", reason, ranks & busy), ("down", reason, ranks - busy)]
    for state, reason, ranks in (*states, ("shrunk", "", shrunk)):
        if ranks := ranks & wanted:
            pairs = zip(_totals(held, ranks), _totals(inventory.entries, ranks), strict=True)
            amounts = (f"{some}/{every}" for some, every in pairs)
            hosts = inventory.hosts.hostlist(ranks & inventory.ranks)
            yield state, len(ranks), *amounts, reason, format_idset(ranks), hosts


@click.command()
@click.argument("targets")
@click.argument("words", nargs=-1, metavar="[REASON]...")
@click.option("--reason", default="", metavar="TEXT", help="Why; or write it after TARGETS.")
@json_option
@connected
def drain(daemon: Daemon, targets: str, words: tuple[str, ...], reason: str, as_json: bool) -> None:
    """Start no more jobs on some nodes.

    TARGETS is an idset such as 0-3, or host names such as gpu[0-3]. Running jobs go on.
    """
    _report(daemon.client.drain(targets, " ".join((reason, *words)).strip()), targets, as_json)


@click.command()
@click.argument("targets")
@json_option
@connected
def undrain(daemon: Daemon, targets: str, as_json: bool) -> None:
    """Let jobs start again on drained nodes."""
    _report(daemon.client.undrain(targets), targets, as_json)


@click.command()
@click.argument("targets")
@json_option
@connected
def shrink(daemon: Daemon, targets: str, as_json: bool) -> None:
    """Remove nodes for good.

    Waiting jobs that no longer fit are denied. Only `serve --reset-resources` brings the nodes back.
    """
    _report(daemon.client.shrink(targets), targets, as_json)

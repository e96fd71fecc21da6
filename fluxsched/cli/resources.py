"""The commands that show the machine and its queues, and take nodes or GPUs out of it."""

from collections.abc import Iterator
from contextlib import suppress

import click
import msgspec
from pyroaring import BitMap

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.rpc import ApiError
from fluxsched.cli.connection import Daemon, connected
from fluxsched.cli.output import json_option, show, show_json, table
from fluxsched.cli.times import span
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

    TARGETS, an idset or host names, picks some of them. CORES and GPUS are shown as held/all. Below the
    nodes come the shares of GPUs, the counts such as licences, and the drained GPUs, if there are any.
    """
    if not tree:
        return _overview(daemon, targets, as_json)
    graph = daemon.call(wire.GRAPH, wire.GraphWish(targets, limit))
    if as_json:
        show_json(graph)
    else:
        show(draw_graph(graph, daemon.label))


def _overview(daemon: Daemon, targets: str, as_json: bool) -> None:
    found, status, drained = daemon.client.resources(), None, []
    with suppress(ApiError):  # a job manager that runs alone knows only its nodes
        status = daemon.call(wire.STATUS, api.Nothing())
        drained = daemon.call(wire.DRAINED, api.Nothing()).drained
    counts, shares = (status.counts, status.held_in_shares) if status else ({}, None)
    if as_json:
        more = {"counts": counts, "held_in_shares": shares, "drained": drained}
        return show_json(msgspec.to_builtins(found) | {key: value for key, value in more.items() if value})
    _report(found, targets, as_json)
    if targets:
        assert found.inventory
        inventory = parse_resource_set(found.inventory)
        wanted = select_targets(targets, inventory.ranks, inventory.hosts)
        drained = [each for each in drained if wanted.intersect(parse_idset(each.targets))]
    elif status and shares and shares.gpus < status.held.gpus:
        show(["", f"The jobs' shares come to {shares.gpus:g} of the {status.held.gpus} GPUs in use."])
    if counts and not targets:
        rows = ((name, each.held, each.usable, each.total) for name, each in counts.items())
        show(["", *table(("COUNT", "HELD", "USABLE", "ALL"), rows)])
    if drained:
        show(["", *_drained_table(drained)])


def _drained_table(drained: list[wire.DrainedDevice]) -> Iterator[str]:
    rows = ((f"{each.type} {each.id}", each.reason, each.hosts) for each in drained)
    return table(("DRAINED", "REASON", "HOSTS"), rows, widest=60)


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
@json_option
@connected
def queues(daemon: Daemon, as_json: bool) -> None:
    """List the named queues. A star marks the one for jobs that name none."""
    found = daemon.call(wire.QUEUES, api.Nothing())
    if as_json:
        return show_json(found)
    rows = [
        (
            *(each.name + "*" * each.default, each.policy, "yes" if each.exclusive else "no"),
            span(each.max_time_limit) if each.max_time_limit else "none",
            *(each.running, each.waiting, each.nodes, each.hosts),
        )
        for each in found.queues
    ]
    header = ("QUEUE", "POLICY", "EXCLUSIVE", "LIMIT", "RUNNING", "WAITING", "NODES", "HOSTS")
    show(table(header, rows) if rows else ["all jobs wait in one line: no queue has settings of its own"])


_gpu_option = click.option(
    "--gpu", "gpus", multiple=True, metavar="IDS", help="Only these GPUs of the nodes, as in 2 or 0-1,4."
)


def _idset(gpus: tuple[str, ...]) -> str:
    return format_idset(BitMap().union(BitMap(), *map(parse_idset, gpus)))


@click.command()
@click.argument("targets")
@click.argument("words", nargs=-1, metavar="[REASON]...")
@_gpu_option
@click.option("--reason", default="", metavar="TEXT", help="Why; or write it after TARGETS.")
@json_option
@connected
def drain(
    daemon: Daemon, targets: str, words: tuple[str, ...], gpus: tuple[str, ...], reason: str, as_json: bool
) -> None:
    """Start no more jobs on some nodes or GPUs.

    TARGETS is an idset such as 0-3, or host names such as gpu[0-3]. Running jobs go on.
    """
    reason = " ".join((reason, *words)).strip()
    if not gpus:
        return _report(daemon.client.drain(targets, reason), targets, as_json)
    found = daemon.call(wire.DRAIN_GPUS, wire.Gpus(targets, _idset(gpus), reason))
    if as_json:
        show_json(found)
    else:
        show(_drained_table(found.drained))


@click.command()
@click.argument("targets")
@_gpu_option
@json_option
@connected
def undrain(daemon: Daemon, targets: str, gpus: tuple[str, ...], as_json: bool) -> None:
    """Let jobs start again on drained nodes or GPUs.

    A GPU that was drained by itself stays so until it is named with --gpu.
    """
    if gpus:
        daemon.call(wire.UNDRAIN_GPUS, wire.Gpus(targets, _idset(gpus)))
    else:
        daemon.client.undrain(targets)
    _overview(daemon, targets, as_json)


@click.command()
@click.argument("targets")
@json_option
@connected
def shrink(daemon: Daemon, targets: str, as_json: bool) -> None:
    """Remove nodes for good.

    Waiting jobs that no longer fit are denied. Only `serve --reset-resources` brings the nodes back.
    """
    _report(daemon.client.shrink(targets), targets, as_json)

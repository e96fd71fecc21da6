"""What `fluxsched top` shows. A screen asks for no more than fits, however large the machine or the queue."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from math import ceil
from typing import NamedTuple

from pyroaring import BitMap

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.rpc import ApiError
from fluxsched.api.schema.team_messages import TEAMS
from fluxsched.cli.connection import Daemon
from fluxsched.cli.output import cut, table
from fluxsched.cli.teams import team_table
from fluxsched.cli.timeline import cores_and_gpus, draw_plan, fetch_plan, label_of
from fluxsched.cli.times import from_now
from fluxsched.formats.errors import counted
from fluxsched.formats.idset import bits, format_idset, parse_idset, parse_mask

_LEGEND = ". idle  + partly held  # held  x down"
_DEEPEST = 2**16
_MOST_COUNTS = 4  # of those in use; `fluxsched resources` has them all


class Line(NamedTuple):
    text: str
    style: str = ""  # heading; or marks, where the characters of the legend are coloured


class Window(NamedTuple):
    rows: int
    columns: int
    offset: int = 0  # rows scrolled past


Screen = Callable[[Daemon, wire.Status, Window], list[Line]]


def summary(status: wire.Status, columns: int) -> Iterator[Line]:
    jobs = f"{status.running - status.paused} running, {status.paused} paused, {status.waiting} waiting"
    yield Line(f"{jobs}; policy {status.policy}", "heading")
    size = max(4, min(50, columns - 45))
    shares = status.held_in_shares or status.held
    bars = [
        ("nodes", status.held.nodes, status.usable.nodes, status.total.nodes),
        ("cores", shares.cores, status.usable.cores, status.total.cores),
        ("GPUs", shares.gpus, status.usable.gpus, status.total.gpus),
        *((name, each.held, each.usable, each.total) for name, each in status.counts.items() if each.held),
    ][: 3 + _MOST_COUNTS]
    margin = min(16, max(len(name) for name, *_ in bars))
    for name, held, usable, total in bars:
        if total:
            full = min(size, ceil(size * held / total))
            bar = ("#" * full).ljust(size - ceil(size * (total - usable) / total), ".").ljust(size, "x")
            down = f", {total - usable} down" * (usable < total)
            yield Line(f"{cut(name, margin):<{margin}} {bar} {held:.15g}/{total} held{down}", "marks")


def _headed(lines: Iterator[str], style: str = "") -> list[Line]:
    return [Line(next(lines), "heading"), *(Line(text, style) for text in lines)]


def _present(status: wire.Status) -> BitMap:
    return parse_idset(status.up) | parse_idset(status.down)


def _node_map(status: wire.Status, window: Window) -> list[Line]:
    """One mark for each node, or for each run of them where there are too many."""
    ranks = _present(status)
    down, busy, partial = map(parse_idset, (status.down, status.busy, status.partial))
    margin = len(str(ranks.max())) if ranks else 0
    across = max(1, window.columns - margin - 2)
    each = max(1, ceil(len(ranks) / (across * max(1, window.rows - 1))))
    marks = ""
    for start in range(0, len(ranks), each):
        some = ranks[start : start + each]
        if some.intersect(down):
            marks += "x"
        elif some.intersect(partial) or 0 < some.intersection_cardinality(busy) < len(some):
            marks += "+"
        else:
            marks += "#" if some.intersect(busy) else "."
    rows = range(0, len(marks), across)
    return [
        Line(f"{counted(each, 'node')} a mark:  {_LEGEND}", "heading"),
        *(
            Line(f"{ranks[first * each]:>{margin}} {marks[first : first + across]}", "marks")
            for first in rows
        ),
    ]


def _gpu_marks(node: wire.Node, gpus: str) -> str:
    held = dict.fromkeys(bits(parse_mask(gpus)), 0.0)
    for holder in node.holders:
        for gpu in bits(parse_mask(holder.gpus)):
            held[gpu] = held.get(gpu, 0) + holder.gpu_shares.get(gpu, 1)
    return "".join(
        "x" if gpu in node.drained_gpus else "#" if share > 0.9995 else "+" if share else "."
        for gpu, share in held.items()
    )


def nodes(daemon: Daemon, status: wire.Status, window: Window) -> list[Line]:
    ranks = _present(status)[window.offset : window.offset + max(1, window.rows - 1)]
    if not ranks:
        return []
    graph = daemon.call(wire.GRAPH, wire.GraphWish(format_idset(ranks), len(ranks)))
    rows = []
    for node in graph.nodes:
        whole, cores = graph.kinds[node.kind].node, 0
        for holder in node.holders:
            cores |= parse_mask(holder.cores)
        total = parse_mask(whole.cores).bit_count()
        bar = ("#" * ceil(8 * cores.bit_count() / max(1, total))).ljust(8, ".")
        rows.append(
            (
                *(node.host, ("busy" if node.holders else "idle") if node.up else "down"),
                f"{bar} {cores.bit_count()}/{total}",
                _gpu_marks(node, whole.gpus),
                daemon.labels([holder.id for holder in node.holders if holder.id is not None]),
            )
        )
    return _headed(table(("HOST", "STATE", "CORES", "GPUS", "JOBS"), rows, widest=64), "marks")


def _fetch_plan(daemon: Daemon, window: Window) -> wire.Plan:
    return fetch_plan(daemon, min(_DEEPEST, window.offset + window.rows))


def queue(daemon: Daemon, status: wire.Status, window: Window) -> list[Line]:
    found, rows = _fetch_plan(daemon, window), []
    for job in found.waiting[window.offset :][: window.rows - 1]:
        with suppress(ApiError):  # it has just ended
            record = daemon.call(api.JOB, api.JobRef(job.id))
            who = label_of(daemon, job), daemon.user(job.user), job.gang or record.name, job.queue
            rows.append(
                (
                    *who,
                    *cores_and_gpus(job),
                    *(from_now(each, found.now) for each in (job.start, job.likely_start)),
                    record.reason_pending,
                )
            )
    header = ("WAITING", "USER", "NAME", "QUEUE", "CORES", "GPUS", "START", "LIKELY", "REASON")
    return _headed(table(header, rows, widest=16)) if rows else []


def _timeline(daemon: Daemon, found: wire.Plan, window: Window) -> list[Line]:
    if not (found.running or found.waiting or found.reservations):
        return []
    heading, *rows = _headed(draw_plan(found, daemon, window.columns - 1), "marks")
    return [heading, *shown] if (shown := rows[window.offset :][: window.rows - 1]) else []


def plan(daemon: Daemon, status: wire.Status, window: Window) -> list[Line]:
    """The running jobs that end first take no more than half of the first page, if others wait."""
    found = _fetch_plan(daemon, window)
    if found.waiting:
        room = window.rows - 1
        del found.running[max(room // 2, room - len(found.waiting) - len(found.reservations)) :]
    return _timeline(daemon, found, window)


def overview(daemon: Daemon, status: wire.Status, window: Window) -> list[Line]:
    if window.offset:
        return []
    upper = Window(max(2, window.rows // 2), window.columns)
    listed = status.total.nodes < upper.rows
    lines = nodes(daemon, status, upper) if listed else _node_map(status, upper)
    if (found := daemon.ask(TEAMS, api.Nothing())) and found.teams:
        lines += [Line(""), *_headed(team_table(found.teams))[: max(2, window.rows // 4)]]
    rest = Window(window.rows - len(lines) - 1, window.columns)
    return [*lines, Line(""), *plan(daemon, status, rest)] if rest.rows > 1 else lines


def teams(daemon: Daemon, status: wire.Status, window: Window) -> list[Line]:
    heading, *rows = _headed(team_table(daemon.call(TEAMS, api.Nothing()).teams))
    return [heading, *rows[window.offset :]] if rows[window.offset :] or not window.offset else []


SCREENS: dict[str, Screen] = {
    "overview": overview,
    "nodes": nodes,
    "queue": queue,
    "plan": plan,
    "teams": teams,
}


def frame(daemon: Daemon, name: str, window: Window) -> tuple[list[Line], list[Line]]:
    """The summary, and as much of a screen as fits under it."""
    status = daemon.call(wire.STATUS, api.Nothing())
    status.waiting += daemon.withheld(0).count
    head = [*summary(status, window.columns), Line("")]
    if window.rows < 14:
        head = head[:1] if window.rows < 9 else head[:-1]
    rows = max(2, window.rows - len(head))
    return head, SCREENS[name](daemon, status, window._replace(rows=rows))[:rows]

"""The plan as a table with a bar for each job and reservation."""

from collections.abc import Iterator
from math import ceil

from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.cli.connection import Daemon
from fluxsched.cli.output import table, user_name, width
from fluxsched.cli.times import from_now, span

LEGEND = "# holds resources   = planned   R reserved   > no end in sight"

_HEADER = ("JOB", "STATE", "USER", "NODES", "CORES", "GPUS", "START", "END")
_NARROW = (0, 1, 4, 5, 6, 7)
_LEAST_BAR = 12


def fetch_plan(daemon: Daemon, limit: int) -> wire.Plan:
    """With the withheld jobs: the scheduler does not know of them, but to their users they wait too."""
    plan = daemon.call(wire.PLAN, wire.PlanWish(limit))
    for job in daemon.withheld(max(0, limit - len(plan.waiting))).jobs:
        state = "held" if job.held else "withheld"
        plan.waiting.append(
            wire.Planned(job.id, state, job.user, job.priority, job.nodes, job.cores, job.gpus, gang=job.gang)
        )
    return plan


def cores_and_gpus(job: wire.Planned) -> tuple[str, str]:
    held = job.shares or job
    return f"{held.cores:.15g}", f"{held.gpus:.15g}"


def draw_plan(plan: wire.Plan, daemon: Daemon, columns: int) -> Iterator[str]:
    now = plan.now
    rows: list[tuple[object, ...]] = []
    spans: list[tuple[str, float | None, float | None]] = []
    for job in (*plan.running, *plan.waiting):
        name = daemon.label(job.id) + (f" ({job.gang})" if job.gang else "")
        times = from_now(job.start, now) or "unknown", from_now(job.end, now) or "-"
        rows.append((name, job.state, daemon.user(job.user), job.nodes or "-", *cores_and_gpus(job), *times))
        spans.append(("=" if job.state == "pending" else "#", job.start, job.end))
    horizon = max((when for _, *both in spans for when in both if when), default=now)
    for each in plan.reservations:
        users = ",".join(map(user_name, each.users)) or "-"
        times = from_now(each.start, now), from_now(each.end, now)
        rows.append((each.name, "reserved", users, each.nodes, "-", "-", *times))
        spans.append(("R", each.start, each.end))
        if each.start <= now + 4 * (horizon - now):  # a far one would squash the jobs
            horizon = max(horizon, each.end)
    if horizon <= now:
        horizon = max((each.end for each in plan.reservations), default=now + 3600)
    lines = list(table(_HEADER, rows, widest=24))
    if columns - max(map(width, lines)) < _LEAST_BAR + 2:
        lines = list(table([_HEADER[i] for i in _NARROW], ([row[i] for i in _NARROW] for row in rows), 16))
    left = max(map(width, lines)) + 2
    size = min(100, columns - left)
    if size < _LEAST_BAR:
        yield from lines
        return
    length = max(1.0, horizon - now)
    bars = ["now" + f"+{span(length)}".rjust(size - 3)]
    for mark, start, end in spans:
        if start is None:
            bars.append("")
            continue
        first = min(size - 1, max(0, round((start - now) / length * size)))
        last = size + 1 if end is None else max(first + 1, ceil((end - now) / length * size - 0.5))
        bar = "." * first + mark * (min(last, size) - first)
        bars.append(bar[:-1] + ">" if last > size else bar)
    for line, bar in zip(lines, bars, strict=True):
        yield (line + " " * (left - width(line)) + bar).rstrip()

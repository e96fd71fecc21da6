"""The plan as a table with a bar for each job and reservation."""

from collections.abc import Iterator
from math import ceil, inf

from msgspec.structs import replace

from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.cli.connection import Daemon
from fluxsched.cli.output import table, user_name, width
from fluxsched.cli.times import from_now, span

LEGEND = "# holds resources   = planned   R reserved   > no end in sight"

_HEADER = ("JOB", "STATE", "USER", "NODES", "CORES", "GPUS", "START", "END")
_NARROW = (0, 1, 4, 5, 6, 7)
_LEAST_BAR = 12
_PAST_ARRAYS = 1000  # jobs to ask for, where the tasks of arrays have crowded the others out


def fetch_plan(daemon: Daemon, limit: int) -> wire.Plan:
    """Up to `limit` running and waiting rows, where an array's tasks are one."""
    plan = _with_withheld(daemon, limit)
    crowded = any(len(_folded(rows)) < limit <= len(rows) for rows in (plan.running, plan.waiting))
    if crowded and limit < _PAST_ARRAYS:
        plan = _with_withheld(daemon, _PAST_ARRAYS)
    return replace(plan, running=_folded(plan.running)[:limit], waiting=_folded(plan.waiting)[:limit])


def _with_withheld(daemon: Daemon, limit: int) -> wire.Plan:
    """The scheduler does not know of the withheld jobs, but to their users they wait too."""
    plan = daemon.call(wire.PLAN, wire.PlanWish(limit))
    for job in daemon.withheld(max(0, limit - len(plan.waiting))).jobs:
        state = "held" if job.held else "withheld"
        sizes = job.nodes, job.cores, job.gpus
        plan.waiting.append(
            wire.Planned(job.id, state, job.user, job.priority, *sizes, gang=job.gang, array=job.array)
        )
    return plan


def _folded(rows: list[wire.Planned]) -> list[wire.Planned]:
    """An array's tasks in one state are the first of them, from the earliest start to the latest end."""
    alike: dict[tuple[int | str, str], list[wire.Planned]] = {}
    for row in rows:
        state = "pending" if row.state == "withheld" else row.state  # as its later tasks are
        alike.setdefault((row.array or row.id, state), []).append(row)
    return [
        replace(
            tasks[0],
            start=min((each.start for each in tasks if each.start), default=None),
            end=max(tasks, key=lambda each: each.end or inf).end,
        )
        for tasks in alike.values()
    ]


def label_of(daemon: Daemon, job: wire.Planned) -> str:
    return job.array or daemon.label(job.id)


def cores_and_gpus(job: wire.Planned) -> tuple[str, str]:
    held = job.shares or job
    return f"{held.cores:.15g}", f"{held.gpus:.15g}"


def draw_plan(plan: wire.Plan, daemon: Daemon, columns: int) -> Iterator[str]:
    now = plan.now
    rows: list[tuple[object, ...]] = []
    spans: list[tuple[str, float | None, float | None]] = []
    for job in (*plan.running, *plan.waiting):
        name = label_of(daemon, job) + (f" ({job.gang})" if job.gang else "")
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

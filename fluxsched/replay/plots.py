"""One picture of a replay: utilization and queue depth over time, the spread of waits, and Gantt charts."""

import math
from collections.abc import Iterator
from itertools import cycle, product
from pathlib import Path
from typing import Any

from fluxsched.core import Inventory
from fluxsched.formats.duration import format_duration
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.idset import bits, runs, sorted_runs
from fluxsched.formats.resource_set import Entry
from fluxsched.replay import machines
from fluxsched.replay.outcome import REAL, Outcome, Window, served
from fluxsched.replay.trace import Trace

try:
    import numpy as np
    from matplotlib import colormaps
    from matplotlib.collections import PolyCollection
    from matplotlib.colors import ListedColormap, LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError:
    raise FluxschedError("--plot needs matplotlib: pip install 'fluxsched[plot]'") from None

_SUFFIXES = (".png", ".svg", ".pdf")
_BINS = 150
_GANTT_JOBS = 600
# Told apart by the colour-blind too. What really happened is black.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#999999")
_SHADES = ListedColormap(colormaps["YlGnBu"](np.linspace(0.3, 1, 16)))  # none too pale for a white page
_WAIT_TICKS = (1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400, 60 * 86400)


def check(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise FluxschedError(f"--plot takes a file name that ends in one of {', '.join(_SUFFIXES)}")


def window(trace: Trace, inventory: Inventory) -> Window:
    """The time that the Gantt charts show: all of a small trace, or else its middle."""
    jobs = trace.jobs
    first = max(0, (len(jobs) - _GANTT_JOBS) // 2)
    later = (job.submit for job in jobs[first + _GANTT_JOBS :] if job.submit > jobs[first].submit)
    # Jobs that come in a burst run long after they came.
    work = machines.time_to_serve(jobs[first : first + _GANTT_JOBS], inventory)
    return jobs[first].submit, max(next(later, math.inf), jobs[first].submit + work)


class _Clock:
    """Times as they are drawn: since the first submission, in a unit that suits the span."""

    def __init__(self, origin: float, span: float) -> None:
        units = (("days", 86400), ("hours", 3600), ("minutes", 60))
        name, self.unit = next((unit for unit in units if span >= 3 * unit[1]), ("seconds", 1))
        self.origin, self.label = origin, f"{name} since the first job"

    def __call__(self, time: Any) -> Any:
        return (time - self.origin) / self.unit


def draw(path: Path, trace: Trace, inventory: Inventory, outcomes: dict[str, Outcome]) -> None:
    figure = Figure(figsize=(12, 3.4 + 2.2 * len(outcomes)), layout="constrained")
    figure.suptitle(f"{trace.kind} on {machines.describe(inventory)}", fontweight="bold")
    grid = figure.add_gridspec(1 + len(outcomes), 3, height_ratios=[1.3] + [1] * len(outcomes))
    busy, queue, waits = (figure.add_subplot(grid[0, column]) for column in range(3))
    first = trace.jobs[0].submit
    last = max(float(np.nanmax([*each.end, first + 1e-3])) for each in outcomes.values())
    clock, edges = _Clock(first, last - first), np.linspace(first, last, _BINS + 1)
    _, cores, gpus = machines.totals(inventory.entries)
    # The charts are of the busier resource: by its cores, a full GPU machine can look empty.
    held = {name: np.array([*map(each.held, range(len(trace.jobs)))]) for name, each in outcomes.items()}
    core_seconds, gpu_seconds = np.sum(
        [np.dot(each.worked, held[name]) for name, each in outcomes.items()], 0
    )
    uses_gpus = bool(gpu_seconds and gpu_seconds * cores >= core_seconds * gpus)
    colours = cycle(_COLOURS)
    longest = 60.0
    for policy, outcome in outcomes.items():
        colour = "black" if policy == REAL else next(colours)
        style: dict[str, Any] = {"color": colour, "label": policy, "linewidth": 1.2}
        share = held[policy][:, 1] / gpus if uses_gpus else held[policy][:, 0] / cores
        working = _mean_level(edges, np.array(outcome.start), np.array(outcome.end), share)
        waiting = _mean_level(edges, np.array(outcome.submit), np.array(outcome.start), np.ones(len(share)))
        if breaks := [(*span, index) for index, spans in outcome.breaks.items() for span in spans]:
            since, until, indexes = np.array(breaks).T
            working -= _mean_level(edges, since, until, share[indexes.astype(int)])
            waiting += _mean_level(edges, since, until, np.ones(len(breaks)))
        busy.stairs(working, clock(edges), baseline=None, **style)
        queue.stairs(waiting, clock(edges), baseline=None, **style)
        longest = max(longest, _draw_waits(waits, [wait for _, _, wait in served(trace, outcome)], style))
    busy.set(title=f"{'GPU' if uses_gpus else 'Core'} utilization", xlabel=clock.label, ylim=(0, 1.03))
    queue.set(title="Jobs waiting", xlabel=clock.label, ylim=(0, max(1, queue.get_ylim()[1])))
    ticks = [tick for tick in _WAIT_TICKS if tick <= longest]
    waits.set(title="Jobs that waited longer than", xscale="log", xlim=(1, longest * 1.2), ylim=(0, None))
    waits.set_xticks(ticks, [format_duration(tick) for tick in ticks])
    waits.minorticks_off()
    waits.legend(frameon=False)
    for axes in (busy, waits):
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for axes in (busy, queue, waits):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    charts = [figure.add_subplot(grid[row + 1, :]) for row in range(len(outcomes))]
    since, until = window(trace, inventory)
    _draw_gantts(figure, charts, trace, inventory, outcomes, (since, min(until, last)), longest, uses_gpus)
    figure.savefig(path, dpi=110)


def _mean_level(edges: Any, begins: Any, ends: Any, heights: Any) -> Any:
    """The mean, between each two edges, of the sum of the heights of the spans that are open."""
    known = ~np.isnan(ends)
    times = np.concatenate([begins[known], ends[known], edges[:1]])
    order = np.argsort(times, kind="stable")
    levels = np.cumsum(np.concatenate([heights[known], -heights[known], [0]])[order])
    areas = np.concatenate([[0], np.cumsum(levels[:-1] * np.diff(times[order]))])
    return np.diff(np.interp(edges, times[order], areas)) / np.diff(edges)


def _draw_waits(axes: Any, waits: list[float], style: dict[str, Any]) -> float:
    ordered = np.sort(waits or [0.0])
    points = np.geomspace(1, max(ordered[-1], 60), 400)
    axes.plot(points, 1 - np.searchsorted(ordered, points, side="right") / len(ordered), **style)
    return float(ordered[-1])


def _draw_gantts(
    figure: Figure,
    charts: list[Any],
    trace: Trace,
    inventory: Inventory,
    outcomes: dict[str, Outcome],
    shown: Window,
    longest: float,
    by_gpus: bool,
) -> None:
    clock = _Clock(trace.jobs[0].submit, shown[1] - shown[0])
    filled = [entry.ranks for entry in inventory.entries if entry.ranks]
    low, high = min((ranks.min() for ranks in filled), default=0), max((r.max() for r in filled), default=0)
    for axes, (policy, outcome) in zip(charts, outcomes.items(), strict=True):
        boxes, waits = [], []
        for index, begin, end, entries in outcome.shown:
            left, right = clock(begin), clock(end)
            for bottom, top in _bands(entries, inventory, by_gpus):
                boxes.append([(left, bottom), (right, bottom), (right, top), (left, top)])
                waits.append(max(outcome.start[index] - outcome.submit[index], 1))
        jobs = PolyCollection(
            boxes,
            array=waits,
            cmap=_SHADES,
            norm=LogNorm(1, longest),
            edgecolor="white",
            linewidth=0.3 if high - low < 512 else 0,
            rasterized=len(boxes) > 5000,
        )
        axes.add_collection(jobs)
        axes.set(xlim=[clock(time) for time in shown], ylim=(low, high + 1), ylabel="node")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.set_title("Real placements" if policy == REAL else f"Placements under {policy}", loc="left")
    charts[-1].set_xlabel(clock.label)
    ticks = [tick for tick in _WAIT_TICKS if tick <= longest]
    bar = figure.colorbar(jobs, ax=charts, label="the job's wait", pad=0.01, fraction=0.02, aspect=30)
    bar.set_ticks(ticks, labels=[format_duration(tick) for tick in ticks])
    bar.minorticks_off()


def _bands(entries: list[Entry], inventory: Inventory, by_gpus: bool) -> Iterator[tuple[float, float]]:
    """Where a job lies on the axis of nodes. A node's height is divided among its GPUs or its cores."""
    for entry, node in product(entries, inventory.entries):
        ranks = entry.ranks & node.ranks
        held, present = (entry.gpus, node.gpus) if by_gpus and node.gpus else (entry.cores, node.cores)
        if held == present:
            yield from ((first, last + 1) for first, last in runs(ranks))
            continue
        height = present.bit_length()
        for rank, (first, last) in product(ranks, sorted_runs(bits(held))):
            yield rank + first / height, rank + (last + 1) / height

"""How full the GPUs get: the experiment of FGD (Weng et al., ATC'23) on Alibaba's openb lists, by the core.

Pods come in a random order until they ask for 130% of the GPUs, and never leave. One that fits nowhere is
dropped. CPU is rounded up to whole cores. Without the lists in ../shared/data there are no figures.
"""

import csv
import gzip
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate
from pathlib import Path

from matplotlib.figure import Figure
from pyroaring import BitMap

from bench.matching import settle
from bench.pack_peers import WHOLE, Node, Pod, best_fit, fgd, fill
from bench.replay import DATA
from fluxsched.core import Core, Grant, Inventory, Settings, events
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.jobspec_builder import build_jobspec, build_resources
from fluxsched.formats.request import Ask
from fluxsched.formats.resource_set import Entry
from fluxsched.formats.topology import Layout, Topology

PLOT = Path(__file__).parent / "results/pack.png"
_OFFERED = 1.3
_COLOURS = {"fluxsched": "#1f77b4", "fgd": "#e08a1e", "best_fit": "#8a9299"}
_LABELS = {"fluxsched": "fluxsched", "fgd": "FGD", "best_fit": "best fit"}


def _rows(name: str) -> list[dict[str, str]]:
    with gzip.open(DATA / f"openb/openb_{name}.csv.gz", "rt") as file:
        return list(csv.DictReader(file))


def _demand(pods: Iterable[Pod]) -> int:
    return sum(pod.gpus * pod.share for pod in pods)


def _with_more(pods: list[Pod], chosen: Callable[[Pod], object], part: float) -> list[Pod]:
    """The chosen pods are drawn again until they are that part of the demand for GPUs."""
    some, others = [pod for pod in pods if chosen(pod)], [pod for pod in pods if not chosen(pod)]
    times = _demand(others) * part / (1 - part) / _demand(some)
    return others + random.Random(1).choices(some, k=round(times * len(some)))


def mixes() -> dict[str, list[Pod]]:
    pods = [
        Pod(
            max(1, -(-int(row["cpu_milli"]) // 1000)),
            *(int(row[key]) for key in ("memory_mib", "num_gpu", "gpu_milli")),
        )
        for row in _rows("pod_list_default")
    ]
    return {
        "default": pods,
        "shares_80": _with_more(pods, lambda pod: pod.share % WHOLE, 0.8),
        "eight_gpus_50": _with_more(pods, lambda pod: pod.gpus == 8, 0.5),
        "no_shares": [pod for pod in pods if not pod.share % WHOLE],
    }


def arrivals(pods: list[Pod], capacity: int, dice: random.Random) -> list[Pod]:
    drawn, total = dice.sample(pods, len(pods)), _demand(pods)
    while total > _OFFERED * capacity:
        total -= _demand([drawn.pop()])
    while (total := total + _demand([pod := dice.choice(pods)])) <= _OFFERED * capacity:
        drawn.append(pod)
    return drawn


@cache
def _ask(pod: Pod) -> Ask:
    system = {"sched": {"gpu_share": pod.share / WHOLE}} if pod.gpus else {}
    return parse_jobspec(build_jobspec(build_resources(0, 1, pod.cores, pod.gpus, pod.memory), system=system))


def fill_by_core(nodes: list[Node], pods: list[Pod], share_seconds: list[float]) -> list[bool]:
    """Whether each pod was placed. The CPU time from a share's submission to its grant is recorded."""
    entries = [Entry(BitMap([rank]), 2**node.cores - 1, 2**node.gpus - 1) for rank, node in enumerate(nodes)]
    layouts = [(BitMap([rank]), Layout(memory=node.memory)) for rank, node in enumerate(nodes)]
    up = BitMap(range(len(nodes)))
    core = Core(Settings(), Inventory(entries, f"n[0-{up.max()}]", {}, up, 0, Topology(layouts)))
    placed = []
    for job, pod in enumerate(pods, 1):
        submit, began = events.Submit(job, _ask(pod)), time.process_time()
        core.apply(submit, 0.0)
        placed.append(any(isinstance(each, Grant) for each in settle(core)))
        if not placed[-1]:
            core.apply(events.Cancel(job), 0.0)
        elif pod.share % WHOLE:
            share_seconds.append(time.process_time() - began)
    return placed


def _curve(pods: list[Pod], placed: list[bool], capacity: int) -> list[tuple[float, float]]:
    """After each pod: the percentage of the GPUs that has been asked for, and that has been allocated."""
    asked = [100 * _demand([pod]) / capacity for pod in pods]
    allocated = accumulate(each * taken for each, taken in zip(asked, placed, strict=True))
    return list(zip(accumulate(asked), allocated, strict=True))


def _plot(curves: dict[str, list[tuple[float, float]]], figures: dict[str, float], names: list[str]) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    lines, bars = figure.subplots(1, 2)
    for at, (policy, curve) in enumerate(curves.items()):
        points = [(asked, 100 - allocated) for asked, allocated in curve if asked >= 85]
        lines.plot(*zip(*points, strict=True), color=_COLOURS[policy], label=_LABELS[policy])
        idle = [100 - figures[f"{name}.{policy}_percent"] for name in names]
        drawn = bars.bar(
            [place + 0.28 * (at - 1) for place in range(len(names))], idle, 0.28, color=_COLOURS[policy]
        )
        bars.bar_label(drawn, fmt="%.1f", fontsize=8)
    lines.set(
        xlabel="GPUs asked for so far, % of the cluster", ylabel="GPUs not allocated, %", ylim=(0, None)
    )
    lines.set_title("Alibaba's pods on 6,212 GPUs: lower is better", loc="left", fontsize=10)
    lines.legend(frameon=False)
    bars.set_title("GPUs not allocated at the end, %, by mix of pods", loc="left", fontsize=10)
    bars.set_xticks(range(len(names)), names)
    for axes in (lines, bars):
        axes.spines[["top", "right"]].set_visible(False)
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=100)


def measure(quick: bool = False) -> dict[str, float]:
    if not (DATA / "openb").is_dir():
        return {}
    machine = [
        Node(int(row["cpu_milli"]) // 1000, int(row["memory_mib"]), int(row["gpu"]))
        for row in _rows("node_list_gpu_node")
    ][:: 8 if quick else 1]
    capacity, share_seconds = WHOLE * sum(node.gpus for node in machine), []
    figures, plotted, workloads = {}, {}, mixes()
    for name, mix in workloads.items():
        ends: dict[str, list[float]] = {policy: [] for policy in _LABELS}
        for seed in (42, 43, 44) if name == "default" and not quick else (42,):
            dice, nodes = random.Random(seed), machine.copy()
            dice.shuffle(nodes)
            pods = arrivals(mix, capacity, dice)
            placed = {"fluxsched": fill_by_core(nodes, pods, share_seconds)}
            placed |= {peer.__name__: fill(nodes, pods, peer(nodes, mix)) for peer in (fgd, best_fit)}
            curves = {policy: _curve(pods, each, capacity) for policy, each in placed.items()}
            plotted = plotted or curves
            for policy, curve in curves.items():
                ends[policy].append(curve[-1][1])
        figures |= {f"{name}.{policy}_percent": statistics.mean(each) for policy, each in ends.items()}
    figures["share_median_ms"] = 1000 * statistics.median(share_seconds)
    figures["share_99th_percentile_ms"] = 1000 * statistics.quantiles(share_seconds, n=100)[-1]
    _plot(plotted, figures, list(workloads))
    return figures


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))

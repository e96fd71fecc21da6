"""Bar charts of the benchmarks' figures."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_OURS, _OTHERS = "#1f77b4", "#b0b7bd"
_RACE_PANELS = {
    "small.jobs_per_s": "One-core jobs a second",
    "mixed.jobs_per_s": "Mixed jobs a second, 16,384 nodes",
    "deep.median_ms": "ms from free to grant, 10,000 waiting",
    "mixed.start_mb": "MB at the start, 16,384 nodes",
}


def _bars(axes: Axes, title: str, values: dict[str, float], ours: set[str]) -> None:
    bars = axes.barh(
        list(values), list(values.values()), color=[_OURS if name in ours else _OTHERS for name in values]
    )
    axes.bar_label(bars, [f"{value:,.{1 if value < 100 else 0}f}" for value in values.values()], padding=3)
    axes.set_title(title, loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def plot_race(figures: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, (prefix, title) in zip(figure.subplots(2, 2).flat, _RACE_PANELS.items(), strict=True):
        values = {
            key.removeprefix(f"{prefix}."): value for key, value in figures.items() if key.startswith(prefix)
        }
        _bars(
            axes,
            title,
            {name: value for name, value in values.items() if "_over_" not in name},
            {"fluxsched"},
        )
    figure.savefig(path, dpi=100)


def plot_rates(figures: dict[str, float], path: Path) -> None:
    labels = {"flat": "16,384 nodes", "racked": "with NUMA, links, racks", "tenfold": "163,840 nodes"}
    values = {label: figures[f"{name}_jobs_per_s"] for name, label in labels.items()}
    figure = Figure(figsize=(6, 1.8), layout="constrained")
    _bars(
        figure.subplots(), "Mixed jobs placed and freed in a second, by the core alone", values, set(values)
    )
    figure.savefig(path, dpi=100)

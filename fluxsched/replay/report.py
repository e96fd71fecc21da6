"""A replay's figures as a table, and its schedule as CSV."""

import csv
from collections.abc import Callable
from pathlib import Path

from fluxsched.formats.duration import format_duration
from fluxsched.replay.figures import Figures, served
from fluxsched.replay.simulator import Outcome
from fluxsched.replay.trace import Trace

_MOST_REASONS = 12


def print_table(results: list[Figures]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    rows: dict[str, Callable[[Figures], str]] = {
        "jobs": lambda each: f"{each.jobs:,}",
        "skipped": lambda each: f"{each.skipped:,}",
        "mean wait": lambda each: format_duration(each.mean_wait),
        "median wait": lambda each: format_duration(each.median_wait),
        "p99 wait": lambda each: format_duration(each.p99_wait),
        "longest wait": lambda each: format_duration(each.max_wait),
        "bounded slowdown": lambda each: f"{each.mean_bounded_slowdown:,.2f}",
        "core utilization": lambda each: f"{each.utilization:.1%}",
    }
    has_gpus = results[0].gpu_utilization is not None
    if has_gpus:
        rows["GPU utilization"] = lambda each: f"{each.gpu_utilization:.1%}"
    if any(each.preemptions for each in results):
        rows["preemptions"] = lambda each: f"{each.preemptions:,}"
        rows["  cancelled"] = lambda each: f"{each.preemptions_by_mode['cancel']:,}"
        rows["  paused"] = lambda each: f"{each.preemptions_by_mode['pause']:,}"
        rows["  hibernated"] = lambda each: f"{each.preemptions_by_mode['hibernate']:,}"
        rows["lost core-hours"] = lambda each: f"{each.lost_core_hours:,.1f}"
        if has_gpus:
            rows["lost GPU-hours"] = lambda each: f"{each.lost_gpu_hours:,.1f}"
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for each in results:
        table.add_column(each.policy, justify="right", overflow="fold")
    for label, cell in rows.items():
        table.add_row(label, *map(cell, results))
    Console(markup=False, highlight=False).print(table)


def skipped_lines(results: list[Figures]) -> list[str]:
    """One line for each reason, with a count for each policy where they differ."""
    reasons = list(dict.fromkeys(reason for each in results for reason in each.skipped_by_reason))
    lines = []
    for reason in reasons[:_MOST_REASONS]:
        counts = [f"{each.skipped_by_reason.get(reason, 0):,}" for each in results]
        text = reason if reason.isprintable() else repr(reason)
        lines.append(f"Skipped {counts[0] if len(set(counts)) == 1 else ' / '.join(counts)}: {text}")
    if len(reasons) > _MOST_REASONS:
        lines.append(f"--json has {len(reasons) - _MOST_REASONS} more reasons.")
    return lines


def write_schedule(path: Path, trace: Trace, outcome: Outcome) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["job_id", "submit", "start", "end", "nodes", "cores", "gpus", "finished"])
        writer.writerows(
            (
                _as_text(job.name),
                _seconds(outcome.submit[index]),
                _seconds(outcome.start[index]),
                _seconds(outcome.end[index]),
                outcome.nodes[index],
                outcome.cores[index],
                outcome.gpus[index],
                int(index not in outcome.evicted),
            )
            for index, job, _ in served(trace, outcome)
        )


def _seconds(time: float) -> float:
    return whole if (whole := int(time)) == time else time


def _as_text(name: int | str) -> int | str:
    """An id that neither a spreadsheet nor a terminal will act on."""
    if isinstance(name, int):
        return name
    name = name if name.isprintable() else name.encode("unicode_escape").decode()
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name

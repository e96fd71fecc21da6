"""A replay's figures as a table, and its schedule as CSV."""

import csv
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from fluxsched.formats.duration import format_duration
from fluxsched.replay.figures import Figures, Work
from fluxsched.replay.findings import Findings
from fluxsched.replay.outcome import REAL, Outcome, served
from fluxsched.replay.trace import Trace

_MOST_REASONS = 12
_TEAM_COLUMNS: dict[str, Callable[[Work], str]] = {
    "jobs": lambda each: f"{each.jobs:,}",
    "mean wait": lambda each: format_duration(each.mean_wait),
    "p99 wait": lambda each: format_duration(each.p99_wait),
    "GPU-hours": lambda each: f"{each.gpu_hours:,.1f}",
    "core-hours": lambda each: f"{each.core_hours:,.1f}",
    "preempted": lambda each: f"{each.preempted:,}",
}


def summary(
    results: list[Figures], notes: list[str], findings: Findings | None, only_by_policy: bool
) -> dict[str, Any]:
    """What `--json` prints. The first policy's figures stand at the top, unless `only_by_policy`."""
    policies = {each.policy: msgspec.to_builtins(each) | {"notes": notes} for each in results}
    real = policies.pop(REAL, None)
    whole = {} if only_by_policy else dict(next(iter(policies.values())))
    whole |= {"policies": policies} if len(policies) > 1 else {}
    whole |= {REAL: real} if real else {}
    whole |= msgspec.to_builtins(findings) if findings else {}
    return whole


def print_table(results: list[Figures]) -> None:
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
    _print(
        ["", *(each.policy for each in results)],
        ([label, *map(cell, results)] for label, cell in rows.items()),
    )
    for each in results:
        if each.teams:
            _print(
                [f"team, {each.policy}", *_TEAM_COLUMNS],
                (
                    [_printable(team) or "(none)", *(cell(work) for cell in _TEAM_COLUMNS.values())]
                    for team, work in each.teams.items()
                ),
            )


def _print(header: list[str], rows: Iterable[list[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(header[0], box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=len(header) > 6)
    for name in header[1:]:
        table.add_column(name, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:  # a file has no edge to fold at
        console.width = 200
    console.print(table)


def skipped_lines(results: list[Figures]) -> list[str]:
    """One line for each reason, with a count for each policy where they differ."""
    reasons = list(dict.fromkeys(reason for each in results for reason in each.skipped_by_reason))
    lines = []
    for reason in reasons[:_MOST_REASONS]:
        counts = [f"{each.skipped_by_reason.get(reason, 0):,}" for each in results]
        lines.append(f"Skipped {counts[0] if len(set(counts)) == 1 else ' / '.join(counts)}: {reason}")
    if len(reasons) > _MOST_REASONS:
        lines.append(f"--json has {len(reasons) - _MOST_REASONS} more reasons.")
    return lines


def write_schedule(path: Path, trace: Trace, outcome: Outcome, teams: Sequence[str]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        header = ["job_id", "submit", "start", "end", "nodes", "cores", "gpus", "finished", "gpu_share"]
        writer.writerow(header + ["team"] * bool(teams))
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
                f"{outcome.held(index)[1] / outcome.gpus[index]:g}" if outcome.gpus[index] else 0,
                *([_as_text(teams[index])] if teams else []),
            )
            for index, job, _ in served(trace, outcome)
        )


def _printable(text: str) -> str:
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def _seconds(time: float) -> float:
    return whole if (whole := int(time)) == time else time


def _as_text(name: int | str) -> int | str:
    """An id that neither a spreadsheet nor a terminal will act on."""
    if isinstance(name, int):
        return name
    name = _printable(name)
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name

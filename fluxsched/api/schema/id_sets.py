"""Sets of jobs as idsets. Their ids are too large for bitmaps, so they are kept as (first, last) runs."""

from fluxsched.formats.idset import format_runs, parse_runs

MAX_ID = 2**53 - 1

Runs = list[tuple[int, int]]


def parse_ids(text: str) -> Runs:
    return parse_runs(text, MAX_ID)


def idset_of_runs(runs: Runs) -> str:
    """They may overlap, and come in any order."""
    merged: Runs = []
    for first, last in sorted(runs):
        if merged and merged[-1][1] >= first - 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return format_runs(merged)

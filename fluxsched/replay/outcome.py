"""What became of a trace's jobs: under a policy, or on the real machine."""

import math
from array import array
from collections import Counter
from collections.abc import Iterator

from fluxsched.formats.resource_set import Entry, read_entries
from fluxsched.replay.machines import totals
from fluxsched.replay.trace import Job, Recorded, Trace

Window = tuple[float, float]
"""The time that a plot shows placements for."""

NO_WINDOW = (math.inf, -math.inf)
REAL = "real"  # the name of what really happened, beside the policies' names


class Outcome:
    """Jobs go by their index in the trace. The columns are arrays, to be small."""

    def __init__(self, trace: Trace) -> None:
        count = len(trace.jobs)
        self.submit = array("d", (job.submit for job in trace.jobs))  # later if an earlier run held it back
        self.start = array("d", [math.nan]) * count  # its first; NaN: never
        self.end = self.start[:]
        self.worked = array("d", [0]) * count  # seconds
        self.nodes = array("q", [0]) * count
        self.cores = self.nodes[:]
        self.gpus = self.nodes[:]
        self.shares: dict[int, tuple[float, float]] = {}  # cores and GPUs, where it held only parts of them
        self.breaks: dict[int, list[tuple[float, float]]] = {}  # when it was paused or hibernated
        self.evicted: set[int] = set()
        self.denied: dict[int, str] = {}
        self.unserved: Counter[str] = Counter()
        self.preemptions = {"cancel": 0, "pause": 0, "hibernate": 0}
        self.lost_core_seconds = self.lost_gpu_seconds = 0.0
        self.shown: list[tuple[int, float, float, list[Entry]]] = []  # the runs that touch the window

    def held(self, index: int) -> tuple[float, float]:
        """Cores and GPUs."""
        return self.shares.get(index) or (self.cores[index], self.gpus[index])


def served(trace: Trace, outcome: Outcome) -> Iterator[tuple[int, Job, float]]:
    """Index, job and wait of each job that started. Time spent paused or hibernated is waiting too."""
    breaks = outcome.breaks
    for index, (job, start) in enumerate(zip(trace.jobs, outcome.start, strict=True)):
        if not math.isnan(start):
            wait = start - outcome.submit[index]
            if index in breaks:
                wait += sum(until - since for since, until in breaks[index])
            yield index, job, wait


def real_outcome(trace: Trace, recorded: Recorded, window: Window) -> Outcome:
    outcome = Outcome(trace)
    for index, job in enumerate(trace.jobs):
        if job.started is not None and job.leaves is None:
            start, end = job.started, job.started + job.run
            entries = read_entries(recorded.held[job.name])
            outcome.start[index], outcome.end[index], outcome.worked[index] = start, end, job.run
            outcome.nodes[index], outcome.cores[index], outcome.gpus[index] = totals(entries)
            if start < window[1] and end > window[0]:
                outcome.shown.append((index, start, end, entries))
    return outcome

"""A workload, whatever file it came from, and the filter that every reader applies."""

import math
import re
from collections import Counter
from collections.abc import Hashable
from functools import lru_cache
from operator import attrgetter

from msgspec import Struct, field
from msgspec.structs import replace

from fluxsched.core.model.events import Event, Inventory, Reserve
from fluxsched.core.model.settings import Settings
from fluxsched.formats.errors import FormatError, counted
from fluxsched.formats.jobspec import MAX_DURATION, parse_jobspec
from fluxsched.formats.jobspec_builder import build_resources
from fluxsched.formats.request import Ask, Preemption, PreemptMode, Request

DEFAULT_PRIORITY = 16
MAX_PRIORITY = 2**32 - 1
NEVER_RAN = "never ran"
GPUS_IN_A_NODE = 8  # where a trace does not say

_DIGITS = re.compile(r"([0-9]+)")


class Job(Struct, gc=False):
    name: int | str  # the trace's own id
    submit: float
    run: float
    ask: Ask
    user: int = 0
    priority: int = DEFAULT_PRIORITY
    started: float | None = None  # on the real machine; only used to guess that machine's size
    save: float | None = None  # seconds that it takes to hibernate


class Trace(Struct):
    kind: str
    jobs: list[Job] = field(default_factory=list)
    events: list[tuple[float, Event]] = field(default_factory=list)  # what happens to the machine
    inventory: Inventory | None = None
    settings: Settings = field(default_factory=Settings)
    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    users: dict[Hashable, int] = field(default_factory=dict)
    cut: int = 0  # runs that were longer than their limits

    def add(
        self,
        name: int | str,
        submit: float,
        run: float,
        limit: float,
        request: Request | None,
        user: Hashable,
        priority: int = DEFAULT_PRIORITY,
        started: float | None = None,
    ) -> None:
        """Add a logged job, or count why not. What the log does not know is negative."""
        if run <= 0:
            self.skipped["no run time"] += 1
        elif request is None:
            self.skipped["no size"] += 1
        elif submit < 0:
            self.skipped["no submit time"] += 1
        elif not (run <= MAX_DURATION and submit <= MAX_DURATION):
            what, value = ("submit time", submit) if run <= MAX_DURATION else ("run time", run)
            raise FormatError(
                f"the {what} is {value:g}, but times are seconds up to {MAX_DURATION:.0e}; "
                "a table's milliseconds are read with --columns FIELD=COLUMN:ms"
            )
        else:
            if not 0 < limit <= MAX_DURATION:
                limit = run
            elif run > limit:
                run = limit
                self.cut += 1
            self.jobs.append(Job(name, submit, run, Ask(request, limit), self.user(user), priority, started))

    def user(self, name: Hashable) -> int:
        return self.users.setdefault(name, len(self.users))

    def note_unfinished(self, count: int) -> None:
        if count:
            self.notes.append(f"Still running, and replayed with the time so far: {counted(count, 'job')}.")

    def sort(self) -> None:
        """By time and then by id, so that the order of a file's rows does not matter."""
        if all(type(job.name) is int for job in self.jobs):
            self.jobs.sort(key=attrgetter("name"))
        else:
            self.jobs.sort(key=_natural_order)
        self.jobs.sort(key=attrgetter("submit"))
        self.events.sort(key=lambda timed: timed[0])

    def scale(self, load: float) -> None:
        """Let jobs arrive `load` times as fast. The machine's events keep their place among them."""
        first = self.jobs[0].submit
        if (self.jobs[-1].submit - first) / load > MAX_DURATION:
            raise FormatError(f"--load {load:g} stretches the trace past {MAX_DURATION:.0e} seconds")

        def scaled(time: float) -> float:
            return first + (time - first) / load

        for job in self.jobs:
            job.submit = scaled(job.submit)
        self.events = [(scaled(time), event) for time, event in self.events]
        for _, event in self.events:
            if isinstance(event, Reserve):
                event.start, event.end = scaled(event.start), scaled(event.start) + event.end - event.start

    def preempt(self, mode: PreemptMode) -> None:
        """Let every job give way to higher priorities in this manner."""
        at_once = Preemption(0.0, mode)
        for job in self.jobs:
            own = job.ask.preemption
            job.ask = replace(job.ask, preemption=replace(own, mode=mode) if own else at_once)


def _natural_order(job: Job) -> str:
    return _DIGITS.sub(lambda digits: digits[0].zfill(24), str(job.name))


def job_name(text: str) -> int | str:
    """An id as a number where that loses nothing: numbers are smaller, and quicker to sort."""
    return int(text) if text.isascii() and text.isdigit() and text[0] != "0" and len(text) < 30 else text


@lru_cache(maxsize=2**16)
def request_for(nodes: int, cores: int, gpus: int) -> Request | None:
    """The request for these totals, of which any may be unknown (not positive). Nodes alone are whole.

    A log does not say how uneven totals were divided, so the request is one that fits where the job ran.
    """
    nodes, cores, gpus = max(nodes, 0), max(cores, 0), max(gpus, 0)
    if nodes and not cores and not gpus:
        resources = build_resources(nodes, exclusive=True)
    elif nodes and not gpus % nodes and (gpus or not cores % nodes):
        resources = build_resources(nodes, cores=cores // nodes or 1, gpus=gpus // nodes)
    elif gpus:
        slots = math.gcd(cores, gpus) if 0 < cores < gpus else gpus
        if nodes or gpus // slots > GPUS_IN_A_NODE:
            slots = gpus
        resources = build_resources(slots=slots, cores=cores // slots or 1, gpus=gpus // slots)
    elif cores:
        resources = build_resources(slots=cores)
    else:
        return None
    return parse_jobspec({"resources": resources}).request

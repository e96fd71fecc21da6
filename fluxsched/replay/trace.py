"""A workload, whatever file it came from, and the filter that every reader applies."""

import math
import re
from collections import Counter
from collections.abc import Hashable
from functools import lru_cache
from operator import attrgetter
from typing import Any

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
UNFINISHED = "Still running, and replayed with the time so far"
CUT = "Ran past the time limit, and cut to it"  # many of them are the sign of limits in another unit
GPUS_IN_A_NODE = 8  # where a trace does not say

_DAY = 86400.0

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
    after: "Job | None" = None  # an earlier run of the same job, which has to end first
    team: str = ""


class Trace(Struct):
    kind: str
    jobs: list[Job] = field(default_factory=list)
    events: list[tuple[float, Event]] = field(default_factory=list)  # what happens to the machine
    inventory: Inventory | None = None
    settings: Settings = field(default_factory=Settings)
    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    users: dict[Hashable, int] = field(default_factory=dict)
    remarks: Counter[str] = field(default_factory=Counter)  # notes, and how many jobs each is about

    def add(
        self,
        name: int | str,
        submit: float,
        run: float,
        limit: float,
        request: Request | None,
        user: Hashable,
        priority: int = DEFAULT_PRIORITY,
        started: float = -1.0,
        eligible: float = -1.0,
        team: str = "",
    ) -> Job | None:
        """Add a logged job, or count why not. What the log does not know is negative.

        A job arrives when it became `eligible`: until then a dependency or a hold kept it from the scheduler.
        """
        if started >= 0 and _is_unset(started, submit):
            self.skipped[NEVER_RAN] += 1
        elif run <= 0:
            self.skipped["no run time"] += 1
        elif request is None:
            self.skipped["no size"] += 1
        elif submit < 0 or (started > 1e9 and _is_unset(submit, started)):
            self.skipped["no submit time"] += 1
        elif not (run <= MAX_DURATION and submit <= MAX_DURATION and eligible <= MAX_DURATION):
            what, value = ("submit time", max(submit, eligible)) if run <= MAX_DURATION else ("run time", run)
            raise FormatError(
                f"the {what} is {value:g}, but times are seconds up to {MAX_DURATION:.0e}; "
                "a table's milliseconds are read with --columns FIELD=COLUMN:ms"
            )
        else:
            if not 0 < limit <= MAX_DURATION:
                limit = run
                self.remarks["No time limit, so the scheduler is told the exact run time"] += 1
            elif run > limit:
                run = limit
                self.remarks[CUT] += 1
            if eligible > submit:
                if eligible >= submit + 1:
                    self.remarks["Held back at first, so they arrive when they became eligible"] += 1
                submit = min(eligible, started) if started >= submit else eligible
            began = None if started < 0 else started
            job = Job(name, submit, run, Ask(request, limit), self.user(user), priority, began, team=team)
            self.jobs.append(job)
            return job
        return None

    def user(self, name: Hashable) -> int:
        return self.users.setdefault(name, len(self.users))

    def leave_out(self, what: str, jobs: int = 1) -> None:
        self.remarks[f"Replayed without {what}"] += jobs

    def close_notes(self) -> None:
        self.notes += [f"{text}: {counted(jobs, 'job')}." for text, jobs in (+self.remarks).items()]
        self.remarks.clear()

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


def _is_unset(time: float, earlier: float) -> bool:
    """Logs write 0 for a time that never came. As a date, that is the first day of 1970 in some zone."""
    return time < earlier and (time == 0 or time < _DAY < 365 * _DAY < earlier)


def _natural_order(job: Job) -> str:
    return _DIGITS.sub(lambda digits: digits[0].zfill(24), str(job.name))


def job_name(text: str) -> int | str:
    """An id as a number where that loses nothing: numbers are smaller, and quicker to sort."""
    return int(text) if text.isascii() and text.isdigit() and text[0] != "0" and len(text) < 30 else text


@lru_cache(maxsize=2**16)
def request_for(
    nodes: int,
    cores: int,
    gpus: int,
    *,
    workers: int = 0,
    memory: int = 0,
    gpu_share: float = 1.0,
    models: tuple[str, ...] = (),
) -> Request | None:
    """The request for these totals, of which any may be unknown (not positive). Nodes alone are whole.

    A log does not say how uneven totals were divided, so the request is one that fits where the job ran.
    `workers` are equal parts, each on one node. `memory` is in MiB. Any of the GPU `models` will do.
    """
    nodes, cores, gpus = max(nodes, 0), max(cores, 0), max(gpus, 0)
    if not (nodes or cores or gpus):
        return None
    whole = not cores and not gpus
    if workers > 0 and not (cores % workers or gpus % workers):
        nodes, slots = 0 if not nodes or workers % nodes else nodes, workers
    elif nodes and not gpus % nodes and (gpus or not cores % nodes):
        slots = nodes
    else:
        slots = math.gcd(cores, gpus) if 0 < cores < gpus else gpus or cores
        if gpus and (nodes or gpus // slots > GPUS_IN_A_NODE):
            slots = gpus
        nodes = 0
    resources = build_resources(
        nodes, slots, cores // slots or 1, gpus // slots, max(memory, 0) // slots, whole and bool(nodes)
    )
    system: dict[str, Any] = {"sched": {"gpu_share": gpu_share}} if gpus and gpu_share < 1 else {}
    if models:
        system["constraints"] = {"or": [{"properties": [model]} for model in models]}
    return parse_jobspec({"resources": resources, "attributes": {"system": system}}).request

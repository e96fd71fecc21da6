"""A workload, whatever file it came from, and the filter that every reader applies."""

import re
from collections import Counter
from operator import attrgetter
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from fluxsched.core import Event, Inventory, Settings, events
from fluxsched.formats.errors import FormatError, counted
from fluxsched.formats.jobspec import MAX_DURATION
from fluxsched.formats.request import Ask, Preemption, PreemptMode, Request
from fluxsched.formats.resource_set import RLite

DEFAULT_PRIORITY = 16
MAX_PRIORITY = 2**32 - 1
NEVER_RAN = "never ran"
UNFINISHED = "Still running, and replayed with the time so far"
CUT = "Ran past the time limit, and cut to it"  # many of them are the sign of limits in another unit

_DAY = 86400.0

_DIGITS = re.compile(r"([0-9]+)")


class Job(Struct, gc=False):
    name: int | str  # the trace's own id
    submit: float
    run: float
    ask: Ask
    user: int = 0
    priority: int = DEFAULT_PRIORITY
    started: float | None = None  # on the real machine
    save: float | None = None  # seconds that it takes to hibernate
    after: "Job | None" = None  # an earlier run of the same job, which has to end first
    queued: float | None = None  # the time that gives its place in line, where that is before it arrives
    # A bystander has no wait to measure, but is in the others' way until this time: it was already running
    # when the trace began, or never started.
    leaves: float | None = None


class Reprioritize(Struct, gc=False):
    job: Job
    priority: int  # 0 holds it back


class StopQueues(Struct):
    names: frozenset[str]  # all that are now stopped


TraceEvent = Event | Reprioritize | StopQueues


class Recorded(Struct):
    """What a shadow saw the site's own scheduler do."""

    inventory: Inventory
    tables: dict[str, Any]  # of Flux's configuration
    held: dict[int | str, list[RLite]] = field(default_factory=dict)  # by the job's name
    estimate_errors: list[float] = field(default_factory=list)  # the real start minus the first estimate
    unreadable: list[tuple[int | str, str]] = field(default_factory=list)  # jobs that it took, and our reason


class Trace(Struct):
    kind: str
    jobs: list[Job] = field(default_factory=list)
    events: list[tuple[float, TraceEvent]] = field(default_factory=list)
    inventory: Inventory | None = None
    settings: Settings = field(default_factory=Settings)
    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    users: dict[str, int] = field(default_factory=dict)  # by name; empty where jobs have a host's user ids
    recorded: Recorded | None = None
    load: float = 1.0  # how many times as fast as in the log its jobs arrive
    requeue: bool = False  # whether a job that preemption cancels starts over
    remarks: Counter[str] = field(default_factory=Counter)  # notes, and how many jobs each is about

    def add(
        self,
        name: int | str,
        submit: float,
        run: float,
        limit: float,
        request: Request | None,
        user: str,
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
            job = Job(name, submit, run, Ask(request, limit, bank=team), self.user(user), priority, began)
            self.jobs.append(job)
            return job
        return None

    def user(self, name: str) -> int:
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
        self.load *= load
        if (self.jobs[-1].submit - first) / load > MAX_DURATION:
            raise FormatError(f"--load {load:g} stretches the trace past {MAX_DURATION:.0e} seconds")

        def scaled(time: float) -> float:
            return first + (time - first) / load

        for job in self.jobs:
            job.submit = scaled(job.submit)
            job.queued = None if job.queued is None else scaled(job.queued)
            job.leaves = None if job.leaves is None else scaled(job.leaves)
        self.events = [(scaled(time), event) for time, event in self.events]
        for _, event in self.events:
            if isinstance(event, events.Reserve):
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

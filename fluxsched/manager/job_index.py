"""The manager's active jobs, with their indexes and timers, and what has changed since it was last stored."""

import heapq
import math
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Raw, Struct, field
from sortedcontainers import SortedDict

from fluxsched.api.schema.messages import FINISHED, Job
from fluxsched.importers.ranks import Roster
from fluxsched.manager.arrays import Array
from fluxsched.manager.job import GangKey, StoredJob
from fluxsched.manager.targets import Marked


class Template(Struct):
    """A role that has been scaled: what a new member is a copy of."""

    jobspec: Raw
    priority: int
    tied: bool = False  # it was scaled with `tie`
    end_together: bool = False
    t_emptied: float | None = None  # when its role was scaled to zero


class Saved(Struct):
    """All that a start needs. A Changes names a part of it by a field, and by a key where that is a dict."""

    jobs: list[StoredJob] = field(default_factory=list)
    next_id: int = 1
    arrays: list[Array] = field(default_factory=list)
    roster: Roster = field(default_factory=Roster)
    drained: dict[str, Marked] = field(default_factory=dict)  # by "=" and the reason
    shrunk: Marked = field(default_factory=Marked)
    templates: dict[str, dict[str, Template]] = field(default_factory=dict)  # by "user/gang", then by role


class Changes(Struct):
    """What one commit writes. A part that is None is deleted."""

    jobs: dict[int, StoredJob] = field(default_factory=dict)
    parts: dict[tuple[str, str], Any] = field(default_factory=dict)
    arrays: dict[int, Array] = field(default_factory=dict)
    programs: dict[int, bytes] = field(default_factory=dict)  # by the id of a job, or an array's first

    def __bool__(self) -> bool:
        return bool(self.jobs or self.parts or self.arrays)


def due(job: StoredJob) -> float | None:
    record = job.record
    if record.notice:
        return record.notice.deadline
    if job.unclaimed:
        return job.launch_by
    if record.expiration is not None and job.laps < job.terms.laps:
        return record.expiration - job.terms.lap_lead
    return record.expiration


class JobIndex:
    def __init__(self) -> None:
        self.jobs: dict[int, StoredJob] = {}
        self.by_user: dict[int, dict[int, StoredJob]] = {}
        self.by_gang: dict[GangKey, dict[int, StoredJob]] = {}
        self.running: dict[int, StoredJob] = {}  # all that hold resources
        self.arrays: SortedDict[int, Array] = SortedDict()  # by their first ids
        self.ended_arrays: dict[int, Array] = {}  # since the last commit
        self.changes = Changes()
        self.unsaved_keys: dict[tuple[int, str], StoredJob] = {}
        self.touched: dict[int, StoredJob] = {}  # since the scheduler was last brought up to date
        self.observer: Callable[[Job], None] = lambda record: None
        self._timers: list[tuple[float, int]] = []

    def add(self, job: StoredJob) -> None:
        record = job.record
        self.jobs[record.id] = self.by_user.setdefault(record.user, {})[record.id] = job
        if record.gang:
            self.by_gang.setdefault(job.gang, {})[record.id] = job

    def members(self, gang: GangKey) -> list[StoredJob]:
        return list(self.by_gang.get(gang, {}).values())

    def array_of(self, job_id: int) -> Array | None:
        if not self.arrays or not (after := self.arrays.bisect_right(job_id)):
            return None
        _, array = self.arrays.peekitem(after - 1)
        return array if job_id <= array.last else None

    def changed(self, job: StoredJob) -> None:
        """Every change to a job ends with this call."""
        record = job.record
        self.changes.jobs[record.id] = self.touched[record.id] = job
        if record.state in FINISHED:
            del self.jobs[record.id]
            _discard(self.by_user, record.user, record.id)
            if record.gang:
                _discard(self.by_gang, job.gang, record.id)
        else:
            self.set_timer(job)
        self.observer(record)

    def set_timer(self, job: StoredJob) -> None:
        if (when := due(job)) is None:
            return
        if len(self._timers) > 2 * len(self.jobs) + 1000:  # most of them are outdated
            self._timers = sorted((at, job_id) for job_id, each in self.jobs.items() if (at := due(each)))
        heapq.heappush(self._timers, (when, job.record.id))

    @property
    def wake_at(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def overdue(self, now: float) -> Iterator[StoredJob]:
        while self._timers and self._timers[0][0] <= now:
            when, job_id = heapq.heappop(self._timers)
            if (job := self.jobs.get(job_id)) and due(job) == when:
                yield job

    def take_changes(self) -> Changes:
        changes, self.changes = self.changes, Changes()
        self.unsaved_keys.clear()
        self.ended_arrays.clear()
        return changes


def _discard(index: dict[Any, dict[int, StoredJob]], key: object, job_id: int) -> None:
    del index[key][job_id]
    if not index[key]:
        del index[key]

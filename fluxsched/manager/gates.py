"""Jobs that wait for other jobs. Nothing here is stored: it is judged from how those jobs stand.

A `Watch` is one dependency under observation. It counts down the ends that must come before its verdict can
change, and only then is it judged again. The jobs of one submission share a `Gate`, with a watch for each
of their dependencies.
"""

import heapq
import math
from collections.abc import Callable, Iterable
from itertools import count

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.api.schema.messages import Job
from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.manager.arrays import Array
from fluxsched.manager.dependencies import BEGIN_TIME, Dependency, describe
from fluxsched.manager.job import StoredJob
from fluxsched.manager.lookup import MAX_NAMED, Lookup, Selection, Tally, no_such_job

MET = ""  # a verdict is this, or why the dependency can no longer be met, or None while it is open

_FEW = 16  # ids in a row that are watched one by one. More are watched by their array, or by blocks of ids
_BLOCK = 256

Key = tuple[str, int]


class Watch(Struct, eq=False):
    dependency: Dependency
    decided: Callable[[str], None]
    countdown: int = 0
    keys: list[Key] = field(default_factory=list)


def _keys(selection: Selection) -> list[Key]:
    """They may take in other jobs too, whose ends only bring a judgement forward."""
    keys: set[Key] = set()
    for span in selection.plain:
        if len(span) <= _FEW:
            keys.update(("job", job_id) for job_id in span)
        else:
            keys.update(("block", block) for block in range(span[0] // _BLOCK, span[-1] // _BLOCK + 1))
    for array, offsets in selection.tasks:
        few = len(offsets) <= _FEW
        keys.update(
            [("job", array.first + offset) for offset in offsets] if few else [("array", array.first)]
        )
    return list(keys)


def _keys_of(job: StoredJob) -> tuple[Key, Key]:
    return ("job", job.record.id), ("array", job.array) if job.array else ("block", job.record.id // _BLOCK)


def how_it_ended(record: Job) -> str:
    if record.cause == "failed":
        return "failed" + (f" with exit code {record.exit_code}" if record.exit_code else "")
    if record.cause == "timeout":
        return "reached its time limit"
    return "succeeded" if record.state == "done" and not record.cause else f"was {record.state}"


class Watches:
    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._by_key: dict[Key, dict[Watch, None]] = {}
        self._timers: list[tuple[float, int, Watch]] = []
        self._order = count()
        self.due: dict[Watch, None] = {}

    def check(self, dependencies: Iterable[Dependency]) -> None:
        """Refuse those on jobs that do not exist, and too many."""
        named = 0
        for dependency in dependencies:
            selection = self._lookup.select(list(dependency.runs))
            if (named := named + sum(map(len, selection.plain)) + len(selection.tasks)) > MAX_NAMED:
                raise ApiError(Code.INVALID_PARAMS, f"a request may depend on at most {MAX_NAMED} jobs")
            if (unknown := self._lookup.tally(selection).unknown) is not None:
                raise no_such_job(unknown)

    def judge(self, watch: Watch, now: float) -> str | None:
        """A watch that stays open is observed from now on."""
        dependency = watch.dependency
        if dependency.scheme == BEGIN_TIME:
            if dependency.begin <= now:
                return MET
            watch.countdown = 1
            heapq.heappush(self._timers, (dependency.begin, next(self._order), watch))
            return None
        selection = self._lookup.select(list(dependency.runs))
        tally = self._lookup.tally(selection)
        watch.countdown = tally.progress.waiting if dependency.scheme == "after" else tally.active
        if (verdict := self._verdict(dependency, tally, watch.countdown)) is None and not watch.keys:
            watch.keys = _keys(selection)
            for key in watch.keys:
                self._by_key.setdefault(key, {})[watch] = None
        return verdict

    def _verdict(self, dependency: Dependency, tally: Tally, awaited: int) -> str | None:
        """A job that has been pruned did what was asked of it, or its dependents would have ended then."""
        scheme = dependency.scheme
        if scheme == "afterok" and tally.failures:
            culprit = self._lookup.find(first := min(tally.failures))
            what = f"job {first} {how_it_ended(culprit.record) if culprit else 'failed'}"
        elif scheme == "after" and tally.unstarted:
            what = f"{'it' if dependency.is_on_one else 'one of them'} ended without starting"
        elif awaited:
            return None
        elif scheme == "afternotok" and not tally.failures and tally.unknown is None:
            what = f"{'it' if dependency.is_on_one else 'all of them'} succeeded"
        else:
            return MET
        return f"it waited for {dependency}, but {what}"

    def forget(self, watch: Watch) -> None:
        self.due.pop(watch, None)
        for key in watch.keys:
            del self._by_key[key][watch]
            if not self._by_key[key]:
                del self._by_key[key]
        watch.keys, watch.countdown = [], 0

    def started(self, job: StoredJob) -> None:
        for key in _keys_of(job) if self._by_key else ():
            watches = self._by_key.get(key, ())
            self._count([each for each in watches if each.dependency.scheme == "after"], 1, failed=False)

    def ended(self, job: StoredJob, failed: bool) -> None:
        for key in _keys_of(job) if self._by_key else ():
            self._count(self._by_key.get(key, ()), 1, failed)

    def dropped(self, array: Array, offsets: BitMap) -> None:
        self._count(self._by_key.get(("array", array.first), ()), len(offsets), failed=True)
        for offset in offsets if self._by_key else ():
            if watches := self._by_key.get(("job", array.first + offset)):
                self._count(watches, 1, failed=True)

    def _count(self, watches: Iterable[Watch], ends: int, failed: bool) -> None:
        for watch in watches:
            watch.countdown -= ends
            if watch.countdown <= 0 or (failed and watch.dependency.scheme in ("afterok", "after")):
                self.due[watch] = None

    @property
    def wake_at(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def tick(self, now: float) -> None:
        while self.wake_at <= now:
            if (watch := heapq.heappop(self._timers)[2]).countdown:
                self.due[watch] = None

    def settle(self, now: float) -> None:
        while self.due:
            watch, _ = self.due.popitem()
            if (verdict := self.judge(watch, now)) is not None:
                self.forget(watch)
                watch.decided(verdict)


class Gate:
    """`members` are jobs by their ids, and an array's model by its first id negated."""

    __slots__ = ("_decided", "_watches", "members", "open", "reason", "verdict")

    def __init__(self, watches: Watches, decided: Callable[["Gate"], None]) -> None:
        self._watches, self._decided = watches, decided
        self.members: dict[int, StoredJob] = {}
        self.open: dict[Dependency, Watch] = {}
        self.reason = ""
        self.verdict: str | None = None

    def set_up(self, dependencies: tuple[Dependency, ...], now: float) -> None:
        """If that gives a verdict at once, `decided` is not called."""
        for dependency in dependencies:
            watch = Watch(dependency, lambda verdict, on=dependency: self._heard(on, verdict))  # type: ignore[misc]
            if (verdict := self._watches.judge(watch, now)) is None:
                self.open[dependency] = watch
            elif verdict != MET:
                return self.close(verdict)
        self.reason = describe(tuple(self.open))
        self.verdict = None if self.open else MET

    def _heard(self, dependency: Dependency, verdict: str) -> None:
        del self.open[dependency]
        if verdict != MET or not self.open:
            self.close(verdict)
            self._decided(self)

    def close(self, verdict: str) -> None:
        self.verdict = verdict
        while self.open:
            self._watches.forget(self.open.popitem()[1])

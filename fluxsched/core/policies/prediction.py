"""What past jobs say about the next: how long it will run, and how much sooner than planned it will start."""

import math
from collections import deque
from collections.abc import Iterable

from fluxsched.core.model.orders import QueuedJob

_NO_LIMIT = 86400.0  # what a job without a time limit is taken to ask for
_SHORTEST = 10.0  # shorter times are noise
_EARLY_FAILURES = 0.05  # the share of a new user's jobs that is expected to end at once
_MEMORY = 0.75  # what each newer job leaves of an older one's weight
_MOST_HISTORIES = 8192
_ANY = 0
_LEAST_STARTS, _MOST_STARTS = 8, 50
_MOST_TOLD = 4096

_Key = tuple[int, float, int]  # a user, with any or one time limit, and any or one width


class RunTimePredictor:
    """A harmonic mean over the last jobs of the same user.

    Slowdown divides a wait by the run time, so a one in ten chance that a job ends within seconds matters
    more than whether it otherwise takes one hour or two.
    """

    def __init__(self, state: Iterable[list[float]] = ()) -> None:
        """`state` is what `state()` gave."""
        # Least recent first: the jobs' weights, and the weighted sum of one over their run times.
        self._histories: dict[_Key, tuple[float, float]] = {
            (int(user), limit, int(size)): (weight, rates) for user, limit, size, weight, rates in state
        }

    def predict(self, job: QueuedJob) -> float:
        """Seconds. Each closer history refines the guess so far, which counts as one more job in it."""
        limit = bounded_limit(job)
        rate = _EARLY_FAILURES / _SHORTEST + (1 - _EARLY_FAILURES) / limit
        for key in _keys(job):
            if history := self._histories.get(key):
                rate = (history[1] + rate) / (history[0] + 1)
        return min(1 / rate, limit)

    def observe(self, job: QueuedJob, ran: float) -> None:
        histories, rate = self._histories, 1 / max(ran, _SHORTEST)
        for key in _keys(job):
            weight, rates = histories.pop(key, (0.0, 0.0))
            histories[key] = weight * _MEMORY + 1, rates * _MEMORY + rate
        if len(histories) > _MOST_HISTORIES:
            self._histories = dict(list(histories.items())[_MOST_HISTORIES // 4 :])

    def state(self) -> list[list[float]]:
        """Plain JSON data of a bounded size."""
        return [[*key, *history] for key, history in self._histories.items()]


class StartPredictor:
    """An estimate lets every job run to its limit. This learns what share of such a wait is usual here.

    No decision depends on it, so whoever reports estimates keeps one.
    """

    def __init__(self) -> None:
        self._told: dict[int, tuple[float, float]] = {}  # when each job had its first estimate, and that
        self._shares: deque[float] = deque(maxlen=_MOST_STARTS)

    def told(self, job_id: int, now: float, estimate: float) -> None:
        if estimate >= now + 1 and job_id not in self._told:
            self._told[job_id] = now, estimate
            if len(self._told) > _MOST_TOLD:  # the oldest were probably cancelled
                self._told = dict(list(self._told.items())[_MOST_TOLD // 4 :])

    def started(self, job_id: int, now: float) -> None:
        if first := self._told.pop(job_id, None):
            self._shares.append(max(now - first[0], 0.0) / (first[1] - first[0]))

    def likely(self, now: float, estimate: float) -> float | None:
        """None until enough jobs have started, and where jobs start no sooner than they are told."""
        if len(self._shares) < _LEAST_STARTS or estimate <= now:
            return None
        share = sorted(self._shares)[len(self._shares) // 2]
        return now + share * (estimate - now) if share < 1 else None


def bounded_limit(job: QueuedJob) -> float:
    return _NO_LIMIT if job.time_limit == math.inf else max(job.time_limit, _SHORTEST)


def width(job: QueuedJob) -> int:
    return max(job.nodes, job.cores, job.gpus, 1)


def _keys(job: QueuedJob) -> tuple[_Key, ...]:
    limit = bounded_limit(job)
    return (job.user, _ANY, _ANY), (job.user, limit, _ANY), (job.user, limit, width(job))

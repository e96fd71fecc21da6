"""Predicts a job's run time from the last jobs of its user.

The prediction is a harmonic mean. Slowdown divides a wait by the run time, so a one in ten chance that a
job ends within seconds matters more than whether it otherwise takes one hour or two.
"""

import math
from collections.abc import Iterable

from fluxsched.core.model.orders import QueuedJob

_NO_LIMIT = 86400.0  # what a job without a time limit is taken to ask for
_SHORTEST = 10.0  # shorter times are noise
_EARLY_FAILURES = 0.05  # the share of a new user's jobs that is expected to end at once
_MEMORY = 0.75  # what each newer job leaves of an older one's weight
_MOST_HISTORIES = 8192
_ANY = 0

_Key = tuple[int, float, int]  # a user, with any or one time limit, and any or one width


class RunTimePredictor:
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


def bounded_limit(job: QueuedJob) -> float:
    return _NO_LIMIT if job.time_limit == math.inf else max(job.time_limit, _SHORTEST)


def width(job: QueuedJob) -> int:
    return max(job.nodes, job.cores, job.gpus, 1)


def _keys(job: QueuedJob) -> tuple[_Key, ...]:
    limit = bounded_limit(job)
    return (job.user, _ANY, _ANY), (job.user, limit, _ANY), (job.user, limit, width(job))

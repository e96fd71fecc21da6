"""The order of the `swift` policy: short and narrow jobs first, until a job has waited too long.

A young job has no reservation, so a wide one seldom starts before it is overdue. Hence the age limit
is lower for wide jobs, which then still have to wait for the machine to drain, and very low for
brief jobs, for which any wait is many times their run. It also follows the longest wait so far, so that
a machine on which nobody waits long does not start to keep jobs waiting for days.
"""

import math
from typing import Any

from fluxsched.core.model.orders import QueuedJob
from fluxsched.core.pending.queue_entry import URGENT, QueueEntry
from fluxsched.core.policies.policy import Policy

_DAY = 86400.0
_LEAST_PATIENCE = 4 * 3600.0  # patience is the age limit of the narrowest job
_MOST_PATIENCE = 2 * _DAY
_WIDEST_SHARE = 0.25  # of the patience
_BRIEF = 900.0
_BRIEF_AGE_LIMIT = 600.0
_NO_LIMIT = _DAY  # what a job without a time limit is taken to ask for
_SHORTEST = 10.0  # shorter times are noise
_ANY_LIMIT = 0.0
_MOST_HABITS = 8192


class Swift(Policy):
    learns = True

    def __init__(self) -> None:
        self._widest = [1, 1, 1]  # nodes, cores, GPUs
        self._clock = 0.0  # the latest submission
        self._longest_wait = 0.0
        # By user and time limit, least recent first: the logarithm of the share of the limit that is used.
        self._habits: dict[tuple[int, float], float] = {}

    def protects(self, head: QueueEntry, entry: QueueEntry) -> bool:
        return head.tier <= URGENT or head.priority > entry.priority

    def rank(self, job: QueuedJob) -> float:
        """The job's rank within its priority, fixed at submission: lower goes first.

        It is the logarithm of width times time limit times predicted run time.
        """
        limit = _limit(job)
        used = self._habits.get((job.user, limit))
        if used is None:
            used = self._habits.get((job.user, _ANY_LIMIT), 0.0)
        return math.log(max(job.nodes, job.cores, job.gpus, 1) * limit * limit) + used

    def age_limit(self, job: QueuedJob) -> float:
        """Seconds after its submission at which the job is overdue."""
        self._clock = max(self._clock, job.submitted)
        nodes, cores, gpus = self._widest
        if job.nodes > nodes or job.cores > cores or job.gpus > gpus:
            self._widest = [max(nodes, job.nodes), max(cores, job.cores), max(gpus, job.gpus)]
            nodes, cores, gpus = self._widest
        if job.time_limit <= _BRIEF:
            return _BRIEF_AGE_LIMIT
        width = max(job.nodes / nodes, job.cores / cores, job.gpus / gpus)
        patience = min(_LEAST_PATIENCE + self._longest_wait, _MOST_PATIENCE)
        return patience * (1 - width * (1 - _WIDEST_SHARE))

    def observe(self, job: QueuedJob, start: float, now: float) -> None:
        """The job counts as much as all of the user's earlier ones."""
        ran = now - start
        self._longest_wait = max(self._longest_wait, self._clock - job.submitted - ran)
        habits, limit = self._habits, _limit(job)
        used = math.log(max(ran, _SHORTEST) / limit)
        for key in (job.user, limit), (job.user, _ANY_LIMIT):
            habits[key] = (habits.pop(key, used) + used) / 2
        if len(habits) > _MOST_HABITS:
            self._habits = dict(list(habits.items())[_MOST_HABITS // 4 :])

    def state(self) -> dict[str, Any]:
        return {
            "widest": list(self._widest),
            "clock": self._clock,
            "longest_wait": self._longest_wait,
            "habits": [[*key, used] for key, used in self._habits.items()],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._widest, self._clock = list(state["widest"]), state["clock"]
        self._longest_wait = state["longest_wait"]
        self._habits = {(user, limit): used for user, limit, used in state["habits"]}


def _limit(job: QueuedJob) -> float:
    return _NO_LIMIT if job.time_limit == math.inf else max(job.time_limit, _SHORTEST)

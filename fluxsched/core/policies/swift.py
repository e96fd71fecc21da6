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
from fluxsched.core.policies.prediction import RunTimePredictor, bounded_limit, width

_HOUR = 3600.0
_LEAST_PATIENCE = 3 * _HOUR  # patience is the age limit of the narrowest job
_MOST_PATIENCE = 72 * _HOUR
_WIDEST_SHARE = 0.25  # of the patience
_BRIEF = 900.0
_BRIEF_AGE_LIMIT = 300.0


class Swift(Policy):
    learns = True

    def __init__(self) -> None:
        self._widest = [1, 1, 1]  # nodes, cores, GPUs
        self._longest_wait = 0.0
        self._run_times = RunTimePredictor()

    def protects(self, head: QueueEntry, entry: QueueEntry) -> bool:
        return head.tier <= URGENT or head.priority > entry.priority

    def rank(self, job: QueuedJob) -> float:
        """The job's rank within its priority, fixed at submission: lower goes first.

        Width times time limit is what the job may cost the others. A short run counts for far more, since
        its own slowdown is its wait over that run.
        """
        return math.log(width(job) * bounded_limit(job) * self._run_times.predict(job) ** 3)

    def age_limit(self, job: QueuedJob) -> float:
        """Seconds after its submission at which the job is overdue."""
        nodes, cores, gpus = self._widest
        if job.nodes > nodes or job.cores > cores or job.gpus > gpus:
            self._widest = [max(nodes, job.nodes), max(cores, job.cores), max(gpus, job.gpus)]
            nodes, cores, gpus = self._widest
        if job.time_limit <= _BRIEF:
            return _BRIEF_AGE_LIMIT
        share = max(job.nodes / nodes, job.cores / cores, job.gpus / gpus)
        patience = min(_LEAST_PATIENCE + self._longest_wait, _MOST_PATIENCE)
        return patience * (1 - share * (1 - _WIDEST_SHARE))

    def observe(self, job: QueuedJob, start: float, now: float) -> None:
        self._longest_wait = max(self._longest_wait, start - job.submitted)
        self._run_times.observe(job, now - start)

    def state(self) -> dict[str, Any]:
        return {
            "widest": list(self._widest),
            "longest_wait": self._longest_wait,
            "run_times": self._run_times.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._widest, self._longest_wait = list(state["widest"]), state["longest_wait"]
        self._run_times = RunTimePredictor(state.get("run_times", ()))  # a journal of version 1 has none

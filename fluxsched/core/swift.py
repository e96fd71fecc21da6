"""The order of the `swift` policy: small jobs first, until a job has waited too long."""

from typing import Any

from fluxsched.core.orders import QueuedJob

_AGE_LIMIT = 2 * 86400.0
_NO_LIMIT = 86400.0  # what a job without a time limit is ranked as


class Swift:
    def __init__(self, state: dict[str, Any] | None = None) -> None:
        """`state` is what `state()` gave."""

    def __call__(self, job: QueuedJob) -> float:
        """The job's rank within its priority, fixed at submission: lower goes first."""
        return max(job.cores, job.nodes, 1) * min(job.time_limit, _NO_LIMIT)

    def age_limit(self, job: QueuedJob) -> float:
        """Seconds after its submission at which the job is overdue."""
        return _AGE_LIMIT

    def observe(self, job: QueuedJob, ran: float) -> None:
        """The job has ended after running this long."""

    def state(self) -> dict[str, Any]:
        return {}

"""What a policy decides. As it stands this is EASY backfill; each other policy overrides a part."""

from math import inf
from typing import Any

from fluxsched.core.model.orders import QueuedJob
from fluxsched.core.pending.queue_entry import QueueEntry


class Policy:
    backfills = True  # a job may start ahead of an earlier one of its queue, if it delays no planned start
    shortest_first = False  # jobs are tried for that by their time limits, and not in their order
    priority_passes = False  # a job of higher priority goes ahead of older promises
    learns = False  # it has an order of its own: `rank`, `age_limit` and `observe` are called
    reserved_for = "a job ahead of it"  # as in "what is free is reserved for ..."

    def depth(self, plan_depth: int, reservation_depth: int) -> int:
        """How many of a queue's first jobs are promised a start, beside its heads. It gets both settings."""
        return 0

    def protects(self, head: QueueEntry, entry: QueueEntry) -> bool:
        """Whether a later entry must keep from delaying a head of this policy's queue."""
        return True

    def rank(self, job: QueuedJob) -> float:
        """The job's place within its priority, fixed at submission: lower goes first. It only reads."""
        return 0.0

    def age_limit(self, job: QueuedJob) -> float:
        """Seconds after its submission at which the job is overdue, and goes first in its priority."""
        return inf

    def observe(self, job: QueuedJob, start: float, now: float) -> None:
        """The job has ended."""

    def state(self) -> Any:
        """What it has learned, as plain JSON data."""

    def restore(self, state: Any) -> None:
        """Take over what `state` gave, perhaps in an earlier release."""

"""A policy's rule for who may start now. The plain rule is first come, first served."""

from collections.abc import Callable, Iterator, Mapping
from math import inf

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.pending.job_class import QueueEntry, SortKey
from fluxsched.core.pending.pending_jobs import NodePool, PendingJobs
from fluxsched.core.timeline.timeline import Allocation, Timeline
from fluxsched.core.timeline.witness import PlannedStart, Verdict, fit_now


class Policy:
    def __init__(self, timeline: Timeline, queue: PendingJobs) -> None:
        self.timeline = timeline
        self.queue = queue
        self.planned_starts: dict[int, PlannedStart] = {}  # by entry id
        self.wake_at = inf
        self.foresee: Callable[[QueueEntry, NodePool], PlannedStart | None] | None = (
            None  # a head's start by preemption
        )
        self.listens = False  # whether it wants `follow` and `moved`
        self.settled = False  # whether it has itself dealt with every waiting entry

    def admit(self, key: SortKey, pool: NodePool, leading: bool, now: float, budget: Budget) -> Verdict:
        """`leading`: no job ahead can use any of its nodes. May raise OutOfSteps, to be asked again."""
        entry = key[5]
        if leading:
            return fit_now(self.timeline, entry, pool, now)
        reserved_for = entry.shape.reserved_for
        if reserved_for is not None:
            own = self.timeline.calendar.own(now, now + entry.duration, reserved_for)
            return entry.shape.attempt(self.timeline.view, own & pool.usable) or inf
        return 0.0

    def protected(
        self, key: SortKey, pool: NodePool, now: float, lag: float = 0
    ) -> list[PlannedStart] | None:
        """What an entry must not delay if it preempts and starts `lag` late. None: it may not start."""
        return [] if self.queue.leads(key, pool) else None

    def reconcile(self, now: float, budget: Budget) -> Iterator[tuple[SortKey, Fit]]:
        """The policy's own work ahead of the classes'. The caller starts each entry as it is given."""
        return iter(())

    def follow(self, allocation: Allocation, held: bool) -> None:
        """Resources were held or released."""

    def moved(self, entry: QueueEntry, joined: bool) -> None:
        """An entry joined or left the queue."""

    def disturb(self) -> None:
        """Something that the plan counted on is gone: a node, or the end of a job."""

    def forget(self) -> None:
        """Drop what is kept for each pool."""

    def idle(self) -> bool:
        """Whether `reconcile` has nothing to do."""
        return True

    def promises(self) -> dict[int, PlannedStart]:
        return self.planned_starts

    def adopt(self, planned_starts: Mapping[int, PlannedStart]) -> None:
        """Take over the reservations of another planner that had the same entries."""
        self.planned_starts = dict(planned_starts)
        self.listens = self.listens or bool(planned_starts)

"""What the planner asks of the way in which starts are planned: for heads alone, or for many entries."""

from collections.abc import Callable, Iterable, Iterator
from math import inf

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.model.changes import Change
from fluxsched.core.pending.job_class import NodePool
from fluxsched.core.pending.pending_jobs import PendingJobs
from fluxsched.core.pending.queue_entry import QueueEntry, SortKey
from fluxsched.core.policies.queues import Queues
from fluxsched.core.timeline.projection import Projections
from fluxsched.core.timeline.timeline import PlannedStart, Timeline
from fluxsched.core.timeline.witness import Verdict

Foresee = Callable[[QueueEntry, NodePool], PlannedStart | None]
"""When and where a head will start by preempting."""


class Backfill:
    promising = False  # its planned starts are promises, and `reconcile` starts their entries

    def __init__(self, timeline: Timeline, pending: PendingJobs, queues: Queues) -> None:
        self.timeline, self.pending, self.queues = timeline, pending, queues
        self.planned_starts = timeline.planned_starts
        self.projections = Projections(timeline, pending)
        self.foresee: Foresee | None = None
        self.wake_at = inf
        self.settled = False  # whether it has itself dealt with every waiting entry

    def admit(self, key: SortKey, pool: NodePool, leading: bool, now: float, budget: Budget) -> Verdict:
        """`leading`: no job ahead can use any of its nodes. May raise OutOfSteps, to be asked again."""
        raise NotImplementedError

    def protected(self, key: SortKey, pool: NodePool, now: float, lag: float) -> list[PlannedStart] | None:
        """What an entry must not delay if it preempts and starts `lag` late. None: ask after `reconcile`."""
        raise NotImplementedError

    def on_change(self, change: Change) -> None:
        raise NotImplementedError

    def reconcile(self, now: float, budget: Budget) -> Iterator[tuple[QueueEntry, Fit]]:
        """Its own work ahead of the classes'. The caller starts each entry as it is given."""
        return iter(())

    def idle(self) -> bool:
        """Whether `reconcile` has nothing to do."""
        return True

    def promises(self) -> dict[int, PlannedStart]:
        return self.planned_starts

    def adopt(self, planned_starts: Iterable[PlannedStart]) -> None:
        """In place of all that it has."""
        adopted = {each.entry.id: each for each in planned_starts}
        self.planned_starts.clear()
        self.planned_starts.update(adopted)

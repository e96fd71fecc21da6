"""What waits in line, and its place there."""

from math import inf

from msgspec import Struct

from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.job_state import Stateful

# Tiers within a priority. An entry of the first tier goes ahead of every priority.
FIRST_OF_ALL, HURRIED, URGENT, NORMAL = range(4)


class QueueEntry(Stateful):
    """One job, or a gang's members. Its key may change only outside the queue."""

    priority: int
    submitted: float
    duration: float
    shape: Shape
    preempts: bool = True
    tier: int = NORMAL
    rank: float = 0.0
    overdue_at: float = inf  # when it becomes urgent

    def key(self) -> "SortKey":
        """Made anew each time: were it kept here, the cycle would need the garbage collector."""
        precedence = -self.priority if self.tier else -inf
        return SortKey(precedence, self.tier, self.rank, self.submitted, self.id, self)

    def __lt__(self, other: object) -> bool:
        return False  # only a stale key and that of a job which came back with its id get this far


class SortKey(Struct, order=True, gc=False):
    """Never changed once made. Lower goes first."""

    precedence: float  # the priority, negated
    tier: int
    rank: float
    submitted: float
    id: int
    entry: QueueEntry

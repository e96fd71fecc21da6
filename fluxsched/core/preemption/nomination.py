"""The room that an entry waits for once it has displaced others."""

from msgspec import Struct

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import FOREVER, QueueEntry
from fluxsched.core.preemption.pauses import Pauses


class Nomination(Struct):
    entry: QueueEntry
    fit: Fit
    target: Placement
    victims: list[int]
    since: float

    def due(self, pauses: Pauses) -> float:
        """When its victims should have gone."""
        deadlines = [pauses.leaving[job].deadline for job in self.victims if job in pauses.leaving]
        return max([self.since, *(deadline for deadline in deadlines if deadline < FOREVER)])


def holder_of(entry: int) -> int:
    """The id under which a nomination's room is held."""
    return -2 * entry - 1

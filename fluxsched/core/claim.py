"""The room that a group waits for once it has displaced others."""

from msgspec import Struct

from fluxsched.core.lane import FOREVER, Group
from fluxsched.core.matcher import Fit
from fluxsched.core.pauses import Pauses
from fluxsched.core.placement import Placement


class Claim(Struct):
    group: Group
    fit: Fit
    target: Placement
    victims: list[int]
    since: float

    def due(self, pauses: Pauses) -> float:
        """When its victims should have gone."""
        deadlines = [pauses.leaving[job].deadline for job in self.victims if job in pauses.leaving]
        return max([self.since, *(deadline for deadline in deadlines if deadline < FOREVER)])


def holder_of(group: int) -> int:
    """The id under which a claim's room is held."""
    return -2 * group - 1

"""What is held of one resource, against one quota, limit or cap."""

from enum import Enum
from typing import Any

from fluxsched.core.accounts.footprint import Footprint
from fluxsched.core.model.teams import NODES


class Bound(Enum):
    QUOTA = "quota"  # a team's own; preemptible jobs may go beyond it
    SPARE = "spare"  # what no team owns, as a quota for all that have none of the resource
    LIMIT = "limit"  # a team's
    CAP = "cap"  # a user's


class Tally:
    """An amount that adds up."""

    __slots__ = ("amount", "resource")

    def __init__(self, resource: str, amount: int = 0) -> None:
        self.resource = resource
        self.amount = amount

    def add(self, footprint: Footprint, sign: int) -> None:
        self.amount += sign * footprint.amounts.get(self.resource, 0)

    def plus(self, footprint: Footprint) -> int:
        """The amount with this job too; for one that waits, the least that it could be."""
        return self.amount + footprint.amounts.get(self.resource, 0)

    def copy(self) -> "Tally":
        return Tally(self.resource, self.amount)


class NodeTally(Tally):
    """A node counts once, however many of the jobs are on it."""

    __slots__ = ("shared",)

    def __init__(self) -> None:
        super().__init__(NODES)
        self.shared: dict[int, int] = {}  # jobs on each node that none has whole

    def add(self, footprint: Footprint, sign: int) -> None:
        shared = self.shared
        before = len(shared)
        for rank in footprint.placement.shares:
            if jobs := shared.get(rank, 0) + sign:
                shared[rank] = jobs
            else:
                del shared[rank]
        self.amount += sign * len(footprint.placement.whole) + len(shared) - before

    def plus(self, footprint: Footprint) -> int:
        if placement := footprint.placement:
            return self.amount + len(placement.whole) + len(placement.shares.keys() - self.shared.keys())
        sharing = footprint.amounts.get(NODES, 0) - footprint.whole_nodes
        return self.amount + footprint.whole_nodes + max(0, sharing - len(self.shared))

    def copy(self) -> "NodeTally":
        twin = NodeTally()
        twin.amount, twin.shared = self.amount, self.shared.copy()
        return twin


class Gauge:
    __slots__ = ("accounts", "bound", "divided", "firm", "hard", "held", "most", "resource", "team")

    def __init__(self, bound: Bound, team: str, resource: str, most: int, divided: bool = False) -> None:
        self.bound = bound
        self.team = team  # for what is spare, the parent that has it to spare
        self.resource = resource
        self.most = most
        self.divided = divided  # the teams below have quotas of the same resource
        self.hard = bound in (Bound.LIMIT, Bound.CAP)
        self.held, self.firm = (NodeTally() if resource == NODES else Tally(resource) for _ in range(2))
        self.accounts: list[Any] = []  # the Accounts that it bounds

    def add(self, footprint: Footprint, firm: bool, sign: int) -> None:
        """A firm job is one that cannot be preempted."""
        self.held.add(footprint, sign)
        if firm:
            self.firm.add(footprint, sign)

    @property
    def overdrawn(self) -> bool:
        return self.held.amount > self.most

    def tally_for(self, firm: bool) -> Tally | None:
        """What a job must fit beside. A team's preemptible jobs never keep its firm ones from its quota."""
        return self.held if self.hard else self.firm if firm else None

    def bars(self, footprint: Footprint, firm: bool) -> bool:
        tally = self.tally_for(firm)
        return tally is not None and self.resource in footprint.amounts and tally.plus(footprint) > self.most

    def exceeded_by(self, footprint: Footprint) -> bool:
        return self.resource in footprint.amounts and self.held.plus(footprint) > self.most

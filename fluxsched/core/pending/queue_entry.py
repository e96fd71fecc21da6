"""What waits in line, and its place there."""

from math import inf
from typing import Any

from msgspec import Struct

from fluxsched.core.accounts.ledger import Payer
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.job_state import Stateful

# Tiers within a priority. An entry of the first tier goes ahead of every priority.
FIRST_OF_ALL, HURRIED, URGENT, NORMAL = range(4)

BORROWING = 2**33  # what each level of borrowing adds to the precedence: more than any priority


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
    payer: Payer | None = None  # None without accounts

    def key(self) -> "SortKey":
        """Made anew each time: were it kept here, the cycle would need the garbage collector."""
        precedence = -self.priority if self.tier else -inf
        if (payer := self.payer) is None:
            return SortKey(precedence, self.tier, self.rank, self.submitted, self.id, self)
        account = payer.account
        precedence += BORROWING * account.standing(payer.ledger.demand(self.shape))
        shares = [each.share for each in reversed(account.chain) if each.weight]
        rank = (*shares, *account.padding, self.rank)
        return SortKey(precedence, self.tier, rank, self.submitted, self.id, self)

    def own_key(self) -> "SortKey":
        """Its place among the entries of its own account, which no share or quota changes."""
        return SortKey(
            -self.priority if self.tier else -inf, self.tier, self.rank, self.submitted, self.id, self
        )

    def __lt__(self, other: object) -> bool:
        return False  # only a stale key and that of a job which came back with its id get this far


class SortKey(Struct, order=True, gc=False):
    """Never changed once made. Lower goes first."""

    precedence: float  # the priority, negated; above 0 for a job that would borrow
    tier: int
    rank: Any  # the entry's; with accounts, a tuple of their shares and then that
    submitted: float
    id: int
    entry: QueueEntry

"""Whom a waiting job may preempt. Shares play no part in it.

Within a team, priority decides. Across teams it is seen from where their branches of the tree meet: a job
within its side's quota takes back what the other side has borrowed, and a job that borrows takes nothing.
A victim's side is left at its quota or above, so the victim could come back only as a borrower. Hence no two
teams preempt each other in a loop.
"""

from collections.abc import Iterable, Sequence
from enum import Enum

from fluxsched.core.accounts.account import Account
from fluxsched.core.accounts.directory import NOBODY
from fluxsched.core.accounts.footprint import Footprint
from fluxsched.core.accounts.gauge import Bound, Gauge, Tally
from fluxsched.core.accounts.ledger import Holding


class Right(Enum):
    OWNER = "owner"  # it fits in a quota of its side's own
    NEUTRAL = "neutral"  # it uses nothing that its side owns, and borrows nothing
    BORROWER = "borrower"


def _side(account: Account, other: Account) -> list[list[Gauge]]:
    """The quotas of each team above `account` that is not above `other`, the lowest first."""
    return [
        [gauge for gauge in each.quotas if gauge not in other.on_chain]
        for each in account.chain
        if each not in other.chain and each.key[0] in ("team", "members")
    ]


def owns_any(account: Account, demand: Footprint) -> bool:
    """Whether a job may be an owner against some other team."""
    for each in account.chain:
        used = [gauge for gauge in each.quotas if gauge.resource in demand.amounts]
        if any(gauge.bound is Bound.QUOTA for gauge in used) and not any(g.exceeded_by(demand) for g in used):
            return True
    return False


def nearest_quotas(holding: Holding) -> list[Gauge]:
    """Unless one of these is overdrawn, a job is not borrowed work, whoever asks."""
    for each in holding.payer.account.chain:
        if used := [gauge for gauge in each.quotas if gauge.resource in holding.footprint.amounts]:
            return used
    return []


class Claim:
    """One search for victims. It keeps count of what those chosen so far, and those going anyway, held."""

    def __init__(self, account: Account, demand: Footprint, highest: float, partly: bool) -> None:
        """`highest` is the highest priority that gives way to the job's.

        With `partly`, it is enough that some of what a victim holds is borrowed.
        """
        self.account = account
        self._demand, self._highest, self._partly = demand, highest, partly
        self._sides: dict[Account, tuple[Right, list[list[Gauge]]]] = {}  # by the victim's team
        self._left: dict[Gauge, Tally] = {}

    def _against(self, team: Account) -> tuple[Right, list[list[Gauge]]]:
        if team not in self._sides:
            self._sides[team] = (self._right(_side(self.account, team)), _side(team, self.account))
        return self._sides[team]

    def _right(self, side: list[list[Gauge]]) -> Right:
        """The highest team that has a say decides: a department's quota is there for all of its teams."""
        for quotas in reversed(side):
            if used := [gauge for gauge in quotas if gauge.resource in self._demand.amounts]:
                if any(gauge.exceeded_by(self._demand) for gauge in used):
                    return Right.BORROWER
                return Right.OWNER if any(gauge.bound is Bound.QUOTA for gauge in used) else Right.NEUTRAL
        return Right.NEUTRAL

    def owns_against(self, team: Account) -> bool:
        return team is not self.account.team and self._against(team)[0] is Right.OWNER

    def left(self, gauge: Gauge) -> Tally:
        """What the gauge would hold without the victims."""
        return self._left.get(gauge) or gauge.held

    def count(self, holdings: Iterable[Holding], sign: int) -> None:
        """-1 for jobs that are to go, and 1 for those that are spared after all."""
        for holding in holdings:
            for gauge in holding.payer.account.on_chain:
                if gauge not in self._left:
                    self._left[gauge] = gauge.held.copy()
                self._left[gauge].add(holding.footprint, sign)

    def may_preempt(self, holdings: Sequence[Holding], priority: int) -> bool:
        """For jobs that go together, and are not counted yet."""
        team = holdings[0].payer.account.team
        lower = priority <= self._highest
        if team is self.account.team or holdings[0].payer.account.key[2] == NOBODY:
            return lower
        right, side = self._against(team)
        if right is Right.BORROWER or not (lower or right is Right.OWNER):
            return False
        if self._is_borrowed(holdings, side):
            return True
        return lower and not any(gauge.bound is Bound.QUOTA for quotas in side for gauge in quotas)

    def _is_borrowed(self, holdings: Sequence[Holding], side: list[list[Gauge]]) -> bool:
        """Whether each team on their side that has a say could do without them, and still have its quota."""
        borrowed = False
        for quotas in side:
            used = [gauge for gauge in quotas if any(gauge.resource in h.footprint.amounts for h in holdings)]
            if used and not any(self._can_spare(gauge, holdings) for gauge in used):
                return False
            borrowed |= bool(used)
        return borrowed

    def _can_spare(self, gauge: Gauge, holdings: Sequence[Holding]) -> bool:
        left = self.left(gauge)
        if self._partly or left.amount <= gauge.most:
            return left.amount > gauge.most
        left = left.copy()
        for holding in holdings:
            left.add(holding.footprint, -1)
        return left.amount >= gauge.most

    def over_bound(self, footprint: Footprint) -> list[Gauge]:
        """The limits and caps that would still bar the job once the victims had gone."""
        return [
            gauge
            for gauge in self.account.on_chain
            if gauge.hard and gauge.resource in footprint.amounts
            if self.left(gauge).plus(footprint) > gauge.most
        ]

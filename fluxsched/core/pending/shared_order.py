"""Keeps the classes in the order that the ledger's shares and gauges call for."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest

from pyroaring import BitMap

from fluxsched.core.accounts.account import Account, AccountKey
from fluxsched.core.accounts.gauge import Gauge
from fluxsched.core.accounts.ledger import Ledger
from fluxsched.core.matching.search import Budget
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.queue_entry import QueueEntry, SortKey
from fluxsched.core.pending.shared_class import Branch, Branches, SharedClass

_AGEINGS = 200  # how often in a half-life the shares of accounts that nothing has happened to are renewed
_MOST_AT_ONCE = 1000  # changed accounts that one turn follows

Touched = dict[SharedClass, SortKey | None]
"""Classes whose order has changed, each with what was its first key."""


class SharedOrder:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.branches: Branches = {}
        # Lines whose first job fits only where it would go over a gauge, with the nodes that it could use.
        self.stalled: dict[Branch, tuple[Gauge, BitMap]] = {}
        self.unsettled: dict[Branch, None] = {}  # their steps must be worked out again
        self.outdated: list[Account] = []  # they are still to be marked as changed
        self.newly_barred = False  # by the last `refresh`
        self._age = -1.0

    @property
    def dirty(self) -> bool:
        return bool(self.ledger.changed or self.unsettled)

    def close(self) -> None:
        """Breaks the cycles of a fork."""
        for branches in self.branches.values():
            for branch in branches:
                del branch.job_class, branch.parent, branch.place, branch.places
        self.ledger.close()

    def renew(self) -> None:
        """Forget all that follows from the past order of events."""
        self._age = -1.0
        self.wake_stalled()

    def age(self, now: float, budget: Budget) -> None:
        """Marks as many accounts as the budget allows. Until none is `outdated`, call it again."""
        ledger, age = self.ledger, now // (self.ledger.settings.half_life / _AGEINGS)
        if not self.outdated and (age != self._age or len(ledger.changed) > _MOST_AT_ONCE):
            due = ledger.changed if age == self._age else self.branches
            self._age = age
            self.outdated = sorted((each for each in due if self.branches.get(each)), key=_in_any_core)
            for account in self.outdated:
                ledger.changed.pop(account, None)
        while self.outdated and budget.steps > 0:
            account = self.outdated.pop()
            ledger.changed[account] = None
            budget.steps -= 1 + len(self.branches[account])

    def reshape(self, job_class: SharedClass) -> None:
        self.ledger.demands.pop(job_class.shape, None)
        old, job_class.demand = job_class.demand, self.ledger.demand(job_class.shape)
        if job_class.demand != old:
            self.unsettled.update(dict.fromkeys(job_class.branches.values()))

    def stall(self, leaf: Branch, gauge: Gauge, nodes: BitMap) -> None:
        self.stalled[leaf] = (gauge, nodes)
        self.unsettled[leaf] = None

    def wake_stalled(self, freed: Placement | None = None) -> None:
        self._wake([leaf for leaf, (_, nodes) in self.stalled.items() if not freed or freed.touches(nodes)])

    def _wake(self, leaves: Iterable[Branch]) -> None:
        for leaf in leaves:
            del self.stalled[leaf]
            self.unsettled[leaf] = None

    def refresh(self, now: float) -> Touched:
        """Takes the changed accounts out of the ledger, and moves their branches, the deepest first."""
        ledger, touched = self.ledger, Touched()
        changed, ledger.changed = ledger.changed, {}
        if self.stalled and changed:
            self._wake([leaf for leaf, (gauge, _) in self.stalled.items() if gauge.accounts[0] in changed])
        self.newly_barred = False
        levels: dict[int, dict[Branch, None]] = {}
        for branch in self.unsettled:
            if branch.job_class.branches.get((branch.account, branch.firm)) is branch and self._step(branch):
                levels.setdefault(len(branch.account.chain), {})[branch] = None
        self.unsettled = {}
        for account in changed:
            old, account.share = account.share, account.share_at(now, ledger.settings)
            if branches := self.branches.get(account):
                level = levels.setdefault(len(account.chain), {})
                for branch in branches:
                    if (account.gauges and self._step(branch)) or (branch.place and account.share != old):
                        level[branch] = None
        for depth in range(max(levels, default=0), 0, -1):
            above = levels.setdefault(depth - 1, {})
            for branch in levels[depth]:
                job_class = branch.job_class
                if job_class not in touched:
                    touched[job_class] = job_class.first
                if branch.settle() and branch.parent:
                    above[branch.parent] = None
        for job_class in touched:
            job_class.find_first()
        return touched

    def _step(self, branch: Branch) -> bool:
        """Returns whether it has changed."""
        job_class = branch.job_class
        step = None if branch in self.stalled else branch.account.step(job_class.demand, branch.firm)
        if step == branch.step:
            return False
        self.newly_barred |= step is None
        job_class.set_step(branch, step)
        return True

    def barred(self, classes: Iterable[SharedClass], near: Account | None, count: int) -> list[QueueEntry]:
        """The first few of each branch that is left out, and before all others those of an account's own."""
        own = [
            branch
            for account in (near.chain if near else ())
            for branch in self.branches.get(account, ())
            if branch.step is None and not branch.job_class.aside
        ]
        others = islice(chain.from_iterable(each.left_out for each in classes if not each.aside), count)
        found = {entry.id: entry for entry in islice(chain(_in_turn(own), _in_turn(others)), count)}
        return sorted(found.values(), key=QueueEntry.own_key)


def _in_turn(branches: Iterable[Branch]) -> Iterator[QueueEntry]:
    rounds = zip_longest(*(branch.job_class.entries_of(branch) for branch in branches))
    return filter(None, chain.from_iterable(rounds))


def _in_any_core(account: Account) -> tuple[AccountKey, list[str]]:
    """An order that does not depend on when the accounts were made."""
    return account.key, [gauge.resource for gauge in account.gauges]

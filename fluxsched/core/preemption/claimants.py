"""Under accounts: which running jobs are borrowed work, and which waiting entries could preempt.

A class's first entry does not speak for the others here, since each team has other victims. Both lists are
kept up account by account, so that no event looks at all teams.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import inf

from msgspec import Struct

from fluxsched.core.accounts.account import Account
from fluxsched.core.accounts.gauge import Gauge
from fluxsched.core.accounts.ledger import Holding
from fluxsched.core.accounts.reclaim import nearest_quotas, owns_any
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.model.changes import Change
from fluxsched.core.model.teams import NODES
from fluxsched.core.pending.pending_jobs import Joined, Left, Reordered
from fluxsched.core.pending.queue_entry import QueueEntry, SortKey
from fluxsched.core.pending.shared_class import Branch, Place, SharedClass
from fluxsched.core.pending.shared_order import SharedOrder
from fluxsched.core.preemption.victims import Preemptible

_MOST_BRANCHES = 64  # of one parent, that are looked at for owners


class _Borrowed(Struct, gc=False):
    """The jobs that one overdrawn quota could do without, each by itself."""

    jobs: list[Preemptible]
    ripe: int  # these three are of the jobs that may be preempted already
    cores: int
    gpus: int


class _Filed(Struct, gc=False):
    """Where a running job is counted, for what it held then."""

    holding: Holding | None
    gauges: Sequence[Gauge]
    accounts: Sequence[Account]


_UNFILED = _Filed(None, (), ())


class Claimants:
    def __init__(
        self, state: SchedulerState, shared: SharedOrder, preemptible: Mapping[int, Preemptible]
    ) -> None:
        self._state, self.shared, self._ledger = state, shared, shared.ledger
        self._filed: dict[int, _Filed] = {}
        self._under: dict[Gauge, dict[int, Preemptible]] = {}
        self._priorities: dict[Account, Counter[int]] = {}  # of the preemptible jobs that run
        self.renew(preemptible)
        state.changes.subscribe(self.on_change, Joined, Left, Reordered)

    def renew(self, preemptible: Mapping[int, Preemptible]) -> None:
        """As if it had been made for these jobs just now."""
        self._borrowed: dict[Gauge, _Borrowed] = {}
        self.ripe = self.cores = self.gpus = 0  # of all borrowed work
        self._urgent: dict[Account, list[QueueEntry]] = {}
        self._gauges_changed = dict.fromkeys(self._under)
        self._accounts_changed = dict.fromkeys(self._priorities)
        firsts = (each.own_first() for each in self._state.pending.classes.values() if each.size)
        self._highest = max((key.entry.priority for key in firsts if key), default=-inf)  # that has waited
        holdings, filed = self._ledger.holdings, self._filed
        for job, each in preemptible.items():
            if filed.get(job, _UNFILED).holding is not holdings.get(each.job.owner):
                self.count(each, -1)
                self.count(each, 1)

    def close(self) -> None:
        self._state.changes.unsubscribe(self.on_change)

    def on_change(self, change: Change) -> None:
        if isinstance(change, Reordered):
            for account in change.accounts:
                self._accounts_changed[account] = self._accounts_changed[account.team] = None
                for gauge in account.gauges:
                    self._gauges_changed[gauge] = None
        elif isinstance(change, Joined | Left) and (payer := (entry := change.key.entry).payer):
            self._accounts_changed.update(dict.fromkeys(payer.account.chain))
            self._highest = max(self._highest, entry.priority)

    def count(self, each: Preemptible, sign: int) -> None:
        job = each.job
        if sign > 0 and (holding := self._ledger.holdings.get(job.owner)):
            leaf = holding.payer.account
            bounded = [one for one in leaf.chain if one is leaf.team or any(g.hard for g in one.gauges)]
            self._filed[job.id] = _Filed(holding, nearest_quotas(holding), bounded)
        filed = self._filed.get(job.id, _UNFILED)
        for gauge in filed.gauges:
            under = self._under.setdefault(gauge, {})
            under.update({job.id: each}) if sign > 0 else under.pop(job.id)
            self._gauges_changed[gauge] = None
        for account in filed.accounts:
            priorities = self._priorities.setdefault(account, Counter())
            priorities[job.priority] += sign
            if not priorities[job.priority]:
                del priorities[job.priority]
            self._accounts_changed[account] = None
        if sign < 0:
            self._filed.pop(job.id, None)

    def ripened(self, job: int) -> None:
        self._gauges_changed.update(dict.fromkeys(self._filed.get(job, _UNFILED).gauges))

    def refresh(self) -> bool:
        """Returns whether there may be more to take back than before."""
        grown = False
        for gauge in self._gauges_changed:
            old = self._borrowed.pop(gauge, None)
            new = self._borrowed_under(gauge) if gauge.overdrawn and gauge in self._under else None
            if new and new.jobs:
                self._borrowed[gauge] = new
                grown |= new.ripe > 0
            for each, sign in (old, -1), (new, 1):
                if each:
                    self.ripe += sign * each.ripe
                    self.cores += sign * each.cores
                    self.gpus += sign * each.gpus
        for account in self._accounts_changed:
            if entries := self._priorities.get(account) and self._urgent_in(account):
                self._urgent[account] = entries
            elif self._urgent:
                self._urgent.pop(account, None)
        self._gauges_changed, self._accounts_changed = {}, {}
        return grown

    def _borrowed_under(self, gauge: Gauge) -> _Borrowed:
        holdings, now, resource = self._ledger.holdings, self._state.now, gauge.resource
        whole_only = resource != NODES and not self._state.settings.reclaim_partly_borrowed
        surplus = gauge.held.amount - gauge.most if whole_only else inf
        jobs = [
            each
            for each in self._under[gauge].values()
            if holdings[each.job.owner].footprint.amounts.get(resource, 0) <= surplus
        ]
        ripe = [each for each in jobs if each.preemptible_at <= now]
        return _Borrowed(jobs, len(ripe), sum(each.cores for each in ripe), sum(each.gpus for each in ripe))

    def _urgent_in(self, account: Account) -> list[QueueEntry]:
        """Entries that could displace the account's own jobs: by priority, or as owners below a limit."""
        lowest = min(self._priorities[account])
        is_parent = account.key[0] == "team" and account.key[1] in self._ledger.directory.children
        if self._highest <= lowest and not is_parent:
            return []
        branches = self.shared.branches.get(account, ())
        firsts = (each.first_entry for each in branches if each.step is None or account is account.team)
        return [entry for entry in firsts if entry and (entry.priority > lowest or is_parent)]

    @property
    def has_borrowed(self) -> bool:
        return bool(self._borrowed)

    def borrowed(self) -> list[Preemptible]:
        """As of the last `refresh`, and perhaps more than a given entry could take."""
        jobs = {each.job.id: each for some in self._borrowed.values() for each in some.jobs}
        return [jobs[job] for job in sorted(jobs) if job in self._filed]

    def hopefuls(self, threshold: float, reclaims: bool) -> list[SortKey]:
        """The entries to search victims for: by a priority above the threshold, and as owners."""
        pending = self._state.pending
        keys = {key.id: key for key in pending.fronts(threshold)}
        others = [entry for entries in self._urgent.values() for entry in entries]
        for key in pending.fronts() if reclaims else ():
            if self.is_owner(key.entry):
                keys[key.id] = key
            elif key.id not in keys and isinstance(job_class := pending.class_of(key.entry), SharedClass):
                others += self.other_owners(job_class)
        keys |= {entry.id: entry.key() for entry in others if entry.id not in keys and pending.can_run(entry)}
        return list(keys.values())

    def is_owner(self, entry: QueueEntry) -> bool:
        return bool(entry.payer and owns_any(entry.payer.account, self._ledger.demand(entry.shape)))

    def other_owners(self, job_class: SharedClass) -> list[QueueEntry]:
        """The first owner under each parent, but for the class's first entry: siblings can take the same."""
        found: dict[Account | None, QueueEntry] = {}
        # The roots are in the order of past events, which a snapshot does not keep.
        inner = sorted((root for root in job_class.roots if root.places), key=_first_place, reverse=True)
        has_parents = self._ledger.directory.depth > 1
        while inner:
            branch: Branch = inner.pop()
            for place in branch.places[:_MOST_BRANCHES]:
                if place[0] > 0 and not has_parents:
                    break  # it would borrow, and so would all behind it
                kind, team, _ = place[-1].account.key
                if kind == "spare" or (kind == "team" and team in self._ledger.directory.children):
                    inner.append(place[-1])
                elif branch.account not in found and self.is_owner(place[-2]):
                    found[branch.account] = place[-2]
        first = job_class.first and job_class.first.entry
        if first and first.payer and self.is_owner(first):
            found.pop(first.payer.account.team.parent, None)
        return list(found.values())


def _first_place(branch: Branch) -> Place:
    return branch.places[0]

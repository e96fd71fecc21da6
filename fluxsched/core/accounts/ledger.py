"""What each account holds. It follows grants and frees on the events' clock."""

from collections.abc import Iterable
from math import inf

from msgspec import Struct

from fluxsched.core.accounts.account import Account, Kind
from fluxsched.core.accounts.directory import Directory
from fluxsched.core.accounts.footprint import Footprint, held_by, least_of
from fluxsched.core.accounts.tree import AccountTree
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.teams import CORES, GPUS, MODEL
from fluxsched.core.resources.cluster import Cluster
from fluxsched.formats.request import Ask

_AGEINGS = 200  # how often in a half-life the shares of accounts that nothing has happened to are renewed


class Holding(Struct, gc=False):
    """Never changed once made."""

    account: Account
    footprint: Footprint
    firm: bool


class SavedAccount(Struct, array_like=True, gc=False):
    kind: Kind
    team: str
    user: int
    average: float
    since: float
    share: float


def is_firm(ask: Ask | None) -> bool:
    """Whether the job can never be preempted, or only once its time is up anyway."""
    after = ask.preemption.after if ask and ask.preemption else None
    return ask is None or after is None or after >= (ask.duration or inf)


class Ledger:
    def __init__(self, directory: Directory, cluster: Cluster, now: float = 0.0) -> None:
        self.directory = directory
        self.settings = directory.settings
        self.cluster = cluster
        self.now = now
        self.models = [each.removeprefix(MODEL) for each in directory.resources if each.startswith(MODEL)]
        self.tree = AccountTree(directory, self.capacity())
        self.holdings: dict[int, Holding] = {}  # by holder: a job, or room that is kept for one
        self.changed: dict[Account, None] = {}  # their gauges or shares; the queue takes them out
        self._aged_at = now

    def capacity(self) -> dict[str, int]:
        return self.footprint(Placement(self.cluster.present, {})).amounts

    def account_of(self, ask: Ask | None, user: int) -> Account:
        return self.tree.leaf(self.directory.team_of(ask, user), user)

    def footprint(self, placement: Placement) -> Footprint:
        return held_by(self.cluster, placement, self.models)

    def demand(self, shape: Shape) -> Footprint:
        return least_of(shape, self.models)

    def hold(self, holder: int, holding: Holding) -> None:
        """In place of what the holder had."""
        self.release(holder)
        self.holdings[holder] = holding
        self._count(holding, 1)

    def release(self, holder: int) -> None:
        if holding := self.holdings.pop(holder, None):
            self._count(holding, -1)

    def _count(self, holding: Holding, sign: int) -> None:
        footprint, changed, now = holding.footprint, self.changed, self.now
        cores, gpus = sign * footprint.amounts.get(CORES, 0), sign * footprint.amounts.get(GPUS, 0)
        for account in holding.account.chain:
            if account.weight:
                account.average, account.since = account.average_at(now, self.settings), now
                account.millicores += cores
                account.milligpus += gpus
                changed[account] = None
            for gauge in account.gauges:
                gauge.add(footprint, holding.firm, sign)
                for bounded in gauge.accounts:
                    changed[bounded] = None

    def due_to_age(self) -> bool:
        """Whether enough time has passed to change the shares of idle accounts. It says so once."""
        due = self.now - self._aged_at >= self.settings.half_life / _AGEINGS
        if due:
            self._aged_at = self.now
        return due

    def recall(self, averages: Iterable[tuple[str, int, float]]) -> None:
        """Replaces the past with these averages, each of a user in a team."""
        accounts = self.tree.accounts
        for account in accounts.values():
            account.average, account.since = 0.0, self.now
        for team, user, average in averages:
            if not team or team in self.directory.teams:
                for account in self.tree.leaf(team, user).chain:
                    account.average, account.since = account.average + average, self.now
        self.changed.update(dict.fromkeys(accounts.values()))

    def save(self) -> list[SavedAccount]:
        accounts = self.tree.accounts.values()
        return [SavedAccount(*each.key, each.average, each.since, each.share) for each in accounts]

    def load(self, saved: Iterable[SavedAccount]) -> None:
        """After the holdings. Accounts that the settings no longer have are left out."""
        for each in saved:
            if not each.team or each.team in self.directory.teams:
                self.tree.leaf(each.team, each.user) if each.kind != "team" else self.tree.team(each.team)
                if account := self.tree.accounts.get((each.kind, each.team, each.user)):
                    account.average, account.since, account.share = each.average, each.since, each.share

"""What each account holds. It follows grants and frees on the events' clock."""

from collections.abc import Iterable
from math import inf

from msgspec import Struct

from fluxsched.core.accounts.account import Account, AccountKey, Kind
from fluxsched.core.accounts.directory import Directory
from fluxsched.core.accounts.footprint import Footprint, held_by, least_of, named
from fluxsched.core.accounts.gauge import Gauge
from fluxsched.core.accounts.tree import AccountTree
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.allocation import JOB, Owner
from fluxsched.core.model.placement import NO_RANKS, Placement
from fluxsched.core.model.teams import CORES, GPUS, MODEL
from fluxsched.core.resources.cluster import Cluster
from fluxsched.formats.request import Ask


class Payer(Struct, eq=False):
    """Whom a job counts for."""

    ledger: "Ledger"
    account: Account  # a leaf
    firm: bool  # the job cannot be preempted

    def barrier(self, footprint: Footprint) -> Gauge | None:
        """A gauge that bars the job. Limits and caps come first, since no kind of job gets past them."""
        barring = [gauge for gauge in self.account.on_chain if gauge.bars(footprint, self.firm)]
        return max(barring, key=lambda gauge: gauge.hard) if barring else None


class Holding(Struct):
    """Never changed once made."""

    payer: Payer
    footprint: Footprint


class SavedAccount(Struct, array_like=True, gc=False):
    kind: Kind
    team: str
    user: int
    average: float
    since: float
    share: float = 0.0


def is_firm(ask: Ask | None) -> bool:
    """Whether the job can never be preempted, or only once its time is up anyway."""
    after = ask.preemption.after if ask and ask.preemption else None
    return ask is None or after is None or after >= (ask.duration or inf)


class Ledger:
    def __init__(self, directory: Directory, cluster: Cluster, model: "Ledger | None" = None) -> None:
        """With a `model`, as for a forecast, accounts begin with the past that they have there."""
        self.directory = directory
        self.settings = directory.settings
        self.cluster = cluster
        self.models = [each.removeprefix(MODEL) for each in directory.resources if each.startswith(MODEL)]
        self._model = model
        self.tree = AccountTree(directory, self.capacity(), self._past_of)
        self.holdings: dict[Owner, Holding] = {}  # of jobs, and of room that is kept for them
        self.changed: dict[Account, None] = {}  # their gauges or shares; the queue takes them out
        self.demands: dict[Shape, Footprint] = {}
        self._payers: dict[tuple[Account, bool], Payer] = {}

    def _past_of(self, key: AccountKey) -> tuple[float, float]:
        known = self._model.tree.accounts.get(key) if self._model else None
        return (known.average, known.since) if known else (0.0, 0.0)

    def capacity(self) -> dict[str, int]:
        cluster = self.cluster
        capacity = named(cluster.capacity(), len(cluster.present))
        for model in self.models:
            nodes = cluster.present & cluster.properties.get(model, NO_RANKS)
            if gpus := cluster.amounts(Placement(nodes, {})).milligpus:
                capacity[MODEL + model] = gpus
        return capacity

    def machine_changed(self) -> None:
        self.demands.clear()
        for gauge in self.tree.resize(self.capacity()):
            self.changed.update(dict.fromkeys(gauge.accounts))

    def payer(self, team: str, user: int, firm: bool) -> Payer:
        account = self.tree.leaf(team, user)
        if (payer := self._payers.get((account, firm))) is None:
            payer = self._payers[account, firm] = Payer(self, account, firm)
        return payer

    def payer_of(self, ask: Ask | None, user: int) -> Payer:
        return self.payer(self.directory.team_of(ask, user), user, is_firm(ask))

    def like(self, payer: Payer, firm: bool | None = None) -> Payer:
        """For a payer of any ledger with the same teams."""
        _, team, user = payer.account.key
        return self.payer(team, user, payer.firm if firm is None else firm)

    def footprint(self, placement: Placement) -> Footprint:
        return held_by(self.cluster, placement, self.models)

    def demand(self, shape: Shape) -> Footprint:
        if (demand := self.demands.get(shape)) is None:
            demand = self.demands[shape] = least_of(shape, self.models)
        return demand

    def hold(self, owner: Owner, holding: Holding, now: float) -> None:
        """In place of what the owner had."""
        self.release(owner, now)
        self.holdings[owner] = holding
        self._count(owner, holding, 1, now)

    def release(self, owner: Owner, now: float) -> None:
        if holding := self.holdings.pop(owner, None):
            self._count(owner, holding, -1, now)

    def _count(self, owner: Owner, holding: Holding, sign: int, now: float) -> None:
        footprint, payer, changed = holding.footprint, holding.payer, self.changed
        cores, gpus = sign * footprint.amounts.get(CORES, 0), sign * footprint.amounts.get(GPUS, 0)
        if owner.kind is JOB:
            payer.account.team.running += sign
        for account in payer.account.chain:
            if account.weight:
                account.average, account.since = account.average_at(now, self.settings), now
                account.millicores += cores
                account.milligpus += gpus
                changed[account] = None
            for gauge in account.gauges:
                gauge.add(footprint, payer.firm, sign)
                for bounded in gauge.accounts:
                    changed[bounded] = None

    def close(self) -> None:
        """Breaks its cycles, which a daemon's collector may never get to."""
        for account in self.tree.all():
            for gauge in account.gauges:
                gauge.accounts.clear()
            del account.chain, account.team
        for known in self.holdings, self._payers, self.demands, self.changed:
            known.clear()
        del self.tree

    def recall(self, averages: Iterable[tuple[str, int, float]], now: float) -> None:
        """Replaces the past with these averages, each of a user in a team."""
        for account in self.tree.accounts.values():
            account.average, account.since = 0.0, now
        for team, user, average in averages:
            if not team or team in self.directory.teams:
                for account in self.tree.leaf(team, user).chain:
                    account.average, account.since = account.average + average, now

    def save(self, now: float | None = None) -> list[SavedAccount]:
        """With `now`, for a ledger whose accounts may hold other jobs than they did until then."""
        accounts = (each for each in self.tree.accounts.values() if each.weight)
        if now is None:
            return [SavedAccount(*each.key, each.average, each.since, each.share) for each in accounts]
        return [SavedAccount(*each.key, each.average_at(now, self.settings), now) for each in accounts]

    def load(self, saved: Iterable[SavedAccount]) -> None:
        """After the holdings. Accounts that the settings no longer have are left out."""
        for each in saved:
            if not each.team or each.team in self.directory.teams:
                self.tree.team(each.team) if each.kind == "team" else self.tree.leaf(each.team, each.user)
                if account := self.tree.accounts.get((each.kind, each.team, each.user)):
                    account.average, account.since, account.share = each.average, each.since, each.share

"""Makes the accounts and their gauges, each when it is first needed."""

from collections.abc import Callable

from fluxsched.core.accounts.account import Account, AccountKey
from fluxsched.core.accounts.directory import NO_TEAM, NOBODY, Directory
from fluxsched.core.accounts.gauge import Bound, Gauge

ANYBODY = -1

Past = Callable[[AccountKey], tuple[float, float]]
"""An account's average, and the time up to which it goes."""


class AccountTree:
    def __init__(self, directory: Directory, capacity: dict[str, int], past: Past) -> None:
        self._directory, self._past = directory, past
        self._capacity = capacity
        settings = directory.settings
        self._by_user = bool(settings.fair_share or settings.caps or settings.user_caps)
        self.root = Account(("team", NO_TEAM, ANYBODY), None, 0)
        self.accounts: dict[AccountKey, Account] = {self.root.key: self.root}
        self.spare: dict[tuple[str, str], Gauge] = {}  # by parent and resource
        self._groups: dict[tuple[str, tuple[str, ...]], Account] = {}
        self._caps: dict[int, list[Gauge]] = {}
        self._leaves: dict[tuple[str, int], Account] = {}

    def all(self) -> list[Account]:
        return list({*self.accounts.values(), *self._groups.values(), *self._leaves.values()})

    def _add(self, key: AccountKey, parent: Account, weight: float, gauges: list[Gauge]) -> Account:
        account = self.accounts[key] = Account(key, parent, weight, gauges)
        account.average, account.since = self._past(key)
        return account

    def leaf(self, team: str, user: int) -> Account:
        """The account of a user's jobs in a team."""
        if account := self._leaves.get((team, user)):
            return account
        if user == NOBODY:  # outside all bounds, and behind nobody
            account = self._leaves[team, user] = Account(("user", NO_TEAM, user), self.root, 0)
            account.padding = (0.0,) * (self._directory.depth + self._directory.settings.fair_share)
            return account
        account = self.team(team)
        if team in self._directory.children:
            key: AccountKey = ("members", team, ANYBODY)
            account = self.accounts.get(key) or self._add(key, self._group(team, {}), 1, [])
        if self._by_user:
            if user not in self._caps:
                self._caps[user] = [Gauge(Bound.CAP, "", *cap) for cap in self._directory.caps_of(user)]
            weight = float(self._directory.settings.fair_share)
            account = self._add(("user", team, user), account, weight, self._caps[user])
        levels = sum(each.weight > 0 and each.key[0] != "user" for each in account.chain)
        account.padding = (0.0,) * (self._directory.depth - levels)
        self._leaves[team, user] = account
        return account

    def team(self, name: str) -> Account:
        key: AccountKey = ("team", name, ANYBODY)
        if account := self.accounts.get(key):
            return account
        directory = self._directory
        team, quota, divided = directory.teams[name], directory.quotas[name], directory.divided.get(name, ())
        gauges = [Gauge(Bound.QUOTA, name, *each, divided=each[0] in divided) for each in quota.items()]
        gauges += [Gauge(Bound.LIMIT, name, *each) for each in team.limit]
        return self._add(key, self._group(team.parent, quota), team.weight, gauges)

    def _group(self, parent: str, quota: dict[str, int]) -> Account:
        """Where a team with this quota hangs. Of what only its siblings name, it shares what they leave."""
        lacking = tuple(sorted(self._directory.divided[parent].keys() - quota.keys()))
        if not lacking:
            return self.team(parent)
        if (parent, lacking) not in self._groups:
            gauges = [self._spare(parent, resource) for resource in lacking]
            self._groups[parent, lacking] = Account(("spare", parent, ANYBODY), self.team(parent), 0, gauges)
        return self._groups[parent, lacking]

    def _spare(self, parent: str, resource: str) -> Gauge:
        if (parent, resource) not in self.spare:
            self.spare[parent, resource] = Gauge(Bound.SPARE, parent, resource, self._left(parent, resource))
        return self.spare[parent, resource]

    def _left(self, parent: str, resource: str) -> int:
        whole = self._directory.quotas[parent] if parent else self._capacity
        return max(0, whole.get(resource, 0) - self._directory.divided[parent][resource])

    def resize(self, capacity: dict[str, int]) -> list[Gauge]:
        """Returns the gauges that may have changed."""
        self._capacity = capacity
        for (parent, resource), gauge in self.spare.items():
            gauge.most = self._left(parent, resource)
        return list(self.spare.values())

"""One node of the tree of accounts, with its decayed usage."""

from collections.abc import Sequence
from math import expm1, log
from typing import Literal

from fluxsched.core.accounts.footprint import Footprint
from fluxsched.core.accounts.gauge import Gauge
from fluxsched.core.model.teams import AccountSettings

Kind = Literal["team", "members", "spare", "user"]
"""`members` holds the jobs of a parent team itself. `spare` groups teams that lack the same quotas."""
AccountKey = tuple[Kind, str, int]  # with the team and the user

Step = tuple[int, int]
"""What an account adds to a job's standing: for any job, and for one that borrows further down already."""
WITHIN: Step = (0, 0)


class Account:
    __slots__ = (
        "average",
        "chain",
        "gauges",
        "key",
        "millicores",
        "milligpus",
        "on_chain",
        "padding",
        "parent",
        "quotas",
        "running",
        "share",
        "since",
        "team",
        "waiting",
        "weight",
    )

    def __init__(
        self, key: AccountKey, parent: "Account | None", weight: float, gauges: Sequence[Gauge] = ()
    ) -> None:
        self.key = key
        self.parent = parent
        self.weight = weight  # 0: it takes no part in the order
        self.gauges = gauges
        for gauge in gauges:
            gauge.accounts.append(self)
        self.quotas = [gauge for gauge in gauges if not gauge.hard]  # with what is spare for it
        if parent and parent.key[0] == "spare":
            self.quotas += parent.quotas
        self.chain: tuple[Account, ...] = (self, *parent.chain) if parent else (self,)
        self.on_chain: tuple[Gauge, ...] = (*gauges, *parent.on_chain) if parent else tuple(gauges)
        self.team: Account = parent.team if parent and key[0] == "user" else self
        self.padding: tuple[float, ...] = ()  # makes the ranks of all leaves equally long
        self.millicores = self.milligpus = 0
        self.running = self.waiting = 0  # jobs; only a team counts them, and only its own
        self.average = 0.0  # of what it has held, in weighted cores, with older times counting less
        self.since = 0.0
        self.share = 0.0  # lower goes first; it changes only together with the order of the waiting jobs

    def _rate(self, settings: AccountSettings) -> float:
        return (self.millicores + settings.gpu_weight * self.milligpus) / 1000

    def average_at(self, now: float, settings: AccountSettings) -> float:
        passed = -expm1(-log(2) * max(0.0, now - self.since) / settings.half_life)
        return self.average + (self._rate(settings) - self.average) * passed

    def share_at(self, now: float, settings: AccountSettings) -> float:
        """What it holds now counts as much as its past, so each grant moves it back at once."""
        return (self.average_at(now, settings) + self._rate(settings)) / self.weight if self.weight else 0.0

    def step(self, demand: Footprint, firm: bool) -> Step | None:
        """None: this account bars the job. A job within a team's quota is within its parents' too."""
        always = if_borrowing = 0
        for gauge in self.gauges:
            if gauge.exceeded_by(demand):
                if gauge.bars(demand, firm):
                    return None
                if_borrowing = 1
                always |= not gauge.divided
        return (always, if_borrowing) if if_borrowing else WITHIN

    def standing(self, demand: Footprint) -> int:
        """0 within quota, or else at how many levels of the tree the job would borrow."""
        standing = 0
        for account in self.chain:
            for gauge in account.gauges:
                if not gauge.hard and (standing or not gauge.divided) and gauge.exceeded_by(demand):
                    standing += 1
                    break
        return standing

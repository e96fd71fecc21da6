"""What each user holds and has used, and the fair share that follows from it."""

from msgspec import Struct

from fluxsched.api.schema.messages import Job, UserUsage
from fluxsched.manager.settings import ManagerSettings

LEVELS = 256  # fair share orders users within one priority, in this many steps
REFRESH = 10.0

_HIGHEST_BAND = 2**32 // LEVELS - 1


class Account(Struct, gc=False):
    """Usage up to `since`, and what has been held from then on."""

    since: float
    core_seconds: float = 0.0
    gpu_seconds: float = 0.0
    decayed: float = 0.0
    jobs: int = 0
    nodes: int = 0
    cores: int = 0
    gpus: int = 0


class Shares:
    def __init__(self, settings: ManagerSettings, accounts: dict[int, Account]) -> None:
        self.settings = settings
        self.accounts = accounts
        self.levels: dict[int, int] = {}
        self.refresh_at = 0.0

    def _advance(self, account: Account, now: float) -> None:
        elapsed = max(0.0, now - account.since)
        kept = 0.5 ** (elapsed / self.settings.half_life)
        weight = account.cores + self.settings.gpu_weight * account.gpus
        account.decayed = account.decayed * kept + weight * elapsed * kept**0.5
        account.core_seconds += account.cores * elapsed
        account.gpu_seconds += account.gpus * elapsed
        account.since = now

    def charge(self, record: Job, sign: int, now: float) -> Account:
        """A job takes its resources (1) or gives them up (-1)."""
        account = self.accounts.get(record.user) or self.accounts.setdefault(record.user, Account(now))
        self._advance(account, now)
        account.nodes += sign * record.nodes
        account.cores += sign * record.cores
        account.gpus += sign * record.gpus
        account.jobs += sign > 0 and not record.resuming
        self.refresh_at = 0.0
        return account

    def _fractions(self, now: float) -> dict[int, float]:
        for account in self.accounts.values():
            self._advance(account, now)
        whole = sum(account.decayed for account in self.accounts.values()) or 1.0
        return {user: account.decayed / whole for user, account in self.accounts.items()}

    def refresh(self, now: float) -> list[int]:
        """Rank the users, the lightest first, and return those whose level has changed."""
        fractions = self._fractions(now)
        ranked = sorted(
            (user for user in fractions if fractions[user]), key=lambda user: (fractions[user], user)
        )
        step = min(1.0, (LEVELS - 2) / (len(ranked) or 1))
        old, self.levels = self.levels, {user: LEVELS - 2 - int(at * step) for at, user in enumerate(ranked)}
        self.refresh_at = now + REFRESH
        return [user for user in fractions if old.get(user) != self.levels.get(user)]

    def priority(self, record: Job) -> int:
        """What the scheduler is told. A running job tops its band, so that a share alone preempts nobody."""
        if not self.settings.fair_share:
            return record.priority
        level = LEVELS - 1 if record.R else self.levels.get(record.user, LEVELS - 1)
        return min(record.priority, _HIGHEST_BAND) * LEVELS + level

    def usage(self, now: float) -> list[UserUsage]:
        shares = self._fractions(now)
        return [
            UserUsage(
                user, has.core_seconds / 3600, has.gpu_seconds / 3600, has.jobs, shares[user],
                has.nodes, has.cores, has.gpus,
            )
            for user, has in sorted(self.accounts.items())
        ]  # fmt: skip

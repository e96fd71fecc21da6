"""Each team's quota, use, borrowing and queue as they are now."""

from collections import Counter

from msgspec import Struct

from fluxsched.core.accounts.account import Account
from fluxsched.core.accounts.directory import NO_TEAM
from fluxsched.core.accounts.gauge import Bound
from fluxsched.core.accounts.tree import ANYBODY
from fluxsched.core.accounts.wording import missing_resources, oversold
from fluxsched.core.engine.core import Core
from fluxsched.core.jobs import accounting
from fluxsched.core.model.teams import CORES, GPUS, Team
from fluxsched.core.pending.shared_class import SharedClass


class TeamStatus(Struct):
    """With the teams below it. `held` has cores, GPUs, and all that the team has a quota or limit of."""

    team: Team
    quota: dict[str, int]
    held: dict[str, int]
    borrowed: dict[str, int]
    running: int
    waiting: int


def statuses(core: Core) -> list[TeamStatus]:
    """Each team is followed by those below it. The jobs of no team come last, if there are any."""
    if not (ledger := core.state.ledger) or not ledger.directory.teams:
        return []
    directory, accounts = ledger.directory, ledger.tree.accounts
    running, waiting = Counter[str](), Counter[str]()
    for name in (NO_TEAM, *directory.teams):
        own = accounts.get(("members" if name in directory.children else "team", name, ANYBODY))
        for above in (directory.lineage(name) if name else [NO_TEAM]) if own else ():
            assert own
            running[above] += own.running
            waiting[above] += own.waiting

    def status(team: Team, quota: dict[str, int], account: Account | None) -> TeamStatus:
        held = dict.fromkeys([CORES, GPUS, *quota, *dict(team.limit)], 0)
        if account:
            held |= {CORES: account.millicores, GPUS: account.milligpus}
            held |= {gauge.resource: gauge.held.amount for gauge in account.gauges}
        borrowed = {resource: max(0, held[resource] - most) for resource, most in quota.items()}
        return TeamStatus(team, quota, held, borrowed, running[team.name], waiting[team.name])

    found = [
        status(team, directory.quotas[team.name], accounts.get(("team", team.name, ANYBODY)))
        for team in directory.walk()
    ]
    if running[NO_TEAM] or waiting[NO_TEAM]:
        rest = accounts["members", NO_TEAM, ANYBODY]
        found.append(status(Team(NO_TEAM), {}, rest))
        for gauge in (gauge for gauge in rest.quotas if gauge.bound is Bound.SPARE):
            found[-1].quota[gauge.resource] = gauge.most
            found[-1].held.setdefault(gauge.resource, gauge.held.amount)
            found[-1].borrowed[gauge.resource] = max(0, found[-1].held[gauge.resource] - gauge.most)
    return found


def capped_jobs(core: Core) -> int:
    """How many entries wait for their user's cap."""
    classes = (each for each in core.state.pending.classes.values() if isinstance(each, SharedClass))
    lines = (branch.line for each in classes for branch in each.left_out if branch.account.key[0] == "user")
    return sum(line.size for line in lines if line)


def warnings(core: Core) -> list[str]:
    if not (ledger := core.state.ledger):
        return []
    capacity = ledger.capacity()
    missing = missing_resources(ledger.directory, capacity)
    unknown = [f"a quota or limit names {resource}, and the machine has none" for resource in missing]
    return [*unknown, *oversold(ledger.directory, capacity)]


def check_counts(core: Core) -> None:
    """Raises FluxschedError if a team names a count that the machine does not have."""
    if core.state.ledger:
        accounting.check_counts(core.state.ledger)

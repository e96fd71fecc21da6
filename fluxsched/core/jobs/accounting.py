"""Tells the ledger what jobs hold, and what is kept for them."""

from fluxsched.core.accounts.directory import Directory
from fluxsched.core.accounts.footprint import least_of, without_cores
from fluxsched.core.accounts.gauge import Gauge
from fluxsched.core.accounts.ledger import Holding, Ledger, Payer
from fluxsched.core.accounts.wording import missing_resources, never
from fluxsched.core.jobs.job import RunningJob
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.allocation import Owner
from fluxsched.core.model.job_state import PAUSED
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.teams import CORES, COUNT, NODES, AccountSettings
from fluxsched.core.resources.cluster import Cluster
from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.formats.request import Ask


def open_ledger(settings: AccountSettings, cluster: Cluster) -> Ledger | None:
    return Ledger(Directory(settings), cluster) if settings else None


def check_counts(ledger: Ledger) -> None:
    """Raises FluxschedError. A GPU model may only be out of service, and a node to come may bring a count."""
    for resource in () if ledger.cluster.growing else missing_resources(ledger.directory, ledger.capacity()):
        for team in ledger.settings.teams if resource.startswith(COUNT) else ():
            if resource in dict(team.quota + team.limit):
                name = quoted(resource.removeprefix(COUNT))
                raise FluxschedError(f"teams.{team.name}: the machine has no count named {name}")


def refusal(ledger: Ledger, ask: Ask, user: int, shape: Shape) -> str:
    """Why a new job is denied: its team, or a limit or cap that it is over by itself."""
    if why := ledger.directory.refusal(ask, user):
        return why
    account = ledger.payer_of(ask, user).account
    if shape.refusal or ask.gang or not any(gauge.hard for gauge in account.on_chain):
        return ""
    return never(account, ledger.demands.get(shape) or least_of(shape, ledger.models))


def keep(ledger: Ledger, owner: Owner, payer: Payer, room: Placement, now: float) -> None:
    ledger.hold(owner, Holding(payer, ledger.footprint(room)), now) if room else ledger.release(owner, now)


def charge(ledger: Ledger, job: RunningJob, now: float, payer: Payer | None = None) -> None:
    """For what the job holds now. One that was paused for another job has given its cores up."""
    footprint = ledger.footprint(job.placement)
    if job.state is PAUSED and not job.by_hand:
        footprint = without_cores(footprint)
    old = ledger.holdings.get(job.owner)
    if not old or old.footprint != footprint:
        ledger.hold(job.owner, Holding(payer or ledger.payer_of(job.ask, job.user), footprint), now)


def may_resume(ledger: Ledger, party: list[RunningJob]) -> bool:
    """Whether the cores of these paused jobs fit under their limits and caps again."""
    holdings = [(job, held) for job in party if (held := ledger.holdings.get(job.owner))]
    cores = sum(ledger.cluster.amounts(job.placement).millicores for job, _ in holdings)
    uncounted = cores - sum(held.footprint.amounts.get(CORES, 0) for _, held in holdings)
    gauges = (gauge for _, held in holdings for gauge in held.payer.account.on_chain)
    return not any(
        each.hard and each.resource == CORES and cores <= each.most < each.held.amount + uncounted
        for each in gauges
    )


def over_bounds(ledger: Ledger, nominee: Owner) -> list[Gauge]:
    """The limits and caps that a nominee, which counts already, is over until its victims have gone."""
    held = ledger.holdings[nominee]
    gauges = held.payer.account.on_chain
    return [
        each for each in gauges if each.hard and each.overdrawn and each.resource in held.footprint.amounts
    ]


def is_relieved(ledger: Ledger, gauges: list[Gauge], going: list[RunningJob]) -> bool:
    """Whether each of them counts some job that is giving way."""
    chains = [held.payer.account.on_chain for job in going if (held := ledger.holdings.get(job.owner))]
    return all(any(gauge in chain for chain in chains) for gauge in gauges)


def is_alike(ledger: Ledger, nominee: Owner, fit: list[Placement]) -> bool:
    """Whether another fit counts just as the nominee's own does."""
    held, other = ledger.holdings[nominee], ledger.footprint(ledger.cluster.join(fit))
    by_node = any(gauge.resource == NODES for gauge in held.payer.account.on_chain)
    return other.amounts == held.footprint.amounts and not (by_node and other.placement.shares)

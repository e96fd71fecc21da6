"""A gang counts whole, for one account."""

from fluxsched.core.accounts.footprint import Footprint, named
from fluxsched.core.accounts.ledger import Ledger, Payer
from fluxsched.core.accounts.wording import never
from fluxsched.core.gangs.gang_shape import GangShape
from fluxsched.core.jobs.job import PendingJob
from fluxsched.core.matching.need import size_of
from fluxsched.core.matching.shape import JobShape


def pay_together(
    ledger: Ledger, shape: GangShape, members: list[tuple[PendingJob, JobShape]]
) -> tuple[Payer, GangShape, str]:
    """The payer, the shape to queue, and why the gang is denied.

    Where its oldest members would be over a limit or cap by themselves, its smallest go first.
    """
    payers = [ledger.payer_of(job.ask, job.user) for job, _ in members]
    payer = ledger.like(payers[0], firm=any(each.firm for each in payers))
    if len(teams := sorted({each.account.key[1] or "no team" for each in payers})) > 1:
        return payer, shape, f"its members are in different teams, {teams[0]} and {teams[1]}"

    def refusal(shape: GangShape) -> str:
        size = size_of(shape.needs)
        return "" if shape.refusal else never(payer.account, Footprint(named(size.amounts, size.whole)))

    if refusal(shape):
        by_size = sorted(members, key=lambda each: (each[1].size.gpus, each[1].size.cores))
        shape = GangShape(shape.cluster, shape.steps, shape.terms, by_size)
    return (
        payer,
        shape,
        refusal(shape) or ("" if shape.refusal else never(payer.account, ledger.demand(shape))),
    )

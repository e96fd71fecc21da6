"""Why a job waits for its team or its user."""

from fluxsched.core.accounts.gauge import Gauge
from fluxsched.core.accounts.reclaim import nearest_quotas
from fluxsched.core.accounts.wording import in_figures, waits_for
from fluxsched.core.engine.core import Core
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.pending.shared_class import SharedClass


def barrier_of(core: Core, entry: QueueEntry) -> Gauge | None:
    """For a queued entry."""
    pending = core.state.pending
    job_class = pending.class_of(entry)
    if not (entry.payer and pending.shared and isinstance(job_class, SharedClass)) or job_class.aside:
        return None
    stalled = pending.shared.stalled.get(job_class.leaf_of(entry))
    return entry.payer.barrier(job_class.demand) or (stalled[0] if stalled else None)


def barred_reason(core: Core, entry: QueueEntry, figures: bool = False) -> str:
    """Empty if no quota, limit or cap bars the entry."""
    if not (entry.payer and (gauge := barrier_of(core, entry))):
        return ""
    return in_figures(gauge, entry.payer.ledger.demand(entry.shape)) if figures else waits_for(gauge)


def about_lending(core: Core, entry: QueueEntry, now: float) -> str:
    """For an entry in line that the machine has no room for: what to add about borrowing and taking back."""
    if not (payer := entry.payer) or not payer.ledger.directory.teams:
        return ""
    demand, candidates = payer.ledger.demand(entry.shape), core.preemption.candidates
    if payer.account.standing(demand):
        gauge = next(each for each in payer.account.on_chain if not each.hard and each.exceeded_by(demand))
        return f"; it has to borrow what is idle, since {in_figures(gauge, demand, alone=False)}"
    if not candidates.may_reclaim(entry):
        return ""
    claim, obstacle = candidates.claim(entry), ""
    for each in candidates.all.values():
        held = payer.ledger.holdings.get(each.job.owner)
        if not (held and claim.owns_against(held.payer.account.team)):
            continue
        if any(gauge.overdrawn for gauge in nearest_quotas(held)) and each.job.placement.touches(
            entry.shape.reach
        ):
            team = held.payer.account.key[1] or "work of no team"
            if not claim.may_preempt([held], each.job.priority):
                obstacle = obstacle or f"taking job {each.job.id} back would push {team} below its own quota"
            elif each.preemptible_at > now:
                obstacle = f"job {each.job.id} of {team} borrows, and is not preemptible yet"
                break
    return f"; it is within its team's quota{', but ' * bool(obstacle)}{obstacle}"

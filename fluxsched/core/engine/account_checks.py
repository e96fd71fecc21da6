"""Compares the gauges, and the order that follows from them, with a fresh count. It is for tests."""

from collections import Counter
from collections.abc import Callable

from fluxsched.core.accounts.gauge import Gauge
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.model.allocation import JOB
from fluxsched.core.pending.shared_class import SharedClass
from fluxsched.core.pending.shared_order import SharedOrder


def check_accounts(
    state: SchedulerState, shared: SharedOrder, require: Callable[[object, str], None]
) -> None:
    ledger = shared.ledger
    accounts = ledger.tree.accounts.values()
    fresh = {
        gauge: Gauge(gauge.bound, gauge.team, gauge.resource, gauge.most)
        for account in accounts
        for gauge in account.on_chain
    }
    for owner, holding in ledger.holdings.items():
        require(
            owner.kind is not JOB or owner.id in state.jobs.running, f"{owner} has ended, and still counts"
        )
        for gauge in holding.payer.account.on_chain:
            fresh[gauge].add(holding.footprint, holding.payer.firm, 1)
    for gauge, again in fresh.items():
        same = (gauge.held.amount, gauge.firm.amount) == (again.held.amount, again.firm.amount)
        require(same, f"the gauge of {gauge.resource} for {gauge.team!r} is off")
    waiting = Counter(job.payer.account.team for job in state.jobs.waiting if job.payer)
    require(all(each.waiting == waiting[each] for each in accounts), "a team's count of waiting jobs is off")
    for job_class in () if shared.dirty or shared.outdated else state.pending.classes.values():
        assert isinstance(job_class, SharedClass)
        keys = []
        for entry in job_class.entries():
            assert entry.payer
            free = (
                not entry.payer.barrier(job_class.demand) and job_class.leaf_of(entry) not in shared.stalled
            )
            require(free == job_class.admits(entry), f"job {entry.id} is wrongly barred or in line")
            keys += [entry.key()] * free
        require(job_class.first == min(keys, default=None), "a class is out of order")

"""The frozen copy of the core from which a query looks ahead."""

from collections.abc import Iterable
from copy import copy

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.accounts.account import Account
from fluxsched.core.accounts.ledger import Holding, Ledger
from fluxsched.core.engine.core import Core
from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.model.allocation import FOREVER, JOB, Allocation, Owner
from fluxsched.core.model.job_state import PARKED
from fluxsched.core.model.settings import Settings
from fluxsched.core.model.slices import Slices
from fluxsched.core.model.unit_count import UNCOUNTED
from fluxsched.core.pending.pending_jobs import PendingJobs
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.planning.planner import Planner
from fluxsched.core.policies.queues import Queues
from fluxsched.core.timeline.timeline import PlannedStart, Timeline

_PREEMPTORS = 4  # how many of the first entries are checked for a start by preemption
_SLICE_ENTRIES = 32


class Preemptor(Struct):
    planned: PlannedStart
    victims: frozenset[int]


class Survey(Struct):
    """What is looked up in earlier slices than the copy. Some of it may be outdated by then."""

    preemptors: list[Preemptor]
    barred: list[QueueEntry]  # some that wait for a quota


class Accounts(Struct):
    model: Ledger  # the live one, only for its teams and their past
    holdings: dict[Owner, Holding]
    ends: dict[Owner, float]  # of the holdings that end otherwise than their allocations


class PlanInput(Struct):
    now: float
    settings: Settings
    queues: Queues
    timeline: Timeline  # a copy, with the nodes that were up
    entries: list[QueueEntry]  # copies of the first in line
    further: dict[int, list[QueueEntry]]  # copies of each queued gang's members above its minimum
    promising: bool
    planned_starts: dict[int, PlannedStart]
    preemptors: list[Preemptor]
    cut: dict[Owner, list[Allocation]]  # what preemption will make of these allocations
    accounts: Accounts | None


def twin_of(entry: QueueEntry) -> QueueEntry:
    twin = copy(entry)
    twin.state = PARKED
    return twin


def survey(core: Core, now: float, near: Account | None = None) -> Slices[Survey]:
    """It looks at the live core afresh in each slice. The barred entries of the account `near` come first."""
    preemptors = yield from _find_preemptors(core, now)
    if barred := core.state.pending.barred(core.settings.plan_depth, near):
        yield
    return Survey(preemptors, barred)


def _find_preemptors(core: Core, now: float) -> Slices[list[Preemptor]]:
    """Those of the first entries that will start by preempting, each on other nodes than the ones before."""
    pending, taken = core.state.pending, BitMap()
    found: list[Preemptor] = []
    for key in pending.first(_PREEMPTORS) if core.preemption.candidates.all else ():
        if not pending.in_line(entry := key.entry):
            continue
        pool = pending.class_of(entry).pool
        if (found or core.state.planner.may_go_next(entry.key(), pool)) and (
            each := core.preemption.plan.find(entry, pool.usable - taken, now)
        ):
            planned, victims = each
            found.append(Preemptor(planned, frozenset(job.id for victim in victims for job in victim.jobs)))
            taken |= planned.witness.ranks
        yield
    return found


def freeze(core: Core, now: float, found: Survey) -> PlanInput:
    state, backfill, pending = core.state, core.state.planner.backfill, core.state.pending
    live = [key.entry for key in pending.first(state.settings.plan_depth)]
    live += [entry for entry in found.barred if pending.can_run(entry) and not pending.in_line(entry)]
    preemptors = [each for each in found.preemptors if pending.in_line(each.planned.entry)]
    cut = core.preemption.plan.spoken_for(now)
    for each in preemptors:
        for terms in filter(None, map(core.preemption.candidates.all.get, each.victims)):
            owner = terms.job.owner
            if not terms.pausable and (
                held := state.timeline.allocations.get(owner)
            ):  # a paused job comes back
                end = min(each.planned.start, held.end)
                cut.setdefault(owner, [Allocation(end, owner, held.placement, UNCOUNTED)])
    return PlanInput(
        now, state.settings, state.queues, state.timeline.copy(), list(map(twin_of, live)),
        _further_members(core, live), backfill.promising, dict(backfill.promises()), preemptors, cut,
        _accounts(core, state.ledger, now, cut) if state.ledger else None,
    )  # fmt: skip


def _accounts(core: Core, ledger: Ledger, now: float, cut: dict[Owner, list[Allocation]]) -> Accounts:
    state = core.state
    ends = {owner: min(part.end for part in parts) for owner, parts in cut.items() if parts}
    ends |= {Owner(JOB, job): core.running[job].expiration or FOREVER for job in state.loans}
    ends |= {job.owner: now for job in state.jobs.leaving.values()}
    for each in core.preemption.nominations.values():
        ends[each.owner] = max(now, each.due(state.jobs)) + each.entry.duration
    return Accounts(ledger, ledger.holdings.copy(), ends)


def twin_for(pending: PendingJobs, entry: QueueEntry) -> QueueEntry:
    """A copy that a fork can queue."""
    twin = copy(entry)
    twin.payer = pending.shared.ledger.like(entry.payer) if pending.shared and entry.payer else None
    return twin


def _further_members(core: Core, entries: list[QueueEntry]) -> dict[int, list[QueueEntry]]:
    """Taking the oldest members of each gang to be its minimum."""
    further, left = {}, core.settings.plan_depth
    for entry in entries if core.gangs.all else ():
        if isinstance(entry, GangEntry) and left > 0 and not (gang := core.gangs.all[entry.gang]).stale:
            members = gang.further(left) if len(gang.waiting) > gang.terms.min else []
            further[entry.id] = [
                twin_of(job) for job in members if job.id != entry.id and not job.shape.refusal
            ]
            left -= len(further[entry.id])
    return further


class Fork(Planner):
    def close(self) -> None:
        super().close()
        self.pending.close()


def fork(plan: PlanInput, more: Iterable[QueueEntry] = (), promise_all: bool = False) -> Slices[Planner]:
    """A planner of its own. Close it after use: it listens to its timeline, which makes a cycle."""
    timeline, accounts = plan.timeline.copy(), plan.accounts
    ledger = Ledger(accounts.model.directory, timeline.cluster, accounts.model) if accounts else None
    pending = PendingJobs(timeline.cluster, timeline.changes, ledger)
    try:
        planned_starts = yield from _fill(pending, plan, more)
    except GeneratorExit:
        pending.close()
        raise
    planner = Fork(timeline, pending, plan.queues, plan.settings, promise_all)
    planner.backfill.adopt(planned_starts)
    return planner


def _fill(pending: PendingJobs, plan: PlanInput, more: Iterable[QueueEntry]) -> Slices[list[PlannedStart]]:
    planned_starts = []
    if pending.shared and plan.accounts:
        ledger = pending.shared.ledger
        for count, (owner, held) in enumerate(plan.accounts.holdings.items(), 1):
            ledger.hold(owner, Holding(ledger.like(held.payer), held.footprint), plan.now)
            if count % _SLICE_ENTRIES == 0:
                yield
        pending.reorder(plan.now)
    for count, entry in enumerate([*plan.entries, *more], 1):
        pending.add(twin := twin_for(pending, entry))
        if (old := plan.planned_starts.get(entry.id)) and pending.in_line(twin):
            planned_starts.append(PlannedStart(twin, old.start, old.fit, old.witness))
        if count % _SLICE_ENTRIES == 0:
            pending.reorder(plan.now)
            yield
    pending.reorder(plan.now)
    return planned_starts

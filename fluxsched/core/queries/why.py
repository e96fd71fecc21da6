"""The whole explanation of one job's wait."""

from itertools import islice, pairwise

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.core.accounts.gauge import Gauge
from fluxsched.core.engine.core import Core
from fluxsched.core.jobs.job import PendingJob
from fluxsched.core.matching.denial import describe
from fluxsched.core.matching.need import leaves
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.allocation import FOREVER, JOB
from fluxsched.core.model.job_state import NOMINATED
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.slices import Late, Slices, never_late, unless_late
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.queries.forecast import Start, forecast
from fluxsched.core.queries.plan_input import (
    Accounts,
    PlanInput,
    freeze,
    survey,
    twin_of,
)
from fluxsched.core.queries.quota_reasons import about_lending, barred_reason, barrier_of
from fluxsched.core.queries.reasons import entry_of, plain_reason, reason
from fluxsched.core.queries.trials import Question, Trials, Variant, run_trials
from fluxsched.core.timeline.timeline import PlannedStart, Timeline
from fluxsched.core.timeline.witness import hidden

MOST_BLOCKERS = 20


class NodeCounts(Struct):
    """Each node counts once, under the first cause that rules it out. `free` are those that none does."""

    total: int
    constraint: int
    size: int
    down: int
    busy: int
    reserved: int
    free: int


class Explanation(Struct):
    reason: str
    needs: str
    nodes: NodeCounts
    t_estimate: float | None = None
    running: list[int] = field(default_factory=list)  # the running jobs that it waits for
    ahead: list[int] = field(default_factory=list)  # the waiting jobs that it waits for
    largest: Variant | None = None
    longest: Variant | None = None
    partial: bool = False  # its time ran out


def explain_wait(core: Core, job: PendingJob, now: float, late: Late = never_late) -> Slices[Explanation]:
    """It tells how things were at one moment. The job may have left the queue by the end."""
    state, pending = core.state, core.state.pending
    surveyed = yield from survey(core, now, job.payer.account if job.payer else None)
    job = core.waiting.get(job.id) or job  # it may have been filed anew
    entry, scope = entry_of(core, job), state.scope(job.ask, job.user)
    if core.waiting.get(job.id) is None or entry is None:
        text = plain_reason(core, job, True) if core.waiting.get(job.id) else "it has just left the queue"
        own = state.shapes.peek(job.ask.request, scope)
        return Explanation(text, describe(own.needs), _count_nodes(state.timeline, own, job, now, []))
    text, needs = reason(core, entry, now), describe(entry.shape.needs)
    if entry.state is NOMINATED:
        nomination = core.preemption.nominations[entry.id]
        victims = [each for each in nomination.victims if each in core.running][:MOST_BLOCKERS]
        counts = _count_nodes(state.timeline, entry.shape, entry, now, [])
        return Explanation(text, needs, counts, nomination.due(state.jobs), victims)
    plan, aside = freeze(core, now, surveyed), not pending.can_run(entry)
    barrier = barrier_of(core, entry) if entry.payer else None
    if entry.payer and not aside:
        text = barred_reason(core, entry, figures=True) or text + about_lending(core, entry, now)
    planned = {each.id for each in plan.entries}
    beyond = [twin_of(key.entry) for key in pending.fronts() if key.id not in planned]
    in_fork = entry.id in planned or any(each.shape is entry.shape for each in [*plan.entries, *beyond])
    heads = pending.pools.heads(entry.shape.reach) if core.preemption.candidates.all else []
    foreseen = {head.id: core.preemption.plan.peek(head.entry, pool) for head, pool in heads}
    entry = twin_of(entry)
    if aside:  # it may still be filed under the accounts before these
        entry.payer = state.ledger.payer_of(job.ask, job.user) if state.ledger else None
    may_borrow = bool(barrier and not barrier.hard)
    question = Question(job, entry, state.shapes, scope, beyond, foreseen, in_fork and not aside, may_borrow)
    tried = yield from unless_late(run_trials(question, plan), late)
    trials = tried or Trials()
    if trials.starts_if_preemptible:
        text += "; this job could start now if it were preemptible"
    counts = _count_nodes(plan.timeline, entry.shape, entry, now, trials.protected)
    explanation = Explanation(
        text, needs, counts, largest=trials.largest, longest=trials.longest, partial=not tried
    )
    if not aside:
        found = yield from forecast(plan, [entry.id], late)
        explanation.running, explanation.ahead = _blockers(plan, entry, found.starts)
        if barrier and plan.accounts:
            explanation.running, explanation.ahead = _counted_in(plan, plan.accounts, barrier), []
        explanation.t_estimate = found.time_of(plan, entry.id, job)
        explanation.partial |= found.partial
    return explanation


def _count_nodes(
    timeline: Timeline, shape: Shape, entry: QueueEntry, now: float, protected: list[PlannedStart]
) -> NodeCounts:
    cluster, view = timeline.cluster, timeline.view

    def roomy(ranks: BitMap) -> BitMap:
        found = ranks & view.idle
        for need in {each.unit: each for each, _ in leaves(shape.needs) if not each.whole}.values():
            found.update(
                [rank for rank in ranks & view.open & need.eligible if view.room(rank, need.unit, 1)]
            )
        return found

    matching, eligible = shape.matching & cluster.present, shape.eligible & cluster.present
    up = eligible & cluster.up
    with_room = roomy(up)
    unreserved = timeline.calendar.allow(with_room, now, now + entry.duration, shape.reserved_for)
    with hidden(view, unreserved, [each for each in protected if each.entry.id != entry.id]) as allowed:
        free = len(roomy(allowed))
    sizes = [len(cluster.present), len(matching), len(eligible), len(up), len(with_room), free]
    return NodeCounts(*[sizes[0], *(before - after for before, after in pairwise(sizes)), free])


def _blockers(plan: PlanInput, entry: QueueEntry, starts: dict[int, Start]) -> tuple[list[int], list[int]]:
    """The running and the waiting jobs that have its place before it does, the last to leave first."""
    cluster, anywhere = plan.timeline.cluster, Placement(entry.shape.eligible, {})
    own = starts.get(entry.id) or Start(2 * FOREVER, anywhere)
    place = own.placement or anywhere
    ranks = cluster.reach(place)
    running = (
        each.owner.id
        for each in reversed(plan.timeline.by_end)
        if each.owner.kind is JOB
        and (each.end <= own.time or each.owner.id in own.victims)
        and each.placement.touches(ranks)
        and cluster.common(each.placement, place)
    )
    earlier = sorted(((each.time, job) for job, each in starts.items() if each.time < own.time), reverse=True)
    ahead = [job for _, job in earlier if not starts[job].placement or starts[job].placement.touches(ranks)]
    return list(islice(running, MOST_BLOCKERS)), ahead[:MOST_BLOCKERS]


def _counted_in(plan: PlanInput, accounts: Accounts, gauge: Gauge) -> list[int]:
    """The running jobs that hold what a quota, limit or cap counts, the first to end first."""
    running = (
        each.owner.id
        for each in plan.timeline.by_end
        if each.owner.kind is JOB and (held := accounts.holdings.get(each.owner))
        if gauge in held.payer.account.on_chain and gauge.resource in held.footprint.amounts
    )
    return list(islice(running, MOST_BLOCKERS))

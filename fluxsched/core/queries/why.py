"""The whole explanation of one job's wait."""

from collections.abc import Callable
from contextlib import closing
from itertools import islice, pairwise

from msgspec import Struct, field
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.accounts.gauge import Gauge
from fluxsched.core.engine.core import Core
from fluxsched.core.jobs.job import PendingJob, public_fields
from fluxsched.core.matching.denial import describe
from fluxsched.core.matching.need import leaves
from fluxsched.core.matching.search import UNBOUNDED, Budget
from fluxsched.core.matching.shape import Shape, ShapeScope
from fluxsched.core.model.allocation import FOREVER, JOB
from fluxsched.core.model.job_state import NOMINATED, PARKED
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.slices import Slices
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.planning.planner import Planner
from fluxsched.core.queries.forecast import Start, forecast, run_now, shown_time
from fluxsched.core.queries.plan_input import (
    Accounts,
    PlanInput,
    find_preemptors,
    fork,
    freeze,
    twin_for,
    twin_of,
)
from fluxsched.core.queries.quota_reasons import about_lending, barred_reason, barrier_of
from fluxsched.core.queries.reasons import entry_of, plain_reason, reason
from fluxsched.core.timeline.timeline import PlannedStart, Timeline
from fluxsched.core.timeline.witness import Starts, hidden
from fluxsched.formats.count import Count
from fluxsched.formats.request import Ask

MOST_BLOCKERS = 20
_PROBE = 2**64  # the id of a job that is only tried
_MARGIN = 0.02  # of a variant's time limit, for the time that it takes to submit it
_LEAST_MARGIN = 5.0


class NodeCounts(Struct):
    """Each node counts once, under the first cause that rules it out. `free` are those that none does."""

    total: int
    constraint: int
    size: int
    down: int
    busy: int
    reserved: int
    free: int


class Variant(Struct):
    """The job with its outermost count and its time limit changed, such that a new one would start now."""

    type: str
    count: int
    duration: float  # 0: no limit


class Explanation(Struct):
    reason: str
    needs: str
    nodes: NodeCounts
    t_estimate: float | None = None
    running: list[int] = field(default_factory=list)  # the running jobs that it waits for
    ahead: list[int] = field(default_factory=list)  # the waiting jobs that it waits for
    largest: Variant | None = None
    longest: Variant | None = None


def explain_wait(core: Core, job: PendingJob, now: float) -> Slices[Explanation]:
    """It tells how things were at one moment. The job may have left the queue by the end."""
    state, pending = core.state, core.state.pending
    preemptors = yield from find_preemptors(core, now)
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
    plan, aside = freeze(core, now, preemptors, entry), not pending.can_run(entry)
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
    with closing((yield from fork(plan, beyond))) as planner:
        if foreseen:
            planner.backfill.foresee = lambda head, pool: foreseen.get(head.id)
        entry = twin_for(planner.pending, entry)
        pool = planner.pending.class_of(entry).pool if in_fork and not aside else None
        protected = planner.protected(entry.key(), pool, now) if pool else None
        explanation = Explanation(
            text, needs, _count_nodes(planner.timeline, entry.shape, entry, now, protected or [])
        )
        if not aside:
            starts = yield from forecast(plan, until=entry.id)
            explanation.running, explanation.ahead = _blockers(plan, entry, starts)
            if barrier and plan.accounts:
                explanation.running, explanation.ahead = _counted_in(plan, plan.accounts, barrier), []
            explanation.t_estimate = shown_time(plan, starts.get(entry.id))
        if not job.ask.gang:
            explanation.largest, explanation.longest = yield from _variants(
                core, planner, job, entry, scope, now
            )
        if barrier and not barrier.hard and entry.payer:
            yield from run_now(planner, now, {}, {})
            entry.id, entry.payer = _PROBE, entry.payer.ledger.like(entry.payer, firm=False)
            if _starts_now(planner, entry, now):
                explanation.reason += "; this job could start now if it were preemptible"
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


def _starts_now(planner: Planner, probe: QueueEntry, now: float) -> bool:
    """It leaves the fork as it was."""
    pending, promises = planner.pending, list(planner.backfill.promises().values())
    pending.add(probe)
    pending.reorder(now)
    key, pool = probe.key(), pending.class_of(probe).pool
    fits = pending.in_line(probe) and probe.shape.may_fit(planner.timeline.view, pool.usable)
    verdict = fits and planner.admit(key, pool, pending.pools.leads(key, pool), now, Budget(UNBOUNDED))
    pending.remove(probe)
    if not planner.backfill.promising:
        planner.backfill.adopt(promises)
    if not isinstance(verdict, Starts):
        return False
    payer = probe.payer
    return not (payer and payer.barrier(payer.ledger.footprint(planner.timeline.cluster.join(verdict.fit))))


def varied(ask: Ask, variant: Variant) -> Ask:
    first, *rest = ask.request.resources
    resources = (replace(first, count=Count(variant.count, variant.count)), *rest)
    return replace(ask, request=replace(ask.request, resources=resources), duration=variant.duration)


def _variants(
    core: Core, planner: Planner, job: PendingJob, twin: QueueEntry, scope: ShapeScope, now: float
) -> Slices[tuple[Variant | None, Variant | None]]:
    """The most of it that would start now with its time limit, and the longest limit for all of it."""
    first, queue = job.ask.request.resources[0], core.state.queues[job.ask.queue]
    yield from run_now(planner, now, {}, {})

    def starts(count: int, duration: float) -> bool:
        ask = varied(job.ask, Variant(first.type, count, duration))
        shape = core.state.shapes.peek(ask.request, scope)
        if shape.refusal or duration > queue.longest:
            return False
        probe = PendingJob(
            _PROBE, PARKED, twin.priority, now, queue.duration(ask), shape, ask=ask, user=job.user
        )
        probe.rank = queue.rank(public_fields(probe, ask, shape, probe.duration))
        probe.payer = twin.payer
        return _starts_now(planner, twin_for(planner.pending, probe), now)

    def most(top: int, test: Callable[[int], bool]) -> Slices[int]:
        low = 0
        while low < top:
            middle = (low + top + 1) // 2
            low, top = (middle, top) if test(middle) else (low, middle - 1)
            yield
        return low

    def longest_for(count: int) -> Slices[Variant | None]:
        if not count or not starts(count, 1):
            return None
        seconds = yield from most(int(limit or 2**31), lambda value: starts(count, value))
        seconds = int(seconds - max(_LEAST_MARGIN, min(60, seconds * _MARGIN)))
        return Variant(first.type, count, seconds) if seconds > 0 and starts(count, seconds) else None

    count, limit = first.count.min, job.ask.duration
    fewer = yield from most(count - 1, lambda value: starts(value, limit))
    longest = yield from longest_for(count)
    if not fewer and not longest:  # only one that is both smaller and shorter could start
        longest = yield from longest_for((yield from most(count - 1, lambda value: starts(value, 1))))
    return Variant(first.type, fewer, limit) if fewer else None, longest

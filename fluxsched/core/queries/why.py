"""The whole account of one job's wait. It only reads, in slices."""

from collections.abc import Callable
from itertools import pairwise

from msgspec import Struct, field
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.engine.core import Core
from fluxsched.core.jobs.state import PendingJob
from fluxsched.core.matching.denial import describe
from fluxsched.core.matching.need import leaves
from fluxsched.core.matching.search import UNBOUNDED, Budget
from fluxsched.core.matching.shape import JobShape, Shape
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import FOREVER, QueueEntry
from fluxsched.core.policies.planner import Planner
from fluxsched.core.queries.annotations import nomination_time, shown_time
from fluxsched.core.queries.forecast import Slices, Start, forecast, fork, run_now
from fluxsched.core.queries.reasons import entry_of, plain_reason, reason
from fluxsched.core.timeline.witness import hidden
from fluxsched.formats.count import Count
from fluxsched.formats.request import Ask

MOST_BLOCKERS = 20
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
    state = core.state
    entry = entry_of(core, job)
    own = state.shapes.peek(job.ask.request, state.scope(job.user))
    if entry is None:
        return Explanation(
            plain_reason(core, job, True), describe(own.needs), _count_nodes(core, own, job, now, None)
        )
    text, needs = reason(core, entry, now), describe(entry.shape.needs)
    if nomination := core.preemption.nomination_of(entry):
        victims = [each for each in nomination.victims if each in state.running][:MOST_BLOCKERS]
        return Explanation(
            text,
            needs,
            _count_nodes(core, entry.shape, entry, now, None),
            nomination_time(core, nomination),
            victims,
        )
    queue, depth = state.planner.queue, state.settings.plan_depth
    aside = queue.classes[entry.shape].aside
    keys = queue.first(depth)
    beyond = [key for key in queue.fronts() if key > keys[-1]] if keys else []
    planner = yield from fork(state, keys + beyond)
    if core.preemption.candidates.all:
        planner.policy.foresee = core.preemption.plan.reader()
    account = Explanation(text, needs, _count_nodes(core, entry.shape, entry, now, planner))
    if not aside:
        starts = yield from forecast(core, keys, now, until=entry.id)
        account.running, account.ahead = _blockers(core, entry, starts)
        account.t_estimate = shown_time(core, starts.get(entry.id))
    if not job.ask.gang:
        account.largest, account.longest = yield from _variants(core, planner, job, now)
    return account


def _count_nodes(
    core: Core, shape: Shape, entry: QueueEntry, now: float, planner: Planner | None
) -> NodeCounts:
    cluster = core.cluster
    timeline = planner.timeline if planner else core.state.timeline
    view = timeline.view.copy() if planner is None else timeline.view

    def roomy(ranks: BitMap) -> BitMap:
        found = ranks & view.idle
        for need in {each.unit: each for each, _ in leaves(shape.needs) if not each.whole}.values():
            partial = ranks & view.open & need.eligible
            found.update(
                [rank for rank in partial if cluster.type_of[rank].capacity(view.partial[rank], need.unit, 1)]
            )
        return found

    matching, eligible = shape.matching & cluster.present, shape.eligible & cluster.present
    up = eligible & cluster.up
    with_room = roomy(up)
    protected = []
    if planner and (job_class := planner.queue.classes.get(shape)) and job_class.pool.fronts:
        protected = planner.policy.protected(entry.key(), job_class.pool, now) or []
    unreserved = timeline.calendar.allow(with_room, now, now + entry.duration, shape.reserved_for)
    with hidden(view, unreserved, [each for each in protected if each.entry.id != entry.id]) as allowed:
        free = len(roomy(allowed))
    sizes = [len(cluster.present), len(matching), len(eligible), len(up), len(with_room), free]
    return NodeCounts(*[sizes[0], *(before - after for before, after in pairwise(sizes)), free])


def _blockers(core: Core, entry: QueueEntry, starts: dict[int, Start]) -> tuple[list[int], list[int]]:
    """The running and the waiting jobs that have its place before it does, the last to leave first."""
    state = core.state
    own = starts.get(entry.id) or Start(2 * FOREVER, Placement(entry.shape.eligible, {}))
    place = own.placement or Placement(entry.shape.eligible, {})
    ranks = place.ranks
    running: list[int] = []
    for end, holder, placement in reversed(state.timeline.by_end):
        if len(running) == MOST_BLOCKERS:
            break
        if (
            holder >= 0
            and (end <= own.time or holder in own.victims)
            and placement.touches(ranks)
            and core.cluster.common(placement, place)
        ):
            running.append(holder)
    earlier = sorted(((each.time, job) for job, each in starts.items() if each.time < own.time), reverse=True)
    ahead = [job for _, job in earlier if not starts[job].placement or starts[job].placement.touches(ranks)]
    return running, ahead[:MOST_BLOCKERS]


def varied(ask: Ask, variant: Variant) -> Ask:
    first, *rest = ask.request.resources
    resources = (replace(first, count=Count(variant.count, variant.count)), *rest)
    return replace(ask, request=replace(ask.request, resources=resources), duration=variant.duration)


def _variants(
    core: Core, planner: Planner, job: PendingJob, now: float
) -> Slices[tuple[Variant | None, Variant | None]]:
    """The most of it that would start now with its time limit, and the longest limit for all of it."""
    state, first = core.state, job.ask.request.resources[0]
    yield from run_now(planner, now, {})
    promises = dict(planner.policy.promises())

    def starts(count: int, duration: float) -> bool:
        ask = varied(job.ask, Variant(first.type, count, duration))
        shape: JobShape = state.shapes.peek(ask.request, state.scope(job.user))
        if shape.refusal:
            return False
        probe = PendingJob(2**64, job.priority, now, duration or FOREVER, shape, ask=ask, user=job.user)
        if state.order:
            probe.rank = state.rank_of(probe, shape)
        planner.add(probe)
        job_class, key = planner.queue.classes[shape], probe.key()
        fits = not job_class.aside and shape.may_fit(planner.timeline.view, job_class.pool.usable)
        leading = fits and planner.queue.leads(key, job_class.pool)
        verdict = fits and planner.policy.admit(key, job_class.pool, leading, now, Budget(UNBOUNDED))
        planner.remove(probe)
        planner.policy.adopt(promises)
        return isinstance(verdict, list)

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

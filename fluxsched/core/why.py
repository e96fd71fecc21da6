"""The whole account of one job's wait. It only reads, in slices."""

from collections.abc import Callable
from itertools import pairwise

from msgspec import Struct, field
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.annotations import claim_time, shown_time
from fluxsched.core.books import Job
from fluxsched.core.core import Core
from fluxsched.core.denial import describe
from fluxsched.core.forecast import Slices, Start, forecast, fork, run_now
from fluxsched.core.lane import FOREVER, Group
from fluxsched.core.need import leaves
from fluxsched.core.placement import Placement
from fluxsched.core.planner import Planner
from fluxsched.core.reasons import group_of, plain_reason, reason
from fluxsched.core.search import UNBOUNDED, Budget
from fluxsched.core.shape import JobShape, Shape
from fluxsched.core.witness import hidden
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


class Account(Struct):
    reason: str
    needs: str
    nodes: NodeCounts
    t_estimate: float | None = None
    running: list[int] = field(default_factory=list)  # the running jobs that it waits for
    ahead: list[int] = field(default_factory=list)  # the waiting jobs that it waits for
    largest: Variant | None = None
    longest: Variant | None = None


def explain_wait(core: Core, job: Job, now: float) -> Slices[Account]:
    books = core.books
    group = group_of(core, job)
    own = books.shapes.peek(job.ask.request, books.siting(job.user))
    if group is None:
        return Account(
            plain_reason(core, job, True), describe(own.needs), _count_nodes(core, own, job, now, None)
        )
    text, needs = reason(core, group, now), describe(group.shape.needs)
    if claim := core.preemption.claim_of(group):
        victims = [each for each in claim.victims if each in books.running][:MOST_BLOCKERS]
        return Account(
            text, needs, _count_nodes(core, group.shape, group, now, None), claim_time(core, claim), victims
        )
    queue, depth = books.planner.queue, books.settings.plan_depth
    aside = queue.lanes[group.shape].aside
    keys = queue.first(depth)
    beyond = [key for key in queue.fronts() if key > keys[-1]] if keys else []
    planner = yield from fork(books, keys + beyond)
    if core.preemption.candidates.all:
        planner.rule.foresee = core.preemption.foresight.reader()
    account = Account(text, needs, _count_nodes(core, group.shape, group, now, planner))
    if not aside:
        starts = yield from forecast(core, keys, now, until=group.id)
        account.running, account.ahead = _blockers(core, group, starts)
        account.t_estimate = shown_time(core, starts.get(group.id))
    if not job.ask.gang:
        account.largest, account.longest = yield from _variants(core, planner, job, now)
    return account


def _count_nodes(core: Core, shape: Shape, group: Group, now: float, planner: Planner | None) -> NodeCounts:
    machine = core.machine
    board = planner.board if planner else core.books.board
    view = board.view.copy() if planner is None else board.view

    def roomy(ranks: BitMap) -> BitMap:
        found = ranks & view.idle
        for need in {each.unit: each for each, _ in leaves(shape.needs) if not each.whole}.values():
            partial = ranks & view.open & need.eligible
            found.update(
                [rank for rank in partial if machine.kind_of[rank].capacity(view.partial[rank], need.unit, 1)]
            )
        return found

    matching, eligible = shape.matching & machine.present, shape.eligible & machine.present
    up = eligible & machine.up
    with_room = roomy(up)
    protected = []
    if planner and (lane := planner.queue.lanes.get(shape)) and lane.pool.fronts:
        protected = planner.rule.protected(group.key(), lane.pool, now) or []
    unreserved = board.calendar.allow(with_room, now, now + group.duration, shape.guest)
    with hidden(view, unreserved, [each for each in protected if each.group.id != group.id]) as allowed:
        free = len(roomy(allowed))
    sizes = [len(machine.present), len(matching), len(eligible), len(up), len(with_room), free]
    return NodeCounts(*[sizes[0], *(before - after for before, after in pairwise(sizes)), free])


def _blockers(core: Core, group: Group, starts: dict[int, Start]) -> tuple[list[int], list[int]]:
    """The running and the waiting jobs that have its place before it does, the last to leave first."""
    books = core.books
    own = starts.get(group.id) or Start(2 * FOREVER, Placement(group.shape.eligible, {}))
    place = own.placement or Placement(group.shape.eligible, {})
    ranks = place.ranks
    running: list[int] = []
    for end, holder, placement in reversed(books.board.by_end):
        if len(running) == MOST_BLOCKERS:
            break
        if (
            holder >= 0
            and (end <= own.time or holder in own.victims)
            and placement.touches(ranks)
            and core.machine.common(placement, place)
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
    core: Core, planner: Planner, job: Job, now: float
) -> Slices[tuple[Variant | None, Variant | None]]:
    """The most of it that would start now with its time limit, and the longest limit for all of it."""
    books, first = core.books, job.ask.request.resources[0]
    yield from run_now(planner, now, {})
    promises = dict(planner.rule.promises())

    def starts(count: int, duration: float) -> bool:
        ask = varied(job.ask, Variant(first.type, count, duration))
        shape: JobShape = books.shapes.peek(ask.request, books.siting(job.user))
        if shape.refusal:
            return False
        probe = Job(2**64, job.priority, now, duration or FOREVER, shape, ask=ask, user=job.user)
        if books.order:
            probe.rank = books.rank_of(probe, shape)
        planner.add(probe)
        lane, key = planner.queue.lanes[shape], probe.key()
        fits = not lane.aside and shape.may_fit(planner.board.view, lane.pool.usable)
        leading = fits and planner.queue.leads(key, lane.pool)
        verdict = fits and planner.rule.admit(key, lane.pool, leading, now, Budget(UNBOUNDED))
        planner.remove(probe)
        planner.rule.adopt(promises)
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

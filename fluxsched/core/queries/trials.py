"""Tries a waiting job, and smaller and shorter ones like it, on a fork: which would start now?"""

from collections.abc import Callable
from contextlib import closing

from msgspec import Struct, field
from msgspec.structs import replace

from fluxsched.core.jobs.job import PendingJob, public_fields
from fluxsched.core.matching.search import UNBOUNDED, Budget
from fluxsched.core.matching.shape import Shapes, ShapeScope
from fluxsched.core.model.job_state import PARKED
from fluxsched.core.model.slices import Slices
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.planning.planner import Planner
from fluxsched.core.queries.forecast import run_now
from fluxsched.core.queries.plan_input import PlanInput, fork, twin_for
from fluxsched.core.timeline.timeline import PlannedStart
from fluxsched.core.timeline.witness import Starts
from fluxsched.formats.count import Count
from fluxsched.formats.request import Ask

_PROBE = 2**64  # the id of a job that is only tried
_MARGIN = 0.02  # of a variant's time limit, for the time that it takes to submit it
_LEAST_MARGIN = 5.0


class Variant(Struct):
    """The job with its outermost count and its time limit changed, such that a new one would start now."""

    type: str
    count: int
    duration: float  # 0: no limit


class Question(Struct):
    """What is taken from the live core, beside the `PlanInput`."""

    job: PendingJob
    entry: QueueEntry  # a copy of what stands for it in the queue
    shapes: Shapes
    scope: ShapeScope
    beyond: list[QueueEntry]  # copies of the classes' first entries that lie past the plan's depth
    foreseen: dict[int, PlannedStart | None]  # by head: its start by preempting
    in_fork: bool  # its class is in the fork, and could run
    may_borrow: bool  # a quota bars it that a preemptible job may exceed


class Trials(Struct):
    protected: list[PlannedStart] = field(default_factory=list)  # what it must not delay
    largest: Variant | None = None
    longest: Variant | None = None
    starts_if_preemptible: bool = False


def run_trials(question: Question, plan: PlanInput) -> Slices[Trials]:
    trials, now = Trials(), plan.now
    with closing((yield from fork(plan, question.beyond))) as planner:
        if question.foreseen:
            planner.backfill.foresee = lambda head, pool: question.foreseen.get(head.id)
        entry = twin_for(planner.pending, question.entry)
        if question.in_fork:
            pool = planner.pending.class_of(entry).pool
            trials.protected = planner.protected(entry.key(), pool, now) or []
        if not question.job.ask.gang:
            trials.largest, trials.longest = yield from _variants(question, plan, planner, entry)
        if question.may_borrow and entry.payer:
            yield from run_now(planner, now, {}, {})
            entry.id, entry.payer = _PROBE, entry.payer.ledger.like(entry.payer, firm=False)
            trials.starts_if_preemptible = _starts_now(planner, entry, now)
    return trials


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
    question: Question, plan: PlanInput, planner: Planner, twin: QueueEntry
) -> Slices[tuple[Variant | None, Variant | None]]:
    """The most of it that would start now with its time limit, and the longest limit for all of it."""
    job, now = question.job, plan.now
    first, queue = job.ask.request.resources[0], plan.queues[job.ask.queue]
    yield from run_now(planner, now, {}, {})

    def starts(count: int, duration: float) -> bool:
        ask = varied(job.ask, Variant(first.type, count, duration))
        shape = question.shapes.peek(ask.request, question.scope)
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

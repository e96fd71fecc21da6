"""A reservation is a time and a witness: one placement that works then."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.placement import NOTHING, Placement
from fluxsched.core.pending.job_class import QueueEntry
from fluxsched.core.pending.pending_jobs import NodePool, PendingJobs
from fluxsched.core.resources.cluster import union
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.topology_level import first
from fluxsched.core.timeline.timeline import Allocation, Projection, Timeline

Verdict = Fit | float | None
"""Start with this fit; or only jobs of this shape up to this duration could start; or none of them fits."""


class PlannedStart(Struct, eq=False):
    """Never changed once made. Where counts of nodes are the whole answer, it has no witness."""

    entry: QueueEntry
    start: float
    fit: Fit
    witness: Placement = field(default_factory=lambda: NOTHING)

    @property
    def end(self) -> float:
        return self.start + self.entry.duration


@contextmanager
def hidden(view: FreeIndex, allowed: BitMap, planned_starts: Sequence[PlannedStart]) -> Iterator[BitMap]:
    """Take the witnesses out of a view for a while. Gives the nodes that are still allowed."""
    allowed = allowed - union(promise.witness.whole for promise in planned_starts)
    taken = []
    for promise in planned_starts:
        if shares := {rank: share for rank, share in promise.witness.shares.items() if rank in allowed}:
            taken.append(view.available(Placement(NOTHING.whole, shares)))
            view.take(taken[-1])
    try:
        yield allowed
    finally:
        for placement in taken:
            view.give(placement)


def thrifty(shape: Shape, view: FreeIndex, allowed: BitMap, idle_now: BitMap) -> Fit | None:
    """A fit on a later view that uses as few as it can of the nodes that are idle now, so that others may."""
    idle_now = idle_now & allowed
    if fit := shape.attempt(view, allowed - idle_now):
        return fit
    if not shape.attempt(view, allowed):
        return None

    def too_many(count: int) -> bool:
        return not shape.attempt(view, allowed - first(idle_now, count))

    spare = bisect_left(range(len(idle_now)), True, lo=1, key=too_many) - 1
    return shape.attempt(view, allowed - first(idle_now, spare)) or shape.attempt(view, allowed)


def allowed_at(timeline: Timeline, entry: QueueEntry, pool: NodePool, start: float) -> BitMap:
    return timeline.calendar.allow(pool.usable, start, start + entry.duration, entry.shape.reserved_for)


def fit_now(
    timeline: Timeline,
    entry: QueueEntry,
    pool: NodePool,
    now: float,
    avoid: Sequence[PlannedStart] = (),
    grow: bool = True,
) -> Verdict:
    """A fit that keeps off advance reservations and the witnesses in `avoid`."""
    shape, view, calendar = entry.shape, timeline.view, timeline.calendar
    end = now + entry.duration
    if not avoid and end <= calendar.first_start:
        fit = shape.attempt(view, pool.usable)
        return shape.grow(fit, view, pool.usable) if fit and grow else fit
    with hidden(view, allowed_at(timeline, entry, pool, now), avoid) as allowed:
        choices = (
            [allowed]
            if shape.reserved_for is None
            else [allowed & calendar.own(now, end, shape.reserved_for), allowed]
        )
        for nodes in choices:
            if fit := shape.attempt(view, nodes):
                return shape.grow(fit, view, nodes) if grow else fit
    if not shape.attempt(view, pool.usable):
        return None
    starts = [each.start for each in calendar.barring(now, end, shape.reserved_for)] + [
        each.start for each in avoid
    ]
    return max(starts, default=now) - now


def still_works(promise: PlannedStart, view: FreeIndex, allowed: BitMap) -> bool:
    return bool(promise.witness) and promise.witness.ranks <= allowed and view.covers(promise.witness)


class Projections:
    """One projection for each pool that has needed one, kept true as jobs start and end."""

    def __init__(self, timeline: Timeline, queue: PendingJobs) -> None:
        self._timeline, self._queue = timeline, queue
        self.by_pool: dict[NodePool, Projection] = {}

    def of(self, pool: NodePool) -> Projection:
        if pool not in self.by_pool:
            self.by_pool[pool] = Projection(self._timeline, pool.ranks)
        return self.by_pool[pool]

    def follow(self, allocation: Allocation, held: bool) -> None:
        for pool in self._queue.under(allocation[2]):
            if pool not in self.by_pool:
                continue
            if not pool.fronts:
                del self.by_pool[pool]
            elif held:
                self.by_pool[pool].held(allocation)
            else:
                self.by_pool[pool].released(allocation)

"""Placing an entry so that it keeps off the witnesses of planned starts."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.shape import Shape
from fluxsched.core.pending.job_class import NodePool
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.resources.cluster import union
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.topology_level import first
from fluxsched.core.timeline.timeline import PlannedStart, Timeline


class Starts(Struct, gc=False):
    fit: Fit


class KeptBack(Struct, gc=False):
    """It fits, but would run into a plan. A job of its shape might start if it were no longer than this."""

    longest: float


class NoRoom(Struct, gc=False):
    """No job of its shape fits until something comes free."""


NO_ROOM = NoRoom()
Verdict = Starts | KeptBack | NoRoom


@contextmanager
def hidden(view: FreeIndex, allowed: BitMap, planned_starts: Sequence[PlannedStart]) -> Iterator[BitMap]:
    """Take the witnesses out of a view for a while. Gives the nodes that are still allowed."""
    allowed = allowed - union(each.witness.whole for each in planned_starts)
    with view.hiding([each.witness for each in planned_starts], allowed):
        yield allowed


def thrifty(shape: Shape, view: FreeIndex, allowed: BitMap, idle_now: BitMap) -> Fit | None:
    """A fit on a later view that uses as few as it can of the nodes that are idle now, so that others may."""
    idle_now = idle_now & allowed
    if fit := shape.attempt(view, allowed - idle_now):
        return fit
    if not shape.fits(view, allowed):
        return None

    def too_many(count: int) -> bool:
        return not shape.fits(view, allowed - first(idle_now, count))

    spare = bisect_left(range(len(idle_now)), True, lo=1, key=too_many) - 1
    return shape.attempt(view, allowed - first(idle_now, spare)) or shape.attempt(view, allowed)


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
    end, user = now + entry.duration, shape.reserved_for
    if not avoid and end <= calendar.first_start:
        fit = shape.attempt(view, pool.usable)
        return Starts(shape.grow(fit, view, pool.usable) if grow else fit) if fit else NO_ROOM
    with hidden(view, timeline.allowed(entry, pool.usable, now), avoid) as allowed:
        for nodes in [allowed] if user is None else [allowed & calendar.own(now, end, user), allowed]:
            if fit := shape.attempt(view, nodes):
                return Starts(shape.grow(fit, view, nodes) if grow else fit)
    if not shape.fits(view, pool.usable):
        return NO_ROOM
    return KeptBack(max(now, calendar.last_start(now, end, user), *(each.start for each in avoid)) - now)


def still_works(planned: PlannedStart, view: FreeIndex, allowed: BitMap) -> bool:
    witness = planned.witness
    return (
        bool(witness)
        and witness.ranks <= allowed
        and view.covers(witness)
        and view.cluster.in_service(witness)
    )

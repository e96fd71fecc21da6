"""A reservation is a time and a witness: one placement that works then."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.core.board import Board, Shadow, Tenure
from fluxsched.core.lane import Group
from fluxsched.core.levels import first
from fluxsched.core.machine import union
from fluxsched.core.matcher import Fit
from fluxsched.core.placement import NOTHING, Placement
from fluxsched.core.queue import Pool, Queue
from fluxsched.core.shape import Shape
from fluxsched.core.view import View

Verdict = Fit | float | None
"""Start with this fit; or only jobs of this shape up to this duration could start; or none of them fits."""


class Booking(Struct, eq=False):
    """Never changed once made. Where counts of nodes are the whole answer, it has no witness."""

    group: Group
    start: float
    fit: Fit
    witness: Placement = field(default_factory=lambda: NOTHING)

    @property
    def end(self) -> float:
        return self.start + self.group.duration


@contextmanager
def hidden(view: View, allowed: BitMap, bookings: Sequence[Booking]) -> Iterator[BitMap]:
    """Take the witnesses out of a view for a while. Gives the nodes that are still allowed."""
    allowed = allowed - union(booking.witness.whole for booking in bookings)
    taken = []
    for booking in bookings:
        if shares := {rank: share for rank, share in booking.witness.shares.items() if rank in allowed}:
            taken.append(view.available(Placement(NOTHING.whole, shares)))
            view.take(taken[-1])
    try:
        yield allowed
    finally:
        for placement in taken:
            view.give(placement)


def thrifty(shape: Shape, view: View, allowed: BitMap, idle_now: BitMap) -> Fit | None:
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


def allowed_at(board: Board, group: Group, pool: Pool, start: float) -> BitMap:
    return board.calendar.allow(pool.usable, start, start + group.duration, group.shape.guest)


def fit_now(
    board: Board, group: Group, pool: Pool, now: float, avoid: Sequence[Booking] = (), grow: bool = True
) -> Verdict:
    """A fit that keeps off advance reservations and the witnesses in `avoid`."""
    shape, view, calendar = group.shape, board.view, board.calendar
    end = now + group.duration
    if not avoid and end <= calendar.first_start:
        fit = shape.attempt(view, pool.usable)
        return shape.grow(fit, view, pool.usable) if fit and grow else fit
    with hidden(view, allowed_at(board, group, pool, now), avoid) as allowed:
        choices = (
            [allowed] if shape.guest is None else [allowed & calendar.own(now, end, shape.guest), allowed]
        )
        for nodes in choices:
            if fit := shape.attempt(view, nodes):
                return shape.grow(fit, view, nodes) if grow else fit
    if not shape.attempt(view, pool.usable):
        return None
    starts = [each.start for each in calendar.barring(now, end, shape.guest)] + [each.start for each in avoid]
    return max(starts, default=now) - now


def still_works(booking: Booking, view: View, allowed: BitMap) -> bool:
    return bool(booking.witness) and booking.witness.ranks <= allowed and view.covers(booking.witness)


class Shadows:
    """One shadow for each pool that has needed one, kept true as jobs start and end."""

    def __init__(self, board: Board, queue: Queue) -> None:
        self._board, self._queue = board, queue
        self.by_pool: dict[Pool, Shadow] = {}

    def of(self, pool: Pool) -> Shadow:
        if pool not in self.by_pool:
            self.by_pool[pool] = Shadow(self._board, pool.ranks)
        return self.by_pool[pool]

    def follow(self, tenure: Tenure, held: bool) -> None:
        for pool in self._queue.under(tenure[2]):
            if pool not in self.by_pool:
                continue
            if not pool.fronts:
                del self.by_pool[pool]
            elif held:
                self.by_pool[pool].held(tenure)
            else:
                self.by_pool[pool].released(tenure)

"""Looks ahead by running the planner itself on a copy of the board, with every job running to its limit.

All of this only reads. It is written as generators that yield after each small slice of work, so that the
daemon can put grants first. They work from a copy, which the books may meanwhile leave behind.
"""

from collections.abc import Generator, Iterable
from math import inf
from typing import TypeVar

from msgspec import Struct

from fluxsched.core.books import Books
from fluxsched.core.lane import FOREVER, Group, Key
from fluxsched.core.matcher import Fit
from fluxsched.core.placement import Placement
from fluxsched.core.planner import Planner
from fluxsched.core.search import Budget
from fluxsched.core.witness import Booking

T = TypeVar("T")
Slices = Generator[None, None, T]

_SLICE_STEPS = 40
_SLICE_GROUPS = 32


class Start(Struct, gc=False):
    time: float
    placement: Placement


def finish(work: Slices[T]) -> T:
    """Do all the slices at once."""
    while True:
        try:
            next(work)
        except StopIteration as done:
            result: T = done.value
            return result


def fork(books: Books, keys: Iterable[Key]) -> Slices[Planner]:
    """A planner of its own, with copies of these groups and of their reservations."""
    planner = Planner(books.board.copy(), books.settings)
    promises = dict(books.planner.rule.promises())
    bookings = {}
    yield
    for count, (priority, tier, rank, submitted, job, group) in enumerate(keys, 1):
        twin = Group(job, -priority, submitted, group.duration, group.shape, tier, rank, group.overdue_at)
        planner.add(twin)
        if old := promises.get(job):
            bookings[job] = Booking(twin, old.start, old.fit, old.witness)
        if count % _SLICE_GROUPS == 0:
            yield
    planner.rule.adopt(bookings)
    return planner


def run_now(planner: Planner, now: float, starts: dict[int, Start]) -> Slices[None]:
    """Start on a fork all that would start at this time."""

    def start(group: Group, fit: Fit, in_order: bool) -> None:
        placement = planner.board.machine.join(fit)
        starts[group.id] = Start(now, placement)
        planner.hold(group.id, now + group.duration, placement, group.shape.price)

    planner.catch_up(now)
    while not planner.run(now, Budget(_SLICE_STEPS), start):
        yield


def forecast(books: Books, keys: list[Key], now: float, until: int | None = None) -> Slices[dict[int, Start]]:
    """When and where each of these groups should start. It stops once the group `until` has."""
    if books.settings.policy == "conservative":
        return {job: Start(each.start, each.witness) for job, each in books.planner.rule.promises().items()}
    planner = yield from fork(books, keys)
    board = planner.board
    starts: dict[int, Start] = {}

    while planner.queue.size and until not in starts:
        yield from run_now(planner, now, starts)
        later = min(
            board.by_end[0][0] if board.by_end else inf, planner.wake_at, board.calendar.next_change(now)
        )
        if later == inf or now >= FOREVER:
            break
        if later >= board.calendar.next_change(now):
            for lane in planner.machine_changed(board.machine.ranks):
                planner.recheck(lane, False)
                yield
        now = later
        while board.by_end and board.by_end[0][0] <= now:
            planner.release(board.by_end[0][1])
            yield
    return starts

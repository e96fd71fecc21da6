"""Looks ahead by running the planner itself on a copy of the board, with every job running to its limit.

All of this only reads. It is written as generators that yield after each small slice of work, so that the
daemon can put grants first. They work from a copy, which the books may meanwhile leave behind.
"""

from collections.abc import Generator, Iterable, Mapping
from math import inf
from typing import TypeVar

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.books import Books
from fluxsched.core.core import Core
from fluxsched.core.gang import GangGroup
from fluxsched.core.lane import FOREVER, Group, Key
from fluxsched.core.matcher import Fit
from fluxsched.core.placement import Placement
from fluxsched.core.planner import Planner
from fluxsched.core.search import Budget
from fluxsched.core.victims import Victim
from fluxsched.core.witness import Booking

T = TypeVar("T")
Slices = Generator[None, None, T]

_SLICE_STEPS = 40
_SLICE_GROUPS = 32
_PREEMPTORS = 4  # how many of the first groups are checked for a start by preemption


class Start(Struct, gc=False):
    time: float
    placement: Placement
    victims: frozenset[int] = frozenset()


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


def run_now(
    planner: Planner, now: float, starts: dict[int, Start], further: Mapping[int, list[Group]] | None = None
) -> Slices[None]:
    """Start on a fork all that would start at this time. `further` queue once their gang has started."""

    def start(group: Group, fit: Fit, in_order: bool) -> None:
        placement = planner.board.machine.join(fit)
        starts[group.id] = Start(now, placement)
        planner.hold(group.id, now + group.duration, placement, group.shape.price)
        for member in further.get(group.id, ()) if further else ():
            planner.add(member)

    planner.catch_up(now)
    while not planner.run(now, Budget(_SLICE_STEPS), start):
        yield


def _further_members(core: Core, keys: list[Key]) -> Slices[dict[int, list[Group]]]:
    """Copies of each queued gang's members above its minimum, taking the oldest to be the minimum."""
    further: dict[int, list[Group]] = {}
    left = core.books.settings.plan_depth
    for key in keys if core.gangs.all else ():
        group = key[5]
        gang = core.gangs.all.get(group.gang) if isinstance(group, GangGroup) else None
        if gang and gang.group is group and len(gang.waiting) > gang.terms.min and left > 0:
            further[group.id] = [
                Group(job.id, job.priority, job.submitted, job.duration, job.shape, rank=job.rank)
                for job in gang.further(left)
                if job.id != group.id and not job.shape.refusal
            ]
            left -= len(further[group.id])
            yield
    return further


def _preemptors(core: Core, keys: list[Key], now: float) -> Slices[list[tuple[Booking, list[Victim]]]]:
    """Those of the first groups that will start by preempting, each on other nodes than the ones before."""
    books, preemption = core.books, core.preemption
    queue, taken = books.planner.queue, BitMap()
    found: list[tuple[Booking, list[Victim]]] = []
    for key in keys[:_PREEMPTORS] if preemption.candidates.all else ():
        group = key[5]
        if not group.queued or (lane := queue.lanes[group.shape]).aside:
            continue
        if books.settings.policy == "fcfs" and not queue.leads(group.key(), lane.pool) and not found:
            continue
        if each := preemption.foresight.find(group, lane.pool.usable - taken, now):
            found.append(each)
            taken |= each[0].witness.ranks
        yield
    return found


def forecast(core: Core, keys: list[Key], now: float, until: int | None = None) -> Slices[dict[int, Start]]:
    """When and where each of these groups should start. It stops once the group `until` has."""
    books, preemption = core.books, core.preemption
    conservative = books.settings.policy == "conservative"
    preemptors = yield from _preemptors(core, keys, now)
    changed = preemption.foresight.spoken_for(now)
    for booking, victims in preemptors:
        for job in (holding.id for victim in victims for holding in victim.jobs):
            tenure, terms = books.board.tenures.get(job), preemption.candidates.all.get(job)
            if tenure and terms and not terms.pausable:  # a paused job comes back
                changed.setdefault(job, [(min(booking.start, tenure[0]), job, tenure[2])])
    starts: dict[int, Start] = {}
    planner = books.planner
    if changed or not conservative:
        planner = yield from fork(books, keys)
        for holder, parts in changed.items():
            planner.release(holder)
            for end, part_holder, placement in parts:
                planner.hold(part_holder, end, placement)
            yield
        planner.rule.disturb()
        if conservative:
            yield from run_now(planner, now, starts)
        else:
            yield from _run_on(planner, now, starts, (yield from _further_members(core, keys)), until)
    if conservative:
        starts |= {job: Start(each.start, each.witness) for job, each in planner.rule.promises().items()}
    for booking, victims in preemptors:
        if (own := starts.get(booking.group.id)) is None or booking.start <= own.time:
            gone = frozenset(holding.id for victim in victims for holding in victim.jobs)
            starts[booking.group.id] = Start(booking.start, booking.witness, gone)
    return starts


def _run_on(
    planner: Planner, now: float, starts: dict[int, Start], further: dict[int, list[Group]], until: int | None
) -> Slices[None]:
    board = planner.board
    while planner.queue.size and until not in starts:
        yield from run_now(planner, now, starts, further)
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

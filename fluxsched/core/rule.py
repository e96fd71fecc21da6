"""A policy's rule for who may start now. The plain rule is first come, first served."""

from collections.abc import Callable, Iterator, Mapping
from math import inf

from fluxsched.core.board import Board, Tenure
from fluxsched.core.lane import Group, Key
from fluxsched.core.matcher import Fit
from fluxsched.core.queue import Pool, Queue
from fluxsched.core.search import Budget
from fluxsched.core.witness import Booking, Verdict, fit_now


class Rule:
    def __init__(self, board: Board, queue: Queue) -> None:
        self.board = board
        self.queue = queue
        self.bookings: dict[int, Booking] = {}  # by group id
        self.wake_at = inf
        self.foresee: Callable[[Group, Pool], Booking | None] | None = None  # a head's start by preemption
        self.listens = False  # whether it wants `follow` and `moved`
        self.settled = False  # whether it has itself dealt with every waiting group

    def admit(self, key: Key, pool: Pool, leading: bool, now: float, budget: Budget) -> Verdict:
        """`leading`: no job ahead can use any of its nodes. May raise OutOfSteps, to be asked again."""
        group = key[5]
        if leading:
            return fit_now(self.board, group, pool, now)
        guest = group.shape.guest
        if guest is not None:
            own = self.board.calendar.own(now, now + group.duration, guest)
            return group.shape.attempt(self.board.view, own & pool.usable) or inf
        return 0.0

    def protected(self, key: Key, pool: Pool, now: float, lag: float = 0) -> list[Booking] | None:
        """What a group must not delay if it preempts and starts `lag` late. None: it may not start."""
        return [] if self.queue.leads(key, pool) else None

    def tend(self, now: float, budget: Budget) -> Iterator[tuple[Key, Fit]]:
        """The rule's own work ahead of the lanes'. The caller starts each group as it is given."""
        return iter(())

    def follow(self, tenure: Tenure, held: bool) -> None:
        """Resources were held or released."""

    def moved(self, group: Group, joined: bool) -> None:
        """A group joined or left the queue."""

    def disturb(self) -> None:
        """Something that the plan counted on is gone: a node, or the end of a job."""

    def forget(self) -> None:
        """Drop what is kept for each pool."""

    def idle(self) -> bool:
        """Whether `tend` has nothing to do."""
        return True

    def promises(self) -> dict[int, Booking]:
        return self.bookings

    def adopt(self, bookings: Mapping[int, Booking]) -> None:
        """Take over the reservations of another planner that had the same groups."""
        self.bookings = dict(bookings)
        self.listens = self.listens or bool(bookings)

"""What is held until when, and views of the machine at later times."""

from bisect import bisect_left, bisect_right, insort
from math import inf

from pyroaring import BitMap

from fluxsched.core.calendar import Calendar
from fluxsched.core.machine import Machine
from fluxsched.core.placement import Placement
from fluxsched.core.view import View

Tenure = tuple[float, int, Placement]
"""Resources held until a planned end, under a job's id. A negative id is room kept for jobs to come."""


class Board:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.view = View(machine, machine.ranks)
        self.calendar = Calendar()
        self.tenures: dict[int, Tenure] = {}
        self.by_end: list[Tenure] = []
        self.version = 0
        self.whole_nodes = 0
        self.with_shares = 0

    def copy(self) -> "Board":
        board = Board(self.machine)
        board.view, board.calendar, board.by_end = self.view.copy(), self.calendar, self.by_end.copy()
        board.tenures = self.tenures.copy()
        board.whole_nodes, board.with_shares = self.whole_nodes, self.with_shares
        return board

    def hold(self, tenure: Tenure) -> None:
        placement = tenure[2]
        self.view.take(placement)
        insort(self.by_end, tenure)
        self.tenures[tenure[1]] = tenure
        self.version += 1
        self.whole_nodes += len(placement.whole)
        if placement.shares:
            self.with_shares += 1

    def release(self, holder: int) -> Tenure:
        tenure = self.tenures.pop(holder)
        self.version += 1
        placement = tenure[2]
        self.view.give(placement)
        del self.by_end[bisect_left(self.by_end, tenure)]
        self.whole_nodes -= len(placement.whole)
        if placement.shares:
            self.with_shares -= 1
        return tenure

    def held(self, ranks: BitMap) -> Placement:
        """All that is not free on these nodes."""
        nodes = Placement(ranks, {})
        return self.machine.minus(nodes, self.view.available(nodes))

    def countable(self, idle: int) -> bool:
        """Whether counts of nodes tell the whole future: jobs hold only whole nodes, and all of those are up."""
        return (
            not self.with_shares
            and not self.calendar.ends
            and self.whole_nodes + idle == len(self.machine.up)
        )


class Shadow:
    """Some nodes as they will be at `time`, if no more jobs start. It can move both ways in time.

    Told of every hold and release, it stays true, so a reservation is mended and not made anew.
    """

    def __init__(self, board: Board, ranks: BitMap) -> None:
        self._board = board
        self._ranks = None if len(ranks) == len(board.machine.ranks) else ranks
        self.view = board.view.copy(self._ranks)
        self.time = -inf

    def _part(self, placement: Placement) -> Placement:
        return placement if self._ranks is None else placement.on(self._ranks)

    def held(self, tenure: Tenure) -> None:
        if tenure[0] > self.time:
            self.view.take(self._part(tenure[2]))

    def released(self, tenure: Tenure) -> None:
        if tenure[0] > self.time:
            self.view.give(self._part(tenure[2]))

    def _after(self, time: float) -> int:
        return bisect_right(self._board.by_end, (time, inf))

    def _nearest(self, indices: range, otherwise: float) -> float:
        by_end, ranks = self._board.by_end, self._ranks
        return next(
            (by_end[at][0] for at in indices if ranks is None or by_end[at][2].touches(ranks)), otherwise
        )

    def next_end(self) -> float:
        return self._nearest(range(self._after(self.time), len(self._board.by_end)), inf)

    def previous_end(self, time: float) -> float:
        """The last end before `time`."""
        return self._nearest(range(bisect_left(self._board.by_end, (time,)) - 1, -1, -1), -inf)

    def move(self, time: float) -> int:
        """Returns the steps that it took."""
        here, there = self._after(self.time), self._after(time)
        change = self.view.give if there > here else self.view.take
        steps = 1 + abs(there - here) // 16
        for _, _, placement in self._board.by_end[min(here, there) : max(here, there)]:
            if self._ranks is None or placement.touches(self._ranks):
                change(self._part(placement))
                steps += 1 + len(placement.shares) // 2
        self.time = time
        return steps

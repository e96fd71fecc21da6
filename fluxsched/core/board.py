"""What is held until when, and views of the machine at later times."""

from bisect import bisect_left, bisect_right, insort
from math import inf

from pyroaring import BitMap

from fluxsched.core.calendar import Calendar
from fluxsched.core.machine import Machine
from fluxsched.core.parts import Unit
from fluxsched.core.placement import Placement
from fluxsched.core.prices import WHOLE_NODE, Currencies, Price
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
        self.prices: dict[int, Price] = {}
        self._currencies = Currencies()
        self._units = 0
        self._stock: tuple[Unit | None, BitMap, BitMap, int] | None = None  # a currency, up, not up, units up

    def copy(self) -> "Board":
        board = Board(self.machine)
        board.view, board.calendar, board.by_end = self.view.copy(), self.calendar, self.by_end.copy()
        board.tenures, board.prices = self.tenures.copy(), self.prices.copy()
        board._currencies, board._units = Currencies(self._currencies), self._units
        return board

    def hold(self, tenure: Tenure, price: Price) -> None:
        _, holder, placement = tenure
        if price[0] is None and not placement.shares:
            price = (WHOLE_NODE, len(placement.whole))
        self.view.take(placement)
        insort(self.by_end, tenure)
        self.tenures[holder], self.prices[holder] = tenure, price
        self._currencies.count(price[0], 1)
        self._units += price[1]
        self.version += 1

    def release(self, holder: int) -> Tenure:
        tenure, price = self.tenures.pop(holder), self.prices.pop(holder)
        self.view.give(tenure[2])
        del self.by_end[bisect_left(self.by_end, tenure)]
        self._currencies.count(price[0], -1)
        self._units -= price[1]
        self.version += 1
        return tenure

    def retime(self, old: Tenure, end: float) -> Tenure:
        tenure = self.tenures[old[1]] = (end, old[1], old[2])
        del self.by_end[bisect_left(self.by_end, old)]
        insort(self.by_end, tenure)
        self.version += 1
        return tenure

    def held(self, ranks: BitMap) -> Placement:
        """All that is not free on these nodes."""
        nodes = Placement(ranks, {})
        return self.machine.minus(nodes, self.view.available(nodes))

    def free_units(self, waiting: Currencies) -> int | None:
        """How many units are free, if one currency tells the whole future. Nothing held may be down."""
        if len(waiting) != 1 or len(self._currencies) > 1 or self.calendar.ends:
            return None
        (currency,) = waiting
        if currency is None or (self._currencies and currency not in self._currencies):
            return None
        machine, stock = self.machine, self._stock
        if stock is None or stock[1] is not machine.up or stock[0] != currency:
            units = sum(
                machine.up.intersection_cardinality(kind.ranks)
                * (1 if currency is WHOLE_NODE else kind.capacity(kind.full, currency, kind.cores))
                for kind in machine.kinds
            )
            stock = self._stock = (currency, machine.up, machine.ranks - machine.up, units)
        return stock[3] - self._units if not stock[2] or stock[2] <= self.view.idle else None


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

"""Starts the groups that the policy admits, looking only at the lanes that something has happened to."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from math import inf, nextafter

from pyroaring import BitMap

from fluxsched.core.board import Board, Tenure
from fluxsched.core.conservative import Conservative
from fluxsched.core.easy import Easy
from fluxsched.core.lane import URGENT, Group, Key, Lane, Ticket
from fluxsched.core.matcher import Fit
from fluxsched.core.placement import Placement
from fluxsched.core.prices import NO_PRICE, Price
from fluxsched.core.queue import Pool, Queue
from fluxsched.core.rule import Rule
from fluxsched.core.search import UNBOUNDED, Budget, OutOfSteps
from fluxsched.core.settings import Settings

Start = Callable[[Group, Fit, bool], None]
"""Told of each group that starts, and whether it is in order or backfilled. It must hold the fit."""

_START_STEPS = 3


class Planner:
    def __init__(self, board: Board, settings: Settings) -> None:
        self.board = board
        self.settings = settings
        self.queue = queue = Queue(board.machine)
        if settings.policy == "fcfs":
            self.rule = Rule(board, queue)
        elif settings.policy == "conservative":
            self.rule = Conservative(board, queue, settings.plan_depth)
        else:
            self.rule = Easy(board, queue, only_urgent=settings.policy == "swift")
        self._shortest_first = settings.policy == "sjbf"
        self._plans_all = settings.policy == "conservative"
        self._work: list[Ticket] = []
        self._held: dict[Lane, None] = {}  # they fit, but the policy keeps them back
        self.halted = False  # set while a group starts, to end the run there
        self._aging: list[tuple[float, int, Group]] = []

    @property
    def wake_at(self) -> float:
        return (
            min(self.rule.wake_at, self._aging[0][0])
            if self._aging and self.queue.size
            else self.rule.wake_at
        )

    @property
    def idle(self) -> bool:
        return not self._work and self.rule.idle()

    def add(self, group: Group) -> None:
        key = group.key()
        group.queued = True
        lane = self.queue.add(key)
        if group.overdue_at != inf and group.tier > URGENT:
            if len(self._aging) > 2 * self.queue.size + 64:
                self._aging = [entry for entry in self._aging if entry[2].queued]
                heapify(self._aging)
            heappush(self._aging, (group.overdue_at, group.id, group))
        if self.rule.listens:
            self.rule.moved(group, True)
        if lane.aside:
            return
        if self._held and lane.pool.fronts[0] is key:
            self.loosen()
        if lane.size == 1 or not lane.blocked:
            self._wake(lane)

    def remove(self, group: Group, key: Key | None = None) -> None:
        group.queued = False
        key = key or group.key()
        lane = self.queue.remove(key)
        if self.rule.listens:
            self.rule.moved(group, False)
        if not lane.size:
            lane.ticket = None
        elif not lane.blocked:
            self._wake(lane)
        fronts = lane.pool.fronts
        if (self._held or self._shortest_first) and (not fronts or key < fronts[0]):
            self.loosen()
            for pool in self.queue.touching(lane.pool.ranks) if self._shortest_first else ():
                if pool.fronts and not (front := self.queue.lanes[pool.fronts[0][5].shape]).blocked:
                    self._wake(front)

    def hold(self, holder: int, end: float, placement: Placement, price: Price = NO_PRICE) -> None:
        tenure = (end, holder, placement)
        self.board.hold(tenure, price)
        if self.rule.listens:
            self.rule.follow(tenure, True)

    def release(self, holder: int) -> None:
        tenure = self.board.release(holder)
        if self.rule.listens:
            self.rule.follow(tenure, False)
        if self.queue.size:
            for pool in self.queue.under(tenure[2]):
                self._wake_for(pool, tenure[2])
            if self._held:
                self.loosen()

    def rebook(self, holder: int, end: float, placement: Placement) -> None:
        """Hold something that the policy did not choose, in place of what the holder had."""
        old = self.board.tenures.get(holder)
        if old and old[2] is placement:
            self._retime(old, end)
            return
        if old:
            self.release(holder)
        if placement:
            self.hold(holder, end, placement)
            if not old or end > old[0] or self.board.machine.minus(placement, old[2]):
                self.rule.disturb()

    def _retime(self, old: Tenure, end: float) -> None:
        tenure = self.board.retime(old, end)
        if self.rule.listens:
            self.rule.follow(old, False)
            self.rule.follow(tenure, True)
        if end > old[0]:
            self.rule.disturb()
        self.loosen()

    def _wake_for(self, pool: Pool, freed: Placement) -> None:
        """Wake the lanes that counts say could now fit, and that could use a freed node."""
        view, machine = self.board.view, self.board.machine
        idle, cores, gpus = view.most(pool.usable)
        node_cores, node_gpus = machine.most_cores, machine.most_gpus
        if not freed.whole and pool.by_size:
            frees = [view.free(rank) for rank in freed.shares]
            node_cores = max([free[0].bit_count() for free in frees], default=0)
            node_gpus = max([free[1].bit_count() for free in frees], default=0)
        for whole, wanted, _, lane in pool.by_size:
            if whole > idle:
                break
            size = lane.shape.size
            if (
                wanted <= cores
                and size.gpus <= gpus
                and size.node_cores <= node_cores
                and size.node_gpus <= node_gpus
            ):
                self._wake(lane)

    def _wake(self, lane: Lane) -> None:
        lane.blocked = False
        key = lane.first
        if key is None or lane.aside:
            lane.ticket = None
        elif self._shortest_first and key is not lane.pool.fronts[0]:
            self._line_up_shortest(lane)
        elif lane.ticket is not key:
            lane.ticket = key
            heappush(self._work, key)

    def _line_up_shortest(self, lane: Lane) -> None:
        key = lane.shortest()
        assert key
        if not lane.ticket or len(lane.ticket) == len(key) or lane.ticket[-1] is not key[5]:
            lane.ticket = (inf, key[5].duration, *key)
            heappush(self._work, lane.ticket)

    def loosen(self) -> None:
        """What kept lanes back may have changed."""
        held, self._held = self._held, {}
        for lane in held:
            if not lane.blocked:
                self._wake(lane)

    def recheck(self, lane: Lane, resolve: bool) -> None:
        self.queue.recheck(lane, resolve)
        self._wake(lane)

    def machine_changed(self, ranks: BitMap) -> list[Lane]:
        """These nodes went up or down, or the calendar changed. Returns the lanes to recheck."""
        self.board.version += 1
        self.rule.disturb()
        self.rule.forget()
        self.loosen()
        return self.queue.lanes_on(ranks)

    def prune(self) -> None:
        self.queue.prune()
        self.rule.forget()

    def catch_up(self, now: float) -> None:
        """Only a free returns resources, so an overdue job is planned to end after a grace time."""
        by_end = self.board.by_end
        while by_end and by_end[0][0] <= now:
            _, holder, placement = by_end[0]
            self.rebook(holder, now + self.settings.overdue_grace, placement)
        while self._aging and self._aging[0][0] <= now:
            group = heappop(self._aging)[2]
            if group.queued and group.tier > URGENT:
                self.remove(group)
                group.tier, group.rank = URGENT, 0.0
                self.add(group)

    def would_start(self, key: Key, pool: Pool, now: float) -> bool:
        """For a group that fits as things are: whether the policy may let it go next."""
        if self._plans_all or self.queue.leads(key, pool):
            return True
        return isinstance(self.rule.admit(key, pool, False, now, Budget(UNBOUNDED)), list)

    def run(self, now: float, budget: Budget, start: Start) -> bool:
        """Returns whether it finished, within the budget and without a halt. If not, call it again."""
        rule, queue, work, view = self.rule, self.queue, self._work, self.board.view
        self.halted = False
        try:
            if self._plans_all:
                for key, fit in rule.tend(now, budget):
                    self.remove(key[5], key)
                    start(key[5], fit, not rule.bookings)
                    if self.halted:
                        return False
            while work:
                if budget.steps <= 0:
                    return False
                budget.steps -= 1
                ticket = heappop(work)
                group: Group = ticket[-1]
                shape = group.shape
                lane = queue.lanes.get(shape)
                if lane is None or lane.ticket is not ticket:
                    continue
                lane.ticket = None
                pool = lane.pool
                if rule.settled:
                    continue
                if not shape.may_fit(view, pool.usable):
                    lane.blocked = True
                    continue
                key = ticket[-6:]
                leading = queue.leads(key, pool)
                if self._shortest_first and not leading and key is ticket:
                    self._line_up_shortest(lane)
                    continue
                try:
                    verdict = rule.admit(key, pool, leading, now, budget)
                except OutOfSteps:
                    lane.ticket = ticket
                    heappush(work, ticket)
                    raise
                if verdict is None:
                    lane.blocked = True
                elif isinstance(verdict, list):
                    budget.steps -= _START_STEPS + (len(verdict[0].shares) >> 1) + len(verdict)
                    self.remove(group, key)
                    start(group, verdict, leading and not self._plans_all)
                    if self.halted:
                        return False
                else:
                    self._keep_back(lane, min(verdict, nextafter(group.duration, 0)), key is ticket)
        except OutOfSteps:
            return False
        return True

    def _keep_back(self, lane: Lane, limit: float, in_order: bool) -> None:
        """No longer job of this shape could start either, so go on with the first that is short enough."""
        self._held[lane] = None
        if in_order and lane.size > 1 and (key := lane.first_within(limit)):
            lane.ticket = key
            heappush(self._work, key)

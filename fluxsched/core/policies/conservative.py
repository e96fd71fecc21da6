"""Conservative backfill: every job is promised a start, and promises only ever move earlier.

Only what the scheduler cannot help (an outage, a job that overruns) breaks a promise. The jobs are then
entered again in the order of their promises, so that none loses its place.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from math import inf

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.pending.job_class import QueueEntry, SortKey
from fluxsched.core.pending.pending_jobs import NodePool, PendingJobs
from fluxsched.core.policies.plan_table import CountedPlanTable, PlacedPlanTable
from fluxsched.core.policies.policy import Policy
from fluxsched.core.timeline.timeline import Allocation, Timeline
from fluxsched.core.timeline.witness import PlannedStart, Verdict


class Conservative(Policy):
    def __init__(self, timeline: Timeline, queue: PendingJobs, depth: int) -> None:
        super().__init__(timeline, queue)
        self.listens = True
        self._depth = depth
        self._table: CountedPlanTable | PlacedPlanTable | None = None
        self._mending: dict[int, PlannedStart] = {}  # promises to enter again, the latest first
        self._to_advance: deque[QueueEntry] = deque()
        self._to_book: deque[SortKey] = deque()
        self._disturbed = self._loosened = self._joined = self._wants_witnesses = False
        self._freed_until = -inf  # the latest planned end of what was released since the last pass
        self._tight = False  # no promise can move, so an end on time needs no pass

    def idle(self) -> bool:
        return not (self._disturbed or self._loosened or self._joined) and self._freed_until == -inf

    def promises(self) -> dict[int, PlannedStart]:
        return self._mending | self.planned_starts

    def follow(self, allocation: Allocation, held: bool) -> None:
        if self._table:
            self._table.follow(allocation, held)
        if not held:
            self._freed_until = max(self._freed_until, allocation[0])

    def moved(self, entry: QueueEntry, joined: bool) -> None:
        self._joined |= joined or self.queue.size > len(self.planned_starts)
        self._mending.pop(entry.id, None)
        if promise := self.planned_starts.get(entry.id):
            self._loosened = True
            if self._table:
                self._table.drop(promise)
            else:
                del self.planned_starts[entry.id]

    def disturb(self) -> None:
        self._disturbed = True

    def forget(self) -> None:
        self._table = None

    def adopt(self, planned_starts: Mapping[int, PlannedStart]) -> None:
        super().adopt(planned_starts)
        self._mending = {}
        self.forget()

    def _open(self, now: float) -> CountedPlanTable | PlacedPlanTable:
        timeline = self.timeline
        counted = not self._wants_witnesses and timeline.free_units(self.queue.units_in_use) is not None
        if isinstance(self._table, CountedPlanTable) and not self._table.is_current():
            self._table = None
        table = CountedPlanTable if counted else PlacedPlanTable
        if type(self._table) is not table and not counted:
            self._disturbed |= not all(each.witness for each in self.planned_starts.values())
        if self._disturbed or self.wake_at < now:
            promises = sorted(
                self.promises().values(), key=lambda each: (each.start, each.entry.key()), reverse=True
            )
            self._mending = {each.entry.id: each for each in promises}
            self.planned_starts = {}
            self._disturbed, self.wake_at = False, inf
            self._loosened = self._joined = True
            self.forget()
        if type(self._table) is not table:
            self._table = table(timeline, self.queue, self.planned_starts)
        assert self._table
        self._table.trim(now)
        return self._table

    def _in_line(self, entry: QueueEntry) -> bool:
        return entry.queued and not self.queue.classes[entry.shape].aside

    def reconcile(self, now: float, budget: Budget) -> Iterator[tuple[SortKey, Fit]]:
        if not self.queue.size:
            self._table, self.wake_at, self._freed_until = None, inf, -inf
            self._disturbed = self._loosened = self._joined = self._wants_witnesses = False
            return
        table = self._open(now)
        self._loosened |= self._freed_until > (now if self._tight else -inf)
        self._freed_until = -inf
        try:
            while self._mending:
                budget.spend()
                broken = self._mending.popitem()[1]
                if self._in_line(broken.entry):
                    table.book(broken.entry, max(now, broken.start), broken, budget)
            for promise in sorted(
                (each for each in self.planned_starts.values() if each.start <= now), key=_in_order
            ):
                yield from self._start(table, self.planned_starts[promise.entry.id], now)
            if self._loosened:
                self._to_advance = deque(
                    each.entry for each in sorted(self.planned_starts.values(), key=_in_order)
                )
                self._loosened, self._tight = False, isinstance(table, CountedPlanTable)
                table.begin_pass()
            while self._to_advance:
                budget.spend()
                if old := self.planned_starts.get(self._to_advance.popleft().id):
                    promise = table.advance(old, now, budget)
                    self._tight &= promise is old
                    if promise.start <= now:
                        yield from self._start(table, promise, now)
            yield from self._book_newcomers(table, now, budget)
        finally:
            self.wake_at = min([each.start for each in self.planned_starts.values()], default=inf)
            self.settled = self.queue.size == len(self.planned_starts)

    def _book_newcomers(
        self, table: CountedPlanTable | PlacedPlanTable, now: float, budget: Budget
    ) -> Iterator[tuple[SortKey, Fit]]:
        while self._joined or self._to_book:
            if self._joined:
                keys = self.queue.first(self._depth)
                self._to_book = deque(key for key in keys if key[4] not in self.planned_starts)
                self._joined = False
                budget.steps -= len(keys) // 8
            while self._to_book:
                key = self._to_book.popleft()
                if self._in_line(key[5]) and key[4] not in self.planned_starts:
                    if isinstance(fit := table.admit(key[5], now, budget), list):
                        yield key, fit
                    elif (promise := table.book(key[5], now, None, budget)) and promise.start <= now:
                        yield from self._start(table, promise, now)
                    budget.spend(4)

    def _start(
        self, table: CountedPlanTable | PlacedPlanTable, promise: PlannedStart, now: float
    ) -> Iterator[tuple[SortKey, Fit]]:
        table.drop(promise)
        fit = table.due(promise, now)
        assert isinstance(fit, list)
        yield promise.entry.key(), fit

    def admit(self, key: SortKey, pool: NodePool, leading: bool, now: float, budget: Budget) -> Verdict:
        """For the jobs beyond the plan's depth, which may start where they delay no promise."""
        return inf if key[4] in self.planned_starts else self._open(now).admit(key[5], now, budget)

    def protected(
        self, key: SortKey, pool: NodePool, now: float, lag: float = 0
    ) -> list[PlannedStart] | None:
        ahead = [
            each
            for each in self.promises().values()
            if each.start < now + lag + key[5].duration and _in_order(each) < key
        ]
        if all(each.witness for each in ahead):
            return ahead
        self._wants_witnesses = self._disturbed = True
        return None


def _in_order(promise: PlannedStart) -> SortKey:
    return promise.entry.key()

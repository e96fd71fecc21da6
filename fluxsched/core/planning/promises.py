"""Many entries are promised a start, and promises only ever move earlier.

It serves policies with a depth, and queues that share nodes. Only what the scheduler cannot help (an outage,
a job that overruns) breaks a promise. The promises are then mended: entered again in the order of their
starts, so that none loses its place. Where a policy lets it, a higher priority has them made afresh.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from math import inf

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget, OutOfSteps
from fluxsched.core.model.changes import Change, Delayed, Held, NodesChanged, Released, Retimed
from fluxsched.core.pending.job_class import NodePool
from fluxsched.core.pending.pending_jobs import Joined, Left, PendingJobs, Reordered
from fluxsched.core.pending.queue_entry import QueueEntry, SortKey
from fluxsched.core.planning.backfill import Backfill
from fluxsched.core.planning.plan_table import CountedPlanTable, PlacedPlanTable, PlanTable
from fluxsched.core.policies.queues import Queues
from fluxsched.core.timeline.timeline import PlannedStart, Timeline
from fluxsched.core.timeline.witness import KeptBack, Starts, Verdict

Started = Iterator[tuple[QueueEntry, Fit]]


class Promises(Backfill):
    promising = True

    def __init__(self, timeline: Timeline, pending: PendingJobs, queues: Queues, for_all: bool) -> None:
        super().__init__(timeline, pending, queues)
        self._for_all = for_all
        self._table: PlanTable | None = None
        self._mending: dict[int, PlannedStart] = {}  # promises to enter again, the latest first
        self._to_advance: deque[QueueEntry] = deque()
        self._to_book: deque[QueueEntry] = deque()
        self._passing: dict[NodePool, int] = {}  # the highest priority that has joined and may pass
        self._disturbed = self._joined = True
        self._loosened = self._wants_witnesses = False
        self._behind = False  # mending had to begin again before it was through
        self._freed_until = -inf  # the latest planned end of what was released since the last pass
        self._tight = False  # no promise can move, so an end on time needs no pass
        timeline.changes.subscribe(
            self.on_change, Joined, Left, Reordered, Held, Released, Retimed, Delayed, NodesChanged
        )

    def idle(self) -> bool:
        return not (self._disturbed or self._loosened or self._joined) and self._freed_until == -inf

    def promises(self) -> dict[int, PlannedStart]:
        return self._mending | self.planned_starts

    def adopt(self, planned_starts: Iterable[PlannedStart]) -> None:
        super().adopt(planned_starts)
        self._mending, self._disturbed = {}, True
        self._drop_table()

    def on_change(self, change: Change) -> None:
        if type(change) is Joined:
            self._joined = True
            if self.queues[(pool := change.job_class.pool).queue].priority_passes:
                priority = change.key.entry.priority
                self._passing[pool] = max(priority, self._passing.get(pool, priority))
        elif type(change) is Left:
            self._joined |= self.pending.size > len(self.planned_starts)
            self._withdraw(change.key.id)
        elif type(change) is Reordered:
            for promise in list(self.promises().values()) if change.barred else ():
                if not self.pending.in_line(promise.entry):
                    self._withdraw(promise.entry.id)
            if change.classes and self.pending.size > len(self.planned_starts):
                self._joined, self.settled = True, False
        elif type(change) is Held:
            if self._table:
                self._table.follow(change.allocation, True)
        elif type(change) is Released:
            self._freed_until = max(self._freed_until, change.allocation.end)
            if self._table:
                self._table.follow(change.allocation, False)
        elif type(change) is Retimed:
            self.on_change(Released(change.old))
            self.on_change(Held(change.new))
        else:
            self._disturbed = True
            self._drop_table()

    def _drop_table(self) -> None:
        self._table = None
        self.projections.clear()

    def _withdraw(self, entry: int) -> None:
        self._mending.pop(entry, None)
        if promise := self.planned_starts.get(entry):
            self._loosened = True
            if self._table:
                self._table.drop(promise)
            else:
                del self.planned_starts[entry]

    def _open(self, now: float) -> PlanTable:
        timeline = self.timeline
        counted = not self._wants_witnesses and timeline.free_units(self.pending.units_in_use) is not None
        if isinstance(self._table, CountedPlanTable) and not self._table.is_current():
            self._drop_table()
        kind = CountedPlanTable if counted else PlacedPlanTable
        if type(self._table) is not kind and not counted:
            self._disturbed |= not all(each.witness for each in self.planned_starts.values())
        if self._disturbed or self.wake_at < now:
            self._behind = bool(self._mending and self.planned_starts) or (
                self._behind and bool(self._mending)
            )
            promises = sorted(self.promises().values(), key=lambda each: (each.start, each.entry.key()))
            self._mending = {each.entry.id: each for each in reversed(promises)}
            self.planned_starts.clear()
            self._table, self._disturbed, self.wake_at = None, False, inf
            self._loosened = self._joined = True
        if self._table is None or type(self._table) is not kind:
            self.projections.clear()
            self._table = kind(timeline, self.pending, self.projections)
        self._table.trim(now)
        return self._table

    def reconcile(self, now: float, budget: Budget) -> Started:
        if not self.pending.size:
            self._drop_table()
            self.wake_at, self._freed_until = inf, -inf
            self._disturbed = self._loosened = self._joined = self._wants_witnesses = False
            self._passing.clear()
            return
        if self._passing:
            self._let_pass()
        table = self._open(now)
        self._loosened |= self._freed_until > (now if self._tight else -inf)
        self._freed_until = -inf
        try:
            for started in self._work_through(table, now, budget):
                yield started
                if isinstance(table, CountedPlanTable) and not table.is_current():
                    raise OutOfSteps  # the start has put entries of another unit in line; it is opened again
        finally:
            self.wake_at = min([each.start for each in self.planned_starts.values()], default=inf)
            self.settled = self.pending.size == len(self.planned_starts)

    def _work_through(self, table: PlanTable, now: float, budget: Budget) -> Started:
        self._mend(table, now, budget)
        # Even half-way through mending: by the next turn they would be late, and it would begin again.
        due = [each.entry for each in self.planned_starts.values() if each.start <= now]
        for entry in sorted(due, key=QueueEntry.key):
            if promise := self.planned_starts.get(entry.id):  # a start may have barred it
                yield self._start(table, promise, now)
        if self._mending:
            raise OutOfSteps
        yield from self._advance(table, now, budget)
        yield from self._book_newcomers(table, now, budget)

    def _let_pass(self) -> None:
        """Take back the promises to lower priorities on the newcomers' nodes."""
        passing, self._passing = self._passing, {}
        highest = max(passing.values())
        for entry in [each.entry for each in self.promises().values() if each.entry.priority < highest]:
            ranks = self.pending.class_of(entry).pool.ranks
            if any(entry.priority < above and pool.ranks.intersect(ranks) for pool, above in passing.items()):
                self._withdraw(entry.id)

    def _let_owners_pass(self, keys: list[SortKey]) -> None:
        """A job within its quota takes back the promises to jobs that would borrow."""
        if any(key.precedence <= 0 and key.id not in self.planned_starts for key in keys):
            for promise in list(self.planned_starts.values()):
                if promise.entry.key().precedence > 0:
                    self._withdraw(promise.entry.id)

    def _mend(self, table: PlanTable, now: float, budget: Budget) -> None:
        while self._mending and budget.steps > 0:
            budget.steps -= 1
            broken = self._mending.popitem()[1]
            if self.pending.in_line(broken.entry):
                promise = table.book(broken.entry, max(now, broken.start), broken, budget)
                if promise and self._behind:  # it may never get to the pass that starts jobs early
                    table.advance(promise, now, budget)

    def _advance(self, table: PlanTable, now: float, budget: Budget) -> Started:
        if self._loosened:
            entries = [each.entry for each in self.planned_starts.values()]
            self._to_advance = deque(sorted(entries, key=QueueEntry.key))
            self._loosened, self._tight = False, isinstance(table, CountedPlanTable)
            table.begin_pass()
        while self._to_advance:
            budget.steps -= 1
            if budget.steps < 0:
                raise OutOfSteps
            if old := self.planned_starts.get(self._to_advance.popleft().id):
                promise = table.advance(old, now, budget)
                self._tight &= promise is old
                if promise.start <= now:
                    yield self._start(table, promise, now)

    def _entitled(self) -> list[SortKey]:
        """The entries that are to have a promise: each queue's first ones, and its heads."""
        pending, pools = self.pending, self.pending.pools
        if self._for_all:
            return pending.first(pending.size)
        firsts = (pending.first(queue.depth, queue.name) for queue in self.queues.all if queue.depth)
        keys = {key.id: key for some in firsts for key in some}
        if not pools.several and keys:
            return list(keys.values())
        for pool in pools.all:
            if pool.fronts and pools.leads_its_queue(head := pool.fronts[0], pool):
                keys[head.id] = head
        for entry in [each.entry for job, each in self.planned_starts.items() if job not in keys]:
            if not self.queues[entry.shape.queue].depth:
                self._withdraw(entry.id)  # it was a head
        return sorted(keys.values())

    def _book_newcomers(self, table: PlanTable, now: float, budget: Budget) -> Started:
        while self._joined or self._to_book:
            if self._joined:
                keys = self._entitled()
                if self.pending.shared:
                    self._let_owners_pass(keys)
                self._to_book = deque(key.entry for key in keys if key.id not in self.planned_starts)
                self._joined = False
                budget.steps -= (len(keys) + len(self.pending.pools.all) - 1) // 8
            while self._to_book:
                entry = self._to_book.popleft()
                if self.pending.in_line(entry) and entry.id not in self.planned_starts:
                    if isinstance(verdict := table.admit(entry, now, budget), Starts):
                        yield entry, verdict.fit
                    elif (promise := table.book(entry, now, None, budget)) and promise.start <= now:
                        yield self._start(table, promise, now)
                    budget.spend(4)

    def _start(self, table: PlanTable, promise: PlannedStart, now: float) -> tuple[QueueEntry, Fit]:
        table.drop(promise)
        if self._mending and promise.fit:  # the table lacks promises that another fit could break
            return promise.entry, promise.fit
        verdict = table.due(promise, now)
        assert isinstance(verdict, Starts)
        return promise.entry, verdict.fit

    def admit(self, key: SortKey, pool: NodePool, leading: bool, now: float, budget: Budget) -> Verdict:
        """For the entries without a promise, which may start where they delay none."""
        if key.id in self.planned_starts:
            return KeptBack(inf)
        self._mend(table := self._open(now), now, budget)
        if self._mending:
            raise OutOfSteps
        return table.admit(key.entry, now, budget)

    def protected(self, key: SortKey, pool: NodePool, now: float, lag: float) -> list[PlannedStart] | None:
        end = now + lag + key.entry.duration
        ahead = [each for each in self.promises().values() if each.start < end and each.entry.key() < key]
        if all(each.witness for each in ahead):
            return ahead
        self._wants_witnesses = self._disturbed = True
        return None

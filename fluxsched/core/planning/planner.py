"""Starts the entries that may start, looking only at the classes that something has happened to."""

from collections.abc import Callable
from heapq import heappop, heappush
from math import inf, nextafter

from msgspec import Struct

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import UNBOUNDED, Budget, OutOfSteps
from fluxsched.core.model.changes import Change, Delayed, Moved, NodesChanged, Released, Retimed
from fluxsched.core.model.job_state import QUEUED
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.settings import Settings
from fluxsched.core.pending.job_class import JobClass, NodePool
from fluxsched.core.pending.pending_jobs import Joined, Left, PendingJobs, Reordered
from fluxsched.core.pending.queue_entry import URGENT, QueueEntry, SortKey
from fluxsched.core.planning.admission import Admission
from fluxsched.core.planning.backfill import Backfill
from fluxsched.core.planning.head_reservations import HeadReservations
from fluxsched.core.planning.promises import Promises
from fluxsched.core.policies.queues import NamedQueue, Queues
from fluxsched.core.timeline.timeline import PlannedStart, Timeline
from fluxsched.core.timeline.witness import KeptBack, Starts, Verdict

Start = Callable[[QueueEntry, Fit, bool], None]
"""Told of each entry that starts, and whether it is in order or backfilled. It must hold the fit."""

_START_STEPS = 3
_REORDER_STEPS = 20
_GRANT_PATIENCE = 150  # steps for which a grant waits for another, before the turn ends and sends it


class _ByDuration(Struct, order=True, gc=False):
    """A turn that comes after all those in the queue's order."""

    duration: float
    key: SortKey


class Planner:
    def __init__(
        self,
        timeline: Timeline,
        pending: PendingJobs,
        queues: Queues,
        settings: Settings,
        promise_all: bool = False,
    ) -> None:
        """With `promise_all`, as for a forecast, no policy's depth limits who is promised a start."""
        self.timeline, self.pending, self._queues = timeline, pending, queues
        self._grace = settings.overdue_grace
        promising = any(queue.depth for queue in queues.all) or queues.overlap(timeline.cluster)
        self.backfill: Backfill = (
            Promises(timeline, pending, queues, promise_all)
            if promising
            else HeadReservations(timeline, pending, queues)
        )
        self._by_length = {queue.name for queue in queues.all if queue.policy.shortest_first}
        self._all_may_pass = all(queue.policy.backfills and not queue.backfill_depth for queue in queues.all)
        self._in_order: list[SortKey] = []  # a heap of the classes' turns
        self._by_duration: list[_ByDuration] = []  # and another
        self._held: dict[JobClass, None] = {}  # they fit, but a plan keeps them back
        self._horizons: dict[str, SortKey] = {}
        self.halted = False  # set while an entry starts, to end the run there
        self.hurried = False  # a start ends the run, so that it goes out before the accounts are reordered
        self._admission = Admission(timeline, pending.shared) if pending.shared else None
        timeline.changes.subscribe(
            self.on_change, Joined, Left, Reordered, Released, Retimed, Moved, NodesChanged
        )
        if pending.shared:
            timeline.changes.subscribe(self._wake_stalled, Left, Released, NodesChanged)
        for job_class in pending.classes.values():
            job_class.work_item = None
            self._wake(job_class)

    def close(self) -> None:
        self.timeline.changes.unsubscribe(self.on_change)
        self.timeline.changes.unsubscribe(self._wake_stalled)
        self.timeline.changes.unsubscribe(self.backfill.on_change)

    @property
    def wake_at(self) -> float:
        """For after a run that has finished."""
        backfill, overdue = self.backfill, self.pending.next_overdue
        if not backfill.promising:
            return overdue
        return min(backfill.wake_at, overdue) if backfill.idle() else -inf

    @property
    def idle(self) -> bool:
        unordered = self.pending.shared and self.pending.shared.dirty
        return not (self._in_order or self._by_duration or unordered) and self.backfill.idle()

    def _wake_stalled(self, change: Change) -> None:
        if (shared := self.pending.shared) and shared.stalled:
            if type(change) is Released:
                shared.wake_stalled(change.allocation.placement)
            elif not (type(change) is Left and change.starts):
                shared.wake_stalled()

    def on_change(self, change: Change) -> None:
        if self._horizons:
            self._horizons.clear()
            self._loosen()
        if type(change) is Joined:
            job_class = change.job_class
            if job_class.aside or job_class.first is None:
                return
            if self._held and job_class.pool.fronts[0] is change.key:
                self._loosen()
            if job_class.size == 1 or not job_class.blocked:
                self._wake(job_class)
        elif type(change) is Left:
            job_class = change.job_class
            if not job_class.size:
                job_class.work_item = None
            elif not job_class.blocked:
                self._wake(job_class)
            if self._held or self._by_length:
                fronts = job_class.pool.fronts
                if not fronts or change.key < fronts[0]:
                    if self._held:
                        self._loosen()
                    if self._by_length and self.pending.size:
                        self._wake_heads(job_class.pool)
        elif type(change) is Reordered:
            for job_class in change.classes:
                if not job_class.blocked:
                    self._wake(job_class)
            if change.classes:
                for pool in {each.pool: None for each in change.classes if self._by_length}:
                    self._wake_heads(pool)
                self._loosen()
        elif self.pending.size:
            if type(change) is Released:
                for pool in self.pending.pools.under(change.allocation.placement):
                    if pool.by_size:
                        self._wake_for(pool, change.allocation.placement)
            if self._held:
                self._loosen()

    def _wake_heads(self, pool: NodePool) -> None:
        pools = self.pending.pools
        for other in pools.touching(pool.ranks) if pools.several else (pool,):
            if other.fronts and not (front := self.pending.class_of(other.fronts[0].entry)).blocked:
                self._wake(front)

    def _wake_for(self, pool: NodePool, freed: Placement) -> None:
        """Wake the classes that counts say could now fit, and that could use a freed node."""
        idle, cores, gpus = self.timeline.view.most(pool.usable)
        node_cores, node_gpus = self.timeline.view.most_on_a_node(freed)
        for whole, wanted, _, job_class in pool.by_size:
            if whole > idle:
                break
            size = job_class.shape.size
            if (
                wanted <= cores
                and size.gpus <= gpus
                and size.node_cores <= node_cores
                and size.node_gpus <= node_gpus
            ):
                self._wake(job_class)

    def _wake(self, job_class: JobClass) -> None:
        job_class.blocked = False
        key = job_class.first
        if key is None or job_class.aside:
            job_class.work_item = None
        elif job_class.pool.queue in self._by_length and key is not job_class.pool.fronts[0]:
            self._line_up_shortest(job_class)
        elif job_class.work_item is not key:
            job_class.work_item = key
            heappush(self._in_order, key)

    def _line_up_shortest(self, job_class: JobClass) -> None:
        key, turn = job_class.shortest(), job_class.work_item
        assert key
        if not (type(turn) is _ByDuration and turn.key is key):
            job_class.work_item = turn = _ByDuration(key.entry.duration, key)
            heappush(self._by_duration, turn)

    def _loosen(self) -> None:
        """What kept classes back may have changed."""
        held, self._held = self._held, {}
        for job_class in held:
            if not job_class.blocked:
                self._wake(job_class)

    def recheck(self, job_class: JobClass, resolve: bool) -> None:
        self.pending.recheck(job_class, resolve)
        self._horizons.clear()
        self._wake(job_class)

    def catch_up(self, now: float, budget: Budget) -> bool:
        """Only a free returns resources, so an overdue job is planned to end after a grace time.

        Entries that have waited too long become urgent. Returns whether it finished.
        """
        timeline, pending = self.timeline, self.pending
        while timeline.by_end and timeline.by_end[0].end <= now and budget.steps > 0:
            timeline.retime(timeline.by_end[0], max(now + self._grace, nextafter(now, inf)))
            budget.steps -= 1
        while pending.next_overdue <= now and budget.steps > 0:
            pending.remove(entry := pending.first_overdue())
            entry.tier, entry.rank = URGENT, 0.0
            pending.add(entry)
            budget.steps -= 2
        if pending.shared:
            pending.shared.age(now, budget)
            pending.reorder(now)
        return budget.steps > 0

    def admit(self, key: SortKey, pool: NodePool, leading: bool, now: float, budget: Budget) -> Verdict:
        """May raise OutOfSteps, to be asked again."""
        if leading or self._may_pass(key, pool):
            return self.backfill.admit(key, pool, leading, now, budget)
        entry, user = key.entry, key.entry.shape.reserved_for
        if user is None:
            return KeptBack(0.0)
        own = self.timeline.calendar.own(now, now + entry.duration, user)  # nobody ahead can have these
        fit = entry.shape.attempt(self.timeline.view, own & pool.usable)
        return Starts(fit) if fit else KeptBack(inf)

    def _may_pass(self, key: SortKey, pool: NodePool) -> bool:
        queue = self._queues[pool.queue]
        if queue.policy.backfills and (
            not 0 < queue.backfill_depth < self.pending.size or key <= self._horizon(queue)
        ):
            return True
        return self.pending.pools.several and self.pending.pools.leads_its_queue(key, pool)

    def _horizon(self, queue: NamedQueue) -> SortKey:
        """The last of the queue's entries that may start."""
        if queue.name not in self._horizons:
            self._horizons[queue.name] = self.pending.first(queue.backfill_depth, queue.name)[-1]
        return self._horizons[queue.name]

    def may_go_next(self, key: SortKey, pool: NodePool) -> bool:
        """Whether its queue lets it, whatever is planned. It changes nothing."""
        passes = self._queues[pool.queue].policy.backfills
        return passes or self.pending.pools.leads_its_queue(key, pool)

    def protected(
        self, key: SortKey, pool: NodePool, now: float, lag: float = 0
    ) -> list[PlannedStart] | None:
        """What an entry must not delay if it preempts and starts `lag` late. None: it may not start."""
        return self.backfill.protected(key, pool, now, lag) if self.may_go_next(key, pool) else None

    def would_start(self, key: SortKey, pool: NodePool, now: float) -> bool:
        """For an entry that fits as things are: whether the policy may let it go next."""
        if self.backfill.promising or self.pending.pools.leads(key, pool):
            return True
        return isinstance(self.admit(key, pool, False, now, Budget(UNBOUNDED)), Starts)

    def run(self, now: float, budget: Budget, start: Start) -> bool:
        """Returns whether it finished, within the budget and without a halt. If not, call it again."""
        self.halted = False
        if self._admission:
            self.pending.reorder(now)
        try:
            if self.backfill.promising:
                for entry, fit in self.backfill.reconcile(now, budget):
                    in_order = not self.timeline.planned_starts
                    if self._admission:
                        self._start_within_bounds(entry, fit, in_order, now, start)
                    else:
                        self.pending.remove(entry, starts=True)
                        start(entry, fit, in_order)
                    if self.halted:
                        return False
            return self._take_turns(now, budget, start) if self._in_order or self._by_duration else True
        except OutOfSteps:
            return False

    def _take_turns(self, now: float, budget: Budget, start: Start) -> bool:
        backfill, pending, view = self.backfill, self.pending, self.timeline.view
        in_order, by_duration = self._in_order, self._by_duration
        admit, least_steps = backfill.admit if self._all_may_pass else self.admit, 0
        turn: SortKey | _ByDuration
        while in_order or by_duration:
            if budget.steps <= least_steps:
                budget.steps = 0
                return False
            budget.steps -= 1
            if in_order:
                turn = key = heappop(in_order)
            else:
                key = (turn := heappop(by_duration)).key
            entry = key.entry
            if entry.state is not QUEUED or (job_class := pending.classes[entry.shape]).work_item is not turn:
                continue
            job_class.work_item, pool = None, job_class.pool
            if backfill.settled:
                continue
            if self._admission and self._admission.stalls(entry, job_class):
                pending.reorder(now)
                continue
            if not entry.shape.may_fit(view, pool.usable):
                job_class.blocked = True
                continue
            leading = pending.pools.leads(key, pool)
            if not leading and key is turn and pool.queue in self._by_length:
                self._line_up_shortest(job_class)
                continue
            try:
                verdict = admit(key, pool, leading, now, budget)
            except OutOfSteps:
                self._wake(job_class)
                raise
            if type(verdict) is Starts:
                fit = verdict.fit
                budget.steps -= _START_STEPS + (len(fit[0].shares) >> 1) + len(fit)
                if self._admission:
                    budget.steps -= _REORDER_STEPS
                    self._start_within_bounds(entry, fit, leading and not backfill.promising, now, start)
                else:
                    pending.remove(entry, starts=True)
                    start(entry, fit, leading and not backfill.promising)
                if self.halted:
                    return False
                least_steps = budget.steps - _GRANT_PATIENCE if budget.steps > _GRANT_PATIENCE else 0
            elif type(verdict) is KeptBack:
                self._keep_back(job_class, min(verdict.longest, nextafter(entry.duration, 0)), key is turn)
            else:
                job_class.blocked = True
        return True

    def _start_within_bounds(
        self, entry: QueueEntry, fit: Fit, in_order: bool, now: float, start: Start
    ) -> None:
        admission, job_class = self._admission, self.pending.class_of(entry)
        assert admission and entry.payer
        chosen: Fit | None = fit
        if gauge := admission.barrier(entry.payer, fit):
            avoid = self.backfill.protected(entry.key(), job_class.pool, now, 0) or []
            chosen = admission.elsewhere(entry, job_class, gauge, avoid, now)
        if chosen:
            self.pending.remove(entry, starts=True)
            start(entry, chosen, in_order)
        if gauge:
            self.timeline.changes.announce(Delayed())
            self.halted |= self.backfill.promising  # its table is gone
        if chosen and self.hurried:
            self.halted = True
        else:
            self.pending.reorder(now)

    def _keep_back(self, job_class: JobClass, limit: float, in_order: bool) -> None:
        """No longer job of this shape could start either, so go on with the first that is short enough."""
        self._held[job_class] = None
        if in_order and limit and job_class.size > 1 and (key := job_class.first_within(limit)):
            job_class.work_item = key
            heappush(self._in_order, key)

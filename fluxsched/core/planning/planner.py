"""Tries the entries on the agenda in turn, and starts those that their policy and the plans let start."""

from collections.abc import Callable
from heapq import heappop
from math import inf, nextafter

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import UNBOUNDED, Budget, OutOfSteps
from fluxsched.core.model.changes import Change, Delayed, NodesChanged, Released
from fluxsched.core.model.job_state import QUEUED
from fluxsched.core.model.settings import Settings
from fluxsched.core.pending.job_class import NodePool
from fluxsched.core.pending.pending_jobs import Left, PendingJobs
from fluxsched.core.pending.queue_entry import URGENT, QueueEntry, SortKey
from fluxsched.core.planning.admission import Admission
from fluxsched.core.planning.agenda import Agenda, ByDuration
from fluxsched.core.planning.backfill import Backfill
from fluxsched.core.planning.head_reservations import HeadReservations
from fluxsched.core.planning.promises import Promises
from fluxsched.core.policies.queues import Queues
from fluxsched.core.timeline.timeline import PlannedStart, Timeline
from fluxsched.core.timeline.witness import KeptBack, Starts, Verdict

Start = Callable[[QueueEntry, Fit, bool], None]
"""Told of each entry that starts, and whether it is in order or backfilled. It must hold the fit."""

_START_STEPS = 3
_REORDER_STEPS = 20
_GRANT_PATIENCE = 150  # steps for which a grant waits for another, before the turn ends and sends it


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
        self.agenda = Agenda(timeline, pending, queues)
        self._all_may_pass = all(queue.policy.backfills and not queue.backfill_depth for queue in queues.all)
        self.halted = False  # set while an entry starts, to end the run there
        self.hurried = False  # a start ends the run, so that it goes out before the accounts are reordered
        self._admission = Admission(timeline, pending.shared) if pending.shared else None
        if pending.shared:
            timeline.changes.subscribe(self._wake_stalled, Left, Released, NodesChanged)

    def close(self) -> None:
        self.timeline.changes.unsubscribe(self.agenda.on_change)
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
        return not (self.agenda.in_order or self.agenda.by_duration or unordered) and self.backfill.idle()

    def _wake_stalled(self, change: Change) -> None:
        if (shared := self.pending.shared) and shared.stalled:
            if type(change) is Released:
                shared.wake_stalled(change.allocation.placement)
            elif not (type(change) is Left and change.starts):
                shared.wake_stalled()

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
            not 0 < queue.backfill_depth < self.pending.size or key <= self.agenda.horizon(queue)
        ):
            return True
        return self.pending.pools.several and self.pending.pools.leads_its_queue(key, pool)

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
            return (
                self._take_turns(now, budget, start)
                if self.agenda.in_order or self.agenda.by_duration
                else True
            )
        except OutOfSteps:
            return False

    def _take_turns(self, now: float, budget: Budget, start: Start) -> bool:
        backfill, pending, view = self.backfill, self.pending, self.timeline.view
        agenda = self.agenda
        in_order, by_duration = agenda.in_order, agenda.by_duration
        admit, least_steps = backfill.admit if self._all_may_pass else self.admit, 0
        turn: SortKey | ByDuration
        while in_order or by_duration:
            if budget.steps <= least_steps:
                budget.steps = 0
                return False
            budget.steps -= 1
            if in_order:
                turn = key = heappop(in_order)
                if agenda.sweeps:
                    agenda.sweep_on(key)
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
            if not leading and key is turn and pool.queue in agenda.by_length:
                agenda.line_up_shortest(job_class)
                continue
            try:
                verdict = admit(key, pool, leading, now, budget)
            except OutOfSteps:
                agenda.wake(job_class)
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
                agenda.keep_back(job_class, min(verdict.longest, nextafter(entry.duration, 0)), key is turn)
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

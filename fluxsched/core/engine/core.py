"""The core: it takes events, each with its time, and returns decisions."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any, Self

from msgspec.structs import replace

from fluxsched.core.accounts.ledger import Ledger
from fluxsched.core.engine import snapshot as snapshots
from fluxsched.core.engine.invariants import check_caches, check_invariants
from fluxsched.core.engine.lifecycle import Lifecycle
from fluxsched.core.engine.machine import Machine
from fluxsched.core.engine.rechecks import Rechecks
from fluxsched.core.engine.records import Snapshot
from fluxsched.core.engine.reservations import Reservations
from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.jobs import accounting
from fluxsched.core.jobs.job import HoldingChange, PendingJob, RunningJob
from fluxsched.core.jobs.job_table import WaitingJobs
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import UNBOUNDED, Budget
from fluxsched.core.matching.shape import Shapes
from fluxsched.core.model import events
from fluxsched.core.model.decisions import Decision, Refused
from fluxsched.core.model.events import Event, Inventory
from fluxsched.core.model.settings import Settings
from fluxsched.core.model.slices import Slices, finish
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.policies.queues import Queues
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.timeline.calendar import Reservation
from fluxsched.formats.errors import FluxschedError

_TURN_STEPS = 1500  # a step is a few microseconds
_ROUND_STEPS = 12
_RECOVERY_WAIT = 0.5  # seconds for a nominee, or the rest of a half-granted gang, to be asked for again


class Core:
    def __init__(self, settings: Settings, inventory: Inventory) -> None:
        self.cluster = Cluster(inventory)
        self.wake_at = inf
        self.version = 0  # rises whenever the state may have changed
        self.state = state = SchedulerState(settings, self.cluster)
        self.running: Mapping[int, RunningJob] = state.jobs.running
        self.waiting: WaitingJobs = state.jobs.waiting
        self.undelivered: Sequence[Decision] = state.outbox  # what the next `decide` will return first
        self._lifecycle = Lifecycle(state)
        self.gangs, self.preemption = self._lifecycle.gangs, self._lifecycle.preemption
        self._rechecks = Rechecks(self._lifecycle)
        self._reservations = Reservations(self._lifecycle, self._rechecks)
        self._machine = Machine(state, self._rechecks, self._reservations)
        self._restored: list[events.Restore] | None = []  # None after the Recall
        self._hold_until = 0.0
        self._rested = False  # the last turn left nothing to do
        self._plain = False  # only plain jobs come and go, so a turn needs nothing but the planner
        self._budget = Budget(0)

    @property
    def settings(self) -> Settings:
        return self.state.settings

    @property
    def epoch(self) -> int:
        """A query that is under way must be given up when this has risen."""
        return self.state.epoch

    @property
    def reservations(self) -> Mapping[str, Reservation]:
        return self.state.timeline.calendar.reservations

    @property
    def at_rest(self) -> bool:
        """Whether it has caught up with the last change of the machine, settings or shares, and told all."""
        ageing = (shared := self.state.pending.shared) and shared.outdated
        return not (self._rechecks.stale or self._rechecks.unfiled or ageing or self.undelivered)

    def take_holding_changes(self) -> list[HoldingChange]:
        """Those since the last call. It keeps none until the first call, and no decision depends on them."""
        changes, self.state.holding_log = self.state.holding_log or [], []
        return changes

    @property
    def has_holding_changes(self) -> bool:
        return bool(self.state.holding_log)

    def job(self, job_id: int) -> PendingJob | RunningJob | None:
        return self.running.get(job_id) or self.waiting.get(job_id)

    def apply(self, event: Event, now: float) -> None:
        """Raises Refused, with the state unchanged, for an event that cannot be taken."""
        self.state.now = now
        if type(event) is events.Submit:
            self._submit(event)
        elif type(event) is events.Free:
            self._lifecycle.free(event.id, event.ranks)
        else:
            self._plain = False
            _HANDLERS[type(event)](self, event)
        self.version += 1

    def decide(self, now: float) -> list[Decision]:
        """Does a bounded amount of work. Call it after a batch of events, and again at `wake_at`."""
        state, budget = self.state, self._budget
        state.now, budget.steps = now, _TURN_STEPS
        by_end, overdue = state.timeline.by_end, state.pending.next_overdue
        if not self._plain or overdue <= now or (by_end and by_end[0].end <= now):
            self.wake_at = self._decide_all(now, budget)
        elif state.planner.run(now, budget, self._lifecycle.start) and not self.preemption.candidates.all:
            self.wake_at = state.pending.next_overdue
        else:
            self.wake_at, self._plain = now, False
        if not state.outbox:
            return []
        self.version += 1
        decisions = state.outbox.copy()
        state.outbox.clear()
        return decisions

    def _decide_all(self, now: float, budget: Budget) -> float:
        """Returns when to wake."""
        state, rechecks, calendar = self.state, self._rechecks, self.state.timeline.calendar
        if calendar.ends and self._reservations.pass_time(now):
            self.version += 1
        if state.ledger:
            state.planner.hurried = self._rested
        if rechecks.stale:
            rechecks.recheck_classes(budget)
        if rechecks.unfiled and not rechecks.stale:
            rechecks.refile_jobs(Budget(_TURN_STEPS))
            self.version += 1
        if now < self._hold_until <= now + _RECOVERY_WAIT:
            wake_at = self._hold_until
        elif rechecks.stale or state.pending.retired or not state.planner.catch_up(now, budget):
            wake_at = now
        elif self.gangs.all or self.preemption.active:
            wake_at = self._decide_in_rounds(budget)
        elif state.planner.run(now, budget, self._lifecycle.start) and not self.preemption.candidates.all:
            wake_at = max(now, state.planner.wake_at)
        else:
            wake_at = now
        if state.shapes.crowded:
            rechecks.prune()
            wake_at = now
        if rechecks.stale or rechecks.unfiled:
            wake_at = now
        self._rested = wake_at > now
        others = calendar.ends or state.ledger or self.gangs.all or self.preemption.active
        self._plain = (
            self._rested and now >= self._hold_until and not (others or state.planner.backfill.promising)
        )
        return min(wake_at, calendar.next_change(now)) if calendar.ends else wake_at

    def _decide_in_rounds(self, budget: Budget) -> float:
        """Nominations come first, then gangs, then the queue. Each can give the others more to do."""
        planner, gangs, preemption = self.state.planner, self.gangs, self.preemption
        now, start = self.state.now, self._lifecycle.start
        while budget.steps > 0:
            if preemption.active:
                preemption.pauses.check_deadlines()
                preemption.nominations.keep()
            gangs.reconcile(budget)
            if gangs.marked:
                break
            if preemption.active:
                preemption.nominations.collect(start)
                preemption.seek(budget, start, planned=False)
            if planner.run(now, budget, self._start_in_turn):
                if preemption.active:
                    preemption.seek(budget, start, planned=True)
                    preemption.resume()
                if not gangs.marked and planner.idle:
                    return max(now, min(planner.wake_at, gangs.wake_at, preemption.wake_at))
            elif planner.hurried:
                break
            budget.steps -= _ROUND_STEPS
        return now

    def _start_in_turn(self, entry: QueueEntry, fit: Fit, in_order: bool) -> None:
        """A gang's further members, and jobs that could preempt, have their turn before later jobs."""
        self._lifecycle.start(entry, fit, in_order)
        grows = isinstance(entry, GangEntry) and bool(self.gangs.all[entry.gang].waiting)
        preempts = self.preemption.active and self.preemption.next_after(entry, in_order)
        self.state.planner.halted = preempts or grows

    def _submit(self, event: events.Submit) -> None:
        if event.id in self.running or self.waiting.get(event.id):
            raise Refused(f"job {event.id} has been asked for already")
        shape = self.state.shape(event.ask, event.user)
        if event.ask.gang or shape not in self.state.pending.classes:  # a new shape may crowd the others
            self._plain = False
        if self._rechecks.stale:
            self._rechecks.hasten(shape)
        self._lifecycle.submit(event, shape)

    def _restore(self, event: events.Restore) -> None:
        self._lifecycle.adopt(event) if self._restored is None else self._restored.append(event)

    def _recall(self, event: events.Recall) -> None:
        state, notes, restored, self._restored = self.state, dict(event.notes), self._restored or [], None
        learned = [key for key in notes if key.startswith("policy/")]
        state.queues.restore({key.removeprefix("policy/"): notes.pop(key) for key in learned})
        self._machine.recall(notes)
        self._reservations.recall(notes)
        if self._lifecycle.recover(restored, notes):
            self._hold_until = state.now + _RECOVERY_WAIT
        for key in notes:  # their jobs have ended meanwhile
            state.outbox.forget(key)

    def _configure(self, event: events.Configure) -> None:
        state, old, new = self.state, self.state.settings, event.settings
        try:
            queues = Queues(new, state.queues.policies)
            if new.accounts != old.accounts and (
                ledger := accounting.open_ledger(new.accounts, self.cluster)
            ):
                accounting.check_counts(ledger)
        except FluxschedError as fault:
            raise Refused(str(fault)) from None
        if new == old:
            return
        if new.accounts != old.accounts and state.pending.retired:
            self._rechecks.refile_jobs(Budget(UNBOUNDED))
        rerank = queues.ordering != state.queues.ordering
        refile = rerank or queues.filing != state.queues.filing or new.search_steps != old.search_steps
        unbuilt = snapshots.take_apart(self._lifecycle, all_gangs=refile or new.accounts != old.accounts)
        if new.accounts != old.accounts:
            self._change_accounts(ledger)
        if queues.filing != state.queues.filing or queues.policies.keys() != state.queues.policies.keys():
            unbuilt.planned_starts = []
        if refile:
            self._rechecks.refile(rerank)
        if new.search_steps != old.search_steps:
            state.shapes = Shapes(self.cluster, new.search_steps)
        state.settings, state.queues = new, queues
        for job in unbuilt.parked if rerank else ():
            state.rank(job)
        self._rebuild(unbuilt)

    def _change_accounts(self, ledger: Ledger | None) -> None:
        state = self.state
        if ledger:
            for job in self.running.values():
                accounting.charge(ledger, job, state.now)
            ledger.load(state.ledger.save(state.now) if state.ledger else ())
        state.ledger = ledger
        state.pending.retire(ledger)
        self._rechecks.stale.clear()
        self._rechecks.refile()

    def _past_usage(self, event: events.PastUsage) -> None:
        if shared := self.state.pending.shared:
            shared.ledger.recall(event.averages, self.state.now)
            shared.renew()

    def _rebuild(self, unbuilt: snapshots.Unbuilt) -> None:
        self._rechecks.prune()
        snapshots.rebuild(self._lifecycle, unbuilt)
        self._reservations.seen_until = -inf
        self.wake_at, self._rested, self._plain = self.state.now, False, False

    def checkpoint(self) -> tuple[Snapshot, snapshots.Lists]:
        """For a core that is `at_rest`. The snapshot's long lists come apart, and may be read in slices."""
        unbuilt = snapshots.take_apart(self._lifecycle)
        saved, lists = snapshots.save(self._lifecycle, unbuilt)
        saved.hold_until, saved.restored = self._hold_until, list(self._restored or ())
        saved.recalled = self._restored is None
        self._rebuild(unbuilt)
        return saved, lists

    def snapshot(self) -> Snapshot:
        saved, lists = self.checkpoint()
        return replace(saved, **{field: list(items) for field, items in lists.items()})

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        core = cls(snapshot.settings, snapshot.inventory)
        core.cluster.update(events.Update(shrink=snapshot.shrunk))
        core._restored = None if snapshot.recalled else list(snapshot.restored)
        core._hold_until = snapshot.hold_until
        core._rebuild(snapshots.load(core._lifecycle, snapshot))
        return core

    def check_in_slices(self) -> Slices[None]:
        """Raises InvariantError unless the invariants hold. It visits every job."""
        return check_invariants(self._lifecycle)

    def check(self, caches: bool = False) -> None:
        finish(self.check_in_slices())
        if caches and not self._rechecks.stale:
            check_caches(self.state)


_HANDLERS: dict[type, Callable[[Core, Any], None]] = {
    events.Ending: lambda core, event: core._lifecycle.ending(core._lifecycle.holding(event.id)),
    events.Cancel: lambda core, event: core._lifecycle.cancel(event.id),
    events.Prioritize: lambda core, event: core._lifecycle.prioritize(event.priorities),
    events.Restore: Core._restore,
    events.Recall: Core._recall,
    events.Update: lambda core, event: core._machine.update(event),
    events.AddNodes: lambda core, event: core._machine.add_nodes(event),
    events.Drain: lambda core, event: core._machine.drain(event),
    events.Undrain: lambda core, event: core._machine.drain(event),
    events.Expire: lambda core, event: core._reservations.expire(event),
    events.Reserve: lambda core, event: core._reservations.reserve(event),
    events.Unreserve: lambda core, event: core._reservations.unreserve(event.name),
    events.Pause: lambda core, event: core.preemption.pauses.pause_by_hand(event.id),
    events.Resume: lambda core, event: core.preemption.pauses.resume_by_hand(event.id),
    events.Signalled: lambda core, event: core.preemption.pauses.signalled(event),
    events.Configure: Core._configure,
    events.PastUsage: Core._past_usage,
}

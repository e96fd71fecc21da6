"""The core: it takes events, each with its time, and returns decisions."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any, Self

from fluxsched.core.engine import reservations
from fluxsched.core.engine.changes import Changes
from fluxsched.core.engine.invariants import check_invariants
from fluxsched.core.engine.lifecycle import Lifecycle
from fluxsched.core.engine.snapshot import Snapshot, load_snapshot, take_snapshot
from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.jobs.state import JobTable, PendingJob, RunningJob, SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.model import events
from fluxsched.core.model.decisions import Decision, Refused, Remember
from fluxsched.core.model.events import Event, Inventory
from fluxsched.core.model.orders import load_order
from fluxsched.core.model.settings import Settings
from fluxsched.core.model.slices import Slices
from fluxsched.core.pending.job_class import QueueEntry
from fluxsched.core.policies.swift import Swift
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.timeline.calendar import Reservation
from fluxsched.formats.errors import FluxschedError, quoted

_TURN_STEPS = 1500  # a step is a few microseconds
_ROUND_STEPS = 12
_RECOVERY_WAIT = 0.5  # seconds for a nominee, or the rest of a half-granted gang, to be asked for again


class Core:
    def __init__(self, settings: Settings, inventory: Inventory) -> None:
        self.cluster = Cluster(inventory)
        self.wake_at = inf
        self.version = 0  # rises whenever the state may have changed
        self.epoch = 0  # rises whenever shapes or the state themselves are replaced
        self._restored: list[events.Restore] = []
        self._hold_until = 0.0
        self._open_state(settings, None)

    def _open_state(self, settings: Settings, swift: Swift | None) -> None:
        self.state = SchedulerState(settings, self.cluster, swift)
        self._jobs = Lifecycle(self.state)
        self._changes = Changes(self._jobs)
        self.gangs, self.preemption = self._jobs.gangs, self._jobs.preemption
        self.epoch += 1

    @property
    def settings(self) -> Settings:
        return self.state.settings

    @property
    def running(self) -> Mapping[int, RunningJob]:
        return self.state.running

    @property
    def waiting(self) -> JobTable:
        return self.state.waiting

    @property
    def undelivered(self) -> Sequence[Decision]:
        """What the next `decide` will return first."""
        return self.state.out

    @property
    def reservations(self) -> Mapping[str, Reservation]:
        return self.state.timeline.calendar.reservations

    def job(self, job_id: int) -> PendingJob | RunningJob | None:
        return self.state.running.get(job_id) or self.state.waiting.get(job_id)

    def apply(self, event: Event, now: float) -> None:
        """Raises Refused, with the state unchanged, for an event that cannot be taken."""
        self.state.now = now
        kind = type(event)
        _HANDLERS[kind](self, event)
        self.version += 1
        self.preemption.notice(more_room=kind is not events.Submit)
        if kind is not events.Submit and kind is not events.Free:
            self.preemption.plan.known.clear()

    def decide(self, now: float) -> list[Decision]:
        """Does a bounded amount of work. Call it after a batch of events, and again at `wake_at`."""
        state, changes, preemption = self.state, self._changes, self.preemption
        state.now = now
        budget = Budget(_TURN_STEPS)
        if state.timeline.calendar.ends and changes.pass_time(now):
            self.version += 1
            preemption.notice(more_room=True)
        if changes.pending:
            changes.catch_up(budget)
        if changes.pending:
            wake_at = now
        elif now < self._hold_until <= now + _RECOVERY_WAIT:
            wake_at = self._hold_until
        else:
            planner = state.planner
            planner.catch_up(now)
            if self.gangs.all or preemption.active:
                wake_at = self._decide_in_full(budget)
            elif planner.run(now, budget, self._jobs.start) and not preemption.candidates.all:
                wake_at = planner.wake_at
            else:
                wake_at = now
            if state.shapes.crowded:
                changes.prune()
        calendar = state.timeline.calendar
        self.wake_at = min(wake_at, calendar.next_change(now)) if calendar.ends else wake_at
        decisions, state.out = state.out, []
        if decisions:
            self.version += 1
        return decisions

    def _decide_in_full(self, budget: Budget) -> float:
        """Claims come first, then gangs, then the queue. Each can give the others more to do."""
        planner, gangs, preemption = self.state.planner, self.gangs, self.preemption
        now, start = self.state.now, self._jobs.start
        while budget.steps > 0:
            if preemption.active:
                preemption.keep()
            queued, version = planner.queue.size, planner.timeline.version
            gangs.reconcile()
            if (
                planner.queue.size != queued or planner.timeline.version != version
            ):  # members, or a floor's room
                preemption.notice(more_room=planner.timeline.version != version)
            if preemption.active:
                preemption.collect(start)
                preemption.seek(budget, start, planned=False)
            if planner.run(now, budget, self._start_in_turn):
                if preemption.active:
                    preemption.seek(budget, start, planned=True)
                    preemption.resume()
                if not gangs.marked and planner.idle:
                    return max(now, min(planner.wake_at, gangs.wake_at, preemption.wake_at))
            budget.steps -= _ROUND_STEPS
        return now

    def _start_in_turn(self, entry: QueueEntry, fit: Fit, in_order: bool) -> None:
        """A gang's further members, and jobs that could preempt, have their turn before later jobs."""
        self._jobs.start(entry, fit, in_order)
        grows = isinstance(entry, GangEntry) and bool(self.gangs.all[entry.gang].waiting)
        self.state.planner.halted = (
            self.preemption.active and self.preemption.next_after(entry, in_order)
        ) or grows

    def _submit(self, event: events.Submit) -> None:
        state = self.state
        if event.id in state.running or state.waiting.get(event.id):
            raise Refused(f"job {event.id} has been asked for already")
        shape = state.shapes.get(event.ask.request, state.scope(event.user))
        if self._changes.pending:
            self._changes.hasten(shape)
        self._jobs.submit(event, shape)

    def _expire(self, event: events.Expire) -> None:
        running_job = self.state.running.get(event.id)
        if running_job is None:
            raise Refused(f"job {event.id} holds no resources")
        reservations.check_expiration(self.state, running_job, event.expiration)
        running_job.expiration = event.expiration
        self.state.rebook(running_job, self.state.planned_end(running_job))

    def _update(self, event: events.Update) -> None:
        self.epoch += self._changes.update(event)

    def _reserve(self, event: events.Reserve) -> None:
        reservation = reservations.admit(self.state, event)
        self.state.out.append(reservations.remember(reservation))
        self._changes.set_calendar([*self.state.timeline.calendar.reservations.values(), reservation])

    def _unreserve(self, event: events.Unreserve) -> None:
        known = self.state.timeline.calendar.reservations
        if event.name not in known:
            raise Refused(f"there is no reservation named {quoted(event.name)}")
        self._changes.set_calendar(each for each in known.values() if each.name != event.name)

    def _recall(self, event: events.Recall) -> None:
        notes, restored, self._restored = dict(event.notes), self._restored, []
        self._changes.set_calendar(reservations.recall(notes, self.cluster.ranks))
        if self._jobs.recover(restored, notes):
            self._hold_until = self.state.now + _RECOVERY_WAIT
        self.state.out += [Remember(key, None) for key in notes]  # their jobs have ended meanwhile

    def _configure(self, event: events.Configure) -> None:
        try:
            if event.settings.order:
                load_order(event.settings.order)
        except FluxschedError as fault:
            raise Refused(str(fault)) from None
        if event.settings != self.state.settings:
            self._load(take_snapshot(self._jobs, self._hold_until, self._restored), event.settings)

    def snapshot(self) -> Snapshot:
        """This core goes on from the snapshot too, so that it and a restored one decide alike."""
        snapshot = take_snapshot(self._jobs, self._hold_until, self._restored)
        self._load(snapshot, snapshot.settings)
        return snapshot

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        core = cls(snapshot.settings, snapshot.inventory)
        core.cluster.update(events.Update(shrink=snapshot.shrunk))
        core._load(snapshot, snapshot.settings)
        return core

    def _load(self, snapshot: Snapshot, settings: Settings) -> None:
        old = self.state
        self._open_state(settings, Swift(snapshot.swift))
        self.state.out, self.state.annotated = old.out, old.annotated
        self._restored, self._hold_until = list(snapshot.restored), snapshot.hold_until
        load_snapshot(snapshot, self._jobs)
        self.wake_at = snapshot.now

    def check_in_slices(self) -> Slices[None]:
        self.check()
        yield

    def check(self) -> None:
        """Raises BrokenBooks unless the invariants hold. It visits every job."""
        check_invariants(self.state, self.gangs, self.preemption)


_HANDLERS: dict[type, Callable[[Core, Any], None]] = {
    events.Submit: Core._submit,
    events.Free: lambda core, event: core._jobs.free(event.id, event.ranks),
    events.Cancel: lambda core, event: core._jobs.cancel(event.id),
    events.Prioritize: lambda core, event: core._jobs.prioritize(event.priorities),
    events.Expire: Core._expire,
    events.Update: Core._update,
    events.Restore: lambda core, event: core._restored.append(event),
    events.Recall: Core._recall,
    events.Reserve: Core._reserve,
    events.Unreserve: Core._unreserve,
    events.Pause: lambda core, event: core.preemption.pauses.pause_by_hand(event.id),
    events.Resume: lambda core, event: core.preemption.pauses.resume_by_hand(event.id),
    events.Signalled: lambda core, event: core.preemption.pauses.signalled(event),
    events.Configure: Core._configure,
}

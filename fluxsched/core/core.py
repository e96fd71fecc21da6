"""The core: it takes events, each with its time, and returns decisions."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from math import inf
from typing import Any, Self

from pyroaring import BitMap

from fluxsched.core import events, recovery, reservations
from fluxsched.core.books import Books, Holding, Job
from fluxsched.core.calendar import Calendar, Reservation
from fluxsched.core.decisions import Cancelled, Decision, Deny, Refused, Remember
from fluxsched.core.events import Event, Inventory
from fluxsched.core.gang import GangGroup
from fluxsched.core.gangs import Gangs
from fluxsched.core.invariants import check_books
from fluxsched.core.lane import FOREVER, Group, Lane
from fluxsched.core.machine import Machine
from fluxsched.core.matcher import Fit
from fluxsched.core.orders import load_order
from fluxsched.core.placement import Placement
from fluxsched.core.preemption import Preemption
from fluxsched.core.search import Budget
from fluxsched.core.settings import Settings
from fluxsched.core.shape import NO_SITING
from fluxsched.core.snapshot import Snapshot, load_snapshot, take_snapshot
from fluxsched.core.swift import Swift
from fluxsched.formats.errors import FluxschedError, quoted

_TURN_STEPS = 1500  # a step is a few microseconds
_RECHECK_STEPS = 10
_RECOVERY_WAIT = 0.5  # seconds for the rest of a half-granted gang to be asked for again


class Core:
    def __init__(self, settings: Settings, inventory: Inventory) -> None:
        self.machine = Machine(inventory)
        self.wake_at = inf
        self.version = 0  # rises whenever the books may have changed
        self.epoch = 0  # rises whenever shapes or the books themselves are replaced
        self._open_books(settings, None)

    def _open_books(self, settings: Settings, swift: Swift | None) -> None:
        self.books = Books(settings, self.machine, swift)
        self.gangs = Gangs(self.books, self._withdraw, self._granted)
        self.preemption = Preemption(self.books, self.gangs)
        self.epoch += 1
        self._restored: list[events.Restore] = []
        self._stale: dict[Lane, bool] = {}  # lanes to recheck, and whether to resolve their shapes
        self._gangs_stale = False
        self._hold_until = 0.0
        self._decided_at = -inf

    def apply(self, event: Event, now: float) -> None:
        """Raises Refused, with the books unchanged, for an event that cannot be taken."""
        self.books.now = now
        _HANDLERS[type(event)](self, event)
        self.version += 1
        self.preemption.stale = True

    def decide(self, now: float) -> list[Decision]:
        """Does a bounded amount of work. Call it after a batch of events, and again at `wake_at`."""
        books, gangs, preemption = self.books, self.gangs, self.preemption
        planner = books.planner
        books.now = now
        budget = Budget(_TURN_STEPS)
        ends = books.board.calendar.ends
        if ends and books.board.calendar.next_change(self._decided_at) <= now:
            self._set_calendar(each for each in books.board.calendar.reservations.values() if each.end > now)
        self._decided_at = now
        if (self._stale or self._gangs_stale) and not self._recheck(budget):
            wake_at = now
        elif now < self._hold_until <= now + _RECOVERY_WAIT:
            wake_at = self._hold_until
        else:
            planner.catch_up(now)
            if gangs.all or preemption.active:
                wake_at = self._decide_in_full(budget)
            else:
                wake_at = planner.wake_at if planner.run(now, budget, self._start) else now
                if preemption.candidates.all:
                    wake_at = now
            if books.shapes.crowded:
                self._prune()
        self.wake_at = min(wake_at, books.board.calendar.next_change(now)) if ends else wake_at
        decisions, books.out = books.out, []
        if decisions:
            self.version += 1
        return decisions

    def _decide_in_full(self, budget: Budget) -> float:
        books, gangs, preemption = self.books, self.gangs, self.preemption
        finished = False
        while budget.steps > 0 and not finished:
            if preemption.active:
                preemption.collect(self._start)
            gangs.tend()
            if preemption.active:
                preemption.seek(budget, self._start, planned=False)
            if not books.planner.run(books.now, budget, self._start):
                break
            if preemption.active:
                preemption.seek(budget, self._start, planned=True)
                preemption.resume()
            budget.steps -= 1
            finished = not gangs.marked and books.planner.idle
        if not finished:
            return books.now
        return max(
            books.now,
            min(books.planner.wake_at, gangs.wake_at, preemption.wake_at if preemption.active else inf),
        )

    def _start(
        self, group: Group, fit: Fit, in_order: bool, lent: dict[int, Placement] | None = None
    ) -> None:
        if isinstance(group, GangGroup):
            self.gangs.start(group, fit, in_order, lent)
            return
        assert isinstance(group, Job)
        holding = self.books.grant(group, fit[0], in_order, lent)
        if group.ask.gang:
            self.gangs.started(group, holding)
        if group.ask.preemption:
            self._granted(holding)

    def _granted(self, holding: Holding) -> None:
        self.preemption.granted(holding)

    def _withdraw(self, group: Group) -> None:
        """Take a group out of the queue, or take its claim away."""
        if group.queued:
            self.books.planner.remove(group)
        elif (claim := self.preemption.claims.get(group.id)) and claim.group is group:
            self.preemption.drop_claim(group)

    def _leave(self, job: Job) -> None:
        if job.ask.gang:
            self.gangs.leave(job)
        else:
            self._withdraw(job)

    def _line_up(self, job: Job) -> None:
        if job.ask.gang:
            self.gangs.join(job)
        elif job.shape.refusal:
            self.books.deny(job, job.shape.refusal)
        else:
            self.books.planner.add(job)

    def _submit(self, event: events.Submit) -> None:
        books, ask = self.books, event.ask
        if event.id in books.running or books.waiting.get(event.id):
            raise Refused(f"job {event.id} has been asked for already")
        shape = books.shapes.get(
            ask.request, books.siting(event.user) if books.board.calendar.guests else NO_SITING
        )
        if self._stale and (lane := books.planner.queue.lanes.get(shape)) in self._stale:
            assert lane
            books.planner.recheck(lane, self._stale[lane])
        if shape.refusal and not ask.gang:
            books.out.append(Deny(event.id, shape.refusal))
            return
        job = Job(
            event.id,
            event.priority,
            event.submitted,
            ask.duration or FOREVER,
            shape,
            ask=ask,
            user=event.user,
        )
        if books.order:
            books.rank(job, shape)
        books.waiting.add(job)
        self._line_up(job)

    def _cancel(self, event: events.Cancel) -> None:
        if job := self.books.waiting.get(event.id):
            self._leave(job)
            self.books.waiting.drop(job)
            self.books.out.append(Cancelled(job.id))

    def _prioritize(self, event: events.Prioritize) -> None:
        books, rule = self.books, self.books.planner.rule
        promises = rule.promises()
        before = sorted(promises.values(), key=lambda each: each.group.key())
        for job_id, priority in event.priorities:
            if holding := books.running.get(job_id):
                self.preemption.candidates.drop(job_id)
                holding.priority = priority
                self.preemption.granted(holding)
            elif (job := books.waiting.get(job_id)) and job.priority != priority:
                if job_id in self.preemption.claims and not job.ask.gang:
                    job.priority = priority
                    continue
                self._leave(job)
                job.priority = priority
                job.shape = books.shape(job)
                self._line_up(job)
        kept = [each for each in before if each.group.queued]
        reordered = any(later.group.key() < earlier.group.key() for earlier, later in pairwise(kept))
        rule.adopt({} if reordered else {each.group.id: each for each in kept})
        rule.disturb()

    def _free(self, event: events.Free) -> None:
        books = self.books
        holding = books.running.get(event.id)
        if holding is None:
            raise Refused(f"job {event.id} holds nothing to free")
        placement = holding.placement
        if event.ranks is not None and (kept := placement.on(placement.ranks - event.ranks)):
            holding.ending = holding.ending or placement.touches(event.ranks)
            books.shrink_to(holding, kept)
        else:
            books.end(holding)
            if self.preemption.active:
                self.preemption.ended(holding.id)
            if holding.ask and holding.ask.gang:
                self.gangs.ended(holding, placement)
        if self.gangs.floors.open_gangs:
            self.gangs.mark(self.gangs.floors.open_gangs.values())

    def _expire(self, event: events.Expire) -> None:
        holding = self.books.running.get(event.id)
        if holding is None:
            raise Refused(f"job {event.id} holds no resources")
        reservations.check_expiration(self.books, holding, event.expiration)
        holding.expiration = event.expiration
        self.books.rebook(holding, self.books.planned_end(holding))

    def _update(self, event: events.Update) -> None:
        machine, books = self.machine, self.books
        was_up, was_present = machine.up, machine.present
        machine.update(event)
        if changed := machine.up ^ was_up:
            self._recheck_later(changed)
            self.gangs.mark(self.gangs.floors.open_gangs.values())
        if event.property_add or event.property_remove or machine.present != was_present:
            self.preemption.requeue_all()
            self._prune()
            books.planner.machine_changed(BitMap())
            self._stale = dict.fromkeys(books.planner.queue.lanes.values(), True)
            self._gangs_stale = True
            self.epoch += 1

    def _recheck_later(self, ranks: BitMap) -> None:
        for lane in self.books.planner.machine_changed(ranks):
            self._stale.setdefault(lane, False)

    def _prune(self) -> None:
        self.books.planner.prune()
        self.books.shapes.keep(self.books.planner.queue.lanes)
        self._stale = {lane: resolve for lane, resolve in self._stale.items() if lane.size}

    def _recheck(self, budget: Budget) -> bool:
        """Work through the lanes that a change of the machine touched. Returns whether all are done."""
        books = self.books
        while self._stale:
            lane, resolve = self._stale.popitem()
            books.planner.recheck(lane, resolve)
            budget.steps -= _RECHECK_STEPS
            while lane.shape.refusal and lane.first and budget.steps > 0:
                job = lane.first[5]
                assert isinstance(job, Job)
                self._leave(job)
                books.deny(job, lane.shape.refusal)
                budget.steps -= 1
            if budget.steps <= 0:
                self._stale[lane] = False
                return False
        if self._gangs_stale:
            self._gangs_stale = False
            self.gangs.machine_changed()
        return True

    def _set_calendar(self, kept: Iterable[Reservation]) -> None:
        books = self.books
        old, new = books.board.calendar, Calendar(kept)
        books.board.calendar = new
        books.out += [
            reservations.forget(each)
            for name, each in old.reservations.items()
            if name not in new.reservations
        ]
        if guests := new.guests - old.guests:
            self._gangs_stale = True
            for job in sorted(
                (job for job in books.waiting if job.user in guests and job.queued), key=Job.key
            ):
                if not job.ask.gang:
                    books.planner.remove(job)
                    job.shape = books.shape(job)
                    self._line_up(job)
        self._recheck_later(self.machine.ranks)
        self.preemption.stale = True
        self.version += 1

    def _reserve(self, event: events.Reserve) -> None:
        reservation = reservations.admit(self.books, event)
        self.books.out.append(reservations.remember(reservation))
        self._set_calendar([*self.books.board.calendar.reservations.values(), reservation])

    def _unreserve(self, event: events.Unreserve) -> None:
        known = self.books.board.calendar.reservations
        if event.name not in known:
            raise Refused(f"there is no reservation named {quoted(event.name)}")
        self._set_calendar(each for each in known.values() if each.name != event.name)

    def _restore(self, event: events.Restore) -> None:
        self._restored.append(event)

    def _recall(self, event: events.Recall) -> None:
        books, notes = self.books, dict(event.notes)
        self._set_calendar(reservations.recall(notes, self.machine.ranks))
        for holding in recovery.restore(books, self._restored, notes):
            if holding.ask and holding.ask.gang:
                self.gangs.restore(holding)
            self._granted(holding)
        self._restored = []
        self.preemption.pauses.recall(notes)
        for gang in self.gangs.all.values():
            self.gangs.floors.recall(gang, notes)
            gang.ending = all(job in self.preemption.pauses.leaving for job in gang.running)
            if gang.gaps():
                gang.recovering = True
                self._hold_until = books.now + _RECOVERY_WAIT
        books.out += [Remember(key, None) for key in notes]  # of jobs that ended while the scheduler was away

    def _pause(self, event: events.Pause) -> None:
        self.preemption.pauses.pause_by_hand(event.id)

    def _resume(self, event: events.Resume) -> None:
        self.preemption.pauses.resume_by_hand(event.id)

    def _signalled(self, event: events.Signalled) -> None:
        self.preemption.pauses.signalled(event)

    def _configure(self, event: events.Configure) -> None:
        if event.settings == self.books.settings:
            return
        try:
            if event.settings.order:
                load_order(event.settings.order)
        except FluxschedError as fault:
            raise Refused(str(fault)) from None
        self._load(take_snapshot(self.books, self.gangs, self.preemption, self._hold_until), event.settings)

    def snapshot(self) -> Snapshot:
        """This core goes on from the snapshot too, so that it and a restored one decide alike."""
        snapshot = take_snapshot(self.books, self.gangs, self.preemption, self._hold_until)
        snapshot.restored = self._restored
        self._load(snapshot, snapshot.settings)
        return snapshot

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        core = cls.__new__(cls)
        Core.__init__(core, snapshot.settings, snapshot.inventory)
        core.machine.update(events.Update(shrink=snapshot.shrunk))
        core._load(snapshot, snapshot.settings)
        return core

    def _load(self, snapshot: Snapshot, settings: Settings) -> None:
        old = self.books
        self._open_books(settings, Swift(snapshot.swift))
        self.books.out, self.books.annotated = old.out, old.annotated
        self._restored, self._hold_until = list(snapshot.restored), snapshot.hold_until
        load_snapshot(snapshot, self.books, self.gangs, self.preemption, self._line_up)
        self.wake_at = snapshot.now

    def check(self) -> None:
        """Assert the invariants. It visits every job, so the daemon calls it seldom."""
        check_books(self.books, self.gangs, self.preemption)


_HANDLERS: dict[type, Callable[[Core, Any], None]] = {
    events.Submit: Core._submit,
    events.Free: Core._free,
    events.Cancel: Core._cancel,
    events.Prioritize: Core._prioritize,
    events.Expire: Core._expire,
    events.Update: Core._update,
    events.Restore: Core._restore,
    events.Recall: Core._recall,
    events.Reserve: Core._reserve,
    events.Unreserve: Core._unreserve,
    events.Pause: Core._pause,
    events.Resume: Core._resume,
    events.Signalled: Core._signalled,
    events.Configure: Core._configure,
}

"""Follows changes of the machine and the calendar. The lanes that they touch are rechecked in slices."""

from collections.abc import Iterable
from math import inf

from pyroaring import BitMap

from fluxsched.core import reservations
from fluxsched.core.books import Job
from fluxsched.core.calendar import Calendar, Reservation
from fluxsched.core.events import Update
from fluxsched.core.lane import Lane
from fluxsched.core.lifecycle import Lifecycle
from fluxsched.core.search import Budget
from fluxsched.core.shape import Shape

_RECHECK_STEPS = 10


class Changes:
    def __init__(self, jobs: Lifecycle) -> None:
        self._jobs, self._books = jobs, jobs.books
        self._stale: dict[Lane, bool] = {}  # whether its shape must be resolved again too
        self.pending = False  # nothing is started until `catch_up` has finished
        self._gangs_stale = False
        self._calendar_seen = -inf

    def update(self, event: Update) -> bool:
        """Returns whether shapes have changed."""
        books, machine = self._books, self._books.machine
        was_up, was_present = machine.up, machine.present
        machine.update(event)
        if changed := machine.up ^ was_up:
            self._recheck_later(changed)
            self._jobs.gangs.mark_floors()
        if not (event.property_add or event.property_remove or machine.present != was_present):
            return False
        self._jobs.preemption.requeue_all()
        self.prune()
        self._recheck_later(BitMap())
        self._stale = dict.fromkeys(books.planner.queue.lanes.values(), True)
        self._gangs_stale = True
        return True

    def _recheck_later(self, ranks: BitMap) -> None:
        self.pending = True
        for lane in self._books.planner.machine_changed(ranks):
            self._stale.setdefault(lane, False)

    def hasten(self, shape: Shape) -> None:
        """A new job must be judged by the machine as it is."""
        if (lane := self._books.planner.queue.lanes.get(shape)) and self._stale.get(lane):
            self._books.planner.recheck(lane, True)
            self._stale[lane] = False

    def prune(self) -> None:
        books = self._books
        books.planner.prune()
        books.shapes.keep(books.planner.queue.lanes)
        self._stale = {lane: resolve for lane, resolve in self._stale.items() if lane.size}

    def catch_up(self, budget: Budget) -> None:
        """Denies the jobs that can no longer ever fit."""
        books = self._books
        while self._stale:
            lane, resolve = self._stale.popitem()
            books.planner.recheck(lane, resolve)
            budget.steps -= _RECHECK_STEPS
            while lane.shape.refusal and lane.first and budget.steps > 0:
                job = lane.first[5]
                assert isinstance(job, Job)
                self._jobs.leave(job)
                books.deny(job, lane.shape.refusal)
                budget.steps -= 1
            if budget.steps <= 0:
                self._stale[lane] = False
                return
        if self._gangs_stale:
            self._jobs.gangs.machine_changed()
        self.pending = self._gangs_stale = False

    def pass_time(self, now: float) -> bool:
        """Returns whether a reservation has begun or ended since the last call."""
        calendar = self._books.board.calendar
        due, self._calendar_seen = calendar.next_change(self._calendar_seen) <= now, now
        if due:
            self.set_calendar(each for each in calendar.reservations.values() if each.end > now)
        return due

    def set_calendar(self, kept: Iterable[Reservation]) -> None:
        books = self._books
        old, new = books.board.calendar, Calendar(kept)
        books.board.calendar = new
        books.out += [
            reservations.forget(each)
            for name, each in old.reservations.items()
            if name not in new.reservations
        ]
        self._recheck_later(books.machine.ranks)
        if guests := new.guests - old.guests:  # their jobs now have shapes of their own
            self._gangs_stale = True
            theirs = (job for job in books.waiting if job.user in guests and job.queued and not job.ask.gang)
            for job in sorted(theirs, key=Job.key):
                self._jobs.leave(job)
                job.shape = books.shape(job)
                self._jobs.line_up(job)

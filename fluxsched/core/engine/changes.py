"""Follows changes of the machine and the calendar. The classes that they touch are rechecked in slices."""

from collections.abc import Iterable
from math import inf

from pyroaring import BitMap

from fluxsched.core.engine import reservations
from fluxsched.core.engine.lifecycle import Lifecycle
from fluxsched.core.jobs.state import PendingJob
from fluxsched.core.matching.search import Budget
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.events import Update
from fluxsched.core.pending.job_class import JobClass
from fluxsched.core.timeline.calendar import Calendar, Reservation

_RECHECK_STEPS = 10


class Changes:
    def __init__(self, jobs: Lifecycle) -> None:
        self._jobs, self._state = jobs, jobs.state
        self._stale: dict[JobClass, bool] = {}  # whether its shape must be resolved again too
        self.pending = False  # nothing is started until `catch_up` has finished
        self._gangs_stale = False
        self._calendar_seen = -inf

    def update(self, event: Update) -> bool:
        """Returns whether shapes have changed."""
        state, cluster = self._state, self._state.cluster
        was_up, was_present = cluster.up, cluster.present
        cluster.update(event)
        if changed := cluster.up ^ was_up:
            self._recheck_later(changed)
            self._jobs.gangs.mark_floors()
        if not (event.property_add or event.property_remove or cluster.present != was_present):
            return False
        self._jobs.preemption.requeue_all()
        self.prune()
        self._recheck_later(BitMap())
        self._stale = dict.fromkeys(state.planner.queue.classes.values(), True)
        self._gangs_stale = True
        return True

    def _recheck_later(self, ranks: BitMap) -> None:
        self.pending = True
        for job_class in self._state.planner.cluster_changed(ranks):
            self._stale.setdefault(job_class, False)

    def hasten(self, shape: Shape) -> None:
        """A new job must be judged by the machine as it is."""
        if (job_class := self._state.planner.queue.classes.get(shape)) and self._stale.get(job_class):
            self._state.planner.recheck(job_class, True)
            self._stale[job_class] = False

    def prune(self) -> None:
        state = self._state
        state.planner.prune()
        state.shapes.keep(state.planner.queue.classes)
        self._stale = {job_class: resolve for job_class, resolve in self._stale.items() if job_class.size}

    def catch_up(self, budget: Budget) -> None:
        """Denies the jobs that can no longer ever fit."""
        state = self._state
        while self._stale:
            job_class, resolve = self._stale.popitem()
            state.planner.recheck(job_class, resolve)
            budget.steps -= _RECHECK_STEPS
            while job_class.shape.refusal and job_class.first and budget.steps > 0:
                job = job_class.first[5]
                assert isinstance(job, PendingJob)
                self._jobs.leave(job)
                state.deny(job, job_class.shape.refusal)
                budget.steps -= 1
            if budget.steps <= 0:
                self._stale[job_class] = False
                return
        if self._gangs_stale:
            self._jobs.gangs.cluster_changed()
        self.pending = self._gangs_stale = False

    def pass_time(self, now: float) -> bool:
        """Returns whether a reservation has begun or ended since the last call."""
        calendar = self._state.timeline.calendar
        due, self._calendar_seen = calendar.next_change(self._calendar_seen) <= now, now
        if due:
            self.set_calendar(each for each in calendar.reservations.values() if each.end > now)
        return due

    def set_calendar(self, kept: Iterable[Reservation]) -> None:
        state = self._state
        old, new = state.timeline.calendar, Calendar(kept)
        state.timeline.calendar = new
        state.out += [
            reservations.forget(each)
            for name, each in old.reservations.items()
            if name not in new.reservations
        ]
        self._recheck_later(state.cluster.ranks)
        if users := new.users - old.users:  # their jobs now have shapes of their own
            self._gangs_stale = True
            theirs = (job for job in state.waiting if job.user in users and job.queued and not job.ask.gang)
            for job in sorted(theirs, key=PendingJob.key):
                self._jobs.leave(job)
                job.shape = state.shape(job)
                self._jobs.line_up(job)

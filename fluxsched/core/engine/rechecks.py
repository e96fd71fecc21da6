"""Follows changes of the machine, the calendar and the settings, in slices, however many jobs wait."""

from collections.abc import Iterator
from copy import copy

from pyroaring import BitMap

from fluxsched.core.engine.lifecycle import Lifecycle
from fluxsched.core.jobs import accounting
from fluxsched.core.jobs.job import PendingJob
from fluxsched.core.matching.search import Budget
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.job_state import QUEUED
from fluxsched.core.pending.job_class import JobClass
from fluxsched.core.pending.queue_entry import SortKey

_RECHECK_STEPS = 10
_REFILE_STEPS = 4


class Rechecks:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle, self._state = lifecycle, lifecycle.state
        self.stale: dict[JobClass, bool] = {}  # whether its shape must be resolved again too
        self.unfiled: Iterator[SortKey] | None = None  # entries that may belong in another class or place
        self._rerank = False

    def nodes_changed(self, ranks: BitMap) -> None:
        """They went up or down, or were set aside."""
        self._state.timeline.nodes_changed()
        for job_class in self._state.pending.classes_on(ranks):
            self.stale.setdefault(job_class, False)

    def machine_changed(self) -> None:
        """No shape can be trusted."""
        state = self._state
        state.epoch += 1
        self._lifecycle.preemption.nominations.requeue(state.cluster.ranks)
        self.prune()
        self.stale = dict.fromkeys(state.pending.classes.values(), True)
        self._lifecycle.gangs.reshape()
        if ledger := state.ledger:
            ledger.machine_changed()
            for job in state.jobs.running.values() if ledger.models else ():
                accounting.charge(ledger, job, state.now)

    def refile(self, rerank: bool = False) -> None:
        """Jobs may now have other shapes, limits or ranks. They start meanwhile, as they did before."""
        self.unfiled = self._state.pending.freeze()
        self._rerank |= rerank

    def hasten(self, shape: Shape) -> None:
        """A new job must be judged by the machine as it is."""
        if (job_class := self._state.pending.classes.get(shape)) and self.stale.get(job_class):
            self._recheck(job_class, True)
            self.stale[job_class] = False

    def prune(self) -> None:
        state = self._state
        state.pending.prune()
        state.shapes.keep(state.pending.classes)
        state.timeline.nodes_changed()
        self.stale = {job_class: resolve for job_class, resolve in self.stale.items() if job_class.size}

    def _recheck(self, job_class: JobClass, resolve: bool) -> None:
        self._state.epoch += resolve
        self._state.planner.agenda.recheck(job_class, resolve)

    def recheck_classes(self, budget: Budget) -> None:
        """Denies the jobs that can no longer ever fit. Nothing may start while any class is stale."""
        state = self._state
        while self.stale and budget.steps > 0:
            job_class, resolve = self.stale.popitem()
            self._recheck(job_class, resolve)
            budget.steps -= _RECHECK_STEPS
            while (refusal := state.hopeless(job_class.shape)) and job_class.size:
                if budget.steps <= 0:
                    self.stale[job_class] = False
                    return
                job = next(job_class.entries())
                assert isinstance(job, PendingJob)
                self._lifecycle.leave(job)
                state.deny(job, refusal)
                budget.steps -= 1

    def refile_jobs(self, budget: Budget) -> None:
        for key in self.unfiled or ():
            job = key.entry
            if isinstance(job, PendingJob) and job.state is QUEUED and not job.ask.gang:
                self._refile(job)
            budget.steps -= _REFILE_STEPS
            if budget.steps <= 0:
                return
        self.unfiled, self._rerank = None, False

    def _refile(self, job: PendingJob) -> None:
        state, ask = self._state, job.ask
        same = job.shape is state.shape(ask, job.user) and job.duration == state.queues[ask.queue].duration(
            ask
        )
        same &= (job.payer and job.payer.ledger) is state.ledger
        if same and not self._rerank and not state.queues.refusal(ask):
            return
        state.pending.remove(job)
        state.jobs.waiting.drop(job)
        job = copy(job)  # a snapshot that is being written may still read the old one
        state.jobs.waiting.add(job)
        if self._rerank:
            state.refresh(job)
            state.rank(job)
        self._lifecycle.line_up(job)

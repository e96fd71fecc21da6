"""Takes a job from its submission to its free, by way of the queue, its gang or a nomination."""

from itertools import pairwise
from typing import Any

from pyroaring import BitMap

from fluxsched.core.engine import recovery
from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.gangs.gangs import Gangs
from fluxsched.core.jobs.state import PendingJob, SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.shape import JobShape
from fluxsched.core.model.decisions import Cancelled, Deny, Refused
from fluxsched.core.model.events import Restore, Submit
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import FOREVER, QueueEntry
from fluxsched.core.preemption.preemption import Preemption


class Lifecycle:
    def __init__(self, state: SchedulerState) -> None:
        self.state = state
        self.gangs = Gangs(state, self._withdraw, lambda running_job: self.preemption.granted(running_job))
        self.preemption: Preemption = Preemption(state, self.gangs)

    def submit(self, event: Submit, shape: JobShape) -> None:
        state, ask = self.state, event.ask
        if shape.refusal and not ask.gang:
            state.out.append(Deny(event.id, shape.refusal))
            return
        job = PendingJob(
            event.id,
            event.priority,
            event.submitted,
            ask.duration or FOREVER,
            shape,
            ask=ask,
            user=event.user,
        )
        if state.order:
            state.rank(job, shape)
        state.waiting.add(job)
        self.line_up(job)

    def line_up(self, job: PendingJob) -> None:
        if job.ask.gang:
            self.gangs.join(job)
        elif job.shape.refusal:
            self.state.deny(job, job.shape.refusal)
        else:
            self.state.planner.add(job)

    def leave(self, job: PendingJob) -> None:
        """The reverse of `line_up`."""
        if job.ask.gang:
            self.gangs.leave(job)
        else:
            self._withdraw(job)

    def _withdraw(self, entry: QueueEntry) -> None:
        """Take an entry out of the queue, or take its nomination away."""
        if entry.queued:
            self.state.planner.remove(entry)
        elif self.preemption.nomination_of(entry):
            self.preemption.drop_nomination(entry)

    def cancel(self, job_id: int) -> None:
        if job := self.state.waiting.get(job_id):
            self.leave(job)
            self.state.waiting.drop(job)
            self.state.out.append(Cancelled(job.id))

    def prioritize(self, priorities: list[tuple[int, int]]) -> None:
        """Promises stand unless the job manager has put their jobs in another order."""
        state, policy = self.state, self.state.planner.policy
        promises = sorted(policy.promises().values(), key=lambda each: each.entry.key())
        for job_id, priority in priorities:
            if running_job := state.running.get(job_id):
                self.preemption.candidates.drop(job_id)
                running_job.priority = priority
                self.preemption.granted(running_job)
                state.planner.loosen()
            elif (job := state.waiting.get(job_id)) and self.preemption.nomination_of(job):
                job.priority = priority
            elif job and job.priority != priority:
                self.leave(job)
                job.priority, job.shape = priority, state.shape(job)
                self.line_up(job)
        kept = [each for each in promises if each.entry.queued]
        reordered = any(later.entry.key() < earlier.entry.key() for earlier, later in pairwise(kept))
        policy.adopt({} if reordered else {each.entry.id: each for each in kept})
        policy.disturb()

    def start(
        self, entry: QueueEntry, fit: Fit, in_order: bool, lent: dict[int, Placement] | None = None
    ) -> None:
        if isinstance(entry, GangEntry):
            self.gangs.start(entry, fit, in_order, lent)
            return
        assert isinstance(entry, PendingJob)
        running_job = self.state.grant(entry, fit[0], in_order, lent)
        if entry.ask.gang:
            self.gangs.started(entry, running_job)
        if entry.ask.preemption:
            self.preemption.granted(running_job)

    def free(self, job_id: int, ranks: BitMap | None) -> None:
        state = self.state
        running_job = state.running.get(job_id)
        if running_job is None:
            raise Refused(f"job {job_id} holds nothing to free")
        placement = running_job.placement
        if ranks is not None and (kept := placement.on(placement.ranks - ranks)):
            if placement.touches(ranks):
                if not running_job.ending:
                    running_job.ending, running_job.gone_by = True, state.now + state.settings.overdue_grace
                    self.preemption.pauses.freeing[job_id] = running_job.gone_by
                state.shrink_to(running_job, kept)
        else:
            state.end(running_job)
            if self.preemption.active or running_job.ending:
                self.preemption.ended(job_id)
            if running_job.ask and running_job.ask.gang:
                self.gangs.ended(running_job, placement)
        if self.gangs.all:
            self.gangs.mark_floors()

    def recover(self, restored: list[Restore], notes: dict[str, Any]) -> bool:
        """Takes what it uses out of `notes`. Returns whether room should wait for a gang or a nominee."""
        for running_job in recovery.restore(self.state, restored, notes):
            if running_job.ask and running_job.ask.gang:
                self.gangs.restore(running_job)
            self.preemption.granted(running_job)
        self.preemption.pauses.recall(notes)
        for gang in self.gangs.all.values():
            self.gangs.floors.recall(gang, notes)
            gang.ending = all(job in self.preemption.pauses.leaving for job in gang.running)
            gang.recovering = bool(gang.gaps())
        return bool(self.preemption.pauses.leaving) or any(
            gang.recovering for gang in self.gangs.all.values()
        )

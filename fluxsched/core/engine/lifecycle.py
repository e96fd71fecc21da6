"""Takes a job from its submission to its free, by way of the queue, its gang or a nomination."""

from itertools import pairwise
from typing import Any

from pyroaring import BitMap

from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.gangs.gangs import Gangs
from fluxsched.core.jobs import accounting
from fluxsched.core.jobs.holdings import Holdings
from fluxsched.core.jobs.job import PendingJob, RunningJob
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.shape import JobShape, Shape
from fluxsched.core.model.changes import Moved
from fluxsched.core.model.decisions import Cancelled, Deny, Refused
from fluxsched.core.model.events import Restore, Submit
from fluxsched.core.model.job_state import ENDING, LEAVING, NOMINATED, PARKED, QUEUED, RUNNING
from fluxsched.core.model.placement import NOTHING, Placement
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.preemption.preemption import Preemption
from fluxsched.core.resources.cluster import union
from fluxsched.formats.request import Ask


class Lifecycle:
    def __init__(self, state: SchedulerState) -> None:
        self.state = state
        self.holdings = Holdings(state)
        self.gangs = Gangs(state, self._withdraw, self._grant)
        self.preemption = Preemption(state, self.holdings, self.gangs)

    def submit(self, event: Submit, shape: JobShape) -> None:
        state, ask = self.state, event.ask
        if (state.queues.named or shape.refusal) and (refusal := self._refusal(ask, shape)):
            state.outbox.append(Deny(event.id, refusal))
            return
        if (ledger := state.ledger) and (refusal := accounting.refusal(ledger, ask, event.user, shape)):
            state.outbox.append(Deny(event.id, refusal))
            return
        queue = state.queues[ask.queue]
        job = PendingJob(
            event.id, PARKED, event.priority, event.submitted, queue.duration(ask), shape, ask.preempts,
            ask=ask, user=event.user,
        )  # fmt: skip
        if ledger:
            job.payer = ledger.payer_of(ask, event.user)
        if queue.order:
            state.rank(job)
        state.cluster.demand.observe(shape.needs)
        state.jobs.waiting.add(job)
        self.gangs.join(job) if ask.gang else state.pending.add(job)

    def _refusal(self, ask: Ask, shape: Shape) -> str:
        """A member that can never fit is denied with its gang."""
        return self.state.queues.refusal(ask) or ("" if ask.gang else self.state.hopeless(shape))

    def line_up(self, job: PendingJob) -> None:
        """For a job that has waited before, and is parked. The machine or the settings may since deny it."""
        state = self.state
        state.refresh(job)
        state.assign(job)
        outsider = state.ledger.directory.refusal(job.ask, job.user) if state.ledger else ""
        if refusal := self._refusal(job.ask, job.shape) or outsider:
            state.deny(job, refusal)
        else:
            self.gangs.join(job) if job.ask.gang else state.pending.add(job)

    def leave(self, job: PendingJob) -> None:
        """The reverse of `line_up`."""
        self.gangs.leave(job) if job.ask.gang else self._withdraw(job)

    def _withdraw(self, entry: QueueEntry) -> None:
        if entry.state is QUEUED:
            self.state.pending.remove(entry)
        elif entry.state is NOMINATED:
            self.preemption.nominations.drop(entry)

    def cancel(self, job_id: int) -> None:
        if job := self.state.jobs.waiting.get(job_id):
            self.leave(job)
            self.state.jobs.waiting.drop(job)
            self.state.outbox.append(Cancelled(job.id))

    def prioritize(self, priorities: list[tuple[int, int]]) -> None:
        """Promises stand unless the job manager has put their jobs in another order."""
        state, backfill = self.state, self.state.planner.backfill
        known = ((state.jobs.waiting.get(job) or state.jobs.running.get(job), new) for job, new in priorities)
        if not any(job and job.priority != new for job, new in known):
            return
        promises = sorted(backfill.promises().values(), key=lambda each: each.entry.key())
        for job_id, priority in priorities:
            if running := state.jobs.running.get(job_id):
                self.preemption.candidates.prioritize(running, priority)
                state.changes.announce(Moved(job_id))
            elif (job := state.jobs.waiting.get(job_id)) and job.state is NOMINATED:
                job.priority = priority
            elif job and job.priority != priority:
                self.leave(job)
                job.priority = priority
                self.line_up(job)
        kept = [each for each in promises if each.entry.state is QUEUED]
        reordered = any(later.entry.key() < earlier.entry.key() for earlier, later in pairwise(kept))
        backfill.adopt([] if reordered else kept)

    def start(
        self, entry: QueueEntry, fit: Fit, in_order: bool, lent: dict[int, Placement] | None = None
    ) -> None:
        if isinstance(entry, PendingJob):
            self._grant(entry, fit[0], in_order, lent)
        else:
            assert isinstance(entry, GangEntry)
            self.gangs.start(entry, fit, in_order, lent)

    def _grant(
        self, job: PendingJob, placement: Placement, in_order: bool, lent: dict[int, Placement] | None
    ) -> RunningJob:
        running = self.holdings.grant(job, placement, in_order, lent)
        if job.ask.gang:
            self.gangs.started(job, running)
        if job.ask.preemption:
            self.preemption.granted(running)
        return running

    def holding(self, job_id: int) -> RunningJob:
        if (job := self.state.jobs.running.get(job_id)) is None:
            raise Refused(f"job {job_id} holds no resources")
        return job

    def free(self, job_id: int, ranks: BitMap | None) -> None:
        job = self.state.jobs.running.get(job_id) or self.holding(job_id)
        if ranks is None or not (kept := job.placement.ranks - ranks):
            self._end(job)
            if self.state.queues.learn:
                self.holdings.learn_from(job)
        elif job.placement.ranks != kept:
            self.holdings.shrink_to(job, job.placement.on(kept))
            self.preemption.candidates.resize(job)
            self.ending(job)

    def ending(self, job: RunningJob) -> None:
        if job.state is RUNNING:
            self.state.jobs.move(job, ENDING, self.state.now + self.state.settings.overdue_grace)
            self.holdings.expect_by(job, job.deadline)

    def _end(self, job: RunningJob) -> None:
        placement = job.placement
        self.holdings.end(job)
        if job.state is not RUNNING or (job.ask and job.ask.preemption):
            self.preemption.ended(job)
        if job.ask and job.ask.gang:
            self.gangs.ended(job, placement)

    def enroll(self, job: RunningJob) -> None:
        """For a job that holds resources without a grant of this core's."""
        if job.gang:
            self.gangs.restore(job)
        self.preemption.granted(job)

    def adopt(self, event: Restore) -> None:
        """Somebody else has placed the job, perhaps on room that is kept for another."""
        state = self.state
        if state.jobs.waiting.get(event.id):
            raise Refused(f"job {event.id} waits for resources, and holds none")
        if old := state.jobs.running.get(event.id):
            self._end(old)
        ranks = union(entry.ranks for entry in event.entries)
        self.preemption.nominations.requeue(ranks)
        for owner, gang in self.gangs.floors.open_gangs.items():
            if state.timeline.held_by(owner).touches(ranks):
                self.gangs.floors.rebook(gang, 0, NOTHING)
                self.gangs.mark(gang)
        self.enroll(self.holdings.restore(event, {}))

    def recover(self, restored: list[Restore], notes: dict[str, Any]) -> bool:
        """Takes what it uses out of `notes`. Returns whether room should wait for a gang or a nominee."""

        def owners_first(event: Restore) -> tuple[bool, bool, float, int]:
            """The first to hold a core owns it. A lender is paused, and started before its borrowers."""
            paused, named = f"pause/{event.id}" in notes, any(entry.cores for entry in event.entries)
            return not named, not paused, event.start if paused else event.expiration, event.id

        jobs = self.state.jobs
        for event in sorted(restored, key=owners_first):
            if event.id not in jobs.running:
                self.enroll(self.holdings.restore(event, notes))
        self.preemption.pauses.recall(notes)
        for gang in self.gangs.all.values():
            self.gangs.floors.recall(gang, notes)
            gang.ending = all(job.state in LEAVING for job in gang.running.values())
            gang.recovering = bool(gang.gaps())
        return bool(jobs.leaving) or any(gang.recovering for gang in self.gangs.all.values())

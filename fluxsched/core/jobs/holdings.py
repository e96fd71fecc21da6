"""The only place where a job begins to hold resources, holds less, or stops."""

from math import inf
from typing import Any

from fluxsched.core.accounts.ledger import Payer
from fluxsched.core.jobs import accounting
from fluxsched.core.jobs.job import PendingJob, RunningJob, public_fields
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.matching.recovery import note_for, recover
from fluxsched.core.matching.shape import JobShape
from fluxsched.core.model.allocation import FOREVER, JOB, Owner
from fluxsched.core.model.changes import Change, Moved
from fluxsched.core.model.decisions import Grant
from fluxsched.core.model.events import Restore
from fluxsched.core.model.job_state import ENDING, RUNNING
from fluxsched.core.model.placement import NOTHING, Placement
from fluxsched.core.model.unit_count import UNCOUNTED, WHOLE_NODE, UnitCount

_MOST_UNSAVED = 1000  # ends of jobs that a policy may forget in a restart


class Holdings:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self.observed = self.saved = 0  # ends that a policy has learned from; and as of its last note
        state.changes.subscribe(self.on_change, Moved)

    def on_change(self, change: Change) -> None:
        state = self._state
        if state.ledger and type(change) is Moved and (job := state.jobs.running.get(change.job)):
            accounting.charge(state.ledger, job, state.now)

    def _count(self, job: RunningJob, payer: Payer | None = None) -> None:
        state = self._state
        if state.ledger:
            accounting.charge(state.ledger, job, state.now, payer)
        if state.holding_log is not None:
            state.holding_log.append((state.now, job, job.placement))

    def grant(
        self, job: PendingJob, placement: Placement, in_order: bool, lent: dict[int, Placement] | None = None
    ) -> RunningJob:
        """`lent` is what paused jobs offer; the part that this job uses is taken out of it."""
        state = self._state
        now, limited, lifetime = state.now, job.duration < FOREVER, state.cluster.expiration
        expiration = now + job.duration if limited else 0.0
        if lifetime and not 0 < expiration < lifetime:
            expiration = lifetime if lifetime > now else expiration or now + 1
        job.move(RUNNING)
        state.jobs.waiting.drop(job)
        running = state.jobs.running[job.id] = RunningJob(
            job.id, RUNNING, job.ask, job.user, job.priority, job.submitted,
            placement, now, expiration, Owner(JOB, job.id),
        )  # fmt: skip
        assert isinstance(job.shape, JobShape)
        if (note := note_for(job.shape, placement)) is not None:
            running.noted = True
            state.outbox.remember(f"memory/{job.id}", note)
        state.outbox.append(Grant(job.id, placement, now, expiration))
        # Jobs without a limit end together, but for those backfilled past a head that waits for them.
        end = FOREVER if in_order and not limited else now + job.duration
        if lent:
            state.timeline.rebook(running.owner, end, state.loans.borrow(job.id, placement, lent))
        else:
            state.timeline.hold(running.owner, end, placement, job.shape.unit_count)
        if job.payer or state.holding_log is not None:
            self._count(running, job.payer)
        return running

    def restore(self, event: Restore, notes: dict[str, Any]) -> RunningJob:
        """For a job that holds resources already. Takes its note out of `notes`."""
        state, timeline = self._state, self._state.timeline
        shape = state.shape(event.ask) if event.ask else None
        note = notes.pop(f"memory/{event.id}", None)
        placement = recover(timeline.view, shape, event.entries, note, event.devices)
        job = RunningJob(
            event.id, RUNNING, event.ask, event.user, event.priority, event.submitted,
            placement, event.start, event.expiration, Owner(JOB, event.id), noted=note is not None,
        )  # fmt: skip
        if timeline.view.clashes(placement):
            self._settle_overlap(job)
        state.jobs.running[job.id] = job
        end, own = self.planned_end(job), state.loans.own(job)
        if end == FOREVER:  # it may have been backfilled, so a head must not count on its room
            end += event.start
        timeline.rebook(job.owner, inf if event.permanent else end, own, self.units_of(job, own))
        self._count(job)
        return job

    def _settle_overlap(self, job: RunningJob) -> None:
        """What another job holds too counts as borrowed from it, so it is free only once both end."""
        state, cluster = self._state, self._state.cluster
        taken = cluster.minus(job.placement, state.timeline.view.available(job.placement))
        ranks = cluster.reach(taken)
        offers = {
            owner.id: cluster.minus(allocation.placement, state.loans.lent(owner.id))
            for owner, allocation in state.timeline.allocations.items()
            if owner.kind is JOB and allocation.placement.touches(ranks)
        }
        job.placement = cluster.minus(job.placement, state.loans.borrow(job.id, taken, offers))

    def units_of(self, job: RunningJob, own: Placement) -> UnitCount:
        """Its shape's count, if it holds just that. The timeline counts whole nodes by itself."""
        shape = self._state.shape(job.ask) if job.ask else None
        if shape is None or shape.unit_count.unit in (None, WHOLE_NODE):
            return UNCOUNTED
        wanted, held = shape.size.amounts, self._state.cluster.amounts(own)
        held.memory = wanted.memory and held.memory
        return shape.unit_count if held == wanted else UNCOUNTED

    def planned_end(self, job: RunningJob) -> float:
        if job.state is ENDING:
            return job.deadline
        with_instance = job.expiration == self._state.cluster.expiration and not (
            job.ask and job.ask.duration
        )
        return FOREVER if with_instance or not job.expiration else job.expiration

    def rebook(self, job: RunningJob, end: float | None = None) -> None:
        timeline = self._state.timeline
        if end is None:
            allocation = timeline.allocations.get(job.owner)
            end = allocation.end if allocation else self.planned_end(job)
        timeline.rebook(job.owner, end, self._state.loans.own(job))

    def expect_by(self, job: RunningJob, time: float) -> None:
        """The job will free before its limit."""
        allocation = self._state.timeline.allocations.get(job.owner)
        if allocation and time < allocation.end:
            self._state.timeline.retime(allocation, time)

    def shrink_to(self, job: RunningJob, kept: Placement) -> None:
        """Take back all but `kept`. Borrowed cores return to the lender; lent ones stay with the borrower."""
        state = self._state
        borrowers, lenders = state.loans.borrowers(job.id), list(state.loans.get(job.id, ()))
        job.placement = kept
        state.loans.end_beyond(job.id, kept.ranks)
        for each in job, *map(state.jobs.running.__getitem__, borrowers):
            self.rebook(each)
        self._count(job)
        for moved in job.id, *lenders:
            state.changes.announce(Moved(moved))

    def end(self, job: RunningJob) -> None:
        state = self._state
        if job.id in state.loans or job.id in state.loans.lenders or not job.placement:
            self.shrink_to(job, NOTHING)
        else:
            state.timeline.release(job.owner)
        state.jobs.drop(job)
        if state.ledger:
            state.ledger.release(job.owner, state.now)
        if state.holding_log is not None:
            state.holding_log.append((state.now, job, NOTHING))
        if job.noted:
            state.outbox.forget(f"memory/{job.id}")

    def learn_from(self, job: RunningJob) -> None:
        """The job has ended. What the policies know is stored more seldom as they come to know more."""
        state = self._state
        if not job.ask or not (queue := state.queues[job.ask.queue]).policy.learns:
            return
        fields = public_fields(job, job.ask, state.shape(job.ask), queue.duration(job.ask))
        queue.policy.observe(fields, job.start, state.now)
        self.observed += 1
        if self.observed - self.saved > min(self.observed // 32, _MOST_UNSAVED):
            self.saved = self.observed
            for name, learned in state.queues.learned().items():
                state.outbox.remember(f"policy/{name}", learned)

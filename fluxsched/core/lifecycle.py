"""Takes a job from its submission to its free, by way of the queue, its gang or a claim."""

from itertools import pairwise
from typing import Any

from pyroaring import BitMap

from fluxsched.core import recovery
from fluxsched.core.books import Books, Job
from fluxsched.core.decisions import Cancelled, Deny, Refused
from fluxsched.core.events import Restore, Submit
from fluxsched.core.gang import GangGroup
from fluxsched.core.gangs import Gangs
from fluxsched.core.lane import FOREVER, Group
from fluxsched.core.matcher import Fit
from fluxsched.core.placement import Placement
from fluxsched.core.preemption import Preemption
from fluxsched.core.shape import JobShape


class Lifecycle:
    def __init__(self, books: Books) -> None:
        self.books = books
        self.gangs = Gangs(books, self._withdraw, lambda holding: self.preemption.granted(holding))
        self.preemption: Preemption = Preemption(books, self.gangs)

    def submit(self, event: Submit, shape: JobShape) -> None:
        books, ask = self.books, event.ask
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
        self.line_up(job)

    def line_up(self, job: Job) -> None:
        if job.ask.gang:
            self.gangs.join(job)
        elif job.shape.refusal:
            self.books.deny(job, job.shape.refusal)
        else:
            self.books.planner.add(job)

    def leave(self, job: Job) -> None:
        """The reverse of `line_up`."""
        if job.ask.gang:
            self.gangs.leave(job)
        else:
            self._withdraw(job)

    def _withdraw(self, group: Group) -> None:
        """Take a group out of the queue, or take its claim away."""
        if group.queued:
            self.books.planner.remove(group)
        elif self.preemption.claim_of(group):
            self.preemption.drop_claim(group)

    def cancel(self, job_id: int) -> None:
        if job := self.books.waiting.get(job_id):
            self.leave(job)
            self.books.waiting.drop(job)
            self.books.out.append(Cancelled(job.id))

    def prioritize(self, priorities: list[tuple[int, int]]) -> None:
        """Promises stand unless the job manager has put their jobs in another order."""
        books, rule = self.books, self.books.planner.rule
        promises = sorted(rule.promises().values(), key=lambda each: each.group.key())
        for job_id, priority in priorities:
            if holding := books.running.get(job_id):
                self.preemption.candidates.drop(job_id)
                holding.priority = priority
                self.preemption.granted(holding)
                books.planner.loosen()
            elif (job := books.waiting.get(job_id)) and self.preemption.claim_of(job):
                job.priority = priority
            elif job and job.priority != priority:
                self.leave(job)
                job.priority, job.shape = priority, books.shape(job)
                self.line_up(job)
        kept = [each for each in promises if each.group.queued]
        reordered = any(later.group.key() < earlier.group.key() for earlier, later in pairwise(kept))
        rule.adopt({} if reordered else {each.group.id: each for each in kept})
        rule.disturb()

    def start(self, group: Group, fit: Fit, in_order: bool, lent: dict[int, Placement] | None = None) -> None:
        if isinstance(group, GangGroup):
            self.gangs.start(group, fit, in_order, lent)
            return
        assert isinstance(group, Job)
        holding = self.books.grant(group, fit[0], in_order, lent)
        if group.ask.gang:
            self.gangs.started(group, holding)
        if group.ask.preemption:
            self.preemption.granted(holding)

    def free(self, job_id: int, ranks: BitMap | None) -> None:
        books = self.books
        holding = books.running.get(job_id)
        if holding is None:
            raise Refused(f"job {job_id} holds nothing to free")
        placement = holding.placement
        if ranks is not None and (kept := placement.on(placement.ranks - ranks)):
            if placement.touches(ranks):
                if not holding.ending:
                    holding.ending, holding.gone_by = True, books.now + books.settings.overdue_grace
                    self.preemption.pauses.freeing[job_id] = holding.gone_by
                books.shrink_to(holding, kept)
        else:
            books.end(holding)
            if self.preemption.active or holding.ending:
                self.preemption.ended(job_id)
            if holding.ask and holding.ask.gang:
                self.gangs.ended(holding, placement)
        if self.gangs.all:
            self.gangs.mark_floors()

    def recover(self, restored: list[Restore], notes: dict[str, Any]) -> bool:
        """Takes what it uses out of `notes`. Returns whether room should wait for a gang or a claimant."""
        for holding in recovery.restore(self.books, restored, notes):
            if holding.ask and holding.ask.gang:
                self.gangs.restore(holding)
            self.preemption.granted(holding)
        self.preemption.pauses.recall(notes)
        for gang in self.gangs.all.values():
            self.gangs.floors.recall(gang, notes)
            gang.ending = all(job in self.preemption.pauses.leaving for job in gang.running)
            gang.recovering = bool(gang.gaps())
        return bool(self.preemption.pauses.leaving) or any(
            gang.recovering for gang in self.gangs.all.values()
        )

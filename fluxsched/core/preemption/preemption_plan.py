"""What preemption means for the plan: room that is spoken for, and victims that will give way later."""

from itertools import chain, count
from typing import NamedTuple

from pyroaring import BitMap

from fluxsched.core.gangs.gangs import Gangs
from fluxsched.core.jobs.holdings import Holdings
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.model.allocation import FORECAST, FOREVER, Allocation, Owner
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.unit_count import UNCOUNTED
from fluxsched.core.pending.job_class import NodePool
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.preemption.candidates import Candidates
from fluxsched.core.preemption.nomination import Nomination
from fluxsched.core.preemption.reclaiming import Reclaiming
from fluxsched.core.preemption.victims import Trial, Victim, enough, prune
from fluxsched.core.timeline.timeline import PlannedStart
from fluxsched.core.timeline.witness import thrifty

_JOBS_FOR_A_FREE = 32  # how many running jobs a free may cost a look at, on average


class _Step(NamedTuple):
    time: float  # from when it can be had
    end: float  # when it comes free anyway
    victim: Victim


class PreemptionPlan:
    def __init__(
        self,
        state: SchedulerState,
        holdings: Holdings,
        gangs: Gangs,
        candidates: Candidates,
        nominations: dict[int, Nomination],
    ) -> None:
        self._state, self._holdings, self._gangs = state, holdings, gangs
        self._candidates, self._nominations = candidates, nominations
        self.known: dict[int, PlannedStart | None] = {}  # by head
        self._frees = 0

    def forget(self) -> None:
        self.known.clear()
        self._frees = 0

    def more_room(self) -> None:
        """A free can only bring a start forward, so among many jobs it need not be seen at once."""
        self._frees += 1
        if self._frees * _JOBS_FOR_A_FREE >= len(self._state.jobs.running):
            self.forget()

    def foresee(self, head: QueueEntry, pool: NodePool) -> PlannedStart | None:
        """The start of a head that will preempt, sooner than it could start otherwise."""
        planned = self.known[head.id] = self.peek(head, pool)
        return planned

    def peek(self, head: QueueEntry, pool: NodePool) -> PlannedStart | None:
        """As `foresee`, for a question that must change nothing."""
        old = self.known.get(head.id)
        if old.entry is head and old.start > self._state.now if old else head.id in self.known:
            return old
        found = self.find(head, pool.usable, self._state.now)
        return found[0] if found else None

    def spoken_for(self, now: float) -> dict[Owner, list[Allocation]]:
        """The allocations that a nominee or a borrower will outlast, cut up by when parts come free."""
        state, cluster, jobs = self._state, self._state.cluster, self._state.jobs
        allocations, ids = state.timeline.allocations, count()
        parts: dict[Owner, list[Allocation]] = {}

        def extend(owner: Owner, wanted: Placement, until: float) -> None:
            if owner not in allocations:
                return
            own, *others = parts.get(owner) or [allocations[owner]]
            if until > own.end and (part := cluster.common(own.placement, wanted)):
                rest = Allocation(own.end, owner, cluster.minus(own.placement, part), UNCOUNTED)
                parts[owner] = [rest, *others, Allocation(until, Owner(FORECAST, next(ids)), part, UNCOUNTED)]

        for nomination in self._nominations.values():
            until = max(now, nomination.due(jobs)) + nomination.entry.duration
            extend(nomination.owner, nomination.target, until)
            ranks = cluster.reach(nomination.target)
            for job in chain(jobs.leaving.values(), jobs.ending.values(), jobs.stopped.values()):
                if job.placement.touches(ranks):
                    extend(job.owner, nomination.target, until)
        for borrower, loans in state.loans.items():
            for lender, loan in loans.items():
                extend(jobs.running[lender].owner, loan, self._holdings.planned_end(jobs.running[borrower]))
        return {owner: [each for each in cut if each.placement] for owner, cut in parts.items()}

    def find(self, entry: QueueEntry, nodes: BitMap, now: float) -> tuple[PlannedStart, list[Victim]] | None:
        """The first time to come at which the entry fits, if it needs victims then. Only reads."""
        state, timeline = self._state, self._state.timeline
        if not (self._candidates.may_gain(entry) and (giving_way := self._giving_way(entry, nodes))):
            return None
        trial = Trial(entry.shape, timeline.view.copy(), nodes)
        if trial.fits():
            return None
        spoken_for, steps = self.spoken_for(now), []
        for allocation in timeline.by_end:
            for part in spoken_for.get(allocation.owner, (allocation,)):
                jobs = (state.jobs.running[part.owner.id],) if part.owner in giving_way else ()
                time = min(part.end, max(now, giving_way[part.owner])) if jobs else part.end
                steps.append(_Step(time, part.end, Victim(jobs, part.placement, 1, 0)))
        steps.sort(key=lambda step: step.time)
        done = enough(trial, [step.victim for step in steps], lambda at: steps[at].time > steps[at - 1].time)
        if not done or not now < (time := steps[done - 1].time) < FOREVER:
            return None
        victims = prune(trial, [step.victim for step in steps[:done] if step.end > time])
        if not victims or not self._candidates.gangs_allow([each.jobs[0] for each in victims], entry, time):
            return None
        allowed = timeline.allowed(entry, nodes, time, state.settings.overdue_grace)
        fit = thrifty(entry.shape, trial.view, allowed, timeline.view.idle)
        return (PlannedStart(entry, time, fit, state.cluster.join(fit)), victims) if fit else None

    def _giving_way(self, entry: QueueEntry, nodes: BitMap) -> dict[Owner, float]:
        """From when each job may give way to the entry. A gang's minimum waits for all members."""
        known = self._candidates.all
        if entry.payer:
            search = Reclaiming(self._state, self._gangs, self._candidates, entry)
            victims = self._candidates.preemptible(entry, nodes, FOREVER, (), search.pool())
            victims.sort(key=lambda victim: max(known[job.id].preemptible_at for job in victim.jobs))
            refused = set(search.refused(victims))
            victims = [victim for victim in victims if victim not in refused]
        else:
            victims = self._candidates.preemptible(entry, nodes, FOREVER)
        since = {job.owner: known[job.id].preemptible_at for victim in victims for job in victim.jobs}
        last: dict[object, float] = {}
        for owner, time in since.items():
            if gang := known[owner.id].gang:
                last[gang] = max(time, last.get(gang, time))
        for victim in victims if last else ():
            if victim.firm and (gang := victim.jobs[0].gang):
                since.update((job.owner, last[gang]) for job in victim.jobs)
        return since and since | {job.owner: 0.0 for job in self._state.jobs.leaving.values()}

"""What preemption means for the plan: room that is spoken for, and victims that will give way later."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, count
from math import inf
from operator import attrgetter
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

_FIRST_LOOK = 16  # borrowed jobs, and ends of jobs; each further look takes eight times as many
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
        self.known: dict[object, PlannedStart | None] = {}  # by `_case`
        self._frees = 0

    def forget(self) -> None:
        self.known.clear()
        self._frees = 0

    def more_room(self) -> None:
        """A free can only bring a start forward, so among many jobs it need not be seen at once."""
        self._frees += 1
        if self._frees * _JOBS_FOR_A_FREE >= len(self._state.jobs.running):
            self.forget()

    def taken(self, held: Allocation) -> None:
        """Under accounts, where heads change with every start, only what it spoils is forgotten."""
        common = self._state.cluster.common
        for case, planned in list(self.known.items()):
            if planned and held.end > planned.start and common(planned.witness, held.placement):
                del self.known[case]

    def _case(self, head: QueueEntry) -> object:
        """What heads that would preempt alike have in common."""
        if head.payer is None:
            return head.id
        candidates, team = self._candidates, head.payer.account.team
        rights = (team, head.priority) if head.priority > candidates.threshold else team.parent
        duration = head.duration if self._state.timeline.calendar.ends else 0
        return head.shape, rights, head.preempts, candidates.may_reclaim(head), duration

    def foresee(self, head: QueueEntry, pool: NodePool) -> PlannedStart | None:
        """The start of a head that will preempt, sooner than it could start otherwise."""
        planned = self.known[self._case(head)] = self.peek(head, pool)
        return planned

    def peek(self, head: QueueEntry, pool: NodePool) -> PlannedStart | None:
        """As `foresee`, for a question that must change nothing."""
        old = self.known.get(case := self._case(head))
        if old is None and case in self.known:
            return None
        if old and old.start > self._state.now and (old.entry is head or head.payer):
            return old if old.entry is head else PlannedStart(head, old.start, old.fit, old.witness)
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
        if not self._candidates.may_gain(entry):
            return None
        trial, done = None, 0
        for giving_way, horizon in self._looks(entry, nodes):
            if (trial := trial or Trial(entry.shape, timeline.view.copy(), nodes)).fits():
                return None
            steps = self._steps(giving_way, horizon, now)
            if done := _enough_by_a_time(trial, steps):
                break
        if not (trial and done and now < (time := steps[done - 1].time) < FOREVER):
            return None
        victims = prune(trial, [step.victim for step in steps[:done] if step.end > time])
        if not victims or not self._candidates.gangs_allow([each.jobs[0] for each in victims], entry, time):
            return None
        allowed = timeline.allowed(entry, nodes, time, state.settings.overdue_grace)
        fit = thrifty(entry.shape, trial.view, allowed, timeline.view.idle)
        return (PlannedStart(entry, time, fit, state.cluster.join(fit)), victims) if fit else None

    def _steps(self, giving_way: dict[Owner, float], horizon: float, now: float) -> list[_Step]:
        """All that can be had up to the horizon, in the order of time."""
        timeline, running = self._state.timeline, self._state.jobs.running
        spoken_for, steps = self.spoken_for(now), []
        ending = timeline.by_end[: bisect_right(timeline.by_end, horizon, key=attrgetter("end"))]
        later = filter(None, map(timeline.allocations.get, giving_way))
        for allocation in [*ending, *(each for each in later if each.end > horizon)]:
            for part in spoken_for.get(allocation.owner, (allocation,)):
                jobs = (running[part.owner.id],) if part.owner in giving_way else ()
                time = min(part.end, max(now, giving_way[part.owner])) if jobs else part.end
                if time <= max(horizon, now):
                    steps.append(_Step(time, part.end, Victim(jobs, part.placement, 1, 0)))
        return sorted(steps, key=attrgetter("time"))

    def _looks(self, entry: QueueEntry, nodes: BitMap) -> Iterator[tuple[dict[Owner, float], float]]:
        """Who may give way up to a horizon. Teams are slow to ask, so under accounts it recedes in steps."""
        candidates, by_end = self._candidates, self._state.timeline.by_end
        if not entry.payer:
            if giving_way := self._giving_way(candidates.preemptible(entry, nodes, FOREVER)):
                yield giving_way, inf
            return
        search = Reclaiming(self._state, self._gangs, candidates, entry)
        jobs, count = sorted(search.suspects(), key=attrgetter("preemptible_at")), _FIRST_LOOK
        while jobs:
            horizon = by_end[count].end if count < len(by_end) else inf
            horizon = min(horizon, jobs[count].preemptible_at) if count < len(jobs) else horizon
            victims = candidates.preemptible(entry, nodes, FOREVER, (), search.allowed(jobs[:count]))
            victims.sort(key=lambda each: max(candidates.all[job.id].preemptible_at for job in each.jobs))
            refused = set(search.refused(victims))
            giving_way = self._giving_way([each for each in victims if each not in refused])
            if not giving_way and count >= len(jobs):
                return
            yield giving_way, horizon
            if horizon == inf:
                return
            count *= 8

    def _giving_way(self, victims: list[Victim]) -> dict[Owner, float]:
        """From when each job may give way. A gang's minimum waits for all members."""
        known = self._candidates.all
        since = {job.owner: known[job.id].preemptible_at for victim in victims for job in victim.jobs}
        last: dict[object, float] = {}
        for owner, time in since.items():
            if gang := known[owner.id].gang:
                last[gang] = max(time, last.get(gang, time))
        for victim in victims if last else ():
            if victim.firm and (gang := victim.jobs[0].gang):
                since.update((job.owner, last[gang]) for job in victim.jobs)
        return since and since | {job.owner: 0.0 for job in self._state.jobs.leaving.values()}


def _enough_by_a_time(trial: Trial, steps: list[_Step]) -> int:
    return enough(trial, [step.victim for step in steps], lambda at: steps[at].time > steps[at - 1].time)

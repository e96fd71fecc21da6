"""What preemption means for the plan: room that is spoken for, and victims that will give way later."""

from collections.abc import Callable
from functools import cache
from itertools import count
from operator import itemgetter

from pyroaring import BitMap

from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import FOREVER, QueueEntry
from fluxsched.core.pending.pending_jobs import NodePool
from fluxsched.core.preemption.candidates import Candidates
from fluxsched.core.preemption.nomination import Nomination, holder_of
from fluxsched.core.preemption.pauses import Pauses
from fluxsched.core.preemption.victims import Trial, Victim, prune
from fluxsched.core.timeline.timeline import Allocation
from fluxsched.core.timeline.witness import PlannedStart, thrifty

_JOBS_FOR_A_FREE = 32  # how many running jobs a free may cost a look at, on average
_UNUSED_IDS = -(2**66)  # below those of all nominations and floors


class PreemptionPlan:
    def __init__(
        self,
        state: SchedulerState,
        candidates: Candidates,
        pauses: Pauses,
        nominations: dict[int, Nomination],
    ) -> None:
        self._state, self._candidates, self._pauses, self._nominations = (
            state,
            candidates,
            pauses,
            nominations,
        )
        self.known: dict[int, PlannedStart | None] = {}  # by head; the owner clears it when it may not hold
        self._frees = 0

    def promise(self, head: QueueEntry, pool: NodePool) -> PlannedStart | None:
        """The reservation of a head that will start by preempting, sooner than it could otherwise."""
        old = self.known.get(head.id)
        if not self._is_known(head) or (old and old.entry is not head):
            self.known[head.id] = self._reserve(head, pool)
        return self.known[head.id]

    def _reserve(self, head: QueueEntry, pool: NodePool) -> PlannedStart | None:
        found = self.find(head, pool.usable, self._state.now)
        return found[0] if found else None

    def more_room(self) -> None:
        """A free can only bring a reservation forward, so among many jobs it need not be seen at once."""
        self._frees += 1
        if self._frees * _JOBS_FOR_A_FREE >= len(self._state.running):
            self._frees = 0
            self.known.clear()

    def _is_known(self, head: QueueEntry) -> bool:
        promise = self.known.get(head.id)
        return promise.start > self._state.now if promise else head.id in self.known

    def reader(self) -> Callable[[QueueEntry, NodePool], PlannedStart | None]:
        """As `booking`, for a question that must change nothing."""

        def read(head: QueueEntry, pool: NodePool) -> PlannedStart | None:
            return self.known[head.id] if self._is_known(head) else self._reserve(head, pool)

        return cache(read)

    def spoken_for(self, now: float) -> dict[int, list[Allocation]]:
        """The allocations that a nominee or a borrower will outlast, cut up by when parts come free."""
        state, cluster, pauses = self._state, self._state.cluster, self._pauses
        allocations, ids = state.timeline.allocations, count(_UNUSED_IDS, -1)
        parts: dict[int, list[Allocation]] = {}

        def extend(holder: int, wanted: Placement, until: float) -> None:
            if holder not in allocations:
                return
            (end, _, rest), *others = parts.get(holder) or [allocations[holder]]
            if until > end and (part := cluster.common(rest, wanted)):
                parts[holder] = [(end, holder, cluster.minus(rest, part)), *others, (until, next(ids), part)]

        for job, nomination in self._nominations.items():
            until, ranks = (
                max(now, nomination.due(pauses)) + nomination.entry.duration,
                nomination.target.ranks,
            )
            extend(holder_of(job), nomination.target, until)
            for holder in dict.fromkeys([*pauses.leaving, *pauses.freeing, *pauses.paused]):
                if state.running[holder].placement.touches(ranks):
                    extend(holder, nomination.target, until)
        for borrower, loans in state.borrowed.items():
            for lender, loan in loans.items():
                extend(lender, loan, state.planned_end(state.running[borrower]))
        return {holder: [each for each in cut if each[2]] for holder, cut in parts.items()}

    def find(self, entry: QueueEntry, nodes: BitMap, now: float) -> tuple[PlannedStart, list[Victim]] | None:
        """The first time to come at which the entry fits, if it needs victims then. Only reads."""
        state, timeline = self._state, self._state.timeline
        if entry.priority <= self._candidates.lowest_priority:
            return None
        if not (ripe := self._ripening(entry, nodes)):
            return None
        trial, next_try = Trial(entry.shape, timeline.view.copy(), nodes), 1
        if trial.fits():
            return None
        spoken_for = self.spoken_for(now)
        steps: list[tuple[float, float, Victim]] = []  # when it can be had, when it ends anyway, and what
        for allocation in timeline.by_end:
            for end, holder, part in spoken_for.get(allocation[1], (allocation,)):
                if holder in ripe:
                    victim = Victim((state.running[holder],), part, 1, 0)
                    steps.append((min(end, max(now, ripe[holder])), end, victim))
                else:
                    steps.append((end, end, Victim((), part, 1, 0)))
        steps.sort(key=itemgetter(0))
        for done, (time, _, victim) in enumerate(steps, 1):
            trial.evict(victim)
            if done == len(steps) or (done >= next_try and steps[done][0] > time):
                if trial.fits():
                    break
                next_try = done + (1 if entry.shape.only else 1 + done // 8)
        else:
            return None
        victims = prune(trial, [victim for _, end, victim in steps[:done] if end > time])
        if not victims or not now < time < FOREVER:
            return None
        if not self._candidates.gangs_allow([victim.jobs[0] for victim in victims], entry.priority, time):
            return None
        allowed = timeline.calendar.allow(
            nodes, time, time + state.settings.overdue_grace + entry.duration, entry.shape.reserved_for
        )
        fit = thrifty(entry.shape, trial.view, allowed, timeline.view.idle)
        return (PlannedStart(entry, time, fit, state.cluster.join(fit)), victims) if fit else None

    def _ripening(self, entry: QueueEntry, nodes: BitMap) -> dict[int, float]:
        """When each job may give way to the entry. A gang's minimum waits for all members."""
        known = self._candidates.all
        victims = self._candidates.ripe(entry, nodes, FOREVER)
        ripe = {
            running_job.id: known[running_job.id].preemptible_at
            for victim in victims
            for running_job in victim.jobs
        }
        last: dict[object, float] = {}
        for job, time in ripe.items():
            if gang := known[job].gang:
                last[gang] = max(time, last.get(gang, time))
        for victim in victims if last else ():
            if victim.firm and (gang := known[victim.jobs[0].id].gang):
                ripe.update((running_job.id, last[gang]) for running_job in victim.jobs)
        return ripe | dict.fromkeys(self._pauses.leaving, 0.0) if ripe else ripe

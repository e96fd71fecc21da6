"""Claims: an entry that has displaced others leaves the queue, and collects its room as they give way."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from math import inf, nextafter

from pyroaring import BitMap

from fluxsched.core.gangs.gangs import Gangs
from fluxsched.core.jobs.state import RunningJob, SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.model.placement import NO_RANKS, NOTHING, Placement
from fluxsched.core.pending.job_class import JobClass, QueueEntry, SortKey
from fluxsched.core.pending.pending_jobs import NodePool
from fluxsched.core.preemption.candidates import Candidates
from fluxsched.core.preemption.nomination import Nomination, holder_of
from fluxsched.core.preemption.pauses import Pauses
from fluxsched.core.preemption.preemption_plan import PreemptionPlan
from fluxsched.core.preemption.victims import Victim
from fluxsched.core.resources.cluster import union
from fluxsched.core.timeline.witness import PlannedStart, allowed_at, hidden

Start = Callable[[QueueEntry, Fit, bool, dict[int, Placement] | None], None]


class Preemption:
    def __init__(self, state: SchedulerState, gangs: Gangs) -> None:
        self._state, self._gangs = state, gangs
        self.pauses = Pauses(state, self._not_paused)
        self.candidates = Candidates(state, gangs, self.pauses)
        self.nominations: dict[int, Nomination] = {}
        self.plan = PreemptionPlan(state, self.candidates, self.pauses, self.nominations)
        self._stale = False  # something has happened that may let an entry preempt
        self._again = False  # jobs have started, so the heads may be others: look again after this round
        self._hopeless: set[QueueEntry] = set()  # searched for in vain since there was last more room
        self._ripening: list[tuple[float, int]] = []
        self._hopefuls: list[SortKey] = []  # a heap

    @property
    def active(self) -> bool:
        return bool(self.candidates.all or self.pauses.paused or self.nominations or self.pauses.leaving)

    @property
    def wake_at(self) -> float:
        if not self.active:
            return inf
        if self._seeking:
            return -inf
        return min(self.pauses.wake_at, self._ripening[0][0] if self._ripening else inf)

    @property
    def _seeking(self) -> bool:
        return self._stale or self._again or bool(self._hopefuls)

    def notice(self, more_room: bool) -> None:
        self._stale = True
        if more_room and self._hopeless:
            self._hopeless.clear()
        if more_room and self.plan.known:
            self.plan.more_room()

    def nomination_of(self, entry: QueueEntry) -> Nomination | None:
        nomination = self.nominations.get(entry.id)
        return nomination if nomination and nomination.entry is entry else None

    def granted(self, running_job: RunningJob) -> None:
        preemptible_at = self.candidates.add(running_job)
        self._again = True
        if preemptible_at < inf:
            self._state.planner.policy.foresee = self.plan.promise
        if self._state.now < preemptible_at < inf:
            if len(self._ripening) > 2 * len(self.candidates.all) + 64:
                self._ripening = [entry for entry in self._ripening if entry[1] in self.candidates.all]
                heapify(self._ripening)
            heappush(self._ripening, (preemptible_at, running_job.id))

    def next_after(self, entry: QueueEntry, in_order: bool) -> bool:
        """The planner has started an entry. Returns whether any that could preempt is still to be seen."""
        self._again = True
        if in_order:
            self.plan.known.clear()
        self._hope_for(self._state.planner.queue.classes[entry.shape].first)
        return bool(self._hopefuls)

    def _hope_for(self, key: SortKey | None) -> None:
        if key and -key[0] > self.candidates.lowest_priority:
            heappush(self._hopefuls, key)

    def ended(self, job: int) -> None:
        self.candidates.drop(job)
        self.pauses.ended(job)
        if not self.candidates.all:
            self._state.planner.policy.foresee = None

    def _not_paused(self, running_job: RunningJob) -> None:
        """A job is ended because its pause failed. If its gang needs it, the gang's other victims go too."""
        gang, pauses = self._gangs.of(running_job), self.pauses
        self.notice(more_room=True)
        if gang is None:
            return
        staying = [each for job, each in gang.running.items() if job not in pauses.leaving]
        if not gang.suffices(staying):
            for each in staying:
                if each.id in pauses.paused and pauses.paused[each.id].note:
                    pauses.evict(each, pauses.leaving[running_job.id].note, may_hibernate=False)
            gang.ending = all(job in pauses.leaving for job in gang.running)
            self._gangs.mark(gang)

    def drop_nomination(self, entry: QueueEntry) -> None:
        del self.nominations[entry.id]
        self._state.planner.rebook(holder_of(entry.id), 0, NOTHING)
        self.notice(more_room=True)

    def _kept(self, nomination: Nomination) -> Placement:
        allocation = self._state.timeline.allocations.get(holder_of(nomination.entry.id))
        return allocation[2] if allocation else NOTHING

    def _missing(self, nomination: Nomination) -> Placement:
        return self._state.cluster.minus(nomination.target, self._kept(nomination))

    def _wanted(self) -> Placement:
        return self._state.cluster.join(self._missing(nomination) for nomination in self.nominations.values())

    def keep(self) -> None:
        """Keep what has come free for its nominee, before anybody else can take it."""
        self.pauses.check_deadlines()
        for job in [job for job, gone_by in self.pauses.freeing.items() if gone_by <= self._state.now]:
            del self.pauses.freeing[job]  # a node of it is stuck, and is no longer waited for
            self.notice(more_room=True)
        for nomination in self.nominations.values():
            self._keep(nomination)

    def _keep(self, nomination: Nomination) -> None:
        state, entry = self._state, nomination.entry
        if freed := state.timeline.view.available(self._missing(nomination)):
            kept = state.cluster.join([self._kept(nomination), freed])
            state.planner.rebook(holder_of(entry.id), state.now + entry.duration, kept)

    def collect(self, start: Start) -> None:
        """Start the nominees that have all of their room."""
        for nomination in list(self.nominations.values()):
            self._collect(nomination, start)

    def _collect(self, nomination: Nomination, start: Start) -> None:
        state, cluster, entry = self._state, self._state.cluster, nomination.entry
        allowed = state.allowed_now(entry)
        if not nomination.target.ranks <= allowed:
            self._requeue(entry)
            return
        self._keep(nomination)
        missing = self._missing(nomination)
        lent = {}
        for job, paused in self.pauses.paused.items():
            if paused.state == "paused" and (
                loan := cluster.common(missing, self.pauses.lendable(state.running[job]))
            ):
                lent[job] = loan
                missing = cluster.minus(missing, loan)
        fit: Fit | None = nomination.fit
        if missing:
            fit, lent = self._elsewhere(nomination, allowed), {}
        if fit:
            self.drop_nomination(entry)
            start(entry, fit, False, lent)
            state.planner.policy.disturb()
        elif not self._is_coming(missing):
            self._requeue(entry)

    def _is_coming(self, missing: Placement) -> bool:
        """Whether a job that is still giving way has some of what is missing."""
        pausing = [job for job, each in self.pauses.paused.items() if each.state == "pausing"]
        ranks = missing.ranks
        going = [*self.pauses.leaving, *self.pauses.freeing, *pausing]
        return any(self._state.running[job].placement.touches(ranks) for job in going)

    def requeue_all(self) -> None:
        """The machine has changed. Each nominee nominations again, counting the victims already going."""
        for nomination in list(self.nominations.values()):
            self._requeue(nomination.entry)

    def _requeue(self, entry: QueueEntry) -> None:
        self.drop_nomination(entry)
        self._state.planner.add(entry)

    def _elsewhere(self, nomination: Nomination, allowed: BitMap) -> Fit | None:
        """Room that has come free by itself, if no job ahead could want it."""
        state, entry = self._state, nomination.entry
        view, kept, key = state.timeline.view, self._kept(nomination), entry.key()
        pools = state.planner.queue.touching(allowed)
        contested = union(pool.ranks for pool in pools if pool.fronts and pool.fronts[0] < key)
        view.give(kept)
        fit = entry.shape.attempt(view, allowed - contested)
        view.take(kept)
        return fit

    def seek(self, budget: Budget, start: Start, planned: bool) -> None:
        """Look for victims for each entry that might have some, in queue order.

        Until the planner has run (`planned`), stop at an entry that fits as things are: it chooses first.
        """
        state = self._state
        while self._ripening and self._ripening[0][0] <= state.now:
            if heappop(self._ripening)[1] in self.candidates.all:
                self.notice(more_room=True)
        planner, queue = state.planner, state.planner.queue
        if self._stale or (self._again and planned and not self._hopefuls):
            self._hopefuls = sorted(queue.fronts(self.candidates.lowest_priority))
            self._stale = self._again = False
        while self._hopefuls and budget.steps > 0:
            key = self._hopefuls[0]
            entry, shorter = key[5], None
            if entry.queued and not (job_class := queue.classes[entry.shape]).aside:
                if entry in self._hopeless:
                    shorter = self._shorter(entry, job_class, [])
                elif not planned and self._starts_unaided(key, job_class.pool):
                    return
                elif not self.candidates.could_make_room(entry, job_class.pool.usable):
                    budget.steps -= 1
                else:
                    budget.steps -= 9 + len(self.candidates.all) // 4
                    protected, found = self._search(entry, job_class.pool, state.settings.overdue_grace)
                    if protected is None and not planned and not planner.policy.idle():
                        return
                    if found:
                        self._nomination(entry, *found, start)
                    elif protected is not None:
                        shorter = self._shorter(entry, job_class, protected)
                        if not protected:
                            self._hopeless.add(entry)
            heappop(self._hopefuls)
            self._hope_for(shorter)

    def _starts_unaided(self, key: SortKey, pool: NodePool) -> bool:
        state, entry = self._state, key[5]
        fit = entry.shape.attempt(state.timeline.view, allowed_at(state.timeline, entry, pool, state.now))
        return bool(fit) and state.planner.would_start(key, pool, state.now)

    def _search(
        self, entry: QueueEntry, pool: NodePool, lag: float
    ) -> tuple[list[PlannedStart] | None, tuple[list[Victim], Fit] | None]:
        """Victims take `lag` to go, and the entry must still end before the reservations on its nodes."""
        state = self._state
        protected = state.planner.policy.protected(entry.key(), pool, state.now, lag)
        found = None if protected is None else self._find(entry, pool, protected, lag)
        if found and (state.timeline.calendar.ends or not state.planner.queue.leads(entry.key(), pool)):
            terms = [each.ask.preemption for victim in found[0] for each in victim.jobs if each.ask]
            grace = max((each.grace for each in terms if each and each.mode == "hibernate"), default=0)
            if grace + state.settings.overdue_grace > lag:
                return self._search(entry, pool, grace + state.settings.overdue_grace)
        return protected, found

    def _shorter(
        self, entry: QueueEntry, job_class: JobClass, protected: list[PlannedStart]
    ) -> SortKey | None:
        """The first job of the same shape that would end before one of the reservations in its way."""
        now, calendar = self._state.now + self._state.settings.overdue_grace, self._state.timeline.calendar
        starts = [
            each.start for each in calendar.barring(now, now + entry.duration, entry.shape.reserved_for)
        ]
        limit = max([*starts, *(each.start for each in protected)], default=now) - now
        return job_class.first_within(min(limit, nextafter(entry.duration, 0))) if limit > 0 else None

    def _find(
        self, entry: QueueEntry, pool: NodePool, protected: list[PlannedStart], lag: float
    ) -> tuple[list[Victim], Fit] | None:
        state, now = self._state, self._state.now
        cluster, timeline = state.cluster, state.timeline
        allowed = timeline.calendar.allow(
            pool.usable, now, now + lag + entry.duration, entry.shape.reserved_for
        )
        with hidden(timeline.view, allowed, protected) as allowed:
            view = timeline.view.copy()
        barred = self._wanted()
        for promise in protected:
            barred = cluster.cover(barred, Placement(NO_RANKS, promise.witness.shares))
        return self.candidates.find(entry, view, allowed, barred)

    def _nomination(self, entry: QueueEntry, victims: list[Victim], fit: Fit, start: Start) -> None:
        state = self._state
        target = state.cluster.join(fit)
        if state.timeline.view.covers(target):
            return  # it needs nobody's room, so when it starts is for the policy to say
        note = f"preempted for job {entry.id}, which has priority {entry.priority}"
        going = []
        for victim in victims:
            jobs = victim.jobs
            if victim.firm and (gang := self._gangs.of(jobs[0])):
                # Members above the minimum are of no use without it.
                jobs = tuple(each for job, each in gang.running.items() if job in self.candidates.all)
                gang.ending = not victim.lends
                self._gangs.mark(gang)
            going += [(running_job, victim.lends) for running_job in jobs]
        for running_job, lends in sorted(going, key=lambda each: each[1]):
            if running_job.id in self.pauses.leaving:
                continue
            if lends and self.candidates.all[running_job.id].pausable:
                self.pauses.pause(running_job.id, note)
            else:
                self.pauses.evict(running_job, note)
        state.planner.remove(entry)
        ids = list(dict.fromkeys(each.id for each, _ in going))
        nomination = self.nominations[entry.id] = Nomination(entry, fit, target, ids, state.now)
        self.notice(more_room=True)
        self._collect(nomination, start)

    def resume(self) -> None:
        if self.pauses.paused and not self._seeking:
            self.pauses.resume(self._wanted())

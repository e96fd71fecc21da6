"""Looks for entries that could start by preempting, and tells their victims to give way."""

from heapq import heapify, heappop, heappush
from math import inf, nextafter

from fluxsched.core.accounts.reclaim import nearest_quotas
from fluxsched.core.gangs.gangs import Gangs
from fluxsched.core.jobs.holdings import Holdings
from fluxsched.core.jobs.job import RunningJob
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.model.changes import Change, Delayed, Held, Moved, NodesChanged, Released, Retimed
from fluxsched.core.model.job_state import LEAVING
from fluxsched.core.pending.job_class import JobClass, NodePool
from fluxsched.core.pending.pending_jobs import Joined, Left
from fluxsched.core.pending.queue_entry import QueueEntry, SortKey
from fluxsched.core.pending.shared_class import SharedClass
from fluxsched.core.preemption.candidates import Candidates
from fluxsched.core.preemption.nomination import Nomination, Nominations, Start
from fluxsched.core.preemption.pauses import Pauses
from fluxsched.core.preemption.preemption_plan import PreemptionPlan
from fluxsched.core.preemption.reclaiming import Reclaiming
from fluxsched.core.preemption.victims import SEARCH_STEPS, Victim
from fluxsched.core.timeline.timeline import PlannedStart
from fluxsched.core.timeline.witness import hidden


class Preemption:
    def __init__(self, state: SchedulerState, holdings: Holdings, gangs: Gangs) -> None:
        self._state, self._jobs, self._gangs = state, state.jobs, gangs
        self.pauses = Pauses(state, holdings, self._not_paused)
        self.candidates = Candidates(state, holdings, gangs, self.pauses)
        self.nominations = Nominations(state, self.pauses)
        self.plan = PreemptionPlan(state, holdings, gangs, self.candidates, self.nominations)
        self._ripening: list[tuple[float, int]] = []  # a heap of the jobs that are not yet preemptible
        self._listening = False
        self.reset()

    def reset(self) -> None:
        """Forget what has been searched for."""
        self._stale = True  # something has happened that may let an entry preempt
        self._again = False  # jobs have started, so the heads may be others: look again after this round
        self._hopeless: set[QueueEntry] = set()  # searched for in vain since there was last more room
        self._hopefuls: list[SortKey] = []  # a heap
        self.plan.forget()
        self.candidates.reset()
        self._lend_foresight()

    def _lend_foresight(self) -> None:
        self._state.planner.backfill.foresee = self.plan.foresee if self.candidates.all else None

    @property
    def active(self) -> bool:
        return bool(self.candidates.all or self._jobs.stopped or self.nominations or self._jobs.leaving)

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

    def on_change(self, change: Change) -> None:
        if type(change) is Left and change.starts:
            return  # `next_after` sees to that, at less cost
        if type(change) is Held:
            return self.plan.taken(change.allocation) if self._state.ledger else None
        self._stale = True
        if type(change) is not Joined:
            self._hopeless.clear()
            self.plan.more_room() if type(change) is Released else self.plan.forget()

    def granted(self, job: RunningJob) -> None:
        preemptible_at = self.candidates.add(job)
        self._again = True
        self._lend_foresight()
        if self._state.now < preemptible_at < inf:
            if len(self._ripening) > 2 * len(self.candidates.all) + 64:
                self._ripening = [(time, job) for time, job in self._ripening if job in self.candidates.all]
                heapify(self._ripening)
            heappush(self._ripening, (preemptible_at, job.id))

    def next_after(self, entry: QueueEntry, in_order: bool) -> bool:
        """The planner has started an entry. Returns whether any that could preempt is still to be seen."""
        self._again = True
        if in_order and not entry.payer:
            self.plan.forget()
        self._hope_for(self._state.pending.class_of(entry).first)
        return bool(self._hopefuls)

    def _hope_for(self, key: SortKey | None) -> None:
        candidates = self.candidates
        if key and (
            key.entry.priority > candidates.threshold
            or (candidates.reclaimable and candidates.may_reclaim(key.entry))
        ):
            heappush(self._hopefuls, key)

    def ended(self, job: RunningJob) -> None:
        self.candidates.drop(job.id)
        self.pauses.ended(job)
        self._lend_foresight()

    def _not_paused(self, job: RunningJob) -> None:
        """A job is ended because its pause failed. If its gang needs it, the gang's other victims go too."""
        if (gang := self._gangs.of(job)) is None:
            return
        staying = [each for each in gang.running.values() if each.state not in LEAVING]
        if not gang.suffices(staying):
            for each in staying:
                if each.id in self._jobs.stopped and each.note:
                    self.pauses.evict(each, job.note, may_hibernate=False)
            gang.ending = all(each.state in LEAVING for each in gang.running.values())
            self._gangs.mark(gang)

    def seek(self, budget: Budget, start: Start, planned: bool) -> None:
        """Look for victims for each entry that might have some, in queue order.

        Until the planner has run (`planned`), stop at an entry that fits as things are: it chooses first.
        """
        if not self._listening:  # until now it has had nothing to keep true
            self._listening = True
            self._state.changes.subscribe(
                self.on_change, Joined, Left, Held, Released, Retimed, Delayed, Moved, NodesChanged
            )
        state, pending, claimants = self._state, self._state.pending, self.candidates.claimants
        while self._ripening and self._ripening[0][0] <= state.now:
            time, job = heappop(self._ripening)
            if (each := self.candidates.all.get(job)) and each.preemptible_at == time:
                self._stale = True
                self._hopeless.clear()
                if claimants:
                    claimants.ripened(job)
        self._follow_accounts()
        if self._stale or (self._again and planned and not self._hopefuls):
            self._hopefuls = sorted(self._first_hopefuls())
            self._stale = self._again = False
        while self._hopefuls and budget.steps > 0:
            key = self._hopefuls[0]
            entry, shorter = key.entry, None
            if pending.can_run(entry):
                job_class = pending.class_of(entry)
                if entry in self._hopeless:
                    shorter = self._shorter(entry, job_class, [])
                elif not planned and self._starts_unaided(entry, job_class.pool):
                    return
                elif not self.candidates.could_make_room(entry, job_class.pool.usable):
                    budget.steps -= 1
                else:
                    protected, found = self._search(entry, job_class.pool, state.settings.overdue_grace)
                    if protected is None and not planned and not state.planner.backfill.idle():
                        return  # with the steps unspent, which the planner needs to get that far
                    budget.steps -= self._cost_of_search(entry)
                    if found:
                        self._displace(entry, *found, start)
                        self._follow_accounts()
                    elif protected is not None:
                        shorter = self._shorter(entry, job_class, protected)
                        if not protected:
                            self._hopeless.add(entry)
            heappop(self._hopefuls)
            if shorter and key < shorter:  # one ahead has had its turn, and could hand it back for ever
                self._hope_for(shorter)
            if claimants and claimants.ripe and pending.can_run(entry):
                self._hope_for_owners_behind(entry)

    def _cost_of_search(self, entry: QueueEntry) -> int:
        for_each = 2 if entry.shape.only else SEARCH_STEPS
        return 9 + for_each * len(self.candidates.all) // 8 + len(self.nominations) + len(self._jobs.stopped)

    def _follow_accounts(self) -> None:
        if claimants := self.candidates.claimants:
            self._state.pending.reorder(self._state.now)
            if claimants.refresh():
                self._hopeless.clear()

    def _first_hopefuls(self) -> list[SortKey]:
        candidates, pending = self.candidates, self._state.pending
        if not candidates.claimants:
            return pending.fronts(candidates.threshold)
        reclaims = candidates.reclaimable and self._state.settings.preemption
        return candidates.claimants.hopefuls(candidates.threshold, reclaims)

    def _hope_for_owners_behind(self, entry: QueueEntry) -> None:
        job_class = self._state.pending.class_of(entry)
        assert self.candidates.claimants and isinstance(job_class, SharedClass)
        if job_class.first and job_class.first.entry is entry:
            for owner in self.candidates.claimants.other_owners(job_class):
                heappush(self._hopefuls, owner.key())

    def _starts_unaided(self, entry: QueueEntry, pool: NodePool) -> bool:
        state, timeline = self._state, self._state.timeline
        if entry.payer and not state.pending.in_line(entry):
            return False
        fit = entry.shape.attempt(timeline.view, timeline.allowed(entry, pool.usable, state.now))
        return bool(fit) and state.planner.would_start(entry.key(), pool, state.now)

    def _search(
        self, entry: QueueEntry, pool: NodePool, lag: float
    ) -> tuple[list[PlannedStart] | None, tuple[list[Victim], Fit] | None]:
        """Victims take `lag` to go, and the entry must still end before the planned starts on its nodes."""
        state = self._state
        protected = state.planner.protected(entry.key(), pool, state.now, lag)
        found = None if protected is None else self._find(entry, pool, protected, lag)
        if found and (state.timeline.calendar.ends or not state.pending.pools.leads(entry.key(), pool)):
            terms = [each.ask.preemption for victim in found[0] for each in victim.jobs if each.ask]
            grace = max((each.grace for each in terms if each and each.mode == "hibernate"), default=0)
            if grace + state.settings.overdue_grace > lag:
                return self._search(entry, pool, grace + state.settings.overdue_grace)
        return protected, found

    def _shorter(
        self, entry: QueueEntry, job_class: JobClass, protected: list[PlannedStart]
    ) -> SortKey | None:
        """The first job of the same shape that would end before one of the plans in its way."""
        now, calendar = self._state.now + self._state.settings.overdue_grace, self._state.timeline.calendar
        window = calendar.last_start(now, now + entry.duration, entry.shape.reserved_for)
        limit = max([window, *(each.start for each in protected)]) - now
        return job_class.first_within(min(limit, nextafter(entry.duration, 0))) if limit > 0 else None

    def _find(
        self, entry: QueueEntry, pool: NodePool, protected: list[PlannedStart], lag: float
    ) -> tuple[list[Victim], Fit] | None:
        cluster, timeline = self._state.cluster, self._state.timeline
        with hidden(
            timeline.view, timeline.allowed(entry, pool.usable, self._state.now, lag), protected
        ) as allowed:
            view = timeline.view.copy()
        barred = self.nominations.wanted()
        for planned in protected:
            barred = cluster.cover(barred, planned.witness.without_whole_nodes())
        if entry.payer:
            return Reclaiming(self._state, self._gangs, self.candidates, entry).find(view, allowed, barred)
        return self.candidates.find(entry, view, allowed, barred)

    def _displace(self, entry: QueueEntry, victims: list[Victim], fit: Fit, start: Start) -> None:
        state = self._state
        target = state.cluster.join(fit)
        if not (victims and entry.payer) and state.timeline.view.covers(target):
            return  # it needs nobody's room, so when it starts is for the policy to say
        going = []
        for victim in victims:
            jobs = victim.jobs
            if victim.firm and (gang := self._gangs.of(jobs[0])):
                # Members above the minimum are of no use without it.
                jobs = tuple(job for job in gang.running.values() if job.id in self.candidates.all)
                gang.ending = not victim.lends
                self._gangs.mark(gang)
            going += [(job, victim.lends) for job in jobs]
        for job, lends in sorted(going, key=lambda each: each[1]):
            if job.state in LEAVING:
                continue
            note = self._note(entry, job)
            if lends and self.candidates.all[job.id].pausable:
                self.pauses.pause(job, note)
            else:
                self.pauses.evict(job, note)
        nomination = Nomination(
            entry, fit, target, list(dict.fromkeys(job.id for job, _ in going)), state.now
        )
        self.nominations.add(nomination)
        self.nominations.collect_one(nomination, start)

    def _note(self, entry: QueueEntry, victim: RunningJob) -> str:
        held = entry.payer and entry.payer.ledger.holdings.get(victim.owner)
        borrowed = held and any(gauge.overdrawn for gauge in nearest_quotas(held))
        if (
            entry.payer
            and held
            and borrowed
            and self.candidates.claim(entry).owns_against(held.payer.account.team)
        ):
            return f"preempted for job {entry.id}, as {entry.payer.account.key[1]} takes back its quota"
        return f"preempted for job {entry.id}, which has priority {entry.priority}"

    def resume(self) -> None:
        if self._jobs.stopped and not self._seeking:
            self.pauses.resume(self.nominations.wanted())

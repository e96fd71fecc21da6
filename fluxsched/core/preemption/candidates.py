"""Who could give way to a waiting entry, and whether that would make room for it."""

from collections import Counter
from collections.abc import Container, Iterable
from math import inf

from pyroaring import BitMap

from fluxsched.core.accounts.footprint import Footprint
from fluxsched.core.accounts.ledger import Holding
from fluxsched.core.accounts.reclaim import Claim
from fluxsched.core.gangs.gang import Gang, GangEntry, GangKey
from fluxsched.core.gangs.gangs import Gangs
from fluxsched.core.jobs.holdings import Holdings
from fluxsched.core.jobs.job import RunningJob
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.model.job_state import HIBERNATING, PAUSED, PAUSING, RESUMING, RUNNING
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.preemption.claimants import Claimants
from fluxsched.core.preemption.pauses import Pauses
from fluxsched.core.preemption.victims import Preemptible, Trial, Victim, choose, cost_of, prune
from fluxsched.core.resources.free_index import FreeIndex

_CORES_PER_GPU = 16  # in weighing lost work
_AT_WORK = (RUNNING, PAUSING, PAUSED)


class Candidates:
    def __init__(self, state: SchedulerState, holdings: Holdings, gangs: Gangs, pauses: Pauses) -> None:
        self._state, self._holdings, self._gangs, self._pauses = state, holdings, gangs, pauses
        self._jobs = state.jobs
        self.all: dict[int, Preemptible] = {}
        self._totals: dict[int, tuple[int, int, int]] = {}  # jobs, cores and GPUs, by priority
        self._pausable = 0
        self.claimants: Claimants | None = None  # with accounts

    def reset(self) -> None:
        """The accounts may be new."""
        shared = self._state.pending.shared
        if self.claimants and self.claimants.shared is shared:
            return self.claimants.renew(self.all)
        if self.claimants:
            self.claimants.close()
        self.claimants = Claimants(self._state, shared, self.all) if shared else None

    def add(self, job: RunningJob) -> float:
        """Returns when the job may first be preempted."""
        ask = job.ask
        if not ask or not ask.preemption or ask.preemption.after is None:
            return inf
        _, cores, gpus = self._state.cluster.totals(job.placement)
        pausable = ask.preemption.mode == "pause" and not ask.nested
        each = self.all[job.id] = Preemptible(
            job, job.start + ask.preemption.after, cores, gpus, pausable, job.gang
        )
        self._count(each, 1)
        return each.preemptible_at

    def drop(self, job: int) -> None:
        if each := self.all.pop(job, None):
            self._count(each, -1)

    def resize(self, job: RunningJob) -> None:
        if each := self.all.get(job.id):
            self._count(each, -1)
            _, each.cores, each.gpus = self._state.cluster.totals(job.placement)
            self._count(each, 1)

    def prioritize(self, job: RunningJob, priority: int) -> None:
        if each := self.all.get(job.id):
            self._count(each, -1)
        job.priority = priority
        if each:
            self._count(each, 1)

    def _count(self, each: Preemptible, sign: int) -> None:
        jobs, cores, gpus = self._totals.pop(each.job.priority, (0, 0, 0))
        if jobs + sign:
            self._totals[each.job.priority] = (
                jobs + sign,
                cores + sign * each.cores,
                gpus + sign * each.gpus,
            )
        self._pausable += sign * each.pausable
        if self.claimants:
            self.claimants.count(each, sign)

    def _highest_victim(self, entry: QueueEntry) -> float:
        """The highest priority that gives way to an entry."""
        settings = self._state.settings
        return entry.priority - settings.preemption_gap if entry.preempts and settings.preemption else -inf

    def claim(self, entry: QueueEntry, footprint: Footprint | None = None) -> Claim:
        """For an entry with a payer."""
        assert entry.payer
        demand, settings = footprint or entry.payer.ledger.demand(entry.shape), self._state.settings
        return Claim(
            entry.payer.account, demand, self._highest_victim(entry), settings.reclaim_partly_borrowed
        )

    def may_reclaim(self, entry: QueueEntry) -> bool:
        allowed = entry.preempts and self._state.settings.preemption
        return bool(self.claimants and allowed and self.claimants.is_owner(entry))

    def may_preempt(self, entry: QueueEntry, job: RunningJob) -> bool:
        """For the job by itself, were it running."""
        if not (ledger := self._state.ledger):
            return job.priority <= self._highest_victim(entry)
        if not (entry.preempts and self._state.settings.preemption and job.owner in ledger.holdings):
            return False
        claim, counted = self.claim(entry), ledger.holdings[job.owner]
        whole = Holding(counted.payer, ledger.footprint(job.placement))
        claim.count([counted], -1)
        claim.count([whole], 1)
        return claim.may_preempt([whole], job.priority)

    @property
    def threshold(self) -> float:
        """Only a priority above this can gain by preemption. A job paused by hand lends to anyone."""
        if any(job.by_hand for job in self._jobs.stopped.values()):
            return -inf
        settings = self._state.settings
        return min(self._totals, default=inf) + settings.preemption_gap - 1 if settings.preemption else inf

    def may_gain(self, entry: QueueEntry) -> bool:
        """Whether any job might give way to it, now or later."""
        if entry.priority > self.threshold:
            return True
        return bool(self.claimants and self.claimants.has_borrowed and self.may_reclaim(entry))

    @property
    def reclaimable(self) -> bool:
        """Whether an owner might gain by preemption now, whatever its priority."""
        return bool(self.claimants and (self.claimants.ripe or self._jobs.stopped))

    def could_make_room(self, entry: QueueEntry, nodes: BitMap) -> bool:
        """By counts alone, which spares most searches that would fail."""
        if self._jobs.stopped or self._jobs.leaving:
            return True
        _, cores, gpus = self._state.timeline.view.most(nodes)
        highest = self._highest_victim(entry)
        for priority, (_, more_cores, more_gpus) in self._totals.items():
            if priority <= highest:
                cores, gpus = cores + more_cores, gpus + more_gpus
        if self.claimants and self.claimants.ripe and self.may_reclaim(entry):
            cores, gpus = cores + self.claimants.cores, gpus + self.claimants.gpus
        return cores >= entry.shape.size.cores and gpus >= entry.shape.size.gpus

    def find(
        self,
        entry: QueueEntry,
        view: FreeIndex,
        allowed: BitMap,
        barred: Placement,
        among: Iterable[Preemptible] | None = None,
    ) -> tuple[list[Victim], Fit] | None:
        """The victims that would make room now, and the fit. It changes `view`, and nothing else.

        `barred` is what others have been promised of the running jobs' resources.
        """
        now = self._state.now
        victims = self.preemptible(entry, allowed, now, (), among)
        if all(victim.firm for victim in victims):
            return self._among(victims, entry, view, allowed, barred)
        found = self._among(victims, entry, view.copy(), allowed, barred)
        if found and not any(victim.firm for victim in found[0]):
            return found
        # Any members may be the ones above a minimum. The youngest did not do, so see which would.
        loose = self._among(
            self.preemptible(entry, allowed, now, None, among), entry, view.copy(), allowed, barred
        )
        if loose is None:
            return found
        useful = {victim.jobs[0].id for victim in loose[0]}
        other = self._among(
            self.preemptible(entry, allowed, now, useful, among), entry, view, allowed, barred
        )
        return other if other and (not found or cost_of(other[0]) < cost_of(found[0])) else found

    def _among(
        self, victims: list[Victim], entry: QueueEntry, view: FreeIndex, allowed: BitMap, barred: Placement
    ) -> tuple[list[Victim], Fit] | None:
        state, cluster = self._state, self._state.cluster
        trial = Trial(entry.shape, view, allowed)
        may_borrow = not (isinstance(entry, GangEntry) and entry.terms.floor)
        if not may_borrow:
            loans = cluster.join(loan for loans in state.loans.values() for loan in loans.values())
            barred = cluster.cover(barred, loans)
        for job in (self._jobs.leaving | self._jobs.ending).values():
            if job.placement.only_whole_nodes and job.placement.whole <= barred.whole:
                continue
            if job.state is not HIBERNATING or self.may_preempt(entry, job):  # or else it comes back
                trial.evict(self.victim((job,), False, barred))
        lending = []
        for job in self._jobs.stopped.values() if may_borrow else ():
            lends = job.by_hand or self.may_preempt(entry, job)
            if job.id in state.loans.lenders and state.loans.lent(job.id).whole == job.placement.ranks:
                continue  # it has nothing left
            if lends and job.state is not RESUMING and job.id not in state.loans:
                lending.append(self.victim((job,), True, barred))
                trial.evict(lending[-1])
        if may_borrow and (self._pausable or lending):
            gentle = [self.gently(victim, barred) for victim in victims if not self._is_paused(victim)]
            if (chosen := self._choose(trial, self._trimmed(gentle, barred))) is not None:
                return _with_fit(chosen, trial)
        for victim in lending:
            if any(victim.jobs[0] in other.jobs for other in victims):
                trial.spare(victim)
        if (chosen := self._choose(trial, self._trimmed(victims, barred))) is None:
            return None
        for at, victim in enumerate(chosen):
            if may_borrow and (gentler := self.gently(victim, barred)).lends:
                trial.spare(victim)
                trial.evict(gentler)
                if trial.fits():
                    chosen[at] = gentler
                else:
                    trial.spare(gentler)
                    trial.evict(victim)
        return _with_fit(chosen, trial)

    def _choose(self, trial: Trial, victims: list[Victim]) -> list[Victim] | None:
        """A gang's minimum takes its other members with it, whose room may spare further victims."""
        chosen = choose(trial, victims, self._state.settings.search_steps)
        if not chosen:
            return chosen

        def gang_of(victim: Victim) -> GangKey | None:
            return self.all[victim.jobs[0].id].gang

        if not (whole := {gang_of(victim) for victim in chosen if victim.firm} - {None}):
            return chosen
        siblings = [victim for victim in victims if not victim.firm and gang_of(victim) in whole]
        for victim in (each for each in siblings if each not in chosen):
            trial.evict(victim)
        return prune(trial, siblings + [victim for victim in chosen if victim not in siblings])

    def gangs_allow(self, victims: list[RunningJob], entry: QueueEntry, time: float) -> bool:
        """Whether these could go at a later time, when some of their siblings will have ended."""
        gone = {job.id for job in victims} | self._jobs.leaving.keys()
        for gang in {job.gang: self._gangs.all[job.gang] for job in victims if job.gang}.values():
            members = gang.running.values()
            staying = [
                job for job in members if job.id not in gone and self._holdings.planned_end(job) > time
            ]
            terms = (self.all.get(job.id) for job in staying)
            if not gang.suffices(staying) and not all(
                each and each.preemptible_at <= time and self.may_preempt(entry, each.job) for each in terms
            ):
                return False
        return True

    def _is_paused(self, victim: Victim) -> bool:
        return any(job.id in self._jobs.stopped for job in victim.jobs)

    def victim(
        self, jobs: tuple[RunningJob, ...], lends: bool, barred: Placement, firm: int = 0, lost: float = 0
    ) -> Victim:
        state, cluster = self._state, self._state.cluster
        offers = (
            self._pauses.lendable(job) if lends else cluster.minus(job.placement, state.loans.lent(job.id))
            for job in jobs
        )
        return Victim(jobs, cluster.minus(cluster.join(offers), barred), firm, lost, lends)

    def _trimmed(self, victims: list[Victim], barred: Placement) -> list[Victim]:
        """`preemptible` offers whole placements, which is right unless something is lent or promised."""
        loans, ranks = self._state.loans, self._state.cluster.reach(barred)
        if not barred and not loans:
            return victims
        return [
            self.victim(each.jobs, False, barred, each.firm, each.lost)
            if not each.lends
            and (each.offer.touches(ranks) or any(job.id in loans.lenders for job in each.jobs))
            else each
            for each in victims
        ]

    def gently(self, victim: Victim, barred: Placement) -> Victim:
        """The same jobs paused, if they all can be. Lent cores are never lent again."""
        if all(self.all[each.id].pausable and each.id not in self._state.loans for each in victim.jobs):
            return self.victim(victim.jobs, True, barred, victim.firm)
        return victim

    def preemptible(
        self,
        entry: QueueEntry,
        allowed: BitMap,
        time: float,
        first: Container[int] | None = (),
        among: Iterable[Preemptible] | None = None,
    ) -> list[Victim]:
        """Members in `first` count as above their gang's minimum before the youngest do. None: all.

        The jobs `among` may give way whatever their priority, and no others.
        """
        everywhere, highest = len(allowed) == len(self._state.cluster.ranks), self._highest_victim(entry)
        victims = []
        members: dict[GangKey, dict[int, float]] = {}
        if among is not None:
            highest = inf
        for each in self.all.values() if among is None else among:
            job = each.job
            if job.priority > highest or each.preemptible_at > time or job.state not in _AT_WORK:
                continue
            lost = (time - job.start) * (each.cores + _CORES_PER_GPU * each.gpus)
            if each.gang:
                members.setdefault(each.gang, {})[job.id] = lost
            elif everywhere or job.placement.touches(allowed):
                victims.append(Victim((job,), job.placement, 1, lost))
        nominee = entry.gang if isinstance(entry, GangEntry) else None
        for key, lost_by in members.items():
            if key != nominee and entry.id not in self._gangs.all[key].waiting:
                victims += self._of_gang(self._gangs.all[key], lost_by, allowed, first)
        return victims

    def _of_gang(
        self, gang: Gang, lost_by: dict[int, float], allowed: BitMap, first: Container[int] | None
    ) -> list[Victim]:
        """Members above the minimum one by one, and the minimum as one, if all of the gang may go."""
        staying = {job.id: job for job in gang.running.values() if job.state in (*_AT_WORK, RESUMING)}
        by_role = Counter(each.ask.role for each in staying.values() if each.ask)
        by_role.subtract({role.name: role.min for role in gang.terms.roles})
        everyone = len(lost_by) == len(staying)
        victims = []
        useful = [job for job in lost_by if staying[job].placement.touches(allowed)]
        surplus, step = len(staying) - gang.terms.min, 0 if first is None else 1
        for job in sorted(useful, key=lambda job: (job not in (first or ()), lost_by[job], -job)):
            member = staying[job]
            assert member.ask
            if surplus > 0 and by_role[member.ask.role] > 0:
                surplus -= step
                by_role[member.ask.role] -= step
                victims.append(Victim((staying.pop(job),), member.placement, 0, lost_by[job]))
        if everyone and useful and staying:
            offer = self._state.cluster.join(each.placement for each in staying.values())
            victims.append(
                Victim(tuple(staying.values()), offer, len(staying), sum(lost_by[job] for job in staying))
            )
        return victims


def _with_fit(victims: list[Victim], trial: Trial) -> tuple[list[Victim], Fit] | None:
    fit = trial.fit()
    return (victims, fit) if fit else None

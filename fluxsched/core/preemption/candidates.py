"""Who could give way to a waiting entry, and whether that would make room for it."""

from collections import Counter
from collections.abc import Container
from math import inf

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.gangs.gang import Gang, GangEntry, GangKey
from fluxsched.core.gangs.gangs import Gangs
from fluxsched.core.jobs.state import RunningJob, SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import QueueEntry
from fluxsched.core.preemption.pauses import Pauses
from fluxsched.core.preemption.victims import Trial, Victim, choose, cost_of, prune
from fluxsched.core.resources.free_index import FreeIndex

_CORES_PER_GPU = 16  # in weighing lost work


class Preemptible(Struct, gc=False):
    running_job: RunningJob
    preemptible_at: float
    cores: int
    gpus: int
    pausable: bool
    gang: GangKey | None


class Candidates:
    def __init__(self, state: SchedulerState, gangs: Gangs, pauses: Pauses) -> None:
        self._state, self._gangs, self._pauses = state, gangs, pauses
        self.all: dict[int, Preemptible] = {}
        self._totals: dict[int, tuple[int, int]] = {}  # cores and GPUs, by priority
        self._pausable = 0

    def add(self, running_job: RunningJob) -> float:
        """Returns when the job may first be preempted."""
        ask = running_job.ask
        if not ask or not ask.preemption or ask.preemption.after is None:
            return inf
        _, cores, gpus = self._state.cluster.totals(running_job.placement)
        pausable = ask.preemption.mode == "pause" and not ask.nested
        gang = (running_job.user, ask.gang.name) if ask.gang else None
        preemptible_at = running_job.start + ask.preemption.after
        self.all[running_job.id] = Preemptible(running_job, preemptible_at, cores, gpus, pausable, gang)
        self._count(self.all[running_job.id], 1)
        return preemptible_at

    def drop(self, job: int) -> None:
        if each := self.all.pop(job, None):
            self._count(each, -1)

    def _count(self, each: Preemptible, sign: int) -> None:
        cores, gpus = self._totals.pop(each.running_job.priority, (0, 0))
        if cores := cores + sign * each.cores:
            self._totals[each.running_job.priority] = (cores, gpus + sign * each.gpus)
        self._pausable += sign * each.pausable

    def could_make_room(self, entry: QueueEntry, nodes: BitMap) -> bool:
        """By counts alone, which spares most searches that would fail."""
        if self._pauses.paused or self._pauses.leaving:
            return True
        _, cores, gpus = self._state.timeline.view.most(nodes)
        lower = [totals for priority, totals in self._totals.items() if priority < entry.priority]
        size = entry.shape.size
        return (
            cores + sum(each[0] for each in lower) >= size.cores
            and gpus + sum(each[1] for each in lower) >= size.gpus
        )

    @property
    def lowest_priority(self) -> float:
        """A job that was paused by hand lends to anyone."""
        return (
            -1
            if any(each.by_hand for each in self._pauses.paused.values())
            else min(self._totals, default=inf)
        )

    def find(
        self, entry: QueueEntry, view: FreeIndex, allowed: BitMap, barred: Placement
    ) -> tuple[list[Victim], Fit] | None:
        """The victims that would make room now, and the fit. It changes `view`, and nothing else.

        `barred` is what others have been promised of the running jobs' resources.
        """
        now = self._state.now
        victims = self.ripe(entry, allowed, now)
        if all(victim.firm for victim in victims):
            return self._among(victims, entry, view, allowed, barred)
        found = self._among(victims, entry, view.copy(), allowed, barred)
        if found and not any(victim.firm for victim in found[0]):
            return found
        # Any members may be the ones above a minimum. The youngest did not do, so see which would.
        loose = self._among(self.ripe(entry, allowed, now, None), entry, view.copy(), allowed, barred)
        if loose is None:
            return found
        useful = {victim.jobs[0].id for victim in loose[0]}
        other = self._among(self.ripe(entry, allowed, now, useful), entry, view, allowed, barred)
        return other if other and (not found or cost_of(other[0]) < cost_of(found[0])) else found

    def _among(
        self, victims: list[Victim], entry: QueueEntry, view: FreeIndex, allowed: BitMap, barred: Placement
    ) -> tuple[list[Victim], Fit] | None:
        state, cluster, pauses = self._state, self._state.cluster, self._pauses
        trial = Trial(entry.shape, view, allowed)
        may_borrow = not (isinstance(entry, GangEntry) and entry.terms and entry.terms.floor)
        if not may_borrow:
            loans = cluster.join(loan for loans in state.borrowed.values() for loan in loans.values())
            barred = cluster.cover(barred, loans)
        for job in pauses.leaving | pauses.freeing:
            running_job = state.running[job]
            comes_back = job in pauses.leaving and pauses.leaving[job].deadline < inf
            if running_job.priority < entry.priority or not comes_back:
                trial.evict(self._victim((running_job,), False, barred))
        lending = []
        for job, paused in pauses.paused.items() if may_borrow else ():
            running_job = state.running[job]
            if (
                paused.state != "resuming"
                and (paused.by_hand or running_job.priority < entry.priority)
                and job not in state.borrowed
                and job not in pauses.freeing
            ):
                lending.append(self._victim((running_job,), True, barred))
                trial.evict(lending[-1])
        if may_borrow and (self._pausable or lending):
            gentle = [self._gently(victim, barred) for victim in victims if not self._is_paused(victim)]
            if (chosen := self._choose(trial, self._trimmed(gentle, barred))) is not None:
                return _with_fit(chosen, trial)
        for victim in lending:
            if any(victim.jobs[0] in other.jobs for other in victims):
                trial.spare(victim)
        if (chosen := self._choose(trial, self._trimmed(victims, barred))) is None:
            return None
        for at, victim in enumerate(chosen):
            if may_borrow and (gentler := self._gently(victim, barred)).lends:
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

    def gangs_allow(self, jobs: list[RunningJob], priority: int, time: float) -> bool:
        """Whether these could go at a later time, when some of their siblings will have ended."""
        gone = {running_job.id for running_job in jobs} | self._pauses.leaving.keys()
        gangs = {gang.key: gang for running_job in jobs if (gang := self._gangs.of(running_job))}
        for gang in gangs.values():
            staying = [
                each
                for job, each in gang.running.items()
                if job not in gone and self._state.planned_end(each) > time
            ]
            terms = (self.all.get(each.id) for each in staying)
            if not gang.suffices(staying) and not all(
                each and each.preemptible_at <= time and each.running_job.priority < priority
                for each in terms
            ):
                return False
        return True

    def _is_paused(self, victim: Victim) -> bool:
        return any(running_job.id in self._pauses.paused for running_job in victim.jobs)

    def _victim(
        self, jobs: tuple[RunningJob, ...], lends: bool, barred: Placement, firm: int = 0, lost: float = 0
    ) -> Victim:
        state, cluster = self._state, self._state.cluster
        offers = (
            self._pauses.lendable(running_job)
            if lends
            else cluster.minus(running_job.placement, state.lent(running_job.id))
            for running_job in jobs
        )
        return Victim(jobs, cluster.minus(cluster.join(offers), barred), firm, lost, lends)

    def _trimmed(self, victims: list[Victim], barred: Placement) -> list[Victim]:
        """`ripe` offers whole placements, which is right unless something is lent or promised."""
        if not barred and not self._state.borrowed:
            return victims
        return [
            each if each.lends else self._victim(each.jobs, False, barred, each.firm, each.lost)
            for each in victims
        ]

    def _gently(self, victim: Victim, barred: Placement) -> Victim:
        """The same jobs paused, if they all can be. Lent cores are never lent again."""
        if all(self.all[each.id].pausable and each.id not in self._state.borrowed for each in victim.jobs):
            return self._victim(victim.jobs, True, barred, victim.firm)
        return victim

    def ripe(
        self, entry: QueueEntry, allowed: BitMap, time: float, first: Container[int] | None = ()
    ) -> list[Victim]:
        """Members in `first` count as above their gang's minimum before the youngest do. None: all."""
        pauses = self._pauses
        everywhere = len(allowed) == len(self._state.cluster.ranks)
        busy = pauses.leaving.keys() | {
            job for job, each in pauses.paused.items() if each.state == "resuming"
        }
        victims = []
        members: dict[GangKey, dict[int, float]] = {}
        for job, each in self.all.items():
            running_job = each.running_job
            if (
                running_job.priority >= entry.priority
                or each.preemptible_at > time
                or running_job.ending
                or job in busy
            ):
                continue
            lost = (time - running_job.start) * (each.cores + _CORES_PER_GPU * each.gpus)
            if each.gang:
                members.setdefault(each.gang, {})[job] = lost
            elif everywhere or running_job.placement.touches(allowed):
                victims.append(Victim((running_job,), running_job.placement, 1, lost))
        nominee = entry.gang if isinstance(entry, GangEntry) else None
        for key, ripe in members.items():
            if key != nominee and entry.id not in self._gangs.all[key].waiting:
                victims += self._of_gang(self._gangs.all[key], ripe, allowed, first)
        return victims

    def _of_gang(
        self, gang: Gang, ripe: dict[int, float], allowed: BitMap, first: Container[int] | None
    ) -> list[Victim]:
        """Members above the minimum one by one, and the minimum as one, if all of the gang may go."""
        staying = {
            job: each
            for job, each in gang.running.items()
            if job not in self._pauses.leaving and not each.ending
        }
        by_role = Counter(each.ask.role for each in staying.values() if each.ask)
        by_role.subtract({role.name: role.min for role in gang.terms.roles})
        everyone = len(ripe) == len(staying)
        victims = []
        useful = [job for job in ripe if staying[job].placement.touches(allowed)]
        surplus, step = len(staying) - gang.terms.min, 0 if first is None else 1
        for job in sorted(useful, key=lambda job: (job not in (first or ()), ripe[job], -job)):
            running_job = staying[job]
            assert running_job.ask
            if surplus > 0 and by_role[running_job.ask.role] > 0:
                surplus -= step
                by_role[running_job.ask.role] -= step
                victims.append(Victim((staying.pop(job),), running_job.placement, 0, ripe[job]))
        if everyone and useful and staying:
            offer = self._state.cluster.join(each.placement for each in staying.values())
            victims.append(
                Victim(tuple(staying.values()), offer, len(staying), sum(ripe[job] for job in staying))
            )
        return victims


def _with_fit(victims: list[Victim], trial: Trial) -> tuple[list[Victim], Fit] | None:
    fit = trial.fit()
    return (victims, fit) if fit else None

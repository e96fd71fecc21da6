"""Who could give way to a waiting group, and whether that would make room for it."""

from collections import Counter
from collections.abc import Container
from math import inf

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.books import Books, Holding
from fluxsched.core.gang import Gang, GangGroup, GangKey
from fluxsched.core.gangs import Gangs
from fluxsched.core.lane import Group
from fluxsched.core.matcher import Fit
from fluxsched.core.pauses import Pauses
from fluxsched.core.placement import Placement
from fluxsched.core.victims import Trial, Victim, choose, cost_of, prune
from fluxsched.core.view import View

_CORES_PER_GPU = 16  # in weighing lost work


class Preemptible(Struct, gc=False):
    holding: Holding
    ripe_at: float
    cores: int
    gpus: int
    pausable: bool
    gang: GangKey | None


class Candidates:
    def __init__(self, books: Books, gangs: Gangs, pauses: Pauses) -> None:
        self._books, self._gangs, self._pauses = books, gangs, pauses
        self.all: dict[int, Preemptible] = {}
        self._totals: dict[int, tuple[int, int]] = {}  # cores and GPUs, by priority
        self._pausable = 0

    def add(self, holding: Holding) -> float:
        """Returns when the job may first be preempted."""
        ask = holding.ask
        if not ask or not ask.preemption or ask.preemption.after is None:
            return inf
        _, cores, gpus = self._books.machine.totals(holding.placement)
        pausable = ask.preemption.mode == "pause" and not ask.nested
        gang = (holding.user, ask.gang.name) if ask.gang else None
        ripe_at = holding.start + ask.preemption.after
        self.all[holding.id] = Preemptible(holding, ripe_at, cores, gpus, pausable, gang)
        self._count(self.all[holding.id], 1)
        return ripe_at

    def drop(self, job: int) -> None:
        if each := self.all.pop(job, None):
            self._count(each, -1)

    def _count(self, each: Preemptible, sign: int) -> None:
        cores, gpus = self._totals.pop(each.holding.priority, (0, 0))
        if cores := cores + sign * each.cores:
            self._totals[each.holding.priority] = (cores, gpus + sign * each.gpus)
        self._pausable += sign * each.pausable

    def could_make_room(self, group: Group, nodes: BitMap) -> bool:
        """By counts alone, which spares most searches that would fail."""
        if self._pauses.paused or self._pauses.leaving:
            return True
        _, cores, gpus = self._books.board.view.most(nodes)
        lower = [totals for priority, totals in self._totals.items() if priority < group.priority]
        size = group.shape.size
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
        self, group: Group, view: View, allowed: BitMap, barred: Placement
    ) -> tuple[list[Victim], Fit] | None:
        """The victims that would make room now, and the fit. It changes `view`, and nothing else.

        `barred` is what others have been promised of the running jobs' resources.
        """
        now = self._books.now
        victims = self.ripe(group, allowed, now)
        if all(victim.firm for victim in victims):
            return self._among(victims, group, view, allowed, barred)
        found = self._among(victims, group, view.copy(), allowed, barred)
        if found and not any(victim.firm for victim in found[0]):
            return found
        # Any members may be the ones above a minimum. The youngest did not do, so see which would.
        loose = self._among(self.ripe(group, allowed, now, None), group, view.copy(), allowed, barred)
        if loose is None:
            return found
        useful = {victim.jobs[0].id for victim in loose[0]}
        other = self._among(self.ripe(group, allowed, now, useful), group, view, allowed, barred)
        return other if other and (not found or cost_of(other[0]) < cost_of(found[0])) else found

    def _among(
        self, victims: list[Victim], group: Group, view: View, allowed: BitMap, barred: Placement
    ) -> tuple[list[Victim], Fit] | None:
        books, machine, pauses = self._books, self._books.machine, self._pauses
        trial = Trial(group.shape, view, allowed)
        may_borrow = not (isinstance(group, GangGroup) and group.terms and group.terms.floor)
        if not may_borrow:
            loans = machine.join(loan for loans in books.borrowed.values() for loan in loans.values())
            barred = machine.cover(barred, loans)
        for job in pauses.leaving | pauses.freeing:
            holding = books.running[job]
            comes_back = job in pauses.leaving and pauses.leaving[job].deadline < inf
            if holding.priority < group.priority or not comes_back:
                trial.evict(self._victim((holding,), False, barred))
        lending = []
        for job, paused in pauses.paused.items() if may_borrow else ():
            holding = books.running[job]
            if (
                paused.state != "resuming"
                and (paused.by_hand or holding.priority < group.priority)
                and job not in books.borrowed
                and job not in pauses.freeing
            ):
                lending.append(self._victim((holding,), True, barred))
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
        chosen = choose(trial, victims, self._books.settings.search_steps)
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

    def gangs_allow(self, jobs: list[Holding], priority: int, time: float) -> bool:
        """Whether these could go at a later time, when some of their siblings will have ended."""
        gone = {holding.id for holding in jobs} | self._pauses.leaving.keys()
        gangs = {gang.key: gang for holding in jobs if (gang := self._gangs.of(holding))}
        for gang in gangs.values():
            staying = [
                each
                for job, each in gang.running.items()
                if job not in gone and self._books.planned_end(each) > time
            ]
            terms = (self.all.get(each.id) for each in staying)
            if not gang.suffices(staying) and not all(
                each and each.ripe_at <= time and each.holding.priority < priority for each in terms
            ):
                return False
        return True

    def _is_paused(self, victim: Victim) -> bool:
        return any(holding.id in self._pauses.paused for holding in victim.jobs)

    def _victim(
        self, jobs: tuple[Holding, ...], lends: bool, barred: Placement, firm: int = 0, lost: float = 0
    ) -> Victim:
        books, machine = self._books, self._books.machine
        offers = (
            self._pauses.lendable(holding)
            if lends
            else machine.minus(holding.placement, books.lent(holding.id))
            for holding in jobs
        )
        return Victim(jobs, machine.minus(machine.join(offers), barred), firm, lost, lends)

    def _trimmed(self, victims: list[Victim], barred: Placement) -> list[Victim]:
        """`ripe` offers whole placements, which is right unless something is lent or promised."""
        if not barred and not self._books.borrowed:
            return victims
        return [
            each if each.lends else self._victim(each.jobs, False, barred, each.firm, each.lost)
            for each in victims
        ]

    def _gently(self, victim: Victim, barred: Placement) -> Victim:
        """The same jobs paused, if they all can be. Lent cores are never lent again."""
        if all(self.all[each.id].pausable and each.id not in self._books.borrowed for each in victim.jobs):
            return self._victim(victim.jobs, True, barred, victim.firm)
        return victim

    def ripe(
        self, group: Group, allowed: BitMap, time: float, first: Container[int] | None = ()
    ) -> list[Victim]:
        """Members in `first` count as above their gang's minimum before the youngest do. None: all."""
        pauses = self._pauses
        everywhere = len(allowed) == len(self._books.machine.ranks)
        busy = pauses.leaving.keys() | {
            job for job, each in pauses.paused.items() if each.state == "resuming"
        }
        victims = []
        members: dict[GangKey, dict[int, float]] = {}
        for job, each in self.all.items():
            holding = each.holding
            if holding.priority >= group.priority or each.ripe_at > time or holding.ending or job in busy:
                continue
            lost = (time - holding.start) * (each.cores + _CORES_PER_GPU * each.gpus)
            if each.gang:
                members.setdefault(each.gang, {})[job] = lost
            elif everywhere or holding.placement.touches(allowed):
                victims.append(Victim((holding,), holding.placement, 1, lost))
        claimant = group.gang if isinstance(group, GangGroup) else None
        for key, ripe in members.items():
            if key != claimant and group.id not in self._gangs.all[key].waiting:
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
            holding = staying[job]
            assert holding.ask
            if surplus > 0 and by_role[holding.ask.role] > 0:
                surplus -= step
                by_role[holding.ask.role] -= step
                victims.append(Victim((staying.pop(job),), holding.placement, 0, ripe[job]))
        if everyone and useful and staying:
            offer = self._books.machine.join(each.placement for each in staying.values())
            victims.append(
                Victim(tuple(staying.values()), offer, len(staying), sum(ripe[job] for job in staying))
            )
        return victims


def _with_fit(victims: list[Victim], trial: Trial) -> tuple[list[Victim], Fit] | None:
    fit = trial.fit()
    return (victims, fit) if fit else None

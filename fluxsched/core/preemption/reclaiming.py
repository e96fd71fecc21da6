"""The search for victims under accounts.

The plain search knows only room. It is given the jobs that could each go by themselves, and is run again
without those that turn out to be too many together, or to leave the entry over a limit or cap.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.accounts.footprint import Footprint
from fluxsched.core.accounts.ledger import Holding, Ledger
from fluxsched.core.accounts.narrowing import narrowings
from fluxsched.core.accounts.reclaim import Claim
from fluxsched.core.gangs.gangs import Gangs
from fluxsched.core.jobs.job import RunningJob
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.model.amounts import Totals
from fluxsched.core.model.job_state import LEAVING
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.teams import CORES
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.preemption.candidates import Candidates
from fluxsched.core.preemption.victims import Preemptible, Victim
from fluxsched.core.resources.free_index import FreeIndex

_CAREFUL_ROUNDS = 3  # after these, all that the accepted victims leave no room for is ruled out at once
_MOST_ROUNDS = 8
_MOST_SPARED = 32

Found = tuple[list[Victim], Fit]


class Reclaiming:
    """For one entry, at one moment. It only reads the state."""

    def __init__(
        self, state: SchedulerState, gangs: Gangs, candidates: Candidates, entry: QueueEntry
    ) -> None:
        assert entry.payer
        self._state, self._gangs, self._candidates, self._entry = state, gangs, candidates, entry
        self._payer = entry.payer
        self._ledger: Ledger = entry.payer.ledger
        self._demand = self._ledger.demand(entry.shape)

    def _holdings(self, jobs: Iterable[RunningJob]) -> list[Holding]:
        return [held for job in jobs if (held := self._ledger.holdings.get(job.owner))]

    def _claim(self, footprint: Footprint | None = None) -> Claim:
        claim = self._candidates.claim(self._entry, footprint)
        claim.count(self._holdings(self._state.jobs.leaving.values()), -1)
        return claim

    def allowed(self, jobs: Iterable[Preemptible], claim: Claim | None = None) -> list[Preemptible]:
        """Those that could each give way, now or once their time has come."""
        holdings, claim = self._ledger.holdings, claim or self._claim()
        return [
            each
            for each in jobs
            if (held := holdings.get(each.job.owner)) and claim.may_preempt([held], each.job.priority)
        ]

    def suspects(self) -> list[Preemptible]:
        """All that `allowed` could let through, found without asking any team."""
        candidates, entry = self._candidates, self._entry
        if not (candidates.claimants and entry.preempts and self._state.settings.preemption):
            return []
        borrowed = candidates.claimants.borrowed() if candidates.may_reclaim(entry) else []
        lower = candidates.all.values() if entry.priority > candidates.threshold else ()
        jobs = [*borrowed, *(each for each in lower if each.job.priority < entry.priority)]
        return list({each.job.id: each for each in jobs}.values())

    def _is_stopped(self, victim: Victim) -> bool:
        return any(job.id in self._state.jobs.stopped for job in victim.jobs)

    def _going(self, victim: Victim) -> Iterator[RunningJob]:
        """A gang's minimum takes its other members with it."""
        gang = self._gangs.of(victim.jobs[0]) if victim.firm else None
        return (job for job in (gang.running.values() if gang else victim.jobs) if job.state not in LEAVING)

    def refused(self, victims: Iterable[Victim], claim: Claim | None = None) -> list[Victim]:
        """Those that may not go beside the ones before them. The others are counted in `claim`."""
        claim, gone, refused = claim or self._claim(), set[int](), []
        for victim in victims:
            jobs = [job for job in self._going(victim) if job.id not in gone]
            holdings = self._holdings(jobs)
            if holdings and not claim.may_preempt(holdings, max(job.priority for job in jobs)):
                refused.append(victim)
            else:
                claim.count(holdings, -1)
                gone.update(job.id for job in jobs)
        return refused

    def _freed(self, victims: list[Victim]) -> Claim:
        """The gauges as they will be. A job that pauses gives up only its cores, and none by hand."""
        claim = self._claim()
        for job, lends in {
            job.id: (job, each.lends) for each in victims for job in self._going(each)
        }.values():
            for held in self._holdings([job]) if not (lends and job.by_hand) else ():
                cores = Footprint({CORES: held.footprint.amounts.get(CORES, 0)})
                claim.count([replace(held, footprint=cores) if lends else held], -1)
        return claim

    def _relief(self, pool: list[Preemptible], barred: Placement) -> list[Victim] | None:
        """The fewest of the account's own jobs that bring the entry under its limits and caps."""
        candidates, state = self._candidates, self._state
        if not (over := self._claim().over_bound(self._demand)):
            return []
        gauge, holdings = over[0], self._ledger.holdings
        excess = self._claim().left(gauge).plus(self._demand) - gauge.most
        own = [
            each for each in pool if any(g in holdings[each.job.owner].payer.account.on_chain for g in over)
        ]
        victims = [
            candidates.victim(each.jobs, False, barred, each.firm, each.lost)
            for each in candidates.preemptible(self._entry, state.cluster.ranks, state.now, (), own)
        ]
        if all(each.resource == CORES for each in over):
            victims = [
                each if self._is_stopped(each) else candidates.gently(each, barred) for each in victims
            ]

        def cost(victim: Victim) -> tuple[bool, float, float]:
            gives = sum(held.footprint.amounts.get(gauge.resource, 0) for held in self._holdings(victim.jobs))
            return victim.firm > 0, -min(gives, excess) / len(victim.jobs), victim.lost

        victims.sort(key=cost)
        refused = set(self.refused(victims))
        if self._freed(victims := [each for each in victims if each not in refused]).over_bound(self._demand):
            return None
        count = bisect_left(
            range(len(victims)),
            True,
            key=lambda count: not self._freed(victims[:count]).over_bound(self._demand),
        )
        chosen = victims[:count]
        for victim in reversed(victims[: min(count, _MOST_SPARED)]):
            if not self._freed(fewer := [each for each in chosen if each is not victim]).over_bound(
                self._demand
            ):
                chosen = fewer
        return chosen

    def _could_be_enough(self, pool: list[Preemptible], view: FreeIndex, allowed: BitMap) -> bool:
        """By counts alone."""
        jobs, size = self._state.jobs, self._entry.shape.size
        going = [*jobs.leaving.values(), *jobs.ending.values(), *jobs.stopped.values()]
        totals: list[Preemptible | Totals] = [
            *pool,
            *(self._state.cluster.totals(job.placement) for job in going),
        ]
        _, cores, gpus = view.most(allowed)
        return (
            cores + sum(each.cores for each in totals) >= size.cores
            and gpus + sum(each.gpus for each in totals) >= size.gpus
        )

    def find(self, view: FreeIndex, allowed: BitMap, barred: Placement) -> Found | None:
        """Other teams' borrowed work goes before the team's own jobs of lower priority."""
        now, holdings, team = self._state.now, self._ledger.holdings, self._payer.account.team
        if self._over_quota(self._demand):
            return None
        pool = self.allowed(each for each in self.suspects() if each.preemptible_at <= now)
        if (relief := self._relief(pool, barred)) is None:
            return None
        if not relief and not self._could_be_enough(pool, view, allowed):
            return None
        going = {job.id for victim in relief for job in victim.jobs}
        pool = [each for each in pool if each.job.id not in going]
        for victim in relief:
            if not self._is_stopped(victim):
                view.give(victim.offer)
        others = [each for each in pool if holdings[each.job.owner].payer.account.team is not team]
        others_first = 0 < len(others) < len(pool) and self._candidates.may_reclaim(self._entry)
        for among in [others, pool] if others_first else [pool]:
            found = self._find_among(among, relief, view, allowed, barred)
            if found and self._within_bounds(found):
                return found
            tally_of = self._freed(relief).left
            for nodes in narrowings(self._payer, self._entry.shape, allowed, view, tally_of) if found else ():
                found = self._find_among(among, relief, view, nodes, barred)
                if found and self._within_bounds(found):
                    return found
        return None

    def _find_among(
        self,
        among: list[Preemptible],
        relief: list[Victim],
        view: FreeIndex,
        allowed: BitMap,
        barred: Placement,
    ) -> Found | None:
        for rounds in range(1, _MOST_ROUNDS + 1):
            if not (found := self._candidates.find(self._entry, view.copy(), allowed, barred, among)):
                return None
            victims, claim = relief + found[0], self._claim()
            if not (refused := self.refused(victims, claim)):
                return victims, found[1]
            ruled_out = {victim.jobs[-1].id for victim in refused}
            among = [each for each in among if each.job.id not in ruled_out]
            if rounds >= _CAREFUL_ROUNDS:
                kept = {job.id for victim in victims for job in victim.jobs}
                rest = self.allowed((each for each in among if each.job.id not in kept), claim)
                if rounds == _MOST_ROUNDS - 1:
                    rest = self._all_at_once(rest, claim)
                among = [each for each in among if each.job.id in kept] + rest
        return None

    def _all_at_once(self, jobs: list[Preemptible], claim: Claim) -> list[Preemptible]:
        """Some that could all go together, the largest first, so that no choice among them is refused."""
        largest = sorted(jobs, key=lambda each: (-each.gpus, -each.cores, -each.job.start))
        alone = {Victim((each.job,), each.job.placement, 0, 0): each for each in largest}
        refused = set(self.refused(alone, claim))
        return [each for victim, each in alone.items() if victim not in refused]

    def _over_quota(self, footprint: Footprint) -> bool:
        """No victim helps a job that cannot be preempted to more of its quota."""
        payer = self._payer
        return any(not each.hard and each.bars(footprint, payer.firm) for each in payer.account.on_chain)

    def _within_bounds(self, found: Found) -> bool:
        """With what the fit really takes, which may be more than the least."""
        victims = found[0]
        footprint = self._ledger.footprint(self._state.cluster.join(found[1]))
        return not (
            self._over_quota(footprint)
            or self._freed(victims).over_bound(footprint)
            or self.refused(victims, self._claim(footprint))
        )

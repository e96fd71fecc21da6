"""Chooses whom to preempt: elastic members first, then the fewest jobs, then the least lost work.

A greedy pass finds a set that makes room, from which every needless victim is then dropped. Where the
candidates are few enough for the bound, smaller sets are tried exhaustively.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from math import comb, inf
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.gangs.gang import GangKey
from fluxsched.core.jobs.job import RunningJob
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.packing import capacity
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.placement import Placement
from fluxsched.core.resources.free_index import FreeIndex

_COUNTLESS = 2**60
SEARCH_STEPS = 60  # what one try costs for a shape of several needs, which has to be placed in full


class Preemptible(Struct, gc=False):
    job: RunningJob
    preemptible_at: float
    cores: int
    gpus: int
    pausable: bool
    gang: GangKey | None


class Victim(Struct, gc=False, eq=False):
    """Jobs that go together, and what their going gives."""

    jobs: tuple[RunningJob, ...]
    offer: Placement
    firm: int  # how many of the jobs are not elastic members above their gang's minimum
    lost: float
    lends: bool = False  # by a pause


def cost_of(victims: Sequence[Victim]) -> tuple[int, int, float]:
    return sum(v.firm for v in victims), sum(len(v.jobs) for v in victims), sum(v.lost for v in victims)


class Trial:
    """A scratch view with some victims gone. A single need's room is kept as a count, so `fits` is cheap."""

    def __init__(self, shape: Shape, view: FreeIndex, allowed: BitMap) -> None:
        allowed = shape.serviceable(allowed & shape.eligible if shape.only else allowed)
        self.shape, self.view, self.allowed = shape, view, allowed
        self._need = shape.only
        self._counting = (
            replace(self._need, count=_COUNTLESS) if self._need and not self._need.whole else None
        )
        self._cleared: BitMap | None = None
        self._room = capacity(self._counting, view, allowed) if self._counting else 0

    def _room_on(self, offer: Placement) -> int:
        need, view = self._counting, self.view
        assert need
        room = capacity(need, view, offer.whole & self.allowed) if offer.whole else 0
        for rank in offer.shares:
            if rank in self.allowed:
                room += view.room(rank, need.unit, need.per_node)
        return room

    def _change(self, change: Callable[[Placement], None], offer: Placement) -> None:
        if self._counting:
            self._room -= self._room_on(offer)
        change(offer)
        self._cleared = None
        if self._counting:
            self._room += self._room_on(offer)

    def evict(self, victim: Victim) -> None:
        self._change(self.view.give, victim.offer)

    def spare(self, victim: Victim) -> None:
        self._change(self.view.take, victim.offer)

    def fits(self) -> bool:
        if self._need is None:
            return self.fit() is not None
        room = self._room if self._counting else self.view.idle.intersection_cardinality(self.allowed)
        return room >= self._need.count

    def plainly_needs(self, victim: Victim) -> bool:
        """For whole nodes this is known without trying: the victim's nodes are more than can be spared."""
        if self._need is None or not self._need.whole:
            return False
        if self._cleared is None:
            self._cleared = self.view.idle & self.allowed
        offer, cleared = victim.offer, self._cleared
        nodes = sum(map(cleared.__contains__, offer.shares)) + offer.whole.intersection_cardinality(cleared)
        return nodes > len(cleared) - self._need.count

    def fit(self) -> Fit | None:
        return self.shape.attempt(self.view, self.allowed)


def choose(trial: Trial, candidates: list[Victim], steps: int) -> list[Victim] | None:
    """Leaves the trial with the chosen victims gone, or, where none help, as it was."""
    if trial.fits():
        return []
    best = _greedy(trial, _by_node(trial, candidates))
    if best is None or (trial.shape.size.whole and len(best) > 2 and len(candidates) > steps // 4):
        return best
    _restore(trial, best)
    affordable = trial.shape.only or len(candidates) <= steps
    if (
        affordable
        and not trial.shape.size.whole
        and (other := _greedy(trial, _by_size(trial, candidates))) is not None
    ):
        _restore(trial, other)
        best = min(best, other, key=cost_of)
    best = _improve(trial, candidates, best, steps // (4 if trial.shape.only else SEARCH_STEPS))
    for victim in best:
        trial.evict(victim)
    return prune(trial, best)


def _restore(trial: Trial, victims: Sequence[Victim]) -> None:
    for victim in victims:
        trial.spare(victim)


def enough(trial: Trial, ordered: list[Victim], may_stop: Callable[[int], bool] = lambda count: True) -> int:
    """Evicts the first victims until the trial fits, and returns how many. 0: it never does, and none is."""
    next_try = 1
    for count, victim in enumerate(ordered, 1):
        trial.evict(victim)
        if count == len(ordered) or (count >= next_try and may_stop(count)):
            if trial.fits():
                return count
            next_try = count + (1 if trial.shape.only else 1 + count // 8)
    _restore(trial, ordered)
    return 0


def _greedy(trial: Trial, ordered: list[Victim]) -> list[Victim] | None:
    count = enough(trial, ordered)
    return prune(trial, ordered[:count]) if count else None


def prune(trial: Trial, victims: list[Victim]) -> list[Victim]:
    """Spare each victim that is not needed, the least wanted first. Where a try is dear, it spares runs."""
    needed, end, run = [], len(victims), 1
    while end:
        tried = victims[max(0, end - run) : end]
        if not trial.plainly_needs(tried[0]):
            _restore(trial, tried)
            if trial.fits():
                end, run = end - len(tried), 1 if trial.shape.only else 2 * run
                continue
            for victim in tried:
                trial.evict(victim)
        if len(tried) == 1:
            needed.append(tried[0])
            end -= 1
        run = max(1, len(tried) // 2)
    return needed[::-1]


def _improve(trial: Trial, candidates: list[Victim], best: list[Victim], steps: int) -> list[Victim]:
    cost = cost_of(best)
    if len(candidates) > steps:
        if len(best) > 2:
            return best
        candidates = sorted(candidates, key=lambda victim: (victim.firm, len(victim.jobs), victim.lost))[
            :steps
        ]
    for size in range(1, len(candidates) + 1):
        if (steps := steps - comb(len(candidates), size)) < 0:
            break
        for victims in combinations(candidates, size):
            if cost_of(victims) < cost:
                for victim in victims:
                    trial.evict(victim)
                if trial.fits():
                    best, cost = list(victims), cost_of(victims)
                _restore(trial, victims)
    return best


def _by_size(trial: Trial, candidates: list[Victim]) -> list[Victim]:
    """Those that give the most for each job first."""
    wanted, amounts = trial.shape.size.amounts, trial.view.cluster.amounts
    figure = attrgetter("milligpus" if wanted.milligpus else "millicores")
    return sorted(
        candidates,
        key=lambda v: (v.firm > 0, -min(figure(amounts(v.offer)), figure(wanted)) / len(v.jobs), v.lost),
    )


class _Clearing(Struct, gc=False):
    """What it takes to clear one node. A job on several nodes counts towards each in part."""

    tier: int  # 0: only elastic members; 2: clearing it would not help
    jobs: float
    lost: float
    cores: int
    victims: list[Victim]


def _by_node(trial: Trial, candidates: list[Victim]) -> list[Victim]:
    """Those on the nodes that are cheapest to clear first, so that a node's victims go together."""
    size, view = trial.shape.size, trial.view
    wanted = max(1, size.whole - view.idle.intersection_cardinality(trial.allowed)) if size.whole else inf
    units: list[_Clearing] = []
    nodes: dict[int, _Clearing] = {}
    for victim in candidates:
        whole, shares = victim.offer.whole, victim.offer.shares
        spread = len(shares) + (whole.intersection_cardinality(trial.allowed) if whole else 0) or 1
        jobs, lost = len(victim.jobs) / (spread if spread < wanted else wanted), victim.lost / spread
        if whole or not shares:
            units.append(_Clearing(victim.firm > 0, jobs, lost, 0, [victim]))
        for rank in shares:
            if (node := nodes.get(rank)) is None:
                node = nodes[rank] = _Clearing(0, 0, 0, view.free_cores(rank), [])
            if victim.firm:
                node.tier = 1
            node.jobs += jobs
            node.lost += lost
            node.cores += victim.offer.cores_on(rank)
            node.victims.append(victim)
    for rank, node in nodes.items():
        if node.cores < size.node_cores or rank not in trial.allowed:
            node.tier = 2
    ordered = sorted([*units, *nodes.values()], key=attrgetter("tier", "jobs", "lost"))
    return list(dict.fromkeys([victim for each in ordered for victim in each.victims]))

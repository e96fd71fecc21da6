"""The one matcher, with three answers: placements, "does not fit", or "unknown"."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum
from itertools import combinations, islice

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.matching.drawing import place_drawing
from fluxsched.core.matching.need import (
    AnyNeed,
    CountNeed,
    GroupedNeed,
    Need,
    leaves,
    pooled_of,
    size_of,
    units_on,
)
from fluxsched.core.matching.packing import place
from fluxsched.core.matching.search import Budget, OutOfSteps, search
from fluxsched.core.model.parts import Piece, Wanted
from fluxsched.core.model.placement import Placement, only_pooled
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.topology_level import TopologyLevel

_MOST_GROUPS = 16
_MOST_DRAWS = 4096


class Misfit(Enum):
    NO = "does not fit"
    UNKNOWN = "the search reached its bound"


Fit = list[Placement]
Answer = Fit | Misfit


def match(
    needs: Sequence[AnyNeed],
    view: FreeIndex,
    allowed: BitMap,
    budget: Budget,
    within: TopologyLevel | None = None,
) -> Answer:
    """A placement for each need, all at once, `within` one group if given. The view is left as it was."""
    if within:
        if _short_of_pooled(needs, view):
            return Misfit.NO
        fits = _in_groups(needs, within, 1, view, allowed, budget)
        return fits if isinstance(fits, Misfit) else fits[0]
    answer = _anywhere(needs, view, allowed, budget)
    if (
        len(needs) > 1 + isinstance(needs[-1], CountNeed)
        and not isinstance(answer, Misfit)
        and not any(need.spread for need, _ in leaves(needs))
    ):
        ranks = view.cluster.join(answer).ranks if view.cluster.levels else BitMap()
        for level in view.cluster.levels:
            if len(level.touched(ranks)) == 1:
                break
            if not isinstance(
                fits := _in_groups(needs, level, 1, view, allowed, budget, _MOST_GROUPS), Misfit
            ):
                return fits[0]
    return answer


def _one(need: AnyNeed, view: FreeIndex, allowed: BitMap, budget: Budget) -> Placement | Misfit:
    if isinstance(need, Need):
        return (place_drawing if need.drawn else place)(need, view, allowed & need.eligible) or Misfit.NO
    if isinstance(need, CountNeed):
        pooled, units = view.draw(need.wanted, None, 1)
        return only_pooled(pooled) if units else Misfit.NO
    fits = _in_groups(need.needs, need.level, need.count, view, allowed, budget)
    return fits if isinstance(fits, Misfit) else view.cluster.join(each for fit in fits for each in fit)


def _short_of_pooled(needs: Sequence[AnyNeed], view: FreeIndex) -> bool:
    wanted: Counter[str] = Counter()
    for name, amount in pooled_of(needs) if view.cluster.pools.level_of else ():
        wanted[name] += amount
    return any(amount > view.free_in_pools(name) for name, amount in wanted.items())


def _hardest_first(need: AnyNeed) -> tuple[int, ...]:
    if not isinstance(need, Need):
        return (-2,) if isinstance(need, CountNeed) else (-1,)
    unit = need.unit
    return (
        need.roomy,
        len(need.eligible),
        not need.whole,
        not unit.structured,
        -unit.gpus * need.gpu_share,
        -unit.thousandths_of_cores,
        -unit.memory,
    )


def _anywhere(needs: Sequence[AnyNeed], view: FreeIndex, allowed: BitMap, budget: Budget) -> Answer:
    if len(needs) == 1:
        only = _one(needs[0], view, allowed, budget)
        return only if isinstance(only, Misfit) else [only]
    if _short_of_pooled(needs, view):
        return Misfit.NO
    order = sorted(range(len(needs)), key=lambda index: _hardest_first(needs[index]))
    placed: dict[int, Placement] = {}
    for index in order:
        if isinstance(placement := _one(needs[index], view, allowed, budget), Misfit):
            break
        view.take(placement)
        placed[index] = placement
    for placement in placed.values():
        view.give(placement)
    if len(placed) < len(needs):
        untried = dict.fromkeys(needs[index] for index in order[len(placed) :])
        if _greed_is_exact(needs) or any(_one(need, view, allowed, budget) is Misfit.NO for need in untried):
            return Misfit.NO
        if isinstance(found := _exactly([needs[index] for index in order], view, allowed, budget), Misfit):
            return found
        placed = dict(zip(order, found, strict=True))
    return [placed[index] for index in range(len(needs))]


def _greed_is_exact(needs: Sequence[AnyNeed]) -> bool:
    """Whether they are copies of one need that no order or choice could place more often."""
    need, *others = dict.fromkeys(each for each in needs if not isinstance(each, CountNeed))
    if others or not isinstance(need, Need):
        return False
    unit = need.unit
    several_ids = (unit.shares_gpus and unit.gpus > 1) or (unit.core_share and unit.cores > 1)
    return (need.whole and not need.drawn) or (need.count == 1 and not (unit.structured or several_ids))


def _exactly(needs: Sequence[AnyNeed], view: FreeIndex, allowed: BitMap, budget: Budget) -> Answer:
    size, cluster = size_of(needs), view.cluster
    free = view.available(Placement(allowed, {}))
    has, wanted = cluster.amounts(free), size.amounts
    if size.whole > len(free.whole):
        return Misfit.NO
    if not size.whole and (wanted.millicores > has.millicores or wanted.milligpus > has.milligpus):
        return Misfit.NO
    if size.cores > (totals := cluster.totals(free)).cores or size.gpus > totals.gpus:
        return Misfit.NO
    misfit = Misfit.NO
    try:
        for sited in _sitings(needs, allowed):
            budget.spend(len(sited))
            plain = [need for _, need in sited]
            if found := search(plain, view, allowed, budget):
                if fit := _with_pooled(needs, sited, found, view):
                    return fit
                misfit = Misfit.UNKNOWN
            # Named domains are cut greedily, so only a failure without them is a proof.
            elif any(need.unit.structured for need in plain) and search(
                [*map(_relaxed, plain)], view, allowed, budget
            ):
                misfit = Misfit.UNKNOWN
    except OutOfSteps:
        return Misfit.UNKNOWN
    return misfit


def _with_pooled(
    needs: Sequence[AnyNeed], sited: list[tuple[int, Need]], found: Fit, view: FreeIndex
) -> Fit | None:
    """The search knows only nodes, so what the needs draw from pools is added to what it found."""
    parts: list[list[Placement]] = [[] for _ in needs]
    draws: list[tuple[int, Wanted, int | None]] = []
    for (at, need), placement in zip(sited, found, strict=True):
        parts[at].append(placement)
        if need.drawers > _MOST_DRAWS:
            return None
        if need.drawn:
            ranks = (rank for rank, units in units_on(need, placement, view.cluster) for _ in range(units))
            draws += [(at, need.drawn, rank) for rank in islice(ranks, need.drawers)]
    for at, each in enumerate(needs):
        inner = each.needs * each.count if isinstance(each, GroupedNeed) else [each]
        draws += [(at, need.wanted, None) for need in inner if isinstance(need, CountNeed)]
    taken = []
    for at, wanted, rank in draws:
        pooled, units = view.draw(wanted, rank, 1)
        if not units:
            break
        view.take(placement := only_pooled(pooled))
        taken.append(placement)
        parts[at].append(placement)
    for placement in taken:
        view.give(placement)
    return [view.cluster.join(each) for each in parts] if len(taken) == len(draws) else None


def _relaxed(need: Need) -> Need:
    if need.whole or not need.unit.structured:
        return need
    cores, gpus, _ = need.least
    unit = replace(need.unit, pieces=(Piece(1, cores, gpus),), cores=cores, gpus=gpus, structured=False)
    return replace(need, unit=unit)


def _sitings(needs: Sequence[AnyNeed], allowed: BitMap) -> Iterator[list[tuple[int, Need]]]:
    """Plain needs, each with the index of the need that it came from, for every choice of groups."""
    plain = [(at, need) for at, need in enumerate(needs) if isinstance(need, Need)]
    grouped = [(at, need) for at, need in enumerate(needs) if isinstance(need, GroupedNeed)]
    if len(grouped) > _MOST_GROUPS:
        raise OutOfSteps

    def choose(
        rest: list[tuple[int, GroupedNeed]], sited: list[tuple[int, Need]]
    ) -> Iterator[list[tuple[int, Need]]]:
        if not rest:
            yield sited
            return
        (at, need), level = rest[0], rest[0][1].level
        inner = [each for each in need.needs if isinstance(each, Need)]
        if any(isinstance(each, GroupedNeed) for each in need.needs):
            raise OutOfSteps
        for groups in combinations(level.touched(allowed & level.grouped & need.eligible), need.count):
            confined = [
                (at, replace(each, eligible=each.eligible & level.ranks[group]))
                for group in groups
                for each in inner
            ]
            yield from choose(rest[1:], sited + confined)

    return choose(grouped, plain)


def _in_groups(
    needs: Sequence[AnyNeed],
    level: TopologyLevel,
    count: int,
    view: FreeIndex,
    allowed: BitMap,
    budget: Budget,
    tries: int = -1,
) -> list[Fit] | Misfit:
    """The needs, once in each of `count` groups; the tightest groups first."""
    size, cluster = size_of(needs), view.cluster
    allowed = allowed & level.grouped
    rooms = []
    for index in level.touched(allowed & view.idle | allowed & view.open):
        group = allowed & level.ranks[index]
        idle = view.idle.intersection_cardinality(group)
        nodes = idle + view.open.intersection_cardinality(group)
        if (
            idle >= size.whole
            and nodes * cluster.most_cores >= size.cores
            and nodes * cluster.most_gpus >= size.gpus
        ):
            rooms.append((idle * cluster.most_cores < size.cores and tries > 0, idle, index, group))
    rooms.sort(key=lambda room: room[:3])
    fits = []
    misfit = Misfit.NO
    drawn: list[Placement] = []  # groups may share a pool
    for *_, group in rooms if tries < 0 else rooms[:tries]:
        if not isinstance(answer := _anywhere(needs, view, group, budget), Misfit):
            fits.append(answer)
            if len(fits) == count:
                break
            for placement in (each for each in answer if each.pooled):
                drawn.append(only_pooled(placement.pooled))
                view.take(drawn[-1])
        elif answer is Misfit.UNKNOWN:
            misfit = answer
    for placement in drawn:
        view.give(placement)
    return fits if len(fits) == count else misfit

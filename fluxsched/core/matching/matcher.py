"""The one matcher, with three answers: placements, "does not fit", or "unknown"."""

from collections.abc import Iterator, Sequence
from enum import Enum
from itertools import combinations

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.matching.need import AnyNeed, GroupedNeed, Need, leaves, size_of
from fluxsched.core.matching.packing import place
from fluxsched.core.matching.search import Budget, OutOfSteps, search
from fluxsched.core.model.parts import plain_unit
from fluxsched.core.model.placement import Placement
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.topology_level import TopologyLevel

_MOST_GROUPS = 16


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
        fits = _in_groups(needs, within, 1, view, allowed, budget)
        return fits if isinstance(fits, Misfit) else fits[0]
    answer = _anywhere(needs, view, allowed, budget)
    if (
        len(needs) > 1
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
        return place(need, view, allowed & need.eligible) or Misfit.NO
    fits = _in_groups(need.needs, need.level, need.count, view, allowed, budget)
    return fits if isinstance(fits, Misfit) else view.cluster.join(each for fit in fits for each in fit)


def _hardest_first(need: AnyNeed) -> tuple[int, ...]:
    if isinstance(need, GroupedNeed):
        return (-1,)
    unit = need.unit
    return (
        need.roomy,
        len(need.eligible),
        not need.whole,
        not unit.structured,
        -unit.gpus,
        -unit.cores,
        -unit.memory,
    )


def _anywhere(needs: Sequence[AnyNeed], view: FreeIndex, allowed: BitMap, budget: Budget) -> Answer:
    if len(needs) == 1:
        only = _one(needs[0], view, allowed, budget)
        return only if isinstance(only, Misfit) else [only]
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
        untried = [needs[index] for index in order[len(placed) :]]
        if any(_one(need, view, allowed, budget) is Misfit.NO for need in untried):
            return Misfit.NO
        if isinstance(found := _exactly([needs[index] for index in order], view, allowed, budget), Misfit):
            return found
        placed = dict(zip(order, found, strict=True))
    return [placed[index] for index in range(len(needs))]


def _exactly(needs: Sequence[AnyNeed], view: FreeIndex, allowed: BitMap, budget: Budget) -> Answer:
    size = size_of(needs)
    nodes, cores, gpus = view.cluster.totals(view.available(Placement(allowed, {})))
    if size.whole > nodes or size.cores > cores or size.gpus > gpus:
        return Misfit.NO
    misfit = Misfit.NO
    try:
        for sited in _sitings(needs, allowed):
            budget.spend(len(sited))
            plain = [need for _, need in sited]
            if found := search(plain, view, allowed, budget):
                parts: list[list[Placement]] = [[] for _ in needs]
                for (at, _), placement in zip(sited, found, strict=True):
                    parts[at].append(placement)
                return [view.cluster.join(each) for each in parts]
            # Named domains are cut greedily, so only a failure without them is a proof.
            if any(need.unit.structured for need in plain) and search(
                [*map(_relaxed, plain)], view, allowed, budget
            ):
                misfit = Misfit.UNKNOWN
    except OutOfSteps:
        return Misfit.UNKNOWN
    return misfit


def _relaxed(need: Need) -> Need:
    return need if need.whole else replace(need, unit=plain_unit(*need.least))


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
        if len(inner) < len(need.needs):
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
    for *_, group in rooms if tries < 0 else rooms[:tries]:
        if not isinstance(answer := _anywhere(needs, view, group, budget), Misfit):
            fits.append(answer)
            if len(fits) == count:
                return fits
        elif answer is Misfit.UNKNOWN:
            misfit = answer
    return misfit

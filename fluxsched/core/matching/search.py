"""The exact, bounded search for unlike needs that best fit could not place together.

Nodes that look the same to every need form a class. The search gives the nodes of each class
patterns (how many units of each need), so it never tries two placements that differ only by name.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice, product
from operator import le, mul

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.matching.need import Need
from fluxsched.core.model.placement import NO_SHARE, NodeShare, Parts, Placement
from fluxsched.core.resources.arithmetic import subtract, thousandths, without
from fluxsched.core.resources.cluster import union
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.gpu_links import lowest
from fluxsched.core.resources.node_type import NodeType
from fluxsched.formats.idset import bits
from fluxsched.formats.share import WHOLE

UNBOUNDED = 2**62
_MOST_CHOICES = 256

Counts = tuple[int, ...]
_State = tuple[int, int, int, Counts]  # class, pattern, nodes left in the class, units still to place


class OutOfSteps(Exception):
    pass


class Budget:
    """Bounds count steps, never time, so that a replay decides alike."""

    __slots__ = ("steps",)

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def spend(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise OutOfSteps


class _Class(Struct):
    ranks: BitMap
    patterns: list[Counts]
    most: Counts  # on one node: units of each need, then thousandths of cores and of GPUs


class _Node(Struct):
    """What one node of a class has to give."""

    type: NodeType
    usable: NodeShare
    idle: bool


def search(needs: Sequence[Need], view: FreeIndex, allowed: BitMap, budget: Budget) -> list[Placement] | None:
    """A placement for each need, or None where there is none. Raises OutOfSteps."""
    classes = _classes(needs, view, allowed, budget)
    each_cores = [need.unit.thousandths_of_cores for need in needs]
    each_gpus = [
        need.unit.gpus * need.gpu_share * (not need.whole or not need.unit.shares_gpus) for need in needs
    ]
    if not classes:
        return None
    later = [(0,) * (len(needs) + 2)]  # what the classes after each can hold in all
    for each in reversed(classes[1:]):
        later.append(
            tuple(rest + len(each.ranks) * most for rest, most in zip(later[-1], each.most, strict=True))
        )
    later.reverse()

    def moves(state: _State) -> Iterator[tuple[int, _State]]:
        at, index, nodes, left = state
        here = classes[at]
        cores = sum(map(mul, left, each_cores))
        gpus = sum(map(mul, left, each_gpus))
        room = zip((*left, cores, gpus), here.most, later[at], strict=True)
        if any(wanted > nodes * most + rest for wanted, most, rest in room):
            return
        pattern = here.patterns[index]
        last = index + 1 == len(here.patterns)
        useful = min(nodes, max(-(-count // each) for count, each in zip(left, pattern, strict=True) if each))
        for used in (useful,) if last else range(useful, -1, -1):
            rest = tuple(max(0, count - used * each) for count, each in zip(left, pattern, strict=True))
            if not any(rest) or (not last and used < nodes):
                yield used, (at, index + 1, nodes - used, rest)
            elif at + 1 < len(classes):
                yield used, (at + 1, 0, len(classes[at + 1].ranks), rest)

    start = (0, 0, len(classes[0].ranks), tuple(need.count for need in needs))
    stack = [(start, moves(start))]
    path: list[tuple[int, int, int]] = []
    seen = {start}
    while stack:
        budget.spend(1 + len(needs) // 8)
        state, untried = stack[-1]
        del path[len(stack) - 1 :]
        if (move := next(untried, None)) is None:
            stack.pop()
            continue
        used, following = move
        path.append((state[0], state[1], used))
        if not any(following[3]):
            return _realize(needs, view, classes, path, budget)
        if following not in seen:
            seen.add(following)
            stack.append((following, moves(following)))
    return None


def _classes(needs: Sequence[Need], view: FreeIndex, allowed: BitMap, budget: Budget) -> list[_Class]:
    cluster = view.cluster
    plain = all(need.unit.plain for need in needs)
    exact = not plain or any(need.unit.structured for need in needs)
    impaired = view.idle & allowed & view.drains.ranks
    begun = (
        view.tightest(min(need.unit.cores for need in needs), 0, allowed)
        if plain
        else _holding(needs, view, allowed)
    )
    alike: dict[tuple[object, ...], tuple[_Node, BitMap]] = {}
    for rank in chain(begun, impaired):
        budget.spend()
        node = _Node(cluster.type_of[rank], free := view.usable(rank), rank in impaired)
        by_ids = exact or node.idle
        key = (
            (node.type, free, node.idle)
            if by_ids
            else (free.cores.bit_count(), free.gpus.bit_count(), free.memory)
        )
        alike.setdefault(key, (node, BitMap()))[1].add(rank)
    idle = (view.idle & allowed) - impaired
    groups = [
        *alike.values(),
        *((_Node(each, each.full, True), part) for each in cluster.node_types if (part := idle & each.ranks)),
    ]
    for need in needs:
        budget.spend(len(groups))
        halves = ((node, (ranks & need.eligible, ranks - need.eligible)) for node, ranks in groups)
        groups = [(node, half) for node, pair in halves for half in pair if half]
    classes = []
    for node, ranks in groups:
        if patterns := _patterns(needs, node, ranks.min(), budget):
            free = without(node.usable, NO_SHARE)
            has = thousandths(free.cores, free.core_parts), thousandths(free.gpus, free.gpu_parts)
            classes.append(_Class(ranks, patterns, (*map(max, zip(*patterns, strict=True)), *has)))
    return classes


def _holding(needs: Sequence[Need], view: FreeIndex, allowed: BitMap) -> BitMap:
    begun = view.open & allowed
    return union(
        view.thresholds.holding(unit, 1, begun) for unit in dict.fromkeys(need.unit for need in needs)
    )


def _choices(mask: int, parts: Parts, count: int, by_id: bool) -> Iterator[tuple[int, Parts]]:
    """Each way to pick `count` ids, as what is free of them. Ids with as much free count as alike."""
    free = [
        *((id, WHOLE) for id in bits(mask if by_id else lowest(mask, min(count, mask.bit_count())))),
        *parts,
    ]
    seen = set()
    for tried, chosen in enumerate(combinations(free, count)):
        if tried > _MOST_CHOICES:
            raise OutOfSteps
        if (key := chosen if by_id else tuple(sorted(amount for _, amount in chosen))) not in seen:
            seen.add(key)
            whole = sum(1 << id for id, amount in chosen if amount == WHOLE)
            yield whole, tuple(part for part in chosen if part[1] != WHOLE)


def _cuts(node: _Node, free: NodeShare, need: Need, units: int, by_id: bool) -> Iterator[NodeShare]:
    """What the units could take of a node. There is a choice where they take shares, or only some GPUs do."""
    unit = need.unit
    if need.whole or not units:
        yield free if units else NO_SHARE
        return
    cores, gpus = [(free.cores, free.core_parts)], [(free.gpus, free.gpu_parts)]
    if unit.core_share and not unit.structured:
        cores = list(_choices(free.cores, free.core_parts, units * unit.cores, False))
    if (unit.shares_gpus or (by_id and unit.gpus)) and not unit.structured:
        gpus = list(_choices(free.gpus, free.gpu_parts, units * unit.gpus, by_id))
    found = False
    for (core_mask, core_parts), (gpu_mask, gpu_parts) in product(cores, gpus):
        offered = NodeShare(core_mask, gpu_mask, free.memory, core_parts, gpu_parts, free.counts)
        share, done = node.type.cut(free if unit.alone else offered, unit, units)
        if done == units:
            found = True
            yield share
    if not found:
        raise OutOfSteps  # named domains were cut in an unlucky order, which proves nothing


def _room(node: _Node, need: Need, left: NodeShare, placed: int = 0) -> int:
    if need.whole:
        return node.idle and left == node.usable and node.type.capacity(left, need.unit, 1)
    return node.type.capacity(left, need.unit, min(need.count, need.per_node) - placed)


def _gpus_differ(needs: Sequence[Need]) -> bool:
    return any(need.unit.gpu_filter or need.unit.gpu_memory for need in needs)


def _patterns(needs: Sequence[Need], node: _Node, rank: int, budget: Budget) -> list[Counts]:
    """The ways to fill one node so that no further unit fits."""

    def room(need: Need, left: NodeShare, placed: int = 0) -> int:
        return _room(node, need, left, placed) if rank in need.eligible else 0

    by_id = _gpus_differ(needs)
    fillings: dict[tuple[Counts, NodeShare], None] = {((), node.usable): None}
    for index, need in enumerate(needs, 1):
        longer: dict[tuple[Counts, NodeShare], None] = {}
        for counts, left in fillings:
            most = room(need, left)
            for units in (most,) if index == len(needs) else range(most, -1, -1):
                for share in _cuts(node, left, need, units, by_id):
                    budget.spend()
                    longer[(*counts, units), subtract(left, share)] = None
        fillings = longer
    if any(need.unit.core_share or need.unit.shares_gpus for need in needs):
        # What is left may hold a further unit only on ids that its job has already.
        every = list(dict.fromkeys(counts for counts, _ in fillings if any(counts)))
        budget.spend(len(every) ** 2 // 64)
        return [
            each for each in every if not any(other != each and all(map(le, each, other)) for other in every)
        ]
    full = (
        counts
        for counts, left in fillings
        if any(counts)
        and not any(room(need, left, placed) for need, placed in zip(needs, counts, strict=True))
    )
    return list(dict.fromkeys(full))


def _fill(node: _Node, needs: Sequence[Need], counts: Sequence[int], budget: Budget) -> list[NodeShare]:
    """The share of each need, for counts that a pattern allows."""
    by_id = _gpus_differ(needs)
    fillings: dict[NodeShare, list[NodeShare]] = {node.usable: []}  # by what they leave
    for need, units in zip(needs, counts, strict=True):
        budget.spend(len(fillings) - 1)
        fillings = {
            subtract(left, share): [*shares, share]
            for left, shares in fillings.items()
            if not units or _room(node, need, left) >= units
            for share in _cuts(node, left, need, units, by_id)
        }
        if not fillings:
            raise OutOfSteps
    return next(iter(fillings.values()))


def _realize(
    needs: Sequence[Need],
    view: FreeIndex,
    classes: list[_Class],
    path: list[tuple[int, int, int]],
    budget: Budget,
) -> list[Placement]:
    left = [need.count for need in needs]
    placements = [Placement(BitMap(), {}) for _ in needs]
    unused = [iter(each.ranks) for each in classes]
    for at, index, nodes in path:
        for rank in islice(unused[at], nodes):
            node = _Node(view.cluster.type_of[rank], view.usable(rank), rank in view.idle)
            counts = list(map(min, classes[at].patterns[index], left))
            for which, share in enumerate(_fill(node, needs, counts, budget)):
                left[which] -= counts[which]
                if share == node.type.full and (needs[which].whole or needs[which].unit.alone):
                    placements[which].whole.add(rank)
                elif counts[which]:
                    placements[which].shares[rank] = share
    return placements

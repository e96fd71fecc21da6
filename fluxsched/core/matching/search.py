"""The exact, bounded search for unlike needs that best fit could not place together.

Nodes that look the same to every need form a class. The search gives the nodes of each class
patterns (how many units of each need), so it never tries two placements that differ only by name.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.matching.need import Need
from fluxsched.core.model.placement import NodeShare, Placement
from fluxsched.core.resources.cluster import NO_SHARE
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.node_type import NodeType

UNBOUNDED = 2**62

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
    most: Counts  # on one node: units of each need, then cores and GPUs


def search(needs: Sequence[Need], view: FreeIndex, allowed: BitMap, budget: Budget) -> list[Placement] | None:
    """A placement for each need, or None where there is none. Raises OutOfSteps."""
    classes = _classes(needs, view, allowed, budget)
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
        cores = sum(count * need.unit.cores for count, need in zip(left, needs, strict=True))
        gpus = sum(count * need.unit.gpus for count, need in zip(left, needs, strict=True))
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
            return _realize(needs, view, classes, path)
        if following not in seen:
            seen.add(following)
            stack.append((following, moves(following)))
    return None


def _classes(needs: Sequence[Need], view: FreeIndex, allowed: BitMap, budget: Budget) -> list[_Class]:
    cluster = view.cluster
    exact = any(need.unit.structured for need in needs)
    alike: dict[tuple[int, ...], tuple[NodeType, NodeShare, BitMap]] = {}
    for rank in view.tightest(min(need.unit.cores for need in needs), 0, allowed):
        budget.spend()
        node_type, free = cluster.type_of[rank], view.partial[rank]
        key = (node_type.ranks.min(), *free) if exact else (free[0].bit_count(), free[1].bit_count(), free[2])
        alike.setdefault(key, (node_type, free, BitMap()))[2].add(rank)
    idle = view.idle & allowed
    groups = [
        *alike.values(),
        *(
            (node_type, node_type.full, part)
            for node_type in cluster.node_types
            if (part := idle & node_type.ranks)
        ),
    ]
    for need in needs:
        budget.spend(len(groups))
        halves = (
            (node_type, free, (ranks & need.eligible, ranks - need.eligible))
            for node_type, free, ranks in groups
        )
        groups = [(node_type, free, half) for node_type, free, pair in halves for half in pair if half]
    classes = []
    for node_type, free, ranks in groups:
        if patterns := _patterns(needs, node_type, free, ranks.min(), budget):
            most = (*map(max, zip(*patterns, strict=True)), free[0].bit_count(), free[1].bit_count())
            classes.append(_Class(ranks, patterns, most))
    return classes


def _cut(node_type: NodeType, free: NodeShare, need: Need, units: int) -> tuple[NodeShare, NodeShare]:
    """What the units take of a node, and what is left of it."""
    if need.whole:
        return free, NO_SHARE
    cores, gpus, done = node_type.carve(free, need.unit, units)
    if done < units:
        raise OutOfSteps  # named domains were cut in an unlucky order, which proves nothing
    memory = units * need.unit.memory
    return (cores, gpus, memory), (free[0] ^ cores, free[1] ^ gpus, free[2] - memory)


def _patterns(
    needs: Sequence[Need], node_type: NodeType, free: NodeShare, rank: int, budget: Budget
) -> list[Counts]:
    """The ways to fill one node so that no further unit fits."""

    def room(need: Need, left: NodeShare, placed: int = 0) -> int:
        if rank not in need.eligible:
            return 0
        return (
            left == node_type.full
            if need.whole
            else node_type.capacity(left, need.unit, min(need.count, need.per_node) - placed)
        )

    fillings: list[tuple[Counts, NodeShare]] = [((), free)]
    for index, need in enumerate(needs, 1):
        longer = []
        for counts, left in fillings:
            most = room(need, left)
            for units in (most,) if index == len(needs) else range(most, -1, -1):
                budget.spend()
                longer.append(((*counts, units), _cut(node_type, left, need, units)[1] if units else left))
        fillings = longer
    return [
        counts
        for counts, left in fillings
        if any(counts)
        and not any(room(need, left, placed) for need, placed in zip(needs, counts, strict=True))
    ]


def _realize(
    needs: Sequence[Need], view: FreeIndex, classes: list[_Class], path: list[tuple[int, int, int]]
) -> list[Placement]:
    left = [need.count for need in needs]
    placements = [Placement(BitMap(), {}) for _ in needs]
    unused = [iter(each.ranks) for each in classes]
    for at, index, nodes in path:
        for _ in range(nodes):
            rank = next(unused[at])
            node_type, free = view.cluster.type_of[rank], view.free(rank)
            for which, (need, units) in enumerate(zip(needs, classes[at].patterns[index], strict=True)):
                if units := min(int(units), left[which]):
                    share, free = _cut(node_type, free, need, units)
                    left[which] -= units
                    if need.whole:
                        placements[which].whole.add(rank)
                    else:
                        placements[which].shares[rank] = share
    return placements

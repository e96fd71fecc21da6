"""Sums and differences of shares of a node.

`add` and `subtract` are exact, so what is free goes below zero where jobs hold more than a node has (its
memory was lowered, say), and comes right again as they end. `without` and `common` stop at zero.
"""

from collections.abc import Callable
from operator import add as _plus
from operator import sub as _minus
from typing import TypeVar

from fluxsched.core.model.placement import NO_SHARE, NodeShare, Parts
from fluxsched.formats.idset import bits
from fluxsched.formats.share import WHOLE

Key = TypeVar("Key", tuple[str, str], tuple[str, str, str])
Tally = tuple[tuple[Key, int], ...]
_Operation = Callable[[int, int], int]


def add(one: NodeShare, other: NodeShare) -> NodeShare:
    cores, gpus = one.cores | other.cores, one.gpus | other.gpus
    amounts = (
        one.gpu_parts or other.gpu_parts or one.core_parts or other.core_parts or one.counts or other.counts
    )
    if amounts or one.cores & other.cores or one.gpus & other.gpus:
        return _combine(_plus, one, other, cores, gpus, one.cores & other.cores, one.gpus & other.gpus)
    return NodeShare(cores, gpus, one.memory + other.memory)


def subtract(one: NodeShare, other: NodeShare) -> NodeShare:
    cores, gpus = one.cores ^ other.cores, one.gpus ^ other.gpus
    amounts = (
        one.gpu_parts or other.gpu_parts or one.core_parts or other.core_parts or one.counts or other.counts
    )
    if amounts or cores & other.cores or gpus & other.gpus:
        return _combine(_minus, one, other, cores, gpus, cores & other.cores, gpus & other.gpus)
    return NodeShare(cores, gpus, one.memory - other.memory)


def without(one: NodeShare, other: NodeShare) -> NodeShare:
    cores, gpus = one.cores & ~other.cores, one.gpus & ~other.gpus
    if _has_amounts(one, other):
        return _combine(beyond, one, other, cores, gpus)
    return NodeShare(cores, gpus, beyond(one.memory, other.memory))


def common(one: NodeShare, other: NodeShare) -> NodeShare:
    cores, gpus = one.cores & other.cores, one.gpus & other.gpus
    if _has_amounts(one, other):
        return _combine(least, one, other, cores, gpus)
    return NodeShare(cores, gpus, least(one.memory, other.memory))


def covers(free: NodeShare, wanted: NodeShare) -> bool:
    return without(wanted, free) == NO_SHARE


def beyond(one: int, other: int) -> int:
    left = one - other if other > 0 else one
    return left if left > 0 else 0


def least(one: int, other: int) -> int:
    return max(0, min(one, other))


def thousandths(mask: int, parts: Parts) -> int:
    total = WHOLE * mask.bit_count()
    for _, amount in parts:
        total += amount
    return total


def combine_tallies(operation: _Operation, one: Tally[Key], other: Tally[Key]) -> Tally[Key]:
    if not one and not other:
        return ()
    amounts = dict(one)
    theirs = dict(other)
    for key in theirs if operation in (_plus, _minus) else amounts | theirs:
        amounts[key] = operation(amounts.get(key, 0), theirs.get(key, 0))
    return tuple(sorted([item for item in amounts.items() if item[1]]))


def add_tallies(one: Tally[Key], other: Tally[Key]) -> Tally[Key]:
    return combine_tallies(_plus, one, other) if one and other else one or other


def _has_amounts(one: NodeShare, other: NodeShare) -> object:
    """Whether masks and memory are not all that there is to them. `add` and `subtract` spare the call."""
    return (
        one.core_parts or one.gpu_parts or one.counts or other.core_parts or other.gpu_parts or other.counts
    )


def _combine(
    operation: _Operation,
    one: NodeShare,
    other: NodeShare,
    cores: int,
    gpus: int,
    odd_cores: int = 0,
    odd_gpus: int = 0,
) -> NodeShare:
    """`cores` and `gpus` are the result by masks alone. It is wrong for the odd ids, and those in parts."""
    core_parts: Parts = ()
    gpu_parts: Parts = ()
    if one.core_parts or other.core_parts or odd_cores:
        cores, core_parts = _ids(
            operation, one.cores, one.core_parts, other.cores, other.core_parts, cores, odd_cores
        )
    if one.gpu_parts or other.gpu_parts or odd_gpus:
        gpus, gpu_parts = _ids(
            operation, one.gpus, one.gpu_parts, other.gpus, other.gpu_parts, gpus, odd_gpus
        )
    counts = combine_tallies(operation, one.counts, other.counts) if one.counts or other.counts else ()
    return NodeShare(cores, gpus, operation(one.memory, other.memory), core_parts, gpu_parts, counts)


def _ids(
    operation: _Operation, one: int, one_parts: Parts, other: int, other_parts: Parts, mask: int, odd: int
) -> tuple[int, Parts]:
    mine, theirs = dict(one_parts), dict(other_parts)
    parts = []
    for id in sorted({*mine, *theirs, *bits(odd)} if odd else mine | theirs):
        bit = 1 << id
        amount = operation(
            WHOLE if one & bit else mine.get(id, 0), WHOLE if other & bit else theirs.get(id, 0)
        )
        if amount == WHOLE:
            mask |= bit
        else:
            mask &= ~bit
            if amount:
                parts.append((id, amount))
    return mask, tuple(parts)

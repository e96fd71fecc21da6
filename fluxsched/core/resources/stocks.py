"""Named amounts. A plain count is divided freely, and a device, such as a drive, goes whole."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from fluxsched.core.model.placement import Counts
from fluxsched.core.resources.arithmetic import Key
from fluxsched.formats.topology import Stock


def counts_of(stocks: Iterable[Stock]) -> Counts:
    sizes: dict[tuple[str, str], int] = {}
    for stock in stocks:
        sizes[stock.type, stock.id] = sizes.get((stock.type, stock.id), 0) + stock.size
    return tuple(sorted(item for item in sizes.items() if item[1]))


def of_type(counts: Counts, name: str) -> Counts:
    start = end = bisect_left(counts, ((name, ""),))
    while end < len(counts) and counts[end][0][0] == name:
        end += 1
    return counts[start:end]


def draw(free: Sequence[tuple[Key, int]], amount: int, most: int) -> tuple[list[tuple[Key, int]], int]:
    """What up to `most` units of `amount` take from the free stocks of one type, and how many they are.

    A unit takes the smallest device that is enough, or else the largest and then looks again.
    """
    if free and not free[0][0][-1]:
        key, size = free[0]
        units = max(0, min(most, size // amount))
        return [(key, units * amount)] if units else [], units
    devices = sorted((size, key) for key, size in free if size > 0)
    left, taken, units = sum(size for size, _ in devices), [], 0
    while units < most and left >= amount:
        lacks = amount
        while lacks > 0:
            size, key = devices.pop(bisect_left(devices, (min(lacks, devices[-1][0]),)))
            taken.append((key, size))
            lacks, left = lacks - size, left - size
        units += 1
    return taken, units

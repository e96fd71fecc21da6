"""RFC 22 idsets. Execution targets become roaring bitmaps; core and GPU ids become integer masks."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from pyroaring import AbstractBitMap, BitMap

from fluxsched.formats.errors import FormatError, quoted

MAX_ID = 2**32 - 2
MAX_SIZE = 2**24
MAX_RANGES = 2**20
MAX_UNIT_ID = 2**16 - 1

_RANGE = re.compile(r"(0|[1-9][0-9]{0,19})(?:-(0|[1-9][0-9]{0,19}))?")
_FEW = 8


def parse_runs(text: str, max_id: int = MAX_ID) -> list[tuple[int, int]]:
    """The (first, last) ranges of an idset, as written."""
    body = text[1:-1] if text[:1] == "[" and text[-1:] == "]" else text
    if body.count(",") >= MAX_RANGES:
        raise FormatError(f"idset {quoted(text)} has more than {MAX_RANGES} ranges")
    found = []
    previous = -1
    for piece in body.split(",") if body else ():
        match = _RANGE.fullmatch(piece)
        if not match:
            raise FormatError(f"bad idset {quoted(text)}: {quoted(piece)} is not an id or a range like 0-3")
        first = int(match[1])
        last = int(match[2]) if match[2] else first
        if first <= previous or last < first:
            raise FormatError(f"bad idset {quoted(text)}: ids must ascend, and {piece} does not")
        if last > max_id:
            raise FormatError(f"idset {quoted(text)} goes past the largest id, {max_id}")
        found.append((first, last))
        previous = last
    return found


def parse_idset(text: str, below: int = MAX_ID + 1) -> BitMap:
    """All of it is checked, but only the ids under `below` are kept, and cost memory."""
    spans = parse_runs(text)
    if sum(last - first + 1 for first, last in spans) > MAX_SIZE:
        raise FormatError(f"idset {quoted(text)} has more than {MAX_SIZE} ids")
    ids = BitMap()
    for first, last in spans:
        if first < below:
            ids.add_range(first, min(last + 1, below))
    return ids


def runs(ids: AbstractBitMap) -> list[tuple[int, int]]:
    """The (first, last) of each run of consecutive ids, without visiting the ids between."""
    if not ids:
        return []
    first, last = ids.min(), ids.max()
    if last - first + 1 == len(ids):
        return [(first, last)]
    if len(ids) <= _FEW:
        return sorted_runs(ids)
    return list(zip(ids - ids.shift(1), ids - ids.shift(-1), strict=True))


def sorted_runs(ascending: Iterable[int]) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for number in ascending:
        if found and found[-1][1] == number - 1:
            found[-1] = (found[-1][0], number)
        else:
            found.append((number, number))
    return found


def format_runs(spans: Iterable[tuple[int, int]]) -> str:
    return ",".join([str(first) if first == last else f"{first}-{last}" for first, last in spans])


def format_idset(ids: AbstractBitMap) -> str:
    return format_runs(runs(ids))


@lru_cache(maxsize=4096)
def parse_mask(text: str) -> int:
    """Core or GPU ids as an integer with one bit an id."""
    return sum((2 << last) - (1 << first) for first, last in parse_runs(text, MAX_UNIT_ID))


@lru_cache(maxsize=4096)
def format_mask(mask: int) -> str:
    return format_runs(zip(bits(mask & ~(mask << 1)), bits(mask & ~(mask >> 1)), strict=True))


def bits(mask: int) -> Iterator[int]:
    """The ids in a mask, ascending."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def encode_hook(value: object) -> str:
    """Lets msgspec write a bitmap, as an idset."""
    if isinstance(value, AbstractBitMap):
        return format_idset(value)
    raise NotImplementedError(type(value))


def decode_hook(wanted: type, value: Any) -> BitMap:
    """Lets msgspec read a field of type BitMap from an idset."""
    if wanted is BitMap and isinstance(value, str):
        return parse_idset(value)
    raise TypeError(f"expected an idset, got {quoted(value)}")

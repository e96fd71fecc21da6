"""Amounts of memory. The project counts in MiB, and, as in Slurm, G, GB and GiB all mean 1024 MiB."""

import math
import re

from fluxsched.formats.errors import FormatError, quoted

_UNIT = re.compile(r"([kmgtp])(?:i?b?)|b", re.IGNORECASE)
_AMOUNT = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?([a-zA-Z]*)")


def mebibytes(amount: float, unit: str = "") -> int:
    """`amount` of `unit` (GiB where none is given) in MiB, rounded up."""
    match = _UNIT.fullmatch(unit or "G")
    if not match:
        raise FormatError(f"unknown memory unit {quoted(unit)}: use MB, GB or TB")
    power = "bkmgtp".index((match[1] or "b").lower())
    return math.ceil(amount * 1024.0 ** (power - 2))


def parse_memory(value: object) -> int:
    """MiB, from text such as `512M` or from a plain number of GiB."""
    plain = isinstance(value, int | float | str) and not isinstance(value, bool)
    match = _AMOUNT.fullmatch(str(value)) if plain else None
    if not match:
        raise FormatError(f"bad amount of memory {quoted(value)}: write it like 512M or 16G")
    return mebibytes(float(match[1]), match[2])


def format_memory(mib: int) -> str:
    return f"{mib} MiB" if mib % 1024 else f"{mib // 1024} GiB"

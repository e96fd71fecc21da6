"""Shares of one GPU or core. The project counts them in thousandths."""

import math
from contextlib import suppress

from fluxsched.formats.errors import FormatError, quoted

WHOLE = 1000


def parse_share(value: object) -> int:
    """Thousandths, rounded up, from a number above 0 and up to 1."""
    share = math.nan
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            share = float(value)
    if not 0 < share <= 1:
        raise FormatError(f"a share is a number above 0 and up to 1, such as 0.25, not {quoted(value)}")
    return max(1, math.ceil(round(share * WHOLE, 6)))


def format_thousandths(amount: int) -> str:
    """1500 as `1.5`."""
    return f"{amount // WHOLE}.{amount % WHOLE:03}".rstrip("0").rstrip(".")

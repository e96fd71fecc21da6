"""RFC 23 durations."""

import math
import re

from fluxsched.formats.errors import FormatError, quoted

MIN_DURATION = 0.01
"""The shortest time that is planned with. It still moves a clock that stands at 10^13 seconds."""

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_DECIMAL = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_HEX = r"0[xX](?:[0-9a-fA-F]+\.?[0-9a-fA-F]*|\.[0-9a-fA-F]+)(?:[pP][+-]?[0-9]{1,3})?"
_DURATION = re.compile(rf"\s*\+?(?:({_HEX})|({_DECIMAL}))(ms|s|m|h|d)?")
_LONGEST_TEXT = 64


def parse_duration(value: object) -> float:
    """Seconds, from text such as `1.5h` or from a plain number."""
    try:
        if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
            return float(value)
        if isinstance(value, str) and len(value) <= _LONGEST_TEXT:
            if value.lower() in ("inf", "infinity"):
                return math.inf
            if match := _DURATION.fullmatch(value):
                number = float.fromhex(match[1]) if match[1] else float(match[2])
                return number * _UNITS[match[3] or "s"]
    except OverflowError:
        pass
    raise FormatError(
        f"bad duration {quoted(value)}: give seconds from 0 up, or a unit as in 90s, 10m, 2h or 1d"
    )


def bounded(seconds: float) -> float:
    """Rounded up to `MIN_DURATION`, so that `now + seconds > now`. 0 stays 0."""
    return MIN_DURATION if 0 < seconds < MIN_DURATION else seconds


def format_duration(seconds: float) -> str:
    """A short duration for people, to three digits."""
    if math.isinf(seconds):
        return "inf"
    unit = next((unit for unit in "dhm" if seconds >= _UNITS[unit]), "s")
    number = seconds / _UNITS[unit]
    return f"{number:.0f}{unit}" if number >= 100 else f"{number:.3g}{unit}"

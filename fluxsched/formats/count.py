"""A resource vertex's count: a number, an idset, or a range (RFC 14 and 45)."""

import re
from collections.abc import Sequence

from msgspec import Struct

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import parse_runs

MAX_COUNT = 2**53

_NUMBER = r"[1-9][0-9]{0,19}"
_RANGE = re.compile(rf"({_NUMBER})(?:-({_NUMBER})|\+)(?::({_NUMBER})(?::([+*^]))?)?")


class Count(Struct, frozen=True, array_like=True):
    """The acceptable counts: `listed` runs, or else a series from `min` up to `max`."""

    min: int
    max: int | None
    operator: str = "+"
    operand: int = 1
    listed: tuple[tuple[int, int], ...] = ()

    @property
    def fixed(self) -> bool:
        return self.min == self.max

    def values(self, limit: int) -> Sequence[int]:
        """The acceptable counts that are at most `limit`, ascending."""
        top = limit if self.max is None else min(limit, self.max)
        if self.listed:
            return [n for first, last in self.listed for n in range(first, min(last, top) + 1)]
        if self.operator == "+":
            return range(self.min, top + 1, self.operand)
        found = []
        value = self.min
        while value <= top:
            found.append(value)
            value = value * self.operand if self.operator == "*" else value ** min(self.operand, 64)
        return found


def parse_count(value: object) -> Count:
    if isinstance(value, dict):
        return _from_keys(value)
    if not isinstance(value, str):
        number = _positive(value, "count")
        return Count(number, number)
    body = value[1:-1] if value[:1] == "[" and value[-1:] == "]" else value
    if match := _RANGE.fullmatch(body):
        return _series(int(match[1]), match[2] and int(match[2]), match[4] or "+", int(match[3] or 1))
    try:
        listed = parse_runs(value, MAX_COUNT)
    except FormatError:
        listed = []
    if not listed or listed[0][0] == 0:
        raise FormatError(
            f"bad count {quoted(value)}: give a positive number, a list like 2,4,8 or a range like 2-8"
        )
    first, last = listed[0][0], listed[-1][1]
    return Count(first, last, listed=tuple(listed) if first < last else ())


def _from_keys(keys: dict[str, object]) -> Count:
    if unknown := keys.keys() - {"min", "max", "operator", "operand"}:
        raise FormatError(f"a count range has no key {quoted(min(unknown))}")
    if ("operator" in keys) != ("operand" in keys):
        raise FormatError("a count range needs both operator and operand, or neither")
    return _series(keys.get("min"), keys.get("max"), keys.get("operator", "+"), keys.get("operand", 1))


def _series(low: object, high: object, operator: object, operand: object) -> Count:
    if operator not in ("+", "*", "^"):
        raise FormatError(f"a count's operator is +, * or ^, not {quoted(operator)}")
    count = Count(
        _positive(low, "a count's min"),
        None if high is None else _positive(high, "a count's max"),
        str(operator),
        _positive(operand, "a count's operand"),
    )
    if count.max is not None and count.max < count.min:
        raise FormatError(f"a count's max ({count.max}) is below its min ({count.min})")
    if operator != "+" and count.operand < 2:
        raise FormatError(f"a count with the operator {operator} needs an operand of 2 or more")
    if operator == "^" and count.min < 2:
        raise FormatError("a count with the operator ^ needs a min of 2 or more")
    return count


def _positive(value: object, what: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 0 < value <= MAX_COUNT:
        raise FormatError(f"{what} must be a whole number from 1 to 2^53, not {quoted(value)}")
    return value

"""Durations, counts and amounts of memory."""

import math

import pytest

from fluxsched.formats.count import parse_count
from fluxsched.formats.duration import format_duration, parse_duration
from fluxsched.formats.errors import FormatError
from fluxsched.formats.memory import format_memory, parse_memory

RFC_23 = {"2ms": 0.002, "0.1s": 0.1, "30": 30, "1.2h": 4320, "5m": 300, "0s": 0, "5d": 432000}
RFC_23 |= dict.fromkeys(["inf", "INF", "infinity"], math.inf)


@pytest.mark.parametrize(("text", "seconds"), RFC_23.items())
def test_the_rfcs_durations(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("count", "values"),
    [
        (3, [3]),
        ("2-5", [2, 3, 4, 5]),
        ("[1-9:4]", [1, 5, 9]),
        ("2+:2:*", [2, 4, 8, 16]),
        ("2+:2:^", [2, 4, 16]),
        ("4,9,16,25", [4, 9, 16]),
        ({"min": 18}, [18, 19, 20]),
        ({"min": 3, "max": 30, "operator": "*", "operand": 2}, [3, 6, 12]),
    ],
)
def test_counts_up_to_twenty(count, values):
    assert list(parse_count(count).values(20)) == values


@pytest.mark.parametrize(
    ("text", "mib"), [("512M", 512), ("1.5GiB", 1536), ("2 gb", 2048), (4, 4096), ("1k", 1)]
)
def test_memory(text, mib):
    assert parse_memory(text) == parse_memory(format_memory(mib)) == mib


@pytest.mark.parametrize(
    ("parse", "value"),
    [(parse_duration, value) for value in ("", "-1", "nan", "1w", "1 h", True, math.nan, 10**400)]
    + [(parse_count, value) for value in (0, True, 1.5, "5-2", "1+:1:*", "1+:2:^", {"max": 2}, 2**60)]
    + [(parse_memory, value) for value in ("", "-1", "1X", True, None)],
    ids=lambda value: getattr(value, "__name__", repr(value)[:12]),
)
def test_a_bad_amount_is_refused(parse, value):
    with pytest.raises(FormatError):
        parse(value)

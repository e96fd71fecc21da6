"""Seeded damage to good input. FUZZ_EXAMPLES=5000 makes a longer run."""

import copy
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from fluxsched.formats.errors import FormatError

QUICK = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 50)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

_PIECES = [
    *"[]{}()<>,;:=-+*&|!\"'\\/#. \t\n\0",
    "",
    "0",
    "-1",
    "99999",
    "9" * 5000,
    "1e999",
    "N/A",
    "\u0661",
    "\u00b2",
    "null",
]
_VALUES = [
    None,
    True,
    -1,
    0,
    2,
    0.5,
    1e300,
    2**31,
    2**70,
    "",
    "0",
    "x",
    "0-9",
    [],
    [[]],
    [1],
    ["x"],
    [{}],
    {},
    {"x": 1},
]


@st.composite
def damaged_text(draw, text):
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.sampled_from(_PIECES)) + text[at + draw(st.sampled_from([0, 1, 2, 9])) :]
    return text


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


@st.composite
def damaged_value(draw, value):
    value = copy.deepcopy(value)
    places = list(_places(value))
    for _ in range(draw(st.integers(1, 2))):
        holder, key = places[draw(st.integers(0, len(places) - 1))]
        if isinstance(holder, dict) and not draw(st.integers(0, 5)):
            holder.pop(key, None)
        else:
            holder[key] = copy.deepcopy(draw(st.sampled_from(_VALUES)))
    return value


def assert_read_or_refused(parse, good, data):
    """Good input is read. Damaged, it is read or gets a one-line FormatError."""
    parse(good)
    try:
        parse(data.draw(damaged_text(good) if isinstance(good, str) else damaged_value(good)))
    except FormatError as fault:
        assert str(fault).isprintable()

from datetime import datetime

import pytest

from fluxsched.cli.output import table, width
from fluxsched.cli.times import parse_time
from fluxsched.formats.errors import FormatError

NOON = datetime(2027, 1, 4, 12).timestamp()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now", "2027-01-04 12:00"),
        ("+2h", "2027-01-04 14:00"),
        ("18:30", "2027-01-04 18:30"),
        ("8:00", "2027-01-05 08:00"),
        ("12am", "2027-01-05 00:00"),
        ("Tomorrow  3 PM", "2027-01-05 15:00"),
        ("2027-1-5 8:00", "2027-01-05 08:00"),
        ("2027-01-05", "2027-01-05 00:00"),
        ("2027-01-05T08:00:00Z", "2027-01-05 08:00+00:00"),
        ("@1799136000", "2027-01-05 08:00+00:00"),
    ],
)
def test_times_as_people_write_them(text, expected):
    assert parse_time(text, NOON) == datetime.fromisoformat(expected).timestamp()


@pytest.mark.parametrize("text", ["", "8", "25:00", "13pm", "01/02/2027", "+inf", "+soon", "2027-02-30"])
def test_a_time_is_not_guessed(text):
    with pytest.raises(FormatError, match="write it like"):
        parse_time(text, NOON)


def test_a_table_lines_up_wide_and_long_text_and_drops_empty_columns():
    lines = list(
        table(("A", "B", "C"), [("日本語", "", "|"), ("x" * 99, "", "|"), ("a\tb", "", "|")], widest=8)
    )
    assert lines[0].split() == ["A", "C"]
    assert lines[2:] == ["xxxxxxx+  |", "a\\tb      |"]
    assert {width(line) for line in lines} == {11}

"""Numbers, durations and dates, in the spellings that logs and spreadsheets use. Unknown is -1."""

import math
import re
from datetime import datetime

from dateutil import parser

from fluxsched.formats.duration import parse_duration
from fluxsched.formats.errors import FormatError, quoted

UNKNOWN = -1.0

_NO_VALUE = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "unknown"}
    | {"unlimited", "partition_limit", "invalid", "inf", "infinite", "\\n"}
)
_GROUPED = re.compile(r"[-+]?[0-9]{1,3}(?:([ ,.'\u2019\xa0\u202f])[0-9]{3})(?:\1[0-9]{3})*(?:([.,])[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]*,[0-9]+(?:[eE][-+]?[0-9]+)?")
_ELAPSED = re.compile(
    r"(?:([0-9]{1,9})(?:-| days?,? |\+))?(?:([0-9]{1,9}):)?([0-9]{1,9}):([0-9]{2}(?:[.,][0-9]+)?)"
)
_DAY_AND_MONTH = re.compile(r"(?<![0-9:./-])([0-9]{1,2})([-/. ]) ?([0-9]{1,2})\2 ?[0-9]{2,4}(?![0-9:])")
_STUMBLES = re.compile(  # what dateutil misreads; each becomes its group and a space
    r"\b(?:utc|gmt)|(?<=[0-9 ])z\b|_"  # it takes GMT+1 for an hour behind, as POSIX does and no log means
    r"|(^[^:]*(?=-[0-9]+:)|[0-9]{4}(?=:))[-:]"  # a mark between the date and the time
)
_LONGEST_TEXT = 64
_EPOCH = datetime(1970, 1, 1)


class AmbiguousError(FormatError):
    """A value with two readings, between which a later row may still decide."""


class _Calendar(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """01/01/70 is how a log writes a time that never came, whatever year it is now."""
        return year if year >= 100 else year + (1900 if year >= 70 else 2000)


_PARSER = parser.parser(_Calendar())


class Spelling:
    """How one file writes its values. What a value shows beyond doubt holds for the doubtful ones."""

    def __init__(self, day_first: bool | None = None, delimiter: str = "") -> None:
        self.day_first = day_first
        self.decimal_comma = False if delimiter == "," else None
        self._points_may_group = delimiter == ";"  # spreadsheets choose it where the comma is taken

    def number(self, text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            if is_missing(text):
                return UNKNOWN
            value = self._local_number(text.strip().replace("\u2212", "-"))
        else:
            if self.decimal_comma and _GROUPED.fullmatch(text):
                value = float(text.replace(".", ""))
            elif self._points_may_group and self.decimal_comma is None and "." in text:
                if _GROUPED.fullmatch(text) and not text.startswith("0"):
                    raise AmbiguousError(f"{quoted(text)} may have a decimal point or not: write it plainly")
                self.decimal_comma = False
        return value if math.isfinite(value) else UNKNOWN

    def _local_number(self, text: str) -> float:
        grouped, fraction = _GROUPED.fullmatch(text), _DECIMAL_COMMA.fullmatch(text)
        if grouped and grouped[1] == grouped[2]:
            grouped = None
        if grouped and fraction and not text.startswith("0"):
            if self.decimal_comma is None:
                raise AmbiguousError(f"{quoted(text)} may have a decimal comma or not: write it plainly")
            return float(text.replace(",", "." if self.decimal_comma else ""))
        if fraction:
            self.decimal_comma = True
            return float(text.replace(",", "."))
        if grouped:
            if grouped[1] in ".,":
                self.decimal_comma = grouped[1] == "."
            return float(text.replace(grouped[1], "").replace(",", "."))
        try:
            return float(text)
        except ValueError:
            raise FormatError(f"{quoted(text)} is not a number") from None

    def count(self, text: str) -> int:
        """A fraction of a core or a GPU takes a whole one."""
        return math.ceil(self.number(text))

    def duration(self, text: str, unit: float = 1.0) -> float:
        """Seconds, from a number of `unit`, from [days-][hours:]minutes:seconds, or from such as `10m`."""
        if ":" in text and (match := _ELAPSED.fullmatch(text.strip())):
            days, hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
            if match[1] and not match[2]:  # Slurm's days-hours:minutes
                hours, minutes, seconds = minutes, seconds, 0.0
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        try:
            return self.number(text) * unit
        except AmbiguousError:
            raise
        except FormatError:
            return parse_duration(text.replace(" ", ""))

    def time(self, text: str, unit: float = 1.0) -> float:
        """Seconds since 1970, from a date or a number of `unit`. A date that names no zone is in UTC."""
        if len(text) == 14 and unit == 1 and text.isdigit():  # 20240301143000, too large for seconds
            text = f"{text[:8]}T{text[8:]}" if text.startswith(("19", "20")) else text
        if text[4:5] == "-" or text[8:9] == "T":
            try:
                return _seconds(datetime.fromisoformat(text))
            except ValueError:
                pass
        try:
            return self.number(text) * unit
        except AmbiguousError:
            raise
        except FormatError:
            pass
        try:
            return _seconds(self._date(text.strip()[: _LONGEST_TEXT + 1].lower()))
        except AmbiguousError:
            raise
        except (ValueError, OverflowError):
            raise FormatError(f"{quoted(text)} is not a date: write it like 2024-03-01T14:30:00") from None

    def _date(self, text: str) -> datetime:
        text = _STUMBLES.sub(r"\1 ", text)
        order = _DAY_AND_MONTH.search(text)
        day_first = bool(order and self._is_day_first(int(order[1]), int(order[3]), text))
        # What the text lacks comes from the default, so a part of a date gives two answers.
        date, again = (
            _PARSER.parse(text, default=datetime(year, year, year), dayfirst=day_first) for year in (1, 3)
        )
        if (
            len(text) > _LONGEST_TEXT
            or date != again
            or (order and date.day != int(order[3 - 2 * day_first]))
        ):
            raise ValueError(text)
        return date

    def _is_day_first(self, first: int, second: int, text: str) -> bool:
        if self.day_first is None and (first > 12 or second > 12 or re.match(r"[0-9]+\.", text)):
            self.day_first = second <= 12
        if self.day_first is None and first != second:
            raise AmbiguousError(
                f"{quoted(text)} may have the day or the month first: say which with --dates"
            )
        return bool(self.day_first)


def is_missing(text: str) -> bool:
    return text.strip().lower() in _NO_VALUE


def _seconds(date: datetime) -> float:
    return date.timestamp() if date.tzinfo else (date - _EPOCH).total_seconds()

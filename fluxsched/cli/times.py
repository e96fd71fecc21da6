"""Points in time, as people write and read them."""

import math
import re
from contextlib import suppress
from datetime import date, datetime, timedelta

from fluxsched.formats.duration import format_duration, parse_duration
from fluxsched.formats.errors import FormatError, quoted

# A day, a time of day, or both. Left to itself, dateutil would guess at 8 or 01/02/2027.
_WRITTEN = re.compile(r"(?:(today|tomorrow)|(\d{4}-\d\d?-\d\d?))? ?((?=.*[:m])\d[\d:]* ?(?:[ap]m)?)?")
_LAST = 2.5e11  # near the year 9999


def parse_time(text: str, now: float) -> float:
    """Seconds since the epoch. A time of day alone is the next one; without an offset it is local."""
    text = " ".join(text.split())
    with suppress(ValueError, OverflowError):
        if math.isfinite(found := _read(text, now)):
            return found
    raise FormatError(
        f"bad time {quoted(text)}: write it like now, +2h, 18:00, 'tomorrow 8am' or '2027-01-05 08:00'"
    )


def _read(text: str, now: float) -> float:
    if text.lower() == "now":
        return now
    if text.startswith("+"):
        return now + parse_duration(text[1:])
    if re.fullmatch(r"@?[0-9]{10}(\.[0-9]+)?", text):
        return float(text.lstrip("@"))
    if not text or not (match := _WRITTEN.fullmatch(text.lower())):
        return datetime.fromisoformat(text).timestamp()
    from dateutil.parser import parse  # slow to import, and seldom needed

    named, day, hour = match.groups("")
    moment = parse(f"{date(*map(int, day.split('-'))) if day else date.fromtimestamp(now)} {hour}")
    if named == "tomorrow" or (not named and not day and moment.timestamp() < now):
        moment += timedelta(days=1)
    return moment.timestamp()


def clock(when: float, now: float) -> str:
    """Local time, with the date unless it is today."""
    if when > _LAST:
        return "never"
    moment = datetime.fromtimestamp(when)
    return f"{moment:%H:%M:%S}" if moment.date() == date.fromtimestamp(now) else f"{moment:%Y-%m-%d %H:%M}"


def span(seconds: float) -> str:
    return format_duration(max(0, round(seconds)))


def from_now(when: float | None, now: float) -> str:
    if when is None:
        return ""
    if abs(when - now) < 1:
        return "now"
    return f"in {span(when - now)}" if when > now else f"{span(now - when)} ago"

"""RFC 26 dependencies: reading them from a jobspec, judging them, and putting them into words."""

import math
import time
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from fluxsched.api.schema.id_sets import parse_ids
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import format_runs
from fluxsched.formats.job_id import parse_job_id

BEGIN_TIME = "begin-time"
GOALS = {"after": "start", "afterok": "succeed", "afternotok": "fail", "afterany": "end"}

_LATEST = 1e11
_LONGEST_SHOWN = 60


class Dependency(NamedTuple):
    """On a set of jobs. It takes all of them to start, to succeed or to end, but only one to fail."""

    scheme: str
    runs: tuple[tuple[int, int], ...] = ()
    begin: float = 0.0

    @property
    def is_on_one(self) -> bool:
        return len(self.runs) == 1 and self.runs[0][0] == self.runs[0][1]

    @property
    def subject(self) -> str:
        ids = format_runs(self.runs)
        ids = ids if len(ids) <= _LONGEST_SHOWN else ids[:_LONGEST_SHOWN].rpartition(",")[0] + ",..."
        return f"job {ids}" if self.is_on_one else f"jobs {ids}"

    def __str__(self) -> str:
        if self.scheme == BEGIN_TIME:
            return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.begin))
        if self.scheme == "afternotok" and not self.is_on_one:
            return f"{self.subject} to end with a failure"
        return f"{self.subject} to {GOALS[self.scheme]}"


class _System(Struct, gc=False):
    dependencies: Any = None


class _Attributes(Struct, gc=False):
    system: _System | None = None


class _Jobspec(Struct, gc=False):
    attributes: _Attributes | None = None


_decode = msgspec.json.Decoder(_Jobspec).decode


def read_dependencies(jobspec: Raw) -> tuple[Dependency, ...]:
    """Of a jobspec that `parse_jobspec` has accepted."""
    attributes = _decode(jobspec).attributes
    items = attributes.system.dependencies if attributes and attributes.system else None
    if items is None:
        return ()
    if not isinstance(items, list):
        raise FormatError('dependencies must be a list, as in [{"scheme": "afterok", "value": "7"}]')
    return tuple(dict.fromkeys(map(_read, items)))


def _read(item: object) -> Dependency:
    if not (isinstance(item, dict) and type(item.get("value")) in (str, int, float) and "scheme" in item):
        raise FormatError(f"a dependency needs a scheme and a value, and {quoted(item)} lacks one")
    scheme, value = item["scheme"], str(item["value"])
    if scheme not in (schemes := [*GOALS, BEGIN_TIME]):
        raise FormatError(f"there is no dependency scheme {quoted(scheme)}; there are {', '.join(schemes)}")
    if unknown := item.keys() - {"scheme", "value"}:
        raise FormatError(f"a dependency of the scheme {scheme} has no key {quoted(min(unknown))}")
    if scheme == BEGIN_TIME:
        return Dependency(scheme, begin=_read_time(value))
    if "-" in value or "," in value:
        return Dependency(scheme, tuple(parse_ids(value)))
    return Dependency(scheme, ((job_id := parse_job_id(value), job_id),))


def _read_time(value: str) -> float:
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= _LATEST:
        raise FormatError(f"begin-time takes seconds since 1970, not {quoted(value)}")
    return seconds


def describe(dependencies: tuple[Dependency, ...]) -> str:
    more = f", and {len(dependencies) - 3} more" if len(dependencies) > 3 else ""
    return "it waits for " + ", and for ".join(map(str, dependencies[:3])) + more

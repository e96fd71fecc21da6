"""This project's job attributes, under `attributes.system.sched`.

`flux submit -S` types values loosely, so a number is taken as a name and `10m` as a time.
"""

import math
import signal
from difflib import get_close_matches
from itertools import islice
from typing import Any, NamedTuple, get_args

from fluxsched.formats.count import MAX_COUNT
from fluxsched.formats.duration import bounded, parse_duration
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.memory import parse_memory
from fluxsched.formats.request import Floor, GangTerms, Preemption, PreemptMode, Role
from fluxsched.formats.share import WHOLE, parse_share

MAX_NAME = 256
MAX_ROLES = 256
MAX_MEMBERS = 2**20
MAX_COUNTS = 64

_SCHED_KEYS = (
    "gang", "preempt", "preempts", "hibernate", "team", "within", "spread",
    "memory", "gpu_share", "gpu_memory", "core_share", "millicores", "counts",
)  # fmt: skip
_MOST_KEYS = 64


class Table:
    """One object of attributes, whose errors name the full path of a key."""

    def __init__(self, path: str, value: object, known: tuple[str, ...] | None = None) -> None:
        if value is not None and not isinstance(value, dict):
            raise FormatError(f"{path} must be an object, not {quoted(value)}")
        self.path = path
        self.values: dict[str, Any] = value or {}
        if known and (unknown := self.values.keys() - set(known)):
            raise FormatError(f"{path} has no key {quoted(min(unknown))}; it takes {', '.join(known)}")

    def table(self, key: str, *known: str) -> "Table":
        return Table(f"{self.path}.{key}", self.values.get(key), known or None)

    def name(self, key: str) -> str:
        value = self.values.get(key, "")
        if not isinstance(value, str | int | float) or len(text := str(value)) > MAX_NAME:
            raise FormatError(f"{self.path}.{key} must be a name of at most {MAX_NAME} characters")
        return text.lower() if isinstance(value, bool) else text

    def number(self, key: str, least: int, most: int = MAX_MEMBERS) -> int | None:
        value = self.values.get(key)
        if value is None:
            return None
        if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20:
            value = int(value)
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise FormatError(
                f"{self.path}.{key} must be a whole number from {least} to {most}, not {quoted(value)}"
            )
        return int(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        if (word := str(value).lower()) not in ("true", "false", "1", "0"):
            raise FormatError(f"{self.path}.{key} must be true or false, not {quoted(value)}")
        return word in ("true", "1")

    def share(self, key: str) -> int:
        """In thousandths. 0 stands for the whole, which is also what no value means."""
        try:
            return parse_share(self.values.get(key, 1)) % WHOLE
        except FormatError as fault:
            raise FormatError(f"{self.path}.{key}: {fault}") from None

    def seconds(self, key: str, default: float) -> float:
        return read_seconds(f"{self.path}.{key}", self.values.get(key, default))

    def memory(self, key: str) -> int:
        try:
            return parse_memory(self.values.get(key, 0))
        except FormatError as fault:
            raise FormatError(f"{self.path}.{key}: {fault}") from None


def read_sched(value: object) -> Table:
    """Other tools may keep keys here too, so only what looks like a slip for one of ours is refused."""
    sched = Table("sched", value)
    for key in islice(sched.values, _MOST_KEYS):
        if key not in _SCHED_KEYS and (meant := get_close_matches(key[:20].lower(), _SCHED_KEYS, 1, 0.8)):
            raise FormatError(f"sched has no key {quoted(key)}; did you mean {meant[0]}?")
    return sched


def read_seconds(path: str, value: object) -> float:
    try:
        return bounded(parse_duration(value))
    except FormatError as fault:
        raise FormatError(f"{path}: {fault}") from None


class RequestTerms(NamedTuple):
    """What the attributes add to a request. After `memory`, they are the last fields of `Request`."""

    memory: int = 0
    within: str = ""
    spread: str = ""
    gpu_share: int = 0
    gpu_memory: int = 0
    core_share: int = 0
    millicores: int | None = None
    counts: tuple[tuple[str, int], ...] = ()


def read_request_terms(sched: Table) -> RequestTerms:
    for one, other in (("gpu_share", "gpu_memory"), ("core_share", "millicores")):
        if one in sched.values and other in sched.values:
            raise FormatError(f"give sched.{one} or sched.{other}, not both")
    gpu_memory = sched.memory("gpu_memory")
    if "gpu_memory" in sched.values and not gpu_memory:
        raise FormatError("sched.gpu_memory is 0, but must be at least 1M")
    return RequestTerms(
        sched.memory("memory"),
        sched.name("within"),
        sched.name("spread"),
        sched.share("gpu_share"),
        gpu_memory,
        sched.share("core_share"),
        sched.number("millicores", 0, 2**30),
        _read_counts(sched.table("counts")),
    )


def _read_counts(table: Table) -> tuple[tuple[str, int], ...]:
    if len(table.values) > MAX_COUNTS or any(len(name) > MAX_NAME for name in table.values):
        raise FormatError(f"{table.path} has at most {MAX_COUNTS} names, of at most {MAX_NAME} characters")
    amounts = ((name, table.number(name, 0, MAX_COUNT)) for name in sorted(table.values))
    return tuple((name, amount) for name, amount in amounts if amount)


def read_gang(sched: Table) -> tuple[GangTerms | None, str]:
    """The gang's terms and this member's role."""
    gang = sched.table("gang", "name", "min", "timeout", "role", "roles", "floor", "within")
    if not gang.values:
        return None, ""
    if not (name := gang.name("name")):
        raise FormatError("sched.gang.name is missing")
    roles = _read_roles(gang.table("roles"))
    role = gang.name("role")
    if roles and role not in (known := [each.name for each in roles]):
        raise FormatError(f"sched.gang.role is {quoted(role)}, but the gang's roles are {quoted(known)}")
    least = max(gang.number("min", 1) or 0, sum(each.min for each in roles))
    if not least:
        raise FormatError("sched.gang.min is missing: say how many members must start together")
    if roles and all(each.max is not None for each in roles) and sum(each.max or 0 for each in roles) < least:
        raise FormatError(f"sched.gang.min is {least}, more than the gang's roles allow")
    floor = gang.table("floor", "cores", "gpus", "memory", "millicores", "counts")
    totals = Floor(
        floor.number("cores", 0, 2**40) or 0,
        floor.number("gpus", 0, 2**40) or 0,
        floor.memory("memory"),
        floor.number("millicores", 0, 2**50) or 0,
        _read_counts(floor.table("counts")),
    )
    timeout = gang.seconds("timeout", 60)
    timeout = 0.0 if math.isinf(timeout) else timeout
    return GangTerms(
        name, least, timeout, roles, totals if totals != Floor() else None, gang.name("within")
    ), role


def _read_roles(table: Table) -> tuple[Role, ...]:
    if len(table.values) > MAX_ROLES:
        raise FormatError(f"a gang has at most {MAX_ROLES} roles")
    roles = []
    for name in sorted(table.values):
        if len(name) > MAX_NAME:
            raise FormatError(f"a role's name has at most {MAX_NAME} characters")
        limits = table.table(name, "min", "max")
        least = limits.number("min", 0) or 0
        roles.append(Role(name, least, limits.number("max", max(least, 1))))
    return tuple(roles)


def read_preemption(sched: Table, preemptible_after: object) -> Preemption | None:
    mode = sched.values.get("preempt", "cancel")
    if mode not in get_args(PreemptMode):
        raise FormatError(f"sched.preempt is cancel, pause or hibernate, not {quoted(mode)}")
    after = math.inf if preemptible_after is None else read_seconds("preemptible-after", preemptible_after)
    hibernate = sched.table("hibernate", "signal", "grace")
    grace = hibernate.seconds("grace", 60)
    if math.isinf(grace):
        raise FormatError("sched.hibernate.grace must be finite")
    signum = _read_signal(hibernate.name("signal") or "USR1")
    return None if math.isinf(after) else Preemption(after, mode, signum, grace)


def _read_signal(text: str) -> int:
    by_name = signal.Signals.__members__.get("SIG" + text.upper().removeprefix("SIG"))
    number = int(text) if text.isascii() and text.isdigit() else by_name or 0
    if not 0 < number < signal.NSIG or number in (signal.SIGKILL, signal.SIGSTOP):
        raise FormatError(f"sched.hibernate.signal must be a signal that a job can catch, not {quoted(text)}")
    return int(number)

"""A submitted jobspec, read and checked against the manager's limits before it becomes a job."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw, Struct

from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.formats.attributes import read_preemption, read_sched
from fluxsched.formats.duration import format_duration
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.request import Ask, Preemption, Request
from fluxsched.manager.dependencies import Dependency, read_dependencies
from fluxsched.manager.job import Totals, least_totals, name_and_command, with_duration
from fluxsched.manager.settings import ManagerSettings
from fluxsched.manager.targets import Targets

MAX_JOBSPEC = 2**20
MAX_NESTING = 200  # well below what a decoder can take, so that whatever is stored can be read again
SMALL_JOBSPEC = 2**10
MAX_COPIED = 2**24  # bytes beyond a small one's, in all of the jobspecs that one request makes

_NOT_FOR_SCHEDULING = ("environment", "files", "shell")
_TELLING_WORDS = 8  # of a command, which show whether it starts a Flux instance
_ALL_BUT_BRACKETS = re.compile(rb'(?:"(?:[^"\\]++|\\.)*+"|[^][{}"]++)++', re.S)


class Draft(Struct, gc=False):
    jobspec: Raw  # with the time limit that it gets
    ask: Ask
    duration: float
    name: str
    least: Totals
    has_command: bool
    dependencies: tuple[Dependency, ...] = ()
    priority: int | None = None  # in place of its submission's


def read_draft(jobspec: Raw, settings: ManagerSettings, targets: Targets) -> Draft:
    if len(jobspec) > MAX_JOBSPEC:
        raise ApiError(Code.INVALID_PARAMS, f"a jobspec is over the limit of {MAX_JOBSPEC // 2**20} MiB")
    if len(jobspec) > 2 * MAX_NESTING and _too_deep(bytes(jobspec)):
        raise ApiError(Code.INVALID_PARAMS, f"a jobspec is nested more than {MAX_NESTING} deep")
    ask = parse_jobspec(jobspec)
    duration = ask.duration or settings.default_time_limit or settings.max_time_limit
    check_time_limit(duration, settings)
    name, command = name_and_command(jobspec)
    if len(jobspec) > SMALL_JOBSPEC:
        jobspec = _lean(jobspec)
    jobspec = jobspec.copy() if duration == ask.duration else with_duration(jobspec, duration)
    small = len(jobspec) <= 4 * SMALL_JOBSPEC  # a cache must not keep what is large
    sizes = (targets.cached_node_sizes if small else targets.node_sizes)(ask.request.constraint)
    least = (_cached_least if small else _least)(ask.request, sizes)
    return Draft(
        jobspec, ask, duration, name, least, command not in ([], ["lease"]), read_dependencies(jobspec)
    )


def _lean(jobspec: Raw) -> Raw:
    """Without what only an executor reads, since each job has a copy of the rest."""
    with suppress(msgspec.DecodeError, UnicodeError):  # what it does not read may be odd
        spec = msgspec.json.decode(jobspec)
        attributes = spec.get("attributes") or {}
        attributes.pop("user", None)
        for key in _NOT_FOR_SCHEDULING:
            (attributes.get("system") or {}).pop(key, None)
        for task in spec["tasks"] if isinstance(spec.get("tasks"), list) else ():
            if isinstance(task, dict) and isinstance(task.get("command"), list):
                task["command"] = [str(word)[-100:] for word in task["command"][:_TELLING_WORDS]]
        return Raw(msgspec.json.encode(spec))
    return jobspec


def check_copies(copies: Iterable[tuple[Draft, int]]) -> None:
    if sum(max(0, len(draft.jobspec) - SMALL_JOBSPEC) * count for draft, count in copies) > MAX_COPIED:
        raise ApiError(
            Code.INVALID_PARAMS,
            f"so many copies of so large a jobspec are over the limit of {MAX_COPIED // 2**20} MiB: "
            "submit fewer at once",
        )


def hibernation(jobspec: Raw) -> Preemption:
    """The signal and the grace time of `sched.hibernate`, whether or not the job may be preempted."""
    system: dict[str, Any] = (msgspec.json.decode(jobspec).get("attributes") or {}).get("system") or {}
    return read_preemption(read_sched(system.get("sched")), 0) or Preemption()


def check_time_limit(duration: float, settings: ManagerSettings) -> None:
    if 0 < settings.max_time_limit < duration:
        wanted, longest = format_duration(duration), format_duration(settings.max_time_limit)
        raise ApiError(Code.IMPOSSIBLE, f"a time limit of {wanted} is over the longest allowed, {longest}")


def _too_deep(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= MAX_NESTING:
        return False
    steps = (1 if bracket in b"[{" else -1 for bracket in _ALL_BUT_BRACKETS.sub(b"", text))
    return any(depth > MAX_NESTING for depth in accumulate(steps))


def _least(request: Request, node_sizes: frozenset[Totals]) -> Totals:
    least = least_totals(request.resources, node_sizes)
    return least._replace(nodes=least.nodes or 1)


_cached_least = lru_cache(maxsize=4096)(_least)

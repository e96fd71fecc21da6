"""A submitted jobspec, read and checked against the manager's limits before it becomes a job."""

import re
from functools import lru_cache
from itertools import accumulate

from msgspec import Raw, Struct

from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.formats.duration import format_duration
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.request import Ask, Request
from fluxsched.manager.job import Totals, job_name, least_totals, with_duration
from fluxsched.manager.settings import ManagerSettings
from fluxsched.manager.targets import Targets

MAX_JOBSPEC = 2**20
MAX_NESTING = 200  # well below what a decoder can take, so that whatever is stored can be read again

_ALL_BUT_BRACKETS = re.compile(rb'(?:"(?:[^"\\]++|\\.)*+"|[^][{}"]++)++', re.S)


class Draft(Struct, gc=False):
    jobspec: Raw  # with the time limit that it gets
    ask: Ask
    duration: float
    name: str
    least: Totals


def read_draft(jobspec: Raw, settings: ManagerSettings, targets: Targets) -> Draft:
    if len(jobspec) > MAX_JOBSPEC:
        raise ApiError(Code.INVALID_PARAMS, f"a jobspec is over the limit of {MAX_JOBSPEC // 2**20} MiB")
    if len(jobspec) > 2 * MAX_NESTING and _too_deep(bytes(jobspec)):
        raise ApiError(Code.INVALID_PARAMS, f"a jobspec is nested more than {MAX_NESTING} deep")
    ask = parse_jobspec(jobspec)
    duration = ask.duration or settings.default_time_limit or settings.max_time_limit
    check_time_limit(duration, settings)
    jobspec = jobspec.copy() if duration == ask.duration else with_duration(jobspec, duration)
    least = _least(ask.request, targets.node_sizes(ask.request.constraint))
    return Draft(jobspec, ask, duration, job_name(jobspec), least)


def check_time_limit(duration: float, settings: ManagerSettings) -> None:
    if 0 < settings.max_time_limit < duration:
        wanted, longest = format_duration(duration), format_duration(settings.max_time_limit)
        raise ApiError(Code.IMPOSSIBLE, f"a time limit of {wanted} is over the longest allowed, {longest}")


def _too_deep(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= MAX_NESTING:
        return False
    steps = (1 if bracket in b"[{" else -1 for bracket in _ALL_BUT_BRACKETS.sub(b"", text))
    return any(depth > MAX_NESTING for depth in accumulate(steps))


@lru_cache(maxsize=4096)
def _least(request: Request, node_sizes: frozenset[Totals]) -> Totals:
    least = least_totals(request.resources, node_sizes)
    return least._replace(nodes=least.nodes or 1)

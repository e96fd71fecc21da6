"""Jobspecs from keywords, and as they are sent."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from msgspec import Raw

from fluxsched.api.schema.messages import Copies
from fluxsched.api.schema.rpc import encode
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.jobspec_builder import build_jobspec, build_resources
from fluxsched.formats.memory import parse_memory
from fluxsched.formats.requires import parse_requires

Jobspec = Mapping[str, Any]


def make_jobspec(
    *,
    nodes: int = 0,
    slots: int = 0,
    cores: int = 1,
    gpus: int = 0,
    memory: float | str = 0,
    exclusive: bool = False,
    duration: float | str = 0,
    requires: Sequence[str] = (),
    name: str = "",
    system: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A jobspec for `slots` (by default one a node), each with `cores`, `gpus` and `memory`.

    `requires` takes what `--requires` does, and `system` holds any further `attributes.system`.
    """
    more: dict[str, Any] = {"job": {"name": name}} if name else {}
    if requires:
        terms = [parse_requires(each) for each in ([requires] if isinstance(requires, str) else requires)]
        more["constraints"] = terms[0] if len(terms) == 1 else {"and": terms}
    resources = build_resources(nodes, slots, cores, gpus, parse_memory(memory), exclusive)
    seconds = parse_duration(duration)
    return build_jobspec(
        resources, 0.0 if math.isinf(seconds) else seconds, ("lease",), more | dict(system or {})
    )


def copies_of(jobspecs: Iterable[Jobspec], priorities: Iterable[int | None] = ()) -> list[Copies]:
    """Equal jobspecs in a row are sent once."""
    runs: list[Copies] = []
    for jobspec, priority in zip(jobspecs, chain(priorities, repeat(None)), strict=False):
        text = Raw(encode(jobspec))
        if runs and (runs[-1].jobspec, runs[-1].priority) == (text, priority):
            runs[-1].count += 1
        else:
            runs.append(Copies(text, priority=priority))
    return runs

"""The flags with which `submit` and `run` describe a job. They mean what they do in `flux submit`."""

import json
import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, get_args

import click
from msgspec import Struct

from fluxsched.api.schema.messages import DEFAULT_PRIORITY
from fluxsched.cli.connection import parsed, with_options
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.jobspec_builder import build_jobspec, build_resources
from fluxsched.formats.memory import parse_memory
from fluxsched.formats.request import PreemptMode
from fluxsched.formats.requires import parse_requires
from fluxsched.formats.shape import parse_shape

Jobspec = dict[str, Any]

_MOST_KEYS = 32


def _time_limit(text: str) -> float:
    seconds = parse_duration(text) * (1 if text[-1:].isalpha() else 60)
    return 0.0 if math.isinf(seconds) else seconds


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


def _setting(text: str) -> tuple[list[str], Any]:
    """An attribute's path from the jobspec's root, and its value: JSON if it reads as such, or else text."""
    key, equals, written = text.partition("=")
    path = key.removeprefix(".").removeprefix("attributes.").split(".")
    if not key.startswith((".", "attributes.", "system.", "user.")):
        path.insert(0, "system")
    if "" in path or len(path) > _MOST_KEYS or key.startswith("^"):
        raise FormatError(f"bad attribute {quoted(text)}: write it like sched.gang.name=train")
    try:
        value = json.loads(written, parse_float=_finite, parse_constant=_finite) if equals else 1
    except (ValueError, RecursionError):
        value = written
    return ["attributes", *path], value


def _count(short: str, long: str, name: str, text: str, least: int = 1) -> Any:
    return click.option(short, long, name, type=click.IntRange(least), metavar="N", help=text)


job_options = with_options(
    _count("-N", "--nodes", "nodes", "Nodes. Without -n they are whole."),
    _count("-n", "--ntasks", "slots", "Tasks in all. [default: 1, or one a node]"),
    _count("-c", "--cores-per-task", "cores", "Cores for each task. [default: 1]"),
    _count("-g", "--gpus-per-task", "gpus", "GPUs for each task.", least=0),
    click.option(
        "-m", "--memory", "--mem", type=parsed(parse_memory), metavar="SIZE", help="For each task, as in 16G."
    ),
    click.option("-x", "--exclusive", is_flag=True, help="Take whole nodes."),
    click.option(
        "--shape", type=parsed(parse_shape), metavar="SHAPE", help="RFC 46, as in 'slot=4/[core=8;gpu]'."
    ),
    click.option(
        "-t", "--time-limit", type=parsed(_time_limit), metavar="TIME", help="Minutes, or as in 30s or 2h."
    ),
    click.option(
        "--requires", type=parsed(parse_requires), multiple=True, metavar="QUERY",
        help="Properties, host:NAMES or rank:IDS, with and, or and not.",
    ),
    click.option("--name", "--job-name", metavar="NAME", help="The job's name."),
    click.option("-q", "--queue", metavar="NAME", help="The job's queue."),
    click.option(
        "--priority", "--urgency", type=click.IntRange(0, 2**32 - 1), default=DEFAULT_PRIORITY, metavar="N",
        show_default=True, help="Higher goes first.",
    ),
    click.option(
        "--preempt", type=click.Choice(get_args(PreemptMode)),
        help="Give way so to higher priorities: at any time, or from -S preemptible-after=TIME.",
    ),
    click.option(
        "-S", "--setattr", "settings", type=parsed(_setting), multiple=True, metavar="KEY=VALUE",
        help="An attribute under attributes.system, as in sched.within=rack.",
    ),
)  # fmt: skip


class JobFlags(Struct):
    nodes: int | None
    slots: int | None
    cores: int | None
    gpus: int | None
    memory: int | None
    exclusive: bool
    shape: list[dict[str, Any]] | None
    time_limit: float | None
    requires: Sequence[dict[str, Any]]
    name: str | None
    queue: str | None
    priority: int
    preempt: str | None
    settings: Sequence[tuple[list[str], Any]]

    @property
    def has_counts(self) -> bool:
        return any((self.nodes, self.slots, self.cores, self.gpus, self.exclusive))

    def jobspec(self, command: Sequence[str]) -> Jobspec:
        if self.shape and self.has_counts:
            raise click.UsageError("a shape says it all: leave out -N, -n, -c, -g and -x")
        whole = self.exclusive or bool(self.nodes and not self.slots)
        resources = self.shape or build_resources(
            self.nodes or int(whole), self.slots or 0, self.cores or 1, self.gpus or 0, exclusive=whole
        )
        return self.applied_to(build_jobspec(resources, 0, [_text(word) for word in command]))

    def applied_to(self, original: Jobspec) -> Jobspec:
        """A checked copy with the attributes that the flags set."""
        own = {
            "duration": self.time_limit,
            "job.name": self.name and _text(self.name),
            "queue": self.queue,
            "sched.memory": self.memory and f"{self.memory}MiB",
            "sched.preempt": self.preempt,
            "preemptible-after": self.preempt and 0,
        }
        settings = [
            (["attributes", "system", *key.split(".")], value)
            for key, value in own.items()
            if value is not None
        ]
        jobspec = deepcopy(original)
        for path, value in (*settings, *self.settings):
            _object_at(jobspec, path[:-1])[path[-1]] = value
        for constraint in self.requires:
            require(jobspec, constraint)
        parse_jobspec(jobspec)
        return jobspec


def require(jobspec: Jobspec, constraint: dict[str, Any]) -> None:
    system = _object_at(jobspec, ["attributes", "system"])
    before = system.get("constraints")
    system["constraints"] = {"and": [before, constraint]} if before else constraint


def _object_at(place: dict[str, Any], path: list[str]) -> dict[str, Any]:
    for key in path:
        if place.get(key) is None:
            place[key] = {}
        if not isinstance(place := place[key], dict):
            raise FormatError(f"cannot set an attribute inside {quoted(key)}, which is not an object")
    return place


def _text(argument: str) -> str:
    """An argument may be any bytes, and JSON only Unicode."""
    return argument.encode(errors="replace").decode()

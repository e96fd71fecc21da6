"""The flags with which `submit`, `run` and `batch` describe a job. Most are those of `flux submit`."""

import json
import math
import time
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, get_args

import click
from msgspec import Struct

from fluxsched.api.schema.id_sets import Runs, idset_of_runs
from fluxsched.api.schema.messages import DEFAULT_PRIORITY, MAX_RESTARTS, MAX_SUBMIT
from fluxsched.cli.connection import parsed, with_options
from fluxsched.cli.job_ids import parse_jobs
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.jobspec_builder import build_jobspec, build_resources
from fluxsched.formats.memory import parse_memory
from fluxsched.formats.request import PreemptMode
from fluxsched.formats.requires import parse_requires
from fluxsched.formats.shape import parse_shape
from fluxsched.formats.share import WHOLE, parse_share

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


def _amount(text: str) -> tuple[str, int]:
    name, equals, number = text.partition("=")
    if not name or (equals and not (number.isascii() and number.isdecimal() and len(number) < 19)):
        raise FormatError(f"bad count {quoted(text)}: write a name and a whole number, as in solver=2")
    return name, int(number or 1)


def _begin(text: str) -> float:
    from fluxsched.cli.times import parse_time

    return parse_time(text, time.time())


def _after(flag: str, text: str) -> Any:
    return click.option(flag, type=parsed(parse_jobs), multiple=True, metavar="JOBS", help=text)


def _count(short: str, long: str, name: str, text: str, least: int = 1) -> Any:
    return click.option(short, long, name, type=click.IntRange(least), metavar="N", help=text)


job_options = with_options(
    _count("-N", "--nodes", "nodes", "Nodes. Without -n they are whole."),
    _count("-n", "--ntasks", "slots", "Tasks in all. [default: 1, or one a node]"),
    _count("-c", "--cores-per-task", "cores", "Cores for each task. [default: 1]"),
    _count("-g", "--gpus-per-task", "gpus", "GPUs for each task.", least=0),
    click.option(
        "--gpu-share", type=parsed(parse_share), metavar="SHARE", help="A part of one GPU, as in 0.25."
    ),
    click.option(
        "--gpu-memory", type=parsed(parse_memory), metavar="SIZE", help="A part of one GPU, as in 10G."
    ),
    click.option(
        "--count", "counts", type=parsed(_amount), multiple=True, metavar="NAME=N",
        help="Of one of the cluster's counts, such as licences.",
    ),
    click.option(
        "--count-per-task", "task_counts", type=parsed(_amount), multiple=True, metavar="NAME=N",
        help="Of one of a node's counts, for each task.",
    ),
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
    click.option("--team", metavar="NAME", help="Whose quota it counts against. [default: your first]"),
    _after("--after-ok", "Start only when all of these have succeeded."),
    _after("--after-fail", "Start only when these have ended, and one has not succeeded."),
    _after("--after-any", "Start only when these have ended."),
    click.option("--begin", type=parsed(_begin), metavar="TIME", help="Not before, as in +2h or 18:00."),
    click.option("--end-together", is_flag=True, help="If it fails, end the other members of its gang."),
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

submission_options = with_options(
    click.option(
        "--copies", type=click.IntRange(1, MAX_SUBMIT), default=1, metavar="N", help="Submit N alike."
    ),
    click.option("--hold", is_flag=True, help="Keep it out of the queue until `fluxsched unhold`."),
    click.option("--once", metavar="KEY", help="The same KEY again gives the same jobs, so a retry is safe."),
    click.option("--wait", is_flag=True, help="Return only when it has started."),
    click.option(
        "--dry-run", is_flag=True, help="Print the jobspec, or a manifest's totals; submit nothing."
    ),
)
host_option = click.option(
    "--host", metavar="NAME", help="This host's name in the daemon's inventory, if it differs."
)
lap_option = click.option(
    "--hibernate-at-limit", type=click.IntRange(0, MAX_RESTARTS), default=0, metavar="N",
    help="Up to N times, hibernate at the time limit and wait for a new one.",
)  # fmt: skip


class JobFlags(Struct):
    nodes: int | None
    slots: int | None
    cores: int | None
    gpus: int | None
    gpu_share: int | None
    gpu_memory: int | None
    counts: Sequence[tuple[str, int]]
    task_counts: Sequence[tuple[str, int]]
    memory: int | None
    exclusive: bool
    shape: list[dict[str, Any]] | None
    time_limit: float | None
    requires: Sequence[dict[str, Any]]
    name: str | None
    queue: str | None
    team: str | None
    after_ok: Sequence[Runs]
    after_fail: Sequence[Runs]
    after_any: Sequence[Runs]
    begin: float | None
    end_together: bool
    priority: int
    preempt: str | None
    settings: Sequence[tuple[list[str], Any]]

    @property
    def has_counts(self) -> bool:
        return any((self.nodes, self.slots, self.cores, self.gpus, self.exclusive, self.task_counts))

    @property
    def dependencies(self) -> list[dict[str, str]]:
        """As in RFC 26. The jobs that are to succeed, or to end, make one set."""
        sets = [("afternotok", runs) for runs in self.after_fail]
        for scheme, given in (("afterok", self.after_ok), ("afterany", self.after_any)):
            sets += [(scheme, [run for runs in given for run in runs])] if given else []
        found = [{"scheme": scheme, "value": idset_of_runs(runs)} for scheme, runs in sets]
        return found + ([{"scheme": "begin-time", "value": f"{self.begin:.3f}"}] if self.begin else [])

    def check_one_host(self) -> None:
        if (self.nodes or 1) > 1:
            raise click.UsageError(
                "a command runs on this host alone: leave out -N, or use `fluxsched submit`"
            )

    def make_gang(self, name: str, size: int) -> None:
        own = [(["attributes", "system", "sched", "gang"], {"name": _text(name), "min": size})]
        self.settings, self.end_together = [*own, *self.settings], True

    def jobspec(self, command: Sequence[str], recorded: bool = True) -> Jobspec:
        """Unless it is to be `recorded` whole, only the program's name goes into it."""
        if self.shape and self.has_counts:
            raise click.UsageError("a shape says it all: leave out -N, -n, -c, -g and -x")
        whole = self.exclusive or bool(self.nodes and not self.slots)
        gpus = int(bool(self.gpu_share or self.gpu_memory)) if self.gpus is None else self.gpus
        resources = self.shape or build_resources(
            self.nodes or int(whole), self.slots or 0, self.cores or 1, gpus, exclusive=whole
        )
        for name, count in self.task_counts:
            slot = resources[0] if resources[0]["type"] == "slot" else resources[0]["with"][0]
            slot["with"].append({"type": _text(name), "count": count})
        words = command if recorded else command[:1]
        return self.applied_to(build_jobspec(resources, 0, [_text(word) for word in words]))

    def applied_to(self, original: Jobspec) -> Jobspec:
        """A checked copy with the attributes that the flags set."""
        own = {
            "duration": self.time_limit,
            "job.name": self.name and _text(self.name),
            "queue": self.queue,
            "sched.memory": self.memory and f"{self.memory}MiB",
            "sched.team": self.team and _text(self.team),
            "sched.gpu_share": self.gpu_share and self.gpu_share / WHOLE,
            "sched.gpu_memory": None if self.gpu_memory is None else f"{self.gpu_memory}MiB",
            "sched.preempt": self.preempt,
            "preemptible-after": self.preempt and 0,
        }
        settings = [
            (["attributes", "system", *key.split(".")], value)
            for key, value in own.items()
            if value is not None
        ]
        settings += [(["attributes", "system", "sched", "counts", _text(name)], n) for name, n in self.counts]
        jobspec = deepcopy(original)
        for path, value in (*settings, *self.settings):
            _object_at(jobspec, path[:-1])[path[-1]] = value
        for constraint in self.requires:
            require(jobspec, constraint)
        if dependencies := self.dependencies:
            system = _object_at(jobspec, ["attributes", "system"])
            if isinstance(before := system.get("dependencies") or [], list):  # the daemon refuses any other
                system["dependencies"] = before + dependencies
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

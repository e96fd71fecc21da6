"""A job as the manager keeps it, and what the manager reads from its jobspec and its R."""

import posixpath
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import msgspec
from msgspec import Raw, Struct

from fluxsched.api.schema.messages import Attempt, Job
from fluxsched.formats.attributes import MAX_NAME
from fluxsched.formats.idset import parse_idset, parse_mask, parse_runs
from fluxsched.formats.request import Vertex
from fluxsched.formats.resource_set import Entry, R, merge_entries
from fluxsched.formats.share import WHOLE

GangKey = tuple[int, str]


MAX_ATTEMPTS_KEPT = 100


class Terms(Struct, frozen=True, omit_defaults=True, gc=False):
    """What was asked for beside the jobspec. The jobs of one submission share it."""

    host: str = ""  # whose launcher executes it
    log: str = ""  # the pattern of its path
    retries: int = 0
    end_together: bool = False
    duration: float = 0.0  # of each attempt
    laps: int = 0  # how often it may hibernate at its time limit
    lap_signal: int = 0
    lap_lead: float = 0.0  # seconds before the limit at which that signal is sent


NO_TERMS = Terms()


class StoredJob(Struct, omit_defaults=True, gc=False):
    record: Job
    jobspec: Raw  # with the time limit that is in force
    key: str | None = None
    siblings: int = 0  # further jobs, with the next ids, that the same key stands for
    has_holder: bool = False  # somebody has attached, and can be asked to pause
    held_by_owner: bool = False
    remaining: float | None = None  # of its time limit, while that is stopped
    terms: Terms = NO_TERMS
    array: int = 0  # its array's first id
    gate: int = 0  # while its dependencies are open
    claim: str = ""  # of the keeper that executes it
    launch_by: float = 0.0  # when its resources are taken back, if no keeper has claimed it
    laps: int = 0  # how often it has hibernated at its time limit
    lapping: bool = False  # it is doing so
    regrouping: bool = False  # it is to start again with its gang, once all of that has stopped
    t_queued: float | None = None  # its place in the queue, where that is not `t_submit`

    @property
    def unclaimed(self) -> bool:
        """It is batch work that holds resources, and has not been started."""
        return self.record.batch and self.record.R is not None and not self.claim

    @property
    def gang(self) -> GangKey:
        return self.record.user, self.record.gang

    @property
    def hibernating(self) -> bool:
        return self.record.notice is not None and self.record.notice.action == "hibernate"

    @property
    def stopped(self) -> bool:
        """It has been told to pause, and nothing but the scheduler's word lets it go on."""
        return self.record.state in ("pausing", "paused") and not self.hibernating

    @property
    def ending(self) -> bool:
        return self.record.notice is not None and self.record.notice.action == "end"


def close_attempt(record: Job, cause: str, t_end: float) -> None:
    """Move what the record says of its last start into `attempts`."""
    last = record.attempts[-1].attempt if record.attempts else 0
    if record.attempt > last and record.t_start is not None:
        ended = Attempt(
            record.attempt, record.t_start, t_end, cause, record.exit_code, record.signal, record.log
        )
        record.attempts = (*record.attempts[1 - MAX_ATTEMPTS_KEPT :], ended)
    record.exit_code, record.signal = None, 0


def carry_attempts(ended: StoredJob | None, fresh: StoredJob) -> StoredJob:
    """For a job that is retried after its end."""
    if ended:
        old = msgspec.structs.replace(ended.record)
        close_attempt(old, old.cause, old.t_end or 0.0)
        fresh.record.attempt, fresh.record.attempts = old.attempt, old.attempts
    return fresh


class Totals(NamedTuple):
    nodes: int = 0
    cores: int = 0
    gpus: int = 0


@lru_cache(maxsize=4096)
def _size(idset: str) -> int:
    return sum(last - first + 1 for first, last in parse_runs(idset))


def granted_totals(granted: R) -> Totals:
    nodes = cores = gpus = 0
    for entry in granted.execution.R_lite:
        nodes += (size := _size(entry.rank))
        cores += size * parse_mask(entry.children.core).bit_count()
        gpus += size * parse_mask(entry.children.gpu).bit_count()
    return Totals(nodes, cores, gpus)


def granted_gpu_share(granted: R) -> float:
    extras = granted.execution.fluxsched
    return (
        next((each.thousandths / WHOLE for each in extras.shares if each.type == "gpu"), 0.0)
        if extras
        else 0.0
    )


def union(granted: Iterable[R]) -> list[Entry]:
    """All that these hold together. Jobs that share nodes are joined first, which is the cheap way."""
    masks: dict[str, tuple[int, int]] = {}
    for each in granted:
        for entry in each.execution.R_lite:
            cores, gpus = masks.get(entry.rank, (0, 0))
            masks[entry.rank] = cores | parse_mask(entry.children.core), gpus | parse_mask(entry.children.gpu)
    return merge_entries(Entry(parse_idset(ranks), *ids) for ranks, ids in masks.items())


def least_totals(vertices: tuple[Vertex, ...], node_sizes: frozenset[Totals]) -> Totals:
    """No grant of these resources on such nodes is smaller than this. It names no nodes unless they do."""
    nodes = cores = gpus = 0
    for vertex in vertices:
        inside = least_totals(vertex.children, node_sizes)
        if vertex.type == "node":
            holding = [size for size in node_sizes if size.cores >= inside.cores and size.gpus >= inside.gpus]
            whole = vertex.whole and holding
            inside = Totals(*map(min, zip(*holding, strict=True))) if whole else inside._replace(nodes=1)
        nodes += vertex.count.min * inside.nodes
        cores += vertex.count.min * (inside.cores + (vertex.type == "core"))
        gpus += vertex.count.min * (inside.gpus + (vertex.type == "gpu"))
    return Totals(nodes, cores, gpus)


class _Named(Struct, gc=False):
    name: str | int | float = ""


class _System(Struct, gc=False):
    job: _Named | None = None


class _Attributes(Struct, gc=False):
    system: _System | None = None


class _Task(Struct, gc=False):
    command: list[str] | str = ""


class _Naming(Struct, gc=False):
    tasks: tuple[_Task, ...] = ()
    attributes: _Attributes | None = None


_decode_naming = msgspec.json.Decoder(_Naming).decode
_decode_object = msgspec.json.Decoder(dict[str, Raw] | None).decode


def name_and_command(jobspec: Raw) -> tuple[str, list[str]]:
    """The name is as in Flux: `attributes.system.job.name`, or else the first task's command."""
    try:
        spec = _decode_naming(jobspec)
    except msgspec.DecodeError:
        return "", []
    named = spec.attributes and spec.attributes.system and spec.attributes.system.job
    command = spec.tasks[0].command if spec.tasks else []
    words = [command] if isinstance(command, str) else command
    name = str(named.name) if named and named.name != "" else posixpath.basename("".join(words[:1]))
    return name[:MAX_NAME], words


def with_host(jobspec: Raw, host: str) -> Raw:
    constraint: dict[str, Any] = {"hostlist": [host]}
    path, before = ("attributes", "system", "constraints"), cast(Raw | None, jobspec)
    for key in path:
        before = ((before and _decode_object(before)) or {}).get(key)
    if before and _decode_object(before):
        constraint = {"and": [before, constraint]}
    return _replaced(jobspec, path, constraint)


def with_duration(jobspec: Raw, duration: float) -> Raw:
    return _replaced(jobspec, ("attributes", "system", "duration"), duration)


def _replaced(document: Raw | None, path: tuple[str, ...], value: Any) -> Raw:
    fields: dict[str, Any] = (document and _decode_object(document)) or {}
    fields[path[0]] = _replaced(fields.get(path[0]), path[1:], value) if path[1:] else value
    return Raw(msgspec.json.encode(fields))

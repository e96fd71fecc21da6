"""Reads RFC 14 and RFC 25 jobspecs into what the scheduler needs of them."""

import math
import posixpath
import sys
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from fluxsched.formats.attributes import (
    MAX_NAME,
    RequestTerms,
    Table,
    read_gang,
    read_preemption,
    read_request_terms,
    read_sched,
    read_seconds,
)
from fluxsched.formats.constraint import parse_constraint
from fluxsched.formats.count import Count, parse_count
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.memory import mebibytes
from fluxsched.formats.request import Ask, Request, Vertex, walk

MAX_DEPTH = 32
MAX_VERTICES = 1024
MAX_COUNT_RANGES = 8
MAX_DURATION = 1e12

_LEAVES = ("core", "gpu", "memory")
_VERTEX_KEYS = {"type", "count", "unit", "exclusive", "with", "label"}
_NULL = Raw(b"null")
_LARGEST_CACHED = 2048
_MOST_CACHED_COUNTS = 4


class _System(Struct, gc=False):
    duration: Any = 0.0
    constraints: Raw = _NULL
    queue: str | int | None = None
    bank: Any = None
    sched: Any = None
    preemptible_after: Any = field(default=None, name="preemptible-after")


class _Attributes(Struct, gc=False):
    system: _System | None = None


class _Jobspec(Struct, gc=False):
    resources: Raw
    tasks: Raw = _NULL
    attributes: _Attributes | None = None
    version: int = 1


_decode = msgspec.json.Decoder(_Jobspec).decode
_NO_SYSTEM = _System()
_NO_TERMS = RequestTerms()


def parse_jobspec(source: bytes | Raw | Mapping[str, Any]) -> Ask:
    """Read a jobspec, given as JSON text or as decoded JSON. Equal requests are parsed once."""
    try:
        return _read(_decode(source if isinstance(source, bytes | Raw) else msgspec.json.encode(source)))
    except (msgspec.MsgspecError, FormatError, UnicodeError, TypeError) as fault:
        raise FormatError(f"bad jobspec: {fault}") from None
    except RecursionError:
        raise FormatError("bad jobspec: it is nested too deeply") from None


def _read(spec: _Jobspec) -> Ask:
    system = (spec.attributes and spec.attributes.system) or _NO_SYSTEM
    duration = read_seconds("duration", system.duration)
    if duration > MAX_DURATION:
        if not math.isinf(duration):
            raise FormatError(f"duration is over {MAX_DURATION:.0e} seconds; 0 means no limit")
        duration = 0.0
    queue = "" if system.queue is None else _name("queue", system.queue)
    bank = _name("bank", system.bank) if isinstance(system.bank, str | int) else ""
    resources, constraints = bytes(spec.resources), bytes(system.constraints)
    read = _cached_request if len(resources) + len(constraints) <= _LARGEST_CACHED else _request
    nested = b"flux" in bytes(spec.tasks) and _starts_an_instance(msgspec.json.decode(spec.tasks))
    if system.sched is None and system.preemptible_after is None:
        return Ask(read(resources, constraints, _NO_TERMS), duration, queue, nested=nested, bank=bank)
    sched = read_sched(system.sched)
    terms = read_request_terms(sched)
    request = (_request if len(terms.counts) > _MOST_CACHED_COUNTS else read)(resources, constraints, terms)
    gang, role = read_gang(sched)
    preemption = read_preemption(sched, system.preemptible_after)
    team, preempts = sys.intern(sched.name("team")), sched.flag("preempts", True)
    return Ask(request, duration, queue, gang, role, preemption, nested, team, preempts, bank)


@lru_cache(maxsize=1024)
def _name(key: str, value: str | int) -> str:
    """Cached so that a million jobs share one string."""
    return Table("attributes.system", {key: value}).name(key)


def _starts_an_instance(tasks: Any) -> bool:
    for task in tasks if isinstance(tasks, list) else ():
        command = task.get("command") if isinstance(task, dict) else None
        words = [posixpath.basename(str(word)) for word in command[:8]] if isinstance(command, list) else []
        pairs = set(pairwise(words))
        if "flux-broker" in words or pairs & {("flux", "broker"), ("flux", "start")}:
            return True
    return False


def _vertices(resources: bytes, slot_memory: int) -> tuple[Vertex, ...]:
    return _VertexReader(slot_memory).read_list(msgspec.json.decode(resources), "resources", 1)


def _request(resources: bytes, constraints: bytes, terms: RequestTerms) -> Request:
    vertices = (_cached_vertices if len(resources) <= _LARGEST_CACHED else _vertices)(resources, terms.memory)
    gpus = [vertex for vertex in walk(vertices) if vertex.type == "gpu"]
    if terms.gpu_share or terms.gpu_memory:
        if not gpus:
            key = "gpu_share" if terms.gpu_share else "gpu_memory"
            raise FormatError(f"sched.{key} is a part of each GPU that the job asks for, but it asks for 0")
        if any(gpu.exclusive for gpu in gpus):
            raise FormatError("an exclusive gpu cannot be shared by sched.gpu_share or sched.gpu_memory")
    elif any(gpu.exclusive is False for gpu in gpus):
        raise FormatError("a gpu that is not exclusive needs a sched.gpu_share or sched.gpu_memory")
    constraint = msgspec.json.decode(constraints)
    return Request(vertices, None if constraint in (None, {}) else parse_constraint(constraint), *terms[1:])


_cached_vertices = lru_cache(maxsize=4096)(_vertices)  # shared by jobs that differ only in their hosts
_cached_request = lru_cache(maxsize=4096)(_request)


class _VertexReader:
    def __init__(self, slot_memory: int) -> None:
        self.slot_memory = slot_memory
        self.vertices = self.ranges = 0

    def read_list(self, items: object, path: str, depth: int) -> tuple[Vertex, ...]:
        if depth > MAX_DEPTH:
            raise FormatError(f"resources are nested more than {MAX_DEPTH} deep")
        if not isinstance(items, list) or not items:
            raise FormatError(f"{path} must be a list of at least one resource")
        self.vertices += len(items)
        if self.vertices > MAX_VERTICES:
            raise FormatError(f"resources have more than {MAX_VERTICES} vertices")
        return tuple(self._read(item, f"{path}[{index}]", depth) for index, item in enumerate(items))

    def _read(self, item: object, path: str, depth: int) -> Vertex:
        kind = item.get("type") if isinstance(item, dict) else None
        if not (isinstance(item, dict) and kind and isinstance(kind, str) and "count" in item):
            raise FormatError(f"{path} must be an object with a type and a count")
        if unknown := item.keys() - _VERTEX_KEYS:
            raise FormatError(f"{path} has the key {quoted(min(unknown))}, which is not supported")
        for key, wanted in (("exclusive", bool), ("unit", str), ("label", str)):
            if key in item and not isinstance(item[key], wanted):
                raise FormatError(f"{path}.{key} must be a {'boolean' if wanted is bool else 'string'}")
        if max(len(kind), len(item.get("unit", ""))) > MAX_NAME:
            raise FormatError(f"{path}: a type or unit has at most {MAX_NAME} characters")
        if kind in _LEAVES and "with" in item:
            raise FormatError(f"{path}: a {kind} cannot hold other resources")
        try:
            vertex = Vertex(kind, parse_count(item["count"]), (), item.get("exclusive"), item.get("unit", ""))
            if kind == "memory":
                mebibytes(1, vertex.unit)
        except FormatError as fault:
            raise FormatError(f"{path}: {fault}") from None
        self.ranges += not vertex.count.fixed
        if self.ranges > MAX_COUNT_RANGES:
            raise FormatError(f"resources have more than {MAX_COUNT_RANGES} count ranges")
        if "with" not in item and kind != "slot":
            return vertex
        children = self.read_list(item.get("with"), f"{path}.with", depth + 1)
        return replace(vertex, children=self._with_memory(children) if kind == "slot" else children)

    def _with_memory(self, children: tuple[Vertex, ...]) -> tuple[Vertex, ...]:
        """Add `sched.memory` to a slot, or to each node where the slot is made of nodes."""
        if not self.slot_memory:
            return children
        if any(child.type == "node" for child in children):
            return tuple(
                replace(child, children=self._with_memory(child.children), exclusive=child.whole)
                for child in children
            )
        return (*children, Vertex("memory", Count(self.slot_memory, self.slot_memory), unit="MiB"))

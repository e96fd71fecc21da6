"""R's `scheduling` key: the topology that it describes, and the part of it that goes with a grant.

It imports only from `formats`.
"""

from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.extras import HeldExtras, read_extras
from fluxsched.formats.resource_set import ResourceSet, RLite, read_entries
from fluxsched.formats.scheduling.fitting import ranks_of
from fluxsched.formats.scheduling.graph import CONDENSED, Graph, read_graph
from fluxsched.formats.scheduling.jgf import JgfKey
from fluxsched.formats.scheduling.key import MatchFormat, SchedulingKey
from fluxsched.formats.scheduling.treepool import TreePoolKey
from fluxsched.formats.topology import Device

__all__ = ["MatchFormat", "SchedulingKey", "condense", "granted_devices", "read_scheduling"]

_FLUXION = ("fluxion", "fluxion:", "fluxion:jgf", "fluxion:jgf_shorthand")
_FAULTS = (FormatError, msgspec.DecodeError, UnicodeError, RecursionError)


class _Condensed(Struct):
    writer: str
    condensed: Graph


class _Execution(Struct):
    R_lite: list[RLite]
    fluxsched: HeldExtras | None = None


class _Granted(Struct):
    execution: _Execution
    scheduling: Raw = Raw()


def read_scheduling(
    resources: ResourceSet, match_format: MatchFormat | Literal[""] = ""
) -> SchedulingKey | None:
    """The key, fitted to the ranks and ids that R has. None where there is no key."""
    if not resources.scheduling:
        return None
    try:
        key = _read(resources.scheduling, resources)
    except _FAULTS as fault:
        raise FormatError(f"bad scheduling key in R: {fault}") from None
    key.match_format = match_format or "rv1"
    return key


def _read(key: dict[str, Any] | Raw, resources: ResourceSet) -> SchedulingKey:
    if isinstance(key, Raw):  # one so long is most likely a graph, and each pass over it counts
        if (graph := read_graph(key)) and graph.writer in _FLUXION:
            return JgfKey(graph, resources)
        key = msgspec.json.decode(key, type=dict[str, Any])
    writer = key.get("writer", "fluxion")
    if writer in _FLUXION:
        if not (graph := read_graph(msgspec.json.encode(key))):
            raise FormatError("it has no graph with lists of nodes and edges")
        return JgfKey(graph, resources)
    if writer == CONDENSED:
        return JgfKey(msgspec.convert(key, _Condensed).condensed.checked(), resources)
    if isinstance(writer, str) and writer.partition(":")[0].removeprefix("flux.resource.") == "TreePool":
        return TreePoolKey(key, resources)
    raise FormatError(f"it has the unknown writer {quoted(writer)}: use TreePool or fluxion")


def condense(resources: ResourceSet) -> None:
    """Replaces a long graph with a short form that `read_scheduling` reads alike, for whoever must keep R."""
    if isinstance(resources.scheduling, Raw):
        try:
            graph = read_graph(resources.scheduling)
        except _FAULTS:
            return  # the scheduler says what is wrong, and does without
        if graph and graph.writer in _FLUXION:
            resources.scheduling = Raw(msgspec.json.encode(_Condensed(CONDENSED, graph)))


def granted_devices(r: bytes | Raw, key: SchedulingKey | None) -> list[Device]:
    """The drives and other devices of a running job, by what this scheduler or Fluxion wrote in its R."""
    try:
        granted = msgspec.json.decode(r, type=_Granted)
        if held := granted.execution.fluxsched:
            return read_extras(held, ranks_of(read_entries(granted.execution.R_lite))).devices
        return key.devices_in(granted.scheduling) if key and granted.scheduling else []
    except _FAULTS as fault:
        raise FormatError(f"bad R: {fault}") from None

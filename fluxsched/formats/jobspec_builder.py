"""Writes jobspecs from the counts that `flux submit` takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from fluxsched.formats.errors import FormatError


def build_resources(
    nodes: int = 0, slots: int = 0, cores: int = 1, gpus: int = 0, memory: int = 0, exclusive: bool = False
) -> list[dict[str, Any]]:
    """`slots` in all, each with `cores`, `gpus` and `memory` (MiB), spread evenly over `nodes` if given."""
    if exclusive and not nodes:
        raise FormatError("an exclusive job needs a number of nodes")
    if slots and nodes > slots:
        raise FormatError(f"{slots} tasks cannot cover {nodes} nodes")
    inside: list[dict[str, Any]] = [{"type": "core", "count": cores}]
    if gpus:
        inside.append({"type": "gpu", "count": gpus})
    if memory:
        inside.append({"type": "memory", "count": memory, "unit": "MiB"})
    count = -(-(slots or nodes) // nodes) if nodes else slots or 1
    slot = {"type": "slot", "count": count, "label": "task", "with": inside}
    if not nodes:
        return [slot]
    return [{"type": "node", "count": nodes, "with": [slot]} | ({"exclusive": True} if exclusive else {})]


def build_jobspec(
    resources: list[dict[str, Any]],
    duration: float = 0,
    command: Sequence[str] = ("true",),
    system: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A jobspec with one task in each slot. `system` holds further `attributes.system` keys."""
    tasks = [
        {"command": list(command), "slot": label, "count": {"per_slot": 1}} for label in _labels(resources)
    ]
    attributes = {"system": {"duration": duration, **(system or {})}}
    return {"version": 1, "resources": resources, "tasks": tasks, "attributes": attributes}


def _labels(resources: list[dict[str, Any]]) -> list[str]:
    own = [vertex.get("label", "task") for vertex in resources if vertex.get("type") == "slot"]
    return own + [label for vertex in resources for label in _labels(vertex.get("with", []))]

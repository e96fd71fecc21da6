"""Priority classes, as the priorities of jobs."""

from typing import Annotated

from msgspec import Meta, Struct

from fluxsched.formats.errors import quoted
from fluxsched.importers.kubernetes.objects import Object, Objects, read_fields

_BUILT_IN = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
_KUEUE_LABEL = "kueue.x-k8s.io/priority-class"
_USUAL = 16  # a job's priority where none is given, as 0 is a pod's


class _PriorityClass(Struct, rename="camel"):
    value: Annotated[int, Meta(ge=-(2**31), lt=2**31)]
    global_default: bool = False


def _read(priority_class: Object) -> _PriorityClass:
    with priority_class.blamed():
        return read_fields(priority_class.raw, _PriorityClass, "its fields")


def class_value(name: str, objects: Objects, kind: str = "PriorityClass") -> int | None:
    """None, and a note, for a class that is not in the files."""
    if not name:
        return None
    for each in objects.of(kind):
        if each.name == name:
            return _read(each).value
    if name not in _BUILT_IN:
        objects.notes[f"the {kind} {quoted(name)} has no effect: add its manifest to the files given"] = None
    return _BUILT_IN.get(name)


def default_value(objects: Objects) -> int | None:
    classes = map(_read, objects.of("PriorityClass"))
    return min((each.value for each in classes if each.global_default), default=None)


def workload_value(workload: Object, objects: Objects) -> int | None:
    """The class that a whole job or group names, which outranks those of its pods."""
    kueue = class_value(str(workload.metadata.labels.get(_KUEUE_LABEL, "")), objects, "WorkloadPriorityClass")
    if kueue is not None or workload.kind == "Pod":
        return kueue
    return class_value(str(workload.spec.get("priorityClassName", "")), objects)


def job_priority(value: int | None) -> int | None:
    """Only 15 priorities lie below the usual one, so negative values fall by one for each doubling."""
    if value is None:
        return None
    return _USUAL + value if value >= 0 else max(1, _USUAL - (-value).bit_length())

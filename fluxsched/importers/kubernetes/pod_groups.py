"""The PodGroups of scheduler-plugins and Volcano, and the pods that name them."""

from msgspec import Struct

from fluxsched.formats.errors import FormatError
from fluxsched.importers.kubernetes.members import Gang, PodSet, Submission, level_of
from fluxsched.importers.kubernetes.objects import (
    WORKLOADS,
    Number,
    Object,
    Objects,
    Raw,
    Template,
    read_fields,
)
from fluxsched.importers.kubernetes.pods import read_pod
from fluxsched.importers.kubernetes.quantities import Size, parse_amounts

_GROUP_KEYS = (
    "scheduling.x-k8s.io/pod-group",
    "pod-group.scheduling.sigs.k8s.io",
    "scheduling.k8s.io/group-name",
    "scheduling.volcano.sh/group-name",
)
_ROLE_KEYS = ("volcano.sh/task-spec", "spark-role")


class _PodGroup(Struct, rename="camel"):
    min_member: Number = 1
    min_task_member: dict[str, Number] = {}
    min_resources: Raw = {}
    schedule_timeout_seconds: Number | None = None
    network_topology: Raw = {}


class _Workload(Struct, rename="camel"):
    template: Template
    replicas: Number = 1
    parallelism: Number = 1
    completions: Number | None = None
    active_deadline_seconds: Number = 0


def add_pods(submission: Submission, objects: Objects) -> None:
    """A pod that names no group is a job of its own."""
    members: dict[str, list[PodSet]] = {group.full_name: [] for group in objects.of("PodGroup")}
    for workload in objects.of(*WORKLOADS):
        with workload.blamed():
            pods, group = _read_workload(workload, objects)
            if group:
                members[objects.find("PodGroup", group, workload.namespace).full_name].append(pods)
            else:
                submission.add_pods(pods, {})
    for each in objects.of("PodGroup"):
        with each.blamed():
            sets = members[each.full_name]
            submission.add_gang(_read_group(each, sets), sets)


def _read_workload(workload: Object, objects: Objects) -> tuple[PodSet, str]:
    if workload.kind == "Pod":
        spec = _Workload(Template(workload.metadata, workload.spec))
    else:
        spec = read_fields(workload.spec, _Workload, "spec")
    count = spec.parallelism if workload.kind == "Job" else spec.replicas
    count = count if spec.completions is None else min(count, spec.completions)
    path = "spec" if workload.kind == "Pod" else "spec.template.spec"
    pod = read_pod(spec.template, workload.namespace, objects, path)
    pod.deadline = min(filter(None, (pod.deadline, spec.active_deadline_seconds)), default=0)
    marks = spec.template.metadata.labels | spec.template.metadata.annotations
    group, role = (
        next((str(marks[key]) for key in keys if key in marks), "") for keys in (_GROUP_KEYS, _ROLE_KEYS)
    )
    return PodSet(workload.name, role, count, pod), group


def _read_group(group: Object, sets: list[PodSet]) -> Gang:
    spec = read_fields(group.spec, _PodGroup, "spec", "queue priorityClassName")
    if not any(pods.count for pods in sets):
        raise FormatError(
            f"no pod names it: add its pods, with the label {_GROUP_KEYS[0]} or Volcano's annotation"
        )
    amounts = parse_amounts(spec.min_resources)
    # Volcano's controller also writes each amount under the names that quotas use.
    floor = Size.of({name: amount for name, amount in amounts.items() if not _is_for_quotas(name)})
    gang = Gang(group.full_name, max(spec.min_member, 1), {}, floor, spec.schedule_timeout_seconds)
    gang.within = level_of(spec.network_topology)
    # Volcano heeds the tasks' minimums only where they fit in the group's.
    if 0 < sum(spec.min_task_member.values()) <= gang.min:
        for pods in sets:
            pods.role = pods.role or "default"
        least = {pods.role: 0 for pods in sets} | spec.min_task_member
        gang.roles = {role: {"min": number} for role, number in least.items()}
    return gang


def _is_for_quotas(name: str) -> bool:
    return name == "pods" or name.startswith(("count/", "requests.", "limits."))

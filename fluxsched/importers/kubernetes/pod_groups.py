"""The PodGroups of scheduler-plugins and Volcano, and the pods that name them."""

from msgspec import Struct

from fluxsched.formats.errors import FormatError, quoted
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
from fluxsched.importers.kubernetes.pod_spec import GROUP_LABEL, group_of, role_of
from fluxsched.importers.kubernetes.pods import read_pod
from fluxsched.importers.kubernetes.priorities import workload_value
from fluxsched.importers.kubernetes.quantities import Amounts, Size, parse_amounts

_KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"
_KUEUE_LEAST = "kueue.x-k8s.io/job-min-parallelism"
_ADMITTED_WHOLE = ("Job", "StatefulSet")  # Kueue admits a Deployment's pods one by one


class PodGroupSpec(Struct, rename="camel"):
    """Either kind, in a manifest or in a live cluster."""

    min_member: Number = 1
    min_task_member: dict[str, Number] = {}
    min_resources: Raw = {}
    schedule_timeout_seconds: Number | None = None
    network_topology: Raw = {}
    priority_class_name: str = ""

    def floor(self) -> Amounts:
        """Volcano's controller also writes each amount under the names that quotas use."""
        return {
            name: amount
            for name, amount in parse_amounts(self.min_resources).items()
            if name != "pods" and not name.startswith(("count/", "requests.", "limits."))
        }

    def role_minimums(self) -> dict[str, int]:
        """Volcano heeds the tasks' minimums only where they fit in the group's."""
        return (
            self.min_task_member if 0 < sum(self.min_task_member.values()) <= max(self.min_member, 1) else {}
        )


class _Workload(Struct, rename="camel"):
    template: Template
    replicas: Number = 1
    parallelism: Number = 1
    completions: Number | None = None
    active_deadline_seconds: Number = 0


def add_pods(submission: Submission, objects: Objects) -> None:
    """A pod that names no group is a job of its own, unless Kueue would admit it with its siblings."""
    members: dict[str, list[PodSet]] = {group.full_name: [] for group in objects.of("PodGroup")}
    for workload in objects.of(*WORKLOADS):
        with workload.blamed():
            pods, group = _read_workload(workload, objects)
            if group:
                members[objects.find("PodGroup", group, workload.namespace).full_name].append(pods)
            elif gang := _kueue_gang(workload, pods):
                submission.add_gang(gang, [pods])
            else:
                submission.add_pods(pods, {})
    for each in objects.of("PodGroup"):
        with each.blamed():
            sets = members[each.full_name]
            submission.add_gang(_read_group(each, sets, objects), sets)


def _read_workload(workload: Object, objects: Objects) -> tuple[PodSet, str]:
    if workload.kind == "Pod":
        spec = _Workload(Template(workload.metadata, workload.spec))
    else:
        spec = read_fields(workload.spec, _Workload, "spec")
        if "resources" in workload.spec:
            raise FormatError("spec.resources would be ignored: indent `resources` to stand in a container")
    count = spec.parallelism if workload.kind == "Job" else spec.replicas
    count = count if spec.completions is None else min(count, spec.completions)
    path = "spec" if workload.kind == "Pod" else "spec.template.spec"
    pod = read_pod(spec.template, workload.namespace, objects, path)
    pod.deadline = min(filter(None, (pod.deadline, spec.active_deadline_seconds)), default=0)
    marks = spec.template.metadata.labels | spec.template.metadata.annotations
    if (priority := workload_value(workload, objects)) is not None:
        pod.priority = priority
    return PodSet(workload.name, role_of(marks), count, pod), group_of(marks)[0]


def _read_group(group: Object, sets: list[PodSet], objects: Objects) -> Gang:
    spec = read_fields(group.spec, PodGroupSpec, "spec", "queue")
    if not any(pods.count for pods in sets):
        raise FormatError(
            f"no pod names it: add its pods, with the label {GROUP_LABEL} or Volcano's annotation"
        )
    gang = Gang(
        group.full_name, max(spec.min_member, 1), {}, Size.of(spec.floor()), spec.schedule_timeout_seconds
    )
    gang.within, gang.priority = level_of(spec.network_topology), workload_value(group, objects)
    if minimums := spec.role_minimums():
        for pods in sets:
            pods.role = pods.role or "default"
        least = {pods.role: 0 for pods in sets} | minimums
        gang.roles = {role: {"min": number} for role, number in least.items()}
    return gang


def _kueue_gang(workload: Object, pods: PodSet) -> Gang | None:
    marks = workload.metadata.annotations | workload.metadata.labels
    if not marks.get(_KUEUE_QUEUE) or workload.kind not in _ADMITTED_WHOLE or not pods.count:
        return None
    least = str(marks.get(_KUEUE_LEAST, pods.count))
    if not (least.isascii() and least.isdigit() and len(least) < 10 and 0 < int(least) <= pods.count):
        raise FormatError(f"{_KUEUE_LEAST} must be from 1 to {pods.count}, not {quoted(least)}")
    return Gang(workload.full_name, int(least))

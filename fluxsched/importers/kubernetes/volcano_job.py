"""Volcano's Job: each task is a role."""

from msgspec import Struct

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.importers.kubernetes.members import Gang, PodSet, Submission, level_of
from fluxsched.importers.kubernetes.objects import (
    Number,
    Object,
    Objects,
    Raw,
    Template,
    read_fields,
    unsupported,
)
from fluxsched.importers.kubernetes.pods import read_pod
from fluxsched.importers.kubernetes.priorities import workload_value

_HARMLESS = """
    schedulerName volumes policies plugins runningEstimate queue maxRetry ttlSecondsAfterFinished
    priorityClassName priorityClass minSuccess
"""


class _Task(Struct, rename="camel"):
    template: Template
    name: str | int = ""
    replicas: Number = 0
    min_available: Number | None = None
    topology_policy: str = "none"


class _Job(Struct, rename="camel"):
    tasks: list[Raw]
    min_available: Number = 0
    network_topology: Raw = {}


def add_volcano_job(submission: Submission, job: Object, objects: Objects) -> None:
    spec = read_fields(job.spec, _Job, "spec", _HARMLESS)
    sets = []
    least: dict[str, int] = {}
    for index, raw in enumerate(spec.tasks):
        task = read_fields(raw, _Task, f"spec.tasks[{index}]", "policies maxRetry dependsOn volumes")
        role = str(task.name) or f"default{index}"
        if task.topology_policy not in ("", "none", "best-effort"):
            raise unsupported(f"the topologyPolicy {quoted(task.topology_policy)}")
        if role in least:
            raise FormatError(f"two tasks are named {quoted(role)}")
        least[role] = task.replicas if task.min_available is None else task.min_available
        if least[role] > task.replicas:
            raise FormatError(f"the task {quoted(role)} has a minAvailable above its replicas")
        pod = read_pod(task.template, job.namespace, objects, f"spec.tasks[{index}].template.spec")
        sets += [PodSet(f"{job.name}-{role}", role, task.replicas, pod)] if task.replicas else []
    gang = Gang(job.full_name, spec.min_available or sum(least.values()) or 1)
    if gang.min > (replicas := sum(pods.count for pods in sets)):
        raise FormatError(f"it needs {gang.min} pods to start, but its tasks have {replicas} replicas")
    # Volcano heeds the tasks' minimums only where they fit in the job's.
    heeded = sum(least.values()) <= gang.min
    gang.roles = {pods.role: {"min": least[pods.role] if heeded else 0, "max": pods.count} for pods in sets}
    gang.within = level_of(spec.network_topology)
    gang.priority = workload_value(job, objects)
    submission.add_gang(gang, sets)

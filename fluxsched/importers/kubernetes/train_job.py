"""Kubeflow's TrainJob with its runtime. As in its coscheduling plugin, every pod set is in the gang."""

from typing import Any, Literal

from msgspec import Struct, field

from fluxsched.formats.errors import FormatError
from fluxsched.importers.kubernetes.members import Gang, PodSet, Submission, level_of
from fluxsched.importers.kubernetes.objects import (
    Metadata,
    Number,
    Object,
    Objects,
    Raw,
    Template,
    read_fields,
)
from fluxsched.importers.kubernetes.pods import read_pod
from fluxsched.importers.kubernetes.priorities import workload_value

_STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
_NODE = "node"  # the name of the training container, and of an MPI runtime's workers


class _RuntimeRef(Struct, rename="camel"):
    name: str
    kind: Literal["ClusterTrainingRuntime", "TrainingRuntime"] = "ClusterTrainingRuntime"


class _Trainer(Struct, rename="camel"):
    num_nodes: Number | None = None
    resources_per_node: Raw = {}
    command: list[Any] = []
    args: list[Any] = []


class _RuntimePatch(Struct, rename="camel"):
    training_runtime_spec: Raw = {}


class _Target(Struct, rename="camel"):
    name: str


class _Override(Struct, rename="camel"):
    target_jobs: list[_Target]


class _TrainJob(Struct, rename="camel"):
    runtime_ref: _RuntimeRef
    trainer: Raw = {}
    labels: Raw = {}  # this and the next go to its JobSet
    annotations: Raw = {}
    runtime_patches: list[_RuntimePatch] = []
    pod_template_overrides: list[Raw] = []  # this and the next are earlier releases' forms of a patch
    pod_spec_overrides: list[Raw] = []
    active_deadline_seconds: Number = 0


class _JobSpec(Struct, rename="camel"):
    template: Raw
    parallelism: Number = 1


class _JobTemplate(Struct, rename="camel"):
    spec: _JobSpec
    metadata: Metadata = field(default_factory=Metadata)


class _ReplicatedJob(Struct, rename="camel"):
    name: str
    template: _JobTemplate
    replicas: Number = 1


class _JobSetSpec(Struct, rename="camel"):
    replicated_jobs: list[_ReplicatedJob]


class _JobSet(Struct, rename="camel"):
    spec: _JobSetSpec
    metadata: Metadata = field(default_factory=Metadata)


class _Mpi(Struct, rename="camel"):
    run_launcher_as_node: bool = False


class _MlPolicy(Struct, rename="camel"):
    num_nodes: Number = 1
    mpi: _Mpi | None = None


class _GroupSource(Struct, rename="camel"):
    schedule_timeout_seconds: Number | None = None
    network_topology: Raw = {}


class _Runtime(Struct, rename="camel"):
    template: _JobSet
    ml_policy: _MlPolicy | None = None
    pod_group_policy: dict[str, _GroupSource] = {}


def add_train_job(submission: Submission, job: Object, objects: Objects) -> None:
    spec = read_fields(job.spec, _TrainJob, "spec", "initializer suspend managedBy")
    Metadata(labels=spec.labels, annotations=spec.annotations).check_placement()
    trainer = read_fields(spec.trainer, _Trainer, "spec.trainer", "image env numProcPerNode")
    raw = objects.find(spec.runtime_ref.kind, spec.runtime_ref.name, job.namespace).spec
    for patch in spec.runtime_patches:
        raw = _merge(raw, patch.training_runtime_spec)
    runtime = read_fields(raw, _Runtime, "its runtime's spec", "")
    runtime.template.metadata.check_placement()
    sets = []
    for replicated in runtime.template.spec.replicated_jobs:
        replicated.template.metadata.check_placement()
        count, trains = _count(replicated, runtime.ml_policy, trainer)
        template = _overridden(replicated, spec)
        template = _with_trainer(template, trainer) if trains else template
        pod = read_pod(template, job.namespace, objects, f"replicatedJobs[{replicated.name}].template.spec")
        sets += [PodSet(f"{job.name}-{replicated.name}", replicated.name, count, pod)] if count else []
    roles = {pods.role: {"min": pods.count, "max": pods.count} for pods in sets}
    if not sets or len(roles) < len(sets):
        raise FormatError("its runtime needs replicatedJobs that have pods, each with its own name")
    gang = Gang(job.full_name, sum(pods.count for pods in sets), roles, priority=workload_value(job, objects))
    for source in runtime.pod_group_policy.values():
        gang.timeout, gang.within = source.schedule_timeout_seconds, level_of(source.network_topology)
    submission.add_gang(gang, sets, spec.active_deadline_seconds)


def _count(job: _ReplicatedJob, policy: _MlPolicy | None, trainer: _Trainer) -> tuple[int, bool]:
    """How many pods the set has, and whether the TrainJob's `trainer` applies to them."""
    trains = job.template.metadata.labels.get(_STEP) == "trainer"
    count = policy.num_nodes if trains and policy else job.template.spec.parallelism
    if policy and policy.mpi:
        launcher_trains = policy.mpi.run_launcher_as_node
        if job.name == _NODE and trainer.num_nodes is not None:
            count = max(trainer.num_nodes - 1, 1) if launcher_trains else trainer.num_nodes
        trains |= launcher_trains and job.name == _NODE
    elif trains and trainer.num_nodes is not None:
        count = trainer.num_nodes
    return count * job.replicas, trains


def _overridden(job: _ReplicatedJob, spec: _TrainJob) -> Template:
    raw = job.template.spec.template
    for overrides, of_spec in ((spec.pod_spec_overrides, True), (spec.pod_template_overrides, False)):
        for override in overrides:
            if _Target(job.name) in read_fields(override, _Override, "an override").target_jobs:
                patch = {name: value for name, value in override.items() if name != "targetJobs"}
                raw = _merge(raw, {"spec": patch} if of_spec else patch)
    return read_fields(raw, Template, "a pod template")


def _with_trainer(template: Template, trainer: _Trainer) -> Template:
    containers = template.spec.get("containers")
    if not isinstance(containers, list) or _NODE not in map(_name, containers):
        if trainer.resources_per_node:
            raise FormatError(f"resourcesPerNode is for the container named {_NODE}, which its runtime lacks")
        return template
    changes = {"resources": trainer.resources_per_node, "command": trainer.command, "args": trainer.args}
    container = {"name": _NODE} | {name: value for name, value in changes.items() if value}
    return Template(template.metadata, _merge(template.spec, {"containers": [container]}))


def _name(item: object) -> str | None:
    return str(item["name"]) if isinstance(item, dict) and "name" in item else None


def _merge(base: Any, patch: Any) -> Any:
    """A strategic merge: objects by key, and lists of named items by name."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: _merge(base.get(key), value) for key, value in patch.items()}
    if isinstance(base, list) and isinstance(patch, list) and all(map(_name, base + patch)):
        merged = {_name(item): item for item in base}
        return list(
            (merged | {_name(item): _merge(merged.get(_name(item)), item) for item in patch}).values()
        )
    return patch

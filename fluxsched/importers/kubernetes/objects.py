"""The objects in a set of manifests, and the reading of their fields."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.importers.kubernetes.slips import check_slips

Number = Annotated[int, Meta(ge=0, lt=2**31)]
Raw = dict[str, Any]

WORKLOADS = ("Pod", "Job", "Deployment", "ReplicaSet", "ReplicationController", "StatefulSet")

_CLUSTER_WIDE = ("ClusterTrainingRuntime", "RuntimeClass", "PriorityClass", "WorkloadPriorityClass")
_READ = {*WORKLOADS, *_CLUSTER_WIDE, "TrainJob", "TrainingRuntime", "VolcanoJob", "PodGroup", "LimitRange"}
_WITHOUT_PODS = {
    *("Namespace", "ConfigMap", "Secret", "Service", "Ingress", "NetworkPolicy", "PodDisruptionBudget"),
    *("ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"),
    *("PersistentVolume", "PersistentVolumeClaim", "StorageClass", "ResourceQuota"),
    *("Queue", "LocalQueue", "ClusterQueue", "ResourceFlavor"),
}
_PLACING_ANNOTATIONS = (
    "alpha.jobset.sigs.k8s.io/exclusive-topology",
    "kueue.x-k8s.io/podset-required-topology",
    "kueue.x-k8s.io/podset-slice-required-topology",
    "volcano.sh/task-topology-affinity",
    "volcano.sh/task-topology-anti-affinity",
    "volcano.sh/network-topology-mode",
    "volcano.sh/network-topology-highest-tier",
    "volcano.sh/numa-topology-policy",
)
_LOOSE_POLICIES = ("", "soft", "none", "best-effort")
_GANG_MARKS = (  # each makes a gang without a PodGroup
    "scheduling.volcano.sh/group-min-member",
    "pod-group.scheduling.x-k8s.io/min-available",
    "pod-group.scheduling.sigs.k8s.io/min-available",
    "kueue.x-k8s.io/pod-group-total-count",
)


T = TypeVar("T", bound=Struct)


class Metadata(Struct, rename="camel"):
    name: str | int = ""
    generate_name: str = ""
    namespace: str | int = "default"
    labels: Raw = {}
    annotations: Raw = {}

    def check_placement(self) -> None:
        for name in _PLACING_ANNOTATIONS:
            if self.annotations.get(name, "") not in _LOOSE_POLICIES:
                raise unsupported(f"the annotation {name}")
        for name in _GANG_MARKS:
            if name in self.annotations or name in self.labels:
                raise FormatError(f"{name} is not supported: put the pods in a PodGroup with that minMember")


class Template(Struct, rename="camel"):
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    spec: Raw = {}


def unsupported(what: str) -> FormatError:
    return FormatError(f"{what} would change where pods go, and is not supported: remove it")


def read_fields(raw: Raw, wanted: type[T], path: str, harmless: str | None = None) -> T:
    """`harmless` lists the other fields that may be set. Any further one might matter, so it is an error."""
    if harmless is not None:
        known = {*wanted.__struct_encode_fields__, *harmless.split()}
        if unknown := [name for name, value in raw.items() if value and name not in known]:
            raise FormatError(
                f"the field {quoted(f'{path}.{unknown[0]}', 120)} is not supported, "
                "and could change where pods go: remove it"
            )
    try:
        return msgspec.convert(raw, wanted)
    except msgspec.ValidationError as fault:
        raise FormatError(f"{path}: {fault}") from None


class _Head(Template):
    kind: str = ""
    api_version: str = ""


class Object(Struct):
    kind: str
    name: str
    namespace: str
    metadata: Metadata
    spec: Raw
    raw: Raw

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except FormatError as fault:
            raise FormatError(f"{self.raw['kind']} {quoted(self.name)}: {fault}") from None

    @property
    def full_name(self) -> str:
        return self.name if self.namespace == "default" else f"{self.namespace}/{self.name}"


class Objects:
    def __init__(self, documents: list[Any]) -> None:
        self._by_kind: dict[str, dict[tuple[str, str], Object]] = {kind: {} for kind in _READ}
        self.notes: dict[str, None] = {}  # for the user, each once
        self._add_all(_without_nulls(documents))

    def _add_all(self, documents: object) -> None:
        if not isinstance(documents, list):
            raise FormatError("a List's items must be a list")
        for raw in documents:
            head = read_fields(raw, _Head, "a manifest")
            kind = "VolcanoJob" if head.kind == "Job" and "volcano.sh" in head.api_version else head.kind
            if kind.endswith("List"):
                self._add_all(raw.get("items", []))
            elif head.kind != "VolcanoJob" and kind in _READ:
                self._add(kind, head, raw)
            elif kind not in _WITHOUT_PODS:
                raise FormatError(
                    f"the kind {quoted(kind)} is not supported: use a TrainJob, a Volcano Job, or a PodGroup"
                )

    def _add(self, kind: str, head: _Head, raw: Raw) -> None:
        known = self._by_kind[kind]
        name = str(head.metadata.name)
        if not name and not head.metadata.generate_name:
            raise FormatError(f"a {head.kind} has no metadata.name")
        name = name or f"{head.metadata.generate_name}{len(known)}"
        namespace = "" if kind in _CLUSTER_WIDE else str(head.metadata.namespace or "default")
        if (namespace, name) in known:
            raise FormatError(f"the {head.kind} {quoted(name)} is defined twice")
        added = known[namespace, name] = Object(kind, name, namespace, head.metadata, head.spec, raw)
        with added.blamed():
            head.metadata.check_placement()
            check_slips(raw)

    def of(self, *kinds: str) -> list[Object]:
        return [each for kind in kinds for each in self._by_kind[kind].values()]

    def find(self, kind: str, name: str, namespace: str) -> Object:
        namespace = "" if kind in _CLUSTER_WIDE else namespace
        if found := self._by_kind[kind].get((namespace, name)):
            return found
        where = f" of the namespace {quoted(namespace)}" if namespace else ""
        raise FormatError(f"the {kind} {quoted(name)}{where} is not in the files given: add its manifest")


def _without_nulls(value: Any) -> Any:
    """To Kubernetes a null field is an absent one."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

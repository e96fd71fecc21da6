"""The fields of the API server's objects that matter here. Decoding skips all others."""

from datetime import UTC, datetime
from typing import Any

from msgspec import Struct, field

from fluxsched.importers.kubernetes.pod_spec import Expression, NodeAffinity, NodeSelector, PodSpec

Labels = dict[str, str]


def timestamp(time: float, precision: str = "seconds") -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec=precision).replace("+00:00", "Z")


class _Fields(Struct, rename="camel", gc=False):
    pass


class Owner(_Fields):
    kind: str = ""
    name: str = ""


class Metadata(_Fields):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: Labels = {}
    annotations: Labels = {}
    owner_references: list[Owner] = []

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class ApiObject(_Fields):
    metadata: Metadata


class Condition(_Fields):
    type: str
    status: str = ""
    message: str = ""


class LabelSelector(_Fields):
    match_labels: Labels = {}
    match_expressions: tuple[Expression, ...] = ()

    def expressions(self) -> tuple[Expression, ...]:
        equal = (Expression(key, "In", (value,)) for key, value in sorted(self.match_labels.items()))
        return (*equal, *self.match_expressions)


# Nodes


class Taint(Struct, rename="camel", frozen=True, gc=False):
    key: str
    value: str = ""
    effect: str = ""


class NodeSpec(_Fields):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeStatus(_Fields):
    allocatable: dict[str, str] = {}
    conditions: list[Condition] = []


class NodeObject(ApiObject):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


# Pods


class Toleration(Struct, rename="camel", frozen=True, gc=False):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and (self.operator == "Exists" or (self.operator in ("", "Equal") and self.value == taint.value))
        )


class PodTerm(_Fields):
    """The server has already folded `matchLabelKeys` into the selector."""

    topology_key: str = ""
    label_selector: LabelSelector | None = None
    namespaces: list[str] = []
    namespace_selector: LabelSelector | None = None


class PodTerms(_Fields):
    required_during_scheduling_ignored_during_execution: list[PodTerm] = []


class Affinity(_Fields):
    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodTerms = field(default_factory=PodTerms)
    pod_anti_affinity: PodTerms = field(default_factory=PodTerms)


class Spread(_Fields):
    when_unsatisfiable: str = ""


class _Present(_Fields):
    pass


class ClaimSource(_Fields):
    claim_name: str


class Volume(_Fields):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: _Present | None = None
    # Disks that only one pod of a node may mount.
    gce_persistent_disk: _Present | None = None
    aws_elastic_block_store: _Present | None = None
    iscsi: _Present | None = None
    rbd: _Present | None = None


class LiveSpec(PodSpec, kw_only=True):
    scheduler_name: str = ""
    preemption_policy: str = ""
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    scheduling_gates: tuple[Owner, ...] = ()
    topology_spread_constraints: tuple[Spread, ...] = ()
    resource_claims: tuple[_Present, ...] = ()
    volumes: tuple[Volume, ...] = ()


class ContainerStatus(_Fields):
    name: str = ""
    allocated_resources: dict[str, str] = {}


class PodStatus(_Fields):
    phase: str = "Pending"
    start_time: datetime | None = None
    conditions: list[Condition] = []
    container_statuses: list[ContainerStatus] = []


class PodObject(ApiObject):
    spec: LiveSpec
    status: PodStatus = field(default_factory=PodStatus)


# What pods refer to


class PodGroupObject(ApiObject):
    """A custom resource's fields can be anything, so they are checked later."""

    spec: Any = None
    status: Any = None


class PriorityClassObject(ApiObject):
    value: int = 0


class JobSpec(_Fields):
    active_deadline_seconds: int | None = None


class JobObject(ApiObject):
    spec: JobSpec


class ClaimSpec(Struct, rename="camel", frozen=True, gc=False):
    volume_name: str = ""
    access_modes: tuple[str, ...] = ()


class ClaimObject(ApiObject):
    spec: ClaimSpec


class VolumeAffinity(_Fields):
    required: NodeSelector | None = None


class VolumeSpec(_Fields):
    node_affinity: VolumeAffinity = field(default_factory=VolumeAffinity)


class VolumeObject(ApiObject):
    spec: VolumeSpec


class BudgetSpec(_Fields):
    selector: LabelSelector | None = None


class BudgetStatus(_Fields):
    disruptions_allowed: int = 0


class BudgetObject(ApiObject):
    spec: BudgetSpec = field(default_factory=BudgetSpec)
    status: BudgetStatus = field(default_factory=BudgetStatus)

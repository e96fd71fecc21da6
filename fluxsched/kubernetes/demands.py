"""What a pod asks for. Pods of one template share one `Demand`."""

from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fluxsched.formats.errors import FormatError
from fluxsched.importers.kubernetes.pod_spec import Container, Expression
from fluxsched.importers.kubernetes.quantities import GPU_VENDORS, Amounts, largest, parse_amounts, total
from fluxsched.kubernetes.constraints import AntiAffinity, HostPort, NodeRules
from fluxsched.kubernetes.objects import Affinity, LiveSpec, PodObject, PodTerm
from fluxsched.kubernetes.sizes import Quantities, quantities

_EXCLUSIVE_DISKS = {
    "gce_persistent_disk": "gcePersistentDisk",
    "aws_elastic_block_store": "awsElasticBlockStore",
    "iscsi": "iscsi",
    "rbd": "rbd",
}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_ANY_ADDRESS = ("", "0.0.0.0")


class Demand(Struct, eq=False, weakref=True):
    requests: Quantities
    rules: NodeRules
    ports: tuple[HostPort, ...]
    anti_affinity: tuple[AntiAffinity, ...]
    claims: tuple[str, ...]  # PersistentVolumeClaims
    own_claims: tuple[str, ...]  # the volumes whose claims are made for the pod, and named after it
    gates: tuple[str, ...]
    refusal: str  # a hard constraint that cannot be honoured
    priority: int
    preempts: bool
    deadline: int


class Demands:
    def __init__(self) -> None:
        self._known: WeakValueDictionary[bytes, Demand] = WeakValueDictionary()

    def of(self, pod: PodObject) -> Demand:
        # Every pod has a token volume with a name of its own, which must not set it apart.
        volumes = tuple(each for each in pod.spec.volumes if any(msgspec.structs.astuple(each)[1:]))
        spec = replace(pod.spec, node_name="", volumes=volumes)
        resized = _resized(pod)
        namespace = pod.metadata.namespace if spec.affinity else ""
        key = msgspec.msgpack.encode((spec, namespace, resized))
        if (demand := self._known.get(key)) is None:
            demand = self._known[key] = _read(spec, namespace, resized)
        return demand


def _resized(pod: PodObject) -> dict[str | int, dict[str, str]]:
    """A container that is being resized holds the larger of what it had and what it wants."""
    if not pod.status.container_statuses:
        return {}
    wanted = {each.name: each.resources.requests for each in pod.spec.containers}
    return {
        each.name: each.allocated_resources
        for each in pod.status.container_statuses
        if each.allocated_resources and each.allocated_resources != wanted.get(each.name)
    }


def _read(spec: LiveSpec, namespace: str, resized: dict[str | int, dict[str, str]]) -> Demand:
    def of_container(container: Container) -> Amounts:
        return largest(container.resources.amounts(), parse_amounts(resized.get(container.name, {})))

    affinity = spec.affinity or Affinity()
    refusal = _unsupported(spec, affinity)
    try:
        amounts = total(spec.requests(of_container), parse_amounts(spec.overhead), parse_amounts({"pods": 1}))
    except FormatError as fault:
        amounts, refusal = {}, f"its resources cannot be counted: {fault}"
    required = affinity.node_affinity.required_during_scheduling_ignored_during_execution
    rules = NodeRules(
        tuple(Expression(key, "In", (value,)) for key, value in sorted(spec.node_selector.items())),
        required.node_selector_terms if required else None,
        spec.tolerations,
        tuple(name for name in GPU_VENDORS if amounts.get(name)),
    )
    ports = (
        HostPort(each.protocol, each.host_port, "" if each.host_ip in _ANY_ADDRESS else each.host_ip)
        for each in spec.host_ports()
    )
    terms = affinity.pod_anti_affinity.required_during_scheduling_ignored_during_execution
    return Demand(
        quantities(amounts),
        rules,
        tuple(dict.fromkeys(ports)),
        tuple(dict.fromkeys(_anti_affinity(term, namespace) for term in terms if term.label_selector)),
        tuple(
            each.persistent_volume_claim.claim_name for each in spec.volumes if each.persistent_volume_claim
        ),
        tuple(each.name for each in spec.volumes if each.ephemeral),
        tuple(gate.name for gate in spec.scheduling_gates),
        refusal,
        spec.priority or 0,
        spec.preemption_policy != "Never",
        spec.active_deadline_seconds,
    )


def _anti_affinity(term: PodTerm, own_namespace: str) -> AntiAffinity:
    assert term.label_selector
    others = term.namespace_selector.expressions() if term.namespace_selector else None
    namespaces = term.namespaces or ([own_namespace] if others is None else [])
    return AntiAffinity(term.topology_key, term.label_selector.expressions(), frozenset(namespaces), others)


def _unsupported(spec: LiveSpec, affinity: Affinity) -> str:
    fields = {
        f"affinity.podAffinity.{_REQUIRED}": bool(
            affinity.pod_affinity.required_during_scheduling_ignored_during_execution
        ),
        "topologySpreadConstraints with whenUnsatisfiable: DoNotSchedule": any(
            each.when_unsatisfiable != "ScheduleAnyway" for each in spec.topology_spread_constraints
        ),
        "resourceClaims": bool(spec.resource_claims),
    }
    for attribute, name in _EXCLUSIVE_DISKS.items():
        fields[f"volumes[].{name}"] = any(getattr(each, attribute) for each in spec.volumes)
    used = [f"spec.{name}" for name, is_used in fields.items() if is_used]
    return f"fluxsched cannot honour {' or '.join(used)}, so it does not bind this pod" if used else ""

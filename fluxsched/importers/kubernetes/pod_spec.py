"""The one reading of a pod's spec, for manifests and for the pods of a live cluster."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from fluxsched.importers.kubernetes.objects import Raw
from fluxsched.importers.kubernetes.quantities import Amounts, largest, parse_amounts, total

_GROUP_LABELS = ("scheduling.x-k8s.io/pod-group", "pod-group.scheduling.sigs.k8s.io")
_VOLCANO_GROUP_KEYS = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
_ROLE_KEYS = ("volcano.sh/task-spec", "spark-role")
GROUP_LABEL = _GROUP_LABELS[0]


class Requirements(Struct, rename="camel", gc=False):
    requests: Raw = {}
    limits: Raw = {}

    def amounts(self) -> Amounts:
        """A limit stands for a request that is left out."""
        return parse_amounts(self.limits | self.requests)


class Port(Struct, rename="camel", gc=False):
    host_port: int = 0
    container_port: int = 0
    protocol: str = "TCP"
    host_ip: str = field(default="", name="hostIP")


class Container(Struct, rename="camel", gc=False):
    name: str | int = ""
    resources: Requirements = field(default_factory=Requirements)
    ports: list[Port] = []
    restart_policy: str = ""

    @property
    def is_sidecar(self) -> bool:
        return self.restart_policy == "Always"


class Expression(Struct, rename="camel", frozen=True):
    key: str
    operator: str
    values: tuple[Any, ...] = ()


class NodeTerm(Struct, rename="camel", frozen=True):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()


class NodeSelector(Struct, rename="camel", frozen=True):
    """A node must meet all of one term."""

    node_selector_terms: tuple[NodeTerm, ...]


class NodeAffinity(Struct, rename="camel"):
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None


class PodSpec(Struct, rename="camel", kw_only=True):
    containers: list[Container]
    init_containers: list[Container] = []
    resources: Requirements | None = None
    overhead: Raw = {}
    node_name: str = ""
    node_selector: Raw = {}
    host_network: bool = False
    active_deadline_seconds: int = 0
    priority: int | None = None

    def requests(self, of_container: Callable[[Container], Amounts]) -> Amounts:
        """Without the overhead. Init containers run one at a time, beside the sidecars before them."""
        sidecars: Amounts = {}
        starting: Amounts = {}
        for container in self.init_containers:
            with_this = total(sidecars, of_container(container))
            starting = largest(starting, with_this)
            sidecars = with_this if container.is_sidecar else sidecars
        most = largest(total(sidecars, *map(of_container, self.containers)), starting)
        if whole := self.resources:
            return parse_amounts(whole.limits) | most | parse_amounts(whole.requests)
        return most

    def host_ports(self) -> list[Port]:
        """Those that are held for as long as the pod runs."""
        lasting = [*self.containers, *(each for each in self.init_containers if each.is_sidecar)]
        return [
            Port(port.host_port or port.container_port, port.container_port, port.protocol, port.host_ip)
            for container in lasting
            for port in container.ports
            if port.host_port or self.host_network
        ]


def group_of(marks: Raw) -> tuple[str, bool]:
    """The PodGroup that a pod's labels and annotations name, and whether it is Volcano's kind."""
    for key in (*_GROUP_LABELS, *_VOLCANO_GROUP_KEYS):
        if marks.get(key):
            return str(marks[key]), key in _VOLCANO_GROUP_KEYS
    return "", False


def role_of(marks: Raw) -> str:
    return next((str(marks[key]) for key in _ROLE_KEYS if key in marks), "")

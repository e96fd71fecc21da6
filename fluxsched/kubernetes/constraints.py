"""What limits a pod's choice of nodes."""

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.importers.kubernetes.pod_spec import Expression, NodeTerm
from fluxsched.kubernetes.labels import HOSTNAME, selects
from fluxsched.kubernetes.objects import Labels, Taint, Toleration

CORDON = Taint("node.kubernetes.io/unschedulable", effect="NoSchedule")


class NodeRules(Struct, frozen=True, cache_hash=True):
    """Which nodes a pod may use, whatever runs on them."""

    selector: tuple[Expression, ...] = ()
    affinity: tuple[NodeTerm, ...] | None = None
    tolerations: tuple[Toleration, ...] = ()
    gpus: tuple[str, ...] = ()  # the vendors' resources that it asks for
    volumes: tuple[tuple[NodeTerm, ...], ...] = ()  # the affinity of each


class HostPort(Struct, frozen=True):
    protocol: str
    port: int
    address: str  # empty: all

    def clashes(self, other: "HostPort") -> bool:
        same_address = self.address == other.address or not (self.address and other.address)
        return (self.protocol, self.port) == (other.protocol, other.port) and same_address


class AntiAffinity(Struct, frozen=True, cache_hash=True):
    """No pod that this selects may be on a node with the same value of `topology_key`."""

    topology_key: str
    selector: tuple[Expression, ...]
    namespaces: frozenset[str]
    namespace_selector: tuple[Expression, ...] | None

    @property
    def is_per_host(self) -> bool:
        return self.topology_key == HOSTNAME

    def selects(self, namespace: str, namespace_labels: Labels, labels: Labels) -> bool:
        by_label = self.namespace_selector is not None and selects(self.namespace_selector, namespace_labels)
        return (namespace in self.namespaces or by_label) and selects(self.selector, labels)


class SoleUse(Struct, frozen=True):
    """A ReadWriteOncePod claim."""

    claim: str


Term = HostPort | AntiAffinity | SoleUse


class Repels(Struct, frozen=True, cache_hash=True):
    """The terms that bear on one waiting pod."""

    carried: tuple[Term, ...] = ()
    selected_by: frozenset[Term] = frozenset()  # carried by pods that have a node
    locked: frozenset[Term] = frozenset()


NOTHING = Repels()


class NodeSet(Struct, eq=False):
    name: str  # a property that begins with + is left out of each job's R
    rules: NodeRules
    repels: Repels
    suited: BitMap = field(default_factory=BitMap)  # by its rules alone
    ranks: BitMap = field(default_factory=BitMap)
    users: int = 0

    @property
    def ignores_cordons(self) -> bool:
        return any(each.tolerates(CORDON) for each in self.rules.tolerations)

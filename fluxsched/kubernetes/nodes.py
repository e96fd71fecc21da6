"""The nodes, each with its rank, and an exact count of what the pods on it take."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import structlog
from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError
from fluxsched.importers.kubernetes.pod_spec import Expression, NodeTerm
from fluxsched.importers.kubernetes.quantities import GPU_VENDORS, parse_amounts
from fluxsched.kubernetes.constraints import CORDON, NodeRules
from fluxsched.kubernetes.labels import accepts
from fluxsched.kubernetes.objects import Labels, NodeObject, Taint
from fluxsched.kubernetes.pods import Pod
from fluxsched.kubernetes.replica import Replica
from fluxsched.kubernetes.sizes import quantities

_STATE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable", CORDON.key)
_NONE = BitMap()

log = structlog.get_logger()


class Node(Struct, gc=False):
    name: str
    rank: int
    labels: Labels
    taints: tuple[Taint, ...]  # those that keep pods off
    allocatable: dict[str, int]
    ready: bool
    cordoned: bool


class Load(Struct):
    pods: set[Pod] = field(default_factory=set)
    used: Counter[str] = field(default_factory=Counter)


class Nodes:
    """A sink for the watch. A pod can be seen before its node, so loads go by the node's name."""

    def __init__(self, replica: Replica, changed: Callable[[Node | None, Node | None], None]) -> None:
        """`changed` is given a node as it was and as it is."""
        self._replica, self._changed = replica, changed
        self.named: dict[str, Node] = {}
        self.ranked: dict[int, Node] = {}
        self.loads: dict[str, Load] = {}
        self.present, self.ready, self.cordoned = BitMap(), BitMap(), BitMap()
        self._tainted: defaultdict[Taint, BitMap] = defaultdict(BitMap)
        self._with_gpus = {name: BitMap() for name in GPU_VENDORS}
        self._by_label: dict[str, defaultdict[str, BitMap]] = {}  # only the keys that were asked about

    def known(self) -> Iterable[str]:
        return self.named

    def put(self, key: str, item: NodeObject) -> None:
        try:
            allocatable = dict(quantities(parse_amounts(item.status.allocatable)))
        except FormatError as fault:
            log.warning("a node is not used", node=key, why=str(fault))
            allocatable = {}
        is_ready = any((each.type, each.status) == ("Ready", "True") for each in item.status.conditions)
        is_ready = is_ready and "cpu" in allocatable
        # A node that is out of service counts as down, so the taints that say so would hide the reason.
        hidden = _STATE_TAINTS if not is_ready else (CORDON.key,) if item.spec.unschedulable else ()
        taints = tuple(
            each for each in item.spec.taints if each.effect != "PreferNoSchedule" and each.key not in hidden
        )
        rank = self._replica.rank_of(key)
        node = Node(key, rank, item.metadata.labels, taints, allocatable, is_ready, item.spec.unschedulable)
        old = self.named.get(key)
        if node != old:
            if old:
                self._unindex(old)
            self.named[key] = self.ranked[rank] = node
            for ranks in self._sets_of(node):
                ranks.add(rank)
            self._changed(old, node)

    def drop(self, key: str) -> None:
        if old := self.named.pop(key, None):
            del self.ranked[old.rank]
            self._unindex(old)
            self._replica.retire(key)
            self._changed(old, None)

    def _sets_of(self, node: Node) -> list[BitMap]:
        sets = [self.present, *(self._tainted[taint] for taint in node.taints)]
        sets += [self.ready] * node.ready + [self.cordoned] * node.cordoned
        sets += [ranks for name, ranks in self._with_gpus.items() if name in node.allocatable]
        return sets + [index[node.labels[key]] for key, index in self._by_label.items() if key in node.labels]

    def _unindex(self, node: Node) -> None:
        for ranks in self._sets_of(node):
            ranks.discard(node.rank)
        for taint in node.taints:
            if not self._tainted[taint]:
                del self._tainted[taint]
        for key, index in self._by_label.items():
            if key in node.labels and not index[node.labels[key]]:
                del index[node.labels[key]]

    # Which nodes a pod may use

    def by_label(self, key: str) -> dict[str, BitMap]:
        if key not in self._by_label:
            index = self._by_label[key] = defaultdict(BitMap)
            for node in self.named.values():
                if key in node.labels:
                    index[node.labels[key]].add(node.rank)
        return self._by_label[key]

    def _with_label(self, expression: Expression) -> BitMap:
        index = self.by_label(expression.key)
        values = expression.values if expression.operator in ("In", "NotIn") else index
        usual = accepts(expression, None)
        unusual = BitMap.union(
            _NONE,
            _NONE,
            *(index[each] for each in values if each in index and accepts(expression, each) != usual),
        )
        return self.present - unusual if usual else unusual

    def _with_name(self, expression: Expression) -> BitMap:
        named = BitMap(self.named[name].rank for name in expression.values if name in self.named)
        return named if expression.operator == "In" else self.present - named

    def _meeting(self, terms: Iterable[NodeTerm]) -> BitMap:
        """One term is enough, and an empty one is met by no node."""
        met = BitMap()
        for term in terms:
            parts = [*map(self._with_label, term.match_expressions), *map(self._with_name, term.match_fields)]
            if parts:
                met |= BitMap.intersection(self.present, *parts)
        return met

    def ruled_out(self, rules: NodeRules) -> dict[str, BitMap]:
        """The nodes that each rule forbids, by the words for it."""
        out = {}
        if rules.selector:
            out["does not match its nodeSelector"] = self.present - self._meeting([NodeTerm(rules.selector)])
        if rules.affinity is not None:
            out["does not match its nodeAffinity"] = self.present - self._meeting(rules.affinity)
        if rules.volumes:
            near = BitMap.intersection(self.present, *map(self._meeting, rules.volumes))
            out["cannot reach one of its volumes"] = self.present - near
        for name in rules.gpus:
            out[f"has no {name}"] = self.present - self._with_gpus[name]
        for taint, ranks in self._tainted.items():
            if not any(each.tolerates(taint) for each in rules.tolerations):
                value = f"={taint.value}" if taint.value else ""
                out[f"has the untolerated taint {taint.key}{value}:{taint.effect}"] = ranks
        return out

    # What runs on them

    def take(self, pod: Pod) -> None:
        load = self.loads.get(pod.node) or self.loads.setdefault(pod.node, Load())
        load.pods.add(pod)
        for name, amount in pod.demand.requests:
            load.used[name] += amount

    def give_back(self, pod: Pod) -> None:
        load = self.loads[pod.node]
        load.pods.remove(pod)
        for name, amount in pod.demand.requests:
            load.used[name] -= amount
        if not load.pods:
            del self.loads[pod.node]

    def pods_on(self, name: str) -> set[Pod]:
        return self.loads[name].pods if name in self.loads else set()

    def capacity(self, node: Node) -> dict[str, int]:
        """The scheduler has one count of GPUs, so one vendor's excess must not use up the other's."""
        used = self.loads[node.name].used if node.name in self.loads else Counter()
        excess = {name: used[name] for name in GPU_VENDORS if used[name] > node.allocatable.get(name, 0)}
        has_others = any(name in node.allocatable and name not in excess for name in GPU_VENDORS)
        return node.allocatable | excess if excess and has_others else node.allocatable

    def has_room(self, pod: Pod) -> bool:
        """For a pod that is already counted on its node."""
        allocatable, used = self.named[pod.node].allocatable, self.loads[pod.node].used
        return all(used[name] <= allocatable.get(name, 0) for name, _ in pod.demand.requests)

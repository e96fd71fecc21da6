"""What keeps pods apart: host ports, required anti-affinity, and volumes that only one pod may mount.

Each is a term that some pods carry and that selects others, and it works both ways. A waiting pod's nodes
leave out those where it would meet such a pod. Where pods of ours repel their own kind on a host, they ask
for a lock instead (see `locks`).
"""

from collections.abc import Callable, Iterable, Mapping

from pyroaring import BitMap

from fluxsched.kubernetes.constraints import NOTHING, AntiAffinity, HostPort, Repels, SoleUse, Term
from fluxsched.kubernetes.nodes import Nodes
from fluxsched.kubernetes.objects import Labels
from fluxsched.kubernetes.pods import Pod


def _words(term: Term) -> str:
    if isinstance(term, HostPort):
        return f"has its hostPort {term.port}/{term.protocol} in use"
    if isinstance(term, SoleUse):
        return f"is of no use while another pod has the ReadWriteOncePod claim {term.claim}"
    return "is ruled out by a podAntiAffinity"


class Repulsion:
    def __init__(
        self,
        nodes: Nodes,
        namespaces: Mapping[str, Labels],
        term_appeared: Callable[[Term], None],
        moved: Callable[[Term], None],
    ) -> None:
        """`moved` is told when a term may rule out other nodes than before."""
        self._nodes, self._namespaces = nodes, namespaces
        self._term_appeared, self._moved = term_appeared, moved
        self._carriers: dict[AntiAffinity, set[Pod]] = {}  # the other terms are symmetric
        self._selected: dict[Term, set[Pod]] = {}  # for the terms that waiting pods carry

    def selects(self, term: Term, pod: Pod) -> bool:
        if isinstance(term, AntiAffinity):
            return term.selects(pod.namespace, self._namespaces.get(pod.namespace, {}), pod.labels)
        if isinstance(term, HostPort):
            return any(map(term.clashes, pod.demand.ports))
        return bool(pod.demand.claims or pod.demand.own_claims) and term.claim in pod.claims()

    def lockable(self, pod: Pod) -> list[Term]:
        demand = pod.demand
        if not pod.ours or not (demand.ports or demand.anti_affinity):
            return []
        own_kind = (term for term in demand.anti_affinity if term.is_per_host and self.selects(term, pod))
        return [*demand.ports, *own_kind]

    def bearing_on(self, pod: Pod, sole_claims: Iterable[str]) -> Repels:
        carried: tuple[Term, ...] = (*pod.demand.ports, *pod.demand.anti_affinity, *map(SoleUse, sole_claims))
        selected_by: list[Term] = [term for term in self._carriers if self.selects(term, pod)]
        if not carried and not selected_by:
            return NOTHING
        locked = frozenset(term for term in carried if term in pod.locks)
        return Repels(carried, frozenset(selected_by) | locked.intersection(pod.demand.anti_affinity), locked)

    def place(self, pod: Pod) -> None:
        for term in pod.demand.anti_affinity:
            is_new = term not in self._carriers
            self._carriers.setdefault(term, set()).add(pod)
            if is_new:
                self._term_appeared(term)
            self._moved(term)
        for other, selected in self._selected.items():
            if self.selects(other, pod):
                selected.add(pod)
                self._moved(other)

    def unplace(self, pod: Pod) -> None:
        for term in pod.demand.anti_affinity:
            self._carriers[term].remove(pod)
            if not self._carriers[term]:
                del self._carriers[term]
            self._moved(term)
        for other, selected in self._selected.items():
            if pod in selected:
                selected.remove(pod)
                self._moved(other)

    def namespaces_changed(self) -> None:
        for term in {*self._carriers, *self._selected}:
            if isinstance(term, AntiAffinity) and term.namespace_selector:
                self._selected.pop(term, None)
                self._term_appeared(term)
                self._moved(term)

    def forget_all_but(self, wanted: set[Term]) -> None:
        """What a term selects is found again when it is next needed."""
        self._selected = {term: pods for term, pods in self._selected.items() if term in wanted}

    def _selected_by(self, term: Term) -> set[Pod]:
        if term not in self._selected:
            placed = (pod for load in self._nodes.loads.values() for pod in load.pods)
            self._selected[term] = {pod for pod in placed if self.selects(term, pod)}
        return self._selected[term]

    def _rivals(self, repels: Repels) -> list[tuple[Term, set[Pod]]]:
        carriers = [
            (term, self._carriers.get(term)) for term in repels.selected_by if type(term) is AntiAffinity
        ]
        return [
            *((term, self._selected_by(term)) for term in repels.carried),
            *((term, pods) for term, pods in carriers if pods),
        ]

    def _domains(self, term: Term, pods: Iterable[Pod]) -> BitMap:
        nodes = self._nodes
        hosts = [nodes.named[name] for name in {pod.node for pod in pods} if name in nodes.named]
        if isinstance(term, HostPort):
            return BitMap(node.rank for node in hosts)
        if isinstance(term, SoleUse):
            return nodes.present if hosts else BitMap()
        index, key = nodes.by_label(term.topology_key), term.topology_key
        values = {node.labels[key] for node in hosts if key in node.labels}
        return BitMap.union(BitMap(), BitMap(), *(index[value] for value in values))

    def ruled_out(self, repels: Repels) -> dict[str, BitMap]:
        """The nodes that the terms forbid, by the words for it, but for what the locks take care of."""
        out: dict[str, BitMap] = {}
        for term, pods in self._rivals(repels):
            unlocked = (pod for pod in pods if term not in repels.locked or term not in pod.locks)
            out[_words(term)] = out.get(_words(term), BitMap()) | self._domains(term, unlocked)
        return out

    def allows(self, pod: Pod, repels: Repels) -> bool:
        """For a pod that is already counted on its node."""
        rank = self._nodes.named[pod.node].rank
        for term, pods in self._rivals(repels):
            on_one_host = isinstance(term, HostPort) or (isinstance(term, AntiAffinity) and term.is_per_host)
            near = pods & self._nodes.pods_on(pod.node) if on_one_host else pods
            if rank in self._domains(term, near - {pod}):
                return False
        return True

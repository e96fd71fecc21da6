"""The nodes that each class of waiting pod may use. The scheduler knows each set as one property."""

from pyroaring import BitMap

from fluxsched.formats.errors import counted
from fluxsched.kubernetes.constraints import NodeRules, NodeSet, Repels, Term
from fluxsched.kubernetes.nodes import Nodes
from fluxsched.kubernetes.pods import Pod
from fluxsched.kubernetes.repulsion import Repulsion

_SPARE_SETS = 32
_MOST_CAUSES = 6


class NodeSets:
    def __init__(self, nodes: Nodes, repulsion: Repulsion) -> None:
        self._nodes, self._repulsion = nodes, repulsion
        self._sets: dict[tuple[NodeRules, Repels], NodeSet] = {}
        self._free_names: list[str] = []
        self._limit = _SPARE_SETS
        self._stale: set[NodeSet] = set()
        self._moved: set[Term] = set()
        self._cordon_users = 0

    @property
    def up(self) -> BitMap:
        """A cordoned node is down, unless a waiting pod tolerates that."""
        nodes = self._nodes
        return nodes.ready.copy() if self._cordon_users else nodes.ready - nodes.cordoned

    def assign(self, pod: Pod, rules: NodeRules, repels: Repels) -> NodeSet:
        node_set = self._sets.get((rules, repels))
        if node_set is None:
            self._prune()
            name = self._free_names.pop() if self._free_names else f"+pods{len(self._sets)}"
            node_set = self._sets[rules, repels] = NodeSet(name, rules, repels)
            self._stale.add(node_set)
        if node_set is not pod.node_set:
            self.release(pod)
            self._count(node_set, 1)
            pod.node_set = node_set
        return node_set

    def release(self, pod: Pod) -> None:
        if pod.node_set:
            self._count(pod.node_set, -1)
            pod.node_set = None

    def _count(self, node_set: NodeSet, change: int) -> None:
        was_used = bool(node_set.users)
        node_set.users += change
        if was_used != bool(node_set.users) and node_set.ignores_cordons:
            before, self._cordon_users = self._cordon_users, self._cordon_users + change
            if self._nodes.cordoned and not (before and self._cordon_users):
                self.nodes_changed()

    def _prune(self) -> None:
        """Names are used again, since the scheduler keeps every property that it has heard of."""
        if len(self._sets) < self._limit:
            return
        unused = [each for each in self._sets.values() if not each.users]
        self._free_names += [each.name for each in unused]
        self._stale.difference_update(unused)
        self._sets = {key: each for key, each in self._sets.items() if each.users}
        self._repulsion.forget_all_but({term for _, repels in self._sets for term in repels.carried})
        self._limit = 2 * len(self._sets) + _SPARE_SETS

    def nodes_changed(self) -> None:
        self._stale.update(self._sets.values())

    def term_moved(self, term: Term) -> None:
        self._moved.add(term)

    def refresh(self) -> list[NodeSet]:
        """Returns the sets that were worked out again."""
        if moved := self._moved:
            self._stale.update(
                each
                for (_, repels), each in self._sets.items()
                if not (moved.isdisjoint(repels.carried) and moved.isdisjoint(repels.selected_by))
            )
            moved.clear()
        stale, self._stale = sorted(self._stale, key=lambda each: each.name), set()
        for each in stale:
            each.suited = _without(self._nodes.present, self._nodes.ruled_out(each.rules))
            each.ranks = _without(each.suited, self._repulsion.ruled_out(each.repels))
            if self._cordon_users and not each.ignores_cordons:
                each.ranks -= self._nodes.cordoned
        return stale

    def suits(self, node_set: NodeSet, rank: int) -> bool:
        """As the node is now, whatever runs on it."""
        nodes = self._nodes
        if rank not in nodes.ready or (rank in nodes.cordoned and not node_set.ignores_cordons):
            return False
        if node_set in self._stale:
            return not any(rank in ranks for ranks in nodes.ruled_out(node_set.rules).values())
        return rank in node_set.suited

    def explain(self, node_set: NodeSet) -> str:
        """Why nodes are ruled out, each under its first cause. Empty if none is."""
        nodes = self._nodes
        causes = nodes.ruled_out(node_set.rules) | self._repulsion.ruled_out(node_set.repels)
        causes["is not ready"] = nodes.present - nodes.ready
        if not node_set.ignores_cordons:
            causes["is cordoned"] = nodes.cordoned
        left, parts = nodes.present, []
        for words, ranks in causes.items():
            if count := left.intersection_cardinality(ranks):
                parts.append(f"{count} {words if count == 1 else _plural(words)}")
                left = left - ranks
        more = ", ..." if len(parts) > _MOST_CAUSES else ""
        return (
            f"of {counted(len(nodes.present), 'node')}, {', '.join(parts[:_MOST_CAUSES])}{more}"
            if parts
            else ""
        )


def _without(ranks: BitMap, ruled_out: dict[str, BitMap]) -> BitMap:
    return ranks - BitMap.union(BitMap(), BitMap(), *ruled_out.values())


def _plural(words: str) -> str:
    verb, _, rest = words.partition(" ")
    return f"{ {'is': 'are', 'has': 'have', 'does': 'do'}.get(verb, verb) } {rest}"

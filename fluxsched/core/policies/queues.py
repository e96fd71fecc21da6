"""Named queues: each has its nodes, its policy and its limits. With none defined, all jobs share one."""

from collections.abc import Mapping
from itertools import combinations
from math import inf
from typing import Any

from msgspec import Struct

from fluxsched.core.matching.denial import unsatisfiable
from fluxsched.core.matching.shape import NO_SCOPE, ShapeScope
from fluxsched.core.model.allocation import FOREVER
from fluxsched.core.model.orders import QueuedJob, QueueOrder, load_order
from fluxsched.core.model.settings import PolicyName, QueueSpec, Settings
from fluxsched.core.policies import classic
from fluxsched.core.policies.policy import Policy
from fluxsched.core.policies.swift import Swift
from fluxsched.core.resources.cluster import Cluster
from fluxsched.formats.duration import format_duration
from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.formats.request import Ask

POLICY_CLASSES: dict[PolicyName, type[Policy]] = {
    "fcfs": classic.FirstComeFirstServed,
    "easy": classic.Easy,
    "sjbf": classic.ShortestJobBackfilledFirst,
    "conservative": classic.Conservative,
    "hybrid": classic.Hybrid,
    "swift": Swift,
}
_MOST_LABELS = 64


class NamedQueue(Struct):
    name: str
    policy: Policy
    order: QueueOrder | None  # None: by age
    depth: int  # how many of its first jobs are promised a start, beside its heads
    backfill_depth: int  # how many of them may start; 0: any
    priority_passes: bool
    longest: float  # time limit
    scope: ShapeScope

    def duration(self, ask: Ask) -> float:
        return ask.duration or self.longest

    def rank(self, job: QueuedJob) -> float:
        """It only reads. An order that fails puts the job last."""
        try:
            rank = float(self.order(job)) if self.order else 0.0
        except Exception:
            return inf
        return rank if rank == rank else inf


class Queues(dict[str, NamedQueue]):
    """By name and alias. A job that is left of a removed queue is treated as one of the default queue."""

    def __init__(self, settings: Settings, earlier: Mapping[str, Policy]) -> None:
        """`earlier` are the policies so far, which keep what they have learned. Raises FluxschedError."""
        plugin = load_order(settings.order) if settings.order else None
        self.policies: dict[str, Policy] = {}
        self.all: list[NamedQueue] = []
        self.named = bool(settings.queues)
        for spec in settings.queues or [QueueSpec("")]:
            name = spec.policy or settings.policy
            policy = self.policies.setdefault(name, earlier.get(name) or POLICY_CLASSES[name]())
            exclusive = settings.exclusive if spec.exclusive is None else spec.exclusive
            scope = ShapeScope(exclusive=exclusive, queue=spec.name, among=spec.nodes)
            depth = policy.depth(settings.plan_depth, spec.reservation_depth or settings.reservation_depth)
            backfill_depth = settings.backfill_depth if spec.backfill_depth is None else spec.backfill_depth
            queue = NamedQueue(
                spec.name,
                policy,
                plugin or (policy.rank if policy.learns else None),
                min(depth, backfill_depth or depth),
                backfill_depth,
                policy.priority_passes or settings.priority_passes,
                spec.max_time_limit or FOREVER,
                NO_SCOPE if scope == NO_SCOPE else scope,
            )
            self.all.append(queue)
            self.update(dict.fromkeys([spec.name, *spec.aliases], queue))
        if self.named and settings.default_queue and settings.default_queue not in self:
            raise FluxschedError(f"the default queue cannot be used: {self._unknown(settings.default_queue)}")
        self.default = self.get(settings.default_queue) or self.all[0]
        self.learn = any(policy.learns for policy in self.policies.values())
        by_name = [("", self.default), *self.items()]
        # Where these differ between two settings, the waiting jobs must be filed or ranked again.
        self.filing = [(name, queue.scope, queue.longest) for name, queue in by_name]
        self.ordering = settings.order, {name: queue.policy for name, queue in by_name if queue.policy.learns}

    def __missing__(self, name: str) -> NamedQueue:
        if (
            not self.named and len(self) < _MOST_LABELS
        ):  # the name is only a label, and is likely to come again
            self[name] = self.default
        return self.default

    def learned(self) -> dict[str, Any]:
        return {name: policy.state() for name, policy in self.policies.items() if policy.learns}

    def restore(self, learned: Mapping[str, Any]) -> None:
        for name in self.policies.keys() & learned.keys():
            self.policies[name].restore(learned[name])

    def _unknown(self, name: str) -> str:
        return f"there is no queue {quoted(name)}; there are {', '.join(map(quoted, self))}"

    def refusal(self, ask: Ask) -> str:
        """Why the job's queue does not take it; empty if it does."""
        if not self.named:
            return ""
        if ask.queue and ask.queue not in self:
            return unsatisfiable(self._unknown(ask.queue))
        if ask.duration > (queue := self[ask.queue]).longest:
            asked, longest = format_duration(ask.duration), format_duration(queue.longest)
            return unsatisfiable(
                f"asks for {asked}, but the queue {quoted(queue.name)} allows at most {longest}"
            )
        return ""

    def overlap(self, cluster: Cluster) -> bool:
        present = cluster.present
        nodes = [
            among.select(present, cluster.properties, cluster.hosts) if among else present
            for among in (queue.scope.among for queue in self.all)
        ]
        return any(one.intersect(other) for one, other in combinations(nodes, 2))

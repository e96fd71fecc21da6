"""Ends pods through the Eviction API, within their disruption budgets.

The scheduler knows nothing of budgets. If its victims would break one, none of them is evicted: those that
the budget keeps are marked as not preemptible, and it chooses again.
"""

import asyncio
from functools import partial

import structlog
from msgspec import Struct

from fluxsched.importers.kubernetes.pod_spec import Expression
from fluxsched.kubernetes.client import UNREACHABLE, ApiFault
from fluxsched.kubernetes.labels import selects
from fluxsched.kubernetes.objects import BudgetObject
from fluxsched.kubernetes.picture import Picture
from fluxsched.kubernetes.pods import Pod, Stage
from fluxsched.kubernetes.reporter import Reporter
from fluxsched.kubernetes.watch import Table
from fluxsched.kubernetes.writer import Writer

_AT_ONCE = 8
_RETRY_DELAY = 0.5
_SPARED_SECONDS = 30.0  # after the server has refused an eviction

log = structlog.get_logger()


class _Budget(Struct):
    namespace: str
    selector: tuple[Expression, ...]
    allowed: int

    def covers(self, pod: Pod) -> bool:
        return pod.namespace == self.namespace and selects(self.selector, pod.labels)


def _read_budget(budget: BudgetObject) -> _Budget | None:
    selector = budget.spec.selector
    if selector is None:
        return None
    return _Budget(budget.metadata.namespace, selector.expressions(), budget.status.disruptions_allowed)


class Evictor:
    def __init__(self, picture: Picture, writer: Writer, reporter: Reporter) -> None:
        self._picture, self._writer, self._reporter = picture, writer, reporter
        self.budgets = Table(_read_budget, self._budget_changed)
        self._kept: dict[str, list[Pod]] = {}  # by budget
        self._evicting: set[Pod] = set()
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def _budget_changed(self, key: str) -> None:
        for pod in self._kept.pop(key, ()):
            self._spare(pod, False)

    def _spare(self, pod: Pod, spared: bool) -> None:
        pod.spared = spared
        self._picture.touch(pod)

    def preempt(self, victims: list[Pod], note: str) -> None:
        running = [pod for pod in victims if pod.stage in (Stage.BINDING, Stage.BOUND)]
        running = [pod for pod in running if not pod.terminating and pod not in self._evicting]
        if not self._within_budgets(running):
            for pod in victims:
                self._withdraw(pod)
            return
        for pod in victims:
            if pod.stage in (Stage.HELD, Stage.QUEUED):
                self._picture.unplace(pod)
            else:
                pod.preempted = True
        self._start(running, "Preempted", note)

    def _within_budgets(self, victims: list[Pod]) -> bool:
        """The pods that a budget keeps are spared until it changes."""
        within = True
        for key, budget in self.budgets.items():
            covered = list(filter(budget.covers, victims))
            under_way = sum(map(budget.covers, self._evicting)) if covered else 0
            if len(covered) > (allowed := max(0, budget.allowed - under_way)):
                within = False
                # With nothing allowed, one look at all its pods saves a search for each.
                kept = covered[allowed:] if allowed else filter(budget.covers, self._picture.pods.values())
                for pod in kept:
                    if pod.node:
                        self._kept.setdefault(key, []).append(pod)
                        self._spare(pod, True)
                if under_way:  # which the budget may never count
                    self._writer.later(_SPARED_SECONDS, partial(self._budget_changed, key))
        return within

    def _withdraw(self, pod: Pod) -> None:
        """Adopting a pod again tells the scheduler that it is staying."""
        pod.preempted, pod.told_terms = False, None
        self._picture.touch(pod)

    def undo(self, pods: list[Pod], note: str) -> None:
        self._start([pod for pod in pods if pod not in self._evicting], "GangUndone", note)

    def _start(self, pods: list[Pod], reason: str, note: str) -> None:
        self._evicting.update(pods)
        for pod in pods:
            self._writer.spawn(self._evict(pod, reason, note))

    async def _evict(self, pod: Pod, reason: str, note: str) -> None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        }
        async with self._slots:
            while pod.stage is not Stage.GONE and not pod.terminating:
                try:
                    await self._writer.send("POST", f"{pod.path}/eviction", eviction)
                except ApiFault as fault:
                    if fault.status == UNREACHABLE:
                        await asyncio.sleep(_RETRY_DELAY)
                        continue
                    if fault.status != 404:
                        self._refused(pod, fault)
                else:
                    log.info("evicted a pod", pod=pod.key, why=note)
                    self._reporter.evicted(pod, reason, note)
                break
        self._evicting.discard(pod)

    def _refused(self, pod: Pod, fault: ApiFault) -> None:
        log.warning("an eviction was refused", pod=pod.key, why=str(fault))
        self._spare(pod, True)
        self._withdraw(pod)
        self._writer.later(_SPARED_SECONDS, lambda: self._spare(pod, False))

"""What is known of the cluster. The watches keep it up to date, and it notes what each change touches."""

import asyncio
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from hashlib import blake2b

from fluxsched.importers.kubernetes.pod_spec import group_of, role_of
from fluxsched.kubernetes.constraints import Term
from fluxsched.kubernetes.demands import Demands
from fluxsched.kubernetes.groups import COSCHEDULING, VOLCANO, Groups
from fluxsched.kubernetes.inventory import Inventory
from fluxsched.kubernetes.locks import Locks
from fluxsched.kubernetes.node_sets import NodeSets
from fluxsched.kubernetes.nodes import Node, Nodes
from fluxsched.kubernetes.objects import (
    ApiObject,
    JobObject,
    Labels,
    Metadata,
    PodObject,
    PriorityClassObject,
)
from fluxsched.kubernetes.pods import NO_NODES, Group, Pod, Stage
from fluxsched.kubernetes.replica import Replica
from fluxsched.kubernetes.repulsion import Repulsion
from fluxsched.kubernetes.settings import KubernetesSettings
from fluxsched.kubernetes.volumes import Volumes
from fluxsched.kubernetes.watch import Table

_ENDED = ("Succeeded", "Failed")
_ID_BYTES = 6
_NEVER_EVICTED_OWNERS = ("DaemonSet", "Node")  # they would come back to the same node at once
_OPT_OUTS = ("fluxsched/preemptible", "volcano.sh/preemptable")


@lru_cache(4096)
def _shared_labels(items: tuple[tuple[str, str], ...]) -> Labels:
    return {sys.intern(key): sys.intern(value) for key, value in items}


def _submitted(metadata: Metadata) -> float:
    """The server's times are whole seconds, so its version numbers order the pods within one."""
    created, version = metadata.creation_timestamp, metadata.resource_version
    order = int(version[-6:]) if version.isdecimal() else zlib.crc32(version.encode()) % 10**6
    return (created.timestamp() if created else 0) + order / 10**6


class Picture:
    """It is the sink for the pods' watch, and holds the sinks for the others."""

    def __init__(self, settings: KubernetesSettings, replica: Replica) -> None:
        self.settings = settings
        self.pods: dict[str, Pod] = {}
        self.by_id: dict[int, Pod] = {}  # until the scheduler knows that the pod has gone
        self.waiting: dict[Pod, None] = {}
        self.touched: dict[Pod, None] = {}
        self.touched_groups: dict[Group, None] = {}
        self.stirred = asyncio.Event()

        self.nodes = Nodes(replica, self._node_changed)
        self.groups = {api: Groups(api, self._group_changed) for api in (COSCHEDULING, VOLCANO)}
        self.volumes = Volumes(lambda: self.touch_waiting(lambda pod: bool(pod.claims())))
        self.namespaces: Table[ApiObject, Labels] = Table(
            lambda each: each.metadata.labels, self._namespace_changed
        )
        self.priorities: Table[PriorityClassObject, int] = Table(
            lambda each: each.value, lambda _: self.touch_waiting(lambda pod: bool(pod.group))
        )
        self.job_deadlines: Table[JobObject, int] = Table(
            lambda each: each.spec.active_deadline_seconds,
            lambda key: self.touch_waiting(lambda pod: pod.job == key),
        )

        self.locks = Locks()
        self.repulsion = Repulsion(self.nodes, self.namespaces, self._term_appeared, self._term_moved)
        self.node_sets = NodeSets(self.nodes, self.repulsion)
        self.inventory = Inventory(self.nodes, self.node_sets, self.locks, settings)
        self._demands = Demands()
        self._avoiders: dict[str, list[Pod]] = {}  # by node

    def touch(self, pod: Pod) -> None:
        self.touched[pod] = None
        if pod.group:
            self.touched_groups[pod.group] = None
        self.stirred.set()

    def touch_group(self, group: Group) -> None:
        self.touched_groups[group] = None
        self.stirred.set()

    def touch_waiting(self, concerns: Callable[[Pod], bool]) -> None:
        for pod in filter(concerns, self.waiting):
            self.touch(pod)

    # Pods

    def known(self) -> Iterable[str]:
        return self.pods

    def put(self, key: str, item: PodObject) -> None:
        metadata, spec, status = item.metadata, item.spec, item.status
        pod = self.pods.get(key)
        is_ours, has_ended = spec.scheduler_name == self.settings.scheduler_name, status.phase in _ENDED
        marks = metadata.labels | metadata.annotations if is_ours else {}
        group_name, is_volcano = group_of(marks)
        if (has_ended and not group_name) or not (is_ours or spec.node_name):
            self.drop(key)
            return
        if pod is None or pod.uid != metadata.uid:
            self.drop(key)
            pod = self._admit(key, item, is_ours)
        pod.version = metadata.resource_version
        if status.start_time:
            pod.started = status.start_time.timestamp()
        groups = self.groups[VOLCANO if is_volcano else COSCHEDULING]
        group = groups.get(f"{pod.namespace}/{group_name}") if group_name else None
        if (group, status.phase) != (pod.group, pod.phase):
            self._regroup(pod, group, sys.intern(status.phase), role_of(marks))
        if has_ended:
            self._end(pod)
        elif pod.stage is not Stage.GONE:
            self._update(pod, item)

    def _admit(self, key: str, item: PodObject, is_ours: bool) -> Pod:
        metadata = item.metadata
        # The same pod has the same id after a restart, so what the scheduler stored of it still applies.
        job_id = int.from_bytes(blake2b(metadata.uid.encode(), digest_size=_ID_BYTES).digest())
        while job_id in self.by_id:
            job_id += 1
        namespace, demand = sys.intern(metadata.namespace), self._demands.of(item)
        pod = Pod(job_id, key, namespace, metadata.uid, demand, {}, _submitted(metadata), is_ours)
        for owner in metadata.owner_references:
            if owner.kind == "Job":
                pod.job = sys.intern(f"{namespace}/{owner.name}")
        for condition in item.status.conditions:
            if condition.type == "PodScheduled":
                pod.reported = condition.message
        self.pods[key] = self.by_id[job_id] = pod
        self._relock(pod)
        self.waiting[pod] = None
        self.touch(pod)
        return pod

    def _update(self, pod: Pod, item: PodObject) -> None:
        metadata, bound_to = item.metadata, item.spec.node_name
        demand, deadline = self._demands.of(item), metadata.deletion_timestamp
        evictable = not any(owner.kind in _NEVER_EVICTED_OWNERS for owner in metadata.owner_references)
        evictable &= not any(
            "false" in (metadata.annotations.get(key), metadata.labels.get(key)) for key in _OPT_OUTS
        )
        gone_by = deadline.timestamp() if deadline else 0.0
        if (evictable, gone_by) != (pod.evictable, pod.gone_by):
            pod.evictable, pod.gone_by = evictable, gone_by
            self.touch(pod)
        if demand is not pod.demand or metadata.labels != pod.labels or bound_to not in ("", pod.node):
            node, stage = bound_to or pod.node, pod.stage
            self.unplace(pod)
            pod.demand, pod.labels = demand, _shared_labels(tuple(metadata.labels.items()))
            self._relock(pod)
            if bound_to or stage in (Stage.BINDING, Stage.BOUND):
                self.place(pod, node, stage)
            self.touch(pod)
        if bound_to and pod.stage is not Stage.BOUND:
            pod.stage, pod.reason, pod.reported = Stage.BOUND, "", ""
            pod.bounced = pod.avoids = NO_NODES
            if pod.group:
                pod.group.held.pop(pod, None)
                self.touch_group(pod.group)
            if not (pod.group and pod.group.has_floor):
                self.node_sets.release(pod)

    def _relock(self, pod: Pod) -> None:
        lockable = self.repulsion.lockable(pod)
        if lockable or pod.locks:
            before, pod.locks = pod.locks, self.locks.acquire(lockable)
            self.locks.release(before)

    def _regroup(self, pod: Pod, group: Group | None, phase: str, role: str) -> None:
        old = pod.group
        if old:
            old.members.remove(pod)
            old.succeeded[pod.role] -= pod.phase == "Succeeded"
        if old is not group and pod.stage in (Stage.HELD, Stage.QUEUED):
            self.unplace(pod)
        has_succeeded = "Succeeded" in (phase, pod.phase)
        pod.group, pod.phase, pod.role = group, phase, role
        if group:
            group.members.add(pod)
            group.succeeded[role] += phase == "Succeeded"
            group.is_ours = True
        for each in filter(None, {old, group}):
            lowers_minimum = has_succeeded and each.terms and each.succeeded.total() <= each.terms.least
            self.touch_group(each)
            if lowers_minimum or (each.timed_out and old is not group):
                each.timed_out = ""
                for member in each.placed(Stage.WAITING):
                    self.touch(member)
            self.groups[each.api].forget_if_empty(each)
        if old is not group:
            self.touch(pod)

    def _end(self, pod: Pod) -> None:
        if pod.stage is not Stage.GONE:
            self.unplace(pod)
            pod.stage = Stage.GONE
            del self.waiting[pod]
            self.node_sets.release(pod)
            self.locks.release(pod.locks)
            pod.locks = ()
            self.touch(pod)

    def drop(self, key: str) -> None:
        if pod := self.pods.pop(key, None):
            self._end(pod)
            self._regroup(pod, None, pod.phase, "")

    # Room

    def place(self, pod: Pod, node: str, stage: Stage) -> None:
        del self.waiting[pod]
        pod.node, pod.stage = sys.intern(node), stage
        self.nodes.take(pod)
        self.repulsion.place(pod)
        self._recount_gpus(pod)

    def unplace(self, pod: Pod, makes_room: bool = True) -> None:
        if not pod.node:
            return
        self.repulsion.unplace(pod)
        self._recount_gpus(pod)
        self.nodes.give_back(pod)
        if pod.group:
            pod.group.held.pop(pod, None)
        if makes_room:
            self._readmit_avoiders(pod.node)
        pod.node, pod.stage = "", Stage.WAITING
        self.waiting[pod] = None
        self.touch(pod)

    def _recount_gpus(self, pod: Pod) -> None:
        node = self.nodes.named.get(pod.node)
        if node and pod.demand.rules.gpus and not self.nodes.has_room(pod):
            self.inventory.touched.add(node.rank)

    def avoid(self, pod: Pod, node: str) -> None:
        """Until the node changes or a pod leaves it.

        The first time, the scheduler has most likely not heard of a pod yet, and it may want to preempt that.
        """
        if node not in pod.bounced:
            pod.bounced |= {node}
            return
        pod.avoids |= {node}
        self._avoiders.setdefault(node, []).append(pod)

    def _readmit_avoiders(self, node: str) -> None:
        for pod in self._avoiders.pop(node, ()):
            if node in pod.avoids:
                pod.avoids -= {node}
                self.touch(pod)

    # What else has changed

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        node = new or old
        assert node
        self.inventory.touched.add(node.rank)
        self.node_sets.nodes_changed()
        self._readmit_avoiders(node.name)
        if not (old and new):
            for pod in self.nodes.pods_on(node.name):
                self.touch(pod)
        self.stirred.set()

    def _group_changed(self, group: Group, concerns_members: bool) -> None:
        self.touch_group(group)
        if concerns_members:
            group.timed_out = ""
            for pod in group.members:
                self.touch(pod)

    def _namespace_changed(self, _: str) -> None:
        self.repulsion.namespaces_changed()

    def _term_appeared(self, term: Term) -> None:
        self.touch_waiting(lambda pod: self.repulsion.selects(term, pod))

    def _term_moved(self, term: Term) -> None:
        self.node_sets.term_moved(term)
        self.stirred.set()

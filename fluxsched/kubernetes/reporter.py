"""Tells users what is going on: conditions of pods, events, and the status of PodGroups.

All of it shares one bounded rate. Statuses go first, since controllers wait for them, and then conditions.
Each is made when its turn comes, so many changes cost one request. Events are dropped when too many wait.
"""

import asyncio
import time
from collections import deque
from contextlib import suppress
from typing import Any

import structlog

from fluxsched.kubernetes.client import JSON, MERGE_PATCH, STRATEGIC_PATCH, ApiFault
from fluxsched.kubernetes.group_status import status_change
from fluxsched.kubernetes.objects import timestamp
from fluxsched.kubernetes.picture import Picture
from fluxsched.kubernetes.pods import Group, Pod
from fluxsched.kubernetes.writer import Writer

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 16.0  # seconds between two conditions of one pod
_RETRY_DELAY = 1.0
_LULL = 0.1  # seconds without a binding; until then their events would slow the rest down
_MOST_EVENTS = 1000
_LONGEST_MESSAGE = 1000
_ESTIMATE_STEP = 60  # seconds; a finer estimate would change too often
_LATEST_ESTIMATE = 2**37

log = structlog.get_logger()


class Reporter:
    def __init__(self, picture: Picture, writer: Writer) -> None:
        self._picture, self._writer = picture, writer
        self._groups: dict[Group, None] = {}
        self._pods: deque[Pod] = deque()
        self._due: set[Pod] = set()  # in `_pods`, or about to be
        self._notices: deque[dict[str, Any]] = deque(maxlen=_MOST_EVENTS)
        self._bindings: deque[tuple[Pod, str]] = deque(maxlen=_MOST_EVENTS)
        self._stirred = asyncio.Event()
        self._next_at = self._bound_at = 0.0
        self._warned: set[int] = set()  # HTTP statuses

    def explain(self, pod: Pod) -> None:
        if pod not in self._due and not pod.demand.gates:  # the server has said so itself
            self._due.add(pod)
            if (pause := pod.reported_at + pod.report_pause - time.monotonic()) > 0:
                self._writer.later(pause, lambda: self._queue(pod))
            else:
                self._queue(pod)

    def _queue(self, pod: Pod) -> None:
        self._pods.append(pod)
        self._stirred.set()

    def group_changed(self, group: Group) -> None:
        self._groups[group] = None
        self._stirred.set()

    def bound(self, pod: Pod, node: str) -> None:
        self._bindings.append((pod, node))
        self._bound_at = time.monotonic()
        self._stirred.set()

    def evicted(self, pod: Pod, reason: str, note: str) -> None:
        self._notices.append(self._event(pod, "Warning", reason, note))
        self._stirred.set()

    def reason(self, pod: Pod, said: str) -> str:
        """The scheduler's reason, with what it cannot know."""
        nodes = self._picture.node_sets.explain(pod.node_set) if pod.node_set else ""
        refused = pod.refused if pod.refused != said else ""
        return "; ".join(filter(None, (said, nodes, refused)))

    async def run(self) -> None:
        while await self._stirred.wait():
            await asyncio.sleep(max(0, self._next_at - time.monotonic()))
            if self._groups:
                group = next(iter(self._groups))
                del self._groups[group]
                await self._write_status(group)
            elif self._notices:
                await self._write_event(self._notices.popleft())
            elif self._pods:
                await self._write_condition(self._pods.popleft())
            elif self._bindings and time.monotonic() < self._bound_at + _LULL:
                await asyncio.sleep(_LULL)
            elif self._bindings:
                pod, node = self._bindings.popleft()
                await self._write_event(self._event(pod, "Normal", "Scheduled", f"bound {pod.key} to {node}"))
            else:
                self._stirred.clear()

    async def _send(self, method: str, path: str, body: object, content_type: str = JSON) -> None:
        await asyncio.sleep(max(0, self._next_at - time.monotonic()))
        self._next_at = time.monotonic() + 1 / self._picture.settings.reports_per_second
        try:
            await self._writer.send(method, path, body, content_type)
        except ApiFault as fault:
            if fault.is_passing:
                self._next_at += _RETRY_DELAY
            elif fault.status not in (404, 409, *self._warned):
                self._warned.add(fault.status)
                log.warning("a report was refused", path=path, why=str(fault))
            raise

    async def _write_condition(self, pod: Pod) -> None:
        self._due.discard(pod)
        if not pod.waits or not pod.reason:
            return
        message = self.reason(pod, pod.reason)[:_LONGEST_MESSAGE]
        if pod.estimate and pod.estimate < _LATEST_ESTIMATE:
            start = -(-pod.estimate // _ESTIMATE_STEP) * _ESTIMATE_STEP
            message += f"; estimated start by {timestamp(start)}"
        if message == pod.reported:
            return
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
        if not pod.reported:
            condition["lastTransitionTime"] = timestamp(time.time())
        # With the version, this cannot land after a binding and call a bound pod unschedulable.
        patch = {"metadata": {"resourceVersion": pod.version}, "status": {"conditions": [condition]}}
        pod.reported_at = time.monotonic()
        pod.report_pause = min(max(_FIRST_PAUSE, 2 * pod.report_pause), _LONGEST_PAUSE)
        try:
            await self._send("PATCH", f"{pod.path}/status", patch, STRATEGIC_PATCH)
        except ApiFault as fault:
            if fault.is_passing or fault.status == 409:
                self.explain(pod)
            return
        pod.reported = message
        if pod.group:
            self.group_changed(pod.group)
        await self._write_event(self._event(pod, "Warning", "FailedScheduling", message))

    async def _write_status(self, group: Group) -> None:
        if not (status := status_change(group, self._picture.settings.admit_pod_groups)):
            return
        seen, group.written = group.status, status
        # Some of Volcano's definitions have no status subresource.
        for path in (f"{group.path}/status", group.path):
            try:
                await self._send("PATCH", path, {"status": status}, MERGE_PATCH)
            except ApiFault as fault:
                if fault.status == 404:
                    continue
                if fault.is_passing:
                    group.written = None
                    self.group_changed(group)
            else:
                if group.status is seen:
                    group.status = seen | status
            return

    def _event(self, pod: Pod, kind: str, reason: str, message: str) -> dict[str, Any]:
        now, source = timestamp(time.time()), self._picture.settings.scheduler_name
        about = {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": pod.namespace,
            "name": pod.name,
            "uid": pod.uid,
        }
        return {
            "metadata": {"namespace": pod.namespace, "generateName": f"{pod.name[:50].rstrip('.')}-"},
            "involvedObject": about,
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": source},
            "reportingComponent": source,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }

    async def _write_event(self, event: dict[str, Any]) -> None:
        with suppress(ApiFault):
            await self._send("POST", f"/api/v1/namespaces/{event['metadata']['namespace']}/events", event)

"""Turns grants into bindings.

The API server accepts any binding, so each grant is checked against the exact counts and the rules, once
when it comes and again just before it is sent. A gang's members are held until its minimum has nodes. If
only a part of it gets them, and the rest does not follow soon, that part is given up or evicted.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog

from fluxsched.formats.errors import FormatError
from fluxsched.kubernetes.client import UNREACHABLE, ApiFault
from fluxsched.kubernetes.evictor import Evictor
from fluxsched.kubernetes.picture import Picture
from fluxsched.kubernetes.pods import Group, Pod, Stage
from fluxsched.kubernetes.reporter import Reporter
from fluxsched.kubernetes.writer import Writer

_AT_ONCE = 32
_TRIES = 3  # after errors of the server's own
_RETRY_DELAY = 0.5
_WATCH_LAG = 5.0  # seconds for the watch to show why a binding met a conflict
_FIRST_REST, _LONGEST_REST = 1.0, 60.0
_ON_THE_WAY = (Stage.QUEUED, Stage.BINDING)

log = structlog.get_logger()


class Binder:
    def __init__(
        self,
        picture: Picture,
        writer: Writer,
        evictor: Evictor,
        reporter: Reporter,
        until_current: Callable[[], Awaitable[None]],
    ) -> None:
        """`until_current` waits while the picture may be missing changes."""
        self._picture, self._writer, self._evictor, self._reporter = picture, writer, evictor, reporter
        self._until_current = until_current
        self._queue: asyncio.Queue[list[Pod]] = asyncio.Queue()
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def granted(self, pod: Pod, node: str) -> None:
        self._picture.place(pod, node, Stage.HELD)
        if not self._check(pod):
            return
        if pod.group:
            pod.group.held[pod] = None
            self._picture.touch_group(pod.group)
        else:
            self._enqueue([pod])

    def denied(self, pod: Pod) -> None:
        """A pod cannot be denied. It waits for its gang to change, or is asked for again after a while."""
        group = pod.group
        if group and group.terms and not group.suffices(group.placed(*set(Stage) - {Stage.GONE})):
            group.timed_out = pod.reason
            self._picture.touch_group(group)
        else:
            self._rest(pod)
        self._reporter.explain(pod)

    def _rest(self, pod: Pod) -> None:
        def wake() -> None:
            pod.resting = False
            self._picture.touch(pod)

        pod.resting = True
        self._writer.later(min(_FIRST_REST * 2 ** min(pod.failures, 10), _LONGEST_REST), wake)
        pod.failures += 1

    def _check(self, pod: Pod) -> bool:
        """A pod that may not have its node after all waits again."""
        picture, name = self._picture, pod.node
        node = picture.nodes.named.get(name)
        if node and pod.node_set and not pod.terminating and picture.node_sets.suits(pod.node_set, node.rank):
            if not picture.nodes.has_room(pod):
                picture.unplace(pod, makes_room=pod.stage is not Stage.HELD)
                picture.avoid(pod, name)
                return False
            if self._keeps_apart(pod):
                return True
        picture.unplace(pod, makes_room=pod.stage is not Stage.HELD)
        return False

    def _keeps_apart(self, pod: Pod) -> bool:
        repulsion = self._picture.repulsion
        try:
            _, sole_claims = self._picture.volumes.of(pod)
        except FormatError:
            return False
        return repulsion.allows(pod, repulsion.bearing_on(pod, sole_claims))

    def _enqueue(self, pods: list[Pod]) -> None:
        for pod in pods:
            pod.stage = Stage.QUEUED
        self._queue.put_nowait(pods)

    # Gangs

    def settle(self, group: Group) -> None:
        """Call when a group or one of its members has changed."""
        if not group.terms:
            for pod in list(group.held):
                self._picture.unplace(pod)
            return
        bound, coming = group.placed(Stage.BOUND), group.placed(*_ON_THE_WAY)
        group.started = bool(bound) and (group.started or group.suffices(bound))
        held = list(group.held)
        if group.started or group.suffices([*bound, *coming, *held]):
            group.short_since = None
            if held:
                group.held.clear()
                self._enqueue(held)
        elif coming or not (held or bound):
            group.short_since = None
        elif group.short_since is None:
            group.short_since = time.monotonic()
            self._writer.later(self._picture.settings.undo_after, lambda: self._picture.touch_group(group))
        elif time.monotonic() >= group.short_since + self._picture.settings.undo_after * 0.99:
            self._undo(group, bound)

    def _undo(self, group: Group, bound: list[Pod]) -> None:
        group.short_since = None
        for pod in list(group.held):
            self._picture.unplace(pod)
        failed = [pod for pod in group.members if pod.phase == "Failed"]
        if bound and not group.suffices([*bound, *failed]):  # or else it may have run whole
            log.warning("undoing a gang that was only partly bound", group=group.key, bound=len(bound))
            self._evictor.undo(
                bound, f"its gang {group.key} was only partly bound, and could not be completed"
            )
            self._picture.touch_group(group)

    # Requests

    async def run(self) -> None:
        while True:
            pods = await self._queue.get()
            async with self._slots:
                await self._until_current()
            queued = [pod for pod in pods if pod.stage is Stage.QUEUED]
            passed = [pod for pod in queued if self._check(pod)]
            if len(passed) < len(pods):
                self._hold_again(passed)
                continue
            for pod in pods:
                pod.stage = Stage.BINDING
            if len(pods) > 1 and any(pod.refused for pod in pods):
                self._writer.spawn(self._bind_doubtful_first(pods))
            else:
                await self._bind_all(pods)

    def _hold_again(self, pods: list[Pod]) -> None:
        for pod in pods:
            if pod.group and pod.stage in _ON_THE_WAY:
                pod.stage, pod.group.held[pod] = Stage.HELD, None
                self._picture.touch_group(pod.group)

    async def _bind_all(self, pods: list[Pod]) -> None:
        for pod in pods:
            await self._slots.acquire()
            self._writer.spawn(self._bind(pod)).add_done_callback(lambda _: self._slots.release())

    async def _bind_doubtful_first(self, pods: list[Pod]) -> None:
        """So that a member that is always refused does not have its siblings bound and evicted for ever."""
        rest = sorted(pods, key=lambda pod: bool(pod.refused))
        while rest and rest[-1].refused:
            if not await self._bind(rest.pop()):
                self._hold_again(rest)
                return
        await self._bind_all(rest)

    async def _bind(self, pod: Pod) -> bool:
        node, errors = pod.node, 0
        binding = {"metadata": {"name": pod.name, "uid": pod.uid}, "target": {"kind": "Node", "name": node}}
        while pod.stage is Stage.BINDING and pod.node == node:
            try:
                await self._writer.send("POST", f"{pod.path}/binding", binding)
            except ApiFault as fault:
                errors += fault.status != UNREACHABLE
                if not fault.is_passing or errors >= _TRIES:
                    self._failed(pod, node, fault)
                    return False
                await asyncio.sleep(_RETRY_DELAY)  # it may have been bound, so it keeps its room
                await self._until_current()
                if pod.stage is Stage.BINDING and not self._check(pod):
                    return False
            else:
                self._reporter.bound(pod, node)
                return True
        return pod.stage is Stage.BOUND

    def _failed(self, pod: Pod, node: str, fault: ApiFault) -> None:
        def give_up() -> None:
            if pod.stage is Stage.BINDING:
                log.warning("a binding was refused", pod=pod.key, node=node, why=str(fault))
                pod.refused = pod.reason = f"its binding to {node} was refused: {fault}"
                self._picture.unplace(pod)
                self._rest(pod)
                self._reporter.explain(pod)

        if fault.status in (404, 409):
            self._writer.later(_WATCH_LAG, give_up)
        else:
            give_up()

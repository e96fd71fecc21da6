"""One term as leader: a fresh picture of the cluster, and one conversation with the scheduler about it."""

import asyncio
from collections.abc import Callable
from typing import Any

import structlog

from fluxsched.kubernetes import objects
from fluxsched.kubernetes.binder import Binder
from fluxsched.kubernetes.client import Client
from fluxsched.kubernetes.evictor import Evictor
from fluxsched.kubernetes.leader import Leader
from fluxsched.kubernetes.peer import Listener, Peer
from fluxsched.kubernetes.picture import Picture
from fluxsched.kubernetes.replica import Replica
from fluxsched.kubernetes.reporter import Reporter
from fluxsched.kubernetes.settings import KubernetesSettings
from fluxsched.kubernetes.watch import Watch
from fluxsched.kubernetes.wishes import Teams, Wishes
from fluxsched.kubernetes.writer import Writer
from fluxsched.protocol.memory_link import Deliver
from fluxsched.protocol.message import Message

log = structlog.get_logger()


class Term:
    """It is the job manager's end of a MemoryLink."""

    def __init__(
        self, client: Client, leader: Leader, replica: Replica, settings: KubernetesSettings, teams: Teams
    ) -> None:
        self._leader, self._replica = leader, replica
        self._writer = writer = Writer(client, leader)
        self.picture = picture = Picture(settings, replica)
        self.reporter = reporter = Reporter(picture, writer)
        evictor = Evictor(picture, writer, reporter)
        self._binder = binder = Binder(picture, writer, evictor, reporter, self._until_current)
        self._wishes = Wishes(picture, teams)
        listener = Listener(binder.granted, binder.denied, reporter.explain, evictor.preempt)
        self.peer = Peer(picture, self._wishes, listener)
        self._deliver: Deliver = lambda _: None
        self._hang_up: Callable[[], None] = lambda: None
        self._vital: list[Watch[Any]] = [
            Watch(client, "/api/v1/nodes", objects.NodeObject, picture.nodes),
            Watch(client, "/api/v1/pods", objects.PodObject, picture),
        ]
        self._watches: list[Watch[Any]] = [
            *self._vital,
            Watch(client, "/api/v1/namespaces", objects.ApiObject, picture.namespaces),
            Watch(client, "/api/v1/persistentvolumeclaims", objects.ClaimObject, picture.volumes.claims),
            Watch(client, "/api/v1/persistentvolumes", objects.VolumeObject, picture.volumes.volumes),
            Watch(client, "/apis/batch/v1/jobs", objects.JobObject, picture.job_deadlines),
            Watch(client, "/apis/policy/v1/poddisruptionbudgets", objects.BudgetObject, evictor.budgets),
            Watch(
                client,
                "/apis/scheduling.k8s.io/v1/priorityclasses",
                objects.PriorityClassObject,
                picture.priorities,
            ),
            *(
                Watch(client, f"/apis/{api}/podgroups", objects.PodGroupObject, groups, custom=True)
                for api, groups in picture.groups.items()
            ),
        ]

    async def run(self, listed: Callable[["Term"], None]) -> None:
        """Until the link is closed. Raises NotLeading."""
        spawn = self._writer.spawn
        for work in (self._leader.hold(), self._binder.run(), self.reporter.run(), self._keep_up(listed)):
            spawn(work)
        for watch in self._watches:
            spawn(watch.run())
        try:
            await self._writer.run()
        finally:
            self._hang_up()

    async def _until_current(self) -> None:
        await self._leader.until_safe()
        while stale := [watch for watch in self._vital if not watch.current.is_set()]:
            await stale[0].current.wait()

    async def _keep_up(self, listed: Callable[["Term"], None]) -> None:
        picture = self.picture
        for watch in self._watches:
            await watch.listed.wait()
        self._replica.keep_only(picture.nodes.named)
        self._replica.save()
        log.info("read the cluster", nodes=len(picture.nodes.named), pods=len(picture.pods))
        listed(self)
        while await picture.stirred.wait():
            picture.stirred.clear()
            if self.peer.ready:
                self._catch_up()
            elif self.peer.greet_some():
                self._send()
                picture.stirred.set()
            await asyncio.sleep(0)

    def _catch_up(self) -> None:
        picture = self.picture
        groups, picture.touched_groups = picture.touched_groups, {}
        for group in groups:
            self._binder.settle(group)
            self.reporter.group_changed(group)
        self._replica.save()
        self.peer.catch_up()
        self._send()
        if picture.touched:
            picture.stirred.set()

    def _send(self) -> None:
        if messages := self.peer.take():
            self._deliver(messages)
        while self.peer.faults:
            log.warning("a message from the scheduler was not understood", why=self.peer.faults.pop())

    def set_teams(self, teams: Teams) -> None:
        self._wishes.set_teams(teams)
        for pod in self.picture.pods.values():
            self.picture.touch(pod)

    # The link

    def attach(self, deliver: Deliver, hang_up: Callable[[], None]) -> "Term":
        self._deliver, self._hang_up = deliver, hang_up
        return self

    def receive(self, messages: list[Message]) -> None:
        def step() -> None:
            self.peer.receive(messages)
            self._send()
            self.picture.stirred.set()

        self._writer.now(step)

    def close(self) -> None:
        self._writer.end()

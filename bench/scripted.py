"""Just enough of a job manager to drive a scheduler, over any link."""

import errno
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from fluxsched.protocol.message import NO_RESPONSE, REQUEST, Message, request
from fluxsched.protocol.payloads import ANNOTATE, SUCCESS, AllocResponse

_decode = msgspec.json.Decoder(AllocResponse).decode


class ScriptedManager:
    def __init__(
        self, resources: Any = None, running: Callable[[], Iterable[dict[str, Any]]] = tuple
    ) -> None:
        """`resources` is the R that it serves where no broker does. `running` gives its hello responses."""
        self._resources, self._running = resources, running
        self.outbox: list[Message] = []
        self.ready = False
        self.held: dict[int, msgspec.Raw] = {}
        self.answered: list[int] = []  # with a final reply; the caller empties it
        self.annotations = 0
        self._acquire: Message | None = None

    def take(self) -> list[Message]:
        messages, self.outbox = self.outbox, []
        return messages

    def alloc(self, job: int, jobspec: Any, priority: int = 16, user: int = 0) -> None:
        payload = {"id": job, "priority": priority, "userid": user, "t_submit": time.time()}
        self.outbox.append(request("sched.alloc", payload | {"jobspec": jobspec}))

    def free(self, job: int) -> None:
        self.outbox.append(request("sched.free", {"id": job, "R": self.held.pop(job), "final": True}))

    def cancel(self, job: int) -> None:
        self.outbox.append(request("sched.cancel", {"id": job}, flags=NO_RESPONSE))

    def update(self, **change: str) -> None:
        assert self._acquire
        self.outbox.append(self._acquire.reply(change))

    def receive(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if message.type == REQUEST:
                self._serve(message)
            elif message.topic == "sched.alloc":
                reply = _decode(message.payload or b"")
                assert not reply.note, reply.note
                if reply.type == ANNOTATE:
                    self.annotations += 1
                    continue
                if reply.type == SUCCESS:
                    self.held[reply.id] = reply.R.copy()
                self.answered.append(reply.id)

    def _serve(self, message: Message) -> None:
        if message.topic == "resource.acquire":
            self._acquire = message
            up = ",".join(entry.rank for entry in self._resources.execution.R_lite)
            self.outbox.append(message.reply({"resources": self._resources, "up": up}))
        elif message.topic == "job-manager.sched-hello":
            self.outbox += [*map(message.reply, self._running()), message.refuse(errno.ENODATA)]
        elif message.topic == "job-manager.sched-ready":
            self.ready = True
            self.outbox.append(message.reply({"count": 0}))
        elif not message.flags & NO_RESPONSE:
            self.outbox.append(message.refuse(errno.ENOSYS))

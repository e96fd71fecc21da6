"""The job manager's half of RFC 27 and 28: what every manager in this process says, and how. No I/O."""

import errno
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.resource_set import R
from fluxsched.protocol import payloads
from fluxsched.protocol.message import NO_RESPONSE, REQUEST, RESPONSE, Message, request

_decode_verdict = msgspec.json.Decoder(payloads.AllocResponse).decode


class ManagerSide:
    """One conversation with one scheduler. A subclass knows the jobs, and fills `_services`."""

    def __init__(self) -> None:
        self.ready = False
        self.faults: list[str] = []  # for the log
        self._outbox: list[Message] = []
        self._services: dict[str, Callable[[Message, float], None]] = {}

    def take(self) -> list[Message]:
        outbox, self._outbox = self._outbox, []
        return outbox

    # From the scheduler

    def _dispatch(self, message: Message, now: float) -> None:
        try:
            if message.type == RESPONSE:
                self._on_response(message, now)
            elif message.type == REQUEST and (service := self._services.get(message.topic)):
                service(message, now)
            else:
                self._refuse(message, errno.ENOSYS)
        except (msgspec.DecodeError, FormatError, UnicodeError, RecursionError) as fault:
            self.faults.append(f"bad {quoted(message.topic)}: {fault}")
            self._refuse(message, errno.EPROTO, str(fault))

    def _on_response(self, message: Message, now: float) -> None:
        if message.aux:
            self.faults.append(f"the scheduler refused {quoted(message.topic)}: {message.error_text}")
        elif message.topic == "sched.alloc":
            self._on_verdict(_decode_verdict(message.payload or b""), now)

    def _on_verdict(self, verdict: payloads.AllocResponse, now: float) -> None:
        raise NotImplementedError

    # To the scheduler

    def _accept(self, message: Message) -> None:
        if not message.flags & NO_RESPONSE:
            self._outbox.append(message.reply())

    def _refuse(self, message: Message, errnum: int, text: str = "") -> None:
        if message.type == REQUEST and not message.flags & NO_RESPONSE:
            self._outbox.append(message.refuse(errnum, text))

    def _greet(self, hello: Message, holders: Iterable[payloads.HelloResponse]) -> None:
        self._outbox += map(hello.reply, holders)
        self._refuse(hello, errno.ENODATA)

    def _tell(self, topic: str, payload: Any, flags: int = 0) -> None:
        self._outbox.append(request(topic, payload, flags=flags))

    def _cancel(self, job: int) -> None:
        self._tell("sched.cancel", payloads.CancelRequest(job), NO_RESPONSE)

    def _free(self, job: int, granted: R) -> None:
        self._tell("sched.free", {"id": job, "R": R(1, granted.execution), "final": True})

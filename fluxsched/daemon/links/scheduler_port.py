"""Where `fluxsched manager` listens for its scheduler."""

import asyncio
import errno
import os

import structlog

from fluxsched.api.transport.security import Security
from fluxsched.api.transport.zmq_sockets import Router
from fluxsched.daemon.links.zmq_link import decode_all
from fluxsched.manager.service import ManagerService, Session
from fluxsched.protocol.message import MAX_MESSAGE, NO_RESPONSE, REQUEST, Message, to_parts

log = structlog.get_logger()


class SchedulerPort:
    """The first peer to acquire the resources is the scheduler, until its connection is lost."""

    def __init__(self, service: ManagerService, endpoint: str, security: Security) -> None:
        self._service = service
        self._current: tuple[bytes, Session] | None = None
        self._dropped = asyncio.Event()
        self.router = Router(endpoint, security, self._received, self._gone, MAX_MESSAGE)

    async def run(self) -> None:
        """A ROUTER cannot hang up on one peer, so to drop a session it closes and binds again."""
        while True:
            await self._dropped.wait()
            self._dropped.clear()
            self._current = None
            self.router.close()
            await self._service.writable.wait()
            old = self.router
            self.router = Router(old.endpoint, old.security, self._received, self._gone, MAX_MESSAGE)

    def _send(self, peer: bytes, messages: list[Message]) -> None:
        self.router.send(peer, [to_parts(message) for message in messages])

    def _received(self, batch: list[tuple[bytes, int, list[bytes]]]) -> None:
        by_peer: dict[bytes, list[list[bytes]]] = {}
        for peer, user, parts in batch:
            if user in (0, os.getuid()):
                by_peer.setdefault(peer, []).append(parts)
            else:
                self._refuse(peer, decode_all([parts]), errno.EPERM, "only the owner's keys may schedule")
        for peer, encoded in by_peer.items():
            self._receive(peer, decode_all(encoded))

    def _receive(self, peer: bytes, messages: list[Message]) -> None:
        if self._current is None and any(message.topic == "resource.acquire" for message in messages):
            session = self._service.open_session(lambda out: self._send(peer, out), self._dropped.set)
            self._current = peer, session
            log.info("a scheduler connected")
        if self._current and self._current[0] == peer:
            self._current[1].receive(messages)
        else:
            text = "another scheduler is connected" if self._current else "begin with resource.acquire"
            self._refuse(peer, messages, errno.EBUSY, text)

    def _refuse(self, peer: bytes, messages: list[Message], errnum: int, text: str) -> None:
        asking = (each for each in messages if each.type == REQUEST and not each.flags & NO_RESPONSE)
        self._send(peer, [message.refuse(errnum, text) for message in asking])

    def _gone(self, peer: bytes) -> None:
        if self._current and self._current[0] == peer:
            self._current[1].close()
            self._current = None
            log.warning("the scheduler has gone; jobs wait until one connects")

    def close(self) -> None:
        self.router.close()

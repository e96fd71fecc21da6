"""The link to a Flux broker, over its Unix socket."""

import asyncio
import errno
import os
from typing import cast

import structlog
from msgspec import Struct

from fluxsched.formats.errors import FluxschedError, FormatError, quoted
from fluxsched.protocol.conversation import ShutDown
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.framing import FrameReader, frame
from fluxsched.protocol.link import Link, LinkLost
from fluxsched.protocol.message import RESPONSE, Message, from_parts, request

_SCHEME = "local://"
_GREETING_PATIENCE = 10.0
_SLOW_START = 5.0  # seconds after which the log says what the daemon waits for
_MOST_UNREAD = 4096  # messages; beyond it the socket is left to fill, and the broker queues

log = structlog.get_logger()


class Vanished(LinkLost, ShutDown):
    """The instance's folder is gone, and so the instance."""


class _Attribute(Struct):
    value: str = ""


_read_attribute = reader(_Attribute)


async def connect_flux(uri: str) -> Link:
    if not uri.startswith(_SCHEME):
        raise FluxschedError(
            f"{quoted(uri)} is not a broker's socket: give a URI like local:///run/flux/local"
        )
    path = uri.removeprefix(_SCHEME)
    link = _FluxLink()
    try:
        await asyncio.get_running_loop().create_unix_connection(lambda: link, path)
        async with asyncio.timeout(_GREETING_PATIENCE):
            status = await link.greeting
    except PermissionError:
        status = errno.EACCES
    except OSError as fault:
        link.close()
        lost = LinkLost if os.path.exists(os.path.dirname(path)) else Vanished
        why = fault.strerror or str(fault) or "timed out"
        raise lost(f"no Flux broker answers at {path} ({why}): check the URI") from None
    except asyncio.CancelledError:
        link.close()
        raise
    if status:
        link.close()
        raise FluxschedError(
            f"the broker at {path} refused us ({os.strerror(status)}): run as the instance's owner"
        )
    try:
        await _check_broker(link, path)
    except BaseException:
        link.close()
        raise
    return link


async def _check_broker(link: Link, path: str) -> None:
    """The socket opens before rc1, which has the modules still to load and fails if `sched` is taken."""
    rank = await _ask(link, "attr.get", {"name": "rank"})
    if not rank.aux and (number := _read_attribute(rank.payload).value) not in ("", "0"):
        raise FluxschedError(f"the broker at {path} is rank {number}: run this on rank 0, by the job manager")
    notice = asyncio.get_running_loop().call_later(_SLOW_START, log.info, "waiting for the instance to start")
    try:
        if (await _ask(link, "state-machine.wait", None)).aux == errno.ENOENT:
            raise ShutDown(f"the instance at {path} is shutting down")
    finally:
        notice.cancel()


async def _ask(link: Link, topic: str, payload: object) -> Message:
    """Nothing else is due before the handshake."""
    link.send([request(topic, payload, tag=1)])
    while True:
        for message in await link.receive():
            if message.type == RESPONSE and message.topic == topic:
                return message


class _FluxLink(asyncio.Protocol):
    def __init__(self) -> None:
        self.greeting: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._transport: asyncio.Transport | None = None
        self._frames = FrameReader()
        self._unread: list[Message] = []
        self._arrived = asyncio.Event()
        self._lost = ""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = self._lost or f"the broker closed the connection{f' ({exc})' if exc else ''}"
        if not self.greeting.done():
            self.greeting.set_exception(ConnectionResetError(0, "it hung up"))
        self._arrived.set()

    def data_received(self, data: bytes) -> None:
        assert self._transport
        if not self.greeting.done():
            self.greeting.set_result(data[0])
            data = data[1:]
        try:
            frames = self._frames.feed(data)
        except FormatError as fault:
            self._lost = str(fault)
            self._transport.abort()
            return
        for parts in frames:
            try:
                if isinstance(parts, FormatError):
                    raise parts
                self._unread.append(from_parts(parts))
            except FormatError as fault:
                log.warning("skipped a malformed message", why=str(fault))
        if self._unread:
            self._arrived.set()
            if len(self._unread) > _MOST_UNREAD:
                self._transport.pause_reading()

    def send(self, messages: list[Message]) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame(messages))

    async def receive(self) -> list[Message]:
        if not self._unread and not self._lost:
            self._arrived.clear()
            await self._arrived.wait()
        messages, self._unread = self._unread, []
        if not messages:
            raise LinkLost(self._lost)
        if len(messages) > _MOST_UNREAD and self._transport:
            self._transport.resume_reading()
        return messages

    def close(self) -> None:
        self.greeting.cancel()
        if self._transport:
            self._transport.close()

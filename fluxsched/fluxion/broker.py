"""A connection to a Flux broker, over its Unix socket.

It is the conversation's link, and carries other traffic beside it: responses to `ask` and `stream`, and
requests that have a handler in `served`, never come out of `receive`.
"""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Callable
from itertools import chain, repeat
from typing import Any, TypeVar, cast

from fluxsched.formats.errors import FluxschedError, FormatError, quoted
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.framing import FrameReader, frame
from fluxsched.protocol.link import LinkLost
from fluxsched.protocol.message import NO_RESPONSE, REQUEST, RESPONSE, STREAMING, Message, from_parts, request

T = TypeVar("T")

API_TOPIC = "fluxsched.call"  # carries the clients' JSON-RPC

_SCHEME = "local://"
_SYSTEM_SOCKET = "/run/flux/local"
LAST_TAG = 2**31 - 1  # of the conversation; the higher ones are for `ask` and `stream`
_GREETING_PATIENCE = 10.0
_MOST_UNREAD = 2**22  # bytes; beyond it the socket is left to fill, and the broker queues


class Refusal(FluxschedError):
    """An error response."""

    def __init__(self, response: Message) -> None:
        super().__init__(f"{response.topic}: {response.error_text}")
        self.errnum = response.aux


def own_uri() -> str | None:
    """The broker that Flux's commands would use: the enclosing instance's, or else the system's."""
    return os.environ.get("FLUX_URI") or (
        _SCHEME + _SYSTEM_SOCKET if os.path.exists(_SYSTEM_SOCKET) else None
    )


def socket_path(uri: str) -> str:
    if not uri.startswith(_SCHEME):
        raise FluxschedError(
            f"{quoted(uri)} is not a broker's socket: give a URI like local:///run/flux/local"
        )
    return uri.removeprefix(_SCHEME)


async def open_broker(uri: str) -> "Broker":
    """Raises LinkLost where no broker answers."""
    path, broker = socket_path(uri), Broker()
    try:
        await asyncio.get_running_loop().create_unix_connection(lambda: broker, path)
        async with asyncio.timeout(_GREETING_PATIENCE):
            status = await broker.greeting
    except PermissionError:
        status = errno.EACCES
    except OSError as fault:
        broker.close()
        why = fault.strerror or str(fault) or "timed out"
        raise LinkLost(f"no Flux broker answers at {path} ({why}): check the URI") from None
    except asyncio.CancelledError:
        broker.close()
        raise
    if status:
        broker.close()
        raise FluxschedError(
            f"the broker at {path} refused us ({os.strerror(status)}): run as the instance's owner"
        )
    return broker


class Broker(asyncio.Protocol):
    def __init__(self) -> None:
        self.greeting: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.served: dict[str, Callable[[Message], None]] = {}  # by topic
        self.on_malformed: Callable[[FormatError], None] = lambda fault: None
        self.ended = asyncio.Event()
        self._transport: asyncio.Transport | None = None
        self._frames = FrameReader()
        self._unread: list[Message] = []
        self._unread_size = 0
        self._arrived = asyncio.Event()
        self._lost = ""
        self._tags = chain.from_iterable(repeat(range(LAST_TAG + 1, 2**32)))
        self._asked: dict[int, asyncio.Queue[Message | None]] = {}  # None: the connection has ended

    async def ask(self, topic: str, payload: Any = None, **credentials: int) -> Message:
        """Raises Refusal or LinkLost. The instance's owner may ask as another `user`, with other `roles`."""
        tag = self._open(topic, payload, 0, credentials)
        try:
            return await self._response(tag)
        finally:
            del self._asked[tag]

    async def get(self, wanted: type[T], topic: str, payload: Any = None) -> T:
        """As `ask`, and reads the response. Also raises FormatError."""
        return reader(wanted)((await self.ask(topic, payload)).payload)

    async def stream(self, topic: str, payload: Any = None) -> AsyncIterator[Message]:
        """The responses to a streaming request, until the service ends them. Raises Refusal or LinkLost."""
        tag = self._open(topic, payload, STREAMING, {})
        try:
            while True:
                yield await self._response(tag)
        except Refusal as refusal:
            if refusal.errnum != errno.ENODATA:
                raise
        finally:
            del self._asked[tag]

    def _open(self, topic: str, payload: Any, flags: int, credentials: dict[str, int]) -> int:
        if self._lost:
            raise LinkLost(self._lost)
        message = request(topic, payload, next(self._tags), flags)
        for name, value in credentials.items():
            setattr(message, name, value)
        self._asked[message.tag] = asyncio.Queue()
        self.send([message])
        return message.tag

    async def _response(self, tag: int) -> Message:
        if (response := await self._asked[tag].get()) is None:
            raise LinkLost(self._lost)
        if response.aux:
            raise Refusal(response)
        return response

    def serve(self, topic: str, respond: Callable[[Message], Message]) -> None:
        self.served[topic] = lambda asked: self.answer(asked, respond(asked))

    def answer(self, asked: Message, response: Message) -> None:
        if not asked.flags & NO_RESPONSE:
            self.send([response])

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
        if self._unread_size > _MOST_UNREAD and self._transport:
            self._transport.resume_reading()
        self._unread_size = 0
        return messages

    def close(self) -> None:
        self._lost = self._lost or "the connection to the broker was closed"
        self.greeting.cancel()
        if self._transport:
            self._transport.close()

    # What asyncio calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = self._lost or f"the broker closed the connection{f' ({exc})' if exc else ''}"
        if not self.greeting.done():
            self.greeting.set_exception(ConnectionResetError(0, "it hung up"))
        for responses in self._asked.values():
            responses.put_nowait(None)
        self._arrived.set()
        self.ended.set()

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
                message = from_parts(parts)
            except FormatError as fault:
                self.on_malformed(fault)
                continue
            if message.tag > LAST_TAG and message.type == RESPONSE:
                if responses := self._asked.get(message.tag):
                    responses.put_nowait(message)
            elif message.topic in self.served and message.type == REQUEST:
                self.served[message.topic](message)
            else:
                self._unread.append(message)
        if self._unread:
            self._arrived.set()
            self._unread_size += len(data)
            if self._unread_size > _MOST_UNREAD:
                self._transport.pause_reading()

"""A client's connection: pipelined calls, and the events that come between their replies."""

import asyncio
import os
import weakref
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import Raw, Struct

from fluxsched.api.schema.messages import EVENT, Event
from fluxsched.api.schema.rpc import MAX_LINE, ApiError, Code, Unreachable, decoder, encode
from fluxsched.api.transport.locations import other_host, short_path
from fluxsched.api.transport.security import Security
from fluxsched.api.transport.users import peer_user
from fluxsched.formats.errors import FormatError, quoted

_CONNECT_PATIENCE = 5.0
_READ_SIZE = 2**18


class _Fault(Struct):
    code: int
    message: str


class _Incoming(Struct, gc=False):
    id: int | None = None
    result: Raw = Raw()
    error: _Fault | None = None
    method: str = ""
    params: Raw = Raw()


_decode_incoming = msgspec.json.Decoder(_Incoming).decode
_decode_event = decoder(Event)


class _Transport(Protocol):
    def send(self, message: bytes) -> None: ...

    async def receive(self) -> list[bytes]:
        """Raises Unreachable."""

    def close(self) -> None: ...

    def disown(self) -> None:
        """In a forked child: let go of the connection without disturbing the parent's use of it."""


class _Lines:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._unsent: list[bytes] = []
        self._partial = bytearray()

    def send(self, message: bytes) -> None:
        if not self._unsent:  # one write for all the calls of this turn
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += (message, b"\n")

    def _flush(self) -> None:
        if not self._writer.is_closing():
            self._writer.write(b"".join(self._unsent))
        self._unsent.clear()

    async def receive(self) -> list[bytes]:
        try:
            data = await self._reader.read(_READ_SIZE)
        except OSError:
            data = b""
        if not data:
            raise Unreachable("the daemon closed the connection: see its log, and start it again")
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        return lines

    def close(self) -> None:
        self._writer.close()

    def disown(self) -> None:
        # The number stays taken, since the objects that own it will still close it.
        if (fd := self._writer.get_extra_info("socket").fileno()) >= 0:
            blank = os.open(os.devnull, os.O_RDONLY)
            os.dup2(blank, fd, inheritable=False)
            os.close(blank)


class _Frames:
    def __init__(self, endpoint: str, security: Security) -> None:
        from fluxsched.api.transport.zmq_sockets import Dealer

        self.dealer = Dealer(endpoint, security, max_size=-1)

    def send(self, message: bytes) -> None:
        self.dealer.send([[message]])

    async def receive(self) -> list[bytes]:
        return [parts[-1] for parts in await self.dealer.receive()]

    def close(self) -> None:
        self.dealer.close()

    def disown(self) -> None:
        """ZeroMQ leaves a parent's sockets alone, and its heartbeats end with the parent."""


async def open_socket(path: Path, owner: int | None = None) -> _Transport:
    try:
        folder = os.open(path.parent, os.O_PATH)
        try:
            reader, writer = await asyncio.open_unix_connection(short_path(path, folder), limit=_READ_SIZE)
        finally:
            os.close(folder)
    except PermissionError:
        raise Unreachable(
            f"you may not use {path}: its owner can open it with `access` under [api]"
        ) from None
    except OSError:
        if host := other_host(path.parent):
            raise Unreachable(
                f"the daemon of {path.parent} runs on {quoted(host)}: "
                "go there, or start one here with `fluxsched serve`"
            ) from None
        raise Unreachable(
            f"no daemon is listening on {path}: start one with `fluxsched serve`, or give its --state-dir"
        ) from None
    if owner is not None and (user := peer_user(writer.get_extra_info("socket"))) != owner:
        writer.close()
        raise Unreachable(f"user {user} listens on {path}, and not user {owner}")
    return _Lines(reader, writer)


async def open_endpoint(endpoint: str, security: Security) -> _Transport:
    frames = _Frames(endpoint, security)
    await frames.dealer.connected(_CONNECT_PATIENCE)
    return frames


class Channel:
    def __init__(self, transport: _Transport) -> None:
        self.listeners: list[Callable[[Event | Unreachable], None]] = []
        self.holders: dict[int, list[Callable[[Event | Unreachable], None]]] = {}  # listeners for one job
        self.lost: Unreachable | None = None
        self._transport = transport
        self._calls: dict[int, asyncio.Future[Raw]] = {}
        self._last_id = 0
        self._loop = asyncio.get_running_loop()
        self._reader = self._loop.create_task(self._read())
        _open_channels.add(self)

    def call(self, method: str, params: object) -> "asyncio.Future[Raw]":
        if self.lost:
            raise Unreachable(str(self.lost))
        self._last_id += 1
        try:
            message = encode({"jsonrpc": "2.0", "id": self._last_id, "method": method, "params": params})
        except UnicodeEncodeError as fault:
            raise FormatError(f"{quoted(fault.object)} is not text: write it in UTF-8") from None
        if len(message) > MAX_LINE:
            raise ApiError(Code.INVALID_REQUEST, f"the request is over the limit of {MAX_LINE // 2**20} MiB")
        self._calls[self._last_id] = reply = self._loop.create_future()
        self._transport.send(message)
        return reply

    async def _read(self) -> None:
        try:
            while True:
                for message in await self._transport.receive():
                    self._deliver(_decode_incoming(message))
        except Unreachable as fault:
            self.close(fault)
        except msgspec.DecodeError as fault:
            self.close(Unreachable(f"what answers is not a fluxsched daemon: {fault}"))
        except asyncio.CancelledError:  # so that the client can connect again on another loop
            self.close(Unreachable("the client's event loop has ended"))
            raise

    def _deliver(self, message: _Incoming) -> None:
        if message.method == EVENT:
            event = _decode_event(message.params)
            for listener in (*self.listeners, *self.holders.get(event.job.id if event.job else 0, ())):
                listener(event)
        elif message.id is None:
            if message.error:  # nobody can tell which call it belongs to
                raise Unreachable(message.error.message)
        elif (reply := self._calls.pop(message.id, None)) and not reply.done():
            if message.error:
                reply.set_exception(ApiError(message.error.code, message.error.message))
            else:
                reply.set_result(message.result)

    def close(self, why: Unreachable) -> None:
        if self.lost:
            return
        self.lost = why
        _open_channels.discard(self)
        self._reader.cancel()
        self._transport.close()
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(Unreachable(str(why)))
        for listener in list(chain(self.listeners, *self.holders.values())):
            listener(why)

    def disown(self) -> None:
        self.lost = Unreachable("the connection is the parent process's")
        self._transport.disown()


_open_channels: weakref.WeakSet[Channel] = weakref.WeakSet()
_inherited: list[Channel] = []  # kept, since collecting them would act on the parent's event loop


def _after_fork() -> None:
    """A child must neither keep its dead parent's jobs tied, nor take its replies. It connects anew."""
    for channel in list(_open_channels):
        channel.disown()
        _inherited.append(channel)
    _open_channels.clear()


os.register_at_fork(after_in_child=_after_fork)

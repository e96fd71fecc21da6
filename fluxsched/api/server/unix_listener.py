"""The server on a Unix socket: one message a line, from a user whom the kernel names."""

import asyncio
import os
import select
import socket
from collections import deque
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import structlog

from fluxsched.api.schema.rpc import MAX_LINE, Code
from fluxsched.api.server.broadcast import Bundle
from fluxsched.api.server.server import MAX_UNREAD, Connection, Server
from fluxsched.api.transport.locations import short_path
from fluxsched.api.transport.users import peer_user
from fluxsched.formats.errors import FluxschedError

MAX_GUEST_CONNECTIONS = 1024  # for each user but the owner

_BUFFERED_BYTES = 2**14  # the transport copies what it is given, so the rest waits here, shared
_CONGESTED_BYTES = 4 * 2**20
_CONGESTED_SECONDS = 30.0
_HANG_UP_CHECK = 0.25

log = structlog.get_logger()


class UnixListener:
    """The caller holds the state directory's lock, so a socket that is there already is a dead one."""

    def __init__(self, server: Server, path: Path, mode: int = 0o600, group: int = -1) -> None:
        self._server, self._path = server, path
        self._socket = socket.socket(socket.AF_UNIX)
        self._listening: asyncio.Server | None = None
        draft = path.with_name(f"{path.name}.new")  # so that a socket that exists is one that listens
        folder = os.open(path.parent, os.O_PATH)
        try:
            draft.unlink(missing_ok=True)
            self._socket.bind(short_path(draft, folder))
            os.chown(draft, -1, group)
            draft.chmod(mode)
            self._socket.listen(socket.SOMAXCONN)
            draft.replace(path)
        except OSError as fault:
            self._socket.close()
            raise FluxschedError(f"cannot listen on {path}: {fault.strerror or fault}") from None
        finally:
            os.close(folder)

    async def start(self) -> None:
        """Begin to answer. Clients that connect before this simply wait."""
        self._listening = await self._server.loop.create_unix_server(
            lambda: _Stream(self._server), sock=self._socket, backlog=socket.SOMAXCONN
        )

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        (self._listening or self._socket).close()


class _Stream(Connection, asyncio.Protocol):
    def __init__(self, server: Server) -> None:
        self.server = server
        self._partial = bytearray()
        self._discarded = 0
        self._ended = self._paused = False
        self._unwritten: deque[bytes] = deque()
        self._unwritten_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_BUFFERED_BYTES)
        self._socket = transport.get_extra_info("socket")
        Connection.__init__(self, self.server, peer_user(self._socket))
        others = self.server.connections
        if not self.is_owner and sum(each.user == self.user for each in others) > MAX_GUEST_CONNECTIONS:
            self._drop(f"it has more than {MAX_GUEST_CONNECTIONS} connections")

    def data_received(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        if lines:
            self._gather(lines[0])
            lines[0] = bytes(self._partial)
            self._partial.clear()
            self._discarded = 0
        self._gather(rest)
        self.feed(lines)

    def _gather(self, piece: bytes) -> None:
        if self._discarded:
            self._discarded += len(piece)
            if self._discarded > 2 * MAX_LINE:
                self._drop("its line has no end")
        elif len(self._partial) + len(piece) > MAX_LINE:
            self._discarded = MAX_LINE
            self._partial.clear()
            self.refuse(Code.INVALID_REQUEST, f"a line is over the limit of {MAX_LINE // 2**20} MiB")
        else:
            self._partial += piece

    def eof_received(self) -> bool:
        """`echo ... | socat` closes its writing side at once, and still wants the answers."""
        self._ended = True
        self.feed([bytes(self._partial)])
        self._check_hang_up()
        return True

    def _check_hang_up(self) -> None:
        if self.closed:
            return
        poll = select.poll()
        poll.register(self._socket.fileno(), select.POLLHUP)
        if poll.poll(0) and not self.inbox and not self._task:
            self.close()
        else:
            self.server.loop.call_later(_HANG_UP_CHECK, self._check_hang_up)

    def progressed(self) -> None:
        if self._ended:
            if not (self.inbox or self.open_requests or self.streaming):
                self.close()
        elif self.inbox:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    @property
    def _unread(self) -> int:
        return self._unwritten_bytes + self._transport.get_write_buffer_size()

    def write_bundled(self, messages: list[bytes | Bundle]) -> None:
        if self._unread > MAX_UNREAD:
            return self._drop("it does not read")
        for shared, run in groupby(messages, lambda each: isinstance(each, Bundle)):
            same: list[Any] = list(run)
            for chunk in [bundle.lines for bundle in same] if shared else [b"\n".join([*same, b""])]:
                self._unwritten.append(chunk)
                self._unwritten_bytes += len(chunk)
        self._write_on()
        if not self.congested and self._unread > _CONGESTED_BYTES:
            self.congested = True
            self._drop_unless_it_reads(self._unread + 1)

    def _write_on(self, everything: bool = False) -> None:
        while self._unwritten and (everything or not self._paused) and not self._transport.is_closing():
            self._unwritten_bytes -= len(chunk := self._unwritten.popleft())
            self._transport.write(chunk)

    def _drop_unless_it_reads(self, before: int) -> None:
        if (unread := self._unread) >= before:
            self._drop("it does not read")
        else:
            self._timer = self.server.loop.call_later(_CONGESTED_SECONDS, self._drop_unless_it_reads, unread)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._write_on()
        if self.congested and self._unread <= _CONGESTED_BYTES // 2:
            self.congested = False
            if self._timer:
                self._timer.cancel()
            self.work_soon()

    def _drop(self, why: str) -> None:
        log.warning("dropped a client", user=self.user, why=why)
        self._transport.abort()
        self.close()

    def hang_up(self) -> None:
        self._write_on(everything=True)
        self._transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        self.close()

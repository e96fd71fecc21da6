"""ZeroMQ's two ends on an asyncio loop, each with CURVE and with notice of a peer that has gone."""

import asyncio
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import zmq
from msgspec.structs import replace
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from fluxsched.api.schema.rpc import Unreachable
from fluxsched.api.transport.security import Security, check_endpoint
from fluxsched.formats.errors import FluxschedError

BATCH = 1024

_HEARTBEAT_MS, _SILENCE_MS, _LINGER_MS = 5_000, 20_000, 500
# Plain integers: pyzmq's enums cost more than the sending does.
_NOBLOCK, _MORE, _POLLIN = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE), int(zmq.POLLIN)
_REFUSED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)

Socket = zmq.Socket[bytes]


def _send(sock: Socket, parts: list[bytes]) -> None:
    for part in parts[:-1]:
        sock.send(part, _MORE)
    sock.send(parts[-1], _NOBLOCK)


def _drain(sock: Socket, limit: int = BATCH) -> list[list[zmq.Frame]]:
    found: list[list[zmq.Frame]] = []
    with suppress(zmq.Again):
        while len(found) < limit:
            frames = [sock.recv(_NOBLOCK, copy=False)]
            while frames[-1].more:
                frames.append(sock.recv(_NOBLOCK, copy=False))
            found.append(frames)
    return found


class _End:
    """A socket, its monitor, and a context of their own, since a context has one ZAP handler."""

    def __init__(self, kind: int, events: int, max_size: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._context: zmq.Context[Socket] = zmq.Context()
        self._socket = sock = self._context.socket(kind)
        sock.maxmsgsize, sock.sndhwm, sock.linger, sock.ipv6 = max_size, 0, _LINGER_MS, False
        sock.heartbeat_ivl, sock.heartbeat_timeout = _HEARTBEAT_MS, _SILENCE_MS
        sock.monitor("inproc://monitor", events)
        self._monitor = self._context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0
        self._monitor.connect("inproc://monitor")
        self._watched: list[Socket] = []
        self._due = self.closed = False
        self._watch(sock)
        self._watch(self._monitor)

    def _watch(self, sock: Socket) -> None:
        self._watched.append(sock)
        self._loop.add_reader(sock.fileno(), self._poll)
        self._poll_soon()

    def _poll_soon(self) -> None:
        """ZeroMQ's descriptor signals only changes, and any send or receive may swallow the signal."""
        if not self._due:
            self._due = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        self._due = False
        if not self.closed:
            self._read()

    def _read(self) -> None:
        raise NotImplementedError

    def _events(self) -> list[tuple[int, int]]:
        found = (
            parse_monitor_message([part.bytes for part in each]) for each in _drain(self._monitor, 2**30)
        )
        return [(event["event"], int(event["value"])) for event in found]

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._socket.disable_monitor()
            for sock in self._watched:
                self._loop.remove_reader(sock.fileno())
                sock.close(None if sock is self._socket else 0)
            self._context.term()


class Dealer(_End):
    """One connection. Once it is lost it stays lost, so that the user of it starts afresh."""

    def __init__(self, endpoint: str, security: Security, max_size: int) -> None:
        security = check_endpoint(endpoint, security, binding=False)
        super().__init__(
            zmq.DEALER, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSED, max_size
        )
        self._endpoint = endpoint
        self._stirred = asyncio.Event()
        self._connected, self._lost = False, ""
        sock = self._socket
        sock.reconnect_ivl, sock.ipv6 = 50, "[" in endpoint
        try:
            if security.pair and security.server:
                sock.curve_publickey, sock.curve_secretkey = security.pair
                sock.curve_serverkey = security.server
            sock.connect(endpoint)
        except zmq.ZMQError as fault:
            self.close()
            raise FluxschedError(f"cannot connect to {endpoint}: {fault.strerror}") from None

    async def connected(self, patience: float) -> None:
        try:
            async with asyncio.timeout(patience):
                while not self._connected:
                    await self._wait()
        except BaseException as fault:
            self.close()
            if isinstance(fault, TimeoutError):
                raise Unreachable(f"nothing answers at {self._endpoint}: is it running?") from None
            raise

    def send(self, messages: list[list[bytes]]) -> None:
        if not self._lost and not self.closed:
            with suppress(zmq.Again):  # with no high-water mark, only a lost peer refuses
                for parts in messages:
                    _send(self._socket, parts)
            self._poll_soon()

    async def receive(self) -> list[list[bytes]]:
        await asyncio.sleep(0)  # a flood must not starve the loop
        while self.closed or not (found := _drain(self._socket)):
            await self._wait()
        return [[frame.bytes for frame in frames] for frames in found]

    async def _wait(self) -> None:
        if self._lost:
            raise Unreachable(self._lost)
        self._stirred.clear()
        await self._stirred.wait()

    def _read(self) -> None:
        for event, _ in self._events():
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connected = True
            elif self._connected:
                self._lose(f"the connection to {self._endpoint} was lost")
            else:
                self._lose(f"{self._endpoint} refused the connection: check the keys of both ends")
            self._stirred.set()
        if self._socket.get(zmq.EVENTS) & _POLLIN:  # type: ignore[operator]
            self._stirred.set()

    def _lose(self, why: str) -> None:
        self._lost = self._lost or why
        self._stirred.set()

    def close(self) -> None:
        if not self.closed and (self._lost or not self._connected):
            self._socket.linger = 0
        self._lose(f"the connection to {self._endpoint} was closed")
        super().close()


class Router(_End):
    """Calls `on_messages` with batches of (peer, user, parts), and `on_gone` with each peer that leaves."""

    def __init__(
        self,
        endpoint: str,
        security: Security,
        on_messages: Callable[[list[tuple[bytes, int, list[bytes]]]], None],
        on_gone: Callable[[bytes], None],
        max_size: int,
        backlog: int = 0,
    ) -> None:
        security = check_endpoint(endpoint, security, binding=True)
        path = Path(endpoint.removeprefix("ipc://")) if endpoint.startswith("ipc://") else None
        if path and _in_use(path):  # ZeroMQ would take it over without a word
            raise FluxschedError(f"cannot listen on {endpoint}: it is in use; choose another path")
        super().__init__(zmq.ROUTER, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED, max_size)
        self.security, self._on_messages, self._on_gone = security, on_messages, on_gone
        self._users: dict[bytes, int] = {}
        self._peers_by_fd: dict[int, list[bytes]] = {}
        self._gone: list[bytes] = []
        self._zap: Socket | None = None
        sock = self._socket
        sock.router_mandatory, sock.sndhwm, sock.ipv6 = True, backlog, "[" in endpoint
        if security.pair:
            self._zap = self._context.socket(zmq.ROUTER)
            self._zap.bind("inproc://zeromq.zap.01")
            self._watch(self._zap)
            sock.curve_publickey, sock.curve_secretkey = security.pair
            sock.curve_server = True
        mask = os.umask(0o177)
        try:
            sock.bind(endpoint)
        except zmq.ZMQError as fault:
            self.close()
            raise FluxschedError(f"cannot listen on {endpoint}: {os.strerror(fault.errno or 0)}") from None
        finally:
            os.umask(mask)
        self.endpoint = sock.get_string(zmq.LAST_ENDPOINT)

    def allow(self, allowed: Mapping[bytes, int]) -> None:
        """These keys, and no others, are let in from now on. Open connections stay."""
        self.security = replace(self.security, allowed=allowed)

    def send(self, peer: bytes, messages: list[list[bytes]]) -> bool:
        """False if the peer has gone, or is `backlog` messages behind."""
        if self.closed:
            return False
        self._poll_soon()
        try:
            for parts in messages:
                _send(self._socket, [peer, *parts])
        except zmq.ZMQError:
            return False
        return True

    def _read(self) -> None:
        if self._zap:
            for frames in _drain(self._zap, 2**30):
                self._authenticate(self._zap, [frame.bytes for frame in frames])
        batch = _drain(self._socket)
        ended, self._gone = (self._gone, []) if len(batch) < BATCH else ([], self._gone)
        for event, fd in self._events():
            self._gone += self._peers_by_fd.pop(fd, ())
            if event == zmq.EVENT_ACCEPTED:
                self._peers_by_fd[fd] = []
        messages = []
        for sender, *frames in batch:
            if (peer := sender.bytes) not in self._users:
                self._users[peer] = int(frames[0].get("User-Id")) if self._zap else os.getuid()
                self._peers_by_fd.get(int(frames[0].get(zmq.SRCFD)), self._gone).append(peer)
            messages.append((peer, self._users[peer], [frame.bytes for frame in frames]))
        if messages:
            self._on_messages(messages)
        for peer in ended:  # a turn after its departure, so that its last messages come first
            self._users.pop(peer, None)
            self._on_gone(peer)
        if self._gone or len(batch) == BATCH:
            self._poll_soon()

    def _authenticate(self, zap: Socket, parts: list[bytes]) -> None:
        """Answer one ZAP request (ZeroMQ's RFC 27), whose last part is the client's public key."""
        user = self.security.allowed.get(z85.encode(parts[-1])) if parts[7] == b"CURVE" else None
        verdict = [b"400", b"unknown key", b""] if user is None else [b"200", b"OK", b"%d" % user]
        _send(zap, [*parts[:4], *verdict, b""])
        self._poll_soon()


def _in_use(path: Path) -> bool:
    if not path.is_socket():
        return path.exists()
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) == 0

"""The server on a ZeroMQ ROUTER: one message a frame, from a user whom its CURVE key names."""

import structlog

from fluxsched.api.schema.rpc import MAX_LINE, Code
from fluxsched.api.server.server import MAX_OPEN_REQUESTS, Connection, Server
from fluxsched.api.transport.security import Security
from fluxsched.api.transport.zmq_sockets import Router

MAX_BACKLOG = MAX_OPEN_REQUESTS  # messages that a client has not read

_MAX_WAITING = 16 * MAX_LINE

log = structlog.get_logger()


class ZmqListener:
    def __init__(self, server: Server, endpoint: str, security: Security) -> None:
        self._server = server
        self._peers: dict[bytes, _Peer] = {}
        self.router = Router(endpoint, security, self._received, self._gone, MAX_LINE, MAX_BACKLOG)

    def _received(self, messages: list[tuple[bytes, int, list[bytes]]]) -> None:
        for identity, user, parts in messages:
            if (peer := self._peers.get(identity)) is None:
                peer = self._peers[identity] = _Peer(self._server, user, self.router, identity)
            peer.take(parts)

    def _gone(self, identity: bytes) -> None:
        if peer := self._peers.pop(identity, None):
            peer.close()

    def close(self) -> None:
        self.router.close()


class _Peer(Connection):
    def __init__(self, server: Server, user: int, router: Router, identity: bytes) -> None:
        super().__init__(server, user)
        self._router, self._identity = router, identity
        self._envelope: list[bytes] = []
        self._bytes_waiting = 0

    def take(self, parts: list[bytes]) -> None:
        if self.closed:  # ZeroMQ cannot hang up on one peer, so a dropped one is ignored
            return
        self._envelope = parts[:-1]  # the empty frame of a REQ socket
        self._bytes_waiting += len(parts[-1])
        if self._bytes_waiting > _MAX_WAITING:  # the running sum also counts what has been handled since
            self._bytes_waiting = sum(len(text) for text, _ in self.inbox)
            flooding = self._bytes_waiting > _MAX_WAITING // 2
        else:
            flooding = len(self.inbox) >= MAX_OPEN_REQUESTS
        if flooding:
            self.refuse(Code.REFUSED, "too many requests at once: connect again, and send fewer")
            self.server.flush()
            self.drop()
        else:
            self.feed(parts[-1:])

    def write(self, messages: list[bytes]) -> None:
        if not self._router.send(self._identity, [[*self._envelope, message] for message in messages]):
            self.drop()

    def drop(self) -> None:
        log.warning("dropped a client", user=self.user, why="it has gone, or is too far behind")
        self.close()

    def hang_up(self) -> None:
        pass

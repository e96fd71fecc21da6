"""The server on a ZeroMQ ROUTER: one message a frame, from a user whom its CURVE key names."""

import structlog

from fluxsched.api.rpc import MAX_LINE
from fluxsched.api.security import Security
from fluxsched.api.server import Connection, Server
from fluxsched.api.zmq_sockets import Router

MAX_BACKLOG = 20_000  # messages that a client has not read, or that the server has not yet handled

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
            if len(peer.inbox) > MAX_BACKLOG:
                peer.drop()
            if not peer.closed:  # ZeroMQ cannot hang up on one peer, so a dropped one is ignored
                peer.envelope = parts[:-1]  # the empty frame of a REQ socket
                peer.feed(parts[-1:])

    def _gone(self, identity: bytes) -> None:
        if peer := self._peers.pop(identity, None):
            peer.close()

    def close(self) -> None:
        self.router.close()


class _Peer(Connection):
    def __init__(self, server: Server, user: int, router: Router, identity: bytes) -> None:
        super().__init__(server, user)
        self._router, self._identity = router, identity
        self.envelope: list[bytes] = []

    def write(self, messages: list[bytes]) -> None:
        if not self._router.send(self._identity, [[*self.envelope, message] for message in messages]):
            self.drop()

    def drop(self) -> None:
        log.warning("dropped a client", user=self.user, why="it has gone, or is too far behind")
        self.close()

    def hang_up(self) -> None:
        pass

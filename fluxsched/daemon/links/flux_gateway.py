"""Serves the clients' methods to requests that come through the Flux broker, as from a login node."""

import errno
from collections import Counter

from msgspec import Raw

from fluxsched.api.schema.rpc import MAX_LINE
from fluxsched.api.server.server import Connection, Server
from fluxsched.fluxion.broker import API_TOPIC, Broker
from fluxsched.protocol.message import ROLE_OWNER, Message

_MOST_OPEN = 32  # calls of one user; anybody with a login may send them


class Gateway:
    def __init__(self, server: Server, broker: Broker) -> None:
        self.server, self.broker = server, broker
        self.open_calls: Counter[int] = Counter()
        broker.served[API_TOPIC] = self._received

    def _received(self, request: Message) -> None:
        if len(request.payload or b"") > MAX_LINE:
            refusal = request.refuse(errno.EMSGSIZE, f"a call is at most {MAX_LINE // 2**20} MiB")
        elif self.open_calls[request.user] >= _MOST_OPEN:
            refusal = request.refuse(errno.EAGAIN, f"you have {_MOST_OPEN} calls unanswered: wait for them")
        else:
            BrokerCall(self, request).feed([request.payload or b""])
            return
        self.broker.answer(request, refusal)


class BrokerCall(Connection):
    """A connection that lasts for one request. The broker vouches for its user and roles."""

    def __init__(self, gateway: Gateway, request: Message) -> None:
        super().__init__(gateway.server, request.user)
        self.roles = request.roles
        self.is_owner = bool(request.roles & ROLE_OWNER)
        self._gateway, self._request = gateway, request
        self._reply: Raw | None = None
        gateway.open_calls[self.user] += 1

    def write(self, messages: list[bytes]) -> None:
        self._reply = Raw(messages[0])

    def progressed(self) -> None:
        if not self.inbox and not self.open_requests:
            self.close()

    def hang_up(self) -> None:
        self._gateway.open_calls -= Counter([self.user])
        self._gateway.broker.answer(self._request, self._request.reply(self._reply))

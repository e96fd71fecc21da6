"""The ZeroMQ link between a scheduler, which connects, and a job manager, which binds."""

from collections.abc import Iterable

import structlog

from fluxsched.api.schema.rpc import Unreachable
from fluxsched.api.transport.security import Security
from fluxsched.api.transport.zmq_sockets import Dealer
from fluxsched.formats.errors import FormatError
from fluxsched.protocol.link import Link, LinkLost
from fluxsched.protocol.message import MAX_MESSAGE, Message, from_parts, to_parts

_CONNECT_PATIENCE = 10.0

log = structlog.get_logger()


def decode_all(batch: Iterable[list[bytes]]) -> list[Message]:
    messages = []
    for parts in batch:
        try:
            messages.append(from_parts(parts))
        except FormatError as fault:
            log.warning("skipped a malformed message", why=str(fault))
    return messages


async def connect_manager(endpoint: str, security: Security) -> Link:
    dealer = Dealer(endpoint, security, MAX_MESSAGE)
    try:
        await dealer.connected(_CONNECT_PATIENCE)
    except Unreachable as fault:
        raise LinkLost(str(fault)) from None
    return _DealerLink(dealer)


class _DealerLink:
    def __init__(self, dealer: Dealer) -> None:
        self._dealer = dealer

    def send(self, messages: list[Message]) -> None:
        self._dealer.send([to_parts(message) for message in messages])

    async def receive(self) -> list[Message]:
        try:
            while not (messages := decode_all(await self._dealer.receive())):
                pass
        except Unreachable as fault:
            raise LinkLost(str(fault)) from None
        return messages

    def close(self) -> None:
        self._dealer.close()

"""Reaches the daemon through the caller's own Flux broker, as on a login node."""

import asyncio
from contextlib import suppress

from msgspec import Raw

from fluxsched.api.schema.rpc import Unreachable
from fluxsched.fluxion.broker import API_TOPIC, Broker, open_broker, own_uri
from fluxsched.formats.errors import FluxschedError

_PATIENCE = 10.0


class BrokerTransport:
    """Each JSON-RPC message is the payload of one Flux request, and its reply that of the response."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue()

    def send(self, message: bytes) -> None:
        self._unsent.put_nowait(message)

    async def receive(self) -> list[bytes]:
        try:
            return [(await self._broker.ask(API_TOPIC, Raw(await self._unsent.get()))).payload or b""]
        except FluxschedError as fault:
            raise Unreachable(f"the daemon does not answer through Flux ({fault})") from None

    def close(self) -> None:
        self._broker.close()

    def disown(self) -> None:
        """Nothing is tied to this connection, and only the parent's loop reads it."""


async def open_broker_transport() -> BrokerTransport | None:
    """None where there is no broker, or no fluxsched behind it."""
    if (uri := own_uri()) is None:
        return None
    with suppress(FluxschedError):
        broker = await open_broker(uri)
        try:
            async with asyncio.timeout(_PATIENCE):
                await broker.ask(API_TOPIC, {})  # the daemon answers even what is not a call
            return BrokerTransport(broker)
        except (FluxschedError, TimeoutError):
            broker.close()
    return None

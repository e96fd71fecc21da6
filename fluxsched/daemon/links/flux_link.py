"""The link to the Flux broker of rank 0."""

import asyncio
import errno
import os
from contextlib import suppress

import structlog
from msgspec import Struct

from fluxsched.fluxion.broker import Broker, Refusal, open_broker, socket_path
from fluxsched.formats.errors import FluxschedError
from fluxsched.protocol.conversation import ShutDown
from fluxsched.protocol.link import LinkLost

_SLOW_START = 5.0  # seconds after which the log says what the daemon waits for

log = structlog.get_logger()


class Vanished(LinkLost, ShutDown):
    """The instance's folder is gone, and so the instance."""


class _Attribute(Struct):
    value: str = ""


async def connect_flux(uri: str) -> Broker:
    path = socket_path(uri)
    try:
        broker = await open_broker(uri)
    except LinkLost as fault:
        if os.path.exists(os.path.dirname(path)):
            raise
        raise Vanished(str(fault)) from None
    broker.on_malformed = lambda fault: log.warning("skipped a malformed message", why=str(fault))
    try:
        await _check_rank(broker, path)
        await _wait_for_rc1(broker, path)
    except BaseException:
        broker.close()
        raise
    return broker


async def _check_rank(broker: Broker, path: str) -> None:
    with suppress(Refusal):
        rank = (await broker.get(_Attribute, "attr.get", {"name": "rank"})).value
        if rank not in ("", "0"):
            raise FluxschedError(
                f"the broker at {path} is rank {rank}: run this on rank 0, by the job manager"
            )


async def _wait_for_rc1(broker: Broker, path: str) -> None:
    """The socket opens before rc1, which has the modules still to load and fails if `sched` is taken."""
    notice = asyncio.get_running_loop().call_later(_SLOW_START, log.info, "waiting for the instance to start")
    try:
        await broker.ask("state-machine.wait")
    except Refusal as refusal:
        if refusal.errnum == errno.ENOENT:
            raise ShutDown(f"the instance at {path} is shutting down") from None
    finally:
        notice.cancel()

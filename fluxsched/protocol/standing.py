"""Asks whether Flux's job manager still takes this process for its scheduler.

It drops its scheduler without a word when it is reloaded, or when it cannot use a reply.
"""

from msgspec import Struct

from fluxsched.protocol.decoding import reader
from fluxsched.protocol.link import LinkLost
from fluxsched.protocol.message import Message
from fluxsched.protocol.rpc import Rpc


class _Queues(Struct):
    queues: list[str] = []


class _Status(Struct):
    blocked: str = ""  # RFC 33: why a queue that is started does not schedule


_read_queues = reader(_Queues)
_read_status = reader(_Status)


def check_standing(rpc: Rpc) -> None:
    """A response raises LinkLost if it does not. An error proves nothing."""

    def listed(response: Message) -> None:
        if not response.aux:
            for wanted in [{"name": name} for name in _read_queues(response.payload).queues] or [{}]:
                rpc.call("job-manager.queue-status", wanted, _heard)

    rpc.call("job-manager.queue-list", None, listed)


def _heard(response: Message) -> None:
    if not response.aux and _read_status(response.payload).blocked == "scheduler":
        raise LinkLost("Flux's job manager has dropped its scheduler; if this repeats, see `flux dmesg`")

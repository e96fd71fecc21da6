"""What carries messages between a scheduler and a job manager."""

import errno
from typing import Protocol

from fluxsched.formats.errors import FluxschedError
from fluxsched.protocol.message import Message


class LinkLost(FluxschedError):
    """The peer is gone or cannot be reached. A new link, and a new handshake, may succeed."""


def handshake_fault(what: str, response: Message, broker: bool) -> FluxschedError:
    """A broker answers ENOSYS for a module that is being loaded again, so that is worth another try."""
    kind = LinkLost if broker and response.aux == errno.ENOSYS else FluxschedError
    return kind(f"{what}: {response.error_text}")


class Link(Protocol):
    def send(self, messages: list[Message]) -> None:
        """Queue the messages, in order, without waiting. On a lost link they are dropped."""

    async def receive(self) -> list[Message]:
        """Wait for at least one message, and return what has arrived. Raises LinkLost."""

    def close(self) -> None: ...

"""The link between a job manager and a scheduler in the same process."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from fluxsched.protocol.link import LinkLost
from fluxsched.protocol.message import Message

Deliver = Callable[[list[Message]], None]


class ManagerEnd(Protocol):
    def receive(self, messages: list[Message]) -> None: ...

    def close(self) -> None: ...


class MemoryLink:
    def __init__(self, open_end: Callable[[Deliver, Callable[[], None]], ManagerEnd], why_lost: str) -> None:
        """`open_end` is given the manager's ways to send to the scheduler and to hang up."""
        self._loop = asyncio.get_running_loop()
        self._inbox: list[Message] = []
        self._stirred = asyncio.Event()
        self._lost, self._why_lost = False, why_lost
        self._end = open_end(self._deliver, self.close)

    def _deliver(self, messages: list[Message]) -> None:
        self._inbox += messages
        self._stirred.set()

    def send(self, messages: list[Message]) -> None:
        self._loop.call_soon(self._end.receive, list(messages))

    async def receive(self) -> list[Message]:
        await self._stirred.wait()
        if self._lost:
            raise LinkLost(self._why_lost)
        self._stirred.clear()
        messages, self._inbox = self._inbox, []
        return messages

    def close(self) -> None:
        self._lost = True
        self._stirred.set()
        self._end.close()

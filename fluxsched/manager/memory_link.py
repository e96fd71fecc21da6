"""The link between the embedded manager and a scheduler in the same process."""

import asyncio

from fluxsched.manager.service import ManagerService
from fluxsched.protocol.link import Link, LinkLost
from fluxsched.protocol.message import Message


async def connect_embedded(service: ManagerService) -> Link:
    await service.writable.wait()  # grants that cannot be stored would only fail the commit again
    return _MemoryLink(service)


class _MemoryLink:
    def __init__(self, service: ManagerService) -> None:
        self._loop = asyncio.get_running_loop()
        self._inbox: list[Message] = []
        self._stirred = asyncio.Event()
        self._lost = False
        self._session = service.open_session(self._deliver, self.close)

    def _deliver(self, messages: list[Message]) -> None:
        self._inbox += messages
        self._stirred.set()

    def send(self, messages: list[Message]) -> None:
        self._loop.call_soon(self._session.receive, list(messages))

    async def receive(self) -> list[Message]:
        await self._stirred.wait()
        if self._lost:
            raise LinkLost("the job manager went back to its last commit")
        self._stirred.clear()
        messages, self._inbox = self._inbox, []
        return messages

    def close(self) -> None:
        self._lost = True
        self._stirred.set()
        self._session.close()

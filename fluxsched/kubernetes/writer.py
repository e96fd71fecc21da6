"""The writes, tasks and timers of one term as leader. All end with it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fluxsched.kubernetes.client import JSON, Client
from fluxsched.kubernetes.leader import Leader


class Writer:
    def __init__(self, client: Client, leader: Leader) -> None:
        self._client, self._leader = client, leader
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def send(self, method: str, path: str, body: object, content_type: str = JSON) -> None:
        """Raises ApiFault."""
        await self._client.request(method, path, body, content_type, before_each_try=self._leader.until_safe)

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        """If it raises, the term ends."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            self.end(fault)

    def later(self, seconds: float, step: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_later(seconds, self.now, step)

    def now(self, step: Callable[[], None]) -> None:
        """Takes the step unless the term is over. If it raises, the term ends."""
        try:
            if not self._ended.done():
                step()
        except Exception as fault:
            self.end(fault)

    def end(self, fault: BaseException | None = None) -> None:
        if self._ended.done():
            return
        if fault:
            self._ended.set_exception(fault)
        else:
            self._ended.set_result(None)

    async def run(self) -> None:
        """Until the term ends. Nothing is being written once this has returned or raised."""
        try:
            await self._ended
        finally:
            while self._tasks:
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks)

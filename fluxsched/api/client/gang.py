"""An elastic gang in the hands of its holder, who hears of every member that joins or leaves."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Self

from msgspec import Raw

from fluxsched.api.client.connection import DaemonConnection
from fluxsched.api.client.jobspecs import Jobspec
from fluxsched.api.client.lease import LeaseEvent, event_kinds
from fluxsched.api.schema import messages as api
from fluxsched.api.schema.messages import FINISHED, Event, Job
from fluxsched.api.schema.rpc import ApiError, Code, Unreachable, decoder, encode
from fluxsched.formats.errors import FluxschedError, FormatError
from fluxsched.formats.jobspec import parse_jobspec


class AsyncGang:
    """Its events are a lease's, with the member's record: `start` when one joins, `ended` when it leaves.

    It stays attached through restarts of the daemon. Its members are tied to its client.
    """

    def __init__(self, client: DaemonConnection, jobspec: Jobspec, priority: int) -> None:
        if (terms := parse_jobspec(jobspec).gang) is None:
            raise FormatError("a gang's jobspec needs sched.gang.name and sched.gang.min")
        self.name = terms.name
        self._client, self._jobspec, self._priority = client, Raw(encode(jobspec)), priority
        self._active: dict[int, Job] = {}
        self._events: deque[LeaseEvent] = deque()
        self._stirred, self._ready = asyncio.Event(), asyncio.Event()
        self._keeper = asyncio.create_task(self._keep())
        self._keeper.add_done_callback(self._keeper_ended)

    def _keeper_ended(self, keeper: asyncio.Task[None]) -> None:
        if not keeper.cancelled():
            keeper.exception()  # the next call raises it, so asyncio need not log it
        self._stirred.set()
        self._ready.set()

    @property
    def members(self) -> dict[int, Job]:
        """By id, waiting or running."""
        return dict(self._active)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _attached(self) -> Self:
        await self._ready.wait()
        if self._keeper.done():
            self._keeper.result()
        return self

    async def _keep(self) -> None:
        while True:
            try:
                await self._follow()
            except (Unreachable, ApiError) as fault:
                if isinstance(fault, ApiError) and fault.code != Code.STORAGE:
                    raise
            self._ready.clear()
            await asyncio.sleep(0.1)

    async def _follow(self) -> None:
        lost = asyncio.Event()

        def hear(event: Event | Unreachable) -> None:
            if isinstance(event, Unreachable):
                lost.set()
            elif event.job and event.job.gang == self.name:
                self._update(event.job)

        channel = await self._client._channel()
        channel.listeners.append(hear)
        try:
            known = set(self._active)
            found = decoder(api.Jobs)(await channel.call(api.ATTACH_GANG.name, api.GangRef(self.name)))
            for job_id in known - {job.id for job in found.jobs}:  # they ended meanwhile
                if job_id in self._active:
                    self._update(await self._client.call(api.JOB, api.JobRef(job_id)))
            self._ready.set()
            await lost.wait()
        finally:
            channel.listeners.remove(hear)

    def _update(self, job: Job) -> None:
        self._events.extend(
            LeaseEvent(kind, job) for kind in event_kinds(self._active.pop(job.id, None), job)
        )
        if job.state not in FINISHED:
            self._active[job.id] = job
        self._stirred.set()

    async def scale(self, count: int) -> api.Scaled:
        """Set how many members it has, from 0 up. One that has to go gets an `end` event."""
        wish = api.Scale(self.name, count, tie=True, jobspec=self._jobspec, priority=self._priority)
        async with asyncio.timeout(self._client.patience or None):
            await self._attached()
        return await self._client._insist(api.SCALE, wish)

    async def next_event(self, timeout: float | None = None) -> LeaseEvent | None:
        """The next event of any member, or None if there is none within `timeout`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self._events and not self._keeper.done():
                    self._stirred.clear()
                    await self._stirred.wait()
        if not self._events and self._keeper.done() and not self._keeper.cancelled():
            self._keeper.result()
        return self._events.popleft() if self._events else None

    async def confirm(self, event: LeaseEvent) -> None:
        """Say that a member's pause, resume or hibernate event is carried out."""
        await self._client._insist(api.CONFIRM, api.Confirm(event.job.id, event.job.step))

    async def release(self, job_id: int, failed: bool = False) -> Job:
        """End one member. One that has `failed` is replaced."""
        return await self._client._insist(api.RELEASE, api.Release(job_id, True, failed))

    async def close(self) -> None:
        """End all of its members."""
        try:
            with suppress(FluxschedError):  # they are tied, and so end with the connection anyway
                await self._client.call_each(api.RELEASE, [api.Release(each, True) for each in self._active])
        finally:
            self._keeper.cancel()

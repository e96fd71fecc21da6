"""The asyncio client."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Coroutine, Generator, Iterable
from contextlib import suppress
from typing import Any

from msgspec import Raw

from fluxsched.api.client.batch import BatchClient
from fluxsched.api.client.gang import AsyncGang
from fluxsched.api.client.jobspecs import Jobspec, copies_of, make_jobspec
from fluxsched.api.client.lease import AsyncLease
from fluxsched.api.schema import messages as api
from fluxsched.api.schema.messages import DEFAULT_PRIORITY, Event, Job, Resources
from fluxsched.api.schema.rpc import Unreachable, encode
from fluxsched.formats.errors import FluxschedError


class _Allocation(Awaitable[AsyncLease]):
    """Either awaited, or used in `async with`."""

    def __init__(self, granting: Coroutine[Any, Any, AsyncLease]) -> None:
        self._granting = granting

    def __await__(self) -> Generator[Any, None, AsyncLease]:
        return self._granting.__await__()

    async def __aenter__(self) -> AsyncLease:
        self._lease = await self._granting
        return self._lease

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        await self._lease.__aexit__(kind, *rest)


class AsyncClient(BatchClient):
    """Connects on first use, and again on the first use after a connection was lost."""

    def allocate(
        self,
        jobspec: Jobspec | None = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        timeout: float | None = None,
        **wanted: Any,
    ) -> _Allocation:
        """Wait for a lease on a jobspec, or on what `make_jobspec` makes of the other keywords.

        The job is tied to this client. Raises ApiError, JobEnded or TimeoutError, and then leaves no job.
        """
        if jobspec is not None and wanted:
            raise TypeError(f"give a jobspec or {', '.join(wanted)}, not both")
        return _Allocation(
            self._granted(make_jobspec(**wanted) if jobspec is None else jobspec, priority, timeout)
        )

    async def _granted(self, jobspec: Jobspec, priority: int, timeout: float | None) -> AsyncLease:
        lease = await self.lease(jobspec, priority=priority)
        try:
            await lease.wait(timeout)
        except BaseException:
            await self._withdraw(lease.id)
            raise
        return lease

    async def _withdraw(self, job_id: int) -> None:
        with suppress(FluxschedError):
            await self.call(api.RELEASE, api.Release(job_id, final=True))

    async def lease(
        self, jobspec: Jobspec, *, priority: int = DEFAULT_PRIORITY, tie: bool = True, **options: Any
    ) -> AsyncLease:
        """Submit a job and become its holder, without waiting for it to start.

        `options` are further parameters of `submit`, such as `end_together` and `hibernate_at_limit`.
        """
        await self._channel()  # a daemon that was never there is not waited for
        wish = api.Submit(
            Raw(encode(jobspec)), priority, os.urandom(16).hex(), attach=True, tie=tie, **options
        )
        submitting = asyncio.ensure_future(self._submit_once(wish))
        try:
            return await self.attach(await asyncio.shield(submitting))
        except asyncio.CancelledError:
            with suppress(FluxschedError, TimeoutError):
                await self._withdraw(await asyncio.wait_for(submitting, 5))
            raise

    async def _submit_once(self, wish: api.Submit) -> int:
        try:
            return (await self.call(api.SUBMIT, wish)).id
        except Unreachable:  # the key makes it safe to ask again
            return (await self._insist(api.SUBMIT, wish)).id

    async def attach(self, job_id: int) -> AsyncLease:
        """Become the holder of a job that exists."""
        await self._channel()
        return await AsyncLease(self, job_id)._attached()

    async def submit(
        self,
        jobspec: Jobspec,
        *,
        priority: int = DEFAULT_PRIORITY,
        key: str | None = None,
        hold: bool = False,
    ) -> int:
        """The job's id, once it is on disk. The same `key` again gives the same job."""
        return (await self.call(api.SUBMIT, api.Submit(Raw(encode(jobspec)), priority, key, hold))).id

    async def submit_many(
        self,
        jobspecs: Iterable[Jobspec],
        *,
        priority: int = DEFAULT_PRIORITY,
        key: str | None = None,
        hold: bool = False,
        tie: bool = False,
        end_together: bool = False,
    ) -> list[int]:
        """Submit all of the jobs, such as a gang's members, or none."""
        wish = api.SubmitMany(copies_of(jobspecs), priority, key, hold, tie=tie, end_together=end_together)
        return (await self.call(api.SUBMIT_MANY, wish)).ids

    async def gang(self, jobspec: Jobspec, *, priority: int = DEFAULT_PRIORITY) -> AsyncGang:
        """Hold the elastic gang that the jobspec names. It has no members until it is scaled."""
        await self._channel()
        return await AsyncGang(self, jobspec, priority)._attached()

    async def job(self, job_id: int) -> Job:
        return await self.call(api.JOB, api.JobRef(job_id))

    async def jobs(self, *, user: int | None = None, finished: int = 0) -> list[Job]:
        """The active jobs, and then up to `finished` of those that ended last."""
        return (await self.call(api.JOBS, api.JobFilter(user, finished))).jobs

    async def wait(self, job_id: int, timeout: float | None = None) -> Job:
        """The job's record, once it is no longer pending."""
        async with asyncio.timeout(timeout):
            return await self.call(api.WAIT, api.JobRef(job_id))

    async def release(self, job_id: int) -> Job:
        return await self.call(api.RELEASE, api.Release(job_id))

    async def cancel(self, job_id: int) -> Job:
        return await self.call(api.CANCEL, api.JobRef(job_id))

    async def extend(self, job_id: int, duration: float | str) -> Job:
        return await self.call(api.EXTEND, api.Extend(job_id, duration))

    async def hold(self, job_id: int) -> Job:
        return await self.call(api.HOLD, api.JobRef(job_id))

    async def unhold(self, job_id: int) -> Job:
        return await self.call(api.UNHOLD, api.JobRef(job_id))

    async def scale(
        self, gang: str, count: int, *, role: str = "", user: int | None = None, tie: bool = False
    ) -> api.Scaled:
        """Set how many members a gang's role has."""
        return await self.call(api.SCALE, api.Scale(gang, count, role, user, tie))

    async def usage(self) -> list[api.UserUsage]:
        return (await self.call(api.USAGE, api.Nothing())).users

    async def resources(self) -> Resources:
        return await self.call(api.RESOURCES, api.Nothing())

    async def drain(self, targets: str, reason: str = "") -> Resources:
        return await self.call(api.DRAIN, api.Targets(targets, reason))

    async def undrain(self, targets: str) -> Resources:
        return await self.call(api.UNDRAIN, api.Targets(targets))

    async def shrink(self, targets: str) -> Resources:
        return await self.call(api.SHRINK, api.Targets(targets))

    async def watch(self, ids: Iterable[int] | None = None) -> AsyncIterator[Event]:
        """Subscribe, and return the events from now on. They end in Unreachable if the daemon goes away."""
        chosen = None if ids is None else list(ids)
        channel = await self._channel()
        queue: asyncio.Queue[Event | Unreachable] = asyncio.Queue()
        channel.listeners.append(queue.put_nowait)
        try:
            await channel.call(api.WATCH.name, api.Watch(chosen))
        except BaseException:
            channel.listeners.remove(queue.put_nowait)
            raise

        async def events() -> AsyncIterator[Event]:
            wanted = set(chosen or ())
            try:
                while not isinstance(event := await queue.get(), Unreachable):
                    if chosen is None or (event.job and event.job.id in wanted):
                        yield event
                raise event
            finally:
                channel.listeners.remove(queue.put_nowait)

        return events()

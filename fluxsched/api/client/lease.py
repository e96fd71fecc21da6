"""A job in the hands of its holder, who hears what is asked of it and confirms that it is done."""

import asyncio
import os
from collections import deque
from contextlib import suppress
from typing import Literal, Self

from msgspec import Struct

from fluxsched.api.client.connection import DaemonConnection
from fluxsched.api.schema import messages as api
from fluxsched.api.schema.messages import FINISHED, Event, Job
from fluxsched.api.schema.rpc import ApiError, Code, Unreachable
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.hostlist import expand_hostlist
from fluxsched.formats.idset import bits, parse_idset, parse_mask
from fluxsched.formats.resource_set import R

EventKind = Literal["start", "pause", "resume", "hibernate", "requeued", "end", "ended"]


class LeaseEvent(Struct, frozen=True):
    """What has happened to a lease, with the job's record at that moment.

    start      it holds resources (again, if `job.resuming`)
    pause      stop all work, then confirm
    resume     go on, then confirm
    hibernate  save the work and stop by `job.notice.deadline`, then confirm
    requeued   it has hibernated: it holds nothing, and waits for the next start
    end        stop by `job.notice.deadline`, then release
    ended      it is over, and holds nothing
    """

    kind: EventKind
    job: Job


class JobEnded(FluxschedError):
    """A job was denied or cancelled while its holder waited for it to start."""

    def __init__(self, job: Job) -> None:
        super().__init__(f"job {job.id} is {job.state}" + (f": {job.note}" if job.note else ""))
        self.job = job


def event_kinds(old: Job | None, new: Job) -> list[EventKind]:
    """What leads from one record to another. Records between them may have been missed."""
    if new.state in FINISHED:
        return [] if old and old.state in FINISHED else ["ended"]
    kinds: list[EventKind] = []
    if old and old.R and old.t_start != new.t_start:
        kinds.append("requeued")
        old = None
    if new.R is None:
        return kinds
    if old is None or old.R is None:
        kinds.append("start")
        old = None
    action = new.notice.action if new.notice else None
    if old is None or old.step != new.step:
        if action == "hibernate":
            kinds.append("hibernate")
        elif new.state in ("pausing", "paused"):
            kinds.append("pause")
        elif new.state == "resuming" or (old and old.state in ("pausing", "paused")):
            kinds.append("resume")
    if action == "end" and not (old and old.notice and old.notice.action == "end"):
        kinds.append("end")
    return kinds


class LeaseView:
    """What a lease holds at the moment."""

    job: Job

    @property
    def id(self) -> int:
        return self.job.id

    @property
    def R(self) -> R | None:
        return self.job.R

    @property
    def hosts(self) -> list[str]:
        return expand_hostlist(self.job.hosts) if self.R else []

    @property
    def cores(self) -> dict[int, list[int]]:
        """The ids of its cores on each execution target."""
        return self._ids("core")

    @property
    def gpus(self) -> dict[int, list[int]]:
        """The ids of its GPUs on each execution target."""
        return self._ids("gpu")

    def _ids(self, kind: str) -> dict[int, list[int]]:
        entries = self.R.execution.R_lite if self.R else []
        found = {
            rank: list(bits(parse_mask(getattr(entry.children, kind))))
            for entry in entries
            for rank in parse_idset(entry.rank)
        }
        return dict(sorted(found.items()))


class AsyncLease(LeaseView):
    """Stays attached to its job through restarts of the daemon. Leaving `async with` releases it."""

    def __init__(self, client: DaemonConnection, job_id: int) -> None:
        self._client, self._id = client, job_id
        self._known: Job | None = None
        self._events: deque[LeaseEvent] = deque()
        self._stirred = asyncio.Event()
        self._fault: FluxschedError | None = None
        self._last_step: int | None = None
        self._pid = os.getpid()
        self._keeper = asyncio.create_task(self._keep())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._pid == os.getpid():  # a forked child's exit does not end its parent's job
            await self.release(failed=kind is not None and issubclass(kind, Exception))

    async def _keep(self) -> None:
        try:
            while not (self._known and self._known.state in FINISHED):
                with suppress(Unreachable):
                    await self._follow()
                    continue
                await asyncio.sleep(0.1)
        except FluxschedError as fault:
            self._fault = fault
            self._stirred.set()

    async def _follow(self) -> None:
        """Attach, and take in events until the job ends or the connection is lost."""
        over = asyncio.Event()

        def hear(event: Event | Unreachable) -> None:
            if isinstance(event, Unreachable):
                over.set()
            elif event.job and (known := self._known) and event.job.t_submit != known.t_submit:
                self._fault = ApiError(Code.NOT_FOUND, f"the daemon's store has lost job {self._id}")
                self._stirred.set()
                self._keeper.cancel()
            elif event.job:
                self._update(event.job)
                if event.job.state in FINISHED:
                    over.set()

        channel = await self._client._channel()
        channel.holders.setdefault(self._id, []).append(hear)
        try:
            await channel.call(api.ATTACH.name, api.JobRef(self._id))
            await over.wait()
        except ApiError as fault:
            if fault.code != Code.STORAGE:
                raise
            await asyncio.sleep(1)
        finally:
            channel.holders[self._id].remove(hear)
            if not channel.holders[self._id]:
                del channel.holders[self._id]

    def _update(self, job: Job) -> None:
        self._events.extend(LeaseEvent(kind, job) for kind in event_kinds(self._known, job))
        self._known = self.job = job
        self._stirred.set()

    async def _next_change(self) -> None:
        if self._fault:
            raise self._fault
        if self._pid != os.getpid():
            raise FluxschedError(
                f"job {self._id}'s events go to the parent process: attach to it from this one"
            )
        self._stirred.clear()
        await self._stirred.wait()

    async def _attached(self) -> Self:
        while self._known is None:
            await self._next_change()
        return self

    async def wait(self, timeout: float | None = None) -> Job:
        """Wait until the job holds resources, and take its `start` event. Raises JobEnded or TimeoutError."""
        async with asyncio.timeout(timeout):
            while self.job.state == "pending":
                await self._next_change()
        if self.job.R is None:
            raise JobEnded(self.job)
        while any(event.kind == "start" for event in self._events):
            self._events.popleft()
        return self.job

    async def next_event(self, timeout: float | None = None) -> LeaseEvent | None:
        """The next event, or None if there is none within `timeout`. After the end it is always `ended`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self._events and self.job.state not in FINISHED:
                    await self._next_change()
        if not self._events:
            return LeaseEvent("ended", self.job) if self.job.state in FINISHED else None
        event = self._events.popleft()
        self._last_step = event.job.step
        return event

    async def confirm(self, event: LeaseEvent | None = None) -> None:
        """Say that a pause, resume or hibernate event, by default the last one taken, is carried out."""
        step = event.job.step if event else self._last_step
        await self._client._insist(api.CONFIRM, api.Confirm(self._id, step))

    async def extend(self, duration: float | str) -> Job:
        return await self._client.call(api.EXTEND, api.Extend(self._id, duration))

    async def release(self, failed: bool = False, exit: api.Exit | None = None) -> Job:
        """End the job, whatever its state. In a scaled gang a member that has `failed` is replaced."""
        if not (self._known and self._known.state in FINISHED):
            if self._fault:  # its id may be another job's by now
                raise self._fault
            try:
                self._update(
                    await self._client._insist(api.RELEASE, api.Release(self._id, True, failed, exit))
                )
            finally:
                self._keeper.cancel()
        return self.job

"""The scheduler's methods that only read."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import chain
from typing import Protocol, TypeVar

import msgspec

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.rpc import Caller, Handlers
from fluxsched.api.server import scheduler_machine as machine
from fluxsched.api.server import scheduler_views as views
from fluxsched.api.server.scheduler_changes import Scheduler, core_of, unknown_job
from fluxsched.core import (
    Core,
    Late,
    PendingJob,
    RunningJob,
    Slices,
    explain_wait,
    next_to_end,
    status,
    upcoming,
)
from fluxsched.formats.targets import select_targets

T = TypeVar("T")

_SLICE = 0.001
_RECORDS_A_SLICE = 500
_PATIENCE = 3.0  # seconds for looking ahead, from the request on


class JobManager(Protocol):
    """What the job manager knows of its jobs and the scheduler does not."""

    @property
    def embedded(self) -> object: ...

    @property
    def id_style(self) -> wire.IdStyle: ...

    def job_id(self, name: str) -> int: ...

    def name_of(self, job_id: int) -> str: ...

    def array_of(self, job_id: int) -> str: ...

    async def outside_job(self, job_id: int) -> wire.Why | None: ...

    def amend_why(self, why: wire.Why) -> wire.Why: ...


class SchedulerMethods:
    def __init__(self, scheduler: Scheduler, manager: JobManager) -> None:
        self._scheduler, self._manager = scheduler, manager
        self._looking_ahead = asyncio.Lock()  # one copy of the timeline at a time

    def handlers(self) -> Handlers:
        """Without an embedded manager, they include its reading methods."""
        methods = [method for method in wire.METHODS if not method.owner_only]
        methods += [] if self._manager.embedded else [api.JOB, api.JOBS, api.RESOURCES]
        return {method: getattr(self, method.name) for method in methods}

    @property
    def _core(self) -> Core:
        return core_of(self._scheduler)

    async def _in_slices(self, begin: Callable[[Core, Late], Slices[T]]) -> T:
        """Begins again if the hardware changes. Once it is late, the little that is left is not sliced."""
        deadline = time.monotonic() + _PATIENCE

        def late() -> bool:
            return time.monotonic() > deadline

        async with self._looking_ahead:
            while True:
                core = self._core
                epoch, began = core.epoch, time.perf_counter()
                with closing(begin(core, late)) as work:
                    while core.epoch == epoch:
                        try:
                            next(work)
                        except StopIteration as done:
                            result: T = done.value
                            return result
                        if time.perf_counter() - began > _SLICE and not late():
                            await asyncio.sleep(0)
                            began = time.perf_counter()

    def job(self, caller: Caller, wish: api.JobRef) -> api.Job:
        if (job := self._core.job(wish.id)) is None:
            raise unknown_job(wish.id)
        return views.job_record(self._core, job)

    async def jobs(self, caller: Caller, wish: api.JobFilter) -> api.Jobs:
        core, records = self._core, []
        known: Iterable[PendingJob | RunningJob] = chain(list(core.running.values()), core.waiting)
        for seen, job in enumerate(known, 1):
            if core.job(job.id) is job and wish.user in (None, job.user):
                records.append(views.job_record(core, job))
            if seen % _RECORDS_A_SLICE == 0:
                await asyncio.sleep(0)
        return api.Jobs(sorted(records, key=lambda record: record.id))

    def resources(self, caller: Caller, wish: api.Nothing) -> api.Resources:
        return machine.resources(self._core)

    def status(self, caller: Caller, wish: api.Nothing) -> wire.Status:
        return machine.status(self._core)

    def drained(self, caller: Caller, wish: api.Nothing) -> wire.DrainedDevices:
        return machine.drained(self._core.cluster, self._core.cluster.drained)

    def queues(self, caller: Caller, wish: api.Nothing) -> wire.Queues:
        return machine.queues(self._core)

    def graph(self, caller: Caller, wish: wire.GraphWish) -> wire.Graph:
        cluster = self._core.cluster
        ranks = (
            select_targets(wish.targets, cluster.ranks, cluster.hosts) if wish.targets else cluster.present
        )
        return machine.graph(self._core, ranks, wish.limit)

    def gangs(self, caller: Caller, wish: api.Nothing) -> wire.Gangs:
        return wire.Gangs([views.gang_record(gang) for gang in status.gang_statuses(self._core, time.time())])

    def names(self, caller: Caller, wish: wire.NamesWish) -> wire.JobNames:
        names = {job: name for job in wish.ids if (name := self._manager.name_of(job))}
        names |= {self._manager.job_id(name): name for name in wish.names}
        return wire.JobNames(self._manager.id_style, names)

    async def why(self, caller: Caller, wish: wire.AnyJob) -> wire.Why:
        job_id = wish.id
        known = await self._in_slices(lambda core, late: self._why(core, job_id, late))
        if known:
            return self._manager.amend_why(known)
        if outside := await self._manager.outside_job(job_id):
            return outside
        raise unknown_job(job_id)

    def _why(self, core: Core, job_id: int, late: Late) -> Slices[wire.Why | None]:
        if (job := core.job(job_id)) is None:
            return None
        if isinstance(job, RunningJob):
            return wire.Why(job_id, views.state_of(core, job), status.running_reason(core, job_id))
        explanation = msgspec.to_builtins((yield from explain_wait(core, job, time.time(), late)))
        why = msgspec.convert({"id": job_id, "state": "pending", **explanation}, wire.Why)
        why.t_likely = self._likely(why.t_estimate)
        return why

    def _likely(self, estimate: float | None) -> float | None:
        return self._scheduler.predictor.likely(time.time(), estimate) if estimate else None

    async def plan(self, caller: Caller, wish: wire.PlanWish) -> wire.Plan:
        now = time.time()
        waiting, partial = await self._in_slices(lambda core, late: upcoming(core, now, wish.limit, late))
        core = self._core
        running = [views.planned_running(core, job) for job in next_to_end(core, wish.limit)]
        for row in running:
            if row.state == "paused" and self._manager.embedded:  # its time limit stands still
                row.end = None
        running.sort(key=lambda row: row.end or math.inf)
        planned = [views.planned_waiting(each, self._likely(each.start)) for each in waiting]
        for row in chain(running, planned):
            row.array = self._manager.array_of(row.id)
        return wire.Plan(now, running, planned, views.reservations(core), partial)

    def reservations(self, caller: Caller, wish: api.Nothing) -> wire.Reservations:
        return wire.Reservations(views.reservations(self._core))

"""Serves the scheduler's methods."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from itertools import chain, count, islice
from typing import Protocol, TypeVar

import msgspec

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Handlers
from fluxsched.api.server import scheduler_views as views
from fluxsched.core.engine.core import Core
from fluxsched.core.jobs.state import PendingJob, RunningJob
from fluxsched.core.model import events
from fluxsched.core.queries.annotations import estimates, nomination_time
from fluxsched.core.queries.forecast import Slices
from fluxsched.core.queries.why import explain_wait
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.errors import quoted
from fluxsched.formats.targets import select_targets

T = TypeVar("T")

_SLICE = 0.001
_RECORDS_A_SLICE = 500
_TRIES = 5


class Scheduler(Protocol):
    @property
    def core(self) -> Core | None: ...

    def tell(self, event: events.Event) -> bool:
        """Returns whether what the event stored is on disk."""


class JobManager(Protocol):
    """What the job manager knows of its jobs and the scheduler does not."""

    @property
    def embedded(self) -> object: ...

    @property
    def id_style(self) -> wire.IdStyle: ...

    def job_id(self, name: str) -> int: ...

    def name_of(self, job_id: int) -> str: ...

    async def outside_job(self, job_id: int) -> wire.Why | None: ...

    def amend_why(self, why: wire.Why) -> wire.Why: ...


def _unknown(job_id: int) -> ApiError:
    return ApiError(
        Code.NOT_FOUND, f"job {job_id} neither runs nor waits for resources: it has ended, or is held"
    )


class SchedulerMethods:
    def __init__(self, scheduler: Scheduler, manager: JobManager) -> None:
        self._scheduler, self._manager = scheduler, manager
        self._looking_ahead = asyncio.Lock()  # one copy of the timeline at a time

    def handlers(self) -> Handlers:
        """Without an embedded manager, they include its reading methods."""
        methods = [*wire.METHODS, *(() if self._manager.embedded else (api.JOB, api.JOBS, api.RESOURCES))]
        return {method: getattr(self, method.name) for method in methods}

    @property
    def _core(self) -> Core:
        if (core := self._scheduler.core) is None:
            raise ApiError(
                Code.WRONG_STATE,
                "the scheduler is not connected to its job manager, or is on standby; see its log",
            )
        return core

    def _find(self, job_id: int) -> PendingJob | RunningJob:
        state = self._core.state
        if (job := state.waiting.get(job_id) or state.running.get(job_id)) is None:
            raise _unknown(job_id)
        return job

    async def _in_slices(self, begin: Callable[[Core], Slices[T]]) -> T:
        """Begins again if the machine changes meanwhile, and in the end does the work in one go."""
        async with self._looking_ahead:
            for tries in count(1):
                core = self._core
                epoch, work, began = core.epoch, begin(core), time.perf_counter()
                while core.epoch == epoch:
                    try:
                        next(work)
                    except StopIteration as done:
                        result: T = done.value
                        return result
                    if tries < _TRIES and time.perf_counter() - began > _SLICE:
                        await asyncio.sleep(0)
                        began = time.perf_counter()
        raise AssertionError

    def job(self, caller: Caller, wish: api.JobRef) -> api.Job:
        return views.job_record(self._core, self._find(wish.id))

    async def jobs(self, caller: Caller, wish: api.JobFilter) -> api.Jobs:
        core, records = self._core, []
        known: Iterable[PendingJob | RunningJob] = chain(
            list(core.state.running.values()), core.state.waiting
        )
        for seen, job in enumerate(known, 1):
            current = isinstance(job, RunningJob) or core.state.waiting.get(job.id) is job
            if current and wish.user in (None, job.user):
                records.append(views.job_record(core, job))
            if seen % _RECORDS_A_SLICE == 0:
                await asyncio.sleep(0)
        return api.Jobs(sorted(records, key=lambda record: record.id))

    def resources(self, caller: Caller, wish: api.Nothing) -> api.Resources:
        return views.resources(self._core)

    def status(self, caller: Caller, wish: api.Nothing) -> wire.Status:
        return views.status(self._core)

    def graph(self, caller: Caller, wish: wire.GraphWish) -> wire.Graph:
        cluster = self._core.cluster
        ranks = (
            select_targets(wish.targets, cluster.ranks, cluster.hosts) if wish.targets else cluster.present
        )
        return views.graph(self._core, ranks, wish.limit)

    def gangs(self, caller: Caller, wish: api.Nothing) -> wire.Gangs:
        core = self._core
        return wire.Gangs([views.gang_record(core, gang, time.time()) for gang in core.gangs.all.values()])

    def names(self, caller: Caller, wish: wire.NamesWish) -> wire.JobNames:
        names = {job: name for job in wish.ids if (name := self._manager.name_of(job))}
        names |= {self._manager.job_id(name): name for name in wish.names}
        return wire.JobNames(self._manager.id_style, names)

    async def why(self, caller: Caller, wish: wire.AnyJob) -> wire.Why:
        job_id = wish.id
        known = await self._in_slices(lambda core: self._why(core, job_id))
        if known:
            return self._manager.amend_why(known)
        if outside := await self._manager.outside_job(job_id):
            return outside
        raise _unknown(job_id)

    def _why(self, core: Core, job_id: int) -> Slices[wire.Why | None]:
        if (job := core.state.waiting.get(job_id) or core.state.running.get(job_id)) is None:
            return None
        if isinstance(job, RunningJob):
            pauses = core.preemption.pauses
            told = pauses.paused.get(job_id) or pauses.leaving.get(job_id)
            reason = (told.note or "paused by hand") if told else ""
            if (paused := pauses.paused.get(job_id)) and not paused.by_hand:
                borrowers = sorted(each for each, loans in core.state.borrowed.items() if job_id in loans)
                if borrowers:
                    others = f" and {len(borrowers) - 1} more" * (len(borrowers) > 1)
                    reason += f"; it goes on once its cores are back from job {borrowers[0]}{others}"
            return wire.Why(job_id, views.state_of(core, job), reason)
        account = yield from explain_wait(core, job, time.time())
        return msgspec.convert({"id": job_id, "state": "pending", **msgspec.to_builtins(account)}, wire.Why)

    async def plan(self, caller: Caller, wish: wire.PlanWish) -> wire.Plan:
        now = time.time()
        lined_up = await self._in_slices(lambda core: estimates(core, now))
        core = self._core
        nominations = [
            (nomination.entry, nomination_time(core, nomination))
            for nomination in core.preemption.nominations.values()
        ]
        waiting = [*nominations, *(each for each in lined_up if each[0].queued)][: wish.limit]
        return wire.Plan(
            now,
            self._planned_running(core, wish.limit),
            [views.planned_waiting(group, start) for group, start in waiting],
            views.reservations(core),
        )

    def _planned_running(self, core: Core, limit: int) -> list[wire.Planned]:
        running, timeline = core.state.running, core.state.timeline
        ids = list(islice((holder for _, holder, _ in timeline.by_end if holder in running), limit))
        ids += [job for job in core.state.borrowed if job not in timeline.allocations]  # wholly on lent cores
        rows = [views.planned_running(core, running[job]) for job in ids]
        for row in rows:
            if row.state == "paused" and self._manager.embedded:  # its time limit stands still
                row.end = None
        return sorted(rows, key=lambda row: row.end or math.inf)[:limit]

    def reservations(self, caller: Caller, wish: api.Nothing) -> wire.Reservations:
        return wire.Reservations(views.reservations(self._core))

    def reserve(self, caller: Caller, wish: wire.Reserve) -> wire.Reservation:
        core = self._core
        if (wish.end is None) == (wish.duration is None):
            raise ApiError(Code.INVALID_PARAMS, "a reservation needs either an end or a duration")
        start = time.time() if wish.start is None else wish.start
        end = start + parse_duration(wish.duration) if wish.end is None else wish.end
        ranks = select_targets(wish.targets, core.cluster.ranks, core.cluster.hosts) if wish.targets else None
        taken = core.state.timeline.calendar.reservations
        name = wish.name or next(name for number in count(1) if (name := f"r{number}") not in taken)
        if not self._scheduler.tell(events.Reserve(name, start, end, ranks, wish.nodes, tuple(wish.users))):
            self._scheduler.tell(events.Unreserve(name))
            raise ApiError(
                Code.STORAGE, "the reservation could not be stored, so it was not made: free some disk space"
            )
        return views.reservation(core, core.state.timeline.calendar.reservations[name])

    def unreserve(self, caller: Caller, wish: wire.ReservationRef) -> api.Done:
        if wish.name not in self._core.state.timeline.calendar.reservations:
            raise ApiError(
                Code.NOT_FOUND,
                f"there is no reservation named {quoted(wish.name)}: see `fluxsched reserve list`",
            )
        if not self._scheduler.tell(events.Unreserve(wish.name)):
            raise ApiError(
                Code.STORAGE,
                "the deletion could not be stored, so a restart may undo it: free some disk space",
            )
        return api.Done()

    def pause(self, caller: Caller, wish: wire.AnyJob) -> api.Done:
        if not self._scheduler.tell(events.Pause(self._find(wish.id).id)):
            raise ApiError(
                Code.STORAGE, "the pause could not be stored, so the job runs on: free some disk space"
            )
        return api.Done()

    def resume(self, caller: Caller, wish: wire.AnyJob) -> api.Done:
        if (job_id := self._find(wish.id).id) not in self._core.preemption.pauses.paused:
            raise ApiError(Code.WRONG_STATE, f"job {job_id} is not paused")
        self._scheduler.tell(events.Resume(job_id))
        return api.Done()

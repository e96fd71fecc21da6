"""Runs the manager on an asyncio loop: its clock, its commits and its session with a scheduler.

The scheduler hears of a change before it is stored, and clients only after. When a commit fails, the
manager does what a restart would: it reads the store again and drops the scheduler's session.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

import structlog
from pyroaring import BitMap

from fluxsched.api.schema.rpc import ApiError, Code, encode
from fluxsched.api.server.server import Server
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.importers.ranks import keep_ranks
from fluxsched.manager.arrays import Array
from fluxsched.manager.audience import Audience
from fluxsched.manager.consequences import catch_up
from fluxsched.manager.draft import Draft
from fluxsched.manager.manager import Manager
from fluxsched.manager.peer import Peer
from fluxsched.manager.recovery import changed_under, find_misfits
from fluxsched.manager.scaling import forget_emptied, replace_lost
from fluxsched.manager.settings import ManagerSettings
from fluxsched.manager.store import Store
from fluxsched.protocol.link import Link
from fluxsched.protocol.memory_link import MemoryLink
from fluxsched.protocol.message import Message
from fluxsched.protocol.payloads import ExpirationRequest

_LONGEST_SLEEP = 5.0  # so that a jump of the wall clock is noticed
_CHECK_PATIENCE = 5.0
_JOBS_A_TURN = 2000
_RETRY_DISK = 1.0
_PRUNE_EVERY = 60.0
_PRUNE_AFTER_ROWS = 10_000

log = structlog.get_logger()


class Session:
    """One scheduler's time with the manager, over any transport."""

    def __init__(
        self, service: "ManagerService", send: Callable[[list[Message]], None], drop: Callable[[], None]
    ):
        self.peer = Peer(service.manager)
        self.send, self.drop = send, drop
        self.feasible: dict[object, float] = {}  # what this scheduler has said could run, and for how long
        self._service = service

    def receive(self, messages: list[Message]) -> None:
        if self._service.session is self:
            self.peer.receive(messages, time.time())
            self._service.settle()

    def close(self) -> None:
        if self._service.session is self:
            self._service.session = None
            self._service.scheduling.clear()
            self.peer.close()


class ManagerService:
    def __init__(
        self,
        server: Server,
        store: Store,
        resources: ResourceSet,
        settings: ManagerSettings,
        reset: bool = False,
        discovered: bool = False,
    ) -> None:
        self.store = store
        self.manager = Manager(resources, settings, store.load(), time.time(), reset, store, discovered)
        if self.manager.index.changes:
            store.save(self.manager.index.take_changes())
        self.audience = Audience(server.broadcast)
        self.after_settling: Callable[[], None] = lambda: None
        self.after_going_back: list[Callable[[], None]] = []  # `manager` is then a new one
        self.refused_submits = self.failed_commits = 0
        self.session: Session | None = None
        self.scheduling = asyncio.Event()  # set while a scheduler has finished its handshake
        self.writable = asyncio.Event()  # clear for a while after a commit has failed
        self.writable.set()
        self._server, self._loop = server, server.loop
        self._broken: asyncio.Future[FluxschedError] = self._loop.create_future()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._settle_due = self._closed = False
        self._prune_at, self._rows_since_prune = 0.0, 0
        self._reattach_by = math.inf
        server.commit = self._commit
        self._adopt()

    def _adopt(self) -> None:
        """Take over a manager that has just been read from the store."""
        self.manager.index.observer = self.audience.job_changed
        self.manager.tasks.on_dropped = self._dropped
        self.manager.attended = self.audience.gang_holders
        self.audience.forget_all_but(self.manager.lookup)
        self._reattach_by = time.time() + self.manager.settings.reattach
        self.settle_soon()

    def _dropped(self, array: Array, offsets: BitMap) -> None:
        for job_id in self.audience.ids:
            if array.first <= job_id <= array.last and job_id - array.first in offsets:
                self.audience.job_changed(array.task(job_id - array.first).record)

    def prepare_inventory(self, resources: ResourceSet) -> Callable[[], None]:
        """Refuses one that lacks what a job holds. Returns the step that takes it."""
        manager = self.manager
        resources, roster = keep_ranks(resources, manager.roster)
        if encode(resources.to_r()) == encode(manager.targets.resources.to_r()):
            return lambda: None
        targets = manager.targets.renewed(resources)
        if misfits := find_misfits(manager, targets):
            raise FluxschedError(f"{changed_under(misfits)}: drain its host, and wait for the job's end")

        def take() -> None:
            manager.targets, manager.roster = targets, roster
            manager.index.changes.parts["roster", ""] = roster
            manager.targets_changed()
            if self.session and self.session.peer.departed & resources.ranks:
                self._drop_session()  # only a new handshake brings them back
            self.settle_soon()

        return take

    def forget_feasible(self) -> None:
        if self.session:
            self.session.feasible = {}

    def configure(self, settings: ManagerSettings) -> None:
        self.manager.settings = settings
        self.forget_feasible()
        self._prune_at = 0.0
        self.settle_soon()

    def open_session(self, send: Callable[[list[Message]], None], drop: Callable[[], None]) -> Session:
        """A scheduler has connected. `drop` must make it see a lost link."""
        self._drop_session()
        self.session = Session(self, send, drop)
        return self.session

    async def connect(self) -> Link:
        """For a scheduler in the same process."""
        await self.writable.wait()  # grants that cannot be stored would only fail the commit again
        return MemoryLink(self.open_session, "the job manager went back to its last commit")

    def _drop_session(self) -> None:
        if session := self.session:
            session.close()
            session.drop()

    async def why_infeasible(self, draft: Draft, user: int) -> str | None:
        """Why the scheduler could never run it, "" if it could, or None if no scheduler says."""
        return await self._objection("feasibility.check", {"jobspec": draft.jobspec, "userid": user})

    async def why_not_until(self, job_id: int, expiration: float) -> str | None:
        """The same for a running job's later end, which may meet a reservation."""
        return await self._objection("sched.expiration", ExpirationRequest(job_id, expiration))

    async def _objection(self, topic: str, question: object) -> str | None:
        if not (self.session and self.session.peer.ready):
            return None
        answer: asyncio.Future[str | None] = self._loop.create_future()
        self.session.peer.check(
            topic, question, lambda why: None if answer.done() else answer.set_result(why)
        )
        self.settle_soon()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CHECK_PATIENCE):
                return await answer
        return None

    def settle_soon(self) -> None:
        """Every change to a job is followed by this."""
        if not self._settle_due:
            self._settle_due = True
            self._loop.call_soon(self.settle)
            self._server.flush_soon(linger=True)

    def settle(self) -> None:
        self._settle_due = False
        if self._closed:
            return
        manager, now = self.manager, time.time()
        self._catch_up()
        if session := self.session:
            if messages := session.peer.settle(now, _JOBS_A_TURN):
                session.send(messages)
            while session.peer.faults:
                log.warning("bad message from the scheduler", why=session.peer.faults.pop(0))
            if session.peer.ready:
                self.scheduling.set()
                if manager.index.touched:
                    self.settle_soon()
        else:
            manager.index.touched.clear()  # the next handshake starts from all of the jobs
        self.after_settling()
        if manager.index.changes:
            self._server.flush_soon(linger=True)
        wake_at = min(manager.wake_at, self._reattach_by, self._prune_at, now + _LONGEST_SLEEP)
        if wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = wake_at
            self._timer = self._loop.call_later(max(0.0, wake_at - now), self._tick)

    def _catch_up(self) -> None:
        now = time.time()
        if self.manager.lost:
            for job_id, model in replace_lost(self.manager, now):
                self.audience.share_holders(job_id, model)
        catch_up(self.manager, now)

    def _tick(self) -> None:
        manager, now = self.manager, time.time()
        if not self.writable.is_set():
            self._timer = self._loop.call_later(_RETRY_DISK, self._tick)
            return
        self._timer_at = math.inf
        manager.tick(now)
        if self._reattach_by <= now:
            self._reattach_by = math.inf
            for job in list(manager.index.jobs.values()):
                if job.record.tied and job.record.t_end is None and not self.audience.is_held(job.record.id):
                    manager.finish(job, "cancelled", now, "disconnect", "its holder did not come back")
        if self._prune_at <= now:
            more = self.store.prune(now - manager.settings.keep_finished, manager.settings.keep_finished_jobs)
            if self._reattach_by == math.inf:
                forget_emptied(manager, now - manager.settings.keep_finished)
            self._prune_at, self._rows_since_prune = now + (0.05 if more else _PRUNE_EVERY), 0
        self.settle()

    def _commit(self) -> None:
        if self._closed:
            raise ApiError(Code.STORAGE, "the daemon is stopping")
        if self._broken.done():
            raise self._broken.result()
        self._catch_up()
        if not (changes := self.manager.index.take_changes()):
            return
        try:
            self.store.save(changes)
        except FluxschedError as fault:
            self.failed_commits += 1
            if self.writable.is_set():
                log.error("a commit failed", why=str(fault))
                self.writable.clear()
                self._loop.call_later(_RETRY_DISK, self.writable.set)
            self._drop_session()
            self._go_back()
            raise
        self._rows_since_prune += len(changes.jobs)
        if self._rows_since_prune > _PRUNE_AFTER_ROWS:
            self._prune_at = 0.0

    def _go_back(self) -> None:
        try:
            saved = self.store.load()
        except FluxschedError as fault:
            self._broken.set_result(fault)
            return
        old = self.manager
        self.manager = Manager(
            old.targets.resources, old.settings, saved, time.time(), False, self.store, old.discovered
        )
        self.manager.on_holding, self.manager.accounts = old.on_holding, old.accounts
        self._adopt()
        for tell in self.after_going_back:
            tell()

    async def run(self) -> None:
        """Ends only by raising, when the store can be neither written nor read."""
        raise await asyncio.shield(self._broken)

    def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()

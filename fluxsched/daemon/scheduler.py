"""Runs the conversation with a job manager over a link, and makes a new one when the link is lost."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from math import inf
from pathlib import Path
from typing import Any

import structlog

from fluxsched.core.annotations import Note
from fluxsched.core.core import Core
from fluxsched.core.decisions import Decision, Refused, Remember
from fluxsched.core.events import Configure, Event, Inventory
from fluxsched.core.orders import load_order
from fluxsched.core.settings import Settings
from fluxsched.daemon.annotating import Annotating
from fluxsched.daemon.notes import FILE_NAME, Notes
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.formats.topology import Topology
from fluxsched.journal.recorded import RecordedCore
from fluxsched.protocol.conversation import Conversation, ShutDown
from fluxsched.protocol.link import Link, LinkLost
from fluxsched.protocol.services import Taken

JOURNAL_FOLDER = "journal"

_FIRST_DELAY, _LONGEST_DELAY = 0.05, 5.0
_FIRST_PATIENCE = 3.0  # seconds for a broker that is not up yet, before that is taken for a wrong URI
_TAKEN_PATIENCE = 0.3  # for the broker to notice that the scheduler before us has died
_LONGEST_SLEEP = 1.0  # the core's times are the wall clock's, which can jump
_FLUSH_DELAY = 0.02
_BACKLOG = 2048
_CHECK_EVERY = 10.0
_CHECK_SHARE = 1000  # the books are checked at most a thousandth of the time
_MOST_CHECKED = 10_000  # jobs; with more, a check would stall the loop

log = structlog.get_logger()


class CoreFailed(FluxschedError):
    exit_code = 70


class SchedulerService:
    def __init__(
        self,
        state_dir: Path,
        settings: Settings,
        *,
        overlay: Callable[[ResourceSet, Topology], Topology] | None = None,
        journal: bool = True,
    ) -> None:
        if settings.order:
            load_order(settings.order)
        self.settings = settings
        self.ready = asyncio.Event()
        self.conversation: Conversation | None = None
        self.on_decisions: list[Callable[[list[Decision]], None]] = []
        self.on_turn: list[Callable[[float], None]] = []  # told how long each turn took
        self._overlay = overlay
        self._journal = state_dir / JOURNAL_FOLDER if journal else None
        self._notes = Notes(state_dir / FILE_NAME)
        self._recorded: RecordedCore | None = None
        self._session: _Session | None = None

    @property
    def core(self) -> Core | None:
        return self.conversation.core if self.conversation and self.conversation.ready else None

    def configure(self, settings: Settings) -> None:
        if self._session and self.conversation and self.conversation.core:
            self.tell(Configure(settings))
        elif settings.order:
            load_order(settings.order)
        self.settings = settings

    def tell(self, event: Event) -> bool:
        """Give the core an event of a client's. Raises Refused. Returns whether its notes are on disk."""
        if not (self._session and self.conversation and self.conversation.core):
            raise Refused("the scheduler is not connected to its job manager yet; try again")
        core = self.conversation.core
        core.apply(event, time.time())
        notes = [each for each in core.books.out if isinstance(each, Remember)]
        stored = not notes or self.remember(notes)
        self._session.wake()
        return stored

    # What a conversation asks of its host

    def make_core(self, inventory: Inventory) -> Core:
        if self._journal is None:
            return Core(self.settings, inventory)
        self._recorded = RecordedCore(self.settings, inventory, self._journal, time.time())
        return self._recorded

    def describe(self, resources: ResourceSet, topology: Topology) -> Topology:
        return self._overlay(resources, topology) if self._overlay else topology

    def recall(self) -> dict[str, Any]:
        return self._notes.load()

    def remember(self, notes: list[Remember]) -> bool:
        return self._notes.save(notes)

    def decided(self, decisions: list[Decision]) -> None:
        for listener in self.on_decisions:
            listener(decisions)

    def flush_journal(self) -> None:
        if self._recorded:
            self._recorded.flush()

    async def run(
        self, connect: Callable[[], Awaitable[Link]], *, broker: bool = False, replace: bool = False
    ) -> None:
        """Until the job manager shuts down. Cancel it to stop."""
        delay, began, first = _FIRST_DELAY, time.monotonic(), True
        try:
            while True:
                try:
                    await self._converse(await connect(), broker, replace)
                except (LinkLost, Taken, ShutDown) as fault:
                    if self.conversation and self.conversation.ready:
                        delay, first = _FIRST_DELAY, False
                    patience = (
                        _TAKEN_PATIENCE if isinstance(fault, Taken) else _FIRST_PATIENCE if broker else inf
                    )
                    if isinstance(fault, ShutDown) and not (first and isinstance(fault, LinkLost)):
                        log.info("the job manager has shut down")
                        return
                    if first and time.monotonic() - began > patience:
                        raise
                    if not first or not broker:
                        log.warning("no link to the job manager; trying again", why=str(fault), delay=delay)
                    first = first and (self.conversation is None or isinstance(fault, Taken))
                self.conversation = None
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LONGEST_DELAY)
        finally:
            self._notes.close()

    async def _converse(self, link: Link, broker: bool, replace: bool) -> None:
        self.conversation = Conversation(self, broker, replace)
        self._session = _Session(self, self.conversation, link)
        try:
            await self._session.run()
        except (FluxschedError, ShutDown):
            raise
        except Exception as fault:
            log.exception("the scheduler has failed")
            kept = f"; the journal in {self._journal} shows how" if self._journal else ""
            raise CoreFailed(
                f"the scheduler stopped on an internal fault ({fault!r}){kept}. A restart recovers"
            ) from None
        finally:
            self.ready.clear()
            self._session = None
            link.close()
            if self._recorded:
                self._recorded.close()
                self._recorded = None


class _Session:
    """One link's tasks and timers. A fault in any of them ends `run`."""

    def __init__(self, service: SchedulerService, conversation: Conversation, link: Link) -> None:
        self._service, self._conversation, self._link = service, conversation, link
        self._loop = asyncio.get_running_loop()
        self._failed: asyncio.Future[None] = self._loop.create_future()
        self._tasks: list[asyncio.Task[None]] = []
        self._annotating: Annotating | None = None
        self._timer: asyncio.Handle | None = None
        self._timer_at = inf
        self._flusher: asyncio.Handle | None = None

    async def run(self) -> None:
        self._link.send(self._conversation.take())
        self._spawn(self._listen)
        try:
            await self._failed
        finally:
            for each in (self._timer, self._flusher, *self._tasks):
                if each:
                    each.cancel()

    def _fail(self, fault: Exception) -> None:
        if not self._failed.done():
            self._failed.set_exception(fault)

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        async def guarded() -> None:
            try:
                await work()
            except Exception as fault:
                self._fail(fault)

        self._tasks.append(asyncio.create_task(guarded()))

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            if not self._failed.done():
                work()
        except Exception as fault:
            self._fail(fault)

    async def _listen(self) -> None:
        conversation = self._conversation
        while True:
            messages = await self._link.receive()
            conversation.receive(messages, time.time())
            self._turn()
            while conversation.backlog > _BACKLOG:
                await asyncio.sleep(0)

    def wake(self, at: float = -inf) -> None:
        """Take a turn no later than `at`."""
        if at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            now = time.time()
            self._timer_at = min(at, now + _LONGEST_SLEEP)
            self._timer = self._loop.call_later(max(0.0, self._timer_at - now), self._guarded, self._timed)

    def _timed(self) -> None:
        due, self._timer, self._timer_at = self._timer_at == -inf, None, inf
        if due or self._conversation.wake_at <= time.time():
            self._turn()
        else:
            self.wake(self._conversation.wake_at)

    def _turn(self) -> None:
        conversation, service = self._conversation, self._service
        began = time.perf_counter()
        conversation.turn(time.time())
        if messages := conversation.take():
            self._link.send(messages)
        self.wake(conversation.wake_at)
        if self._flusher is None:
            self._flusher = self._loop.call_later(_FLUSH_DELAY, self._guarded, self._flush)
        if self._annotating:
            self._annotating.notice()
        elif conversation.ready:
            self._begin()
        for listener in service.on_turn:
            listener(time.perf_counter() - began)

    def _flush(self) -> None:
        self._flusher = None
        core = self._conversation.core
        epoch = core.epoch if core else 0
        self._service.flush_journal()
        if core and core.epoch != epoch:  # it has gone on from a snapshot
            self.wake()

    def _begin(self) -> None:
        core = self._conversation.core
        assert core
        self._annotating = Annotating(core, self._annotate)
        self._annotating.notice()
        for work in (self._annotating.keep_front, self._annotating.keep_rest, self._keep_checking):
            self._spawn(work)
        self._service.ready.set()
        log.info("scheduling", nodes=len(core.machine.present), running=len(core.books.running))

    def _annotate(self, notes: list[Note]) -> None:
        self._conversation.annotate(notes)
        self._link.send(self._conversation.take())

    async def _keep_checking(self) -> None:
        took = 0.0
        while True:
            await asyncio.sleep(max(_CHECK_EVERY, took * _CHECK_SHARE))
            core = self._conversation.core
            if core and core.books.waiting.size + 4 * len(core.books.running) <= _MOST_CHECKED:
                began = time.perf_counter()
                core.check()
                took = time.perf_counter() - began

"""Runs the conversation with a job manager over a link, and makes a new one when the link is lost."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import structlog
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core import (
    AccountSettings,
    Core,
    Decision,
    Event,
    Grant,
    Inventory,
    Refused,
    Remember,
    Settings,
    StartPredictor,
    events,
    load_order,
)
from fluxsched.daemon.service.collector import collect_everything
from fluxsched.daemon.service.session import Session
from fluxsched.daemon.service.state_store import FILE_NAME, StateStore
from fluxsched.daemon.service.suspects import GuardedCore, GuardedRecordedCore, Start
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.formats.topology import Stock, Topology
from fluxsched.importers.counts import check_scopes, overlaid
from fluxsched.journal.recorded import RecordedCore
from fluxsched.protocol.conversation import Conversation, Host, ShutDown
from fluxsched.protocol.link import Link, LinkLost
from fluxsched.protocol.services import Taken

JOURNAL_FOLDER = "journal"

_FIRST_DELAY, _LONGEST_DELAY = 0.05, 5.0
_FIRST_PATIENCE = 3.0  # seconds for a broker that is not up yet, before that is taken for a wrong URI
_TAKEN_PATIENCE = 0.7  # for the broker to notice that the scheduler before us has died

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
        counts: tuple[Stock, ...] = (),
        journal: bool = True,
    ) -> None:
        if settings.order:
            load_order(settings.order)
        self.settings = settings  # the configuration's
        self._offered = AccountSettings()  # the job manager's, which hold where the configuration has none
        self.ready = asyncio.Event()
        self.conversation: Conversation | None = None
        self.predictor = StartPredictor()
        self.on_core: list[Callable[[Core], None]] = []  # told of each conversation's new core
        self.on_decisions: list[Callable[[list[Decision]], None]] = []
        self.on_turn: list[Callable[[float], None]] = []  # told how long each turn took
        self._overlay = overlay
        self._counts = counts  # the configuration's, which replace the job manager's of the same names
        self._described = Topology()  # without them
        self._journal = state_dir / JOURNAL_FOLDER if journal else None
        self._notes = StateStore(state_dir / FILE_NAME)
        self._recorded: RecordedCore | None = None
        self._session: Session | None = None
        self._culprits: dict[int, str] = {}  # the stored jobs that make the core fail, and how
        self._stored_early: dict[int, Remember] = {}  # by `id`: what `tell` has stored ahead of the next turn
        self._refused = False

    @property
    def core(self) -> Core | None:
        return self.conversation.core if self.conversation and self.conversation.ready else None

    @property
    def greeting(self) -> bool:
        """Whether the job manager has begun to answer a handshake that is not yet through."""
        return bool(self.conversation and self.conversation.core and not self.conversation.ready)

    def configure(self, settings: Settings) -> None:
        if self._session and self.conversation and self.conversation.core:
            self.tell(events.Configure(self._in_force(settings)))
        elif settings.order:
            load_order(settings.order)
        self.settings = settings

    def _in_force(self, settings: Settings) -> Settings:
        return settings if settings.accounts else replace(settings, accounts=self._offered)

    def with_counts(self, counts: tuple[Stock, ...]) -> Topology:
        """Raises FormatError where one of them is also a count of the nodes."""
        topology = replace(self._described, stocks=overlaid(self._described.stocks, counts))
        if counts:
            check_scopes(topology)
        return topology

    def recount(self, counts: tuple[Stock, ...]) -> None:
        if counts != self._counts and self._session and self.conversation and self.conversation.core:
            gone = (Stock(each.type, 0) for each in self._counts)
            kept = (each for each in self._described.stocks if not each.id)
            topology = Topology(stocks=overlaid(overlaid(gone, kept), counts))
            self.tell(events.AddNodes(Inventory([], "", {}, BitMap(), topology=topology)))
        self._counts = counts

    def tell(self, event: Event) -> bool:
        """Give the core an event of a client's. Raises Refused. Returns whether its notes are on disk."""
        if not (self._session and self.conversation and self.conversation.core):
            raise Refused("the scheduler is not connected to its job manager yet; try again")
        core = self.conversation.core
        try:
            core.apply(event, time.time())
        except Refused:
            raise
        except Exception as fault:  # the state may be half changed, so nothing more is decided from it
            self._session.fail(fault)
            raise
        notes = self._new(each for each in core.undelivered if isinstance(each, Remember))
        stored = not notes or self._notes.save(notes)
        self._stored_early |= {id(note): note for note in notes}
        self._refused = self._refused or not stored
        self._session.wake()
        return stored

    def _new(self, notes: Iterable[Remember]) -> list[Remember]:
        return [note for note in notes if id(note) not in self._stored_early]

    # What a conversation asks of its host

    def make_core(self, inventory: Inventory) -> Core:
        core: GuardedCore
        settings = self._in_force(self.settings)
        if self._journal is None:
            core = GuardedCore(settings, inventory)
        else:
            core = self._recorded = GuardedRecordedCore(settings, inventory, self._journal, time.time())
        core.start, core.culprits = Start(settings, inventory, time.time()), self._culprits
        self._stored_early, self._refused = {}, False
        for listener in self.on_core:
            listener(core)
        return core

    def offer_accounts(self, accounts: AccountSettings) -> None:
        old, self._offered = self._offered, accounts
        try:
            self.configure(self.settings)
        except Refused as fault:
            self._offered = old
            log.error("the job manager's teams and caps were not taken over", why=str(fault))

    def describe(self, resources: ResourceSet, topology: Topology) -> Topology:
        topology = self._overlay(resources, topology) if self._overlay else topology
        self._described = topology
        return self.with_counts(self._counts)

    def recall(self) -> dict[str, Any]:
        return self._notes.load()

    def remember(self, notes: list[Remember]) -> bool:
        notes, self._stored_early = self._new(notes), {}
        if self._refused:  # the client has heard so, and a second try must not make it happen after all
            self._refused = False
            self._notes.stage(notes)
            return False
        return self._notes.save(notes)

    def decided(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            if type(decision) is Grant:
                self.predictor.started(decision.id, decision.start)
        for listener in self.on_decisions:
            listener(decisions)

    def flush_journal(self) -> bool:
        """Returns whether it has begun a snapshot."""
        return bool(self._recorded and self._recorded.flush())

    async def run(
        self,
        connect: Callable[[], Awaitable[Link]],
        *,
        broker: bool = False,
        begin: Callable[[Host], Conversation] | None = None,
    ) -> None:
        """Until the job manager shuts down. Cancel it to stop. `begin` makes each conversation."""
        delay, began, has_talked = _FIRST_DELAY, time.monotonic(), False
        try:
            while True:
                try:
                    link = await connect()
                    await self._converse(link, begin(self) if begin else Conversation(self, broker))
                except CoreFailed:
                    if not await self._blame_stored_jobs():
                        raise
                    has_talked = True  # so that it waits for the job manager to notice the lost link
                except (LinkLost, Taken, ShutDown) as fault:
                    conversation, self.conversation = self.conversation, None
                    has_talked = has_talked or (conversation is not None and not isinstance(fault, Taken))
                    if isinstance(fault, ShutDown) and (has_talked or not isinstance(fault, LinkLost)):
                        log.info("the job manager has shut down", why=str(fault))
                        return
                    if conversation and conversation.ready:
                        delay = _FIRST_DELAY
                    if has_talked or not (broker or isinstance(fault, Taken)):
                        log.warning("no link to the job manager; trying again", why=str(fault), delay=delay)
                    elif time.monotonic() - began > (
                        _TAKEN_PATIENCE if isinstance(fault, Taken) else _FIRST_PATIENCE
                    ):
                        raise
                await asyncio.sleep(delay)
                collect_everything()
                delay = min(2 * delay, _LONGEST_DELAY)
        finally:
            self._notes.close()

    async def _blame_stored_jobs(self) -> bool:
        """Returns whether a new conversation can now succeed."""
        conversation, self.conversation = self.conversation, None
        core = conversation.core if conversation else None
        found = await core.start.culprits() if isinstance(core, GuardedCore) and core.start else {}
        for job, fault in found.items():
            log.error(
                "a stored job makes the scheduler fail: it is denied, or if running only keeps its resources",
                job=job,
                why=fault,
            )
        self._culprits |= found
        return bool(found)

    async def _converse(self, link: Link, conversation: Conversation) -> None:
        self.conversation = conversation
        self._session = Session(
            self.conversation, link, self.ready.set, self.flush_journal, self.on_turn, self.predictor
        )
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

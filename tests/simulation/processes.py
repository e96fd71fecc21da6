"""The scheduler and the job manager, each with what its daemon adds: timers, commits and a disk."""

import json
from math import inf

from fluxsched.core import Core, Refused, Remember, StartPredictor
from fluxsched.journal.recorded import RecordedCore
from fluxsched.manager.consequences import catch_up
from fluxsched.manager.manager import Manager
from fluxsched.manager.peer import Peer
from fluxsched.manager.scaling import replace_lost
from fluxsched.manager.store import FILE_NAME, Store
from fluxsched.protocol.conversation import Conversation
from tests.simulation.checker import Exchange, require
from tests.simulation.queries import Queries

_NEVER = 1e9  # seconds; the end of a job without a time limit is planned beyond this
_MOST_BUSY_TURNS = 500  # in a row, with no news and no decision
_TURNS_A_JOB = 5  # more: a short turn may plan less than one job


class Alarm:
    """Rings at a time on the wall clock."""

    def __init__(self, world, ring):
        self.world, self.ring, self.at = world, ring, inf

    def set(self, at):
        if at < min(self.at, self.world.now + _NEVER):
            self.at = at
            self.world.after(max(0.0, at - self.world.now) + 1e-4 + self.world.lag() / 10, self._due, at)

    def _due(self, at):
        if at == self.at:
            self.at = inf
            self.ring()


class SchedulerProcess:
    """It is the conversation's host."""

    def __init__(self, world, settings, journal):
        self.world, self.settings, self.journal = world, settings, journal
        self.conversation = self.exchange = None
        self.alarm = Alarm(world, self.turn)
        self.disk, self.unwritten = {}, {}
        self.disk_full = False
        self.predictor = StartPredictor()
        self.queries = Queries(world, self)
        self.busy_turns = 0

    @property
    def core(self):
        return self.conversation.core if self.conversation and self.conversation.ready else None

    def connect(self):
        self.conversation = Conversation(self, broker=bool(self.world.broker))
        self.exchange = Exchange(self.world.holdings, self.world.reservations)
        self._send()

    def disconnect(self):
        self.queries.forget()
        if self.journal and self.conversation.core:
            self.conversation.core.close()
        self.conversation = None

    def make_core(self, inventory):
        if self.journal:
            return RecordedCore(self.settings, inventory, self.journal, self.world.now)
        return Core(self.settings, inventory)

    def offer_accounts(self, accounts):
        pass

    def describe(self, resources, topology):
        return self.world.topology

    def recall(self):
        return {key: value for key, value in (self.disk | self.unwritten).items() if value is not None}

    def remember(self, notes):
        self.unwritten |= {note.key: json.loads(json.dumps(note.value)) for note in notes}
        if not self.disk_full:
            self.disk, self.unwritten = self.recall(), {}
        return not self.disk_full

    def decided(self, decisions):
        self.world.seen.update(type(each).__name__ for each in decisions)
        self.exchange.decided(decisions, self.conversation.core)
        self.busy_turns = 0

    def receive(self, messages):
        self.busy_turns = 0
        self.exchange.delivered(messages)
        self.conversation.receive(messages, self.world.now)
        self.turn()

    def turn(self):
        if self.conversation:
            self.conversation.turn(self.world.now)
            self._send()
            self.alarm.set(self.conversation.wake_at)
            self.busy_turns = self.busy_turns + 1 if self.conversation.wake_at <= self.world.now else 0
            self.world.seen["slice of deciding"] += self.busy_turns > 0
            most = _MOST_BUSY_TURNS + _TURNS_A_JOB * len(self.exchange.open)
            require(self.busy_turns < most, "the scheduler spins: it never finishes deciding")

    def _send(self):
        messages = self.conversation.take()
        self.exchange.sent(messages)
        self.world.to_manager.send(messages)

    def tell(self, event):
        """A client's event. Returns whether it was taken and stored."""
        if not self.core:
            return False
        try:
            self.core.apply(event, self.world.now)
        except Refused:
            return False
        notes = [each for each in self.core.undelivered if isinstance(each, Remember)]
        self.busy_turns = 0
        self.alarm.set(self.world.now)
        return not notes or self.remember(notes)

    def annotate(self, notes):
        self.conversation.annotate(notes)
        self._send()

    def snapshot(self):
        if core := self.core:
            core.check(caches=True)
            if self.journal:
                self.world.seen["snapshot"] += core.flush()
            elif core.at_rest:
                core.snapshot()
                self.world.seen["snapshot"] += 1
            self.alarm.set(self.world.now)


class ManagerProcess:
    """As in the daemon, the scheduler hears of a change before it is stored, and clients only after."""

    def __init__(self, world, resources, settings, folder):
        self.world, self.resources, self.settings = world, resources, settings
        self.store = Store(folder / FILE_NAME)
        self.manager = self.peer = None
        self.alarm = Alarm(world, self._tick)
        self._commit_due = False

    def start(self):
        world = self.world
        self.manager = Manager(self.resources, self.settings, self.store.load(), world.now)
        self.manager.index.observer = world.holdings.changed
        records = [job.record for job in self.manager.index.jobs.values()]
        world.holdings.restarted(records)
        for record in records:
            world.clients.hear(record, again=True)
        self.settle()

    def connect(self):
        self.peer = Peer(self.manager)

    def disconnect(self):
        self.peer.close()
        self.peer = None

    def receive(self, messages):
        broker = self.world.broker
        self.peer.receive(broker.upward(messages) if broker else messages, self.world.now)
        while self.peer.faults:  # time that a pause has saved may reach into a reservation
            fault = self.peer.faults.pop()
            require("would run into the reservation" in fault, f"the manager says: {fault}")
        self.settle()

    def _tick(self):
        if self.manager:
            self.manager.tick(self.world.now)
            self.settle()

    def settle(self):
        world, manager = self.world, self.manager
        if manager.lost:
            replace_lost(manager, world.now)
        catch_up(manager, world.now)
        if self.peer:
            messages = self.peer.settle(world.now)
            world.to_scheduler.send(world.broker.downward(messages) if world.broker else messages)
        else:
            manager.index.touched.clear()
        if world.broker:  # Flux does not go back on what it has said
            self.commit()
        elif manager.index.changes and not self._commit_due:
            self._commit_due = True
            world.after(2 * world.lag(), self.commit)
        self.alarm.set(manager.wake_at)

    def commit(self):
        self._commit_due = False
        if self.manager and (changes := self.manager.index.take_changes()):
            self.store.save(changes)
            self.world.progressed_at = self.world.events
            for job in changes.jobs.values():
                self.world.holdings.told(job.record)
                self.world.clients.hear(job.record)

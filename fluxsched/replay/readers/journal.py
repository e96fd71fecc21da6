"""A daemon's journal as a trace of its jobs, and of what happened to its machine."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core import (
    Continue,
    Core,
    Decision,
    Deny,
    Event,
    Grant,
    Hibernate,
    Inventory,
    Refused,
    Reservation,
    Running,
    Settings,
    Snapshot,
    Stop,
    Waiting,
    events,
    union,
)
from fluxsched.formats.topology import Device
from fluxsched.journal.reading import Segment
from fluxsched.replay.machines import totals
from fluxsched.replay.trace import NEVER_RAN, UNFINISHED, Job, Trace

_SHORTEST_RUN = 1e-6  # a job can be granted and freed at one reading of the clock


class _Life(Struct, gc=False):
    job: Job
    since: float | None = None  # when it last began to work; None while it does not
    seen: float | None = None  # the last time that it was known to hold resources
    denied: bool = False

    def rest(self, now: float) -> None:
        if self.since is not None:
            self.job.run += max(now - self.since, 0.0)
            self.since, self.seen = None, now


def read_journal(segments: Iterable[Segment], own_machine: bool) -> Trace:
    reader = _Reader()
    for segment in segments:
        for now, step in segment:
            if isinstance(step, Snapshot):
                reader.begin(step, now)
            elif isinstance(step, list):
                for decision in step:
                    reader.decided(decision, now)
            else:
                reader.told(step, now)
            reader.now = now
    return reader.finish(own_machine)


class _Reader:
    """A job that is asked for again, after a restart or a hibernation, is still one job."""

    def __init__(self) -> None:
        self.trace = Trace("journal")
        self.lives: dict[tuple[int, float], _Life] = {}  # by id and submit time: a new instance reuses ids
        self.active: dict[int, _Life] = {}
        self.inventories: list[tuple[float, Inventory]] = []
        self.reserved: set[tuple[str, float, float]] = set()
        self.joined: dict[int, list[events.AddNodes]] = {}  # by the index of the inventory
        self.drained: dict[Device, None] = {}
        self.now = 0.0

    def begin(self, snapshot: Snapshot, now: float) -> None:
        for life in self.active.values():
            life.rest(self.now)
        self.active = {}
        self.trace.settings = snapshot.settings
        self.inventories.append((now, snapshot.inventory))
        if drained := snapshot.inventory.topology.drained:
            self.told(events.Drain(tuple(device for device, _ in drained)), now)
        self._reserve(snapshot.reservations, now)
        for waiting in snapshot.waiting:
            self._meet(waiting, waiting.submitted)
        holdings: list[events.Restore | Running] = [*snapshot.running, *snapshot.restored]
        for holding in holdings:
            self._hold(holding)
        for job_id, paused in snapshot.paused.items():
            if paused.state != "resuming" and job_id in self.active:
                self.active[job_id].rest(now)

    def _meet(self, job: events.Submit | events.Restore | Waiting | Running, arrival: float) -> _Life | None:
        if job.ask is None:
            return None
        key = job.id, job.submitted
        if key not in self.lives:
            self.lives[key] = _Life(Job(job.id, arrival, 0.0, job.ask, job.user, job.priority))
        life = self.active[job.id] = self.lives[key]
        if life.seen is None:
            life.job.ask, life.job.priority = job.ask, job.priority
        return life

    def _hold(self, job: events.Restore | Running) -> None:
        if life := self._meet(job, job.submitted):
            life.since = job.start if life.seen is None else max(job.start, life.seen)

    def _reserve(self, known: Iterable[Reservation], now: float) -> None:
        for each in known:
            if (each.name, each.start, each.end) not in self.reserved:
                self.told(events.Reserve(each.name, each.start, each.end, each.ranks, users=each.users), now)

    def told(self, event: Event, now: float) -> None:
        match event:
            case events.Submit():
                self._meet(event, now)
            case events.Free() if event.id in self.active:
                self.active.pop(event.id).rest(now)
            case events.Restore():
                self._hold(event)
            case events.Prioritize():
                for job_id, priority in event.priorities:
                    if (life := self.active.get(job_id)) and life.since is None:
                        life.job.priority = priority
            case events.Recall():
                stored = {key: note for key, note in event.notes.items() if key.startswith("reservation/")}
                core = Core(Settings(), self.inventories[-1][1])
                core.apply(events.Recall(stored), now)
                self._reserve(core.reservations.values(), now)
            case events.Update():  # a later daemon may have the lost nodes again
                down = event.down | event.shrink
                self.trace.events.append((now, replace(event, down=down, shrink=BitMap(), expiration=None)))
            case events.Reserve():
                self.reserved.add((event.name, event.start, event.end))
                self.trace.events.append((now, event))
            case events.Drain():
                self.drained.update(dict.fromkeys(event.devices))
                self.trace.events.append((now, event))
            case events.AddNodes():
                self.joined.setdefault(len(self.inventories) - 1, []).append(event)
                self.trace.events.append((now, event))
            case events.Configure():
                self.trace.settings = event.settings
            case events.Unreserve() | events.Undrain():
                self.trace.events.append((now, event))

    def decided(self, decision: Decision, now: float) -> None:
        if not (life := self.active.get(getattr(decision, "id", -1))):
            return
        if isinstance(decision, Grant | Continue) and life.since is None:
            life.since = now
        elif isinstance(decision, Stop | Hibernate):
            life.rest(now)
        elif isinstance(decision, Deny):
            life.denied = True

    def finish(self, own_machine: bool) -> Trace:
        trace = self.trace
        trace.remarks[UNFINISHED] += sum(life.since is not None for life in self.active.values())
        for life in self.lives.values():
            life.rest(self.now)
            if life.seen is None:
                trace.skipped["denied by the daemon" if life.denied else NEVER_RAN] += 1
            else:
                life.job.run = max(life.job.run, _SHORTEST_RUN)
                trace.jobs.append(life.job)
        if own_machine and trace.jobs:
            self._set_machine()
        else:
            trace.events = []
        return trace

    def _set_machine(self) -> None:
        """The largest that the daemon had. It is all up at the end, for a policy that takes longer."""
        grown = (_grown(each, self.joined.get(index)) for index, (_, each) in enumerate(self.inventories))
        largest = max(grown, key=lambda each: totals(each.entries))
        ranks = _ranks(largest)
        topology = replace(largest.topology, drained=[])
        self.trace.inventory = replace(largest, up=ranks, expiration=0.0, topology=topology)
        states = [(now, events.Update(each.up & ranks, ranks - each.up)) for now, each in self.inventories]
        self.trace.events = [*states, *self.trace.events, (self.now, events.Update(up=ranks))]
        if self.drained:
            self.trace.events.append((self.now, events.Undrain(tuple(self.drained))))


def _grown(inventory: Inventory, joined: list[events.AddNodes] | None) -> Inventory:
    if not joined:
        return inventory
    core = Core(Settings(), inventory)
    for event in joined:
        with suppress(Refused):
            core.apply(event, 0.0)
    return core.cluster.inventory()


def _ranks(inventory: Inventory) -> BitMap:
    return union(entry.ranks for entry in inventory.entries)

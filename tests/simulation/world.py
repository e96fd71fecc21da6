"""One seeded run: a storm of requests and faults, then a calm in which all must end and nothing be left."""

import heapq
import random
import tempfile
from collections import Counter
from contextlib import closing
from itertools import count
from math import inf
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace
from pyroaring import BitMap
from structlog.testing import capture_logs

from fluxsched.api.server import scheduler_methods
from fluxsched.core import POLICIES, AccountSettings, Settings, events, status
from fluxsched.core.engine import core as engine
from fluxsched.formats.resource_set import parse_resource_set
from fluxsched.formats.topology import Layout, Level, Topology
from fluxsched.journal import recorded
from fluxsched.journal.reading import read_segments
from fluxsched.journal.verify import verify
from fluxsched.manager.settings import ManagerSettings
from tests.simulation.broker import Broker
from tests.simulation.checker import Holdings, Violation, require
from tests.simulation.clients import Clients, jobspec
from tests.simulation.link import Pipe
from tests.simulation.processes import ManagerProcess, SchedulerProcess
from tests.simulation.queries import Clock
from tests.simulation.site import USERS, Site

_EPOCH = 1_700_000_000.0
_STORM_EVENTS = 4000
_DEEP_EVERY = 11  # seeds; prime to the number of policies, so that each has its deep runs
_DEEP_QUEUE = 300
_PATIENCE = 50_000  # events in the calm without a change to any job
_LASTING_NOTES = ("usage", "policy")
_IN_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


def simulate(seed):
    """Returns how often each thing happened, `events` among them. Raises where a promise is broken."""
    with (
        tempfile.TemporaryDirectory(dir=_IN_MEMORY) as folder,
        patch.multiple(recorded, LEAST_SEGMENT=4000, GROWTH=1),
        patch.object(scheduler_methods, "time", Clock()) as clock,
        # Short turns give a queue of any depth many slices.
        patch.object(engine, "_TURN_STEPS", random.Random(seed).choice([60, 300, engine._TURN_STEPS])),
        capture_logs() as logs,
    ):
        clock.world = world = World(seed, Path(folder))
        with closing(world.manager.store):
            world.run()
    # Beside Flux a free may be learnt twice: from the second hello, and from its own request.
    ignored = [each for each in logs if each["event"].startswith("ignored")]
    ignored = [each for each in ignored if not (world.broker and each["topic"] == "sched.free")]
    require(not ignored, f"the scheduler says: {ignored[:1]}")
    return world.seen + Counter(events=world.events, runs=1)


class World:
    def __init__(self, seed, folder):
        self.chance = chance = random.Random(seed)
        self.elapsed, self.now, self._offset = 0.0, _EPOCH, _EPOCH
        self.events = self.progressed_at = 0
        self.seen = Counter()
        self._agenda, self._order = [], count()
        self._slowness = chance.choice([0.001, 0.01, 0.2])
        self.deep = seed % _DEEP_EVERY == _DEEP_EVERY - 1
        self._storm_events = _STORM_EVENTS * (1 + self.deep)
        self.nodes = chance.choice([4, 6, 12])
        self.topology = _racks(self.nodes) if chance.random() < 0.3 else Topology()
        self.site = site = Site(self)
        self.topology.stocks = site.stocks
        self.holdings, self.reservations = Holdings(site), {}
        self.broker = Broker(self) if chance.random() < 0.3 else None
        self.clients = Clients(self)
        self.manager = ManagerProcess(self, _machine(self.nodes), ManagerSettings(), folder)
        journal = folder / "journal" if seed % 7 == 0 else None
        policy = POLICIES[seed % len(POLICIES)]
        plan_depth = _DEEP_QUEUE if self.deep else chance.choice([4, 30])
        settings = Settings(
            policy,
            plan_depth=plan_depth,
            reservation_depth=chance.choice([2, 64]),
            priority_passes=chance.random() < 0.3,
            queues=site.queues(),
            accounts=site.accounts(),
        )
        self.scheduler = SchedulerProcess(self, settings, journal)
        self.to_manager = self.to_scheduler = None
        self.seen[policy] += 1

    # Time

    def after(self, delay, action, *arguments):
        if delay < inf:
            heapq.heappush(self._agenda, (self.elapsed + delay, next(self._order), action, arguments))

    def lag(self):
        return self._slowness * self.chance.random()

    def _step(self):
        self.elapsed, _, action, arguments = heapq.heappop(self._agenda)
        self.now = self.elapsed + self._offset
        self.events += 1
        action(*arguments)

    # The storm

    def run(self):
        self._connect()
        call, clients = self.clients.call, self.clients
        if self.deep:
            self.seen["deep queue"] += 1
            call(clients.fill, _DEEP_QUEUE)
        requests = {
            lambda: call(clients.submit): 100,
            lambda: call(clients.meddle): 20,
            lambda: call(clients.check): 2,
            lambda: call(clients.flood): 0.3,
            self._pause_by_hand: 3,
            self._reserve: 2,
            self.scheduler.queries.ask: 12,
            self.scheduler.snapshot: 3,
            self._configure: 0.3,
            self.site.drain_gpu: 2,
            lambda: call(self._join): 1,
        }
        faults = [self._lose_link, self._crash_scheduler, self._crash_manager, self._jump_clock]
        faults += [self._fill_disk, self._lose_notes, self._fail_commits, lambda: call(self._outage)]
        weights = requests | {fault: self.chance.choice([0, 0.3, 1, 3]) for fault in faults}
        self._storm(list(weights), list(weights.values()), self.nodes * self.chance.choice([0.03, 0.1, 0.3]))
        while self.events < self._storm_events:
            self._step()
        self._calm()

    def _storm(self, actions, weights, rate):
        if self.events < self._storm_events:
            self.chance.choices(actions, weights)[0]()
            # Half of the time the next comes at once, so that faults fall in the midst of an exchange.
            gap = 4 * self.lag() if self.chance.random() < 0.5 else self.chance.expovariate(rate / 2)
            self.after(gap, self._storm, actions, weights, rate)

    def _connect(self):
        if self.scheduler.conversation:
            return
        if not self.manager.manager:
            self.manager.start()
        self.to_manager = Pipe(self, self.manager.receive)
        self.to_scheduler = Pipe(self, self.scheduler.receive)
        if self.broker:
            self.broker.connected()
        self.manager.connect()
        self.scheduler.connect()

    def _lose_link(self, name="lost link"):
        self.seen[name] += 1
        if self.scheduler.conversation:
            for pipe in self.chance.sample([self.to_manager, self.to_scheduler], 2):
                pipe.cut()
            self.scheduler.disconnect()
            self.manager.disconnect()
            self.after(self.chance.choice([0.05, 1, 15]) * self.chance.random(), self._connect)

    def _crash_scheduler(self, name="scheduler crash"):
        self._lose_link(name)
        self.scheduler.unwritten = {}

    def _crash_manager(self):
        """A failed commit is the same: the manager goes back to its last one. Embedded, both die at once."""
        self.chance.choice([self._lose_link, self._crash_scheduler])("manager crash")
        self.manager.manager = None

    def _lose_notes(self):
        if not self.broker:  # Flux does not know which jobs are stopped
            self._crash_scheduler("lost notes")
            self.scheduler.disk = {}
            self.reservations.clear()
            self.site.drained.clear()

    def _fill_disk(self):
        self.seen["full disk"] += 1
        self.scheduler.disk_full = True
        self.after(self.chance.uniform(0, 10), setattr, self.scheduler, "disk_full", False)

    def _fail_commits(self):
        if self.broker:
            self.broker.commits_to_fail = self.chance.randint(1, 4)

    def _jump_clock(self):
        jump = self.chance.choice([-1, 1]) * self.chance.choice([0.5, 30, 3600])
        self.seen["jump back" if jump < 0 else "jump ahead"] += 1
        self._forget_past_reservations()
        self._offset += jump
        for alarm in (self.scheduler.alarm, self.manager.alarm):  # the daemon looks at the clock each second
            alarm.at = inf
            self.after(self.chance.random(), alarm.ring)

    def _outage(self, manager):
        targets, chance = manager.targets, self.chance
        ranks = BitMap(chance.sample(range(self.nodes), chance.randint(1, 3)))
        if chance.random() < 0.15 and len(targets.shrunk) < self.nodes // 3:
            self.seen["shrink"] += 1
            targets.shrink(ranks[:1])
        else:
            self.seen["outage"] += 1
            targets.drain(ranks, "outage")
            self.after(chance.expovariate(1 / 20), self.clients.call, _undrain, ranks)
        manager.targets_changed()

    def _join(self, manager):
        """As when a cluster file with one more host is read again."""
        size = len(self.manager.resources.ranks)
        if "joining nodes" in self.site.has and size < self.nodes + 3:
            self.manager.resources = _machine(self.nodes, size + 1)
            manager.targets = manager.targets.renewed(self.manager.resources)
            manager.targets_changed()

    def _pause_by_hand(self):
        if (core := self.scheduler.core) and core.running:
            job = self.chance.choice(list(core.running))
            self.scheduler.tell(events.Pause(job))
            self.after(self.chance.expovariate(1 / 10), self.scheduler.tell, events.Resume(job))

    def _forget_past_reservations(self):
        for name in [name for name, each in self.reservations.items() if each.end <= self.now]:
            del self.reservations[name]

    def _reserve(self):
        chance, name = self.chance, f"r{self.chance.randrange(3)}"
        self._forget_past_reservations()
        if not self.reservations.pop(name, None):
            start = self.now + chance.uniform(0, 90)
            ranks = BitMap(chance.sample(range(self.nodes), 2))
            users = tuple(chance.sample(USERS, chance.randint(0, 1)))
            wish = events.Reserve(name, start, start + chance.uniform(5, 60), ranks, 0, users)
            if self.scheduler.tell(wish):
                self.seen["reservation"] += 1
                self.reservations[name] = wish
                return
        self.scheduler.tell(events.Unreserve(name))

    def _configure(self):
        self._reload(
            policy=self.chance.choice(POLICIES), queues=self.site.queues(), accounts=self.site.accounts()
        )

    def _reload(self, **changes):
        self.scheduler.settings = replace(self.scheduler.settings, **changes)
        self.scheduler.tell(events.Configure(self.scheduler.settings))

    # The calm

    def _calm(self):
        """The users undo only what they did themselves: holds, drains and pauses by hand."""
        self.progressed_at = self.events
        while not self.scheduler.core:
            self._step_patiently()
        self.scheduler.disk_full = False
        self.clients.call(_undrain, BitMap(range(self.nodes)))
        self.clients.call(_let_go)
        for key, note in self.scheduler.recall().items():
            if key.startswith("pause/") and note["by_hand"]:
                self.scheduler.tell(events.Resume(int(key.removeprefix("pause/"))))
        if self.deep:  # to run them all would take long, and show no more
            while self.scheduler.busy_turns:
                self._step_patiently()
            self.clients.cancel(list(self.clients.heard)[30:])
        while self._agenda:  # a job that is larger than its quota waits until the quota has gone
            self._step_patiently()
        self.site.has, self.site.caps = set(), {}
        self._reload(accounts=AccountSettings(fair_share=self.site.fair_share))
        self._run_dry()
        self._check_nothing_is_left()
        if self.scheduler.journal:
            self.scheduler.disconnect()
            for verdict in map(verify, read_segments(self.scheduler.journal)):
                require(not verdict.difference, f"the journal does not replay: {verdict.difference}")
                self.seen["verified segment"] += 1

    def _step_patiently(self):
        self._step()
        if self.events > self.progressed_at + _PATIENCE:
            raise Violation(f"these jobs make no progress: {self.clients.heard}")

    def _run_dry(self):
        while self._agenda:
            self._step_patiently()
        require(not self.holdings.promised, f"these jobs never end: {self.clients.heard}")

    def _check_nothing_is_left(self):
        manager, scheduler = self.manager.manager, self.scheduler
        require(not scheduler.exchange.open, f"allocs are unanswered: {list(scheduler.exchange.open)}")
        require(not self.clients.open_checks, "a feasibility check is unanswered")
        done = self.seen["done"]
        everything = jobspec((("nodes", len(manager.targets.up)), ("exclusive", True)))
        self.clients.call(self.clients.take, [everything], USERS[0])
        self._run_dry()
        require(
            self.seen["done"] == done + 1, "a job for the whole machine did not run, so something has leaked"
        )
        scheduler.core.check()
        core = scheduler.core
        require(
            not (core.running or core.waiting.size or status.gang_statuses(core, self.now)),
            "the core keeps jobs",
        )
        notes = [key for key in scheduler.recall() if not key.startswith(_LASTING_NOTES)]
        require(not notes, f"notes have outlived their jobs: {notes}")
        require(not (manager.templates or manager.index.by_gang), "the manager keeps jobs")


def _undrain(manager, ranks):
    manager.targets.undrain(ranks)
    manager.targets_changed()


def _let_go(manager):
    for job in [job for job in manager.index.jobs.values() if job.record.held]:
        manager.hold(job, False)


def _racks(nodes):
    """Two racks, of nodes whose memory is known."""
    racks = {f"rack{first}": BitMap(range(first, nodes, 2)) for first in range(2)}
    return Topology([(BitMap(range(nodes)), Layout(memory=4096))], [Level("rack", racks)])


def _machine(nodes, joined=0):
    """Every node has four cores, and the first half have two GPUs. It may have grown to `joined`."""
    last = max(nodes, joined) - 1
    lite = [
        {"rank": f"0-{nodes // 2 - 1}", "children": {"core": "0-3", "gpu": "0-1"}},
        {"rank": f"{nodes // 2}-{last}", "children": {"core": "0-3"}},
    ]
    return parse_resource_set({"version": 1, "execution": {"R_lite": lite, "nodelist": [f"n[0-{last}]"]}})

"""A job manager for tests of the core. It keeps its own books, in plain sets, and checks every decision."""

from collections import Counter
from copy import deepcopy
from math import inf

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core import Annotator, Core, Settings, explain_wait, finish
from fluxsched.core import decisions as d
from fluxsched.core import events as e
from fluxsched.formats.idset import bits, format_idset, format_mask, parse_idset
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.resource_set import parse_resource_set
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.formats.shape import parse_shape
from fluxsched.formats.topology import Level, Topology

START = 1_000_000.0


def resource_set(*groups, properties=None, expiration=0, scheduling=None):
    """R for groups of (ranks, cores) or (ranks, cores, gpus). Rank N is the host nN."""
    lite = [
        {"rank": group[0], "children": dict(zip(("core", "gpu"), group[1:], strict=False))}
        for group in groups
    ]
    ranks = format_idset(BitMap.union(BitMap(), *(parse_idset(group[0]) for group in groups)))
    execution = {
        "R_lite": lite,
        "nodelist": [f"n[{ranks}]"],
        "expiration": expiration,
        "properties": properties or {},
    }
    return {"version": 1, "execution": execution} | ({"scheduling": scheduling} if scheduling else {})


def tree(ranks, topo):
    return {"writer": "TreePool", "children": [{"ranks": ranks, "topo": topo}]}


def machine(*groups, levels=None, layouts=None, **keys):
    resources = parse_resource_set(resource_set(*groups, **keys))
    key = read_scheduling(resources)
    topology = key.topology if key else Topology()
    for level, members in (levels or {}).items():
        topology.levels.append(
            Level(level, {f"{level}{n}": parse_idset(each) for n, each in enumerate(members)})
        )
    topology.layouts += [(parse_idset(ranks), layout) for ranks, layout in layouts or ()]
    return e.Inventory.of(resources, None, topology)


def nodes(count):
    return f"node={count}{{x}}/slot/core"


def jobspec(shape, duration=3600, **system):
    system = {key.replace("_", "-"): value for key, value in system.items()}
    resources = parse_shape(shape) if isinstance(shape, str) else shape
    return {
        "version": 1,
        "resources": resources,
        "tasks": [],
        "attributes": {"system": {"duration": duration} | system},
    }


class Job:
    def __init__(self, submit):
        self.id, self.submit, self.state = submit.id, submit, "waiting"
        self.note = self.reason = ""
        self.start = self.expiration = self.estimate = None
        self.entries, self.units, self.memory, self.orders = [], set(), {}, []
        self.stopped = False

    @property
    def ranks(self):
        return sorted({rank for rank, _, _ in self.units})

    def ids(self, kind):
        return sorted(number for _, each, number in self.units if each == kind)

    @property
    def lite(self):
        return [
            (format_idset(each.ranks), format_mask(each.cores), format_mask(each.gpus))
            for each in self.entries
        ]

    @property
    def told(self):
        return [type(order).__name__ for order in self.orders]

    def __repr__(self):
        return f"<job {self.id} {self.state} {self.lite or self.note}>"


class World:
    def __init__(self, inventory, confirms=True, **settings):
        self.inventory, self.settings, self.confirms = inventory, Settings(**settings), confirms
        self.now, self.jobs, self.notes = START, {}, {}
        self.up = set(inventory.up)
        self.batches = []  # the jobs that each `decide` granted
        self.twin = None
        self.core = Core(self.settings, inventory)
        self.tell(e.Recall({}))

    def having(self, state):
        return [job for job in self.jobs.values() if job.state == state]

    def tell(self, *events):
        for event in events:
            self.core.apply(event, self.now)
            if self.twin:
                self.twin.apply(event, self.now)
        self.settle()

    def settle(self):
        for _ in range(500):
            decisions = self.core.decide(self.now)
            if self.twin:
                assert self.twin.decide(self.now) == decisions, (
                    "a core restored from a snapshot decides otherwise"
                )
                assert self.twin._budget.steps == self.core._budget.steps, "its turns would end elsewhere"
            self.batches.append([self.jobs[each.id] for each in decisions if isinstance(each, d.Grant)])
            answers = [answer for decision in decisions if (answer := self._carry_out(decision))]
            self.core.check(caches=True)
            if answers:
                return self.tell(*answers)
            if self.core.wake_at > self.now:
                return None
        raise AssertionError("the core never finishes deciding")

    def _carry_out(self, decision):
        if isinstance(decision, d.Remember):
            self.notes[decision.key] = decision.value
            self.notes = {key: value for key, value in self.notes.items() if value is not None}
            return None
        job = self.jobs[decision.id]
        if isinstance(decision, d.Grant | d.Deny | d.Cancelled):
            assert job.state == "waiting", f"a second final reply to {job}"
            job.state = {d.Grant: "running", d.Deny: "denied", d.Cancelled: "cancelled"}[type(decision)]
            job.note = getattr(decision, "note", "")
            return self._check_grant(job, decision) if isinstance(decision, d.Grant) else None
        assert job.state == "running", f"{decision} for {job}"
        job.orders.append(decision)
        if isinstance(decision, d.Stop):
            assert f"pause/{job.id}" in self.notes, "a pause was signalled before it was stored"
        if isinstance(decision, d.Continue) and f"leave/{job.id}" not in self.notes:
            others = [other for other in self.having("running") if other is not job and not other.stopped]
            assert not any(job.units & other.units for other in others)
        if isinstance(decision, d.Stop | d.Continue):
            job.stopped = isinstance(decision, d.Stop)
            return e.Signalled(job.id, job.stopped, True) if self.confirms else None
        return None

    def _check_grant(self, job, grant):
        job.start, job.expiration = grant.start, grant.expiration
        job.entries = self.core.cluster.entries(grant.placement)
        job.memory = {rank: share.memory for rank, share in grant.placement.shares.items()}
        job.units = {
            (rank, kind, number)
            for entry in job.entries
            for rank in entry.ranks
            for kind, mask in (("core", entry.cores), ("gpu", entry.gpus))
            for number in bits(mask)
        }
        assert job.units and set(job.ranks) <= self.up, f"{job} is on a target that is down"
        others = [other for other in self.having("running") if other is not job]
        for other in others:
            clash = {unit for unit in job.units & other.units if not (other.stopped and unit[1] == "core")}
            assert not clash, f"{job} overlaps {other}"
        holders = Counter(unit for other in others for unit in other.units & job.units)
        assert all(count == 1 for count in holders.values()), "a lent core was lent again"
        for rank, amount in job.memory.items():
            used = amount + sum(other.memory.get(rank, 0) for other in others)
            assert used <= self.core.cluster.type_of[rank].memory, (
                f"node {rank} has too little memory for {job}"
            )

    def offer(self, shape, duration=3600, priority=16, user=1000, **system):
        """A job that the core has not been told of yet."""
        ask = parse_jobspec(jobspec(shape, duration, **system))
        job = Job(e.Submit(len(self.jobs) + 1, ask, user, priority, self.now))
        self.jobs[job.id] = job
        return job

    def submit(self, *args, **keys):
        job = self.offer(*args, **keys)
        self.tell(job.submit)
        return job

    def run(self, *args, **keys):
        job = self.submit(*args, **keys)
        assert job.state == "running", job
        return job

    def free(self, *jobs):
        for job in jobs:
            job.state = "done"
        self.tell(*(e.Free(job.id) for job in jobs))

    def free_part(self, job, ranks):
        ranks = BitMap(ranks)
        job.units = {unit for unit in job.units if unit[0] not in ranks}
        job.memory = {rank: amount for rank, amount in job.memory.items() if rank not in ranks}
        job.entries = [type(each)(each.ranks - ranks, each.cores, each.gpus) for each in job.entries]
        job.state = job.state if job.units else "done"
        self.tell(e.Free(job.id, ranks))

    def cancel(self, job):
        self.tell(e.Cancel(job.id))

    def update(self, up="", down="", shrink="", **more):
        up, down, shrink = map(parse_idset, (up, down, shrink))
        self.up = (self.up | set(up & self.core.cluster.present)) - set(down | shrink)
        self.tell(e.Update(up, down, shrink, **more))

    def advance(self, seconds):
        end = self.now + seconds
        while self.core.wake_at <= end:
            self.now = max(self.now, self.core.wake_at)
            self.settle()
        self.now = end

    def next_end(self):
        """Run to the next time limit and free the jobs that reach it. Returns whether there was one."""
        end = min((job.expiration for job in self.having("running") if job.expiration), default=inf)
        if end == inf:
            return False
        while self.core.wake_at < end:
            self.advance(self.core.wake_at - self.now)
            end = min(job.expiration for job in self.having("running") if job.expiration)
        self.now = max(self.now, end)
        self.free(*(job for job in self.having("running") if 0 < job.expiration <= self.now))
        return True

    def restart(self):
        shrunk, self.twin = self.core.cluster.shrunk, None
        self.core = Core(self.settings, self.core.cluster.inventory())
        self.core.apply(e.Update(shrink=shrunk), self.now)
        for job in self.having("running"):
            old = job.submit
            restore = e.Restore(
                job.id, old.ask, old.user, old.priority, old.submitted, job.entries, job.start, job.expiration
            )
            self.core.apply(restore, self.now)
        self.tell(e.Recall(dict(self.notes)), *(job.submit for job in self.having("waiting")))

    def split(self):
        """From here on, a second core that was made from a snapshot must decide alike."""
        snapshot = self.core.snapshot()
        self.twin = Core.from_snapshot(replace(snapshot, tenures=deepcopy(snapshot.tenures)))  # as if stored
        self.settle()

    def annotate(self):
        annotator = Annotator(self.core)
        notes = [
            note for work in (annotator.front(self.now), annotator.rest()) for some in work for note in some
        ]
        return self.take(notes)

    def take(self, notes):
        for note in notes:
            job = self.jobs[note.id]
            assert job.state == "waiting"
            job.reason = note.reason or job.reason
            job.estimate = note.estimate if note.new_estimate else job.estimate
        return notes

    def why(self, job):
        return finish(explain_wait(self.core, self.core.waiting.get(job.id), self.now))

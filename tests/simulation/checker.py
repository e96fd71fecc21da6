"""The referee. It keeps its own books in plain sets, from the messages and the job records."""

import json
from collections import Counter, defaultdict
from math import inf

from fluxsched.core import Continue, Evict, Grant, Hibernate
from fluxsched.protocol.message import REQUEST

ENDED = ("done", "cancelled", "denied")
_ANNOTATE = 1


class Violation(AssertionError):
    pass


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


def ids(idset):
    spans = (span.split("-") for span in idset.split(",") if span)
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def units(granted):
    return [
        (rank, kind, number)
        for entry in granted.execution.R_lite
        for rank in ids(entry.rank)
        for kind, numbers in (("core", entry.children.core), ("gpu", entry.children.gpu))
        for number in ids(numbers)
    ]


class Holdings:
    """Nothing is given twice, and what a client has heard is never taken back."""

    def __init__(self, site):
        self.site = site
        self.promised = {}  # each active job's state and R, as its client last heard
        self.gangs = {}  # each job's gang and its minimum, as last asked for
        self.evicted = set()  # a paused job is let go on, so that it can act on the signal that ends it
        self._forget()

    def _forget(self):
        self.held, self.holders = {}, defaultdict(set)
        self.stopped, self.once_stopped = set(), set()

    def changed(self, record):
        job, (granted, mine) = record.id, self.held.get(record.id, (None, ()))
        if granted is not record.R:
            self._count(record, mine, -1)
            self.held.pop(job, None)
            self.stopped.discard(job)
            if granted:
                self.once_stopped.discard(job)
            if record.R is None:
                return
            self.held[job] = _, mine = record.R, units(record.R)
            self._count(record, mine, 1)
        elif job not in self.stopped:
            if record.state == "paused":
                self.stopped.add(job)
                self.once_stopped.add(job)
            return
        (self.stopped.add if record.state == "paused" else self.stopped.discard)(job)
        if record.state == "paused":
            self.once_stopped.add(job)
        for unit in mine:
            if len(holders := self.holders[unit]) > 1:
                active = holders - self.stopped - (self.evicted & self.once_stopped)
                shared = len(active) < 2 if unit[1] == "core" else sum(map(self.site.gpu_share, holders)) <= 1
                require(shared, f"{unit} is given to jobs {sorted(holders)}")

    def _count(self, record, mine, sign):
        for unit in mine:
            (self.holders[unit].add if sign > 0 else self.holders[unit].remove)(record.id)

    def told(self, record):
        if record.state in ENDED:
            self.promised.pop(record.id, None)
            self.evicted.discard(record.id)
        else:
            self.promised[record.id] = record.state, record.R and record.R.execution.R_lite

    def restarted(self, records):
        found = {each.id: (each.state, each.R and each.R.execution.R_lite) for each in records}
        require(found == self.promised, f"a restart changed jobs {_differing(found, self.promised)}")
        self._forget()
        self.once_stopped = set(self.evicted)
        for record in records:
            self.changed(record)


def _woken_to_end(decisions):
    woken = {each.id for each in decisions if isinstance(each, Continue)}
    return woken & {each.id for each in decisions if isinstance(each, Evict | Hibernate)}


def _differing(first, second):
    return sorted(job for job in first | second if first.get(job) != second.get(job))


class Exchange:
    """On one link: each alloc has one verdict, and each grant keeps to what the scheduler was told."""

    def __init__(self, holdings, reservations):
        self.holdings, self.reservations = holdings, reservations
        self.open = {}  # allocs without a verdict, and their users
        self.up, self.holding = set(), set()

    def delivered(self, messages):
        for message in messages:
            if message.type == REQUEST and message.topic == "sched.alloc":
                alloc = json.loads(message.payload)
                require(alloc["id"] not in self.open, f"job {alloc['id']} is asked for twice")
                self.open[alloc["id"]] = alloc["userid"]
                system = alloc["jobspec"]["attributes"]["system"]
                self.holdings.site.asked(alloc["id"], alloc["userid"], system)
                gang = system["sched"].get("gang")
                self.holdings.gangs[alloc["id"]] = gang and (alloc["userid"], gang["name"], gang["min"])
            elif message.topic == "job-manager.sched-hello" and not message.aux:
                self.holding.add(json.loads(message.payload)["id"])
            elif message.topic == "sched.free":
                self.holding.discard(json.loads(message.payload)["id"])
            elif message.topic == "resource.acquire":
                news = json.loads(message.payload)
                self.up |= ids(news.get("up", ""))
                self.up -= ids(news.get("down", "")) | ids(news.get("shrink", ""))

    def decided(self, decisions, core):
        for at, decision in enumerate(decisions):
            if isinstance(decision, Evict | Hibernate):
                self.holdings.evicted.add(decision.id)
            elif isinstance(decision, Grant):
                self._check_grant(decision, set(decision.placement.ranks))
                self.holdings.site.check_grant(decision, core, _woken_to_end(decisions[at:]))
        self._check_gangs([each.id for each in decisions if isinstance(each, Grant)])

    def _check_gangs(self, granted):
        gang_of = self.holdings.gangs.get
        for gang, count in Counter(filter(None, map(gang_of, granted))).items():
            require(
                count >= gang[2] or gang in map(gang_of, self.holding), f"gang {gang} starts with {count}"
            )
        self.holding.update(granted)

    def _check_grant(self, grant, ranks):
        require(ranks <= self.up, f"job {grant.id} is granted nodes that are down")
        for each in self.reservations.values():
            meets = each.start < (grant.expiration or inf) and grant.start < each.end
            if meets and self.open[grant.id] not in each.users:
                require(not ranks & set(each.ranks), f"job {grant.id} runs into reservation {each.name}")

    def sent(self, messages):
        for message in messages:
            if message.topic == "sched.alloc":
                verdict = json.loads(message.payload)
                require(verdict["id"] in self.open, f"job {verdict['id']} is answered but not asked for")
                if verdict["type"] != _ANNOTATE:
                    del self.open[verdict["id"]]

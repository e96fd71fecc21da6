"""A shadow's record as a trace: what the site's scheduler was asked, when, and on which nodes."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import product
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core import Inventory, Settings, events, union
from fluxsched.fluxion.survey import ActiveJob, JobEvent
from fluxsched.formats.constraint import parse_constraint
from fluxsched.formats.errors import FormatError, counted, quoted
from fluxsched.formats.idset import parse_idset
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.request import Ask
from fluxsched.formats.resource_set import R, parse_resource_set, read_entries
from fluxsched.replay.machines import inventory_of
from fluxsched.replay.trace import MAX_PRIORITY, UNFINISHED, Job, Recorded, Reprioritize, StopQueues, Trace
from fluxsched.shadow import entries

_INSTANT = 1e-6
_LOOK_BACK = 5.0  # seconds; a shadow looks at housekeeping every second
_TIME = attrgetter("time")
_NO_NODES = BitMap()


class _Life(Struct, gc=False):
    submit: float
    user: int
    nested: bool
    jobspec: bytes  # a tenth of its size as objects
    priorities: list[entries.Priority] = []
    estimate: float | None = None
    alloc: entries.Alloc | None = None
    end: float | None = None
    denied: bool = False
    housekeeping: list[entries.Housekeeping] = []


def read_record(lines: Iterable[str], own_machine: bool) -> Trace:
    reader = _Reader()
    for entry in entries.read_entries(lines):
        reader.take(entry)
    return reader.finish(own_machine)


class _Reader:
    def __init__(self) -> None:
        self.trace = Trace("shadow's record", settings=Settings("fcfs"))  # as Flux's schedulers have it
        self.lives: dict[int, _Life] = {}
        self.allocs: list[entries.Alloc] = []
        self.machines: list[R] = []
        self.tables: list[dict[str, Any]] = []
        self.down: list[tuple[float, int | None, BitMap]] = []  # in a job's housekeeping, or else by Flux
        self.stops: list[tuple[float, frozenset[str] | str]] = []  # the stopped queues, or one that is not
        self.began = self.ended = 0.0
        self.watches = 0

    def take(self, entry: entries.Entry) -> None:
        self.ended = max(self.ended, entry.time)
        match entry:
            case entries.Submit():
                jobspec = msgspec.json.encode(entry.jobspec)
                self.lives.setdefault(entry.id, _Life(entry.time, entry.user, entry.nested, jobspec))
            case entries.JobEntry():
                if life := self.lives.get(entry.id):
                    _follow(life, entry)
            case entries.Shadow():
                self.began = self.began or entry.time
            case entries.Watch():
                self.watches += 1
            case entries.Machine():
                self.machines.append(entry.resources)
            case entries.Configuration():
                self.tables.append(entry.tables)
            case entries.Nodes():
                self.down.append((entry.time, None, parse_idset(entry.down)))
            case entries.Queues():
                self.stops.append((entry.time, frozenset(entry.stopped)))

    def finish(self, own_machine: bool) -> Trace:
        trace = self.trace
        if not self.machines:
            raise FormatError("the shadow was stopped before it had seen the machine")
        inventory = trace.inventory = inventory_of(parse_resource_set(self.machines[-1]), trace.notes)
        recorded = trace.recorded = Recorded(inventory, self.tables[-1] if self.tables else {})
        self.allocs = sorted((life.alloc for life in self.lives.values() if life.alloc), key=_TIME)
        for job_id, life in self.lives.items():
            self._add(job_id, life, recorded, own_machine)
        self._add_stops()
        if own_machine:
            self._add_outages(inventory)
        for what, seen in (("machine", self.machines), ("configuration", self.tables)):
            if len(seen) > 1:
                trace.notes.append(f"The {what} changed during the record, and the last one is used.")
        if self.watches > 1:
            trace.notes.append(
                f"The shadow was away {counted(self.watches - 1, 'time')}. It caught up on the jobs and "
                "drains that Flux still knew, but not on estimates, stopped queues or housekeeping."
            )
        return trace

    def _add(self, job_id: int, life: _Life, recorded: Recorded, own_machine: bool) -> None:
        trace, alloc = self.trace, life.alloc
        eligible = next(
            (each.time for each in life.priorities if each.priority), alloc.time if alloc else None
        )
        if life.denied or eligible is None:
            trace.skipped["denied by the site's scheduler" if life.denied else "never left a hold"] += 1
            return
        try:
            ask = replace(parse_jobspec(life.jobspec), nested=life.nested)
        except FormatError as fault:
            trace.skipped["a jobspec that fluxsched does not take"] += 1
            recorded.unreadable.append((job_id, str(fault)))
            return
        # What was running comes first, then the nodes' state, and then what was waiting.
        job = Job(job_id, max(eligible, self.began + 2 * _INSTANT), 0.0, ask, life.user, queued=life.submit)
        end = self._add_housekeeping(job_id, life) or life.end or self.ended
        if alloc and alloc.time < job.submit <= self.began + 2 * _INSTANT:
            job.ask = _running_on(ask, alloc, self.began, own_machine)
            job.submit, job.priority, job.leaves = self.began, MAX_PRIORITY, end
            trace.skipped["already running when the record began (it holds its nodes, uncounted)"] += 1
        else:
            self._add_priorities(job, life.priorities)
            if alloc:
                job.started, recorded.held[job_id] = alloc.time, alloc.resources
                trace.remarks[UNFINISHED] += life.end is None
                recorded.estimate_errors += [alloc.time - life.estimate] if life.estimate else []
            else:
                job.leaves = end
                trace.skipped["never started (it is in line until it was cancelled, uncounted)"] += 1
        job.run = max(end - (job.started or job.submit), _INSTANT)
        if job.leaves is not None and job.ask.duration and not alloc:
            job.run = min(job.run, job.ask.duration)
        if job.leaves is None or job.leaves > job.submit:
            trace.jobs.append(job)

    def _add_priorities(self, job: Job, priorities: list[entries.Priority]) -> None:
        earlier = [each.priority for each in priorities if each.time <= job.submit]
        job.priority = earlier[-1] if earlier else job.priority
        changes = [(each.time, each.priority) for each in priorities[len(earlier) :]]
        if not job.priority:  # it was held when the record began
            changes.insert(0, (job.submit, 0))
        self.trace.events += [(time, Reprioritize(job, priority)) for time, priority in changes]

    def _add_housekeeping(self, job_id: int, life: _Life) -> float | None:
        """When the first of its nodes came back. The others are down until they do."""
        if len(life.housekeeping) < 2:
            return self.ended if life.housekeeping else None
        self.down += [(each.time, job_id, parse_idset(each.ranks)) for each in life.housekeeping[1:]]
        # A shadow sees that only at its next look, but a job that starts on the same cores proves it.
        seen, held = life.housekeeping[1].time, read_entries(life.alloc.resources if life.alloc else [])
        first = bisect_right(self.allocs, max(seen - _LOOK_BACK, life.end or 0), key=_TIME)
        for alloc in self.allocs[first : bisect_right(self.allocs, seen, key=_TIME)]:
            pairs = product(held, read_entries(alloc.resources))
            if any(old.cores & new.cores and old.ranks.intersect(new.ranks) for old, new in pairs):
                return alloc.time
        return seen

    def _add_stops(self) -> None:
        """A shadow sees a queue start again only at its next look, but a job that starts proves it."""
        self.stops += [(job.started, job.ask.queue) for job in self.trace.jobs if job.started]
        self.stops.append((self.ended, frozenset()))  # for a policy that takes longer
        stopped = frozenset[str]()
        for time, seen in sorted(self.stops, key=lambda change: change[0]):
            if (names := stopped - {seen} if isinstance(seen, str) else seen) != stopped:
                self.trace.events.append((time, StopQueues(names)))
                stopped = names

    def _add_outages(self, inventory: Inventory) -> None:
        ranks, before = union(entry.ranks for entry in inventory.entries), _NO_NODES
        causes: dict[int | None, BitMap] = {}
        for time, cause, down in sorted(self.down, key=lambda change: change[0]):
            causes = {each: nodes for each, nodes in (causes | {cause: down}).items() if nodes}
            now = union(causes.values()) & ranks
            self.trace.events.append((max(time, self.began + _INSTANT), events.Update(before - now, now)))
            before = now
        self.trace.events.append((self.ended + _INSTANT, events.Update(up=ranks)))


def _follow(life: _Life, entry: entries.JobEntry) -> None:
    match entry:
        case entries.Update():
            life.jobspec = _updated(life.jobspec, entry.changes)
        case entries.Priority() if not life.alloc:
            life.priorities.append(entry)
        case entries.Estimate():
            life.estimate = life.estimate or entry.start
        case entries.Alloc():
            life.alloc = entry
        case entries.Raise() if life.end is None and (not life.alloc or entry.kind == entries.PURGED):
            life.end, life.denied = entry.time, entry.kind == "alloc"
        case entries.Free():
            life.end = entry.time
        case entries.Housekeeping():
            life.housekeeping.append(entry)


def _updated(jobspec: bytes, changes: dict[str, Any]) -> bytes:
    try:
        return bytes(ActiveJob(0, [JobEvent("jobspec-update", 0, changes)], Raw(jobspec)).current_jobspec())
    except (LookupError, ValueError, TypeError, AttributeError):
        raise FormatError(f"the update {quoted(changes)} does not fit its job's jobspec") from None


def _running_on(ask: Ask, alloc: entries.Alloc, began: float, own_machine: bool) -> Ask:
    """The rest of a job that had started before the record began, on the nodes that it had."""
    request = ask.request
    if own_machine and alloc.resources:
        request = replace(request, constraint=parse_constraint({"ranks": [e.rank for e in alloc.resources]}))
    left = ask.duration and max(ask.duration - (began - alloc.time), 1.0)
    return replace(ask, request=request, duration=left, gang=None, preemption=None, preempts=False)

"""The jobs that the core knows, and the steps that move a job between waiting and holding resources."""

from collections.abc import Iterator
from itertools import chain
from math import inf

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.matching.shape import NO_SCOPE, JobShape, Shapes, ShapeScope
from fluxsched.core.model.decisions import Decision, Deny, Grant, Remember
from fluxsched.core.model.orders import QueuedJob, QueueOrder, load_order
from fluxsched.core.model.placement import NOTHING, Placement
from fluxsched.core.model.settings import Settings
from fluxsched.core.model.unit_count import UNCOUNTED, WHOLE_NODE, UnitCount
from fluxsched.core.pending.job_class import FOREVER, QueueEntry
from fluxsched.core.policies.planner import Planner
from fluxsched.core.policies.swift import Swift
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.timeline.timeline import Timeline
from fluxsched.formats.request import Ask, Request

_SHARDS = 251
_NO_ASK = Ask(Request(()))


class PendingJob(QueueEntry, gc=False):
    """A job that waits."""

    ask: Ask = _NO_ASK
    user: int = 0
    told_reason: str | None = None
    told_estimate: float | None = None


class RunningJob(Struct, array_like=True, gc=False):
    """A job that holds resources."""

    id: int
    ask: Ask | None
    user: int
    priority: int
    submitted: float
    placement: Placement
    start: float
    expiration: float
    ending: bool = False  # it has freed some of its nodes
    gone_by: float = 0.0  # until when the rest of them is expected


class JobTable:
    """Jobs by id, in shards: one dict of a million would stall the loop each time that it grew."""

    def __init__(self) -> None:
        self._shards: list[dict[int, PendingJob]] = [{} for _ in range(_SHARDS)]
        self.size = 0

    def get(self, job: int) -> PendingJob | None:
        return self._shards[job % _SHARDS].get(job)

    def add(self, job: PendingJob) -> None:
        self._shards[job.id % _SHARDS][job.id] = job
        self.size += 1

    def drop(self, job: PendingJob) -> None:
        del self._shards[job.id % _SHARDS][job.id]
        self.size -= 1

    def __iter__(self) -> Iterator[PendingJob]:
        return chain.from_iterable(list(shard.values()) for shard in self._shards)


def public_fields(job: PendingJob | RunningJob, ask: Ask, shape: JobShape) -> QueuedJob:
    size, only = shape.size, shape.only
    nodes = size.whole or (only.count if only and only.per_node == 1 < only.count else 0)
    return QueuedJob(
        job.id,
        job.user,
        job.priority,
        job.submitted,
        ask.duration or inf,
        nodes,
        size.cores,
        size.gpus,
        ask.queue,
    )


class SchedulerState:
    def __init__(self, settings: Settings, cluster: Cluster, swift: Swift | None = None) -> None:
        self.settings = settings
        self.cluster = cluster
        self.timeline = Timeline(cluster)
        self.planner = Planner(self.timeline, settings)
        self.shapes = Shapes(cluster, settings.search_steps)
        self.waiting = JobTable()
        self.running: dict[int, RunningJob] = {}
        self.borrowed: dict[int, dict[int, Placement]] = {}  # by borrower, then lender
        self.noted_memory: set[int] = set()
        self.annotated: set[int] = set()  # granted jobs whose annotations are still to be cleared
        self.out: list[Decision] = []
        self.now = 0.0
        self.swift = (swift or Swift()) if settings.policy == "swift" else None
        self.order: QueueOrder | None = load_order(settings.order) if settings.order else self.swift

    def scope(self, user: int) -> ShapeScope:
        return ShapeScope(user) if user in self.timeline.calendar.users else NO_SCOPE

    def shape(self, job: PendingJob) -> JobShape:
        """The job's own shape, true to the machine as it is now."""
        return self.shapes.get(job.ask.request, self.scope(job.user))

    def allowed_now(self, entry: QueueEntry) -> BitMap:
        nodes = entry.shape.eligible & self.cluster.up
        return self.timeline.calendar.allow(
            nodes, self.now, self.now + entry.duration, entry.shape.reserved_for
        )

    def rank_of(self, job: PendingJob, shape: JobShape) -> float:
        """A job's place under the queue order; it only reads. An order that fails puts the job last."""
        assert self.order
        try:
            rank = float(self.order(public_fields(job, job.ask, shape)))
        except Exception:
            return inf
        return rank if rank == rank else inf

    def rank(self, job: PendingJob, shape: JobShape) -> None:
        job.rank = self.rank_of(job, shape)
        if self.swift:
            job.overdue_at = job.submitted + self.swift.age_limit(public_fields(job, job.ask, shape))

    def deny(self, job: PendingJob, note: str) -> None:
        self.waiting.drop(job)
        self.out.append(Deny(job.id, note))

    def grant(
        self, job: PendingJob, placement: Placement, in_order: bool, lent: dict[int, Placement] | None = None
    ) -> RunningJob:
        """`lent` is what paused jobs offer; the part that this job uses is taken out of it."""
        now, limit, lifetime = self.now, job.ask.duration, self.cluster.expiration
        expiration = now + limit if limit else 0.0
        if lifetime and not 0 < expiration < lifetime:
            expiration = lifetime if lifetime > now else expiration or now + 1
        running_job = RunningJob(
            job.id, job.ask, job.user, job.priority, job.submitted, placement, now, expiration
        )
        self.waiting.drop(job)
        self.running[job.id] = running_job
        if placement.shares and self.cluster.counts_memory:
            self._note_memory(running_job)
        if job.told_reason is not None:
            self.annotated.add(job.id)
        self.out.append(Grant(job.id, placement, now, expiration))
        # Jobs without a limit end together, but for those backfilled past a head that waits for them.
        end = FOREVER if in_order and not limit else now + job.duration
        if lent:
            self._borrow(running_job, lent)
            self.planner.rebook(job.id, end, self.booked(running_job))
        else:
            self.planner.hold(job.id, end, placement, job.shape.unit_count)
        return running_job

    def _borrow(self, running_job: RunningJob, lent: dict[int, Placement]) -> None:
        rest = running_job.placement
        for lender, offer in lent.items():
            if loan := self.cluster.common(rest, offer):
                self.borrowed.setdefault(running_job.id, {})[lender] = loan
                lent[lender], rest = self.cluster.minus(offer, loan), self.cluster.minus(rest, loan)

    def _note_memory(self, running_job: RunningJob) -> None:
        """R has no place for memory. Where a restart could not work it out from the cores, it is stored."""
        assert running_job.ask
        shares = running_job.placement.shares
        if any(share[2] != self.memory_for(running_job.ask, share[0]) for share in shares.values()):
            self.noted_memory.add(running_job.id)
            self.out.append(
                Remember(f"memory/{running_job.id}", [[rank, share[2]] for rank, share in shares.items()])
            )

    def memory_for(self, ask: Ask, cores: int) -> int:
        size = self.shapes.get(ask.request).size
        return size.memory * cores.bit_count() // size.cores if size.cores and not size.whole else 0

    def booked(self, running_job: RunningJob) -> Placement:
        """What a job has from the free index. Lent cores stay in their lender's name."""
        loans = self.borrowed.get(running_job.id)
        return (
            self.cluster.minus(running_job.placement, self.cluster.join(loans.values()))
            if loans
            else running_job.placement
        )

    def lent(self, lender: int) -> Placement:
        return self.cluster.join(loans.get(lender, NOTHING) for loans in self.borrowed.values())

    def unit_count(self, holder: int, booked: Placement) -> UnitCount:
        """For a job that is put back into the state: its shape's price, if it still holds just that."""
        running_job = self.running.get(holder)
        if running_job is None or running_job.ask is None:
            return UNCOUNTED
        shape = self.shapes.get(running_job.ask.request)
        if shape.unit_count[0] is WHOLE_NODE:
            return UNCOUNTED  # the timeline counts whole nodes by itself
        size = shape.size
        same = self.cluster.totals(booked)[1:] == (size.cores, size.gpus)
        return (
            shape.unit_count
            if same and (not size.memory or self.cluster.memory(booked) == size.memory)
            else UNCOUNTED
        )

    def planned_end(self, running_job: RunningJob) -> float:
        lifetime = self.cluster.expiration
        unlimited = not running_job.expiration or (
            running_job.expiration == lifetime and not (running_job.ask and running_job.ask.duration)
        )
        return FOREVER if unlimited else running_job.expiration

    def rebook(self, running_job: RunningJob, end: float | None = None) -> None:
        if end is None:
            allocation = self.timeline.allocations.get(running_job.id)
            end = allocation[0] if allocation else self.planned_end(running_job)
        self.planner.rebook(running_job.id, end, self.booked(running_job))

    def shrink_to(self, running_job: RunningJob, kept: Placement) -> None:
        """Take back all but `kept`. Borrowed cores return to the lender; lent ones stay with the borrower."""
        running_job.placement = kept
        ranks = kept.ranks
        borrowers = []
        for borrower, loans in list(self.borrowed.items()):
            for lender, loan in list(loans.items()):
                if running_job.id not in (borrower, lender):
                    continue
                loans[lender] = loan.on(ranks)
                if not loans[lender]:
                    del loans[lender]
                if lender == running_job.id:
                    borrowers.append(borrower)
            if not loans:
                del self.borrowed[borrower]
        self.rebook(running_job)
        for borrower in borrowers:
            self.rebook(self.running[borrower])

    def end(self, running_job: RunningJob) -> None:
        if self.borrowed or running_job.id not in self.timeline.allocations:
            self.shrink_to(running_job, NOTHING)
        else:
            self.planner.release(running_job.id)
        del self.running[running_job.id]
        if running_job.id in self.noted_memory:
            self.noted_memory.remove(running_job.id)
            self.out.append(Remember(f"memory/{running_job.id}", None))
        if self.swift and running_job.ask:
            fields = public_fields(running_job, running_job.ask, self.shapes.get(running_job.ask.request))
            self.swift.observe(fields, self.now - running_job.start)

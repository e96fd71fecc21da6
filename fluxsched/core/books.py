"""The jobs that the core knows, and the steps that move a job between waiting and holding resources."""

from collections.abc import Iterator
from itertools import chain
from math import inf

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.board import Board
from fluxsched.core.decisions import Decision, Deny, Grant, Remember
from fluxsched.core.lane import FOREVER, Group
from fluxsched.core.machine import Machine
from fluxsched.core.orders import QueuedJob, QueueOrder, load_order
from fluxsched.core.placement import NOTHING, Placement
from fluxsched.core.planner import Planner
from fluxsched.core.prices import NO_PRICE, WHOLE_NODE, Price
from fluxsched.core.settings import Settings
from fluxsched.core.shape import NO_SITING, JobShape, Shapes, Siting
from fluxsched.core.swift import Swift
from fluxsched.formats.request import Ask, Request

_SHARDS = 251
_NO_ASK = Ask(Request(()))


class Job(Group, gc=False):
    """A job that waits."""

    ask: Ask = _NO_ASK
    user: int = 0
    told_reason: str | None = None
    told_estimate: float | None = None


class Holding(Struct, array_like=True, gc=False):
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
        self._shards: list[dict[int, Job]] = [{} for _ in range(_SHARDS)]
        self.size = 0

    def get(self, job: int) -> Job | None:
        return self._shards[job % _SHARDS].get(job)

    def add(self, job: Job) -> None:
        self._shards[job.id % _SHARDS][job.id] = job
        self.size += 1

    def drop(self, job: Job) -> None:
        del self._shards[job.id % _SHARDS][job.id]
        self.size -= 1

    def __iter__(self) -> Iterator[Job]:
        return chain.from_iterable(list(shard.values()) for shard in self._shards)


def public_fields(job: Job | Holding, ask: Ask, shape: JobShape) -> QueuedJob:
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


class Books:
    def __init__(self, settings: Settings, machine: Machine, swift: Swift | None = None) -> None:
        self.settings = settings
        self.machine = machine
        self.board = Board(machine)
        self.planner = Planner(self.board, settings)
        self.shapes = Shapes(machine, settings.search_steps)
        self.waiting = JobTable()
        self.running: dict[int, Holding] = {}
        self.borrowed: dict[int, dict[int, Placement]] = {}  # by borrower, then lender
        self.noted_memory: set[int] = set()
        self.annotated: set[int] = set()  # granted jobs whose annotations are still to be cleared
        self.out: list[Decision] = []
        self.now = 0.0
        self.swift = (swift or Swift()) if settings.policy == "swift" else None
        self.order: QueueOrder | None = load_order(settings.order) if settings.order else self.swift

    def siting(self, user: int) -> Siting:
        return Siting(user) if user in self.board.calendar.guests else NO_SITING

    def shape(self, job: Job) -> JobShape:
        """The job's own shape, true to the machine as it is now."""
        return self.shapes.get(job.ask.request, self.siting(job.user))

    def allowed_now(self, group: Group) -> BitMap:
        nodes = group.shape.eligible & self.machine.up
        return self.board.calendar.allow(nodes, self.now, self.now + group.duration, group.shape.guest)

    def rank_of(self, job: Job, shape: JobShape) -> float:
        """A job's place under the queue order; it only reads. An order that fails puts the job last."""
        assert self.order
        try:
            rank = float(self.order(public_fields(job, job.ask, shape)))
        except Exception:
            return inf
        return rank if rank == rank else inf

    def rank(self, job: Job, shape: JobShape) -> None:
        job.rank = self.rank_of(job, shape)
        if self.swift:
            job.overdue_at = job.submitted + self.swift.age_limit(public_fields(job, job.ask, shape))

    def deny(self, job: Job, note: str) -> None:
        self.waiting.drop(job)
        self.out.append(Deny(job.id, note))

    def grant(
        self, job: Job, placement: Placement, in_order: bool, lent: dict[int, Placement] | None = None
    ) -> Holding:
        """`lent` is what paused jobs offer; the part that this job uses is taken out of it."""
        now, limit, lifetime = self.now, job.ask.duration, self.machine.expiration
        expiration = now + limit if limit else 0.0
        if lifetime and not 0 < expiration < lifetime:
            expiration = lifetime if lifetime > now else expiration or now + 1
        holding = Holding(job.id, job.ask, job.user, job.priority, job.submitted, placement, now, expiration)
        self.waiting.drop(job)
        self.running[job.id] = holding
        if placement.shares and self.machine.counts_memory:
            self._note_memory(holding)
        if job.told_reason is not None:
            self.annotated.add(job.id)
        self.out.append(Grant(job.id, placement, now, expiration))
        # Jobs without a limit end together, but for those backfilled past a head that waits for them.
        end = FOREVER if in_order and not limit else now + job.duration
        if lent:
            self._borrow(holding, lent)
            self.planner.rebook(job.id, end, self.booked(holding))
        else:
            self.planner.hold(job.id, end, placement, job.shape.price)
        return holding

    def _borrow(self, holding: Holding, lent: dict[int, Placement]) -> None:
        rest = holding.placement
        for lender, offer in lent.items():
            if loan := self.machine.common(rest, offer):
                self.borrowed.setdefault(holding.id, {})[lender] = loan
                lent[lender], rest = self.machine.minus(offer, loan), self.machine.minus(rest, loan)

    def _note_memory(self, holding: Holding) -> None:
        """R has no place for memory. Where a restart could not work it out from the cores, it is stored."""
        assert holding.ask
        shares = holding.placement.shares
        if any(share[2] != self.memory_for(holding.ask, share[0]) for share in shares.values()):
            self.noted_memory.add(holding.id)
            self.out.append(
                Remember(f"memory/{holding.id}", [[rank, share[2]] for rank, share in shares.items()])
            )

    def memory_for(self, ask: Ask, cores: int) -> int:
        size = self.shapes.get(ask.request).size
        return size.memory * cores.bit_count() // size.cores if size.cores and not size.whole else 0

    def booked(self, holding: Holding) -> Placement:
        """What a job has from the free index. Lent cores stay in their lender's name."""
        loans = self.borrowed.get(holding.id)
        return (
            self.machine.minus(holding.placement, self.machine.join(loans.values()))
            if loans
            else holding.placement
        )

    def lent(self, lender: int) -> Placement:
        return self.machine.join(loans.get(lender, NOTHING) for loans in self.borrowed.values())

    def price(self, holder: int, booked: Placement) -> Price:
        """For a job that is put back into the books: its shape's price, if it still holds just that."""
        holding = self.running.get(holder)
        if holding is None or holding.ask is None:
            return NO_PRICE
        shape = self.shapes.get(holding.ask.request)
        if shape.price[0] is WHOLE_NODE:
            return NO_PRICE  # the board counts whole nodes by itself
        size = shape.size
        same = self.machine.totals(booked)[1:] == (size.cores, size.gpus)
        return (
            shape.price
            if same and (not size.memory or self.machine.memory(booked) == size.memory)
            else NO_PRICE
        )

    def planned_end(self, holding: Holding) -> float:
        lifetime = self.machine.expiration
        unlimited = not holding.expiration or (
            holding.expiration == lifetime and not (holding.ask and holding.ask.duration)
        )
        return FOREVER if unlimited else holding.expiration

    def rebook(self, holding: Holding, end: float | None = None) -> None:
        if end is None:
            tenure = self.board.tenures.get(holding.id)
            end = tenure[0] if tenure else self.planned_end(holding)
        self.planner.rebook(holding.id, end, self.booked(holding))

    def shrink_to(self, holding: Holding, kept: Placement) -> None:
        """Take back all but `kept`. Borrowed cores return to the lender; lent ones stay with the borrower."""
        holding.placement = kept
        ranks = kept.ranks
        borrowers = []
        for borrower, loans in list(self.borrowed.items()):
            for lender, loan in list(loans.items()):
                if holding.id not in (borrower, lender):
                    continue
                loans[lender] = loan.on(ranks)
                if not loans[lender]:
                    del loans[lender]
                if lender == holding.id:
                    borrowers.append(borrower)
            if not loans:
                del self.borrowed[borrower]
        self.rebook(holding)
        for borrower in borrowers:
            self.rebook(self.running[borrower])

    def end(self, holding: Holding) -> None:
        if self.borrowed or holding.id not in self.board.tenures:
            self.shrink_to(holding, NOTHING)
        else:
            self.planner.release(holding.id)
        del self.running[holding.id]
        if holding.id in self.noted_memory:
            self.noted_memory.remove(holding.id)
            self.out.append(Remember(f"memory/{holding.id}", None))
        if self.swift and holding.ask:
            fields = public_fields(holding, holding.ask, self.shapes.get(holding.ask.request))
            self.swift.observe(fields, self.now - holding.start)

"""All entries that are in line: classes of one shape each, gathered into pools by their nodes."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice
from math import inf
from operator import attrgetter, methodcaller

from pyroaring import BitMap
from sortedcontainers import SortedList

from fluxsched.core.accounts.account import Account
from fluxsched.core.accounts.ledger import Ledger
from fluxsched.core.matching.shape import JobShape, Shape
from fluxsched.core.model.changes import Change, ChangeFeed
from fluxsched.core.model.job_state import PARKED, QUEUED
from fluxsched.core.model.unit_count import UnitsInUse
from fluxsched.core.pending.job_class import JobClass, read_once
from fluxsched.core.pending.pools import Pools
from fluxsched.core.pending.queue_entry import URGENT, QueueEntry, SortKey
from fluxsched.core.pending.shared_class import SharedClass
from fluxsched.core.pending.shared_order import SharedOrder
from fluxsched.core.resources.cluster import Cluster

_PRECEDENCE = attrgetter("precedence")


class Joined(Change):
    key: SortKey
    job_class: JobClass


class Left(Change):
    key: SortKey
    job_class: JobClass
    starts: bool  # it leaves in order to start, in its turn


class Reordered(Change):
    """Shares or gauges have changed which entries of these classes are in line, or their order."""

    classes: list[JobClass]
    accounts: list[Account]
    barred: bool  # some are no longer in line


class PendingJobs:
    def __init__(self, cluster: Cluster, changes: ChangeFeed, ledger: Ledger | None = None) -> None:
        self._cluster, self._changes = cluster, changes
        self.shared = SharedOrder(ledger) if ledger else None
        self.retired: dict[Shape, JobClass] = {}  # of the accounts before these; all aside, and to be refiled
        self.classes: dict[Shape, JobClass] = {}  # empty classes stay until `prune`
        self.pools = Pools(cluster)
        self.size = 0
        self.units_in_use = UnitsInUse()  # of the classes that are in line
        self.next_overdue = inf
        self._aging: SortedList[tuple[float, int, QueueEntry]] = SortedList()

    def class_of(self, entry: QueueEntry) -> JobClass:
        """For an entry that is queued."""
        return (self.retired if self.retired and self._is_retired(entry) else self.classes)[entry.shape]

    def _is_retired(self, entry: QueueEntry) -> bool:
        return (entry.payer and entry.payer.ledger) is not (self.shared and self.shared.ledger)

    def can_run(self, entry: QueueEntry) -> bool:
        """Whether it is queued, and could run on what is up."""
        return entry.state is QUEUED and not self.class_of(entry).aside

    def in_line(self, entry: QueueEntry) -> bool:
        """Whether only the machine and other jobs keep it waiting."""
        return entry.state is QUEUED and not (own := self.class_of(entry)).aside and own.admits(entry)

    def add(self, entry: QueueEntry) -> None:
        entry.move(QUEUED)
        key, shape, shared = entry.key(), entry.shape, self.shared
        job_class = self.classes.get(shape)
        if job_class is None:
            pool = self.pools.get(shape.reach, shape.queue)
            job_class = self.classes[shape] = (
                SharedClass(shape, pool, shared.ledger, shared.branches) if shared else JobClass(shape, pool)
            )
            job_class.aside = self._is_aside(job_class)
        before = job_class.first
        job_class.add(entry.own_key() if shared else key)
        self.size += 1
        if (first := job_class.first) is not before and not job_class.aside:
            self._move_front(job_class, before, first)
            key = first or key
        if entry.overdue_at != inf and entry.tier > URGENT:
            self._aging.add((entry.overdue_at, entry.id, entry))
            self.next_overdue = min(self.next_overdue, entry.overdue_at)
        for on_change in self._changes.listeners[Joined]:
            on_change(Joined(key, job_class))

    def remove(self, entry: QueueEntry, starts: bool = False) -> None:
        entry.move(PARKED)
        key, job_class = entry.key(), self.class_of(entry) if self.retired else self.classes[entry.shape]
        before = job_class.first
        job_class.remove(entry.own_key() if entry.payer else key)
        if self.retired and not job_class.size and self._is_retired(entry):
            del self.retired[entry.shape]
        self.size -= 1
        if job_class.first is not before and not job_class.aside:
            self._move_front(job_class, before, job_class.first)
        if entry.overdue_at != inf and entry.tier > URGENT:
            self._aging.remove((entry.overdue_at, entry.id, entry))
            if entry.overdue_at == self.next_overdue:
                self.next_overdue = self._aging[0][0] if self._aging else inf
        for on_change in self._changes.listeners[Left]:
            on_change(Left(key, job_class, starts))

    def reorder(self, now: float) -> None:
        """Follow the ledger. It is called before anything is decided by the order."""
        if (shared := self.shared) and shared.dirty:
            accounts = list(shared.ledger.changed)
            touched = shared.refresh(now)
            for job_class, before in touched.items():
                if job_class.first is not before and not job_class.aside:
                    self._move_front(job_class, before, job_class.first)
            self._changes.announce(Reordered(list(touched), accounts, shared.newly_barred))

    def retire(self, ledger: Ledger | None) -> None:
        """The accounts are new. No entry is in line until it has been added again, with its new payer."""
        assert not self.retired
        if self.shared:
            self.shared.ledger.demands.clear()
        for job_class in self.classes.values():
            if job_class.first and not job_class.aside:
                self._move_front(job_class, job_class.first, None)
            job_class.aside = job_class.retired = True
        self.retired = {shape: each for shape, each in self.classes.items() if each.size}
        self.classes, self.shared = {}, SharedOrder(ledger) if ledger else None

    def close(self) -> None:
        """For a copy that is done with: break its cycles, which would wait for the garbage collector."""
        for pool in self.pools.all:
            pool.by_size.clear()
        if self.shared:
            self.shared.close()

    def first_overdue(self) -> QueueEntry:
        return self._aging[0][2]

    def _move_front(self, job_class: JobClass, old: SortKey | None, new: SortKey | None) -> None:
        pool = job_class.pool
        fronts = pool.fronts
        first = fronts[0] if fronts else None
        if old:
            del fronts[bisect_left(fronts, old)]
        if new:
            insort(fronts, new)
        if self.pools.several and (not fronts or fronts[0] is not first):
            self.pools.first_changed(pool, first)
        if not (old and new):
            shape = job_class.shape
            sized = (shape.size.whole, shape.size.cores, id(job_class), job_class)
            if new:
                insort(pool.by_size, sized)
                job_class.blocked = False  # no free has woken it meanwhile
            else:
                del pool.by_size[bisect_left(pool.by_size, sized)]
            self.units_in_use.count(shape.unit_count.unit, 1 if new else -1)

    def recheck(self, job_class: JobClass, resolve: bool) -> None:
        """Nodes went up or down; or, with `resolve`, the machine itself changed."""
        shape = job_class.shape
        if job_class.first and not job_class.aside:
            self._move_front(job_class, job_class.first, None)
        if resolve:
            shape.resolve()
            job_class.pool = self.pools.get(shape.reach, shape.queue)
            if self.shared and isinstance(job_class, SharedClass):
                self.shared.reshape(job_class)
        job_class.aside = self._is_aside(job_class)
        if job_class.first and not job_class.aside:
            self._move_front(job_class, None, job_class.first)

    def _is_aside(self, job_class: JobClass) -> bool:
        pool, shape = job_class.pool, job_class.shape
        pool.usable = pool.ranks & self._cluster.up
        return bool(shape.refusal) or shape.stalled(pool.usable)

    def classes_on(self, ranks: BitMap) -> list[JobClass]:
        return [job_class for job_class in self.classes.values() if job_class.pool.ranks.intersect(ranks)]

    def prune(self) -> None:
        """Forget the classes and pools that have no jobs, and order the rest as a snapshot brings them back.

        That keeps the order of the plain jobs' classes, and has the gangs' after them.
        """
        classes = self.classes
        for shape in [shape for shape, each in classes.items() if not each.size]:
            del classes[shape]
        of_gangs = [each for shape, each in classes.items() if type(shape) is not JobShape]
        for each in sorted(of_gangs, key=methodcaller("own_first")):
            classes[each.shape] = classes.pop(each.shape)
        if self.shared:
            self.shared.ledger.demands.clear()
        self.pools = self.pools.keeping({each.pool for each in classes.values()})

    def freeze(self) -> Iterator[SortKey]:
        """The keys of all entries as they are now, whatever happens while they are read."""
        classes = [*self.retired.values(), *self.classes.values()]
        return read_once([block for job_class in classes for block in job_class.freeze()])

    def fronts(self, above: float = -inf) -> list[SortKey]:
        """The first entry of each class in line, if its priority is above the given one. In no order."""
        if above == inf:
            return []
        lines = (pool.fronts for pool in self.pools.all)
        return [key for line in lines for key in line[: bisect_left(line, -above, key=_PRECEDENCE)]]

    def first(self, count: int, queue: str | None = None) -> list[SortKey]:
        """The first entries that are in line, in all queues or in the one named."""
        fronts = [key for pool in self.pools.all if queue in (None, pool.queue) for key in pool.fronts]
        if self.size <= count:
            return sorted([key for front in fronts for key in self.class_of(front.entry)])
        classes = (self.class_of(key.entry) for key in heapq.nsmallest(count, fronts))
        return list(islice(heapq.merge(*classes), count))

    def barred(self, count: int, near: Account | None = None) -> list[QueueEntry]:
        """Some entries that wait for a quota, limit or cap; first those of the account `near`."""
        classes = (each for each in self.classes.values() if isinstance(each, SharedClass))
        return self.shared.barred(classes, near, count) if self.shared else []

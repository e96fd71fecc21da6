"""Starts the entries that the policy admits, looking only at the classes that something has happened to."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from math import inf, nextafter

from pyroaring import BitMap

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import UNBOUNDED, Budget, OutOfSteps
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.settings import Settings
from fluxsched.core.model.unit_count import UNCOUNTED, UnitCount
from fluxsched.core.pending.job_class import URGENT, JobClass, QueueEntry, SortKey, WorkItem
from fluxsched.core.pending.pending_jobs import NodePool, PendingJobs
from fluxsched.core.policies.conservative import Conservative
from fluxsched.core.policies.easy import Easy
from fluxsched.core.policies.policy import Policy
from fluxsched.core.timeline.timeline import Allocation, Timeline

Start = Callable[[QueueEntry, Fit, bool], None]
"""Told of each entry that starts, and whether it is in order or backfilled. It must hold the fit."""

_START_STEPS = 3


class Planner:
    def __init__(self, timeline: Timeline, settings: Settings) -> None:
        self.timeline = timeline
        self.settings = settings
        self.queue = queue = PendingJobs(timeline.cluster)
        if settings.policy == "fcfs":
            self.policy = Policy(timeline, queue)
        elif settings.policy == "conservative":
            self.policy = Conservative(timeline, queue, settings.plan_depth)
        else:
            self.policy = Easy(timeline, queue, only_urgent=settings.policy == "swift")
        self._shortest_first = settings.policy == "sjbf"
        self._plans_all = settings.policy == "conservative"
        self._work: list[WorkItem] = []
        self._held: dict[JobClass, None] = {}  # they fit, but the policy keeps them back
        self.halted = False  # set while an entry starts, to end the run there
        self._aging: list[tuple[float, int, QueueEntry]] = []

    @property
    def wake_at(self) -> float:
        return (
            min(self.policy.wake_at, self._aging[0][0])
            if self._aging and self.queue.size
            else self.policy.wake_at
        )

    @property
    def idle(self) -> bool:
        return not self._work and self.policy.idle()

    def add(self, entry: QueueEntry) -> None:
        key = entry.key()
        entry.queued = True
        job_class = self.queue.add(key)
        if entry.overdue_at != inf and entry.tier > URGENT:
            if len(self._aging) > 2 * self.queue.size + 64:
                self._aging = [entry for entry in self._aging if entry[2].queued]
                heapify(self._aging)
            heappush(self._aging, (entry.overdue_at, entry.id, entry))
        if self.policy.listens:
            self.policy.moved(entry, True)
        if job_class.aside:
            return
        if self._held and job_class.pool.fronts[0] is key:
            self.loosen()
        if job_class.size == 1 or not job_class.blocked:
            self._wake(job_class)

    def remove(self, entry: QueueEntry, key: SortKey | None = None) -> None:
        entry.queued = False
        key = key or entry.key()
        job_class = self.queue.remove(key)
        if self.policy.listens:
            self.policy.moved(entry, False)
        if not job_class.size:
            job_class.work_item = None
        elif not job_class.blocked:
            self._wake(job_class)
        fronts = job_class.pool.fronts
        if (self._held or self._shortest_first) and (not fronts or key < fronts[0]):
            self.loosen()
            for pool in self.queue.touching(job_class.pool.ranks) if self._shortest_first else ():
                if pool.fronts and not (front := self.queue.classes[pool.fronts[0][5].shape]).blocked:
                    self._wake(front)

    def hold(self, holder: int, end: float, placement: Placement, unit_count: UnitCount = UNCOUNTED) -> None:
        allocation = (end, holder, placement)
        self.timeline.hold(allocation, unit_count)
        if self.policy.listens:
            self.policy.follow(allocation, True)

    def release(self, holder: int) -> None:
        allocation = self.timeline.release(holder)
        if self.policy.listens:
            self.policy.follow(allocation, False)
        if self.queue.size:
            for pool in self.queue.under(allocation[2]):
                self._wake_for(pool, allocation[2])
            if self._held:
                self.loosen()

    def rebook(self, holder: int, end: float, placement: Placement) -> None:
        """Hold something that the policy did not choose, in place of what the holder had."""
        old = self.timeline.allocations.get(holder)
        if old and old[2] is placement:
            self._retime(old, end)
            return
        if old:
            self.release(holder)
        if placement:
            self.hold(holder, end, placement)
            if not old or end > old[0] or self.timeline.cluster.minus(placement, old[2]):
                self.policy.disturb()

    def _retime(self, old: Allocation, end: float) -> None:
        allocation = self.timeline.retime(old, end)
        if self.policy.listens:
            self.policy.follow(old, False)
            self.policy.follow(allocation, True)
        if end > old[0]:
            self.policy.disturb()
        self.loosen()

    def _wake_for(self, pool: NodePool, freed: Placement) -> None:
        """Wake the classes that counts say could now fit, and that could use a freed node."""
        view, cluster = self.timeline.view, self.timeline.cluster
        idle, cores, gpus = view.most(pool.usable)
        node_cores, node_gpus = cluster.most_cores, cluster.most_gpus
        if not freed.whole and pool.by_size:
            frees = [view.free(rank) for rank in freed.shares]
            node_cores = max([free[0].bit_count() for free in frees], default=0)
            node_gpus = max([free[1].bit_count() for free in frees], default=0)
        for whole, wanted, _, job_class in pool.by_size:
            if whole > idle:
                break
            size = job_class.shape.size
            if (
                wanted <= cores
                and size.gpus <= gpus
                and size.node_cores <= node_cores
                and size.node_gpus <= node_gpus
            ):
                self._wake(job_class)

    def _wake(self, job_class: JobClass) -> None:
        job_class.blocked = False
        key = job_class.first
        if key is None or job_class.aside:
            job_class.work_item = None
        elif self._shortest_first and key is not job_class.pool.fronts[0]:
            self._line_up_shortest(job_class)
        elif job_class.work_item is not key:
            job_class.work_item = key
            heappush(self._work, key)

    def _line_up_shortest(self, job_class: JobClass) -> None:
        key = job_class.shortest()
        assert key
        if (
            not job_class.work_item
            or len(job_class.work_item) == len(key)
            or job_class.work_item[-1] is not key[5]
        ):
            job_class.work_item = (inf, key[5].duration, *key)
            heappush(self._work, job_class.work_item)

    def loosen(self) -> None:
        """What kept classes back may have changed."""
        held, self._held = self._held, {}
        for job_class in held:
            if not job_class.blocked:
                self._wake(job_class)

    def recheck(self, job_class: JobClass, resolve: bool) -> None:
        self.queue.recheck(job_class, resolve)
        self._wake(job_class)

    def cluster_changed(self, ranks: BitMap) -> list[JobClass]:
        """These nodes went up or down, or the calendar changed. Returns the classes to recheck."""
        self.timeline.version += 1
        self.policy.disturb()
        self.policy.forget()
        self.loosen()
        return self.queue.classes_on(ranks)

    def prune(self) -> None:
        self.queue.prune()
        self.policy.forget()

    def catch_up(self, now: float) -> None:
        """Only a free returns resources, so an overdue job is planned to end after a grace time."""
        by_end = self.timeline.by_end
        while by_end and by_end[0][0] <= now:
            _, holder, placement = by_end[0]
            self.rebook(holder, now + self.settings.overdue_grace, placement)
        while self._aging and self._aging[0][0] <= now:
            entry = heappop(self._aging)[2]
            if entry.queued and entry.tier > URGENT:
                self.remove(entry)
                entry.tier, entry.rank = URGENT, 0.0
                self.add(entry)

    def would_start(self, key: SortKey, pool: NodePool, now: float) -> bool:
        """For an entry that fits as things are: whether the policy may let it go next."""
        if self._plans_all or self.queue.leads(key, pool):
            return True
        return isinstance(self.policy.admit(key, pool, False, now, Budget(UNBOUNDED)), list)

    def run(self, now: float, budget: Budget, start: Start) -> bool:
        """Returns whether it finished, within the budget and without a halt. If not, call it again."""
        policy, queue, work, view = self.policy, self.queue, self._work, self.timeline.view
        self.halted = False
        try:
            if self._plans_all:
                for key, fit in policy.reconcile(now, budget):
                    self.remove(key[5], key)
                    start(key[5], fit, not policy.planned_starts)
                    if self.halted:
                        return False
            while work:
                if budget.steps <= 0:
                    return False
                budget.steps -= 1
                work_item = heappop(work)
                entry: QueueEntry = work_item[-1]
                shape = entry.shape
                job_class = queue.classes.get(shape)
                if job_class is None or job_class.work_item is not work_item:
                    continue
                job_class.work_item = None
                pool = job_class.pool
                if policy.settled:
                    continue
                if not shape.may_fit(view, pool.usable):
                    job_class.blocked = True
                    continue
                key = work_item[-6:]
                leading = queue.leads(key, pool)
                if self._shortest_first and not leading and key is work_item:
                    self._line_up_shortest(job_class)
                    continue
                try:
                    verdict = policy.admit(key, pool, leading, now, budget)
                except OutOfSteps:
                    job_class.work_item = work_item
                    heappush(work, work_item)
                    raise
                if verdict is None:
                    job_class.blocked = True
                elif isinstance(verdict, list):
                    budget.steps -= _START_STEPS + (len(verdict[0].shares) >> 1) + len(verdict)
                    self.remove(entry, key)
                    start(entry, verdict, leading and not self._plans_all)
                    if self.halted:
                        return False
                else:
                    self._keep_back(job_class, min(verdict, nextafter(entry.duration, 0)), key is work_item)
        except OutOfSteps:
            return False
        return True

    def _keep_back(self, job_class: JobClass, limit: float, in_order: bool) -> None:
        """No longer job of this shape could start either, so go on with the first that is short enough."""
        self._held[job_class] = None
        if in_order and job_class.size > 1 and (key := job_class.first_within(limit)):
            job_class.work_item = key
            heappush(self._work, key)

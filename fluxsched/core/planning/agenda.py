"""Which classes are worth a try, and in what order. A change wakes only the classes that it concerns."""

from bisect import bisect_right
from heapq import heappush

from msgspec import Struct

from fluxsched.core.model.changes import Change, Moved, NodesChanged, Released, Retimed
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import JobClass, NodePool
from fluxsched.core.pending.pending_jobs import Joined, Left, PendingJobs, Reordered
from fluxsched.core.pending.queue_entry import SortKey
from fluxsched.core.policies.queues import NamedQueue, Queues
from fluxsched.core.timeline.timeline import Timeline

_MANY_CLASSES = 256


class ByDuration(Struct, order=True, gc=False):
    """A turn that comes after all those in the queue's order."""

    duration: float
    key: SortKey


class _Sweep(Struct):
    """A pool of many classes is woken one class at a time, since the first few mostly take all there is."""

    key: SortKey | None  # the turn at which it goes on
    node_cores: int  # the most that are free on any freed node
    node_gpus: int


class Agenda:
    def __init__(self, timeline: Timeline, pending: PendingJobs, queues: Queues) -> None:
        self.timeline, self.pending = timeline, pending
        self.by_length = {queue.name for queue in queues.all if queue.policy.shortest_first}
        self.in_order: list[SortKey] = []  # a heap of the classes' turns
        self.by_duration: list[ByDuration] = []  # and another
        self.sweeps: dict[NodePool, _Sweep] = {}
        self._held: dict[JobClass, None] = {}  # they fit, but a plan keeps them back
        self._horizons: dict[str, SortKey] = {}
        timeline.changes.subscribe(
            self.on_change, Joined, Left, Reordered, Released, Retimed, Moved, NodesChanged
        )
        for job_class in pending.classes.values():
            job_class.work_item = None
            self.wake(job_class)

    def on_change(self, change: Change) -> None:
        if self._horizons:
            self._horizons.clear()
            self._loosen()
        if type(change) is Joined:
            job_class = change.job_class
            if job_class.aside or job_class.first is None:
                return
            if self._held and job_class.pool.fronts[0] is change.key:
                self._loosen()
            if job_class.size == 1 or not job_class.blocked or self.sweeps:
                self.wake(job_class)
        elif type(change) is Left:
            job_class = change.job_class
            if not job_class.size:
                job_class.work_item = None
            elif not job_class.blocked:
                self.wake(job_class)
            if self._held or self.by_length:
                fronts = job_class.pool.fronts
                if not fronts or change.key < fronts[0]:
                    if self._held:
                        self._loosen()
                    if self.by_length and self.pending.size:
                        self._wake_heads(job_class.pool)
        elif type(change) is Reordered:
            for job_class in change.classes:
                if not job_class.blocked:
                    self.wake(job_class)
            if change.classes:
                for pool in {each.pool: None for each in change.classes if self.by_length}:
                    self._wake_heads(pool)
                self._loosen()
        elif self.pending.size:
            if type(change) is Released:
                for pool in self.pending.pools.under(change.allocation.placement):
                    if pool.by_size:
                        self._wake_for(pool, change.allocation.placement)
            if self._held:
                self._loosen()

    def _wake_heads(self, pool: NodePool) -> None:
        pools = self.pending.pools
        for other in pools.touching(pool.ranks) if pools.several else (pool,):
            if other.fronts and not (front := self.pending.class_of(other.fronts[0].entry)).blocked:
                self.wake(front)

    def _wake_for(self, pool: NodePool, freed: Placement) -> None:
        """Wake the classes that counts say could now fit, and that could use a freed node."""
        idle, cores, gpus = self.timeline.view.most(pool.usable)
        node_cores, node_gpus = self.timeline.view.most_on_a_node(freed)
        if len(pool.by_size) > _MANY_CLASSES and not (self.by_length or self.pending.shared):
            old = self.sweeps.get(pool) or _Sweep(None, 0, 0)
            self.sweeps[pool] = _Sweep(None, max(node_cores, old.node_cores), max(node_gpus, old.node_gpus))
            self._sweep(pool)
            return
        for whole, wanted, _, job_class in pool.by_size:
            if whole > idle:
                break
            if job_class.work_item is not None:
                continue
            size = job_class.shape.size
            if (
                wanted <= cores
                and size.gpus <= gpus
                and size.node_cores <= node_cores
                and size.node_gpus <= node_gpus
            ):
                self.wake(job_class)

    def sweep_on(self, turn: SortKey) -> None:
        """This turn has come."""
        for pool in [pool for pool, sweep in self.sweeps.items() if sweep.key is turn]:
            self._sweep(pool)

    def _sweep(self, pool: NodePool) -> None:
        sweep, (idle, cores, gpus) = self.sweeps[pool], self.timeline.view.most(pool.usable)
        least_whole, least_cores = pool.by_size[0][:2] if pool.by_size else (idle + 1, 0)
        some_fit = least_whole <= idle and (idle or least_cores <= cores)
        fronts = pool.fronts
        for at in range(bisect_right(fronts, sweep.key) if sweep.key else 0, len(fronts) if some_fit else 0):
            size = fronts[at].entry.shape.size
            on_a_node = size.node_cores <= sweep.node_cores and size.node_gpus <= sweep.node_gpus
            if size.whole <= idle and size.cores <= cores and size.gpus <= gpus and on_a_node:
                sweep.key = fronts[at]
                self.wake(self.pending.class_of(sweep.key.entry))
                return
        del self.sweeps[pool]

    def recheck(self, job_class: JobClass, resolve: bool) -> None:
        self.pending.recheck(job_class, resolve)
        self._horizons.clear()
        self.wake(job_class)

    def wake(self, job_class: JobClass) -> None:
        job_class.blocked = False
        key = job_class.first
        if key is None or job_class.aside:
            job_class.work_item = None
        elif job_class.pool.queue in self.by_length and key is not job_class.pool.fronts[0]:
            self.line_up_shortest(job_class)
        elif job_class.work_item is not key:
            job_class.work_item = key
            heappush(self.in_order, key)

    def line_up_shortest(self, job_class: JobClass) -> None:
        key, turn = job_class.shortest(), job_class.work_item
        assert key
        if not (type(turn) is ByDuration and turn.key is key):
            job_class.work_item = turn = ByDuration(key.entry.duration, key)
            heappush(self.by_duration, turn)

    def _loosen(self) -> None:
        """What kept classes back may have changed."""
        held, self._held = self._held, {}
        for job_class in held:
            if not job_class.blocked:
                self.wake(job_class)

    def horizon(self, queue: NamedQueue) -> SortKey:
        """The last of the queue's entries that may start."""
        if queue.name not in self._horizons:
            self._horizons[queue.name] = self.pending.first(queue.backfill_depth, queue.name)[-1]
        return self._horizons[queue.name]

    def keep_back(self, job_class: JobClass, limit: float, in_order: bool) -> None:
        """No longer job of this shape could start either, so go on with the first that is short enough."""
        self._held[job_class] = None
        if in_order and limit and job_class.size > 1 and (key := job_class.first_within(limit)):
            job_class.work_item = key
            heappush(self.in_order, key)

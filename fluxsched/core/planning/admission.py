"""Holds a fit against its job's quotas, limits and caps.

The queue goes by the least that a job could take. What it really takes depends on where it is placed: whole
nodes differ in size, a GPU has a model, a node may be one that the account is on already, and a range grows.
"""

from bisect import bisect_left
from collections.abc import Sequence

from pyroaring import BitMap

from fluxsched.core.accounts.gauge import Gauge, NodeTally
from fluxsched.core.accounts.ledger import Payer
from fluxsched.core.accounts.narrowing import narrowings
from fluxsched.core.matching.matcher import Fit, Misfit
from fluxsched.core.matching.shape import JobShape
from fluxsched.core.model.teams import NODES
from fluxsched.core.pending.job_class import JobClass
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.pending.shared_class import SharedClass
from fluxsched.core.pending.shared_order import SharedOrder
from fluxsched.core.resources.cluster import union
from fluxsched.core.timeline.timeline import PlannedStart, Timeline
from fluxsched.core.timeline.witness import hidden


class Admission:
    def __init__(self, timeline: Timeline, shared: SharedOrder) -> None:
        self._timeline, self._shared, self._ledger = timeline, shared, shared.ledger
        self._counts_nodes = NODES in shared.ledger.directory.resources

    def barrier(self, payer: Payer, fit: Fit) -> Gauge | None:
        if not payer.account.on_chain:
            return None
        return payer.barrier(self._ledger.footprint(self._timeline.cluster.join(fit)))

    def _choices(self, entry: QueueEntry, payer: Payer, nodes: BitMap) -> list[BitMap]:
        view = self._timeline.view
        return list(narrowings(payer, entry.shape, nodes, view, lambda gauge: gauge.tally_for(payer.firm)))

    def stalls(self, entry: QueueEntry, job_class: JobClass) -> bool:
        """A job that may have no further node must not become a head while its account's nodes are full."""
        if not self._counts_nodes or (payer := entry.payer) is None:
            return False
        wanted = self._ledger.demand(entry.shape).amounts.get(NODES, 0)
        for gauge in payer.account.on_chain:
            tally = gauge.tally_for(payer.firm)
            if isinstance(tally, NodeTally) and tally.amount + wanted > gauge.most:
                choices = self._choices(entry, payer, job_class.pool.usable)
                if not any(entry.shape.fits(self._timeline.view, nodes) for nodes in choices):
                    self._stall(entry, job_class, gauge, choices)
                    return True
                break
        return False

    def _stall(self, entry: QueueEntry, job_class: JobClass, gauge: Gauge, choices: list[BitMap]) -> None:
        assert isinstance(job_class, SharedClass)
        usable = job_class.pool.usable
        at_bound = gauge.resource == NODES and (tally := gauge.held).amount >= gauge.most
        nodes = BitMap(tally.shared) if at_bound and isinstance(tally, NodeTally) else usable
        self._shared.stall(job_class.leaf_of(entry), gauge, union([nodes, *choices]))

    def elsewhere(
        self, entry: QueueEntry, job_class: JobClass, gauge: Gauge, avoid: Sequence[PlannedStart], now: float
    ) -> Fit | None:
        """For an entry whose fit `gauge` bars. If there is no other, its line waits until there may be."""
        timeline, shape, payer = self._timeline, entry.shape, entry.payer
        assert payer
        with hidden(timeline.view, timeline.allowed(entry, job_class.pool.usable, now), avoid) as allowed:
            choices = [allowed, *self._choices(entry, payer, allowed)]
            for nodes in choices:
                if (fit := shape.attempt(timeline.view, nodes)) and not self.barrier(payer, fit):
                    return self._grown(shape, payer, fit, nodes) if isinstance(shape, JobShape) else fit
        self._stall(entry, job_class, gauge, choices[1:])
        return None

    def _grown(self, shape: JobShape, payer: Payer, fit: Fit, nodes: BitMap) -> Fit:
        """The outermost range takes the largest count that stays within bounds."""
        if not shape.ranges:
            return fit
        cluster, fits = self._timeline.cluster, {}

        def too_many(count: int) -> bool:
            counts = [count, *(each.min for each in shape.ranges[1:])]
            answer = shape.match_counts(counts, self._timeline.view, nodes)
            if isinstance(answer, Misfit) or self.barrier(payer, answer):
                return True
            fits[count] = answer
            return False

        values = shape.ranges[0].values(len(nodes) * max(cluster.most_cores, cluster.most_gpus))
        return fits.get(values[bisect_left(values, True, lo=1, key=too_many) - 1], fit)

"""An entry that has displaced others waits for their room, and starts once all of it is free or lent."""

from collections.abc import Callable

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.jobs import accounting
from fluxsched.core.jobs.job import PendingJob, RunningJob
from fluxsched.core.jobs.job_table import JobTable
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.model.allocation import NOMINATION, Owner
from fluxsched.core.model.changes import Change, Delayed, Moved, NodesChanged, Released
from fluxsched.core.model.job_state import HIBERNATING, NOMINATED, PARKED, PAUSED, PAUSING
from fluxsched.core.model.placement import NOTHING, Placement
from fluxsched.core.pending.pending_jobs import Left
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.preemption.pauses import Pauses
from fluxsched.core.resources.cluster import union

Start = Callable[[QueueEntry, Fit, bool, dict[int, Placement] | None], None]


class Nomination(Struct):
    entry: QueueEntry
    fit: Fit
    target: Placement
    victims: list[int]
    since: float
    changed: bool = True  # something has happened on its nodes since it was last looked at

    @property
    def owner(self) -> Owner:
        """Of the part of its room that has come free."""
        return Owner(NOMINATION, self.entry.id)

    def due(self, jobs: JobTable) -> float:
        """When its victims should have gone."""
        leaving = filter(None, map(jobs.leaving.get, self.victims))
        return max([self.since, *(job.deadline for job in leaving if job.state is HIBERNATING)])


class Nominations(dict[int, Nomination]):
    """By entry."""

    def __init__(self, state: SchedulerState, pauses: Pauses) -> None:
        self._state, self._pauses = state, pauses
        self._freed = BitMap()  # since the last `collect`
        self._queue_moved = self._listening = False

    def on_change(self, change: Change) -> None:
        if not self:
            return
        cluster = self._state.cluster
        if type(change) is Left:
            self._queue_moved = True
        elif type(change) is Released:
            self._freed |= (ranks := cluster.reach(change.allocation.placement))
            self._mark(ranks)
        elif type(change) is not Moved:
            self._mark(cluster.ranks)
        elif job := self._state.jobs.running.get(change.job):
            self._mark(cluster.reach(job.placement))

    def _mark(self, ranks: BitMap) -> None:
        for nomination in self.values():
            if not nomination.changed and nomination.target.touches(ranks):
                nomination.changed = True

    def add(self, nomination: Nomination) -> None:
        state, entry = self._state, nomination.entry
        if not self._listening:
            self._listening = True
            state.changes.subscribe(self.on_change, Left, Released, Moved, NodesChanged)
        if not self:
            self._freed, self._queue_moved = BitMap(), False
        state.pending.remove(entry)
        entry.move(NOMINATED)
        self[entry.id] = nomination
        if entry.payer:
            accounting.keep(entry.payer.ledger, nomination.owner, entry.payer, nomination.target, state.now)

    def drop(self, entry: QueueEntry) -> None:
        entry.move(PARKED)
        owner = self.pop(entry.id).owner
        self._state.timeline.rebook(owner, 0, NOTHING)
        if entry.payer:
            entry.payer.ledger.release(owner, self._state.now)
        self._state.changes.announce(Moved(entry.id))

    def requeue(self, ranks: BitMap) -> None:
        """These nodes have changed. Their nominees search again, counting the victims already going."""
        for nomination in [each for each in self.values() if each.target.touches(ranks)]:
            self._requeue(nomination.entry)

    def _requeue(self, entry: QueueEntry) -> None:
        self.drop(entry)
        if isinstance(entry, PendingJob) and not entry.ask.gang:
            self._state.refresh(entry)
        self._state.pending.add(entry)

    def _missing(self, nomination: Nomination) -> Placement:
        return self._state.cluster.minus(nomination.target, self._state.timeline.held_by(nomination.owner))

    def wanted(self) -> Placement:
        """All that the nominees still wait for."""
        return self._state.cluster.join(map(self._missing, self.values()))

    def keep(self) -> None:
        """Keep what has come free for its nominee, before anybody else can take it."""
        for nomination in self.values():
            if nomination.changed:
                self._keep(nomination)

    def _keep(self, nomination: Nomination) -> None:
        state, owner = self._state, nomination.owner
        if freed := state.timeline.view.available(self._missing(nomination)):
            kept = state.cluster.join([state.timeline.held_by(owner), freed])
            state.timeline.rebook(owner, state.now + nomination.entry.duration, kept)

    def collect(self, start: Start) -> None:
        """Start the nominees that have all of their room, or that fit into other room that has come free."""
        if not self:
            return
        state, view = self._state, self._state.timeline.view
        spare = view.idle | view.open
        other_room = spare.intersect(state.cluster.up if self._queue_moved else self._freed)
        self._freed, self._queue_moved = BitMap(), False
        for nomination in list(self.values()):
            if nomination.changed or other_room or state.timeline.calendar.ends:
                self.collect_one(nomination, start)

    def collect_one(self, nomination: Nomination, start: Start) -> None:
        state, cluster, entry = self._state, self._state.cluster, nomination.entry
        allowed = state.allowed_now(entry)
        if not nomination.target.ranks <= allowed:
            self._requeue(entry)
            return
        self._keep(nomination)
        if state.ledger and (over := accounting.over_bounds(state.ledger, nomination.owner)):
            nomination.changed = True  # the jobs that it waits for may be anywhere
            if not accounting.is_relieved(state.ledger, over, self._giving_way()):
                self._requeue(entry)
            return
        changed, nomination.changed = nomination.changed, False
        missing, ranks, lent = self._missing(nomination), cluster.reach(nomination.target), {}
        for job in state.jobs.stopped.values():
            lends = job.state is PAUSED and job.placement.touches(ranks)
            if lends and (loan := cluster.common(missing, self._pauses.lendable(job))):
                lent[job.id] = loan
                missing = cluster.minus(missing, loan)
        fit: Fit | None = nomination.fit
        if missing:
            fit, lent = self._elsewhere(nomination, allowed), {}
        if fit:
            self.drop(entry)
            start(entry, fit, False, lent)
            state.changes.announce(Delayed())
        elif changed and not self._is_coming(missing):
            self._requeue(entry)

    def _is_coming(self, missing: Placement) -> bool:
        """Whether a job that is still giving way has some of what is missing."""
        ranks = self._state.cluster.reach(missing)
        return any(job.placement.touches(ranks) for job in self._giving_way())

    def _giving_way(self) -> list[RunningJob]:
        jobs = self._state.jobs
        pausing = [job for job in jobs.stopped.values() if job.state is PAUSING]
        return [*jobs.leaving.values(), *jobs.ending.values(), *pausing]

    def _elsewhere(self, nomination: Nomination, allowed: BitMap) -> Fit | None:
        """Room that has come free by itself, if no job ahead could want it."""
        state, entry = self._state, nomination.entry
        view, kept = state.timeline.view, state.timeline.held_by(nomination.owner)
        contested = union(pool.ranks for pool in state.pending.pools.ahead(entry.key(), allowed))
        view.give(kept)
        fit = entry.shape.attempt(view, allowed - contested)
        view.take(kept)
        if fit and state.ledger and not accounting.is_alike(state.ledger, nomination.owner, fit):
            return None
        return fit

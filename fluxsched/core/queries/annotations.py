"""Works out what to tell the job manager about waiting jobs, in slices, and only what has changed."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from fluxsched.core.engine.core import Core
from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.jobs.state import PendingJob
from fluxsched.core.pending.job_class import FOREVER, QueueEntry
from fluxsched.core.preemption.nomination import Nomination
from fluxsched.core.queries.forecast import Slices, Start, forecast
from fluxsched.core.queries.reasons import DOWN, gang_reason, plain_reason, reason

_SLICE = 32
_SWEEP_SLICE = 256
_LEAST_MOVE = 1.0  # seconds by which an estimate must move to be sent again


class Annotation(Struct, gc=False):
    id: int
    reason: str  # empty: unchanged
    new_estimate: bool
    estimate: float | None


def _told(job: PendingJob, text: str, estimate: float | None) -> Annotation | None:
    old = job.told_estimate
    moved = (old is None) != (estimate is None) or abs((old or 0) - (estimate or 0)) >= _LEAST_MOVE
    if text == job.told_reason and not moved:
        return None
    note = Annotation(job.id, "" if text == job.told_reason else text, moved, estimate)
    job.told_reason, job.told_estimate = text, estimate if moved else old
    return note


def shown_time(core: Core, start: Start | None) -> float | None:
    """No job outlasts the instance. Where that has no end, nor has the wait for a job without a limit."""
    if start is None:
        return None
    lifetime = core.cluster.expiration
    if start.time >= FOREVER:
        return lifetime or None
    return min(start.time, lifetime) if lifetime > core.state.now else start.time


def nomination_time(core: Core, nomination: Nomination) -> float:
    return nomination.due(core.preemption.pauses)


def estimates(core: Core, now: float) -> Slices[list[tuple[QueueEntry, float | None]]]:
    """The first entries in line, each with when it should start."""
    keys = core.state.planner.queue.first(core.state.settings.plan_depth)
    yield
    starts = yield from forecast(core, keys, now)
    return [(key[5], shown_time(core, starts.get(key[4]))) for key in keys]


class Annotator:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._front: set[int] = set()

    def front(self, now: float) -> Iterator[list[Annotation]]:
        """Estimates and full reasons for the first jobs. It gives up if the machine changes meanwhile."""
        core, epoch = self._core, self._core.epoch
        work = estimates(core, now)
        while core.epoch == epoch:
            try:
                next(work)
            except StopIteration as done:
                lined_up: list[tuple[QueueEntry, float | None]] = done.value
                break
            yield []
        else:
            return
        front: set[int] = set()
        notes: list[Annotation] = []
        for count, (job, text, estimate) in enumerate(self._texts(lined_up, now), 1):
            if core.state.waiting.get(job.id) is job:
                front.add(job.id)
                self._front.add(job.id)
                if note := _told(job, text, estimate):
                    notes.append(note)
            if count % _SLICE == 0:
                yield notes
                notes = []
                if core.epoch != epoch:
                    return
        self._front = front
        yield notes

    def _texts(
        self, lined_up: list[tuple[QueueEntry, float | None]], now: float
    ) -> Iterator[tuple[PendingJob, str, float | None]]:
        core = self._core
        nominations = core.preemption.nominations
        left = core.state.settings.plan_depth
        known: dict[object, str] = {}
        for entry, estimate in [
            (each.entry, nomination_time(core, each)) for each in nominations.values()
        ] + lined_up:
            if entry.queued or core.preemption.nomination_of(entry):
                simple = entry.queued and not core.state.timeline.calendar.ends
                text = (simple and known.get(entry.shape)) or reason(core, entry, now)
                if simple:
                    known[entry.shape] = text
                for job in self._jobs_of(entry, max(1, left)):
                    left -= 1
                    yield job, text, estimate
        aside = (
            key[5]
            for job_class in list(core.state.planner.queue.classes.values())
            if job_class.aside
            for key in job_class
        )
        for entry in list(islice(aside, max(0, left))):
            for job in self._jobs_of(entry, max(1, left)):
                left -= 1
                yield job, DOWN, None
        for gang in list(core.gangs.all.values()):
            if left > 0 and not gang.entry:
                text = gang_reason(gang, numbers=True)
                for job in list(
                    islice((job for parked in gang.parked.values() for job in parked.values()), left)
                ):
                    left -= 1
                    yield job, text, None

    def _jobs_of(self, entry: QueueEntry, most: int) -> list[PendingJob]:
        """A gang has one reason and one estimate, also for its members above the minimum."""
        if isinstance(entry, PendingJob):
            return [entry]
        assert isinstance(entry, GangEntry)
        gang = self._core.gangs.all.get(entry.gang)
        return list(islice(gang.waiting.values(), most)) if gang and gang.entry is entry else []

    def rest(self) -> Iterator[list[Annotation]]:
        """Plain reasons for all other jobs. The caller sets the pace."""
        core, state = self._core, self._core.state
        notes: list[Annotation] = []
        for count, job in enumerate(state.waiting, 1):
            stale = job.id not in self._front and state.waiting.get(job.id) is job
            if stale and (note := _told(job, plain_reason(core, job), None)):
                notes.append(note)
            if len(notes) >= _SLICE or count % _SWEEP_SLICE == 0:
                yield notes
                notes = []
                if core.state is not state:
                    return
        yield notes

"""Works out what to tell the job manager about waiting jobs, in slices, and only what has changed."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from msgspec import Struct

from fluxsched.core.engine.core import Core
from fluxsched.core.gangs.gang import GangEntry
from fluxsched.core.jobs.job import PendingJob, Told
from fluxsched.core.model.job_state import NOMINATED, QUEUED
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.queries.plan import Estimate, estimates
from fluxsched.core.queries.reasons import aside_reason, gang_reason, plain_reason, reason

_SLICE = 32
_SWEEP_SLICE = 256
_LEAST_MOVE = 1.0  # seconds by which an estimate must move to be sent again
_UNTOLD = Told("", None)


class Annotation(Struct, gc=False):
    id: int
    reason: str  # empty: unchanged
    new_estimate: bool
    estimate: float | None


@lru_cache(maxsize=64)
def _without_estimate(text: str) -> Told:
    """A million jobs share a few of these."""
    return Told(text, None)


def _tell(job: PendingJob, text: str, estimate: float | None) -> Annotation | None:
    old = job.told or _UNTOLD
    moved = (old.estimate is None) != (estimate is None) or abs(
        (old.estimate or 0) - (estimate or 0)
    ) >= _LEAST_MOVE
    if text == old.reason and not moved:
        return None
    job.told = (
        _without_estimate(text) if estimate is None else Told(text, estimate if moved else old.estimate)
    )
    return Annotation(job.id, "" if text == old.reason else text, moved, estimate)


class Annotator:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._front: set[int] = set()

    def front(self, now: float) -> Iterator[list[Annotation]]:
        """Estimates and full reasons for the first jobs. It gives up if the core's epoch rises."""
        core, epoch = self._core, self._core.epoch
        for notes in self._front_notes(now):
            yield notes or []
            if core.epoch != epoch:
                return

    def _front_notes(self, now: float) -> Iterator[list[Annotation] | None]:
        lined_up, _ = yield from estimates(self._core, now)
        front: set[int] = set()
        notes: list[Annotation] = []
        for count, (job, text, estimate) in enumerate(self._texts(lined_up, now), 1):
            if self._core.waiting.get(job.id) is job:
                front.add(job.id)
                self._front.add(job.id)
                if note := _tell(job, text, estimate):
                    notes.append(note)
            if count % _SLICE == 0:
                yield notes
                notes = []
        self._front = front
        yield notes

    def _texts(self, lined_up: list[Estimate], now: float) -> Iterator[tuple[PendingJob, str, float | None]]:
        core = self._core
        left = core.settings.plan_depth
        known: dict[object, str] = {}
        for entry, estimate in lined_up:
            if entry.state in (QUEUED, NOMINATED):
                simple = entry.state is QUEUED and not core.reservations
                text = (simple and known.get((entry.shape, entry.payer))) or reason(core, entry, now)
                if simple:
                    known[entry.shape, entry.payer] = text
                for job in self._jobs_of(entry, max(1, left)):
                    left -= 1
                    yield job, text, estimate
        classes = core.state.pending.classes.values()
        texts = (
            (each, aside_reason(each, core.state.timeline.view))
            for each in classes
            if each.aside and each.size
        )
        aside = ((entry, text) for job_class, text in texts for entry in job_class.entries())
        for entry, text in list(islice(aside, max(0, left))):
            for job in self._jobs_of(entry, max(1, left)):
                left -= 1
                yield job, text, None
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
        """Plain reasons for all other jobs, each as it is when its turn comes. The caller sets the pace."""
        core = self._core
        notes: list[Annotation] = []
        for count, job in enumerate(core.waiting, 1):
            current = job.id not in self._front and core.waiting.get(job.id) is job
            if current and (note := _tell(job, plain_reason(core, job), None)):
                notes.append(note)
            if len(notes) >= _SLICE or count % _SWEEP_SLICE == 0:
                yield notes
                notes = []
        yield notes

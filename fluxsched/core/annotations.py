"""Works out what to tell the job manager about waiting jobs, in slices, and only what has changed."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from fluxsched.core.books import Job
from fluxsched.core.claim import Claim
from fluxsched.core.core import Core
from fluxsched.core.forecast import Slices, Start, forecast
from fluxsched.core.gang import GangGroup
from fluxsched.core.lane import FOREVER, Group
from fluxsched.core.reasons import DOWN, gang_reason, plain_reason, reason

_SLICE = 32
_SWEEP_SLICE = 256
_LEAST_MOVE = 1.0  # seconds by which an estimate must move to be sent again


class Note(Struct, gc=False):
    id: int
    reason: str  # empty: unchanged
    new_estimate: bool
    estimate: float | None


def _told(job: Job, text: str, estimate: float | None) -> Note | None:
    old = job.told_estimate
    moved = (old is None) != (estimate is None) or abs((old or 0) - (estimate or 0)) >= _LEAST_MOVE
    if text == job.told_reason and not moved:
        return None
    note = Note(job.id, "" if text == job.told_reason else text, moved, estimate)
    job.told_reason, job.told_estimate = text, estimate if moved else old
    return note


def shown_time(core: Core, start: Start | None) -> float | None:
    """No job outlasts the instance. Where that has no end, nor has the wait for a job without a limit."""
    if start is None:
        return None
    lifetime = core.machine.expiration
    if start.time >= FOREVER:
        return lifetime or None
    return min(start.time, lifetime) if lifetime > core.books.now else start.time


def claim_time(core: Core, claim: Claim) -> float:
    return claim.due(core.preemption.pauses)


def estimates(core: Core, now: float) -> Slices[list[tuple[Group, float | None]]]:
    """The first groups in line, each with when it should start."""
    keys = core.books.planner.queue.first(core.books.settings.plan_depth)
    yield
    starts = yield from forecast(core, keys, now)
    return [(key[5], shown_time(core, starts.get(key[4]))) for key in keys]


class Annotator:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._front: set[int] = set()

    def front(self, now: float) -> Iterator[list[Note]]:
        """Estimates and full reasons for the first jobs. It gives up if the machine changes meanwhile."""
        core, epoch = self._core, self._core.epoch
        work = estimates(core, now)
        while core.epoch == epoch:
            try:
                next(work)
            except StopIteration as done:
                lined_up: list[tuple[Group, float | None]] = done.value
                break
            yield []
        else:
            return
        front: set[int] = set()
        notes: list[Note] = []
        for count, (job, text, estimate) in enumerate(self._texts(lined_up, now), 1):
            if core.books.waiting.get(job.id) is job:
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
        self, lined_up: list[tuple[Group, float | None]], now: float
    ) -> Iterator[tuple[Job, str, float | None]]:
        core = self._core
        claims = core.preemption.claims
        left = core.books.settings.plan_depth
        known: dict[object, str] = {}
        for group, estimate in [(each.group, claim_time(core, each)) for each in claims.values()] + lined_up:
            if group.queued or core.preemption.claim_of(group):
                simple = group.queued and not core.books.board.calendar.ends
                text = (simple and known.get(group.shape)) or reason(core, group, now)
                if simple:
                    known[group.shape] = text
                for job in self._jobs_of(group, max(1, left)):
                    left -= 1
                    yield job, text, estimate
        aside = (
            key[5] for lane in list(core.books.planner.queue.lanes.values()) if lane.aside for key in lane
        )
        for group in list(islice(aside, max(0, left))):
            for job in self._jobs_of(group, max(1, left)):
                left -= 1
                yield job, DOWN, None
        for gang in list(core.gangs.all.values()):
            if left > 0 and not gang.group:
                text = gang_reason(gang, numbers=True)
                for job in list(
                    islice((job for parked in gang.parked.values() for job in parked.values()), left)
                ):
                    left -= 1
                    yield job, text, None

    def _jobs_of(self, group: Group, most: int) -> list[Job]:
        """A gang has one reason and one estimate, also for its members above the minimum."""
        if isinstance(group, Job):
            return [group]
        assert isinstance(group, GangGroup)
        gang = self._core.gangs.all.get(group.gang)
        return list(islice(gang.waiting.values(), most)) if gang and gang.group is group else []

    def rest(self) -> Iterator[list[Note]]:
        """Plain reasons for all other jobs. The caller sets the pace."""
        core, books = self._core, self._core.books
        notes: list[Note] = []
        for count, job in enumerate(books.waiting, 1):
            stale = job.id not in self._front and books.waiting.get(job.id) is job
            if stale and (note := _told(job, plain_reason(core, job), None)):
                notes.append(note)
            if len(notes) >= _SLICE or count % _SWEEP_SLICE == 0:
                yield notes
                notes = []
                if core.books is not books:
                    return
        yield notes

"""Finds jobs wherever they are: active, dormant in an array, just ended, or in the store."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple, Protocol

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.api.schema.id_sets import MAX_ID, Runs
from fluxsched.api.schema.messages import Job, Progress, has_failed, succeeded
from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.manager.arrays import Array
from fluxsched.manager.job import StoredJob, carry_attempts
from fluxsched.manager.job_index import JobIndex

MAX_RANGES = 2**16
MAX_NAMED = 2**17  # jobs that one request may name, not counting the tasks of arrays


class Outcome(IntEnum):
    SUCCEEDED = 0
    FAILED = 1
    CANCELLED = 2  # while it ran
    UNSTARTED = 3


def outcome(record: Job) -> Outcome:
    if record.t_start is None:
        return Outcome.UNSTARTED
    if succeeded(record):
        return Outcome.SUCCEEDED
    return Outcome.FAILED if has_failed(record) else Outcome.CANCELLED


class Archive(Protocol):
    """What has been stored. Only what has ended is asked for."""

    def job(self, job_id: int) -> StoredJob | None: ...

    def arrays(self, first: int, last: int) -> list[Array]: ...

    def outcomes(self, first: int, last: int) -> dict[int, int]: ...


class Selection(NamedTuple):
    plain: list[range]
    tasks: list[tuple[Array, BitMap]]


class Tally(Struct):
    progress: Progress = field(default_factory=Progress)
    unstarted: int = 0
    failures: list[int] = field(default_factory=list)  # a few from each array
    unknown: int | None = None  # the first id that never was, or has been pruned

    @property
    def active(self) -> int:
        return self.progress.waiting + self.progress.running


def no_such_job(job_id: int) -> ApiError:
    return ApiError(Code.NOT_FOUND, f"there is no job {job_id}: it never was, or it ended long ago")


class Lookup:
    def __init__(self, index: JobIndex, archive: Archive | None) -> None:
        self._index, self._archive = index, archive

    def __contains__(self, job_id: object) -> bool:
        """Whether it is active."""
        assert isinstance(job_id, int)
        array = self._index.array_of(job_id)
        return job_id in self._index.jobs or bool(array and job_id - array.first in array.dormant)

    def find(self, job_id: int) -> StoredJob | None:
        """For a dormant task it is a copy, which must not be changed."""
        if job := self._index.jobs.get(job_id):
            return job
        ended = self.ended(job_id)
        if (not ended or ended.array) and job_id <= MAX_ID:
            for array in self.arrays(job_id, job_id):
                if array.stands_for(offset := job_id - array.first):
                    return carry_attempts(ended, array.task(offset))
        return ended

    def ended(self, job_id: int) -> StoredJob | None:
        return self._index.changes.jobs.get(job_id) or (self._archive.job(job_id) if self._archive else None)

    def arrays(self, first: int, last: int) -> list[Array]:
        """Those that have an id in this span, in order."""
        index = self._index
        if (inside := index.array_of(first)) and inside.last >= last:
            return [inside]
        found = {array.first: array for array in (self._archive.arrays(first, last) if self._archive else ())}
        found |= {
            key: index.arrays[key] for key in index.arrays.irange(inside.first if inside else first, last)
        }
        found |= {key: each for key, each in index.ended_arrays.items() if key <= last and each.last >= first}
        return [found[key] for key in sorted(found)]

    def select(self, runs: Runs) -> Selection:
        if len(runs) > MAX_RANGES:
            raise ApiError(Code.INVALID_PARAMS, f"name at most {MAX_RANGES} ranges of jobs at once")
        plain: list[range] = []
        tasks: dict[int, tuple[Array, BitMap]] = {}
        known: list[Array] = []
        for first, last in runs:
            if first == last and (job := self._index.jobs.get(first)) and not job.array:
                known = []
            elif not (known and last <= known[-1].last):
                known = self.arrays(first, last)
            for array in (each for each in known if each.last >= first):
                plain.append(range(first, array.first))
                offsets = tasks.setdefault(array.first, (array, BitMap()))[1]
                offsets.add_range(max(first - array.first, 0), min(last, array.last) - array.first + 1)
                first = array.last + 1
            plain.append(range(first, last + 1))
        if sum(map(len, plain)) > MAX_NAMED:
            raise ApiError(Code.INVALID_PARAMS, f"name at most {MAX_NAMED} jobs at once, apart from arrays")
        return Selection([span for span in plain if span], list(tasks.values()))

    def outcomes(self, spans: Iterable[range]) -> Iterator[tuple[int, StoredJob | Outcome | None]]:
        """For each id the job if it is active, or else how it ended, if that is known."""
        jobs, unsaved = self._index.jobs, self._index.changes.jobs
        for span in spans:
            stored: dict[int, int] | None = None
            for job_id in span:
                if job := jobs.get(job_id):
                    yield job_id, job
                elif job := unsaved.get(job_id):
                    yield job_id, outcome(job.record)
                else:
                    if stored is None:
                        stored = self._archive.outcomes(job_id, span[-1]) if self._archive else {}
                    yield job_id, Outcome(stored[job_id]) if job_id in stored else None

    def tally(self, selection: Selection) -> Tally:
        tally = Tally()
        progress = tally.progress
        for job_id, found in self.outcomes(selection.plain):
            if found is None:
                tally.unknown = job_id if tally.unknown is None else tally.unknown
            elif isinstance(found, StoredJob):
                progress.running += found.record.R is not None
                progress.waiting += found.record.R is None
            elif found is Outcome.SUCCEEDED:
                progress.succeeded += 1
            else:
                progress.failed += 1
                tally.unstarted += found is Outcome.UNSTARTED
                tally.failures.append(job_id)
        for array, offsets in selection.tasks:
            part = array.progress(offsets)
            for stage in part.__struct_fields__:
                setattr(progress, stage, getattr(progress, stage) + getattr(part, stage))
            tally.unstarted += offsets.intersection_cardinality(array.unstarted)
            tally.failures += [array.first + offset for offset in (offsets & array.failed)[:20]]
        return tally

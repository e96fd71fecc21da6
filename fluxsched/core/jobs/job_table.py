"""All jobs by id, and those that hold resources by state."""

from collections.abc import Iterator
from itertools import chain
from math import inf

from fluxsched.core.jobs.job import PendingJob, RunningJob
from fluxsched.core.model.changes import ChangeFeed, Moved
from fluxsched.core.model.job_state import ENDING, LEAVING, STOPPED, JobState

_SHARDS = 251


class WaitingJobs:
    """In shards: one dict of a million would stall the loop each time that it grew."""

    def __init__(self) -> None:
        self._shards: list[dict[int, PendingJob]] = [{} for _ in range(_SHARDS)]
        self.size = 0

    def get(self, job: int) -> PendingJob | None:
        return self._shards[job % _SHARDS].get(job)

    def add(self, job: PendingJob) -> None:
        self._shards[job.id % _SHARDS][job.id] = job
        self.size += 1
        if job.payer:
            job.payer.account.team.waiting += 1

    def drop(self, job: PendingJob) -> None:
        del self._shards[job.id % _SHARDS][job.id]
        self.size -= 1
        if job.payer:
            job.payer.account.team.waiting -= 1

    def __iter__(self) -> Iterator[PendingJob]:
        """Jobs may come and go meanwhile."""
        return chain.from_iterable(list(shard.values()) for shard in self._shards)


class JobTable:
    def __init__(self, changes: ChangeFeed) -> None:
        self._changes = changes
        self.waiting = WaitingJobs()
        self.running: dict[int, RunningJob] = {}  # all that hold resources; the next three are among them
        self.stopped: dict[int, RunningJob] = {}
        self.leaving: dict[int, RunningJob] = {}
        self.ending: dict[int, RunningJob] = {}
        self._index = {ENDING: self.ending}
        self._index |= dict.fromkeys(STOPPED, self.stopped) | dict.fromkeys(LEAVING, self.leaving)

    def move(self, job: RunningJob, state: JobState, deadline: float = inf) -> None:
        old = self._index.get(job.state)
        job.move(state)
        job.deadline = deadline
        if old is not None and old is not self._index.get(state):
            del old[job.id]
        self.file(job)
        self._changes.announce(Moved(job.id))

    def file(self, job: RunningJob) -> None:
        """Under the state that it has."""
        if job.state in self._index:
            self._index[job.state][job.id] = job

    def drop(self, job: RunningJob) -> None:
        del self.running[job.id]
        if job.state in self._index:
            del self._index[job.state][job.id]

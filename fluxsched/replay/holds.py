"""What a job manager keeps from the scheduler: jobs that are held, and jobs in a stopped queue."""

from functools import cached_property

from fluxsched.core import Core, events
from fluxsched.formats.request import Ask
from fluxsched.replay.trace import Job, Reprioritize, StopQueues, TraceEvent


class Holds:
    def __init__(self, core: Core, jobs: list[Job]) -> None:
        """A job's id is its index plus one."""
        self._core, self._jobs = core, jobs
        self._priorities: dict[int, int] = {}  # those that have changed
        self._stopped = frozenset[str]()
        self._withheld: dict[int, events.Submit] = {}

    @cached_property
    def _ids(self) -> dict[int, int]:
        return {id(job): job_id for job_id, job in enumerate(self._jobs, 1)}

    def submit(self, job_id: int, ask: Ask, queued: float, now: float) -> None:
        job = self._jobs[job_id - 1]
        event = events.Submit(job_id, ask, job.user, self._priorities.get(job_id, job.priority), queued)
        if self._is_held(job_id):
            self._withheld[job_id] = event
        else:
            self._core.apply(event, now)

    def cancel(self, job_id: int, now: float) -> None:
        if not self._withheld.pop(job_id, None) and self._core.waiting.get(job_id):
            self._core.apply(events.Cancel(job_id), now)

    def apply(self, event: TraceEvent, now: float) -> None:
        """Raises Refused for an event that the core does not take."""
        if isinstance(event, Reprioritize):
            job_id = self._ids[id(event.job)]
            self._priorities[job_id] = event.priority
            self._review(job_id, now)
            if (job := self._core.waiting.get(job_id)) and job.priority != event.priority:
                self._core.apply(events.Prioritize([(job_id, event.priority)]), now)
        elif isinstance(event, StopQueues):
            self._stopped = event.names
            for job_id in sorted([*self._withheld, *(job.id for job in self._core.waiting)]):
                self._review(job_id, now)
        else:
            self._core.apply(event, now)

    def _is_held(self, job_id: int) -> bool:
        return self._priorities.get(job_id) == 0 or self._jobs[job_id - 1].ask.queue in self._stopped

    def _review(self, job_id: int, now: float) -> None:
        if event := self._withheld.pop(job_id, None):
            self.submit(job_id, event.ask, event.submitted, now)
        elif self._is_held(job_id) and (job := self._core.waiting.get(job_id)):
            self._core.apply(events.Cancel(job_id), now)
            self.submit(job_id, job.ask, job.submitted, now)

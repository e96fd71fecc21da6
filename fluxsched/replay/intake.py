"""Which waiting jobs the core is shown: all of them, or as few as Fluxion would look at."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from fluxsched.core import Core, events


class Intake:
    def __init__(self, core: Core) -> None:
        self.core = core

    def add(self, job: events.Submit, now: float) -> None:
        self.core.apply(job, now)

    def remove(self, job_id: int, now: float) -> events.Submit | None:
        """None if the job is not waiting."""
        if not (job := self.core.waiting.get(job_id)):
            return None
        self.core.apply(events.Cancel(job_id), now)
        return events.Submit(job_id, job.ask, job.user, job.priority, job.submitted)

    def prioritize(self, job_id: int, priority: int, now: float) -> None:
        if (job := self.core.waiting.get(job_id)) and job.priority != priority:
            self.core.apply(events.Prioritize([(job_id, priority)]), now)

    def ids(self) -> Iterable[int]:
        return [job.id for job in self.core.waiting]


class ShallowIntake(Intake):
    """Shows only the first jobs of each queue, at each `refresh`."""

    def __init__(self, core: Core, depths: Mapping[str, int]) -> None:
        """`depths` are by a queue's name; "" stands for all the others."""
        super().__init__(core)
        queues = core.settings.queues
        self._depths = depths
        self._line_of = {name: queue.name for queue in queues for name in (queue.name, *queue.aliases)}
        self._lines: dict[str, list[tuple[int, float, int]]] = {}
        self._jobs: dict[int, events.Submit] = {}
        self._shown: set[int] = set()

    def _line(self, job: events.Submit) -> list[tuple[int, float, int]]:
        return self._lines.setdefault(self._line_of.get(job.ask.queue, ""), [])

    def add(self, job: events.Submit, now: float) -> None:
        self.remove(job.id, now)  # it may be back from a preemption
        self._jobs[job.id] = job
        insort(self._line(job), _place(job))

    def remove(self, job_id: int, now: float) -> events.Submit | None:
        if job := self._jobs.pop(job_id, None):
            line = self._line(job)
            del line[bisect_left(line, _place(job))]
        if job_id not in self._shown:
            return job
        self._shown.remove(job_id)
        return super().remove(job_id, now)

    def prioritize(self, job_id: int, priority: int, now: float) -> None:
        if job := self.remove(job_id, now):
            self.add(replace(job, priority=priority), now)

    def ids(self) -> Iterable[int]:
        return list(self._jobs)

    def refresh(self, now: float) -> bool:
        """Whether the core has been told anything."""
        for job_id in [job_id for job_id in self._shown if not self.core.waiting.get(job_id)]:
            self.remove(job_id, now)
        depths = self._depths
        fronts = (line[: depths.get(name, depths[""])] for name, line in self._lines.items())
        wanted = {job_id for front in fronts for _, _, job_id in front}
        shown, self._shown = self._shown, wanted
        for job_id in sorted(shown - wanted):
            super().remove(job_id, now)
        for job_id in sorted(wanted - shown):
            super().add(self._jobs[job_id], now)
        return shown != wanted


def _place(job: events.Submit) -> tuple[int, float, int]:
    return -job.priority, job.submitted, job.id

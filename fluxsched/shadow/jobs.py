"""Turns the job manager's journal (the events of RFC 21) into a record's entries."""

from typing import Any

import msgspec

from fluxsched.fluxion.survey import ActiveJob, JobEvent
from fluxsched.fluxion.tables import table
from fluxsched.formats.errors import FormatError
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.resource_set import R
from fluxsched.shadow import entries
from fluxsched.shadow.record import Record

EVENTS = ("submit", "jobspec-update", "priority", "annotations", "alloc", "exception", "free", "clean")

# The rest of a jobspec is the user's own business, and no scheduler reads it.
_KEPT = ("duration", "queue", "constraints", "dependencies", "bank", "sched", "preemptible-after")
_SYSTEM = "attributes.system."


class JobWatcher:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._said: dict[int, dict[str, float]] = {}  # each waiting job's last priority and estimate

    def catch_up(self, job: ActiveJob) -> None:
        """Takes all of a job's events so far, of which the record may have the first."""
        record = self._record
        record.unended.discard(job.id)
        if (latest := record.latest.get(job.id)) is not None:
            job.events = [each for each in job.events if each.name != "submit" and each.timestamp > latest]
        elif any(each.name in ("free", "clean") and each.timestamp < record.began for each in job.events):
            return
        self.follow(job)

    def caught_up(self) -> None:
        record = self._record
        for job_id in sorted(record.unended):
            record.add(entries.Raise(record.ended, job_id, entries.PURGED))
        record.unended.clear()
        record.latest.clear()

    def follow(self, job: ActiveJob) -> None:
        for event in job.events:
            if entry := self._entry(job, event):
                self._record.add(entry)

    def _entry(self, job: ActiveJob, event: JobEvent) -> entries.Entry | None:
        time, context = event.timestamp, event.context
        match event.name:
            case "submit" if job.jobspec:
                return entries.Submit(time, job.id, context["userid"], _kept(job), _is_nested(job))
            case "jobspec-update":
                if changes := {path: value for path, value in context.items() if _is_kept(path)}:
                    return entries.Update(time, job.id, changes)
            case "priority" if self._is_news(job.id, "priority", context["priority"]):
                return entries.Priority(time, job.id, context["priority"])
            case "annotations":
                start = table(context, "annotations", "sched").get("t_estimate")
                if start and isinstance(start, int | float) and self._is_news(job.id, "estimate", start):
                    return entries.Estimate(time, job.id, start)
            case "alloc":
                held = msgspec.json.decode(job.R, type=R).execution.R_lite if job.R else []
                return entries.Alloc(time, job.id, held)
            case "exception" if context.get("severity") == 0:
                return entries.Raise(time, job.id, context.get("type", ""))
            case "free":
                return entries.Free(time, job.id)
            case "clean":
                self._said.pop(job.id, None)
        return None

    def _is_news(self, job_id: int, what: str, value: float) -> bool:
        said = self._said.setdefault(job_id, {})
        before, said[what] = said.get(what), value
        return before != value


def _kept(job: ActiveJob) -> dict[str, Any]:
    jobspec = msgspec.json.decode(job.jobspec)
    system = {key: value for key, value in table(jobspec, "attributes", "system").items() if key in _KEPT}
    return {"resources": jobspec.get("resources"), "attributes": {"system": system}}


def _is_kept(path: str) -> bool:
    return path.partition(".")[0] == "resources" or (
        path.startswith(_SYSTEM) and path.removeprefix(_SYSTEM).partition(".")[0] in _KEPT
    )


def _is_nested(job: ActiveJob) -> bool:
    try:
        return parse_jobspec(job.jobspec).nested
    except FormatError:  # the replay lists it as denied
        return False

"""A batch job's attempt, from its keeper's claim to its report. No I/O and no clock."""

from fluxsched.api.schema.batch_messages import Report, log_path
from fluxsched.api.schema.messages import Exit
from fluxsched.manager.job import StoredJob
from fluxsched.manager.lifecycle import Lifecycle
from fluxsched.manager.stations import Place

_PROMPT = 0.25  # seconds from a grant to its claim that are not added to the time limit
_LOST = "the process that kept it was killed, or its host restarted"
_RETRIED = ("failed", "timeout", "preempt", "lost")


def claim(manager: Lifecycle, job: StoredJob, token: str, now: float) -> None:
    record, station = job.record, manager.stations.of(job)
    station.claimed[token] = station.unclaimed.pop(record.id)
    job.claim, job.has_holder = token, True
    record.attempt += 1
    record.log = log_path(job.terms.log, record)
    if record.expiration is not None and (late := now - (record.t_start or now)) > _PROMPT:
        manager.set_expiration(job, record.expiration + late)
    manager.index.changed(job)


def set_deserted(manager: Lifecycle, place: Place, deserted: bool) -> None:
    station = manager.stations.at.get(place)
    if station and station.deserted != deserted:
        station.deserted = deserted
        for job in manager.index.by_user.get(place[0], {}).values():
            if job.record.batch and manager.withholding.review(job):
                manager.index.observer(job.record)


def note_exit(job: StoredJob, exit: Exit | None) -> None:
    if exit:
        job.record.exit_code, job.record.signal = exit.code, exit.signal


def report(manager: Lifecycle, job: StoredJob, said: Report, now: float) -> None:
    record, exit = job.record, said.exit
    note_exit(job, exit)
    if not said.started:
        record.attempt, record.log = record.attempt - 1, ""
        if record.cause in ("", "timeout", "preempt") or job.regrouping:
            return manager.requeue(job, now)
        record.t_start = None
        return manager.finish(job, "cancelled", now)
    needed = job.regrouping or job.terms.end_together  # even if it is done: its gang cannot start without it
    if job.hibernating and (said.heeded == "hibernate" or not exit or needed):
        return manager.requeue_hibernated(job, now)
    if job.regrouping:
        return manager.requeue(job, now, record.cause or "gang")
    if exit and not said.heeded and record.cause in ("", "timeout", "preempt"):
        record.cause = record.note = ""  # it ended by itself, perhaps while the daemon was away
    if not record.cause and not (exit and exit.code == 0):
        record.cause, record.note = ("failed", exit.note) if exit else ("lost", _LOST)
    if record.cause in _RETRIED and record.retries:
        record.retries -= 1
        manager.end_gang_of(job, now, again=True)
        manager.requeue(job, now, record.cause)
    else:
        manager.finish(job, "done" if record.cause in ("", "failed", "timeout") else "cancelled", now)

"""The life of a job, with no I/O and no clock.

    pending -> running -> done or cancelled        running -> pausing -> paused -> resuming -> running
    pending -> cancelled or denied                 running -> pausing -> pending   (hibernation)

All that a holder is asked to do stands in the job's record, as its state or its notice, so a holder
that comes back after a crash misses nothing. The store and the scheduler follow the index's changes.
"""

import math
from collections.abc import Iterable
from functools import partial

from msgspec import Raw

from fluxsched.api.schema.messages import Job, Notice, State
from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.formats.duration import format_duration
from fluxsched.formats.errors import FluxschedError, counted
from fluxsched.formats.jobspec import MAX_DURATION
from fluxsched.formats.resource_set import R, ResourceSet
from fluxsched.manager.caps import Admission, UserCaps, excess
from fluxsched.manager.draft import Draft, check_time_limit, read_draft
from fluxsched.manager.job import (
    StoredJob,
    Totals,
    granted_totals,
    total,
    with_duration,
)
from fluxsched.manager.job_index import JobIndex, Saved
from fluxsched.manager.settings import ManagerSettings
from fluxsched.manager.shares import Shares
from fluxsched.manager.targets import Marked, Targets

LOST = frozenset(("preempt", "disconnect", "failed", "inventory"))

_HELD = "it is held"


def wrong_state(record: Job, remedy: str) -> ApiError:
    return ApiError(Code.WRONG_STATE, f"job {record.id} is {record.state}: {remedy}")


def check_pausable(job: StoredJob) -> None:
    if job.record.R is None or job.record.notice:
        raise wrong_state(job.record, "it holds no resources, or is giving them up")
    if not job.has_holder:
        raise wrong_state(job.record, "only a job with a holder, such as `fluxsched run`, can be paused")


class Manager:
    def __init__(
        self, resources: ResourceSet, settings: ManagerSettings, saved: Saved, now: float, reset: bool = False
    ) -> None:
        """`reset` takes the inventory as it is: it forgets shrinks, and ends the jobs that do not fit it."""
        self.index = self.books = JobIndex()
        self.settings = settings
        self.caps = UserCaps(settings)
        self.shares = Shares(settings, saved.accounts)
        self.templates = saved.templates
        self.capped: dict[int, str] = {}
        self.held: dict[int, None] = {}
        self.lost: list[StoredJob] = []  # gang members that may need a replacement
        self._next_id = saved.next_id
        if reset:
            saved.targets.shrunk = Marked()
        self.targets = Targets(resources, saved.targets)
        if self.targets.saved() != saved.targets or reset:
            self.targets_changed()
        for job in saved.jobs:
            self._restore(job, now)
        self._end_misfits(reset, now)

    def _restore(self, job: StoredJob, now: float) -> None:
        record = job.record
        self._set_held(record, record.held)
        if record.notice:  # the holder may not have heard of it
            record.notice.deadline = max(record.notice.deadline, now + self.settings.grace)
        self.index.add(job)
        self.index.set_timer(job)
        self.index.touched[record.id] = job

    def _end_misfits(self, reset: bool, now: float) -> None:
        jobs = self.index.jobs.values()
        misfits = [job for job in jobs if job.record.R and not self.targets.contains(job.record.R)]
        if misfits and not reset:
            first = misfits[0].record
            raise FluxschedError(
                f"the inventory has changed under {counted(len(misfits), 'running job')}, such as job "
                f"{first.id} on {first.hosts}: give the earlier --resources, or --reset-resources to end them"
            )
        for job in misfits:
            self.finish(job, "cancelled", now, "inventory", "its resources left the inventory")

    def configure(self, settings: ManagerSettings) -> None:
        self.settings = self.shares.settings = settings
        self.caps = UserCaps(settings)
        self.index.touched.update(self.index.jobs)
        for job_id in list(self.capped):
            self._set_capped(self.index.jobs[job_id], "")

    def targets_changed(self) -> None:
        self.index.changes.parts["targets", ""] = self.targets.saved()

    # Submission

    def draft(self, jobspec: Raw) -> Draft:
        return read_draft(jobspec, self.settings, self.targets)

    def check_caps(self, drafts: list[Draft], user: int) -> None:
        """Refuse a job, or a gang's minimum, that could never run under its user's cap."""
        if (cap := self.caps.of(user)) is None:
            return
        gangs: dict[str, list[tuple[int, int, int]]] = {}
        for draft in drafts:
            needed = draft.least
            if terms := draft.ask.gang:
                if terms.name not in gangs:
                    gangs[terms.name] = [job.size for job in self._members(user, terms.name)]
                (members := gangs[terms.name]).append(needed)
                if len(members) == terms.min:
                    needed = Totals(*map(sum, zip(*members, strict=True)))
            if why := excess(needed, cap):
                raise ApiError(Code.IMPOSSIBLE, f"the {'gang' if terms else 'job'} can never run: {why}")

    def submit(
        self,
        drafts: list[Draft],
        user: int,
        priority: int,
        now: float,
        key: str | None = None,
        hold: bool = False,
    ) -> list[StoredJob]:
        jobs = []
        for job_id, draft in enumerate(drafts, self._next_id):
            ask = draft.ask
            record = Job(job_id, "pending", user, priority, now, None, draft.name, ask.queue)
            record.duration = draft.duration
            record.nodes, record.cores, record.gpus = draft.least
            if ask.gang:
                record.gang, record.role = ask.gang.name, ask.role
            if hold:
                self._set_held(record, True)
            jobs.append(job := StoredJob(record, draft.jobspec, preemptible=ask.preemption is not None))
            self.index.add(job)
            self.index.changed(job)
        self._next_id += len(jobs)
        self.index.changes.parts["next_id", ""] = self._next_id
        if key is not None:
            jobs[0].key, jobs[0].siblings = key, len(jobs) - 1
            self.index.unsaved_keys[user, key] = jobs[0]
        return jobs

    # While a job waits

    def hold(self, job: StoredJob, held: bool) -> None:
        record = job.record
        if record.state != "pending":
            raise wrong_state(record, "only a pending job can be held or let go")
        if record.held != held:
            self.capped.pop(record.id, None)
            self._set_held(record, held)
            self.index.changed(job)

    def _set_held(self, record: Job, held: bool) -> None:
        """Either way, what the scheduler last said of the job no longer holds."""
        record.held, record.reason_pending, record.t_estimate = held, _HELD if held else "", None
        if held:
            self.held[record.id] = None
        else:
            self.held.pop(record.id, None)

    def wants_resources(self, job: StoredJob) -> bool:
        record = job.record
        return record.state == "pending" and not record.held and record.id not in self.capped

    def held_by(self, user: int) -> Totals:
        account = self.shares.accounts.get(user)
        return Totals(account.nodes, account.cores, account.gpus) if account else Totals()

    def apply_caps(self, changed: Iterable[StoredJob], now: float) -> None:
        """Decide again which jobs wait for their user's cap. It must hear of every change."""
        by_user: dict[int, list[StoredJob]] = {}
        for job in changed:
            if self.caps.of(job.record.user):
                by_user.setdefault(job.record.user, []).append(job)
        for user, jobs in by_user.items():
            if user not in self.caps.admissions:
                self.caps.admissions[user] = Admission(self.caps.of(user) or Totals())
            admission = self.caps.admissions[user]
            for job, reason in admission.update(jobs, self.held_by(user), partial(self._members, user)):
                if reason != self.capped.get(job.record.id, ""):
                    self._set_capped(job, reason)
            while admission.doomed:
                job, why = admission.doomed.pop()
                self.finish(job, "denied", now, note=f"the gang can never run: {why}")

    def _members(self, user: int, gang: str) -> Iterable[StoredJob]:
        return self.index.by_gang.get((user, gang), {}).values()

    def _set_capped(self, job: StoredJob, reason: str) -> None:
        if reason:
            self.capped[job.record.id] = reason
        else:
            del self.capped[job.record.id]
        self.index.touched[job.record.id] = job
        self.annotate(job, reason, None)

    def annotate(self, job: StoredJob, reason: str, estimate: float | None) -> None:
        """These are not stored: the scheduler works them out again."""
        job.record.reason_pending, job.record.t_estimate = reason, estimate
        self.index.observer(job.record)

    def grant(self, grants: list[tuple[StoredJob, R]], now: float) -> None:
        """Start one job, or the members of one gang. What turns out to be over a cap is not started."""
        for job, granted in grants:
            job.record.nodes, job.record.cores, job.record.gpus = granted_totals(granted)
        user = grants[0][0].record.user
        if cap := self.caps.of(user):
            needed = total(job for job, _ in grants)
            if any(
                more and has + more > most
                for has, more, most in zip(self.held_by(user), needed, cap, strict=True)
            ):
                for job, _ in grants:  # its true size is known now, and `apply_caps` goes by that
                    if why := excess(job.size, cap):
                        self.finish(job, "denied", now, note=f"as it would be placed {why}")
                    else:
                        self.index.changed(job)
                return
        for job, granted in grants:
            record = job.record
            record.state, record.R, record.t_start = "running", granted, now
            record.hosts = ",".join(granted.execution.nodelist)
            record.expiration = granted.execution.expiration or None
            record.reason_pending, record.t_estimate, record.note = "", None, ""
            self._charge(record, 1, now)
            self.index.changed(job)

    def _charge(self, record: Job, sign: int, now: float) -> None:
        self.index.changes.parts["accounts", str(record.user)] = self.shares.charge(record, sign, now)

    # While it holds resources

    def check_extension(self, job: StoredJob, seconds: float, past_longest: bool) -> None:
        record = job.record
        if not record.duration:
            raise wrong_state(record, "it has no time limit to extend")
        if job.ending and record.cause != "timeout":
            raise wrong_state(record, "it has been told to end")
        if not 0 < seconds <= MAX_DURATION - record.duration:
            raise ApiError(Code.INVALID_PARAMS, "extend a job by a finite time above 0")
        if not past_longest:
            check_time_limit(record.duration + seconds, self.settings)

    def extend(self, job: StoredJob, seconds: float, now: float, past_longest: bool = False) -> None:
        self.check_extension(job, seconds, past_longest)
        record = job.record
        record.duration += seconds
        job.jobspec = with_duration(job.jobspec, record.duration)
        if job.remaining is not None:
            job.remaining += seconds
        elif record.expiration is not None:
            _set_expiration(record, expiration := record.expiration + seconds)
            if job.ending and expiration > now:
                record.notice, record.cause, record.note = None, "", ""
        self.index.changed(job)

    def pause(self, job: StoredJob) -> None:
        check_pausable(job)
        if job.record.state in ("running", "resuming"):
            self._ask_holder(job, "pausing")

    def resume(self, job: StoredJob, now: float) -> None:
        record = job.record
        if job.stopped:
            if job.remaining is not None:  # from now, so that a holder that never confirms still runs out
                _set_expiration(record, now + job.remaining)
                job.remaining = None
            self._ask_holder(job, "resuming")

    def hibernate(self, job: StoredJob, signal: int, grace: float, note: str, now: float) -> None:
        record = job.record
        if not record.notice:
            _stop_clock(job, now)
            record.notice = Notice("hibernate", now + min(grace, self.settings.max_hibernate_grace), signal)
            record.note = note
            self._ask_holder(job, "pausing")

    def _ask_holder(self, job: StoredJob, state: State) -> None:
        job.record.state = state
        job.record.step += 1
        self.index.changed(job)

    def confirm(self, job: StoredJob, now: float) -> None:
        record = job.record
        if job.hibernating:
            self._requeue(job, now)
        elif record.state == "pausing":
            record.state = "paused"
            _stop_clock(job, now)
            self.index.changed(job)
        elif record.state == "resuming":
            record.state = "running"
            self.index.changed(job)

    def _requeue(self, job: StoredJob, now: float) -> None:
        record = job.record
        if job.remaining is not None:
            record.duration, job.remaining = max(job.remaining, 1.0), None
            job.jobspec = with_duration(job.jobspec, record.duration)
        self._charge(record, -1, now)
        record.state, record.resuming, record.hosts = "pending", True, ""
        record.R = record.notice = record.t_start = None
        self.index.changed(job)

    # Its end

    def release(self, job: StoredJob, now: float, final: bool = False, failed: bool = False) -> None:
        record = job.record
        if record.R is None and not final:
            raise wrong_state(record, "it holds nothing; cancel it instead")
        if job.hibernating and not final:
            self._requeue(job, now)
        elif record.R is None:
            self.finish(job, "cancelled", now, "cancel")
        else:
            state: State = "done" if record.cause in ("", "timeout") else "cancelled"
            self.finish(job, state, now, "failed" if failed else "")

    def end(self, job: StoredJob, cause: str, note: str, now: float) -> None:
        """Tell the holder to give the resources back, or end at once a job that has none."""
        record = job.record
        if record.R is None:
            self.finish(job, "cancelled", now, cause, note)
        elif not job.ending:
            deadline = now + self.settings.grace
            if job.hibernating:
                assert record.notice is not None
                if cause == "preempt":  # the scheduler's patience ran out first; the work is still kept
                    record.notice.deadline = min(record.notice.deadline, now)
                    return self.index.changed(job)
                record.state = "running"
            record.notice = Notice("end", deadline)
            self._set_cause(job, cause, note)
            self.index.changed(job)

    def _set_cause(self, job: StoredJob, cause: str, note: str) -> None:
        if not job.record.cause and (cause or note):
            job.record.cause, job.record.note = cause, note
            if cause in LOST and job.record.gang:
                self.lost.append(job)

    def finish(self, job: StoredJob, state: State, now: float, cause: str = "", note: str = "") -> None:
        record = job.record
        if record.R:
            self._charge(record, -1, now)
        self._set_cause(job, cause, note)
        self.capped.pop(record.id, None)
        self._set_held(record, False)
        record.state, record.t_end = state, now
        record.R = record.notice = record.expiration = None
        self.index.changed(job)
        if record.gang and job.gang not in self.index.by_gang:
            name = template_key(*job.gang)
            if self.templates.pop(name, None):
                self.index.changes.parts["templates", name] = None

    @property
    def wake_at(self) -> float:
        sharing = self.settings.fair_share and self.index.jobs
        return min(self.index.wake_at, self.shares.refresh_at if sharing else math.inf)

    def tick(self, now: float) -> None:
        for job in self.index.overdue(now):
            if job.ending:
                self.finish(job, "cancelled", now)
            elif job.record.notice:
                self._requeue(job, now)
            else:
                limit = format_duration(job.record.duration)
                self.end(job, "timeout", f"it reached its time limit of {limit}", now)


def template_key(user: int, gang: str) -> str:
    return f"{user}/{gang}"


def _stop_clock(job: StoredJob, now: float) -> None:
    if job.record.expiration is not None:
        job.remaining, job.record.expiration = max(0.0, job.record.expiration - now), None


def _set_expiration(record: Job, expiration: float) -> None:
    assert record.R is not None
    record.expiration = record.R.execution.expiration = expiration

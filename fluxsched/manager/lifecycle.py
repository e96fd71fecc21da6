"""The life of a job, with no I/O and no clock.

    pending -> running -> done or cancelled        running -> pausing -> paused -> resuming -> running
    pending -> cancelled or denied                 running -> pausing -> pending   (hibernation)
                                                   running -> pending              (a retry)

All that a holder is asked to do stands in the job's record, as its state or its notice, so a holder
that comes back after a crash misses nothing. The store and the scheduler follow the index's changes.
"""

from collections.abc import Callable, Container

from pyroaring import BitMap

from fluxsched.api.schema.messages import Job, Notice, State, succeeded
from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.formats.jobspec import MAX_DURATION
from fluxsched.formats.resource_set import R
from fluxsched.manager.draft import check_time_limit
from fluxsched.manager.gates import Watches, how_it_ended
from fluxsched.manager.job import (
    GangKey,
    StoredJob,
    close_attempt,
    granted_gpu_share,
    granted_totals,
    with_duration,
)
from fluxsched.manager.job_index import JobIndex, Saved
from fluxsched.manager.lookup import Archive, Lookup
from fluxsched.manager.rendezvous import Meetings
from fluxsched.manager.settings import ManagerSettings
from fluxsched.manager.stations import Stations
from fluxsched.manager.tasks import Tasks
from fluxsched.manager.withholding import Withholding

LOST = frozenset(("preempt", "disconnect", "failed", "inventory"))

_LAUNCH_PATIENCE = 15.0


def wrong_state(record: Job, remedy: str) -> ApiError:
    return ApiError(Code.WRONG_STATE, f"job {record.id} is {record.state}: {remedy}")


def check_pausable(job: StoredJob) -> None:
    if job.record.R is None or job.record.notice:
        raise wrong_state(job.record, "it holds no resources, or is giving them up")
    if not job.has_holder:
        raise wrong_state(job.record, "only a job with a holder, such as `fluxsched run`, can be paused")


class Lifecycle:
    def __init__(self, settings: ManagerSettings, saved: Saved, archive: Archive | None) -> None:
        self.index = index = JobIndex()
        self.lookup = Lookup(index, archive)
        self.watches, self.stations, self.meetings = Watches(self.lookup), Stations(), Meetings()
        self.withholding = Withholding(index, self.watches, self.stations)
        self.tasks = Tasks(index, self.lookup, self.watches, self.stations, self.withholding)
        self.settings = settings
        self.templates = saved.templates
        self.lost: list[StoredJob] = []  # gang members that may need a replacement
        self.regrouping: set[GangKey] = set()  # gangs whose members may now start again
        self.attended: Container[GangKey] = ()  # gangs that a client holds, which live on without members
        self.on_holding: list[Callable[[Job, bool], None]] = []  # a job takes its R, or gives it up
        self._next_id = saved.next_id

    def take_ids(self, count: int) -> int:
        self._next_id += count
        self.index.changes.parts["next_id", ""] = self._next_id
        return self._next_id - count

    def enter(self, job: StoredJob) -> None:
        self.index.add(job)
        if job.record.batch:
            self.stations.enter(job)
        self.reconsider(job)

    # While a job waits

    def reconsider(self, job: StoredJob) -> None:
        """Whether it is kept from the scheduler."""
        if job.array:
            self.tasks.place(job)
        self.withholding.review(job)

    def hold(self, job: StoredJob, held: bool) -> None:
        record = job.record
        if record.state != "pending":
            raise wrong_state(record, "only a pending job can be held or let go")
        if record.held != held:
            record.held = held
            self.reconsider(job)
            self.index.changed(job)

    def wants_resources(self, job: StoredJob) -> bool:
        return job.record.state == "pending" and job.record.id not in self.withholding.jobs

    def annotate(self, job: StoredJob, reason: str, estimate: float | None) -> None:
        """These are not stored: the scheduler works them out again."""
        job.record.reason_pending, job.record.t_estimate = reason, estimate
        self.index.observer(job.record)

    def grant(self, grants: list[tuple[StoredJob, R]], now: float) -> None:
        """Start one job, or the members of one gang."""
        for job, granted in grants:
            record = job.record
            record.state, record.R, record.t_start = "running", granted, now
            record.nodes, record.cores, record.gpus = granted_totals(granted)
            record.gpu_share = granted_gpu_share(granted)
            record.hosts = ",".join(granted.execution.nodelist)
            record.expiration = granted.execution.expiration or None
            record.reason_pending, record.t_estimate, record.note = "", None, ""
            for tell in self.on_holding:
                tell(record, True)
            self.occupy(job, now)
            job.has_holder |= job.gang in self.attended and not record.batch
            if record.command and not record.batch:
                record.attempt += 1
                record.log = job.terms.log.replace("{id}", str(record.id))
        if grants[0][0].record.gang:
            self.meetings.join(job.record for job, _ in grants)
        for job, _ in grants:
            self.watches.started(job)
            self.index.changed(job)

    def occupy(self, job: StoredJob, now: float) -> None:
        self.index.running[job.record.id] = job
        if job.record.batch:
            job.launch_by = now + min(_LAUNCH_PATIENCE, self.settings.reattach)
            self.stations.granted(job)
            self.reconsider(job)

    def _vacate(self, job: StoredJob) -> None:
        record = job.record
        for tell in self.on_holding:
            tell(record, False)
        del self.index.running[record.id]
        self.meetings.leave(record)
        if record.batch:
            self.stations.freed(job)
        if job.regrouping:
            self.regrouping.add(job.gang)
        record.R = record.notice = record.expiration = job.remaining = None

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
            self.set_expiration(job, expiration := record.expiration + seconds)
            if job.ending and expiration > now:
                record.notice, record.cause, record.note = None, "", ""
        self.index.changed(job)

    def set_expiration(self, job: StoredJob, expiration: float) -> None:
        assert job.record.R is not None
        job.record.expiration = job.record.R.execution.expiration = expiration

    def pause(self, job: StoredJob) -> None:
        check_pausable(job)
        if job.record.state in ("running", "resuming"):
            self._ask_holder(job, "pausing")

    def resume(self, job: StoredJob, now: float) -> None:
        if job.stopped:
            if job.remaining is not None:  # from now, so that a holder that never confirms still runs out
                self.set_expiration(job, now + job.remaining)
                job.remaining = None
            self._ask_holder(job, "resuming")

    def hibernate(self, job: StoredJob, signal: int, grace: float, note: str, now: float) -> None:
        record = job.record
        if job.unclaimed:
            self.requeue(job, now)
        elif not record.notice:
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
            self.requeue_hibernated(job, now)
        elif record.state == "pausing":
            record.state = "paused"
            _stop_clock(job, now)
            self.index.changed(job)
        elif record.state == "resuming":
            record.state = "running"
            self.index.changed(job)

    def requeue_hibernated(self, job: StoredJob, now: float) -> None:
        """After a preemption it keeps its place and its remaining time. At its limit it gets both anew."""
        job.record.resuming, duration = True, job.terms.duration
        if job.lapping:
            job.t_queued = now
        else:
            duration = job.record.duration if job.remaining is None else max(job.remaining, 1.0)
        self.requeue(job, now, "hibernate", duration)

    def requeue(self, job: StoredJob, now: float, cause: str = "", duration: float | None = None) -> None:
        """`cause` is what ended the attempt, if there was one."""
        record = job.record
        if duration is None:
            duration = job.terms.duration if cause else record.duration
            record.note = ""
        if duration != record.duration:
            record.duration, job.jobspec = duration, with_duration(job.jobspec, duration)
        close_attempt(record, cause, now)
        self._vacate(job)
        record.state, record.hosts, record.cause, job.lapping = "pending", "", "", False
        record.t_start = record.rendezvous = None
        if job.terms.end_together and (array := self.index.arrays.get(job.array)):
            awake = BitMap(job_id - array.first for job_id in array.awake)
            if ended := array.offsets - awake - array.dormant:  # its gang cannot start without them
                self.tasks.revive(array, ended)
        self.reconsider(job)
        self.index.changed(job)

    # Its end

    def release(self, job: StoredJob, now: float, final: bool = False, failed: bool = False) -> None:
        record = job.record
        if record.R is None and not final:
            raise wrong_state(record, "it holds nothing; cancel it instead")
        if job.hibernating and not final:
            self.requeue_hibernated(job, now)
        elif record.R is None:
            self.finish(job, "cancelled", now, "cancel")
        else:
            state: State = "done" if record.cause in ("", "timeout") else "cancelled"
            self.finish(job, state, now, "failed" if failed else "")

    def end(self, job: StoredJob, cause: str, note: str, now: float) -> None:
        """Tell the holder to give the resources back, or end at once a job that has none."""
        record = job.record
        if record.R is None:
            return self.finish(job, "cancelled", now, cause, note)
        if job.unclaimed:
            again = cause == "preempt" or (cause == "gang" and job.regrouping)
            return self.requeue(job, now) if again else self.finish(job, "cancelled", now, cause, note)
        if cause == "cancel":  # whatever is ending it already, it must not come back
            record.retries, job.regrouping = 0, False
            self.regrouping.add(job.gang)
            self.index.changes.jobs[record.id] = job
        if not job.ending:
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

    def dismiss(self, job: StoredJob, cause: str, note: str, now: float) -> None:
        """End a job on request. There is no grace where there has never been a holder to tell."""
        if job.has_holder or job.unclaimed:
            self.end(job, cause, note, now)
        else:
            self.finish(job, "cancelled", now, cause, note)

    def end_gang_of(self, job: StoredJob, now: float, again: bool) -> None:
        """A member has failed. With `again` the gang is to start again, whole."""
        record = job.record
        if not (job.terms.end_together and record.gang):
            return
        note = f"job {record.id} of its gang {how_it_ended(record)}"
        job.regrouping = again
        for other in self.index.members(job.gang):
            if other is not job and not (again and other.record.cause == "cancel"):
                other.regrouping = again and other.record.batch
                if not other.regrouping or other.record.R:
                    other.record.retries = record.retries
                    self.dismiss(other, "gang", note, now)
                else:
                    self.reconsider(other)
                    self.index.changed(other)

    def finish(self, job: StoredJob, state: State, now: float, cause: str = "", note: str = "") -> None:
        record = job.record
        if job.unclaimed:
            record.t_start = None
        if record.R:
            self._vacate(job)
        self._set_cause(job, cause, note)
        record.state, record.t_end, record.held = state, now, False
        record.reason_pending, record.t_estimate = "", None
        self.withholding.jobs.pop(record.id, None)
        self.withholding.leave_gate(record.id, job)
        if job.array:
            self.tasks.ended(job, now)
        if record.batch:
            self.stations.leave(job)
        self.index.changed(job)
        self.watches.ended(job, failed=not succeeded(record))
        if record.gang:
            if not succeeded(record) and record.cause not in ("gang", "scale"):
                self.end_gang_of(job, now, again=False)
            if not (record.cause == "scale" and self._scaled_to_zero(job.gang)):
                self.forget_if_empty(job.gang)

    def _scaled_to_zero(self, gang: GangKey) -> bool:
        roles = self.templates.get(template_key(*gang), {})
        return any(each.t_emptied is not None for each in roles.values())

    def forget_if_empty(self, gang: GangKey) -> None:
        """A gang's templates go with its last member, unless a client holds the gang."""
        alive = gang in self.index.by_gang or gang in self.attended
        if not alive and (name := template_key(*gang)) in self.templates:
            del self.templates[name]
            self.index.changes.parts["templates", name] = None


def template_key(user: int, gang: str) -> str:
    return f"{user}/{gang}"


def _stop_clock(job: StoredJob, now: float) -> None:
    if job.record.expiration is not None:
        job.remaining, job.record.expiration = max(0.0, job.record.expiration - now), None

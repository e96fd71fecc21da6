"""What the methods of every subject need: the manager, its jobs, and the caller's rights to them."""

from fluxsched.api.schema import messages as api
from fluxsched.api.schema.messages import FINISHED, Job
from fluxsched.api.schema.rpc import ApiError, Caller, Code
from fluxsched.manager.job import StoredJob
from fluxsched.manager.lifecycle import wrong_state
from fluxsched.manager.lookup import no_such_job
from fluxsched.manager.manager import Manager
from fluxsched.manager.service import ManagerService


def check_user(caller: Caller, record: Job) -> None:
    if not caller.is_owner and record.user != caller.user:
        raise ApiError(Code.FORBIDDEN, f"job {record.id} is user {record.user}'s, and you are {caller.user}")


def check_priority(caller: Caller, priority: int) -> None:
    if priority > api.DEFAULT_PRIORITY and not caller.is_owner:
        raise ApiError(Code.FORBIDDEN, f"only the owner may give a priority above {api.DEFAULT_PRIORITY}")


class Methods:
    def __init__(self, service: ManagerService) -> None:
        self._service, self._audience = service, service.audience

    @property
    def _manager(self) -> Manager:
        return self._service.manager

    def _changing(self) -> Manager:
        self._service.settle_soon()
        return self._service.manager

    def _find(self, job_id: int) -> StoredJob:
        if (job := self._manager.lookup.find(job_id)) is None:
            raise no_such_job(job_id)
        return job

    def _own(self, caller: Caller, job_id: int) -> StoredJob:
        """One that may be changed, so a dormant task is woken."""
        job = self._find(job_id)
        check_user(caller, job.record)
        if job.array and job.record.state == "pending" and job_id not in self._manager.index.jobs:
            return self._changing().tasks.wake(self._manager.index.arrays[job.array], job_id - job.array)
        return job

    def _active(self, caller: Caller, job_id: int) -> StoredJob:
        job = self._own(caller, job_id)
        if job.record.state in FINISHED:
            raise wrong_state(job.record, "it has ended")
        return job

    def _room(self, caller: Caller) -> int:
        """How many more active jobs the caller may have."""
        if caller.is_owner:
            return 2**53
        manager = self._manager
        active = len(manager.index.by_user.get(caller.user, ())) + manager.tasks.dormant_by_user[caller.user]
        return max(0, manager.settings.max_user_jobs - active)

    def _check_room(self, caller: Caller, count: int) -> None:
        if count > self._room(caller):
            most = self._manager.settings.max_user_jobs
            raise ApiError(Code.REFUSED, f"a user may have {most} active jobs: wait for some to end")

    def _attach(self, caller: Caller, job: StoredJob, tie: bool) -> None:
        if not job.record.batch and (not job.has_holder or (tie and not job.record.tied)):
            job.has_holder, job.record.tied = True, tie or job.record.tied
            job.record.unexecuted = False
            self._changing().index.changed(job)
        self._audience.follow(caller, job.record.id, holder=not job.record.batch)

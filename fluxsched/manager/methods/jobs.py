"""The methods that act on one job, and those of its holder."""

import time

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.messages import FINISHED, Job
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Handler
from fluxsched.formats.duration import parse_duration
from fluxsched.manager.job import GangKey
from fluxsched.manager.launching import note_exit
from fluxsched.manager.lifecycle import check_pausable, wrong_state
from fluxsched.manager.methods.base import Methods
from fluxsched.manager.service import ManagerService


class JobMethods(Methods):
    def __init__(self, service: ManagerService) -> None:
        super().__init__(service)
        self._audience.on_abandoned = self._abandoned
        self._audience.on_gang_abandoned = self._gang_abandoned

    def _gang_abandoned(self, gang: GangKey) -> None:
        self._changing().forget_if_empty(gang)

    def _abandoned(self, job_id: int) -> None:
        if (job := self._manager.index.jobs.get(job_id)) and job.record.tied:
            self._changing().finish(
                job, "cancelled", time.time(), "disconnect", "its holder's connection closed"
            )

    def _held_by_another(self, caller: Caller, job_id: int) -> bool:
        return self._audience.is_held(job_id) and not self._audience.holds(caller, job_id)

    def attach(self, caller: Caller, ref: api.JobRef) -> Job:
        job = self._own(caller, ref.id)
        if job.record.state not in FINISHED:
            self._attach(caller, job, tie=False)
        caller.notify(api.EVENT, api.Event("job", job.record))  # so that a holder need follow only events
        return job.record

    def attach_gang(self, caller: Caller, ref: api.GangRef) -> api.Jobs:
        """Members that join later are tied to the gang's holders only if they are scaled with `tie`."""
        self._audience.hold_gang(caller, gang := (caller.user, ref.gang))
        members = self._manager.index.members(gang)
        for job in members:
            self.attach(caller, api.JobRef(job.record.id))
        caller.streaming = True
        return api.Jobs([job.record for job in members])

    def confirm(self, caller: Caller, wish: api.Confirm) -> Job:
        job = self._own(caller, wish.id)
        if job.record.batch and not self._audience.holds(caller, wish.id):
            raise wrong_state(job.record, "only its keeper can say what its command has done")
        if wish.step in (None, job.record.step):
            self._changing().confirm(job, time.time())
        return job.record

    def release(self, caller: Caller, wish: api.Release) -> Job:
        job = self._own(caller, wish.id)
        if job.record.state not in FINISHED:
            if job.record.batch:
                raise wrong_state(job.record, "batch work ends with its command; cancel it instead")
            if job.record.tied and job.record.R and not wish.final and self._held_by_another(caller, wish.id):
                raise wrong_state(
                    job.record, "its holder still uses it; cancel it, which gives it time to stop"
                )
            note_exit(job, wish.exit)
            self._changing().release(job, time.time(), wish.final, wish.failed)
        elif job.record.state != "done" and not wish.final:
            raise wrong_state(job.record, job.record.note or "it holds nothing")
        return job.record

    def cancel(self, caller: Caller, ref: api.JobRef) -> Job:
        job = self._own(caller, ref.id)
        if job.record.state == "cancelled" or (job.array and job.record.state in FINISHED):
            return job.record
        if job.record.state in FINISHED:
            raise wrong_state(job.record, "it has ended already")
        note = "" if caller.user == job.record.user else f"user {caller.user} cancelled it"
        if self._audience.holds(caller, ref.id) and not job.record.batch:
            self._changing().finish(job, "cancelled", time.time(), "cancel", note)
        else:
            self._changing().dismiss(job, "cancel", note, time.time())
        return job.record

    async def extend(self, caller: Caller, wish: api.Extend) -> Job:
        job, seconds = self._active(caller, wish.id), parse_duration(wish.duration)
        for_another = caller.is_owner and caller.user != job.record.user
        self._manager.check_extension(job, seconds, past_longest=for_another)
        if (end := job.record.expiration) is not None:
            why = await self._service.why_not_until(wish.id, end + seconds)
            job = self._active(caller, wish.id)
            if why:
                raise ApiError(Code.REFUSED, why)
        self._changing().extend(job, seconds, time.time(), past_longest=for_another)
        return job.record

    def hold(self, caller: Caller, ref: api.JobRef) -> Job:
        job = self._active(caller, ref.id)
        self._changing().hold(job, True)
        job.held_by_owner |= caller.user != job.record.user
        self._manager.index.changes.jobs[ref.id] = job
        return job.record

    def unhold(self, caller: Caller, ref: api.JobRef) -> Job:
        job = self._active(caller, ref.id)
        if job.held_by_owner and not caller.is_owner:
            raise ApiError(
                Code.FORBIDDEN, f"the daemon's owner has held job {ref.id}, and alone can let it go"
            )
        self._changing().hold(job, False)
        job.held_by_owner = False
        return job.record

    def pause(
        self, scheduler_pause: Handler[wire.AnyJob, api.Done], caller: Caller, wish: wire.AnyJob
    ) -> object:
        """Refuse at once what the scheduler would learn only from its signal."""
        check_pausable(self._find(wish.id))
        return scheduler_pause(caller, wish)

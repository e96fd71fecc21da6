"""The job manager's JSON-RPC methods: who may do what, and what each answers."""

import time
from collections.abc import Callable, Coroutine
from itertools import chain, islice
from typing import Any

from pyroaring import BitMap

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.messages import FINISHED, Job
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Handler, Handlers, Later
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.idset import format_idset
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.manager import scaling
from fluxsched.manager.draft import Draft
from fluxsched.manager.job import StoredJob, union
from fluxsched.manager.manager import Manager, check_pausable, wrong_state
from fluxsched.manager.service import ManagerService

_MOST_REMEMBERED = 10_000


class ManagerMethods:
    def __init__(self, service: ManagerService) -> None:
        self._service = service
        self._audience = service.audience
        self._audience.on_abandoned = self._abandoned

    def handlers(self) -> Handlers:
        """A scheduler in the same daemon replaces those of its own methods."""
        own = {method: getattr(self, method.name) for method in api.METHODS}
        return dict.fromkeys(wire.METHODS, self._not_the_scheduler) | own

    def _not_the_scheduler(self, caller: Caller, params: object) -> None:
        session = self._service.session
        remedy = (
            "give the --state-dir of its scheduler, `fluxsched serve --connect`"
            if session and session.peer.ready
            else "no scheduler is connected, so jobs wait: start one with `fluxsched serve --connect`"
        )
        raise ApiError(Code.NO_METHOD, f"this daemon is only the job manager; {remedy}")

    @property
    def _manager(self) -> Manager:
        return self._service.manager

    def _changing(self) -> Manager:
        self._service.settle_soon()
        return self._service.manager

    def _find(self, job_id: int) -> StoredJob:
        index = self._manager.index
        job = index.jobs.get(job_id) or index.changes.jobs.get(job_id) or self._service.store.job(job_id)
        if job is None:
            raise ApiError(Code.NOT_FOUND, f"there is no job {job_id}: it never was, or it ended long ago")
        return job

    def _own(self, caller: Caller, job_id: int) -> StoredJob:
        job = self._find(job_id)
        if not caller.is_owner and job.record.user != caller.user:
            raise ApiError(
                Code.FORBIDDEN, f"job {job_id} is user {job.record.user}'s, and you are {caller.user}"
            )
        return job

    def _active(self, caller: Caller, job_id: int) -> StoredJob:
        job = self._own(caller, job_id)
        if job.record.state in FINISHED:
            raise wrong_state(job.record, "it has ended")
        return job

    def _room(self, caller: Caller) -> int:
        """How many more active jobs the caller may have."""
        if caller.is_owner:
            return api.MAX_SUBMIT
        active = len(self._manager.index.by_user.get(caller.user, ()))
        return max(0, min(api.MAX_SUBMIT, self._manager.settings.max_user_jobs - active))

    # Submission

    def submit(self, caller: Caller, wish: api.Submit) -> api.Submitted | Coroutine[Any, Any, api.Submitted]:
        if ids := self._submitted_before(caller, wish):
            return api.Submitted(ids[0])
        drafts = [self._manager.draft(wish.jobspec)]
        session = self._service.session
        if session and self._feasibility_key(drafts[0]) in session.feasible:
            return api.Submitted(self._take(caller, wish, drafts)[0])
        return self._check_and_submit(caller, wish, drafts)

    async def _check_and_submit(self, caller: Caller, wish: api.Submit, drafts: list[Draft]) -> api.Submitted:
        await self._check(drafts)
        return api.Submitted((self._submitted_before(caller, wish) or self._take(caller, wish, drafts))[0])

    async def submit_many(self, caller: Caller, wish: api.SubmitMany) -> api.SubmittedMany:
        if ids := self._submitted_before(caller, wish):
            return api.SubmittedMany(ids)
        if sum(each.count for each in wish.jobs) > api.MAX_SUBMIT:
            raise ApiError(Code.INVALID_PARAMS, f"at most {api.MAX_SUBMIT} jobs can be submitted at once")
        kinds = [self._manager.draft(each.jobspec) for each in wish.jobs]
        await self._check(kinds)
        if ids := self._submitted_before(caller, wish):
            return api.SubmittedMany(ids)
        manager = self._manager
        drafts = [draft for draft, each in zip(kinds, wish.jobs, strict=True) for _ in range(each.count)]
        ids = self._take(caller, wish, drafts)
        if any(draft.ask.gang for draft in kinds):
            jobs = [manager.index.jobs[job_id] for job_id in ids]
            await self._service.why_infeasible(kinds[0].jobspec)  # by its answer the gang has had a verdict
            if self._manager is not manager:
                raise ApiError(Code.STORAGE, "the store could not be written: see whether the jobs are there")
            if denied := next((job for job in jobs if job.record.state == "denied"), None):
                for job in jobs:
                    if job.record.state not in FINISHED:
                        self._changing().finish(job, "denied", time.time(), note=denied.record.note)
                raise ApiError(Code.IMPOSSIBLE, denied.record.note)
        return api.SubmittedMany(ids)

    def _feasibility_key(self, draft: Draft) -> object:
        ends = self._manager.targets.resources.expiration
        return draft.ask if ends else draft.ask.request

    async def _check(self, drafts: list[Draft]) -> None:
        """The scheduler is asked once about each kind of job; most submits never wait for it."""
        for draft in drafts:
            known = self._service.session.feasible if self._service.session else set()
            if (key := self._feasibility_key(draft)) not in known:
                if why := await self._service.why_infeasible(draft.jobspec):
                    self._service.refused_submits += 1
                    raise ApiError(Code.IMPOSSIBLE, why)
                if why is None:
                    return
                if len(known) > _MOST_REMEMBERED:
                    known.clear()
                known.add(key)

    def _submitted_before(self, caller: Caller, wish: api.Submit | api.SubmitMany) -> list[int]:
        if wish.key is None:
            return []
        index = self._manager.index
        first = index.unsaved_keys.get((caller.user, wish.key)) or self._service.store.keyed(
            caller.user, wish.key
        )
        ids = list(range(first.record.id, first.record.id + first.siblings + 1)) if first else []
        if wish.attach or wish.tie:
            for job in filter(None, map(index.jobs.get, ids)):
                self._attach(caller, job, wish.tie)
        return ids

    def _take(self, caller: Caller, wish: api.Submit | api.SubmitMany, drafts: list[Draft]) -> list[int]:
        if not caller.is_owner:
            if wish.priority > api.DEFAULT_PRIORITY:
                raise ApiError(
                    Code.FORBIDDEN, f"only the owner may give a priority above {api.DEFAULT_PRIORITY}"
                )
            if len(drafts) > self._room(caller):
                most = self._manager.settings.max_user_jobs
                raise ApiError(Code.REFUSED, f"a user may have {most} active jobs: wait for some to end")
        manager = self._changing()
        manager.check_caps(drafts, caller.user)
        jobs = manager.submit(drafts, caller.user, wish.priority, time.time(), wish.key, wish.hold)
        if wish.attach or wish.tie:
            for job in jobs:
                self._attach(caller, job, wish.tie)
        return [job.record.id for job in jobs]

    # Holders

    def _attach(self, caller: Caller, job: StoredJob, tie: bool) -> None:
        if not job.has_holder or (tie and not job.record.tied):
            job.has_holder, job.record.tied = True, tie or job.record.tied
            self._changing().index.changed(job)
        self._audience.follow(caller, job.record.id, holder=True)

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

    def confirm(self, caller: Caller, wish: api.Confirm) -> Job:
        job = self._own(caller, wish.id)
        if wish.step in (None, job.record.step):
            self._changing().confirm(job, time.time())
        return job.record

    def release(self, caller: Caller, wish: api.Release) -> Job:
        job = self._own(caller, wish.id)
        if job.record.state not in FINISHED:
            if job.record.tied and job.record.R and not wish.final and self._held_by_another(caller, wish.id):
                raise wrong_state(
                    job.record, "its holder still uses it; cancel it, which gives it time to stop"
                )
            self._changing().release(job, time.time(), wish.final, wish.failed)
        elif job.record.state != "done" and not wish.final:
            raise wrong_state(job.record, job.record.note or "it holds nothing")
        return job.record

    def cancel(self, caller: Caller, ref: api.JobRef) -> Job:
        job = self._own(caller, ref.id)
        if job.record.state == "cancelled":
            return job.record
        if job.record.state in FINISHED:
            raise wrong_state(job.record, "it has ended already")
        note = "" if caller.user == job.record.user else f"user {caller.user} cancelled it"
        if self._audience.holds(caller, ref.id):
            self._changing().finish(job, "cancelled", time.time(), "cancel", note)
        else:
            scaling.dismiss(self._changing(), job, "cancel", note, time.time())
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

    def scale(self, caller: Caller, wish: api.Scale) -> api.Scaled:
        user = caller.user if wish.user is None else wish.user
        if user != caller.user and not caller.is_owner:
            raise ApiError(Code.FORBIDDEN, "only the daemon's owner may scale another user's gang")
        scaled = scaling.scale(self._changing(), user, wish, time.time(), self._room(caller))
        for job_id in scaled.added if wish.tie else ():
            self._attach(caller, self._manager.index.jobs[job_id], tie=True)
        return scaled

    def pause(
        self, scheduler_pause: Handler[wire.AnyJob, api.Done], caller: Caller, wish: wire.AnyJob
    ) -> object:
        """Refuse at once what the scheduler would learn only from its signal."""
        check_pausable(self._find(wish.id))
        return scheduler_pause(caller, wish)

    # Reading

    def record(self, job_id: int) -> Job:
        return self._find(job_id).record

    def job(self, caller: Caller, ref: api.JobRef) -> Job:
        return self._find(ref.id).record

    def wait(self, caller: Caller, ref: api.JobRef) -> Job | Later[Job]:
        record = self._find(ref.id).record
        return self._audience.wait(caller, ref.id) if record.state == "pending" else record

    def jobs(self, caller: Caller, wish: api.JobFilter) -> api.Jobs:
        index = self._manager.index
        jobs = list((index.jobs if wish.user is None else index.by_user.get(wish.user, {})).values())
        if wish.finished:
            unsaved = [job for job in index.changes.jobs.values() if job.record.state in FINISHED]
            ended = [job for job in reversed(unsaved) if wish.user in (None, job.record.user)]
            jobs += (ended + self._service.store.finished(wish.user, wish.finished))[: wish.finished]
        return api.Jobs([job.record for job in jobs])

    def withheld(self, caller: Caller, wish: api.WithheldWish) -> api.Withheld:
        manager = self._manager
        ids = sorted(islice(chain(manager.capped, manager.held), wish.limit))
        records = [manager.index.jobs[job_id].record for job_id in ids]
        return api.Withheld(len(manager.capped) + len(manager.held), records)

    def usage(self, caller: Caller, _: api.Nothing) -> api.Usage:
        return api.Usage(self._manager.shares.usage(time.time()))

    def watch(self, caller: Caller, wish: api.Watch) -> api.Done:
        if wish.ids is None:
            self._audience.watch_everything(caller)
        for job in [self._find(job_id) for job_id in dict.fromkeys(wish.ids or ())]:
            caller.notify(api.EVENT, api.Event("job", job.record))
            if job.record.state not in FINISHED:
                self._audience.follow(caller, job.record.id, holder=False)
        caller.streaming = True
        return api.Done()

    # Execution targets

    def resources(self, caller: Caller, _: object) -> api.Resources:
        targets = self._manager.targets
        entries = union(job.record.R for job in self._manager.index.jobs.values() if job.record.R)
        busy = BitMap.union(BitMap(), BitMap(), *(entry.ranks for entry in entries))
        return api.Resources(
            format_idset(targets.up),
            format_idset(targets.down),
            format_idset(busy),
            format_idset(targets.shrunk),
            {reason: format_idset(ranks) for reason, ranks in targets.drained.items() if reason and ranks},
            targets.resources.subset(targets.resources.ranks).to_r(),
            ResourceSet(entries, busy, targets.resources.hosts).to_r(),
        )

    def _change_targets(
        self, caller: Caller, wish: api.Targets, change: Callable[[BitMap], None]
    ) -> api.Resources:
        change(self._manager.targets.select(wish.targets))
        self._changing().targets_changed()
        self._audience.resources_changed(resources := self.resources(caller, None))
        return resources

    def drain(self, caller: Caller, wish: api.Targets) -> api.Resources:
        return self._change_targets(
            caller, wish, lambda ranks: self._manager.targets.drain(ranks, wish.reason)
        )

    def undrain(self, caller: Caller, wish: api.Targets) -> api.Resources:
        return self._change_targets(caller, wish, self._manager.targets.undrain)

    def shrink(self, caller: Caller, wish: api.Targets) -> api.Resources:
        if self._service.session:
            self._service.session.feasible = set()
        return self._change_targets(caller, wish, self._manager.targets.shrink)

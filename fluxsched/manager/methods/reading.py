"""The methods that read jobs, wait for them or watch them."""

from itertools import islice

from msgspec.structs import replace

from fluxsched.api.schema import messages as api
from fluxsched.api.schema.messages import FINISHED, Job, has_failed
from fluxsched.api.schema.rpc import Caller, Later
from fluxsched.formats.idset import format_idset
from fluxsched.manager.arrays import Array
from fluxsched.manager.job import StoredJob
from fluxsched.manager.methods.base import Methods

_DORMANT_LISTED = 1000  # tasks that are not near their turn, in one answer


class ReadingMethods(Methods):
    def record(self, job_id: int) -> Job:
        return self._shown(self._find(job_id))

    def _shown(self, job: StoredJob) -> Job:
        """A dormant task's reason is not kept anywhere."""
        if job.array and job.record.state == "pending" and job.record.id not in self._manager.index.jobs:
            job.record.reason_pending = self._manager.withholding.reason(job)
        return job.record

    def job(self, caller: Caller, ref: api.JobRef) -> Job:
        return self.record(ref.id)

    def wait(self, caller: Caller, ref: api.JobRef) -> Job | Later[Job]:
        record = self.record(ref.id)
        return self._audience.wait(caller, ref.id) if record.state == "pending" else record

    def jobs(self, caller: Caller, wish: api.JobFilter) -> api.Jobs:
        index = self._manager.index
        if wish.failed:
            ended = self._ended(wish, wish.finished or _DORMANT_LISTED)
            return api.Jobs(ended)
        active = index.jobs if wish.user is None else index.by_user.get(wish.user, {})
        records = [job.record for job in active.values()]
        arrays = [array for array in index.arrays.values() if wish.user in (None, array.model.record.user)]
        dormant = (array.task(offset) for array in arrays for offset in array.dormant)
        records += map(self._shown, islice(dormant, _DORMANT_LISTED))
        if wish.finished:
            records += self._ended(wish, wish.finished)
            stored = self._service.store.finished_arrays(wish.user, wish.finished)
            over = {array.first: array for array in (*stored, *index.ended_arrays.values())}
            arrays += [
                each
                for each in over.values()
                if wish.user in (None, each.model.record.user) and each.first not in index.arrays
            ]
        return api.Jobs(records, [self._array_record(array) for array in arrays])

    def _ended(self, wish: api.JobFilter, limit: int) -> list[Job]:
        """The latest first. A stored end may have been retried since."""
        manager = self._manager
        unsaved = manager.index.changes.jobs
        stored = self._service.store.finished(wish.user, limit, wish.failed)
        records = [
            job.record
            for job in (*reversed(unsaved.values()), *(job for job in stored if job.record.id not in unsaved))
            if job.record.state in FINISHED and wish.user in (None, job.record.user)
        ]
        chosen = (record for record in records if has_failed(record) or not wish.failed)
        return list(islice((record for record in chosen if record.id not in manager.lookup), limit))

    def _array_record(self, array: Array) -> api.ArrayRecord:
        task = replace(array.model.record, t_end=array.t_end, held=bool(array.held))
        if array.t_end is not None:
            end = array.dropped[-1] if array.dropped else None
            task.state, task.cause, task.note = (end.state, end.cause, end.note) if end else ("done", "", "")
        elif array.dormant or array.awake:
            first = next((job for job in array.awake.values() if job.record.R is None), None)
            waiting = first or (array.task(array.dormant.min()) if array.dormant else None)
            if waiting:
                task.reason_pending, task.t_estimate = (
                    self._shown(waiting).reason_pending,
                    waiting.record.t_estimate,
                )
        progress = array.progress(array.offsets)
        return api.ArrayRecord(task.array, format_idset(array.indices), progress, task, array.max_running)

    def withheld(self, caller: Caller, wish: api.WithheldWish) -> api.Withheld:
        manager = self._manager
        kept, arrays = manager.withholding.jobs, manager.index.arrays.values()
        records = [manager.index.jobs[job_id].record for job_id in islice(kept, wish.limit)]
        fronts = (array.task(array.dormant.min()) for array in arrays if array.dormant)
        records += map(self._shown, islice(fronts, wish.limit - len(records)))
        dormant = manager.tasks.dormant_by_user.total()
        return api.Withheld(len(kept) + dormant, sorted(records, key=lambda record: record.id))

    def watch(self, caller: Caller, wish: api.Watch) -> api.Done:
        if wish.ids is None:
            caller.listen()
        for record in [self.record(job_id) for job_id in dict.fromkeys(wish.ids or ())]:
            caller.notify(api.EVENT, api.Event("job", record))
            if record.state not in FINISHED:
                self._audience.follow(caller, record.id, holder=False)
        caller.streaming = True
        return api.Done()

    def explain(self, job_id: int) -> tuple[Job, str]:
        """A job, and what it waits for: from each dependency on to a job that runs or waits for resources."""
        job = self._find(job_id)
        record = self._shown(job)
        steps = [record.reason_pending or record.note]
        while (cause := self._awaited(job)) and len(steps) <= 8:
            job = cause
            shown = self._shown(job)
            doing = shown.reason_pending if shown.state == "pending" else ""
            if doing.startswith("it "):
                steps.append(f"job {shown.id}{doing.removeprefix('it')}")
            else:
                steps.append(f"job {shown.id} is {shown.state}" + (doing and f": {doing}"))
        return record, "; ".join(steps) + ("; and so on" if cause else "")

    def _awaited(self, job: StoredJob) -> StoredJob | None:
        manager = self._manager
        if job.record.state != "pending" or job.record.held or not job.gate:
            return None
        for dependency in manager.withholding.gates[job.gate].open:
            selection = manager.lookup.select(list(dependency.runs))
            for _, found in manager.lookup.outcomes(selection.plain):
                if isinstance(found, StoredJob):
                    return found
            for array, offsets in selection.tasks:
                for job_id, task in array.awake.items():
                    if job_id - array.first in offsets:
                        return task
                if dormant := offsets & array.dormant:
                    return array.task(dormant.min())
        return None

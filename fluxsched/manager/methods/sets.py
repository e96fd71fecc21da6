"""The methods that take a set of jobs: an idset, an array or a gang."""

import asyncio
import time
from collections.abc import Iterable, Iterator

from pyroaring import BitMap

from fluxsched.api.schema.batch_messages import Changed, JobSet, Join, Joined
from fluxsched.api.schema.id_sets import Runs, idset_of_runs, parse_ids
from fluxsched.api.schema.messages import succeeded
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Later
from fluxsched.formats.errors import quoted
from fluxsched.formats.idset import sorted_runs
from fluxsched.manager import retrying
from fluxsched.manager.arrays import Array, Dropped
from fluxsched.manager.dependencies import Dependency
from fluxsched.manager.gates import Watch
from fluxsched.manager.job import StoredJob
from fluxsched.manager.lookup import Selection, no_such_job
from fluxsched.manager.methods.base import Methods, check_user
from fluxsched.manager.methods.launchers import LauncherMethods
from fluxsched.manager.service import ManagerService

_FAILURES_SHOWN = 10


def _runs_of(jobs: Iterable[StoredJob]) -> Runs:
    return [(job.record.id, job.record.id) for job in jobs]


class SetMethods(Methods):
    def __init__(self, service: ManagerService, launchers: LauncherMethods) -> None:
        super().__init__(service)
        self._launchers = launchers
        self._joins: dict[Watch, tuple[Caller, Later[Joined], asyncio.TimerHandle | None]] = {}
        self._joiners: set[Caller] = set()
        service.after_going_back.append(self._refuse_joins)

    def _runs(self, caller: Caller, wish: JobSet) -> Runs:
        if bool(wish.ids) + bool(wish.gang) + (wish.array is not None) != 1:
            raise ApiError(Code.INVALID_PARAMS, "give one of ids, array and gang")
        if wish.array is not None:
            record = self._find(wish.array).record
            return parse_ids(record.array or str(record.id))
        if not wish.gang:
            return parse_ids(wish.ids)
        index = self._manager.index
        ids = {job.record.id for job in index.members((caller.user, wish.gang))}
        for array in index.arrays.values():
            if array.model.gang == (caller.user, wish.gang):
                ids.update(range(array.first, array.last + 1))
        if not ids:
            raise ApiError(Code.NOT_FOUND, f"you have no gang {quoted(wish.gang)}: see `fluxsched gangs`")
        return sorted_runs(sorted(ids))

    def _select(self, runs: Runs) -> Selection:
        selection = self._manager.lookup.select(runs)
        if (unknown := self._manager.lookup.tally(selection).unknown) is not None:
            raise no_such_job(unknown)
        return selection

    def _own_active(self, caller: Caller, wish: JobSet) -> tuple[list[StoredJob], list[tuple[Array, BitMap]]]:
        """The jobs that are awake, and the dormant tasks."""
        selection = self._select(self._runs(caller, wish))
        jobs = [
            job for _, job in self._manager.lookup.outcomes(selection.plain) if isinstance(job, StoredJob)
        ]
        dormant = [(array, offsets & array.dormant) for array, offsets in selection.tasks]
        for array, offsets in selection.tasks:
            jobs += [job for job_id, job in array.awake.items() if job_id - array.first in offsets]
        for job in jobs + [array.model for array, offsets in dormant if offsets]:
            check_user(caller, job.record)
        return jobs, [(array, offsets) for array, offsets in dormant if offsets]

    def cancel_many(self, caller: Caller, wish: JobSet) -> Changed:
        jobs, dormant = self._own_active(caller, wish)
        manager, now, runs = self._changing(), time.time(), _runs_of(jobs)

        def note(job: StoredJob) -> str:
            return "" if caller.user == job.record.user else f"user {caller.user} cancelled it"

        for array, offsets in dormant:
            end = Dropped(BitMap(), "cancelled", "cancel", note(array.model), now)
            runs += array.ids_of(manager.tasks.drop(array, offsets, end))
        for job in jobs:
            if job.record.t_end is None:  # it may have ended with its gang
                manager.dismiss(job, "cancel", note(job), now)
        return Changed(idset_of_runs(runs))

    def hold_many(self, caller: Caller, wish: JobSet) -> Changed:
        return self._set_held(caller, wish, True)

    def unhold_many(self, caller: Caller, wish: JobSet) -> Changed:
        return self._set_held(caller, wish, False)

    def _set_held(self, caller: Caller, wish: JobSet, held: bool) -> Changed:
        jobs, dormant = self._own_active(caller, wish)
        jobs = [job for job in jobs if job.record.state == "pending"]
        touched = jobs + [array.model for array, _ in dormant]
        if not (held or caller.is_owner) and any(job.held_by_owner for job in touched):
            raise ApiError(
                Code.FORBIDDEN, "the daemon's owner has held some of them, and alone can let them go"
            )
        manager, runs = self._changing(), _runs_of(jobs)
        for job in touched:
            job.held_by_owner = held and (job.held_by_owner or caller.user != job.record.user)
        for job in jobs:
            manager.hold(job, held)
            manager.index.changes.jobs[job.record.id] = job
        for array, offsets in dormant:
            array.held = array.held | offsets if held else array.held - offsets
            manager.tasks.changed(array)
            runs += array.ids_of(offsets)
        return Changed(idset_of_runs(runs))

    # Retrying

    def retry(self, caller: Caller, wish: JobSet) -> Changed:
        """Also what was cancelled because it depended on these."""
        manager, now = self._changing(), time.time()
        self._service.settle()  # so that what has just ended has had its consequences
        selection = self._select(self._runs(caller, wish))
        ended = [
            self._find(job_id)
            for job_id, found in manager.lookup.outcomes(selection.plain)
            if not isinstance(found, StoredJob) and found
        ]
        tasks = [(array, offsets & array.failed) for array, offsets in selection.tasks]
        models = ended + [array.model for array, offsets in tasks if offsets]
        for job in models:
            if job.record.user != caller.user:  # not even the owner starts work in another's name
                raise ApiError(Code.FORBIDDEN, f"job {job.record.id} is user {job.record.user}'s to retry")
            if not job.record.batch:
                raise ApiError(Code.WRONG_STATE, f"job {job.record.id} is not batch work: submit it again")
        self._check_room(caller, len(ended) + sum(len(offsets) for _, offsets in tasks))
        runs = _runs_of(ended)
        work: list[tuple[int, StoredJob | tuple[Array, BitMap]]] = [(job.record.id, job) for job in ended]
        for _, each in sorted(work + [(part[0].first, part) for part in tasks], key=lambda pair: pair[0]):
            if isinstance(each, StoredJob):
                retrying.retry_job(manager, each, now)
            else:
                runs += each[0].ids_of(retrying.retry_tasks(manager, *each, now))
        if runs:
            runs += retrying.retry_dependents(manager, runs, self._casualties(caller.user, min(runs)[0]), now)
        return Changed(idset_of_runs(runs), self._launchers.unserved(caller.user))

    def _casualties(self, user: int, after: int) -> Iterator[StoredJob | Array]:
        manager = self._manager
        changes = manager.index.changes
        ids = {*self._service.store.unstarted_programs(user, after), *changes.jobs, *changes.arrays}
        for job_id in sorted(each for each in ids if each > after):
            job = self._find(job_id)
            if job.record.user != user or not job.record.batch or succeeded(job.record):
                continue
            if not job.array and job.record.cause == "dependency":
                yield job
            elif job.array == job_id:
                (array,) = manager.lookup.arrays(job_id, job_id)
                if any(end.cause == "dependency" for end in array.dropped):
                    yield array

    # Waiting

    def join(self, caller: Caller, wish: Join) -> Joined | Later[Joined]:
        runs = self._runs(caller, wish)
        if (
            not (joined := self._joined(caller, self._select(runs))).progress.waiting
            + joined.progress.running
        ):
            return joined
        if wish.timeout == 0:
            return joined
        watch = Watch(Dependency("afterany", tuple(runs)), lambda verdict: self._answer_join(watch))
        self._manager.watches.judge(watch, time.time())
        loop = asyncio.get_running_loop()
        timer = loop.call_later(wish.timeout, self._answer_join, watch) if wish.timeout else None
        self._joins[watch] = caller, (later := Later[Joined]()), timer
        if caller not in self._joiners:
            self._joiners.add(caller)
            caller.on_close.append(lambda: self._joiner_left(caller))
        return later

    def _joined(self, caller: Caller, selection: Selection) -> Joined:
        tally = self._manager.lookup.tally(selection)
        failures = map(self._manager.lookup.find, sorted(tally.failures)[:_FAILURES_SHOWN])
        records = [job.record for job in failures if job]
        return Joined(tally.progress, records, self._launchers.unserved(caller.user))

    def _close_join(self, watch: Watch) -> tuple[Caller, Later[Joined]]:
        caller, later, timer = self._joins.pop(watch)
        if timer:
            timer.cancel()
        return caller, later

    def _answer_join(self, watch: Watch) -> None:
        self._manager.watches.forget(watch)
        caller, later = self._close_join(watch)
        later.resolve(self._joined(caller, self._manager.lookup.select(list(watch.dependency.runs))))

    def _joiner_left(self, caller: Caller) -> None:
        self._joiners.remove(caller)
        for watch in [watch for watch, (asker, *_) in self._joins.items() if asker is caller]:
            self._manager.watches.forget(watch)
            self._close_join(watch)

    def _refuse_joins(self) -> None:
        for watch in list(self._joins):
            self._close_join(watch)[1].resolve(
                ApiError(Code.STORAGE, "the store could not be written: ask again")
            )

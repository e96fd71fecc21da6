"""The methods that make jobs."""

import asyncio
import posixpath
import time
from collections.abc import Coroutine, Hashable, Sequence
from functools import lru_cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.api.schema import messages as api
from fluxsched.api.schema.batch_messages import MAX_TASKS, Batch, Batched, Program
from fluxsched.api.schema.messages import FINISHED
from fluxsched.api.schema.rpc import ApiError, Caller, Code
from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import parse_idset
from fluxsched.formats.jobspec import MAX_DURATION, parse_jobspec
from fluxsched.manager import scaling
from fluxsched.manager.arrays import WINDOW
from fluxsched.manager.draft import SMALL_JOBSPEC, Draft, check_copies, hibernation
from fluxsched.manager.intake import Submission, shown_command, submit_array, submit_jobs
from fluxsched.manager.job import NO_TERMS, StoredJob, Terms, name_and_command, with_duration, with_host
from fluxsched.manager.methods.base import Methods, check_priority
from fluxsched.manager.methods.launchers import LauncherMethods
from fluxsched.manager.service import ManagerService

MAX_PROGRAM = 4 * 2**20

_DRAFTS_A_TURN = 100
_MOST_REMEMBERED = 10_000

T = TypeVar("T", bound=Hashable)
Wish = api.Submit | api.SubmitMany | Batch


class SubmissionMethods(Methods):
    def __init__(self, service: ManagerService, launchers: LauncherMethods) -> None:
        super().__init__(service)
        self._launchers = launchers

    def submit(self, caller: Caller, wish: api.Submit) -> api.Submitted | Coroutine[Any, Any, api.Submitted]:
        if ids := self._submitted_before(caller, wish):
            return api.Submitted(ids[0])
        draft = self._manager.draft(wish.jobspec)
        if self._known_to_fit(draft, caller.user):
            return api.Submitted(self._take(caller, wish, [(draft, 1)])[0])
        return self._check_and_submit(caller, wish, draft)

    async def _check_and_submit(self, caller: Caller, wish: api.Submit, draft: Draft) -> api.Submitted:
        await self._check([draft], caller.user)
        return api.Submitted(
            (self._submitted_before(caller, wish) or self._take(caller, wish, [(draft, 1)]))[0]
        )

    async def submit_many(self, caller: Caller, wish: api.SubmitMany) -> api.SubmittedMany:
        if ids := self._submitted_before(caller, wish):
            return api.SubmittedMany(list(ids))
        if sum(each.count for each in wish.jobs) > api.MAX_SUBMIT:
            raise ApiError(Code.INVALID_PARAMS, f"at most {api.MAX_SUBMIT} jobs can be submitted at once")
        kinds = []
        for number, each in enumerate(wish.jobs, 1):
            kinds.append(replace(self._manager.draft(each.jobspec), priority=each.priority))
            if not number % _DRAFTS_A_TURN:
                await asyncio.sleep(0)
        await self._check(kinds, caller.user)
        if not (ids := self._submitted_before(caller, wish)):
            ids = self._take(
                caller, wish, [(kind, each.count) for kind, each in zip(kinds, wish.jobs, strict=True)]
            )
            await self._await_gang(kinds, caller.user, ids)
        return api.SubmittedMany(list(ids))

    async def batch(self, caller: Caller, wish: Batch) -> Batched:
        host = self._launchers.host(wish.host)
        if not (ids := self._submitted_before(caller, wish)):
            draft = self._batch_draft(wish.jobspec, host)
            await self._check([draft], caller.user)
            if not (ids := self._submitted_before(caller, wish)):
                ids = self._take_batch(caller, wish, draft, host)
                await self._await_gang([draft], caller.user, ids)
        return Batched(ids[0], len(ids), host, self._launchers.is_served((caller.user, host)))

    def _batch_draft(self, jobspec: Raw, host: str) -> Draft:
        if len(self._manager.targets.resources.ranks) > 1:
            parse_jobspec(jobspec)
            jobspec = with_host(jobspec, host)
        return self._manager.draft(jobspec)

    async def scale(self, caller: Caller, wish: api.Scale) -> api.Scaled:
        user = caller.user if wish.user is None else wish.user
        if user != caller.user and not caller.is_owner:
            raise ApiError(Code.FORBIDDEN, "only the daemon's owner may scale another user's gang")
        if wish.jobspec:
            check_priority(caller, wish.priority)
            await self._check([draft := self._manager.draft(wish.jobspec)], user)
            self._manager.watches.check(draft.dependencies)
        scaled = scaling.scale(self._changing(), user, wish, time.time(), self._room(caller))
        for job_id in scaled.added if wish.tie else ():
            self._attach(caller, self._manager.index.jobs[job_id], tie=True)
        return scaled

    # Whether it could ever run

    def _known_to_fit(self, draft: Draft, user: int) -> bool:
        session = self._service.session
        return session is not None and session.feasible.get(_kind(draft, user), -1) >= draft.duration

    async def _check(self, drafts: list[Draft], user: int) -> None:
        """The scheduler is asked once about each kind of job; most submits never wait for it."""
        for draft in drafts:
            if self._known_to_fit(draft, user):
                continue
            known, kind = self._service.session.feasible if self._service.session else {}, _kind(draft, user)
            if kind in known:  # its time limits grow, so one answer should cover the next ones too
                longer = min(2 * draft.duration, MAX_DURATION)
                trial = replace(draft, jobspec=with_duration(draft.jobspec, longer))
                if await self._service.why_infeasible(trial, user) == "":
                    known[kind] = longer
                    continue
            if why := await self._service.why_infeasible(draft, user):
                self._service.refused_submits += 1
                raise ApiError(Code.IMPOSSIBLE, why)
            if why is None:
                return
            if len(known) > _MOST_REMEMBERED:
                known.clear()
            if len(draft.jobspec) <= 4 * SMALL_JOBSPEC:
                known[kind] = draft.duration

    async def _await_gang(self, kinds: list[Draft], user: int, ids: Sequence[int]) -> None:
        """A gang that can never run is an error too, though each member could."""
        if not any(draft.ask.gang for draft in kinds):
            return
        manager = self._manager
        self._service.settle()  # which wakes an array's tasks
        jobs = [job for job in map(manager.index.jobs.get, ids) if job]
        await self._service.why_infeasible(kinds[0], user)  # by its answer the gang has had a verdict
        if self._manager is not manager:
            raise ApiError(Code.STORAGE, "the store could not be written: see whether the jobs are there")
        if denied := next((job for job in jobs if job.record.state == "denied"), None):
            for job in jobs:
                if job.record.state not in FINISHED:
                    self._changing().finish(job, "denied", time.time(), note=denied.record.note)
            raise ApiError(Code.IMPOSSIBLE, denied.record.note)

    # Taking it

    def _submitted_before(self, caller: Caller, wish: Wish) -> range:
        if wish.key is None:
            return range(0)
        index, store = self._manager.index, self._service.store
        first = index.unsaved_keys.get((caller.user, wish.key)) or store.keyed(caller.user, wish.key)
        ids = range(first.record.id, first.record.id + first.siblings + 1) if first else range(0)
        if not isinstance(wish, Batch):
            self._attach_all(caller, wish, [job for job in map(index.jobs.get, ids) if job])
        return ids

    def _attach_all(self, caller: Caller, wish: api.Submit | api.SubmitMany, jobs: list[StoredJob]) -> None:
        for job in jobs if wish.attach or wish.tie else ():
            self._attach(caller, job, wish.tie)

    def _admit(self, caller: Caller, wish: Wish, kinds: list[tuple[Draft, int]]) -> Submission:
        """All that can still refuse a request."""
        for draft, _ in kinds:
            check_priority(caller, wish.priority if draft.priority is None else draft.priority)
            if wish.end_together and not draft.ask.gang:
                raise FormatError("only a gang's members can end together: set sched.gang.name and .min")
        self._check_room(caller, sum(count for _, count in kinds))
        self._manager.watches.check(each for draft, _ in kinds for each in draft.dependencies)
        asked = Submission(caller.user, wish.priority, time.time(), wish.key, wish.hold)
        if wish.end_together or wish.hibernate_at_limit:
            asked.terms = _terms(wish, [draft for draft, _ in kinds])
        return asked

    def _take(
        self, caller: Caller, wish: api.Submit | api.SubmitMany, kinds: list[tuple[Draft, int]]
    ) -> range:
        check_copies(kinds)
        asked = self._admit(caller, wish, kinds)
        if isinstance(wish, api.Submit) and wish.executes:
            asked.command = shown_command(name_and_command(wish.jobspec)[1])
            asked.terms = replace(asked.terms, log=wish.executes.log)
        drafts = [draft for draft, count in kinds for _ in range(count)]
        jobs = submit_jobs(self._changing(), drafts, asked)
        self._attach_all(caller, wish, jobs)
        return range(jobs[0].record.id, jobs[-1].record.id + 1)

    def _take_batch(self, caller: Caller, wish: Batch, draft: Draft, host: str) -> range:
        indices, program = _read_array(wish, draft), wish.program
        count = len(indices) or 1
        check_copies([(draft, count if draft.ask.gang else min(count, 4 * WINDOW))])
        asked = self._admit(caller, wish, [(draft, count)])
        asked.program = _checked(program)
        asked.command = shown_command([_readable(program, word) for word in program.command])
        log = _readable(program, posixpath.join(program.cwd, program.log))
        asked.terms = replace(asked.terms, host=host, log=log, retries=wish.retries, duration=draft.duration)
        asked.command, asked.terms = _shared(asked.command), _shared(asked.terms)
        if len(draft.jobspec) <= SMALL_JOBSPEC:
            draft.jobspec = _shared_jobspec(bytes(draft.jobspec))
        if indices:
            first = submit_array(self._changing(), draft, indices, wish.max_running, asked).first
        else:
            first = submit_jobs(self._changing(), [draft], asked)[0].record.id
        return range(first, first + count)


def _shared(value: T) -> T:
    """An equal one, of those seen lately: a script that calls `batch` in a loop repeats itself."""
    return cast(T, _first_seen(value))


_first_seen = lru_cache(maxsize=256, typed=True)(lambda value: value)
_shared_jobspec = lru_cache(maxsize=256)(Raw)


def _kind(draft: Draft, user: int) -> object:
    """A job with no time limit gets its queue's longest, so it says nothing of those that name one."""
    return draft.ask.request, draft.ask.queue, draft.ask.team, draft.ask.bank, user, not draft.duration


def _terms(wish: Wish, drafts: list[Draft]) -> Terms:
    terms, draft = replace(NO_TERMS, end_together=wish.end_together), drafts[0]
    if not wish.hibernate_at_limit:
        return terms
    if not draft.duration or any(other.duration != draft.duration for other in drafts):
        raise FormatError("to hibernate at its time limit a job needs one, and the same for all of a request")
    how = hibernation(draft.jobspec)
    lead = min(how.grace, draft.duration / 2)
    return replace(
        terms, duration=draft.duration, laps=wish.hibernate_at_limit, lap_signal=how.signal, lap_lead=lead
    )


def _read_array(wish: Batch, draft: Draft) -> BitMap:
    if not wish.array:
        if wish.max_running:
            raise FormatError("only an array can have a bound on its running tasks")
        return BitMap()
    indices, most = parse_idset(wish.array), api.MAX_SUBMIT if draft.ask.gang else MAX_TASKS
    if not 0 < len(indices) <= most:
        raise FormatError(f"an array has 1 to {most} tasks, not {len(indices)}")
    if draft.ask.gang and 0 < wish.max_running < draft.ask.gang.min:
        raise FormatError(f"a gang of {draft.ask.gang.min} cannot run {wish.max_running} at a time")
    return indices


def _checked(program: Program) -> bytes:
    if len(text := msgspec.json.encode(program)) > MAX_PROGRAM:
        raise FormatError(f"the command and its environment are over the limit of {MAX_PROGRAM // 2**20} MiB")
    words = [*program.command, program.cwd, program.log, *program.environment, *program.environment.values()]
    if any("\0" in word for word in words) or any("=" in name or not name for name in program.environment):
        raise FormatError(
            "a command or its environment cannot hold a NUL, or a variable without a plain name"
        )
    if program.latin1 and max(map(ord, "".join(words))) > 255:
        raise FormatError("with latin1, each character of a program stands for one byte")
    return text


def _readable(program: Program, text: str) -> str:
    return text.encode("latin-1").decode(errors="replace") if program.latin1 else text

"""Turns drafts into jobs and arrays."""

from collections.abc import Sequence

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.api.schema.messages import Job
from fluxsched.formats.idset import format_runs
from fluxsched.formats.share import WHOLE
from fluxsched.manager.arrays import Array
from fluxsched.manager.dependencies import Dependency
from fluxsched.manager.draft import Draft
from fluxsched.manager.job import NO_TERMS, StoredJob, Terms
from fluxsched.manager.lifecycle import Lifecycle

_LONGEST_COMMAND = 1000  # characters that a record shows


class Submission(Struct):
    """What the jobs of one request have in common."""

    user: int
    priority: int
    now: float
    key: str | None = None
    hold: bool = False
    terms: Terms = NO_TERMS
    command: tuple[str, ...] = ()
    program: bytes = b""  # for batch work


def shown_command(words: Sequence[str]) -> tuple[str, ...]:
    shown: list[str] = []
    room = _LONGEST_COMMAND
    for word in words:
        if (room := room - len(word) - 1) < 0:
            return (*shown, word[:room] + "...")
        shown.append(word)
    return tuple(shown)


def _job(job_id: int, draft: Draft, asked: Submission) -> StoredJob:
    ask = draft.ask
    priority = asked.priority if draft.priority is None else draft.priority
    record = Job(job_id, "pending", asked.user, priority, asked.now, None, draft.name, ask.queue)
    record.duration, record.team = draft.duration, ask.team
    record.gpu_share = ask.request.gpu_share / WHOLE
    record.nodes, record.cores, record.gpus = draft.least
    if ask.gang:
        record.gang, record.role = ask.gang.name, ask.role
    record.unexecuted = draft.has_command and not asked.command
    if asked.command:
        record.command, record.batch, record.retries = asked.command, bool(asked.program), asked.terms.retries
    return StoredJob(record, draft.jobspec, terms=asked.terms)


def _set_key(manager: Lifecycle, first: StoredJob, count: int, asked: Submission) -> None:
    if asked.program:
        manager.index.changes.programs[first.record.id] = asked.program
    if asked.key is not None:
        first.key, first.siblings = asked.key, count - 1
        manager.index.unsaved_keys[asked.user, asked.key] = first


def submit_jobs(manager: Lifecycle, drafts: list[Draft], asked: Submission) -> list[StoredJob]:
    jobs = [_job(job_id, draft, asked) for job_id, draft in enumerate(drafts, manager.take_ids(len(drafts)))]
    gated: dict[int, tuple[tuple[Dependency, ...], dict[int, StoredJob]]] = {}
    for job, draft in zip(jobs, drafts, strict=True):
        job.record.held = asked.hold
        if draft.dependencies:
            gated.setdefault(id(draft), (draft.dependencies, {}))[1][job.record.id] = job
    for dependencies, members in gated.values():
        manager.withholding.put_behind_gate(members, dependencies, asked.now)
    for job in jobs:
        manager.enter(job)
        manager.index.changed(job)
    _set_key(manager, jobs[0], len(jobs), asked)
    return jobs


def submit_array(
    manager: Lifecycle, draft: Draft, indices: BitMap, max_running: int, asked: Submission
) -> Array:
    first = manager.take_ids(len(indices))
    model = _job(first, draft, asked)
    model.array, model.record.array = first, format_runs([(first, first + len(indices) - 1)])
    array = Array(model, indices, max_running, BitMap(range(len(indices))))
    if asked.hold:
        array.held = array.offsets
    manager.tasks.add(array)
    manager.tasks.changed(array)
    if draft.dependencies:
        manager.withholding.put_behind_gate({-first: model}, draft.dependencies, asked.now)
    _set_key(manager, model, array.size, asked)
    return array

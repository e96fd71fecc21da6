"""Gives batch jobs that have ended badly another attempt, under their own ids."""

from bisect import bisect_left, insort
from collections.abc import Iterable

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.api.schema.id_sets import Runs
from fluxsched.manager.arrays import Array
from fluxsched.manager.dependencies import read_dependencies
from fluxsched.manager.gates import MET, Gate
from fluxsched.manager.job import StoredJob, close_attempt, with_duration
from fluxsched.manager.manager import Manager


def retry_job(manager: Manager, ended: StoredJob, now: float) -> None:
    old, terms = replace(ended.record), ended.terms
    close_attempt(old, old.cause, old.t_end or now)
    record = replace(
        old, state="pending", t_start=None, t_end=None, hosts="", cause="", note="", log="", rendezvous=None,
        retries=terms.retries, duration=terms.duration,
    )  # fmt: skip
    jobspec = with_duration(ended.jobspec, terms.duration)
    job = StoredJob(record, jobspec, ended.key, terms=terms, t_queued=now)
    if dependencies := read_dependencies(jobspec):
        manager.withholding.put_behind_gate({record.id: job}, dependencies, now)
    manager.enter(job)
    manager.index.changed(job)


def retry_tasks(manager: Manager, array: Array, offsets: BitMap, now: float) -> BitMap:
    """Returns those that wait again. A gang that ends together is retried whole."""
    if not (offsets := offsets & array.failed):
        return offsets
    model, was_over = array.model, array.t_end is not None
    if model.terms.end_together and was_over:
        offsets = array.offsets
    manager.tasks.revive(array, offsets)
    if was_over:
        model.t_queued = now
        if dependencies := read_dependencies(model.jobspec):
            manager.withholding.put_behind_gate({-array.first: model}, dependencies, now)
    return offsets


def retry_dependents(
    manager: Manager, retried: Runs, casualties: Iterable[StoredJob | Array], now: float
) -> Runs:
    """Those `casualties` of a dependency that can wait again, now that these jobs do. They come by id."""
    revived: Runs = []
    ids = _IdSet(retried)
    for each in casualties:
        model = each.model if isinstance(each, Array) else each
        dependencies = read_dependencies(model.jobspec)
        if not any(ids.meets(*run) for dependency in dependencies for run in dependency.runs):
            continue
        trial = Gate(manager.watches, lambda gate: None)
        trial.set_up(dependencies, now)
        hopeless = bool(trial.verdict)
        trial.close(MET)
        if hopeless:
            continue
        if isinstance(each, Array):
            ended = [end.offsets for end in each.dropped if end.cause == "dependency"]
            runs = each.ids_of(retry_tasks(manager, each, BitMap.union(BitMap(), BitMap(), *ended), now))
        else:
            retry_job(manager, each, now)
            runs = [(each.record.id, each.record.id)]
        ids.add(runs)
        revived += runs
    return revived


class _IdSet:
    """Runs that do not overlap."""

    def __init__(self, runs: Runs) -> None:
        self._runs = sorted(runs)

    def add(self, runs: Runs) -> None:
        for run in runs:
            insort(self._runs, run)

    def meets(self, first: int, last: int) -> bool:
        after = bisect_left(self._runs, (last + 1,))
        return after > 0 and self._runs[after - 1][1] >= first

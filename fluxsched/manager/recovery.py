"""Brings a manager back from what was stored, and onto an inventory that may have changed."""

from fluxsched.formats.errors import FluxschedError, counted
from fluxsched.formats.idset import format_idset
from fluxsched.formats.resource_set import R, ResourceSet, parse_resource_set
from fluxsched.importers.ranks import Roster, keep_ranks
from fluxsched.manager.dependencies import read_dependencies
from fluxsched.manager.job import StoredJob
from fluxsched.manager.job_index import Changes, Saved
from fluxsched.manager.lifecycle import Lifecycle
from fluxsched.manager.targets import Marked, Targets


def open_inventory(
    resources: ResourceSet, saved: Saved, reset: bool, changes: Changes
) -> tuple[Targets, Roster]:
    roster = saved.roster
    if not roster.ranks:  # as in a store of version 1
        roster = Roster.of(_ranks_and_hosts(job.record.R) for job in saved.jobs if job.record.R)
    if reset or not resources.hosts.ranks(roster.hosts):
        roster = Roster()
    resources, roster = keep_ranks(resources, roster)
    if roster != saved.roster:
        changes.parts["roster", ""] = roster
    if reset:
        changes.parts["shrunk", ""] = saved.shrunk = Marked()
    return Targets(resources, saved.drained, saved.shrunk), roster


def _ranks_and_hosts(granted: R) -> tuple[str, str]:
    return format_idset(parse_resource_set(granted).ranks), ",".join(granted.execution.nodelist)


def recover(
    manager: Lifecycle, targets: Targets, saved: Saved, now: float, reset: bool, discovered: bool
) -> None:
    lenient, entries = discovered and not reset, targets.resources.entries
    manager.withholding.gpus_missing = lenient and not any(entry.gpus for entry in entries)
    gated: dict[int, dict[int, StoredJob]] = {}
    members = [(-array.first, array.model) for array in saved.arrays]
    for key, job in members + [(job.record.id, job) for job in saved.jobs if job.gate]:
        if job.gate:
            gated.setdefault(job.gate, {})[key] = job
            job.gate = 0
    for array in saved.arrays:
        manager.tasks.add(array)
    for job in saved.jobs:
        _restore(manager, job, now)
    for behind in gated.values():
        dependencies = read_dependencies(next(iter(behind.values())).jobspec)
        manager.withholding.put_behind_gate(behind, dependencies, now)
        for job in (job for key, job in behind.items() if key > 0):
            manager.withholding.review(job)
    misfits = find_misfits(manager, targets, with_gpus=not lenient)
    if misfits and not reset:
        raise FluxschedError(
            f"{changed_under(misfits)}: give the earlier --resources, or --reset-resources to end them"
        )
    for job in misfits:
        if job.record.R:  # it may have ended with its gang
            manager.finish(job, "cancelled", now, "inventory", "its resources left the inventory")


def _restore(manager: Lifecycle, job: StoredJob, now: float) -> None:
    record = job.record
    record.reason_pending, record.t_estimate = "", None
    if record.notice:  # the holder may not have heard of it
        record.notice.deadline = max(record.notice.deadline, now + manager.settings.grace)
    manager.enter(job)
    if record.R:
        manager.occupy(job, now)
        manager.meetings.restore(record)
    if job.regrouping:
        manager.regrouping.add(job.gang)
    manager.index.set_timer(job)
    manager.index.touched[record.id] = job


def find_misfits(manager: Lifecycle, targets: Targets, with_gpus: bool = True) -> list[StoredJob]:
    return [
        job
        for job in manager.index.running.values()
        if job.record.R and not targets.contains(job.record.R, with_gpus)
    ]


def changed_under(misfits: list[StoredJob]) -> str:
    first = misfits[0].record
    jobs = counted(len(misfits), "running job")
    return f"the inventory has changed under {jobs}, such as job {first.id} on {first.hosts}"

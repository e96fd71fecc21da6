"""The scheduler's jobs, gangs and reservations, in the API's types."""

from operator import attrgetter

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.core import (
    Amounts,
    Core,
    JobState,
    PendingJob,
    Reservation,
    RunningJob,
    Upcoming,
)
from fluxsched.core import status as queries
from fluxsched.formats.idset import format_idset
from fluxsched.protocol.r_writer import write_r

_SHOWN_STATES: dict[JobState | None, api.State] = {
    JobState.PAUSING: "pausing",
    JobState.HIBERNATING: "pausing",
    JobState.PAUSED: "paused",
    JobState.RESUMING: "resuming",
}


def state_of(core: Core, job: RunningJob) -> api.State:
    return _SHOWN_STATES.get(queries.state_of(core, job.id), "running")


def job_record(core: Core, job: PendingJob | RunningJob) -> api.Job:
    record = api.Job(job.id, "pending", job.user, job.priority, job.submitted)
    if ask := job.ask:
        record.queue, record.duration, record.role = ask.queue, ask.duration, ask.role
        record.gang = ask.gang.name if ask.gang else ""
    if isinstance(job, PendingJob):
        size = job.shape.size
        record.nodes, record.cores, record.gpus = size.whole, size.cores, size.gpus
        record.reason_pending, record.t_estimate = queries.last_told(core, job)
        return record
    record.state, record.t_start, record.expiration = state_of(core, job), job.start, job.expiration or None
    record.R = write_r(core.cluster, job.placement, job.start, job.expiration)
    record.nodes, record.cores, record.gpus = core.cluster.totals(job.placement)
    record.hosts = ",".join(record.R.execution.nodelist)
    return record


def reservation(core: Core, each: Reservation) -> wire.Reservation:
    hosts = core.cluster.hosts.hostlist(each.ranks)
    return wire.Reservation(
        each.name, each.start, each.end, format_idset(each.ranks), hosts, len(each.ranks), list(each.users)
    )


def reservations(core: Core) -> list[wire.Reservation]:
    return [reservation(core, each) for each in sorted(core.reservations.values(), key=attrgetter("start"))]


def planned_running(core: Core, job: RunningJob) -> wire.Planned:
    size, times = core.cluster.totals(job.placement), (job.start, job.expiration or None)
    row = wire.Planned(job.id, state_of(core, job), job.user, job.priority, *size, *times)
    return _described(row, job, core.cluster.amounts(job.placement))


def planned_waiting(each: Upcoming, likely: float | None) -> wire.Planned:
    job, size = each.job, (each.size.whole, each.size.cores, each.size.gpus)
    row = wire.Planned(job.id, "pending", job.user, job.priority, *size, each.start, each.end)
    row.likely_start = likely
    return _described(row, job, each.size.amounts)


def _described(row: wire.Planned, job: PendingJob | RunningJob, exactly: Amounts) -> wire.Planned:
    if job.ask:
        row.gang, row.queue = job.ask.gang.name if job.ask.gang else "", job.ask.queue
    if (exactly.millicores, exactly.milligpus) != (1000 * row.cores, 1000 * row.gpus):
        row.shares = wire.Shares(exactly.millicores / 1000, exactly.milligpus / 1000)
    return row


def gang_record(gang: queries.GangStatus) -> wire.Gang:
    roles = [
        wire.GangRole(
            role.name, role.min, role.max, gang.running_roles[role.name], gang.waiting_roles[role.name]
        )
        for role in gang.terms.roles
    ]
    return wire.Gang(
        *(gang.name, gang.user, gang.phase, gang.terms.min, gang.running, gang.waiting, roles),
        *(gang.waits_for, gang.deadline, gang.kept.cores, gang.kept.gpus),
    )

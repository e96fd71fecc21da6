"""What the scheduler knows, in the API's types."""

from pyroaring import BitMap

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.core import (
    STOPPED,
    Core,
    JobState,
    NodeType,
    PendingJob,
    Placement,
    Reservation,
    RunningJob,
    Upcoming,
    first,
)
from fluxsched.core import status as queries
from fluxsched.formats.idset import format_idset, format_mask
from fluxsched.formats.topology import Domain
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


def resources(core: Core) -> api.Resources:
    cluster = core.cluster
    held = queries.held(core, cluster.present)
    return api.Resources(
        format_idset(cluster.up),
        format_idset(cluster.down),
        format_idset(held.ranks),
        format_idset(cluster.shrunk),
        inventory=write_r(cluster, Placement(cluster.present, {}), local_properties=True),
        allocated=write_r(cluster, held),
    )


def status(core: Core) -> wire.Status:
    cluster, view = core.cluster, queries.free_now(core)
    total, usable = (
        wire.Amounts(*cluster.totals(Placement(ranks, {}))) for ranks in (cluster.present, cluster.up)
    )
    idle = wire.Amounts(*cluster.totals(Placement(view.idle, {})))
    every = wire.Amounts(*cluster.totals(Placement(cluster.ranks, {})))
    held = wire.Amounts(
        every.nodes - idle.nodes,
        every.cores - idle.cores - view.partial_cores,
        every.gpus - idle.gpus - view.partial_gpus,
    )
    return wire.Status(
        core.settings.policy,
        core.waiting.size,
        len(core.running),
        queries.paused_count(core),
        total,
        usable,
        held,
        wire.Amounts(len(view.open), view.partial_cores, view.partial_gpus),
        *map(
            format_idset, (cluster.up, cluster.down, cluster.present - view.idle, cluster.present & view.open)
        ),
    )


def reservation(core: Core, each: Reservation) -> wire.Reservation:
    hosts = core.cluster.hosts.hostlist(each.ranks)
    return wire.Reservation(
        each.name, each.start, each.end, format_idset(each.ranks), hosts, len(each.ranks), list(each.users)
    )


def reservations(core: Core) -> list[wire.Reservation]:
    return [reservation(core, each) for each in core.reservations.values()]


def planned_running(core: Core, job: RunningJob) -> wire.Planned:
    gang = job.ask.gang.name if job.ask and job.ask.gang else ""
    size, times = core.cluster.totals(job.placement), (job.start, job.expiration or None)
    return wire.Planned(job.id, state_of(core, job), job.user, job.priority, *size, *times, gang)


def planned_waiting(each: Upcoming) -> wire.Planned:
    job, size = each.job, (each.size.whole, each.size.cores, each.size.gpus)
    gang = job.ask.gang.name if job.ask.gang else ""
    return wire.Planned(job.id, "pending", job.user, job.priority, *size, each.start, each.end, gang)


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


def _domain(domain: Domain) -> wire.Domain:
    children = [_domain(child) for child in domain.children]
    return wire.Domain(
        domain.type, format_mask(domain.cores), format_mask(domain.gpus), domain.memory, children
    )


def _kind(kind: NodeType) -> wire.NodeKind:
    layout = kind.layout
    links = [wire.GpuLink(link.first, link.second, link.type) for link in layout.links]
    node = _domain(Domain("node", *kind.full, layout.domains))
    return wire.NodeKind(format_idset(kind.ranks), node, links, [format_mask(card) for card in layout.cards])


def graph(core: Core, wanted: BitMap, limit: int) -> wire.Graph:
    cluster = core.cluster
    ranks = first(wanted, limit)
    nodes = {}
    for rank in ranks:
        indices = ((level, level.index_of[rank]) for level in cluster.levels)
        groups = {level.type: level.names[index] for level, index in indices if index < len(level.names)}
        properties = [name for name, having in cluster.properties.items() if rank in having]
        kind = cluster.node_types.index(cluster.type_of[rank])
        nodes[rank] = wire.Node(rank, cluster.hosts.name(rank), rank in cluster.up, kind, groups, properties)
    for job, placement in queries.holders(core):
        for rank in placement.ranks & ranks if placement.touches(ranks) else ():
            cores, gpus, memory = cluster.share(placement, rank)
            paused = job is not None and queries.state_of(core, job) in STOPPED
            nodes[rank].holders.append(
                wire.Holder(job, format_mask(cores), format_mask(gpus), memory, paused)
            )
    levels = [level.type for level in cluster.levels]
    return wire.Graph(
        levels, [_kind(kind) for kind in cluster.node_types], list(nodes.values()), len(wanted) - len(ranks)
    )

"""What the scheduler knows, in the API's types."""

from math import isinf

from pyroaring import BitMap

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.core.engine.core import Core
from fluxsched.core.gangs.gang import Gang, GangEntry
from fluxsched.core.jobs.state import PendingJob, RunningJob
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import FOREVER, QueueEntry
from fluxsched.core.queries.reasons import gang_reason, plain_reason, reason
from fluxsched.core.resources.node_type import NodeType
from fluxsched.core.resources.topology_level import first
from fluxsched.core.timeline.calendar import Reservation
from fluxsched.formats.idset import format_idset, format_mask
from fluxsched.formats.topology import Domain
from fluxsched.protocol.r_writer import write_r


def state_of(core: Core, running_job: RunningJob) -> api.State:
    return core.preemption.pauses.state(running_job.id)


def job_record(core: Core, job: PendingJob | RunningJob) -> api.Job:
    record = api.Job(job.id, "pending", job.user, job.priority, job.submitted)
    if ask := job.ask:
        record.queue, record.duration, record.role = ask.queue, ask.duration, ask.role
        record.gang = ask.gang.name if ask.gang else ""
    if isinstance(job, PendingJob):
        record.nodes, record.cores, record.gpus = (
            job.shape.size.whole,
            job.shape.size.cores,
            job.shape.size.gpus,
        )
        record.reason_pending, record.t_estimate = (
            job.told_reason or plain_reason(core, job),
            job.told_estimate,
        )
        return record
    record.state, record.t_start, record.expiration = state_of(core, job), job.start, job.expiration or None
    record.R = write_r(core.cluster, job.placement, job.start, job.expiration)
    record.nodes, record.cores, record.gpus = core.cluster.totals(job.placement)
    record.hosts = ",".join(record.R.execution.nodelist)
    return record


def resources(core: Core) -> api.Resources:
    cluster = core.cluster
    held = core.state.timeline.held(cluster.present)
    return api.Resources(
        format_idset(cluster.up),
        format_idset(cluster.down),
        format_idset(held.ranks),
        format_idset(cluster.shrunk),
        inventory=write_r(cluster, Placement(cluster.present, {}), local_properties=True),
        allocated=write_r(cluster, held),
    )


def status(core: Core) -> wire.Status:
    cluster, state = core.cluster, core.state
    view = state.timeline.view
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
        state.settings.policy,
        state.waiting.size,
        len(state.running),
        len(core.preemption.pauses.paused),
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
    return [reservation(core, each) for each in core.state.timeline.calendar.reservations.values()]


def planned_running(core: Core, running_job: RunningJob) -> wire.Planned:
    gang = running_job.ask.gang.name if running_job.ask and running_job.ask.gang else ""
    nodes, cores, gpus = core.cluster.totals(running_job.placement)
    state = state_of(core, running_job)
    return wire.Planned(
        running_job.id,
        state,
        running_job.user,
        running_job.priority,
        nodes,
        cores,
        gpus,
        running_job.start,
        running_job.expiration or None,
        gang,
    )


def planned_waiting(group: QueueEntry, start: float | None) -> wire.Planned:
    job = group.members[0] if isinstance(group, GangEntry) else group
    assert isinstance(job, PendingJob)
    size = group.shape.size
    end = start + group.duration if start is not None and group.duration < FOREVER else None
    gang = job.ask.gang.name if job.ask.gang else ""
    return wire.Planned(
        group.id, "pending", job.user, job.priority, size.whole, size.cores, size.gpus, start, end, gang
    )


def gang_record(core: Core, gang: Gang, now: float) -> wire.Gang:
    _, cores, gpus = core.cluster.totals(core.gangs.floors.kept(gang))
    waiting_roles = [job.ask.role for job in gang.waiting.values()]
    roles = [
        wire.GangRole(
            each.name, each.min, each.max, gang.running_roles[each.name], waiting_roles.count(each.name)
        )
        for each in gang.terms.roles
    ]
    deadline = None if gang.deadline is None or isinf(gang.deadline) else gang.deadline
    record = wire.Gang(
        gang.key[1],
        gang.key[0],
        "assembling",
        gang.terms.min,
        list(gang.running),
        list(gang.waiting),
        roles,
        "",
        deadline,
        cores,
        gpus,
    )
    if gang.running:
        record.phase = "ending" if gang.ending else "running"
    elif gang.entry:
        record.phase = "queued" if gang.entry.queued else "preempting"
    if group := gang.entry or next(iter(gang.single.values()), None):
        record.waits_for = reason(core, group, now)
    elif gang.waiting:
        record.waits_for = gang_reason(gang, numbers=True)
    return record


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
    cluster, state = core.cluster, core.state
    ranks = first(wanted, limit)
    nodes = {}
    for rank in ranks:
        indices = ((level, level.index_of[rank]) for level in cluster.levels)
        groups = {level.type: level.names[index] for level, index in indices if index < len(level.names)}
        properties = [name for name, having in cluster.properties.items() if rank in having]
        kind = cluster.node_types.index(cluster.type_of[rank])
        nodes[rank] = wire.Node(rank, cluster.hosts.name(rank), rank in cluster.up, kind, groups, properties)
    placements: list[tuple[int | None, Placement]] = [
        (job, each.placement) for job, each in state.running.items()
    ]
    placements += [(None, placement) for _, holder, placement in state.timeline.by_end if holder < 0]
    for job, placement in placements:
        for rank in placement.ranks & ranks if placement.touches(ranks) else ():
            cores, gpus, memory = cluster.share(placement, rank)
            paused = job in core.preemption.pauses.paused
            nodes[rank].holders.append(
                wire.Holder(job, format_mask(cores), format_mask(gpus), memory, paused)
            )
    levels = [level.type for level in cluster.levels]
    return wire.Graph(
        levels, [_kind(kind) for kind in cluster.node_types], list(nodes.values()), len(wanted) - len(ranks)
    )

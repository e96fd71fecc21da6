"""What the scheduler knows, in the API's types."""

from math import isinf

from pyroaring import BitMap

from fluxsched.api import messages as api
from fluxsched.api import scheduler_messages as wire
from fluxsched.core.books import Holding, Job
from fluxsched.core.calendar import Reservation
from fluxsched.core.core import Core
from fluxsched.core.gang import Gang, GangGroup
from fluxsched.core.kind import Kind
from fluxsched.core.lane import FOREVER, Group
from fluxsched.core.levels import first
from fluxsched.core.placement import Placement
from fluxsched.core.reasons import gang_reason, plain_reason, reason
from fluxsched.formats.idset import format_idset, format_mask
from fluxsched.formats.topology import Domain
from fluxsched.protocol.r_writer import write_r


def state_of(core: Core, holding: Holding) -> api.State:
    return core.preemption.pauses.state(holding.id)


def job_record(core: Core, job: Job | Holding) -> api.Job:
    record = api.Job(job.id, "pending", job.user, job.priority, job.submitted)
    if ask := job.ask:
        record.queue, record.duration, record.role = ask.queue, ask.duration, ask.role
        record.gang = ask.gang.name if ask.gang else ""
    if isinstance(job, Job):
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
    record.R = write_r(core.machine, job.placement, job.start, job.expiration)
    record.nodes, record.cores, record.gpus = core.machine.totals(job.placement)
    record.hosts = ",".join(record.R.execution.nodelist)
    return record


def resources(core: Core) -> api.Resources:
    machine = core.machine
    held = core.books.board.held(machine.present)
    return api.Resources(
        format_idset(machine.up),
        format_idset(machine.down),
        format_idset(held.ranks),
        format_idset(machine.shrunk),
        inventory=write_r(machine, Placement(machine.present, {}), local_properties=True),
        allocated=write_r(machine, held),
    )


def status(core: Core) -> wire.Status:
    machine, books = core.machine, core.books
    view = books.board.view
    total, usable = (
        wire.Amounts(*machine.totals(Placement(ranks, {}))) for ranks in (machine.present, machine.up)
    )
    idle = wire.Amounts(*machine.totals(Placement(view.idle, {})))
    every = wire.Amounts(*machine.totals(Placement(machine.ranks, {})))
    held = wire.Amounts(
        every.nodes - idle.nodes,
        every.cores - idle.cores - view.partial_cores,
        every.gpus - idle.gpus - view.partial_gpus,
    )
    return wire.Status(
        books.settings.policy,
        books.waiting.size,
        len(books.running),
        len(core.preemption.pauses.paused),
        total,
        usable,
        held,
        wire.Amounts(len(view.open), view.partial_cores, view.partial_gpus),
        *map(
            format_idset, (machine.up, machine.down, machine.present - view.idle, machine.present & view.open)
        ),
    )


def reservation(core: Core, each: Reservation) -> wire.Reservation:
    hosts = core.machine.hosts.hostlist(each.ranks)
    return wire.Reservation(
        each.name, each.start, each.end, format_idset(each.ranks), hosts, len(each.ranks), list(each.users)
    )


def reservations(core: Core) -> list[wire.Reservation]:
    return [reservation(core, each) for each in core.books.board.calendar.reservations.values()]


def planned_running(core: Core, holding: Holding) -> wire.Planned:
    gang = holding.ask.gang.name if holding.ask and holding.ask.gang else ""
    nodes, cores, gpus = core.machine.totals(holding.placement)
    state = state_of(core, holding)
    return wire.Planned(
        holding.id,
        state,
        holding.user,
        holding.priority,
        nodes,
        cores,
        gpus,
        holding.start,
        holding.expiration or None,
        gang,
    )


def planned_waiting(group: Group, start: float | None) -> wire.Planned:
    job = group.members[0] if isinstance(group, GangGroup) else group
    assert isinstance(job, Job)
    size = group.shape.size
    end = start + group.duration if start is not None and group.duration < FOREVER else None
    gang = job.ask.gang.name if job.ask.gang else ""
    return wire.Planned(
        group.id, "pending", job.user, job.priority, size.whole, size.cores, size.gpus, start, end, gang
    )


def gang_record(core: Core, gang: Gang, now: float) -> wire.Gang:
    _, cores, gpus = core.machine.totals(core.gangs.floors.kept(gang))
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
    elif gang.group:
        record.phase = "queued" if gang.group.queued else "preempting"
    if group := gang.group or next(iter(gang.single.values()), None):
        record.waits_for = reason(core, group, now)
    elif gang.waiting:
        record.waits_for = gang_reason(gang, numbers=True)
    return record


def _domain(domain: Domain) -> wire.Domain:
    children = [_domain(child) for child in domain.children]
    return wire.Domain(
        domain.type, format_mask(domain.cores), format_mask(domain.gpus), domain.memory, children
    )


def _kind(kind: Kind) -> wire.NodeKind:
    layout = kind.layout
    links = [wire.GpuLink(link.first, link.second, link.type) for link in layout.links]
    node = _domain(Domain("node", *kind.full, layout.domains))
    return wire.NodeKind(format_idset(kind.ranks), node, links, [format_mask(card) for card in layout.cards])


def graph(core: Core, wanted: BitMap, limit: int) -> wire.Graph:
    machine, books = core.machine, core.books
    ranks = first(wanted, limit)
    nodes = {}
    for rank in ranks:
        indices = ((level, level.index_of[rank]) for level in machine.levels)
        groups = {level.type: level.names[index] for level, index in indices if index < len(level.names)}
        properties = [name for name, having in machine.properties.items() if rank in having]
        kind = machine.kinds.index(machine.kind_of[rank])
        nodes[rank] = wire.Node(rank, machine.hosts.name(rank), rank in machine.up, kind, groups, properties)
    placements: list[tuple[int | None, Placement]] = [
        (job, each.placement) for job, each in books.running.items()
    ]
    placements += [(None, placement) for _, holder, placement in books.board.by_end if holder < 0]
    for job, placement in placements:
        for rank in placement.ranks & ranks if placement.touches(ranks) else ():
            cores, gpus, memory = machine.share(placement, rank)
            paused = job in core.preemption.pauses.paused
            nodes[rank].holders.append(
                wire.Holder(job, format_mask(cores), format_mask(gpus), memory, paused)
            )
    levels = [level.type for level in machine.levels]
    return wire.Graph(
        levels, [_kind(kind) for kind in machine.kinds], list(nodes.values()), len(wanted) - len(ranks)
    )

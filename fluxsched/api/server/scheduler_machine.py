"""The machine as the scheduler sees it, in the API's types: its totals, its queues and its graph."""

from collections.abc import Iterable

from pyroaring import BitMap

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.core import STOPPED, Cluster, Core, NodeType, Placement, first
from fluxsched.core import status as queries
from fluxsched.formats.idset import format_idset, format_mask
from fluxsched.formats.topology import Device, Domain
from fluxsched.protocol.r_writer import write_r

GPU = "gpu"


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
    total, usable, idle, every = (
        wire.Amounts(*cluster.totals(Placement(ranks, {})))
        for ranks in (cluster.present, cluster.up, view.idle, cluster.ranks)
    )
    held = wire.Amounts(
        every.nodes - idle.nodes,
        every.cores - idle.cores - view.partial_cores,
        every.gpus - idle.gpus - view.partial_gpus,
    )
    drained = [each.rank for each in cluster.drained if each.type == GPU and each.rank is not None]
    usable.gpus -= sum(rank in cluster.up for rank in drained)
    exactly = view.held()
    return wire.Status(
        policy=core.settings.policy,
        waiting=core.waiting.size,
        running=len(core.running),
        paused=queries.paused_count(core),
        total=total,
        usable=usable,
        held=held,
        stranded=wire.Amounts(len(view.open), view.partial_cores, view.partial_gpus),
        up=format_idset(cluster.up),
        down=format_idset(cluster.down),
        busy=format_idset(cluster.present - view.idle),
        partial=format_idset(cluster.present & view.open),
        held_in_shares=wire.Shares(exactly.millicores / 1000, exactly.milligpus / 1000),
        counts={name: wire.Count(*use) for name, use in sorted(view.stocks().items()) if any(use)},
        drained_gpus=len(drained),
    )


def drained(cluster: Cluster, devices: Iterable[Device]) -> wire.DrainedDevices:
    """Those of the devices that are drained, with one row for the nodes that have the same one out."""
    rows: dict[tuple[str, str, str], BitMap] = {}
    for device in devices:
        if (reason := cluster.drained.get(device)) is not None:
            ranks = rows.setdefault((device.type, device.id, reason), BitMap())
            ranks.update([] if device.rank is None else [device.rank])
    return wire.DrainedDevices(
        [
            wire.DrainedDevice(*row, format_idset(ranks), cluster.hosts.hostlist(ranks))
            for row, ranks in sorted(rows.items(), key=lambda item: (list(item[1][:1]), item[0]))
        ]
    )


def queues(core: Core) -> wire.Queues:
    cluster, usual, sizes = core.cluster, core.settings, queries.queue_sizes(core)
    rows = []
    for each in usual.queues:
        ranks = cluster.present
        if each.nodes:
            ranks = each.nodes.select(ranks, cluster.properties, cluster.hosts)
        rows.append(
            wire.Queue(
                each.name,
                each.name == (usual.default_queue or usual.queues[0].name),
                each.policy or usual.policy,
                usual.exclusive if each.exclusive is None else each.exclusive,
                each.max_time_limit,
                len(ranks),
                cluster.hosts.hostlist(ranks),
                *sizes.get(each.name, (0, 0)),
            )
        )
    return wire.Queues(rows)


def _domain(domain: Domain) -> wire.Domain:
    children = [_domain(child) for child in domain.children]
    return wire.Domain(
        domain.type, format_mask(domain.cores), format_mask(domain.gpus), domain.memory, children
    )


def _node_kind(node_type: NodeType) -> wire.NodeKind:
    layout, full = node_type.layout, node_type.full
    return wire.NodeKind(
        format_idset(node_type.ranks),
        _domain(Domain("node", node_type.core_ids, node_type.gpu_ids, node_type.memory, layout.domains)),
        [wire.GpuLink(link.first, link.second, link.type) for link in layout.links],
        [format_mask(card) for card in layout.cards],
        _by_type(full.counts),
    )


def _by_type(counts: Iterable[tuple[tuple[str, str], int]]) -> dict[str, int]:
    sums: dict[str, int] = {}
    for (name, _), amount in counts:
        sums[name] = sums.get(name, 0) + amount
    return sums


def _holder(core: Core, job: int | None, placement: Placement, rank: int) -> wire.Holder:
    share = core.cluster.share(placement, rank)
    paused = job is not None and queries.state_of(core, job) in STOPPED
    return wire.Holder(
        *(job, format_mask(share.core_ids), format_mask(share.gpu_ids), share.memory, paused),
        core_shares={each: part / 1000 for each, part in share.core_parts},
        gpu_shares={each: part / 1000 for each, part in share.gpu_parts},
        counts=_by_type(share.counts),
    )


def graph(core: Core, wanted: BitMap, limit: int) -> wire.Graph:
    cluster = core.cluster
    ranks = first(wanted, limit)
    kinds = {id(node_type): number for number, node_type in enumerate(cluster.node_types)}
    nodes = {}
    for rank in ranks:
        indices = ((level, level.index_of[rank]) for level in cluster.levels)
        groups = {level.type: level.names[index] for level, index in indices if index < len(level.names)}
        kind = kinds[id(cluster.type_of[rank])]
        nodes[rank] = wire.Node(rank, cluster.hosts.name(rank), rank in cluster.up, kind, groups)
    for name, having in cluster.properties.items():
        for rank in having & ranks:
            nodes[rank].properties.append(name)
    for device, reason in cluster.drained.items():
        if device.type == GPU and device.rank in nodes:
            nodes[device.rank].drained_gpus[int(device.id)] = reason
    for job, placement in queries.holders(core):
        for rank in placement.ranks & ranks if placement.touches(ranks) else ():
            nodes[rank].holders.append(_holder(core, job, placement, rank))
    return wire.Graph(
        [level.type for level in cluster.levels],
        [_node_kind(node_type) for node_type in cluster.node_types],
        list(nodes.values()),
        len(wanted) - len(ranks),
    )

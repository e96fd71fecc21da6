"""What R does not say of a placement: how it is stored, and found again after a restart.

Most of it follows from the job's request, so a note is stored only where that would give another answer.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.matching.need import leaves
from fluxsched.core.matching.shape import JobShape
from fluxsched.core.model.placement import NO_RANKS, NO_SHARE, NodeShare, Placement, Pooled
from fluxsched.core.resources.arithmetic import add, add_tallies, subtract
from fluxsched.core.resources.cluster import Cluster, union
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.pools import CLUSTER
from fluxsched.formats.errors import FormatError
from fluxsched.formats.resource_set import Entry
from fluxsched.formats.topology import Device


class _Note(Struct):
    """Version 1 was a list of ranks with their memory, and is still written where that says all."""

    version: Literal[2]
    shares: list[tuple[int, NodeShare]]  # the job's other nodes are whole
    pooled: Pooled


def note_for(shape: JobShape, placement: Placement) -> Any:
    """Plain data for `recover`, or None where the job's R and request tell all."""
    cluster, size, shares = shape.cluster, shape.size, placement.shares
    if shape.plain and not cluster.node_stocks and not (shares and (size.whole or shape.scope.exclusive)):
        if not size.memory or all(
            share.memory == _memory_for(shape, share.cores) for share in shares.values()
        ):
            return None
        return [[rank, share.memory] for rank, share in shares.items()]
    if placement.pooled == _licences(shape):
        if shares and all(cluster.type_of[rank].unpinned for rank in shares):
            return None
        inferred = _inferred(shape, cluster.placement(cluster.entries(placement)))
        if (inferred.whole, inferred.shares) == (placement.whole, shares):
            return None
    return msgspec.json.decode(msgspec.json.encode(_Note(2, list(shares.items()), placement.pooled)))


def recover(
    view: FreeIndex, shape: JobShape | None, entries: list[Entry], note: Any, devices: Sequence[Device] = ()
) -> Placement:
    """What a running job holds. `shape` is None where its request could not be read.

    An entry without ids says only that the job runs on those nodes. It then gets any ids there.
    """
    cluster = view.cluster
    ranks = union(entry.ranks for entry in entries) & cluster.ranks
    named = cluster.placement(entries)
    try:
        noted = msgspec.convert(note, _Note | list[tuple[int, int]] | None)
    except msgspec.ValidationError:  # from a later release; the request still tells most
        noted = None
    if isinstance(noted, _Note):
        shares = {rank: share for rank, share in noted.shares if rank in ranks}
        others = named.on(ranks - BitMap(shares))
        return Placement(others.whole, others.shares | shares, 0, noted.pooled if ranks else ())
    if shape is None or not shape.needs:
        return _with_devices(cluster, named, devices)
    unpinned = not shape.size.whole and any(cluster.type_of[rank].unpinned for rank in ranks[:1])
    if unpinned or not any(entry.cores or entry.gpus for entry in entries):
        placement = _anew(view, shape, ranks)
    else:
        placement = _inferred(shape, named, dict(noted) if noted else None)
    placement = _with_devices(cluster, placement, devices)
    return (
        replace(placement, pooled=add_tallies(placement.pooled, _licences(shape))) if placement else placement
    )


def _memory_for(shape: JobShape, cores: int) -> int:
    ids = sum(need.least[0] * count for need, count in leaves(shape.needs))
    return shape.size.memory * cores.bit_count() // ids if ids and not shape.size.whole else 0


def _licences(shape: JobShape) -> Pooled:
    return tuple(((CLUSTER, name, ""), amount) for name, amount in shape.request.counts)


def _inferred(shape: JobShape, named: Placement, memory: dict[int, int] | None = None) -> Placement:
    """The job's amounts on the ids that R names. With several unlike parts it goes by the first."""
    cluster, need = shape.cluster, next(leaves(shape.needs))[0]
    unit = need.unit
    if memory is None and (
        shape.size.whole
        or shape.scope.exclusive
        or (unit.plain and not shape.size.memory and not cluster.node_stocks)
    ):
        return named
    whole, shares = BitMap(), {}
    for rank in named.ranks:
        node_type, ids = cluster.type_of[rank], cluster.share(named, rank)
        if memory is not None and rank not in memory and rank in named.whole:
            whole.add(rank)
            continue
        units = ids.cores.bit_count() // unit.cores if unit.cores else min(need.count, need.per_node)
        plain_counts = dict(node_type.full.counts)
        share = replace(
            node_type.shares_of(unit, ids.cores, ids.gpus),
            memory=_memory_for(shape, ids.cores) if memory is None else memory.get(rank, 0),
            counts=tuple(
                ((name, ""), units * each)
                for name, each in unit.counts
                if units and (name, "") in plain_counts
            ),
        )
        if node_type.is_filled_by(share):
            whole.add(rank)
        else:
            shares[rank] = share
    return Placement(whole, shares)


def _anew(view: FreeIndex, shape: JobShape, ranks: BitMap) -> Placement:
    """The request, spread evenly over these nodes, whether or not they have room."""
    shares: dict[int, NodeShare] = {}
    for need, count in leaves(shape.needs) if ranks else ():
        for at, rank in enumerate(ranks):
            node_type, held = view.cluster.type_of[rank], shares.get(rank, NO_SHARE)
            if need.whole:
                shares[rank] = node_type.full
            elif units := (count + len(ranks) - 1 - at) // len(ranks):
                shares[rank] = add(
                    held, node_type.overdraw(subtract(view.free(rank), held), need.unit, units)
                )
    whole = BitMap(rank for rank, share in shares.items() if rank in view.idle and share == view.free(rank))
    return Placement(whole, {rank: share for rank, share in shares.items() if rank not in whole})


def _with_devices(cluster: Cluster, placement: Placement, devices: Sequence[Device]) -> Placement:
    """Devices that the cluster no longer has are left out, and so are those of nodes already freed."""
    partly = BitMap(placement.shares) if devices else NO_RANKS
    located = [placement]
    for device in dict.fromkeys(devices) if placement else ():
        if device.type != "gpu" and (device.rank is None or device.rank in partly):
            with suppress(FormatError):
                located.append(cluster.locate(device))
    return cluster.join(located) if len(located) > 1 else placement

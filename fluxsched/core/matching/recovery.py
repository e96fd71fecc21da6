"""What R does not say of a placement: how it is stored, and found again after a restart."""

from collections.abc import Sequence
from typing import Any

from fluxsched.core.matching.shape import JobShape
from fluxsched.core.model.placement import Placement
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.formats.resource_set import Entry
from fluxsched.formats.topology import Device


def _memory_for(shape: JobShape, cores: int) -> int:
    size = shape.size
    return size.memory * cores.bit_count() // size.cores if size.cores and not size.whole else 0


def note_for(shape: JobShape, placement: Placement) -> Any:
    """Plain data for `recover`, or None where the job's R and request tell all."""
    shares = placement.shares
    if not shape.cluster.counts_memory or all(
        share[2] == _memory_for(shape, share[0]) for share in shares.values()
    ):
        return None
    return [[rank, share[2]] for rank, share in shares.items()]


def recover(
    view: FreeIndex, shape: JobShape | None, entries: list[Entry], note: Any, devices: Sequence[Device] = ()
) -> Placement:
    """What a running job holds. `shape` is None where its request could not be read."""
    cluster = view.cluster
    placement = cluster.placement(entries)
    if not shape or not shape.size.memory or (shape.size.whole and note is None):
        return placement
    amounts = dict(note or ())
    shares = {}
    for rank in placement.ranks:
        cores, gpus, memory = cluster.share(placement, rank)
        memory = _memory_for(shape, cores) if note is None else amounts.get(rank, memory)
        shares[rank] = (cores, gpus, min(memory, view.free(rank)[2]))
    return Placement(placement.whole - placement.ranks, shares)

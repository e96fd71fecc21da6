"""What a job holds that RFC 20 cannot say: shares, devices and counts.

It stands in a job's R as `execution.fluxsched`, which Flux ignores.
"""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from pyroaring import BitMap

from fluxsched.formats.idset import format_idset, parse_idset
from fluxsched.formats.topology import Device, Layout


class Share(NamedTuple):
    """A part of one GPU or core."""

    type: str  # gpu or core
    rank: int
    id: int
    thousandths: int


class Extras(NamedTuple):
    shares: list[Share]
    devices: list[Device]  # all but GPUs
    counts: dict[str, int]


class HeldShare(Struct, omit_defaults=True, gc=False):
    """So many thousandths of the GPU or core `id`, on each of these ranks."""

    type: str
    rank: str
    id: int
    thousandths: Annotated[int, Meta(gt=0, le=1000)]
    gpu_memory_mib: int = 0  # of the whole GPU, where that is known


class HeldDevices(Struct, omit_defaults=True, gc=False):
    """The devices `ids` of each of these ranks. With no rank they are a group's, or the cluster's."""

    type: str
    ids: list[str]
    rank: str = ""


class HeldExtras(Struct, omit_defaults=True, gc=False):
    """Beyond RFC 20: the shares, devices and counts that a job holds."""

    version: Literal[1]
    shares: list[HeldShare] = []
    devices: list[HeldDevices] = []
    counts: dict[str, int] = {}


def write_extras(extras: Extras, layout_of: Callable[[int], Layout]) -> HeldExtras:
    """Nodes that hold the same are written once, so that a wide job's R stays small."""
    shares: dict[tuple[str, int, int, int], BitMap] = {}
    for kind, rank, unit, thousandths in extras.shares:
        memory = sum(layout_of(rank).gpu_memory[unit : unit + 1]) if kind == "gpu" else 0
        shares.setdefault((kind, unit, thousandths, memory), BitMap()).add(rank)
    ids: dict[tuple[str, int | None], list[str]] = {}
    for device in extras.devices:
        ids.setdefault((device.type, device.rank), []).append(device.id)
    alike: dict[tuple[str, tuple[str, ...]], BitMap] = {}
    for (kind, own_rank), own in ids.items():
        if own_rank is not None:
            alike.setdefault((kind, tuple(own)), BitMap()).add(own_rank)
    return HeldExtras(
        1,
        [HeldShare(kind, format_idset(ranks), *share) for (kind, *share), ranks in shares.items()],
        [HeldDevices(kind, list(own), format_idset(ranks)) for (kind, own), ranks in alike.items()]
        + [HeldDevices(kind, own) for (kind, own_rank), own in ids.items() if own_rank is None],
        extras.counts,
    )


def read_extras(held: HeldExtras | None, ranks: BitMap) -> Extras:
    """What is held on these ranks, and outside any node."""
    if held is None:
        return Extras([], [], {})
    shares = [
        Share(each.type, rank, each.id, each.thousandths)
        for each in held.shares
        for rank in parse_idset(each.rank) & ranks
    ]
    devices = [
        Device(each.type, name, rank)
        for each in held.devices
        for rank in (parse_idset(each.rank) & ranks if each.rank else [None])
        for name in each.ids
    ]
    return Extras(shares, devices, held.counts)

"""What a plain R does not say: the inside of nodes, and the groups above them."""

from msgspec import Struct, field
from pyroaring import BitMap


class Domain(Struct, frozen=True, array_like=True):
    """A socket, NUMA domain or other locality in a node. Masks and memory include its children's."""

    type: str
    cores: int
    gpus: int = 0
    memory: int = 0  # MiB
    children: "tuple[Domain, ...]" = ()


class GpuLink(Struct, frozen=True, array_like=True):
    """A direct path between two GPUs. A higher weight is a better path; an unlisted pair has 0."""

    first: int
    second: int
    type: str  # nvlink, xgmi or pcie
    weight: int


class Stock(Struct, frozen=True, array_like=True):
    """A named amount, such as licences. With an `id` it is one device, such as a drive, and goes whole."""

    type: str
    size: int
    id: str = ""  # unique in its node; or in the cluster, for a device that is in no node


class Device(Struct, frozen=True, array_like=True):
    """Names one GPU (its type is "gpu"), or one stock that has an id."""

    type: str
    id: str
    rank: int | None = None  # None: it belongs to a group or to the cluster


class Layout(Struct, frozen=True, array_like=True):
    """The inside of one node, shared by all nodes that are alike."""

    domains: tuple[Domain, ...] = ()
    memory: int = 0  # MiB in the whole node; 0: not known
    links: tuple[GpuLink, ...] = ()
    cards: tuple[int, ...] = ()  # for each card that is split into several GPUs, their mask
    stocks: tuple[Stock, ...] = ()
    gpu_memory: tuple[int, ...] = ()  # MiB, by GPU id; 0 or missing: not known
    gpu_properties: tuple[tuple[str, int], ...] = ()  # a MIG profile, say, and the mask of GPUs that have it
    millicores: int = 0  # thousandths of a core that jobs may have in all; 0: all of every core


class Level(Struct, array_like=True):
    """One tier of groups, such as the racks. Groups of a level share no nodes, and need not cover all."""

    type: str
    groups: dict[str, BitMap]
    stocks: dict[str, tuple[Stock, ...]] = field(default_factory=dict)  # by group, for the group's nodes


class Topology(Struct, array_like=True):
    layouts: list[tuple[BitMap, Layout]] = field(default_factory=list)  # no rank is in two
    levels: list[Level] = field(default_factory=list)  # the smallest groups first
    properties: dict[str, BitMap] = field(default_factory=dict)  # such as GPU vendor and model
    stocks: tuple[Stock, ...] = ()  # the whole cluster's
    drained: list[tuple[Device, str]] = field(default_factory=list)  # out of service, each with its reason

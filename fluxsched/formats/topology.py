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


class Layout(Struct, frozen=True, array_like=True):
    """The inside of one node, shared by all nodes that are alike."""

    domains: tuple[Domain, ...] = ()
    memory: int = 0  # MiB in the whole node; 0: not known
    links: tuple[GpuLink, ...] = ()
    cards: tuple[int, ...] = ()  # for each card that is split into several GPUs, their mask


class Level(Struct, array_like=True):
    """One tier of groups, such as the racks. Groups of a level share no nodes, and need not cover all."""

    type: str
    groups: dict[str, BitMap]


class Topology(Struct, array_like=True):
    layouts: list[tuple[BitMap, Layout]] = field(default_factory=list)  # no rank is in two
    levels: list[Level] = field(default_factory=list)  # the smallest groups first
    properties: dict[str, BitMap] = field(default_factory=dict)  # such as GPU vendor and model

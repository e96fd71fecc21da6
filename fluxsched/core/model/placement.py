"""What a job holds: whole nodes as one bitmap, a share of each other node, and stocks that are in no node."""

from msgspec import Struct
from pyroaring import BitMap

Parts = tuple[tuple[int, int], ...]
"""Thousandths of single cores or GPUs, sorted by id. An id with all 1000 is in the mask instead."""

Counts = tuple[tuple[tuple[str, str], int], ...]
"""Amounts of a node's stocks, sorted by type and device id. A plain count has the id ""."""

PoolKey = tuple[str, str, str]
"""A stock that is in no node: its group ("" for the cluster), type and device id."""

Pooled = tuple[tuple[PoolKey, int], ...]

NO_RANKS = BitMap()


class NodeShare(Struct, frozen=True, array_like=True, gc=False):
    """Part of one node, held or free. Its arithmetic is in `resources.arithmetic`."""

    cores: int = 0  # a mask of the whole ones
    gpus: int = 0
    memory: int = 0  # MiB
    core_parts: Parts = ()
    gpu_parts: Parts = ()
    counts: Counts = ()

    @property
    def core_ids(self) -> int:
        """A mask of the cores of which it has any."""
        return _ids(self.cores, self.core_parts) if self.core_parts else self.cores

    @property
    def gpu_ids(self) -> int:
        return _ids(self.gpus, self.gpu_parts) if self.gpu_parts else self.gpus


def _ids(mask: int, parts: Parts) -> int:
    return mask | sum(1 << id for id, amount in parts if amount > 0)


NO_SHARE = NodeShare()


class Placement(Struct, array_like=True, gc=False):
    """Never changed once made, so placements share their bitmaps freely."""

    whole: BitMap
    shares: dict[int, NodeShare]
    slots: int = 0
    pooled: Pooled = ()

    @property
    def ranks(self) -> BitMap:
        return self.whole | BitMap(self.shares) if self.shares else self.whole

    def __bool__(self) -> bool:
        return bool(self.whole or self.shares or self.pooled)

    @property
    def only_whole_nodes(self) -> bool:
        return not self.shares and not self.pooled

    def with_slots(self, slots: int) -> "Placement":
        return Placement(self.whole, self.shares, slots, self.pooled)

    def without_whole_nodes(self) -> "Placement":
        return Placement(NO_RANKS, self.shares, 0, self.pooled)

    def cores_on(self, rank: int) -> int:
        """How many whole cores its share of a node has."""
        return self.shares[rank].cores.bit_count()

    def touches(self, ranks: BitMap) -> bool:
        return self.whole.intersect(ranks) or any(map(ranks.__contains__, self.shares))

    def on(self, ranks: BitMap) -> "Placement":
        """The part on these nodes. What is in no node stays for as long as any node does."""
        whole = self.whole & ranks
        shares = {rank: share for rank, share in self.shares.items() if rank in ranks}
        return Placement(whole, shares, self.slots, self.pooled if whole or shares else ())


NOTHING = Placement(NO_RANKS, {})


def only_pooled(pooled: Pooled) -> Placement:
    return Placement(NO_RANKS, {}, 0, pooled)

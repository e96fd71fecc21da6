"""What a job holds: whole nodes as one bitmap, and a share of each other node."""

from msgspec import Struct
from pyroaring import BitMap

NodeShare = tuple[int, int, int]
"""Part of one node: a mask of cores, a mask of GPUs, and MiB of memory."""

NO_RANKS = BitMap()


class Placement(Struct, array_like=True, gc=False):
    """Never changed once made, so placements share their bitmaps freely."""

    whole: BitMap
    shares: dict[int, NodeShare]
    slots: int = 0

    @property
    def ranks(self) -> BitMap:
        return self.whole | BitMap(self.shares) if self.shares else self.whole

    def __bool__(self) -> bool:
        return bool(self.whole or self.shares)

    @property
    def only_whole_nodes(self) -> bool:
        return not self.shares

    def with_slots(self, slots: int) -> "Placement":
        return Placement(self.whole, self.shares, slots)

    def without_whole_nodes(self) -> "Placement":
        return Placement(NO_RANKS, self.shares)

    def cores_on(self, rank: int) -> int:
        """How many cores its share of a node has."""
        return self.shares[rank][0].bit_count()

    def touches(self, ranks: BitMap) -> bool:
        return self.whole.intersect(ranks) or any(map(ranks.__contains__, self.shares))

    def on(self, ranks: BitMap) -> "Placement":
        shares = {rank: share for rank, share in self.shares.items() if rank in ranks}
        return Placement(self.whole & ranks, shares, self.slots)


NOTHING = Placement(NO_RANKS, {})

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

    def touches(self, ranks: BitMap) -> bool:
        return self.whole.intersect(ranks) or any(map(ranks.__contains__, self.shares))

    def on(self, ranks: BitMap) -> "Placement":
        shares = {rank: share for rank, share in self.shares.items() if rank in ranks}
        return Placement(self.whole & ranks, shares, self.slots)


NOTHING = Placement(NO_RANKS, {})

"""Single devices that are out of service. Jobs keep those that they hold, and no other job gets them."""

from pyroaring import BitMap

from fluxsched.core.model.placement import NO_RANKS, NO_SHARE, NodeShare, Placement, PoolKey
from fluxsched.core.resources.arithmetic import add, common, subtract


class Drains:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.shares: dict[int, NodeShare] = {}
        self.ranks = NO_RANKS  # those in `shares`
        self.pooled: set[PoolKey] = set()

    def __bool__(self) -> bool:
        return bool(self.shares or self.pooled)

    def mark(self, device: Placement, drained: bool) -> None:
        for rank, share in device.shares.items():
            self.shares[rank] = (add if drained else subtract)(self.shares.get(rank, NO_SHARE), share)
            if self.shares[rank] == NO_SHARE:
                del self.shares[rank]
                self.ranks = self.ranks - BitMap([rank])
            elif rank not in self.ranks:
                self.ranks = self.ranks | BitMap([rank])
        for key, _ in device.pooled:
            (self.pooled.add if drained else self.pooled.remove)(key)

    def on(self, ranks: BitMap) -> Placement:
        return Placement(NO_RANKS, {rank: self.shares[rank] for rank in self.ranks & ranks})

    def touch(self, placement: Placement) -> bool:
        shares = placement.shares
        return (
            placement.whole.intersect(self.ranks)
            or any(
                common(shares[rank], self.shares[rank]) != NO_SHARE for rank in shares if rank in self.ranks
            )
            or any(key in self.pooled for key, _ in placement.pooled)
        )


NO_DRAINS = Drains()

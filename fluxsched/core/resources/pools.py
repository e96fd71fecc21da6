"""Stocks that are in no node: those of a group, such as the drives of a chassis, and the cluster's."""

from collections.abc import Container, Iterable, Mapping

from pyroaring import BitMap

from fluxsched.core.model.parts import Wanted
from fluxsched.core.model.placement import NO_RANKS, Pooled, PoolKey
from fluxsched.core.resources import stocks
from fluxsched.core.resources.topology_level import TopologyLevel
from fluxsched.formats.topology import Level, Stock

CLUSTER = ""
"""The name of the pool that serves every node."""


class Pools:
    """Never changed once made. A type is drawn from the lowest level that has it."""

    def __init__(
        self, levels: Iterable[tuple[Level, TopologyLevel]], of_cluster: Iterable[Stock], ranks: BitMap
    ) -> None:
        self.level_of: dict[str, TopologyLevel | None] = {}  # by type; None: the cluster
        self.sizes: dict[PoolKey, int] = {}
        self.totals: dict[str, int] = {}  # by type
        self.devices: dict[tuple[str, str], PoolKey] = {}  # by type and id
        self.nodes_of: dict[str, BitMap] = {CLUSTER: ranks}  # by pool
        self._keys: dict[tuple[str, str], list[PoolKey]] = {}  # by pool and type
        for described, level in levels:
            for name, nodes in zip(level.names, level.ranks, strict=False) if described.stocks else ():
                self.nodes_of[pool := _pool_name(level, name)] = nodes
                self._enter(pool, level, described.stocks.get(name, ()))
        of_cluster = list(of_cluster)
        self._enter(CLUSTER, None, of_cluster)
        self.of_cluster = sorted({stock.type for stock in of_cluster})

    def _enter(self, pool: str, level: TopologyLevel | None, held: Iterable[Stock]) -> None:
        for (name, id), size in stocks.counts_of(held):
            self.level_of.setdefault(name, level)
            self.sizes[key := (pool, name, id)] = size
            self.totals[name] = self.totals.get(name, 0) + size
            self._keys.setdefault((pool, name), []).append(key)
            if id:
                self.devices[name, id] = key

    def pool_of(self, name: str, rank: int | None) -> str | None:
        """Where a node draws a type from. Without a rank, the cluster."""
        if rank is None or (level := self.level_of.get(name)) is None:
            return CLUSTER
        index = level.index_of[rank]
        return _pool_name(level, level.names[index]) if index < len(level.names) else None

    def keys(self, pool: str | None, name: str) -> list[PoolKey]:
        return [] if pool is None else self._keys.get((pool, name), [])

    def draw(
        self,
        wanted: Wanted,
        rank: int | None,
        most: int,
        held: Mapping[PoolKey, int],
        drained: Container[PoolKey],
    ) -> tuple[Pooled, int]:
        """What up to `most` units on a node take, and how many they are."""
        free = {
            name: [
                (key, self.sizes[key] - held.get(key, 0))
                for key in self.keys(self.pool_of(name, rank), name)
                if key not in drained
            ]
            for name, _ in wanted
        }
        units = min(stocks.draw(free[name], amount, most)[1] for name, amount in wanted)
        taken = (item for name, amount in wanted for item in stocks.draw(free[name], amount, units)[0])
        return tuple(sorted(taken)), units

    def sharing(self, name: str, ranks: BitMap) -> BitMap:
        """The nodes that draw a type from the same pools as these do."""
        level = self.level_of.get(name)
        return level.around(ranks) if level else self.nodes_of[CLUSTER]

    def served_by(self, pooled: Pooled) -> BitMap:
        pools = {pool for (pool, _, _), _ in pooled}
        return BitMap.union(NO_RANKS, NO_RANKS, *(self.nodes_of.get(pool, NO_RANKS) for pool in pools))


def _pool_name(level: TopologyLevel, group: str) -> str:
    return f"{level.type}/{group}"

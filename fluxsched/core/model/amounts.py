"""How much a job holds or asks for, without saying where."""

from typing import NamedTuple

from msgspec import Struct, field


class Totals(NamedTuple):
    """What an R names. A core or GPU counts as one however little of it is held."""

    nodes: int
    cores: int
    gpus: int


class StockUse(NamedTuple):
    total: int
    in_service: int  # on nodes that are up, and not drained
    held: int


class Amounts(Struct, gc=False):
    """Exact figures, which add up: cores and GPUs are in thousandths."""

    millicores: int = 0
    milligpus: int = 0
    memory: int = 0  # MiB
    counts: dict[str, int] = field(default_factory=dict)  # of nodes, groups and the cluster, by name

    def __add__(self, other: "Amounts") -> "Amounts":
        counts = self.counts | {name: self.counts.get(name, 0) + more for name, more in other.counts.items()}
        return Amounts(
            self.millicores + other.millicores,
            self.milligpus + other.milligpus,
            self.memory + other.memory,
            counts,
        )

    def lacking(self, held: "Amounts") -> "Amounts":
        """What is missing from `held` to make up these amounts."""
        counts = {name: amount - held.counts.get(name, 0) for name, amount in self.counts.items()}
        return Amounts(
            max(0, self.millicores - held.millicores),
            max(0, self.milligpus - held.milligpus),
            max(0, self.memory - held.memory),
            {name: amount for name, amount in counts.items() if amount > 0},
        )

    def __bool__(self) -> bool:
        return bool(self.millicores or self.milligpus or self.memory or self.counts)

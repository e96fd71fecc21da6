"""Whether requests fit, by trying every node for every unit. It shares no code with the matcher."""

from typing import NamedTuple


class Want(NamedTuple):
    """`count` slots, each on a node of its own if `distinct`, and with all of that node if `exclusive`."""

    count: int
    cores: int
    gpus: int = 0
    distinct: bool = False
    exclusive: bool = False
    ranks: frozenset | None = None

    @property
    def resources(self):
        inner = [{"type": "core", "count": self.cores}] + [{"type": "gpu", "count": self.gpus}] * bool(
            self.gpus
        )
        slot = {"type": "slot", "count": 1, "label": "task", "with": inner}
        if self.distinct or self.exclusive:
            return [{"type": "node", "count": self.count, "exclusive": self.exclusive, "with": [slot]}]
        return [slot | {"count": self.count}]

    @property
    def system(self):
        return {} if self.ranks is None else {"constraints": {"ranks": [str(rank) for rank in self.ranks]}}


def random_want(rng, ranks, cores=4, gpus=2):
    style = rng.random()
    allowed = frozenset(rng.sample(ranks, rng.randint(1, len(ranks)))) if rng.random() < 0.3 else None
    return Want(
        rng.randint(1, 3),
        rng.randint(1, cores),
        rng.choice([0, 0, 1, gpus]),
        style < 0.3,
        style < 0.15,
        allowed,
    )


def fits(wants, free, sizes):
    """`free` and `sizes` give the (cores, GPUs) of each usable rank."""
    units = [(index, want) for index, want in enumerate(wants) for _ in range(want.count)]
    failed = set()

    def place(at, left, after):
        if at == len(units):
            return True
        state = (at, tuple(left.values()), after)
        index, want = units[at]
        for rank, (cores, gpus) in left.items() if state not in failed else ():
            if rank < after or (want.ranks is not None and rank not in want.ranks):
                continue
            if cores < want.cores or gpus < want.gpus or (want.exclusive and (cores, gpus) != sizes[rank]):
                continue
            rest = (0, 0) if want.exclusive else (cores - want.cores, gpus - want.gpus)
            same = at + 1 < len(units) and units[at + 1][0] == index
            if place(at + 1, left | {rank: rest}, rank + (want.distinct or want.exclusive) if same else 0):
                return True
        failed.add(state)
        return False

    return place(0, dict(sorted(free.items())), 0)


def sizes_of(world, ranks):
    return {
        rank: (world.core.cluster.type_of[rank].cores, world.core.cluster.type_of[rank].gpus)
        for rank in ranks
    }


def free_of(world, without=()):
    """What is up and not held, were the jobs in `without` gone."""
    held = {unit for job in world.having("running") if job not in without for unit in job.units}
    return {
        rank: tuple(
            size - sum(unit[:2] == (rank, kind) for unit in held)
            for size, kind in zip(pair, ("core", "gpu"), strict=True)
        )
        for rank, pair in sizes_of(world, world.up).items()
    }

"""Whether requests fit, by trying every node and every core and GPU for every slot.

It works on a `Site`'s ledger, and shares no code with the matcher.
"""

from itertools import combinations, product
from typing import NamedTuple

from tests.resources.site import Site, by_node, drives, inventory, node


class Want(NamedTuple):
    count: int
    cores: int
    gpus: int = 0
    core_share: int = 1000
    gpu_share: int = 1000
    memory: int = 0
    nics: int = 0
    drives: int = 0  # for each slot, from its node's chassis
    licences: int = 0  # for the job
    whole: bool = False  # each slot has a node

    @property
    def resources(self):
        amounts = {"core": self.cores, "gpu": self.gpus, "nic": self.nics, "ssd": 100 * self.drives}
        inner = [{"type": kind, "count": count} for kind, count in amounts.items() if count]
        slot = {"type": "slot", "count": 1, "label": "task", "with": inner}
        if self.whole:
            return [{"type": "node", "count": self.count, "exclusive": True, "with": [slot]}]
        return [slot | {"count": self.count}]

    @property
    def sched(self):
        shares = {"core_share": self.core_share / 1000} | (
            {"gpu_share": self.gpu_share / 1000} if self.gpus else {}
        )
        return shares | {"memory": f"{self.memory}M", "counts": {"solver": self.licences}}

    def is_met_by(self, held):
        """Exactly; or at least, where nodes go whole."""
        has = {}
        for (_, kind), amount in by_node(held).items():
            has[kind] = has.get(kind, 0) + amount
        each = {
            "core": self.cores * self.core_share,
            "gpu": self.gpus * self.gpu_share,
            "memory": self.memory,
        }
        each |= {"nic": self.nics, "ssd": 100 * self.drives}
        wanted = {kind: self.count * amount for kind, amount in each.items()} | {"solver": self.licences}
        exact = ["ssd", "solver"] + ["core", "gpu", "nic"] * (not self.whole)
        return all(has.get(kind, 0) >= amount for kind, amount in wanted.items()) and all(
            has.get(kind, 0) == wanted[kind] for kind in exact
        )


def random_want(rng):
    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.3 else 0

    return Want(
        rng.choice([1, 1, 1, 2, 3]),
        rng.choice([1, 1, 2]),
        rng.choice([0, 1, 1, 1, 2]),
        sometimes(300, 500, 700) or 1000,
        rng.choice([250, 400, 600, 700, 1000]),
        sometimes(1024, 3072),
        sometimes(1, 2),
        sometimes(0, 1, 2),
        sometimes(1, 2),
        rng.random() < 0.12,
    )


def random_site(rng, **settings):
    nodes = [
        node(rng.randint(2, 3), rng.randint(rank == 0, 2), counts={"nic": rng.randint(1, 3)}, memory=4096)
        for rank in range(3)
    ]
    chassis = [([0, 1], drives(rng.randint(1, 3), prefix="a")), ([2], drives(rng.randint(1, 2), prefix="b"))]
    return Site(inventory(*nodes, chassis=chassis, counts={"solver": 3}), **settings)


def fits(wants, site, free):
    """`free` is a ledger of what may be taken."""
    if sum(want.licences for want in wants) > free[None, "solver", ""]:
        return False
    slots = [(want, number) for want in wants for number in range(want.count)]
    failed = set()

    def ways(want, rank, left, own):
        def ids(kind, share, count):
            keys = [key for key in left if key[:2] == (rank, kind) and left[key] >= share and key not in own]
            return (dict.fromkeys(chosen, share) for chosen in combinations(keys, count))

        pool = "chassis/c0" if rank < 2 else "chassis/c2"
        storage = [key for key in left if key[0] == pool and left[key]][: want.drives]
        amounts = {(rank, "memory", ""): want.memory, (rank, "nic", ""): want.nics}
        if len(storage) < want.drives or any(left[key] < amount for key, amount in amounts.items()):
            return
        of_node = {
            key: size for key, size in site.sizes.items() if key[0] == rank and key not in site.drained
        }
        if want.whole and any(left[key] < size for key, size in of_node.items()):
            return
        for cores, gpus in product(
            ids("core", want.core_share, want.cores), ids("gpu", want.gpu_share, want.gpus)
        ):
            yield (of_node if want.whole else cores | gpus | amounts) | dict.fromkeys(storage, 100)

    def place(at, left, own):
        """`own` are the ids that the job has already: it never takes two shares of one."""
        if at == len(slots):
            return True
        want, number = slots[at]
        own = own if number else frozenset()
        if (state := (at, tuple(left.values()), own)) not in failed:
            for rank in sorted(site.up):
                for taken in ways(want, rank, left, own):
                    if place(
                        at + 1,
                        {key: amount - taken.get(key, 0) for key, amount in left.items()},
                        own | set(taken),
                    ):
                        return True
            failed.add(state)
        return False

    return place(0, free, frozenset())

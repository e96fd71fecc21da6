"""The arithmetic of shares against plain counters, and the index against a scan."""

import random
from collections import Counter

import pytest
from pyroaring import BitMap

from fluxsched.core import NodeShare, Placement
from fluxsched.core.resources import arithmetic
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.node_type import NodeType
from fluxsched.core.resources.thresholds import measure
from tests.resources.site import Site, inventory, node


def share_of(amounts):
    def ids(kind):
        held = sorted((id, amount) for (each, id), amount in amounts.items() if each == kind and amount)
        return sum(1 << id for id, amount in held if amount == 1000), tuple(p for p in held if p[1] != 1000)

    (cores, core_parts), (gpus, gpu_parts) = ids("core"), ids("gpu")
    counts = tuple(sorted((key, amount) for key, amount in amounts.items() if key[1] == "" and amount))
    return NodeShare(cores, gpus, amounts.get(("memory", None), 0), core_parts, gpu_parts, counts)


def random_amounts(rng):
    sizes = rng.choice([[0, 1000], [0, 0, 250, 750, 1000]])
    amounts = Counter({(kind, id): rng.choice(sizes) for kind in ("core", "gpu") for id in range(3)})
    amounts["memory", None] = rng.randint(0, 3)
    amounts.update({(name, ""): rng.randint(0, 2) for name in ("nic", "pods") if len(sizes) > 2})
    return amounts


def test_the_arithmetic_of_shares():
    rng = random.Random(1)
    for _ in range(1000):
        one, other, third = (random_amounts(rng) for _ in range(3))
        mine, theirs = share_of(one), share_of(other)
        assert arithmetic.add(mine, theirs) == share_of(one + other)
        assert arithmetic.without(mine, theirs) == share_of(one - other)
        assert arithmetic.common(mine, theirs) == share_of(one & other)
        owing = arithmetic.subtract(mine, theirs)
        assert arithmetic.add(owing, theirs) == mine
        assert arithmetic.common(owing, share_of(third)) == share_of((one - other) & third)
        assert arithmetic.covers(owing, share_of(third)) == (third <= one - other)


@pytest.mark.parametrize("name", ["memory", "gpu_share", "millicores_per_gpu"])
def test_the_index_finds_what_a_scan_finds_also_in_a_copy(name):
    rng, cluster = random.Random(1), Cluster(inventory(*[node(1, 1, memory=1000)] * 40))
    view, held = FreeIndex(cluster, cluster.ranks), {}
    for step in range(1500):
        if (rank := rng.randrange(40)) in held:
            view.give(held.pop(rank))
        else:
            parts = [((0, rng.randint(1, 999)),) for _ in range(2)]
            held[rank] = Placement(BitMap(), {rank: NodeShare(0, 0, rng.randint(0, 1000), *parts)})
            view.take(held[rank])
        view = view.copy() if step % 100 == 0 else view
        amount, of = rng.randint(1, 1000), measure(name)
        scanned = [rank for rank, free in view.partial.items() if of(cluster.type_of[rank], free) >= amount]
        assert list(view.thresholds[name].at_least(amount)) == sorted(scanned)


def test_a_share_looks_at_few_nodes_though_most_have_some_room(monkeypatch):
    site = Site(inventory(*[node(4, 1, memory=4096)] * 300))
    site.run("node=299/slot/[core;gpu;memory=3]", sched={"gpu_share": 0.5})
    site.run("slot/[core;gpu]", sched={"gpu_share": 0.5})
    looked_at, cut = [], NodeType._room
    monkeypatch.setattr(NodeType, "_room", lambda *arguments: looked_at.append(1) or cut(*arguments))
    assert site.run("slot/[core;gpu;memory=2]", sched={"gpu_share": 0.5}).nodes == [299]
    assert len(looked_at) < 20

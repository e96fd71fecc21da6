"""Where else to place a job whose best fit would go over a bound that its size alone does not."""

from collections.abc import Callable, Iterator
from itertools import islice

from pyroaring import BitMap

from fluxsched.core.accounts.gauge import Gauge, NodeTally, Tally
from fluxsched.core.accounts.ledger import Payer
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.placement import NO_RANKS
from fluxsched.core.model.teams import GPUS, MODEL
from fluxsched.core.resources.free_index import FreeIndex


def narrowings(
    payer: Payer, shape: Shape, nodes: BitMap, view: FreeIndex, tally_of: Callable[[Gauge], Tally | None]
) -> Iterator[BitMap]:
    """Without the GPU models that are used up, with few new nodes, and then with nodes of one size only."""
    cluster, gpus = shape.cluster, payer.ledger.demand(shape).amounts.get(GPUS, 0)
    node_bounds: list[tuple[NodeTally, int]] = []
    for gauge in payer.account.on_chain:
        if isinstance(tally := tally_of(gauge), NodeTally):
            node_bounds.append((tally, gauge.most))
        elif tally and gauge.resource.startswith(MODEL) and gpus and tally.amount + gpus > gauge.most:
            nodes = nodes - cluster.properties.get(gauge.resource.removeprefix(MODEL), NO_RANKS)
    for some in [nodes, *(nodes & size for size in cluster.sizes if len(cluster.sizes) > 1)]:
        for tally, most in node_bounds:
            own = BitMap(tally.shared) & some
            some = own | _roomiest(some - own, max(0, most - tally.amount), view)
        yield some


def _roomiest(nodes: BitMap, count: int, view: FreeIndex) -> BitMap:
    idle = BitMap(islice(nodes & view.idle, count))
    if len(idle) == count:
        return idle
    return idle | BitMap(sorted(nodes - idle, key=view.free_cores, reverse=True)[: count - len(idle)])

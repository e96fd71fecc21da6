"""Where GPUs are shared, places a job where it adds least to the GPU that will go to waste.

Pricing every node would take too long, and most are alike. The index sorts the nodes that fit into kinds, by
what is left of one GPU or by their whole GPUs, and by how well their cores and memory can feed those. One
node of each promising kind is priced.
"""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.matching.need import Need
from fluxsched.core.model.placement import NodeShare
from fluxsched.core.resources.arithmetic import thousandths
from fluxsched.core.resources.demand import Waste
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.resources.thresholds import PER_GPU, Thresholds
from fluxsched.formats.share import WHOLE

_FEEDING = (0.6, 0.85, 1.0, 1.2, 1.6)  # bounds between kinds; at 1 a node has what its GPUs take on average
_REMAINDERS, _WHOLE_COUNTS, _IDLE_TYPES = 4, 5, 16
_MOST_TRIED = 8  # nodes that may be passed over for poor locality


def least_wasteful(
    need: Need, units: int, view: FreeIndex, allowed: BitMap, waste: Waste
) -> tuple[int, NodeShare] | None:
    """A node for all these units, and their share of it. None does not prove that there is no such node."""
    unit, type_of = need.unit, view.cluster.type_of
    millicores, memory, gpus = units * unit.thousandths_of_cores, units * unit.memory, units * unit.gpus
    of_node = waste.of_node
    priced: list[tuple[float, int, int, int]] = []
    for rank in dict.fromkeys(_candidates(need, units, view, allowed, waste)):
        free = view.free(rank)
        whole = free.gpus.bit_count()
        has_cores, has_gpus = thousandths(free.cores, free.core_parts), thousandths(free.gpus, free.gpu_parts)
        price, broken, taken, chosen = 0.0, gpus, gpus * WHOLE, 0
        if unit.shares_gpus:
            price, chosen, taken = _best_gpus(need, gpus, view, rank, waste)
            broken = (chosen & free.gpus).bit_count()
        price += of_node(has_cores - millicores, free.memory - memory, has_gpus - taken, whole - broken)
        price -= of_node(has_cores, free.memory, has_gpus, whole)
        priced.append((round(price, 6), len(priced), rank, chosen))
    for _, _, rank, chosen in sorted(priced)[:_MOST_TRIED]:
        free = view.free(rank)
        if begun := tuple(part for part in free.gpu_parts if chosen >> part[0] & 1):
            free = replace(free, gpus=free.gpus & chosen, gpu_parts=begun)
        elif unit.shares_gpus:
            free = replace(free, gpu_parts=())
        share, fitted = type_of[rank].cut(free, unit, units, local=True)
        if fitted == units:
            return rank, share
    return None


def _best_gpus(need: Need, count: int, view: FreeIndex, rank: int, waste: Waste) -> tuple[float, int, int]:
    """The price of shares on a node's best GPUs, their mask, and the thousandths taken."""
    unit, node_type, free, prices = need.unit, view.cluster.type_of[rank], view.free(rank), waste.of_remainder
    suitable = node_type.gpus_for(free, unit) if unit.gpu_filter or unit.gpu_memory else -1
    whole, offers = free.gpus & suitable, list(free.gpu_parts)
    for _ in range(min(count, whole.bit_count())):
        offers.append((gpu := whole.bit_length() - 1, WHOLE))
        whole ^= 1 << gpu
    options = []
    for gpu, left in offers:
        share = unit.gpu_share or node_type.gpu_share(unit, gpu)
        if share <= left and suitable >> gpu & 1:
            options.append((prices[left - share] - prices[left], left, gpu, share))
    price, chosen, taken = 0.0, 0, 0
    for change, _, gpu, share in sorted(options)[:count]:
        price, chosen, taken = price + change, chosen | 1 << gpu, taken + share
    return price, chosen, taken


def _candidates(need: Need, units: int, view: FreeIndex, allowed: BitMap, waste: Waste) -> Iterator[int]:
    """The fullest first, which wins a tie."""
    unit, index = need.unit, view.thresholds
    if fitting := index.holding(unit, units, view.open & allowed):
        kinds = _by_feeding(index, fitting, waste)
        groups = (
            [*islice(_by_remainder(index, fitting, need.gpu_share, waste), _REMAINDERS)]
            if unit.shares_gpus
            else []
        )
        groups += islice(_by_whole_gpus(index, fitting, int(unit.gpus > 0)), _WHOLE_COUNTS)
        for group in groups:
            if len(group) <= 2:
                yield from group
            else:
                yield from [alike.min() for kind in kinds if (alike := kind & group)]
    idle, types = view.idle & allowed, 0
    for node_type in view.cluster.types_of(idle):
        if idle.intersect(node_type.ranks) and node_type.capacity(node_type.full, unit, units) == units:
            yield (idle & node_type.ranks).min()
            if (types := types + 1) == _IDLE_TYPES:
                return


def _by_feeding(index: Thresholds, ranks: BitMap, waste: Waste) -> list[BitMap]:
    kinds = []
    means = [
        (index[name], mean)
        for name, mean in (("millicores_per_gpu", waste.millicores), ("memory_per_gpu", waste.memory))
        if mean
    ]
    for bound in _FEEDING:
        better = ranks
        for measure, mean in means:
            better = better & measure.at_least(int(bound * mean * PER_GPU))
        if len(better) < len(ranks):
            kinds.append(ranks - better)
        ranks = better
    return [*kinds, ranks]


def _by_remainder(index: Thresholds, ranks: BitMap, share: int, waste: Waste) -> Iterator[BitMap]:
    """The nodes with each remainder that holds the share, the one that it suits best first."""
    prices, remainders = waste.of_remainder, index.remainders
    for _, left in sorted(
        [(prices[left - share] - prices[left], left) for left in remainders if left >= share]
    ):
        if having := remainders[left] & ranks:
            yield having


def _by_whole_gpus(index: Thresholds, ranks: BitMap, least: int) -> Iterator[BitMap]:
    gpus = index["gpus"]
    ranks = ranks & gpus.at_least(least) if least else ranks
    while ranks:
        more = ranks & gpus.at_least(least := least + 1)
        if len(more) < len(ranks):
            yield ranks - more
        ranks = more

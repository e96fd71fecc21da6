"""Picks the best-linked set among a node's free GPUs."""

from collections.abc import Iterable
from itertools import combinations
from math import comb

from fluxsched.formats.idset import bits
from fluxsched.formats.topology import Layout

_MOST_SETS = 256  # with more, the set is grown greedily from a few seeds
_SEEDS = 8
_CACHE_SIZE = 4096


def lowest(mask: int, count: int) -> int:
    """The `count` lowest bits of a mask that has as many."""
    if count == 1:
        return mask & -mask
    taken = 0
    while count:
        low = mask & -mask
        run = mask & ~(mask + low)
        size = run.bit_count()
        if size >= count:
            return taken | low * ((1 << count) - 1)
        taken |= run
        mask ^= run
        count -= size
    return taken


class GpuLinks:
    def __init__(self, layout: Layout, gpus: int) -> None:
        self._weights: dict[int, dict[int, int]] = {gpu: {} for gpu in bits(gpus)}
        same_card = 1 + 2 * max((link.weight for link in layout.links), default=0)
        pairs = [(link.first, link.second, link.weight) for link in layout.links]
        pairs += [(*pair, same_card) for card in layout.cards for pair in combinations(bits(card), 2)]
        for first, second, weight in pairs:
            if first != second and first in self._weights and second in self._weights:
                weight = max(weight, self._weights[first].get(second, 0))
                self._weights[first][second] = self._weights[second][first] = weight
        self._best: dict[tuple[int, int, int], tuple[int, int, int]] = {}

    def _between(self, some: Iterable[int], others: list[int]) -> int:
        return sum(self._weights[gpu].get(other, 0) for gpu in some for other in others)

    def score(self, gpus: int) -> int:
        chosen = list(bits(gpus))
        return self._between(chosen, chosen)

    def best(self, among: int, count: int, free: int) -> tuple[int, int, int]:
        """(score, links cut, mask) of the best set in `among`.

        Of equal sets it takes the one least linked to the `free` GPUs that remain, which keeps hives whole.
        """
        key = (among, count, free)
        if key not in self._best:
            if len(self._best) >= _CACHE_SIZE:
                self._best.clear()
            ids, free_ids = list(bits(among)), list(bits(free))
            reach = {gpu: self._between((gpu,), free_ids) for gpu in ids}
            if comb(len(ids), count) <= _MOST_SETS:
                sets = [list(chosen) for chosen in combinations(ids, count)]
            else:
                ids.sort(key=reach.__getitem__)
                sets = [self._grow(seed, ids, count) for seed in ids[:: -(-len(ids) // _SEEDS)]]
            chosen = min(sets, key=lambda each: (-self._between(each, each), sum(reach[gpu] for gpu in each)))
            score = self._between(chosen, chosen)
            self._best[key] = (
                score,
                sum(reach[gpu] for gpu in chosen) - score,
                sum(1 << gpu for gpu in chosen),
            )
        return self._best[key]

    def _grow(self, seed: int, ids: list[int], count: int) -> list[int]:
        pull = {gpu: self._weights[seed].get(gpu, 0) for gpu in ids if gpu != seed}
        chosen = [seed]
        while len(chosen) < count:
            nearest = max(pull, key=pull.__getitem__)
            del pull[nearest]
            chosen.append(nearest)
            for gpu in pull:
                pull[gpu] += self._weights[nearest].get(gpu, 0)
        return chosen

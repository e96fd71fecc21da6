"""The two policies that the packing experiment is compared with, as Weng et al. (ATC'23) describe them.

Both score every node for every pod, and take the first of the best.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

WHOLE = 1000
_NO_FIT = 10**9


class Pod(NamedTuple):
    cores: int
    memory: int  # MiB
    gpus: int
    share: int  # thousandths of each


class Node(NamedTuple):
    cores: int
    memory: int
    gpus: int


Score = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""From the free cores and GPUs of some nodes, before and after a pod. The lowest wins."""


def best_fit(nodes: Sequence[Node], pods: Sequence[Pod]) -> Score:
    """The least cores and GPU left, each as a part of the largest node's. Within a node, the fullest GPU."""
    most_cores, most_gpus = max(node.cores for node in nodes), WHOLE * max(node.gpus for node in nodes)

    def score(cores: np.ndarray, gpus: np.ndarray, cores_after: np.ndarray, after: np.ndarray) -> np.ndarray:
        chosen = np.where(after < gpus, gpus, 0).max(-1)
        return cores_after / most_cores + after.sum(-1) / most_gpus + chosen / _NO_FIT

    return score


def fgd(nodes: Sequence[Node], pods: Sequence[Pod]) -> Score:
    """The least growth in the GPU that a typical pod could not use. It is told the workload beforehand."""
    typical, covered = [], 0
    for kind, count in Counter((pod.cores, pod.gpus, pod.share) for pod in pods).most_common():
        if covered < 0.95 * len(pods):
            typical.append((*kind, count))
            covered += count
    wants_cores, wants_gpus, wants_share, counts = np.array(typical).T

    def fragments(cores: np.ndarray, gpus: np.ndarray) -> np.ndarray:
        enough = gpus[..., None] >= wants_share
        fits = (cores[..., None] >= wants_cores) & (enough.sum(-2) >= wants_gpus) & (wants_gpus > 0)
        unusable = np.where(fits, (gpus[..., None] * ~enough).sum(-2), gpus.sum(-1)[..., None])
        return unusable @ counts / covered

    def score(cores: np.ndarray, gpus: np.ndarray, cores_after: np.ndarray, after: np.ndarray) -> np.ndarray:
        growth = fragments(cores_after, after) - fragments(cores, gpus)
        return -np.floor(100 / (1 + np.exp(growth / WHOLE)))  # whole points, as a Kubernetes plugin gives

    return score


def fill(nodes: Sequence[Node], pods: Sequence[Pod], score: Score) -> list[bool]:
    """Whether each pod was placed. A node is scored again for a kind of pod only once it has changed."""
    cores, memory = (np.array([node[at] for node in nodes]) for at in (0, 1))
    width = max(node.gpus for node in nodes)
    gpus = np.array([[WHOLE] * node.gpus + [0] * (width - node.gpus) for node in nodes])
    changed = np.zeros(len(nodes), int)
    known: dict[Pod, tuple[int, np.ndarray]] = {}
    placed = []
    for step, pod in enumerate(pods, 1):
        seen, scores = known.get(pod) or (0, np.zeros((len(nodes), width if pod.share % WHOLE else 1)))
        stale = np.flatnonzero(changed >= seen)
        after = _after(gpus[stale], pod)
        fits = (after.min(-1) >= 0) & ((cores[stale] >= pod.cores) & (memory[stale] >= pod.memory))[:, None]
        before = cores[stale, None]
        scores[stale] = np.where(fits, score(before, gpus[stale, None], before - pod.cores, after), _NO_FIT)
        known[pod] = (step, scores)
        node, way = np.unravel_index(scores.argmin(), scores.shape)
        placed.append(bool(scores[node, way] < _NO_FIT))
        if placed[-1]:
            gpus[node] = _after(gpus[node, None], pod)[0, way]
            cores[node], memory[node], changed[node] = (
                cores[node] - pod.cores,
                memory[node] - pod.memory,
                step,
            )
    return placed


def _after(gpus: np.ndarray, pod: Pod) -> np.ndarray:
    """For each node and each way to place the pod there, the free GPU. Below zero, it does not fit."""
    if pod.share % WHOLE:
        return gpus[:, None] - pod.share * np.eye(gpus.shape[1], dtype=int)
    whole = gpus == WHOLE
    after = np.where(whole & (whole.cumsum(1) <= pod.gpus), 0, gpus)
    return np.where((whole.sum(1) >= pod.gpus)[:, None], after, -1)[:, None]

"""What jobs have asked of GPUs lately, and so how much of a node's free GPU is likely to go to waste.

Nothing is learned until a job asks for a share of a GPU, and it is all forgotten once such jobs stop coming.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from fluxsched.core.model.amounts import Amounts
from fluxsched.formats.share import WHOLE

_MEMORY = 8192  # jobs; with more, what is known counts half
_MOST_SIZES = 32
_CHANCES = 30  # how many later shares a GPU's remainder is offered to
_TIGHTNESS = 0.02  # of two remainders that will both be used, the smaller is a little better
_PLENTY, _TIGHT_WEIGHT = 1.25, 0.5  # a node needs more cores than the mean for its GPUs to be safe
_WIDE_WEIGHT, _WIDE_LEAST = 0.15, 0.8  # a job of several GPUs is taken to need at least 0.8 of their mean
_MOST_WIDTHS = 4
# Where cores run out before GPUs do, a node with free GPU keeps its last cores for the jobs that need fewest.
_LAST_CORES, _LAST_WEIGHT, _LAST_MILLIGPUS = 3, 3.0, 500  # the cores of so many GPUs; the rest weigh them
_FULL_SCARCITY = 0.15  # jobs want so much more core for each GPU than the cluster has


class GpuAsk(NamedTuple):
    """What a job wants on one node. It may want no GPU, and still take the cores that one needs."""

    gpus: int
    share: int  # thousandths of each
    millicores: int
    memory: int


class _Asking(Protocol):
    @property
    def gpu_ask(self) -> GpuAsk | None: ...


_Totals = dict[tuple[int, int], tuple[int, int, int]]
"""By number of GPUs and share: how many jobs, and their millicores and memory in all."""


class Waste:
    """Prices the state of a node, in thousandths of a GPU that are expected to stay unused."""

    def __init__(self, totals: _Totals, supply: float) -> None:
        """`supply` is the cluster's cores for each GPU."""
        self._sizes: Counter[int] = Counter()
        for (gpus, share), (jobs, _, _) in totals.items():
            if share < WHOLE:
                self._sizes[share] += jobs * gpus
        milligpus = sum(gpus * share * jobs for (gpus, share), (jobs, _, _) in totals.items())
        # What a thousandth of a GPU takes to keep it busy. 0: nothing.
        self.millicores, self.memory = (
            sum(each[at] for (gpus, _), each in totals.items() if gpus) / milligpus for at in (1, 2)
        )
        scarcity = sum(cores for _, cores, _ in totals.values()) / milligpus / supply - 1
        self._last_weight = _LAST_WEIGHT * min(1.0, max(0.0, scarcity / _FULL_SCARCITY))
        wide = [
            (_WIDE_WEIGHT * WHOLE * gpus * WHOLE * gpus * jobs / milligpus, gpus, cores / jobs, memory / jobs)
            for (gpus, share), (jobs, cores, memory) in totals.items()
            if gpus > 1 and share == WHOLE
        ]
        self._wide = [
            (worth, gpus, _WIDE_LEAST * cores, _WIDE_LEAST * memory)
            for worth, gpus, cores, memory in sorted(wide)[-_MOST_WIDTHS:]
        ]

    @cached_property
    def of_remainder(self) -> list[float]:
        """For each free part of one GPU. A later share may take some of it, and leave a remainder again."""
        sizes = sorted(sorted(self._sizes.items(), key=lambda item: (-item[1], item[0]))[:_MOST_SIZES])
        jobs = sum(count for _, count in sizes)
        unused = [0.0] * WHOLE
        fitting: list[tuple[int, int]] = []  # the sizes up to here, each with the GPU that its jobs want
        missed, wanted, fitting_jobs = 1.0, 1, 0
        for free in range(1, WHOLE):
            if len(fitting) < len(sizes) and sizes[len(fitting)][0] == free:
                fitting_jobs += (count := sizes[len(fitting)][1])
                fitting.append((free, free * count))
                missed, wanted = (
                    round((1 - fitting_jobs / jobs) ** _CHANCES, 9),
                    sum(each for _, each in fitting),
                )
            after = 0.0
            for size, weight in fitting:
                after += weight * unused[free - size]
            unused[free] = missed * free + (1 - missed) * after / wanted
        return [*(each + _TIGHTNESS * free for free, each in enumerate(unused)), 0.0]

    def of_node(self, millicores: int, memory: int, milligpus: int, whole_gpus: int) -> float:
        """The free GPU that its cores or memory cannot feed, less the worth of its room for wide jobs."""
        if milligpus <= 0:
            return 0.0
        fed = millicores / self.millicores if self.millicores else _PLENTY * milligpus
        at_risk = milligpus - fed / _PLENTY
        waste = _TIGHT_WEIGHT * at_risk * at_risk / milligpus if at_risk > 0 else 0.0
        if self._last_weight and (low := 1 - fed / (_LAST_CORES * WHOLE)) > 0:
            waste += self._last_weight * min(milligpus, _LAST_MILLIGPUS) * low * low
        if self.memory and memory < fed * self.memory:
            fed = memory / self.memory
        if fed < milligpus:
            waste += milligpus - fed
        for worth, gpus, least_cores, least_memory in self._wide if whole_gpus > 1 else ():
            if whole_gpus >= gpus and millicores >= least_cores and memory >= least_memory:
                waste -= worth * (whole_gpus // gpus)
        return waste


class Demand:
    """It learns in steps, each a quarter of what it knows, so that prices seldom have to be worked out."""

    def __init__(self, capacity: Callable[[], Amounts]) -> None:
        self._capacity = capacity
        self._supply = 1.0
        self.waste: Waste | None = None
        self._totals: _Totals = {}
        self._jobs = 0
        self._recent: list[GpuAsk] = []

    def observe(self, needs: Iterable[_Asking]) -> None:
        for need in needs:
            if (ask := need.gpu_ask) and (self.waste or ask.share < WHOLE):
                self._recent.append(ask)
                if 4 * len(self._recent) > self._jobs:
                    self._learn()

    def _learn(self) -> None:
        totals = self._totals
        if self._jobs > _MEMORY:
            totals = {
                key: (jobs // 2, cores * (jobs // 2) // jobs, memory * (jobs // 2) // jobs)
                for key, (jobs, cores, memory) in totals.items()
                if jobs > 1
            }
        for ask in self._recent:
            jobs, cores, memory = totals.get(ask[:2], (0, 0, 0))
            totals[ask[:2]] = (jobs + 1, cores + ask.millicores, memory + ask.memory)
        has = self._capacity()
        self._supply = max(1, has.millicores) / max(1, has.milligpus)
        self._adopt(totals if any(share < WHOLE for _, share in totals) else {}, [])

    def _adopt(self, totals: _Totals, recent: list[GpuAsk]) -> None:
        self._totals, self._recent = totals, recent
        self._jobs = sum(jobs for jobs, _, _ in totals.values())
        self.waste = Waste(totals, self._supply) if totals else None

    def state(self) -> Any:
        """Plain data for `load`, or None while nothing is known."""
        if not self._totals:
            return None
        totals = [[*key, *value] for key, value in self._totals.items()]
        return {
            "version": 1,
            "totals": totals,
            "supply": self._supply,
            "recent": [list(ask) for ask in self._recent],
        }

    def load(self, state: Any) -> None:
        rows, recent = (state["totals"], state["recent"]) if state else ((), ())
        self._supply = state["supply"] if state else 1.0
        totals = {(gpus, share): (jobs, cores, memory) for gpus, share, jobs, cores, memory in rows}
        self._adopt(totals, [GpuAsk(*ask) for ask in recent])

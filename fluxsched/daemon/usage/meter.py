"""Turns the changes in what jobs hold into spans of usage, one for each change of a user's total."""

from collections.abc import Iterable
from math import expm1, log
from typing import NamedTuple

from msgspec import Struct

Payer = tuple[str, int]  # team and user

_BRIEF = 1.0  # seconds within which a payer's spans are stored as one


class Held(Struct, gc=False):
    nodes: int = 0  # once for each job on them
    millicores: int = 0
    milligpus: int = 0


class Span(NamedTuple):
    """Usage that is spread evenly from `start` to `end`. Its jobs began at `start`."""

    team: str
    user: int
    start: float
    end: float
    core_seconds: float
    gpu_seconds: float
    jobs: int


class Balance(Struct, gc=False):
    """What a payer has held from `since` on, and its decayed averages up to then."""

    since: float
    nodes: int = 0
    millicores: int = 0
    milligpus: int = 0
    jobs: int = 0  # begun at `since`
    mean_cores: float = 0.0
    mean_gpus: float = 0.0


class _Run(Struct, gc=False):
    """A span that still grows, up to its balance's `since`."""

    start: float
    millicore_seconds: float = 0.0
    milligpu_seconds: float = 0.0
    jobs: int = 0


class Meter:
    def __init__(self, balances: dict[Payer, Balance], known_until: float, half_life: float) -> None:
        """What was held at `known_until` counts up to then. The jobs that still run must be told again."""
        self.balances = balances
        self.half_life = half_life
        self.jobs: dict[int, tuple[Payer, Held]] = {}
        self.spans: list[Span] = []  # these two are still to be stored
        self.changed: set[Payer] = set()
        self._known_until = known_until
        self.told_until = known_until  # its user sets it, once it has told all that happened up to then
        self._runs: dict[Payer, _Run] = {}
        for payer, balance in balances.items():
            if balance.nodes or balance.jobs:
                self._add(payer, Held(), 0, known_until)
                balance.nodes = balance.millicores = balance.milligpus = 0

    def means(self, balance: Balance, now: float) -> tuple[float, float]:
        """Of cores and GPUs, with older times counting less. Call `settle` first."""
        passed = self._passed(now - balance.since)
        return (
            balance.mean_cores + (balance.millicores / 1000 - balance.mean_cores) * passed,
            balance.mean_gpus + (balance.milligpus / 1000 - balance.mean_gpus) * passed,
        )

    def _passed(self, seconds: float) -> float:
        return -expm1(-log(2) * max(0.0, seconds) / self.half_life)

    def _end_run(self, payer: Payer) -> None:
        run, balance = self._runs.pop(payer), self.balances[payer]
        seconds, cores, gpus = (
            balance.since - run.start,
            run.millicore_seconds / 1000,
            run.milligpu_seconds / 1000,
        )
        if cores or gpus or run.jobs:
            self.spans.append(Span(*payer, run.start, balance.since, cores, gpus, run.jobs))
        balance.mean_cores += (cores / seconds - balance.mean_cores) * self._passed(seconds)
        balance.mean_gpus += (gpus / seconds - balance.mean_gpus) * self._passed(seconds)

    def settle(self) -> None:
        """Brings the spans and the means up to each balance's `since`."""
        for payer in list(self._runs):
            self._end_run(payer)

    def stored(self) -> None:
        self.spans, self.changed = [], set()

    def _add(self, payer: Payer, held: Held, sign: int, now: float) -> Balance:
        balance = self.balances.get(payer) or self.balances.setdefault(payer, Balance(now))
        if (seconds := now - balance.since) > 0:
            if (run := self._runs.get(payer)) is None or now - run.start >= _BRIEF:
                if run:
                    self._end_run(payer)
                run = self._runs[payer] = _Run(balance.since)
            run.millicore_seconds += balance.millicores * seconds
            run.milligpu_seconds += balance.milligpus * seconds
            run.jobs += balance.jobs
            balance.since, balance.jobs = now, 0
        self.changed.add(payer)
        balance.nodes += sign * held.nodes
        balance.millicores += sign * held.millicores
        balance.milligpus += sign * held.milligpus
        return balance

    def hold(self, job: int, payer: Payer, held: Held, start: float, now: float) -> None:
        """The job began at `start`, and has `held` from now on."""
        if old := self.jobs.get(job):
            self._add(*old, -1, now)
        self.jobs[job] = (payer, held)
        balance = self._add(payer, held, 1, now)
        if old:
            return
        begun = int(start > self._known_until)
        if (missed := now - (start if begun else self._known_until)) <= 0:
            balance.jobs += begun
            return
        cores, gpus = held.millicores / 1000, held.milligpus / 1000
        if payer in self._runs:
            self._end_run(payer)
        self.spans.append(Span(*payer, now - missed, now, cores * missed, gpus * missed, begun))
        balance.mean_cores += cores * self._passed(missed)
        balance.mean_gpus += gpus * self._passed(missed)

    def release(self, job: int, now: float) -> None:
        if old := self.jobs.pop(job, None):
            self._add(*old, -1, now)

    def keep_only(self, jobs: Iterable[int], now: float) -> None:
        for job in self.jobs.keys() - jobs:
            self.release(job, now)

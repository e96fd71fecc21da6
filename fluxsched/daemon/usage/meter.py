"""Turns the changes in what jobs hold into spans of usage, one for each change of a user's total."""

from collections.abc import Iterable
from math import expm1, log
from typing import NamedTuple

from msgspec import Struct

Payer = tuple[str, int]  # team and user

_BRIEF = 1.0  # seconds within which a payer's spans are stored as one


class Held(NamedTuple):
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
        self._latest: dict[Payer, int] = {}  # where in `spans`
        for payer, balance in balances.items():
            if balance.nodes or balance.jobs:
                self._close(payer, known_until)
                balance.nodes = balance.millicores = balance.milligpus = 0

    def means(self, balance: Balance, now: float) -> tuple[float, float]:
        """Of cores and GPUs, with older times counting less."""
        passed = self._passed(now - balance.since)
        return (
            balance.mean_cores + (balance.millicores / 1000 - balance.mean_cores) * passed,
            balance.mean_gpus + (balance.milligpus / 1000 - balance.mean_gpus) * passed,
        )

    def _passed(self, seconds: float) -> float:
        return -expm1(-log(2) * max(0.0, seconds) / self.half_life)

    def _open_span(self, payer: Payer, now: float) -> Span:
        balance = self.balances[payer]
        seconds = max(0.0, now - balance.since)
        used = (balance.millicores * seconds / 1000, balance.milligpus * seconds / 1000)
        return Span(*payer, balance.since, balance.since + seconds, *used, balance.jobs)

    def _keep(self, span: Span) -> None:
        at = self._latest.get(span[:2])
        if at is not None and (last := self.spans[at]).start <= span.start and span.end - last.start < _BRIEF:
            used = (last.core_seconds + span.core_seconds, last.gpu_seconds + span.gpu_seconds)
            self.spans[at] = Span(*last[:3], span.end, *used, last.jobs + span.jobs)
        else:
            self._latest[span[:2]] = len(self.spans)
            self.spans.append(span)

    def stored(self) -> None:
        self.spans, self.changed, self._latest = [], set(), {}

    def _close(self, payer: Payer, now: float) -> Balance:
        balance = self.balances.get(payer) or self.balances.setdefault(payer, Balance(now))
        if now > balance.since:
            if balance.nodes or balance.jobs:
                self._keep(self._open_span(payer, now))
            balance.mean_cores, balance.mean_gpus = self.means(balance, now)
            balance.since, balance.jobs = now, 0
        self.changed.add(payer)
        return balance

    def _add(self, payer: Payer, held: Held, sign: int, now: float) -> Balance:
        balance = self._close(payer, now)
        balance.nodes += sign * held.nodes
        balance.millicores += sign * held.millicores
        balance.milligpus += sign * held.milligpus
        return balance

    def hold(self, job: int, payer: Payer, held: Held, start: float, now: float) -> None:
        """The job began at `start`, and has `held` from now on."""
        if (old := self.jobs.get(job)) == (payer, held):
            return
        self.release(job, now)
        self.jobs[job] = (payer, held)
        balance = self._add(payer, held, 1, now)
        if old:
            return
        begun = int(start > self._known_until)
        if (missed := now - max(start, self._known_until)) <= 0:
            balance.jobs += begun
            return
        cores, gpus = held.millicores / 1000, held.milligpus / 1000
        self._keep(Span(*payer, now - missed, now, cores * missed, gpus * missed, begun))
        balance.mean_cores += cores * self._passed(missed)
        balance.mean_gpus += gpus * self._passed(missed)

    def release(self, job: int, now: float) -> None:
        if old := self.jobs.pop(job, None):
            self._add(*old, -1, now)

    def keep_only(self, jobs: Iterable[int], now: float) -> None:
        for job in self.jobs.keys() - jobs:
            self.release(job, now)

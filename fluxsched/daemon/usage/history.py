"""The meter with its store: what is on disk is brought up to date, and then summed."""

import asyncio
import sqlite3
import time
from collections import defaultdict
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Literal, NamedTuple

import structlog
from msgspec.structs import astuple

from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.core import Directory
from fluxsched.daemon.usage.meter import Meter
from fluxsched.daemon.usage.released import released_usage
from fluxsched.daemon.usage.store import FILE_NAME, UsageStore
from fluxsched.manager.store import FILE_NAME as JOBS_FILE

log = structlog.get_logger()


class Row(NamedTuple):
    core_hours: float
    gpu_hours: float
    jobs: int
    share: float
    nodes: int
    cores: int
    gpus: int


class History:
    def __init__(self, state_dir: Path, directory: Directory) -> None:
        self._store = store = UsageStore(state_dir / FILE_NAME)
        self._busy = asyncio.Lock()  # while a thread has the store
        self._failing = False
        half_life = directory.settings.half_life
        if store.known_until:
            self.meter = Meter(store.balances, store.known_until, half_life)
            return
        spans, balances = released_usage(
            state_dir / JOBS_FILE, lambda user: directory.team_of(None, user), half_life
        )
        self.meter = Meter(balances, time.time() if balances else 0.0, half_life)
        self.meter.spans += spans
        self.meter.changed.update(balances)

    def averages(self, gpu_weight: float, now: float) -> list[tuple[str, int, float]]:
        """Each payer's decayed usage, in weighted cores."""
        self.meter.settle()
        means = ((payer, self.meter.means(each, now)) for payer, each in self.meter.balances.items())
        return [(*payer, cores + gpu_weight * gpus) for payer, (cores, gpus) in means]

    def _write(self) -> bool:
        """What cannot be written stays in the meter, for the next time."""
        meter = self.meter
        meter.settle()
        try:
            balances = [(*payer, *astuple(meter.balances[payer])) for payer in meter.changed]
            self._store.save(meter.spans, balances, meter.told_until)
        except sqlite3.Error as fault:
            if not self._failing:
                with suppress(OSError):  # the log may be on the same full disk
                    log.error("cannot store usage for now", file=str(self._store.path), why=str(fault))
            self._failing = True
        else:
            meter.stored()
            self._failing = False
        return not self._failing

    def save(self) -> None:
        if not self._busy.locked():
            self._write()

    async def merge_old(self, now: float) -> None:
        async with self._busy:
            with suppress(sqlite3.Error):
                await asyncio.to_thread(self._store.merge_old, now)

    async def report(
        self, by: Literal["team", "user"], since: float | None, until: float | None, gpu_weight: float
    ) -> dict[str | int, Row]:
        period = (-inf if since is None else since, inf if until is None else until)
        async with self._busy:
            now = time.time()
            try:
                if not self._write():
                    raise sqlite3.Error("it cannot be written; make room on its disk")
                totals = await asyncio.to_thread(self._store.totals, by, *period, now)
            except sqlite3.Error as fault:
                raise ApiError(Code.STORAGE, f"cannot sum the usage in {self._store.path}: {fault}") from None
        present: defaultdict[str | int, list[float]] = defaultdict(lambda: [0.0] * 4)
        for team, user, average in self.averages(gpu_weight, now):
            balance, sums = self.meter.balances[team, user], present[team if by == "team" else user]
            for at, more in enumerate((average, balance.nodes, balance.millicores, balance.milligpus)):
                sums[at] += more
        whole = sum(sums[0] for sums in present.values()) or 1.0
        rows = {}
        for name, (core_seconds, gpu_seconds, jobs) in sorted(totals.items()):
            average, nodes, millicores, milligpus = present[name]
            held = (int(nodes), int(-(-millicores // 1000)), int(-(-milligpus // 1000)))
            rows[name] = Row(core_seconds / 3600, gpu_seconds / 3600, jobs, average / whole, *held)
        return rows

    def close(self) -> None:
        self._write()
        self._store.close()

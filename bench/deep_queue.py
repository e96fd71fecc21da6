"""A million waiting jobs, in the daemon's own event loop with its journal, estimates and reasons.

The job manager is scripted and in the same process, on an in-memory link. The longest turn of the loop is
taken over the whole run, phase by phase, and includes that manager's work.
"""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import structlog
from msgspec.structs import replace

from bench.scripted import ScriptedManager
from bench.workloads import GPUS, TEAMS, USERS, Wish, flat_machine, thousand_teams, whole_nodes
from fluxsched.core import AccountSettings, Settings
from fluxsched.daemon.service.collector import keep_collections_short
from fluxsched.daemon.service.scheduler import JOURNAL_FOLDER, SchedulerService
from fluxsched.daemon.service.session import run_slices
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.journal import recorded
from fluxsched.protocol.message import Message

_NODES = 16_384
_BATCH = 256
_SAMPLES = 200
_PATIENCE = 0.2  # seconds after which a free is taken to have made room for nobody

_Workload = Callable[[random.Random, int], Iterator[dict[str, Any]]]


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


class Rig:
    """It is also the scheduler's link."""

    def __init__(self, folder: Path, resources: ResourceSet, settings: Settings) -> None:
        self.manager = ScriptedManager(resources.to_r())
        self.service = SchedulerService(folder, settings)
        self._sent = asyncio.Event()
        self.jobs = 0
        self._users = random.Random(2)
        self.phase = "filling"
        self.longest_turn: dict[str, float] = defaultdict(float)  # by phase

    def send(self, messages: list[Message]) -> None:
        self.manager.receive(messages)
        self._sent.set()

    async def receive(self) -> list[Message]:
        while not self.manager.outbox:
            self._sent.clear()
            await self._sent.wait()
        return self.manager.take()

    def wake(self) -> None:
        self._sent.set()

    def close(self) -> None:
        pass

    async def connect(self) -> "Rig":
        return self

    async def watch_the_loop(self) -> None:
        """In CPU time, so that other programs on the host do not count."""
        while True:
            began = time.process_time()
            await asyncio.sleep(0)
            self.longest_turn[self.phase] = max(self.longest_turn[self.phase], time.process_time() - began)

    async def submit(self, jobspecs: Iterator[dict[str, Any]]) -> None:
        while batch := list(islice(jobspecs, _BATCH)):
            for jobspec in batch:
                self.jobs += 1
                user = self._users.randrange(USERS) if self.service.settings.accounts else 0
                self.manager.alloc(self.jobs, jobspec, user=user)
            await self.settle()

    async def settle(self) -> None:
        conversation = self.service.conversation
        assert conversation
        self._sent.set()
        while self.manager.outbox or conversation.wake_at <= time.time():
            await asyncio.sleep(0)

    async def answer_ms(self, act: Callable[[], None]) -> float | None:
        """From a request to the first final reply that follows it."""
        self.manager.answered.clear()
        began = time.perf_counter()
        act()
        self._sent.set()
        while not self.manager.answered and time.perf_counter() - began < _PATIENCE:
            await asyncio.sleep(0)
        took = 1000 * (time.perf_counter() - began) if self.manager.answered else None
        await self.settle()
        await asyncio.sleep(0.005)
        return took


def _shapes(rng: random.Random, jobs: int) -> Iterator[dict[str, Any]]:
    wishes = [whole_nodes(count) for count in range(1, 401)]
    wishes += [
        Wish(0, slots, cores, gpus, 0) for slots in range(1, 16) for cores in range(1, 21) for gpus in (0, 1)
    ]
    for _ in range(jobs):
        yield rng.choice(wishes)._replace(duration=rng.randint(600, 86_400)).jobspec()


def _pinned(rng: random.Random, jobs: int) -> Iterator[dict[str, Any]]:
    for job in range(jobs):
        yield whole_nodes(1, rng.randint(600, 86_400)).jobspec(constraints={"hostlist": [f"n{job % _NODES}"]})


def _teams(rng: random.Random, jobs: int) -> Iterator[dict[str, Any]]:
    for _ in range(jobs):
        system = {"preemptible-after": 3600} if rng.random() < 0.5 else {}
        yield whole_nodes(rng.choice([1, 1, 2, 4]), rng.randint(7200, 86_400)).jobspec(**system)


async def _answer_times(rig: Rig, rng: random.Random) -> dict[str, float]:
    manager = rig.manager
    waiting = [job for job in rng.sample(range(_NODES, rig.jobs), 2 * _SAMPLES) if job not in manager.held]
    cancels, frees = [], []
    for job in waiting[:_SAMPLES]:
        cancels.append(await rig.answer_ms(partial(manager.cancel, job)))
        frees.append(await rig.answer_ms(partial(manager.free, rng.choice(list(manager.held)))))
    cancel, free = ([took for took in each if took is not None] for each in (cancels, frees))
    return {
        "cancel_ms": statistics.median(cancel),
        "free_to_grant_ms": statistics.median(free),
        "free_to_grant_p90_ms": statistics.quantiles(free, n=10)[-1],
    }


async def _snapshot(rig: Rig, journal: Path) -> None:
    """One is due only after ten times its own size in records, so it is brought forward."""
    before = max(journal.iterdir())
    with patch.multiple(recorded, GROWTH=0, LEAST_SEGMENT=0):
        while max(journal.iterdir()) == before:
            rig.manager.update(up="0")  # any turn is followed by a flush
            rig.wake()
            await asyncio.sleep(0.005)
    await asyncio.sleep(0.05)  # for the turn that goes on with it
    await rig.settle()


async def _reload(rig: Rig, settings: Settings) -> float:
    """Returns the seconds until the core has caught up with it."""
    began = time.perf_counter()
    rig.service.configure(settings)
    await asyncio.sleep(0.01)
    await rig.settle()
    took = time.perf_counter() - began
    await asyncio.sleep(1)
    return took


async def _measure(workload: _Workload, jobs: int) -> dict[str, float]:
    rng = random.Random(1)
    accounts = thousand_teams(gpus=GPUS * (_NODES // TEAMS)) if workload is _teams else AccountSettings()
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder), flat_machine(_NODES), Settings(accounts=accounts))
        service, running = rig.service, asyncio.create_task(rig.service.run(rig.connect))
        await service.ready.wait()
        assert service.core
        keep_collections_short()
        watching = asyncio.create_task(rig.watch_the_loop())
        await rig.submit(workload(rng, _NODES))  # fills the machine
        before = _resident_bytes()
        await rig.submit(workload(rng, jobs))
        figures = {"bytes_per_job": (_resident_bytes() - before) / jobs}
        rig.phase = "frees"
        figures |= await _answer_times(rig, rng)
        rig.phase = "outage"
        for change in ({"down": f"0-{_NODES // 2}"}, {"up": f"0-{_NODES // 2}"}):  # replans everything
            rig.manager.update(**change)
            await rig.settle()
            await asyncio.sleep(2)
        rig.phase = "snapshot"
        await _snapshot(rig, Path(folder) / JOURNAL_FOLDER)
        rig.phase = "self_check"
        await run_slices(service.core.check_in_slices())
        rig.phase = "reload"
        await _reload(rig, Settings("swift", accounts=accounts))  # which orders every job anew
        if accounts:
            rig.phase = "new_teams"
            figures["new_teams_s"] = await _reload(
                rig, Settings("swift", accounts=replace(accounts, teams=accounts.teams[1:]))
            )
        figures |= {f"longest_turn_ms.{phase}": 1000 * took for phase, took in rig.longest_turn.items()}
        figures["longest_turn_ms"] = 1000 * max(rig.longest_turn.values())
        for task in (watching, running):
            task.cancel()
        await asyncio.gather(watching, running, return_exceptions=True)
    return figures


def _run(workload: _Workload, jobs: int) -> dict[str, float]:
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    return asyncio.run(_measure(workload, jobs))


def measure(quick: bool = False) -> dict[str, float]:
    """Each workload has a process of its own, or the second would reuse the memory that the first gave up."""
    jobs = 50_000 if quick else 1_000_000
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return {
            f"{workload.__name__[1:]}.{name}": value
            for workload in (_shapes, _pinned, _teams)
            for name, value in pool.submit(_run, workload, jobs).result().items()
        }


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))

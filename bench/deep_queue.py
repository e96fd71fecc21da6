"""A million waiting jobs, in the daemon's own event loop with its journal, estimates and reasons.

The job manager is scripted and in the same process, on an in-memory link.
"""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import structlog

from bench.scripted import ScriptedManager
from bench.workloads import Wish, flat_machine, whole_nodes
from fluxsched.core import Settings
from fluxsched.daemon.service.collector import keep_collections_short
from fluxsched.daemon.service.scheduler import SchedulerService
from fluxsched.formats.resource_set import ResourceSet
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
        self.longest_turn = self.longest_snapshot = 0.0

    def send(self, messages: list[Message]) -> None:
        self.manager.receive(messages)
        self._sent.set()

    async def receive(self) -> list[Message]:
        while not self.manager.outbox:
            self._sent.clear()
            await self._sent.wait()
        return self.manager.take()

    def close(self) -> None:
        pass

    async def connect(self) -> "Rig":
        return self

    async def watch_the_loop(self) -> None:
        """In CPU time, so that other programs on the host do not count."""
        while True:
            core = self.service.core
            books, began = core and core.epoch, time.process_time()
            await asyncio.sleep(0)
            took = time.process_time() - began
            if core and core.epoch != books:
                self.longest_snapshot = max(self.longest_snapshot, took)
            else:
                self.longest_turn = max(self.longest_turn, took)

    async def submit(self, jobspecs: Iterator[dict[str, Any]]) -> None:
        while batch := list(islice(jobspecs, _BATCH)):
            for jobspec in batch:
                self.jobs += 1
                self.manager.alloc(self.jobs, jobspec)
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


async def _measure(workload: _Workload, jobs: int) -> dict[str, float]:
    rng = random.Random(1)
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder), flat_machine(_NODES), Settings())
        manager, running = rig.manager, asyncio.create_task(rig.service.run(rig.connect))
        await rig.service.ready.wait()
        keep_collections_short()
        await rig.submit(workload(rng, _NODES))  # fills the machine
        before = _resident_bytes()
        await rig.submit(workload(rng, jobs))
        figures = {"bytes_per_job": (_resident_bytes() - before) / jobs}
        watching = asyncio.create_task(rig.watch_the_loop())
        waiting = [
            job for job in rng.sample(range(_NODES, rig.jobs), 2 * _SAMPLES) if job not in manager.held
        ]
        times: dict[str, list[float | None]] = {"cancel_ms": [], "free_to_grant_ms": []}
        for job in waiting[:_SAMPLES]:
            times["cancel_ms"].append(await rig.answer_ms(lambda job=job: manager.cancel(job)))
            freed = rng.choice(list(manager.held))
            times["free_to_grant_ms"].append(await rig.answer_ms(lambda freed=freed: manager.free(freed)))
        for name, each in times.items():
            figures[name] = statistics.median(took for took in each if took is not None)
        for change in ({"down": f"0-{_NODES // 2}"}, {"up": f"0-{_NODES // 2}"}):  # replans everything
            manager.update(**change)
            await rig.settle()
            await asyncio.sleep(2)
        figures["longest_turn_ms"] = 1000 * rig.longest_turn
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
            for workload in (_shapes, _pinned)
            for name, value in pool.submit(_run, workload, jobs).result().items()
        }


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))

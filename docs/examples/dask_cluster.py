"""A Dask cluster whose workers are the members of an elastic gang. It needs `pip install distributed`.

It grows while there is work, gives a worker back when it is asked to, and shrinks to nothing when idle.
"""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress

from distributed import Client, Scheduler

from fluxsched.client import AsyncClient, make_jobspec

MOST_WORKERS = 2
WORKER = make_jobspec(
    cores=1,
    name="dask-worker",
    system={"preemptible-after": 0, "sched": {"gang": {"name": f"dask-{os.getpid()}", "min": 1}}},
)


class Workers:
    """Keeps one worker process for each member that holds resources."""

    def __init__(self, scheduler, gang):
        self.scheduler, self.gang, self.processes = scheduler, gang, {}

    async def follow(self):
        while True:
            event = await self.gang.next_event(timeout=0.5)
            if event and event.kind == "start":
                self.start(event.job.id)
            elif event and event.kind in ("end", "ended"):
                await self.retire(event.job.id)
            for member, process in list(self.processes.items()):
                if process.poll() is not None:  # it has crashed, so ask for another
                    del self.processes[member]
                    await self.gang.release(member, failed=True)

    def start(self, member):
        worker = [sys.executable, "-m", "distributed.cli.dask_worker", self.scheduler.address]
        options = [
            f"--name=job-{member}",
            "--nthreads=1",
            "--no-nanny",
            "--no-dashboard",
            "--death-timeout=30",
        ]
        self.processes[member] = subprocess.Popen([*worker, *options, "--host=127.0.0.1"])
        print(f"job {member} joins", flush=True)

    async def retire(self, member):
        """Its results move to the other workers first."""
        if process := self.processes.pop(member, None):
            await self.scheduler.retire_workers(names=[f"job-{member}"])
            process.kill()
            process.wait()
            print(f"job {member} leaves", flush=True)
        await self.gang.release(member)

    async def adapt(self):
        """Dask says how many workers it could use."""
        size = 0
        while True:
            if (wanted := min(self.scheduler.adaptive_target(), MOST_WORKERS)) != size:
                await self.gang.scale(size := wanted)
            await asyncio.sleep(0.2)


def slow_square(number):
    time.sleep(0.2)
    return number * number


async def main():
    async with (
        Scheduler(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0") as scheduler,
        Client(scheduler.address, asynchronous=True) as dask,
        AsyncClient() as fluxsched,
        await fluxsched.gang(WORKER) as gang,
    ):
        workers = Workers(scheduler, gang)
        tasks = [asyncio.create_task(workers.follow()), asyncio.create_task(workers.adapt())]
        try:
            for count in (30, 3):
                squares = await dask.gather(dask.map(slow_square, range(count)))
                print(f"the first {count} squares add up to {sum(squares)}", flush=True)
                while gang.members:
                    await asyncio.sleep(0.1)
                print("the cluster holds nothing", flush=True)
        finally:
            for task in tasks:
                task.cancel()
            for process in workers.processes.values():
                with suppress(OSError):
                    process.kill()


if __name__ == "__main__":
    asyncio.run(main())

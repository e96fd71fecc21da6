"""Schedulers on the same work inside a real Flux broker, with a real KVS and a scripted job manager."""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from itertools import cycle

from bench.broker import become_the_job_manager, cpu_seconds, in_instance, resident_mb, session_members
from bench.scripted import ScriptedManager
from bench.workloads import CORES, GPUS, Wish, mixed, whole_nodes

MACHINES = {"small": (128, 64, 0), "mixed": (16_384, CORES, GPUS), "deep": (1024, CORES, GPUS)}
_PAIRS = 5
_FLUXION = (
    "flux module load sched-fluxion-resource match-policy=first match-format=rv1_nosched"
    " && flux module load sched-fluxion-qmanager queue-policy="
)
# Each peer has its cheapest policy, but for `deep`, where it backfills. fluxsched always has its default.
SCHEDULERS = {
    "floor": (f"exec {sys.executable} -m bench.floor",) * 2,
    "fluxsched": (f"exec {sys.executable} -m fluxsched serve --flux",) * 2,
    "fluxion": (_FLUXION + "fcfs", _FLUXION + "easy"),
    "flux-core": tuple(
        f"flux module load {name} queue-depth=unlimited" for name in ("sched-simple", "sched-backfill")
    ),
}


class _Race:
    def __init__(self, nodes: int, seconds: float) -> None:
        self.connection, self.manager = become_the_job_manager(), ScriptedManager()
        self.nodes, self.seconds, self.rng = nodes, seconds, random.Random(1)
        self.wishes: dict[int, Wish] = {}

    def submit(self, wish: Wish) -> None:
        job = len(self.wishes) + 1 << 24
        self.wishes[job] = wish
        self.manager.alloc(job, wish.jobspec())

    def step(self) -> list[int]:
        """The jobs that one read grants."""
        self.connection.send(self.manager.take())
        self.manager.receive(self.connection.receive())
        granted, self.manager.answered = self.manager.answered, []
        return granted

    def small(self) -> dict[str, float]:
        """One-core jobs, 256 in flight, each freed as it is granted."""
        wish, done, began = Wish(0, 1, 1, 0, 600), 0, time.monotonic()
        for _ in range(256):
            self.submit(wish)
        while time.monotonic() - began < self.seconds:
            for job in self.step():
                self.manager.free(job)
                self.submit(wish)
                done += 1
        return {"jobs_per_s": done / (time.monotonic() - began)}

    def mixed(self) -> dict[str, float]:
        """The mixed jobs, 64 in flight, with random frees that keep demand under 75% of the nodes."""
        wishes, running = mixed(self.rng, self.nodes), []
        demand, done, began = 0, 0, time.monotonic()
        while time.monotonic() - began < self.seconds:
            while len(self.wishes) - done < 64:
                self.submit(wish := next(wishes))
                demand += wish.span
            while running and demand > 0.75 * self.nodes:
                job = running.pop(self.rng.randrange(len(running)))
                demand -= self.wishes[job].span
                self.manager.free(job)
            granted = self.step()
            running += granted
            done += len(granted)
        return {"jobs_per_s": done / (time.monotonic() - began)}

    def deep(self) -> dict[str, float]:
        """A full machine and 10,000 jobs waiting: from a free to the grant that it makes room for."""

        def submit(count: int) -> None:
            for _ in range(count):
                self.submit(whole_nodes(4, self.rng.randint(3600, 86_400)))

        submit(self.nodes // 4)
        while len(self.manager.held) < self.nodes // 4:
            self.step()
        submit(10_000)
        self.connection.send(self.manager.take())
        self.connection.socket.settimeout(1)
        settled = time.monotonic() + 12
        with suppress(TimeoutError):
            while time.monotonic() < settled:
                self.step()
        self.connection.socket.settimeout(None)
        waits: list[float] = []
        while sum(waits[1:]) < self.seconds and len(waits) < 2000:
            self.manager.free(self.rng.choice(list(self.manager.held)))
            submit(1)
            began = time.monotonic()
            while not self.step():
                pass
            waits.append(time.monotonic() - began)
        return {"median_ms": 1000 * statistics.median(waits[1:])}


def _inside(workload: str, scheduler: str, seconds: str) -> None:
    race = _Race(MACHINES[workload][0], float(seconds))
    before = {pid: resident_mb(pid) for pid in session_members(os.getsid(0))}
    began = time.monotonic()
    started = subprocess.Popen(SCHEDULERS[scheduler][workload == "deep"], shell=True, stdout=sys.stderr)
    while not race.manager.ready:
        race.step()
    figures = {"start_s": time.monotonic() - began}
    time.sleep(0.3)  # for `flux module load` to exit
    grown = (resident_mb(pid) - before.get(pid, 0) for pid in session_members(os.getsid(0)))
    figures["start_mb"] = sum(max(0, each) for each in grown)
    costs = {
        "broker_us": int(subprocess.check_output(["flux", "getattr", "broker.pid"])),
        "manager_us": os.getpid(),
    }
    if started.poll() is None:  # Flux's own schedulers are threads of the broker
        costs["scheduler_us"] = started.pid
    used = {name: cpu_seconds(pid) for name, pid in costs.items()}
    found = getattr(race, workload)()
    if workload != "deep":  # CPU time for each job
        found |= {
            name: 1e6 * (cpu_seconds(pid) - used[name]) / len(race.wishes) for name, pid in costs.items()
        }
    print(json.dumps((figures if workload == "mixed" else {}) | found), flush=True)


def _has_fluxion() -> bool:
    listed = subprocess.run(
        ["flux", "start", "flux", "module", "list"], capture_output=True, text=True, check=False
    )
    return "fluxion" in listed.stdout


def _run(workload: str, scheduler: str, seconds: int) -> dict[str, float]:
    return in_instance("bench.race", [workload, scheduler, str(seconds)], *MACHINES[workload])


def measure(quick: bool = False) -> dict[str, float]:
    """Rates drift from run to run, so the floor and fluxsched run in turn, and each figure is a median."""
    if not shutil.which("flux"):
        return {}
    peers = ["flux-core", *(["fluxion"] if not quick and _has_fluxion() else [])]
    seconds, figures = 1 if quick else 5, {}
    for workload in MACHINES:
        runs: dict[str, list[dict[str, float]]] = {"fluxsched": [], "floor": []}
        for _ in range(1 if quick or workload == "deep" else _PAIRS):
            for scheduler, found in runs.items():
                found.append(_run(workload, scheduler, seconds))
        runs |= {peer: [_run(workload, peer, seconds)] for peer in peers}
        for scheduler, found in runs.items():
            for name in found[0]:
                figures[f"{workload}.{name}.{scheduler}"] = statistics.median(each[name] for each in found)
                if scheduler != "fluxsched" and all(each[name] for each in found):
                    pairs = zip(runs["fluxsched"], cycle(found))
                    ratio = statistics.median(ours[name] / theirs[name] for ours, theirs in pairs)
                    figures[f"{workload}.{name}.fluxsched_over_{scheduler}"] = ratio
    return figures


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        _inside(*sys.argv[2:])
    else:
        print(json.dumps(measure("--quick" in sys.argv), indent=2))

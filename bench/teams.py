"""Teams: what lending gains on the Philly trace, and what 1,000 teams cost between a free and its grant.

Without the trace in ../shared/data only the speed is measured.
"""

import asyncio
import json
import math
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from heapq import heappop, heappush
from pathlib import Path

import structlog
from msgspec.structs import replace

from bench.deep_queue import Rig
from bench.replay import DATA
from bench.workloads import USERS, Wish, flat_machine, thousand_teams, whole_nodes
from fluxsched.core import AccountSettings, Core, Settings, Team, status
from fluxsched.daemon.service.collector import keep_collections_short
from fluxsched.replay import figures, machines
from fluxsched.replay.outcome import Outcome
from fluxsched.replay.readers import read_trace
from fluxsched.replay.simulator import Simulator
from fluxsched.replay.trace import Trace

_PHILLY = DATA / "gpu/philly.csv.gz"
_NODE_GPUS = 8
_HEADROOM = 1.5  # a team's quota over its mean use
_FEW_JOBS = 100  # smaller virtual clusters are left out

_NODES = 2000
_SAMPLES = 400
_WISHES = [
    *(Wish(0, slots, cores, 1, 0) for slots in (1, 2, 4) for cores in (4, 12, 24)),
    *(whole_nodes(count) for count in (1, 2)),
]


def _philly(jobs: int | None) -> tuple[Trace, list[int], dict[int, int]]:
    """The trace, each job's GPUs, and each team's quota. The teams are the trace's virtual clusters."""
    trace = read_trace(_PHILLY)
    own = defaultdict(list)
    for job in trace.jobs[:jobs]:
        own[job.user].append(job)
    trace.jobs = [job for job in trace.jobs[:jobs] if len(own[job.user]) >= _FEW_JOBS]
    sizes = [job.ask.request.resources[0].count.min for job in trace.jobs]
    span = trace.jobs[-1].submit - trace.jobs[0].submit
    used: dict[int, float] = defaultdict(float)
    largest: dict[int, int] = defaultdict(int)
    for job, gpus in zip(trace.jobs, sizes, strict=True):
        used[job.user] += gpus * job.run / span
        largest[job.user] = max(gpus, largest[job.user])
    wanted = {team: max(largest[team], _HEADROOM * mean) for team, mean in used.items()}
    return trace, sizes, {team: _NODE_GPUS * math.ceil(gpus / _NODE_GPUS) for team, gpus in wanted.items()}


def _waits_within_quota(
    trace: Trace, sizes: list[int], quotas: dict[int, int], outcome: Outcome
) -> dict[int, list[float]]:
    """Until the first start, of each job that fitted in the quota with all its team's unfinished jobs."""
    unfinished: dict[int, int] = defaultdict(int)
    ends: list[tuple[float, int, int]] = []
    waits = defaultdict(list)
    for index, (job, gpus) in enumerate(zip(trace.jobs, sizes, strict=True)):
        while ends and ends[0][0] <= job.submit:
            _, team, freed = heappop(ends)
            unfinished[team] -= freed
        unfinished[job.user] += gpus
        heappush(ends, (outcome.end[index], job.user, gpus))
        if unfinished[job.user] <= quotas[job.user]:
            waits[job.user].append(outcome.start[index] - job.submit)
    return waits


class _Idleness:
    """Watches a replay: for how long some job waits, and how many GPU-seconds are idle meanwhile."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.seconds = self.gpu_seconds = self._since = 0.0
        self._idle: int | None = None  # None: no job waits

    def __call__(self, now: float) -> None:
        if self._idle is not None:
            self.seconds += now - self._since
            self.gpu_seconds += (now - self._since) * self._idle
        core, self._since = self._core, now
        self._idle = status.free_now(core).most(core.cluster.up)[2] if core.waiting.size else None


def _replay(mode: str, jobs: int | None) -> dict[str, float]:
    """Under lending every job hibernates when it is preempted, which takes it 30 s."""
    trace, sizes, quotas = _philly(jobs)
    names = {user: name for name, user in trace.users.items()}
    teams = [Team(names[user], (user,), (("gpus", 1000 * gpus),)) for user, gpus in quotas.items()]
    if mode == "hard_limits":
        teams = [replace(team, limit=team.quota) for team in teams]
    else:
        trace.preempt("hibernate")
    machine = machines.uniform(sum(quotas.values()) // _NODE_GPUS, _NODE_GPUS, _NODE_GPUS)
    simulator = Simulator(trace, machine, Settings(accounts=AccountSettings(tuple(teams))))
    outcome = simulator.run(watch=(idle := _Idleness(simulator.core)))
    whole = figures.measure(trace, machine, mode, outcome)
    assert not outcome.unserved, outcome.unserved
    within = _waits_within_quota(trace, sizes, quotas, outcome)
    results = {
        "gpus": (gpus := sum(quotas.values())),
        "gpu_utilization_percent": 100 * (whole.gpu_utilization or 0),
        "gpu_utilization_while_jobs_wait_percent": 100 * (1 - idle.gpu_seconds / (gpus * idle.seconds)),
        "days_with_jobs_waiting": idle.seconds / 86400,
        "mean_wait_s": whole.mean_wait,
        "preemptions": whole.preemptions,
        "within_quota.mean_wait_s": statistics.fmean(wait for own in within.values() for wait in own),
    }
    for team, waits in within.items():
        results[f"within_quota.{names[team]}.mean_wait_s"] = statistics.fmean(waits)
        results[f"within_quota.{names[team]}.max_wait_s"] = max(waits)
    return {f"philly.{mode}.{name}": round(value, 2) for name, value in results.items()}


class _Side:
    """A daemon's loop with a full machine and a deep queue. Half of the jobs are preemptible."""

    def __init__(self, folder: Path, accounts: AccountSettings) -> None:
        folder.mkdir()
        self.rig = Rig(folder, flat_machine(_NODES), Settings(accounts=accounts))
        self.running = asyncio.create_task(self.rig.service.run(self.rig.connect))
        self.times: list[float] = []
        self._rng = random.Random(1)

    async def submit(self, jobs: int) -> None:
        rig, rng = self.rig, self._rng
        for _ in range(jobs):
            rig.jobs += 1
            wish = rng.choice(_WISHES)._replace(duration=rng.randint(600, 86_400))
            system = {"preemptible-after": 300} if rng.random() < 0.5 else {}
            rig.manager.alloc(rig.jobs, wish.jobspec(**system), user=rng.randrange(USERS))
            if rig.jobs % 256 == 0:
                await rig.settle()
        await rig.settle()

    async def free(self) -> None:
        manager = self.rig.manager
        job = self._rng.choice(list(manager.held))
        if (took := await self.rig.answer_ms(lambda: manager.free(job))) is not None:
            self.times.append(took)


async def _free_to_grant(waiting: int) -> dict[str, float]:
    """The two daemons take turns, so that whatever else loads the host slows both alike."""
    with tempfile.TemporaryDirectory() as folder:
        sides = {
            name: _Side(Path(folder, name), accounts)
            for name, accounts in (("no_teams", AccountSettings()), ("1000_teams", thousand_teams(gpus=8)))
        }
        results = {}
        keep_collections_short()
        for name, side in sides.items():
            await side.rig.service.ready.wait()
            began = time.process_time()
            await side.submit(waiting)
            results[f"{name}.submit_us"] = 1e6 * (time.process_time() - began) / waiting
            await side.submit(len(side.rig.manager.held))
        for _ in range(_SAMPLES):
            for side in sides.values():
                await side.free()
        for name, side in sides.items():
            results[f"{name}.free_to_grant_ms"] = statistics.median(side.times)
            side.running.cancel()
        await asyncio.gather(*(side.running for side in sides.values()), return_exceptions=True)
    ratio = results["1000_teams.free_to_grant_ms"] / results["no_teams.free_to_grant_ms"]
    return results | {"free_to_grant_ratio": ratio}


def measure(quick: bool = False) -> dict[str, float]:
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    results = {}
    if _PHILLY.exists():
        modes = ("hard_limits", "lending")
        with ProcessPoolExecutor(2) as pool:
            for figures_of_mode in pool.map(_replay, modes, [10_000 if quick else None] * len(modes)):
                results |= figures_of_mode
    return results | asyncio.run(_free_to_grant(20_000 if quick else 100_000))


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))

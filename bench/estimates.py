"""How far the start that a job is told at its submission is from its real start, in a replay.

It measures one job in ten of those that have to wait. Without the logs in ../shared/data the workload is
synthetic.
"""

import json
import statistics
import sys

from bench.replay import DATA
from fluxsched.core import Settings, StartPredictor, finish, upcoming
from fluxsched.replay.readers import read_trace
from fluxsched.replay.simulator import Simulator
from fluxsched.replay.synthetic import generate
from fluxsched.replay.trace import Trace

_SAMPLE = 10
_POLICIES = ("easy", "conservative", "swift")


def _waits(trace: Trace, policy: str) -> list[tuple[float, float, float]]:
    """For each job: the wait that it was told, the likely one, and the real one."""
    simulator, predictor = Simulator(trace, trace.inventory, Settings(policy)), StartPredictor()
    core, due = simulator.core, list(range(0, len(trace.jobs), _SAMPLE))[::-1]
    waiting, found = {}, []

    def ask(now: float) -> None:
        for job_id in [job_id for job_id in waiting if job_id in core.running]:
            predictor.started(job_id, now)
            found.append([time - trace.jobs[job_id - 1].submit for time in (*waiting.pop(job_id), now)])
        asking = set()
        while due and trace.jobs[due[-1]].submit <= now:
            asking.add(due.pop() + 1)
        for each in finish(upcoming(core, now))[0] if any(map(core.waiting.get, asking)) else ():
            if each.job.id in asking and each.start is not None:
                waiting[each.job.id] = each.start, predictor.likely(now, each.start) or each.start
                predictor.told(each.job.id, now, each.start)

    simulator.run(watch=ask)
    return found


def _figures(label: str, waits: list[tuple[float, float, float]]) -> dict[str, float]:
    figures = {
        "jobs": len(waits),
        "median_wait_s": statistics.median(real for _, _, real in waits),
        "estimate.median_error_s": statistics.median(abs(told - real) for told, _, real in waits),
        "estimate.share_started_later": statistics.fmean(real > told + 1 for told, _, real in waits),
        "likely.median_error_s": statistics.median(abs(likely - real) for _, likely, real in waits),
    }
    return {f"{label}.{name}": round(value, 3) for name, value in figures.items()}


def measure(quick: bool = False) -> dict[str, float]:
    if DATA.is_dir() and not quick:
        name, trace = "KTH-SP2", read_trace(DATA / "swf/KTH-SP2.swf.gz")
    else:
        name, trace = "synthetic", generate(2000 if quick else 20_000, seed=1)
    results = {}
    for policy in _POLICIES:
        results |= _figures(f"{name}.{policy}", _waits(trace, policy))
    return results


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))

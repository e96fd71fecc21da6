"""A deep queue of mixed jobs runs to its end in a real Flux, while clients keep asking about it.

For a larger one: python -m tests.live.test_deep_queue 5000 [POLICY]
"""

import json
import random
import sys
import time
from collections import Counter

from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.client import Client
from fluxsched.formats.jobspec_builder import build_resources
from tests.live.instance import SIMPLE, Instance, needs_flux

CONFIG = "fake-resources = { nnodes = %d, cores-per-node = 8, gpus-per-node = 2 }"
# Whole nodes, or else slots of cores and GPUs.
SIZES = [
    (0, 1, 1, 0),
    (0, 3, 1, 0),
    (0, 2, 4, 0),
    (0, 12, 1, 0),
    (0, 3, 2, 1),
    *((n, 0, 1, 0) for n in (1, 2, 3, 8)),
]
SUBMIT = """
import flux, flux.job, sys
handle = flux.Flux()
for each in [flux.job.submit_async(handle, line) for line in sys.stdin]:
    print(int(each.get_id()))
"""


def jobspec(rng):
    size = rng.choice(SIZES)
    system = {
        "duration": rng.choice([60, 300, 3600]),
        "exec": {"test": {"run_duration": f"0.0{rng.randint(1, 9)}s"}},
    }
    tasks = [{"command": ["true"], "slot": "task", "count": {"per_slot": 1}}]
    resources = build_resources(*size, exclusive=bool(size[0]))
    return {"version": 1, "resources": resources, "tasks": tasks, "attributes": {"system": system}}


def carry(count, nodes, policy="easy"):
    """Returns how the jobs ended, and how often `why` found its job in each state."""
    rng, answers = random.Random(1), Counter()
    with Instance(*SIMPLE, config=CONFIG % nodes) as flux:
        flux.serve("--replace", "--policy", policy)
        first = flux.run(f"-N{nodes} -t1h")
        (flux.folder / "jobs").write_text("\n".join(json.dumps(jobspec(rng)) for _ in range(count)))
        with (flux.folder / "jobs").open() as jobs:  # a command for each job would take minutes
            ids = list(map(int, flux.attempt(["flux", "python", "-c", SUBMIT], jobs).stdout.split()))
        flux(f"cancel {first}")
        with Client(flux.state) as client:
            while (status := client.call(wire.STATUS, wire.Nothing())).waiting + status.running:
                plan = client.call(wire.PLAN, wire.PlanWish(20))
                for job in [rng.choice(ids), *(each.id for each in plan.waiting[:1])]:
                    answers[client.call(wire.WHY, wire.AnyJob(job)).state] += 1
                time.sleep(0.02)
        flux("queue drain --timeout=60")
        assert flux.daemon.poll() is None and '"error"' not in flux.log, flux.log
        return Counter(flux(f"jobs -a -c{2 * count} -no {{result}}").split()), answers


@needs_flux
def test_every_job_completes_while_why_and_plan_are_asked():
    results, answers = carry(60, 8)
    assert results == {"COMPLETED": 60, "CANCELED": 1} and answers["pending"]


if __name__ == "__main__":
    print(*carry(int(sys.argv[1]), 64, *sys.argv[2:]))

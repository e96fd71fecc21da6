"""How well placements keep together under churn, beside flux-core's TreePool where that is installed."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec

from bench.matching import ask_for, settle
from bench.workloads import CORES, GPUS, NUMA, RACK, Wish, churn, inventory, racked_machine
from fluxsched.core import Core, Settings
from fluxsched.core.model.events import Free, Submit
from fluxsched.formats.resource_set import Entry, RLite, read_entries

_NODES = 1024
Steps = list[tuple[int, Wish | None]]


def _ours(steps: Steps) -> dict[int, list[Entry]]:
    core, placed = Core(Settings(), inventory(racked_machine(_NODES))), {}
    for job, wish in steps:
        core.apply(Free(job) if wish is None else Submit(job, ask_for(wish)), 0.0)
        settle(core)
        if wish:
            placed[job] = core.cluster.entries(core.running[job].placement)
    return placed


def _treepool(steps: Steps) -> dict[int, list[Entry]]:
    work: dict[str, Any] = {
        "R": racked_machine(_NODES).to_r(),
        "steps": [(job, wish and wish.jobspec()) for job, wish in steps],
    }
    command = ["flux", "python", str(Path(__file__).with_name("treepool_peer.py"))]
    done = subprocess.run(command, input=msgspec.json.encode(work), stdout=subprocess.PIPE, check=True)
    return {
        job: read_entries(lite)
        for job, lite in msgspec.json.decode(done.stdout, type=dict[int, list[RLite]]).items()
    }


def _shares(steps: Steps, placed: dict[int, list[Entry]]) -> tuple[float, float]:
    """The share of slots inside one NUMA domain, and of jobs on 2 to 32 nodes inside one rack."""
    cores, gpus = CORES // NUMA, GPUS // NUMA
    local = slots = together = jobs = 0
    for job, wish in steps:
        if wish is None:
            continue
        ranks = [rank for entry in placed[job] for rank in entry.ranks]
        if 1 < len(ranks) <= RACK:
            jobs += 1
            together += len({rank // RACK for rank in ranks}) == 1
        slots += wish.slots
        for entry in placed[job] if wish.slots else ():
            for domain in range(NUMA):
                inside = (entry.cores >> domain * cores & (1 << cores) - 1).bit_count() // wish.cores
                if wish.gpus:
                    inside = min(
                        inside, (entry.gpus >> domain * gpus & (1 << gpus) - 1).bit_count() // wish.gpus
                    )
                local += inside * len(entry.ranks)
    return local / slots, together / jobs


def measure(quick: bool = False) -> dict[str, float]:
    steps = churn(random.Random(1), _NODES, 500 if quick else 4000, load=1.0)
    figures = {}
    for name, place in [("fluxsched", _ours)] + [("treepool", _treepool)] * bool(shutil.which("flux")):
        figures[f"{name}.slots_in_one_numa"], figures[f"{name}.jobs_in_one_rack"] = _shares(
            steps, place(steps)
        )
    return figures


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))

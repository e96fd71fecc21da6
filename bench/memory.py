"""A real daemon's resident memory over a million jobs, with its journal and metrics on.

The jobs differ in size, time limit, name, key and gang, so that whatever is kept for each would show.
"""

import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec

from fluxsched.client import make_jobspec

_CLUSTER = '[[nodes]]\nhosts = "n[0-127]"\ncores = 32\ngpus = 4\n'
_ROUND = 500
_SAMPLES = 10


class _Wire:
    def __init__(self, client: socket.socket) -> None:
        self._client, self._lines = client, client.makefile("rb")

    def each(self, method: str, wishes: list[dict[str, Any]]) -> list[Any]:
        """One batch, and its results."""
        batch = [{"jsonrpc": "2.0", "id": 0, "method": method, "params": wish} for wish in wishes]
        self._client.sendall(msgspec.json.encode(batch) + b"\n")
        return [reply["result"] for reply in msgspec.json.decode(self._lines.readline())]


def _wish(number: int, chance: random.Random) -> dict[str, Any]:
    system: dict[str, Any] = {"job": {"name": f"job{number}"}}
    if number % 50 < 2:
        system["sched"] = {"gang": {"name": f"gang{number // 50}", "min": 2}}
    elif number % 50 == 2:
        system["preemptible-after"] = 0
    size = {"slots": chance.randint(1, 2), "cores": chance.randint(1, 4), "gpus": int(number % 7 == 0)}
    return {"jobspec": make_jobspec(**size, duration=3600 + number, system=system), "key": str(number)}


def _round(wire: _Wire, first: int, chance: random.Random) -> None:
    """One job in ten is held and then cancelled; the rest run."""
    wishes = [_wish(first + at, chance) | {"hold": at % 10 == 9} for at in range(_ROUND)]
    jobs = wire.each("submit", wishes)
    wire.each("cancel", jobs[9::10])
    del jobs[9::10]
    assert all(job["state"] == "running" for job in wire.each("wait", jobs))
    wire.each("release", jobs)


def _resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


def _megabytes(paths: Any) -> float:
    return float(sum(path.stat().st_size for path in paths) / 2**20)


def measure(quick: bool = False) -> dict[str, float]:
    total, chance, samples = 50_000 if quick else 1_000_000, random.Random(0), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cluster.toml").write_text(_CLUSTER)
        serve = ["serve", "--state-dir", name, "--resources", str(folder / "cluster.toml")]
        daemon = subprocess.Popen([sys.executable, "-m", "fluxsched", *serve], stderr=subprocess.DEVNULL)
        try:
            while not (folder / "metrics.json").exists():
                assert daemon.poll() is None, "the daemon did not start"
                time.sleep(0.01)
            figures = {"jobs": float(total), "resident_mb_at_start": _resident_mb(daemon.pid)}
            with socket.socket(socket.AF_UNIX) as client:
                client.connect(str(folder / "socket"))
                wire = _Wire(client)
                for first in range(0, total, _ROUND):
                    _round(wire, first, chance)
                    if (done := first + _ROUND) % (total // _SAMPLES) == 0:
                        samples.append(_resident_mb(daemon.pid))
                        figures[f"resident_mb_after_{done}"] = samples[-1]
            figures["growth_bytes_per_job_in_second_half"] = (
                (samples[-1] - samples[_SAMPLES // 2 - 1]) * 2**20 / (total / 2)
            )
            figures["store_mb"] = _megabytes(folder.glob("jobs.sqlite*"))
            figures["journal_mb"] = _megabytes((folder / "journal").iterdir())
        finally:
            daemon.terminate()
            daemon.wait()
    return figures


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))

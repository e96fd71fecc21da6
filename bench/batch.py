"""Batch work on a real daemon and launcher: short tasks beside `xargs -P2`, and the cost of waiting tasks."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fluxsched.client import Client, make_jobspec

_FLUXSCHED = [sys.executable, "-m", "fluxsched"]
_CLUSTER = '[[nodes]]\nhosts = "here"\ncores = 2\n'


@contextmanager
def _daemon() -> Iterator[tuple[Client, Path, int]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cluster.toml").write_text(_CLUSTER)
        serve = ["serve", "--state-dir", "state", "--resources", "cluster.toml"]
        daemon = subprocess.Popen([*_FLUXSCHED, *serve], cwd=folder, stderr=subprocess.DEVNULL)
        try:
            while not (folder / "state/socket").exists():
                assert daemon.poll() is None, "the daemon did not start"
                time.sleep(0.01)
            with Client(folder / "state") as client:
                client.resources()
                yield client, folder, daemon.pid
        finally:
            daemon.terminate()
            daemon.wait()
            with suppress(OSError, ValueError):
                os.kill(_launcher(folder), 15)


def _launcher(folder: Path) -> int:
    return int("".join(lock.read_text() for lock in folder.glob("state/launchers/*/lock")))


def _timed(words: list[str], folder: Path, given: str = "") -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(words, cwd=folder, input=given, capture_output=True, text=True, check=True)
    return time.perf_counter() - start, done.stdout


def _command(*words: str) -> list[str]:
    return [*_FLUXSCHED, words[0], "--state-dir", "state", *words[1:]]


def _rates(tasks: int) -> tuple[float, float]:
    """Ours runs from the start of `batch`, with no launcher yet, to the end of `wait`."""
    with _daemon() as (_, folder, _):
        theirs, _ = _timed(["xargs", "-P2", "-n1", "true"], folder, "x\n" * tasks)
        queueing, ids = _timed(_command("batch", "--array", f"1-{tasks}", "true"), folder)
        waiting, _ = _timed(_command("wait", *ids.split()), folder)
        assert len(list(folder.glob("fluxsched-logs/*"))) == tasks
    return tasks / (queueing + waiting), tasks / theirs


def _megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _waiting_cost(tasks: int, as_array: bool) -> float:
    """What they add to the daemon and the launcher, once one job waits already."""
    with _daemon() as (client, folder, daemon):
        client.submit(make_jobspec(cores=2))
        client.batch(["true"], cwd=folder)
        time.sleep(2)
        before = _megabytes(daemon) + _megabytes(_launcher(folder))
        for _ in range(1 if as_array else tasks):
            client.batch(["true"], cwd=folder, array=range(tasks) if as_array else "")
        time.sleep(2)
        return _megabytes(daemon) + _megabytes(_launcher(folder)) - before


def _large_array() -> float:
    with _daemon() as (client, folder, _):
        client.submit(make_jobspec(cores=2))
        seconds, ids = _timed(_command("batch", "--array", "1-100000", "true"), folder)
        assert len(ids.split()) == 100_000
        time.sleep(1)  # for the launcher to start, so that it can be stopped
    return seconds


def measure(quick: bool = False) -> dict[str, float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    pairs = [_rates(1000) for _ in range(1 if quick else 5)]
    return {
        "tasks_per_s": statistics.median(ours for ours, _ in pairs),
        "xargs_tasks_per_s": statistics.median(theirs for _, theirs in pairs),
        "ratio_to_xargs": statistics.median(ours / theirs for ours, theirs in pairs),
        "seconds_to_submit_100000_tasks": _large_array(),
        "mb_for_10000_waiting_tasks": _waiting_cost(10_000, as_array=True),
        **(
            {} if quick else {"mb_for_10000_waiting_jobs_of_their_own": _waiting_cost(10_000, as_array=False)}
        ),
    }


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))

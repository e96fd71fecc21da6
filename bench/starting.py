"""From the daemon's launch to its sched-ready: with a large topology, and with many running jobs."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
import zmq

from bench.broker import Connection, become_the_job_manager, in_instance, resident_mb
from bench.scripted import ScriptedManager
from bench.workloads import CORES, GPUS, Wish, flat_machine, racked_machine
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.protocol import kvs
from fluxsched.protocol.message import from_parts, request, to_parts

_NODES = 16_384
_SLOT = 12
_JOBSPEC = Wish(0, 1, _SLOT, 0, 86_400).jobspec()
_AT_ONCE = 512


def _running(jobs: int) -> Iterator[dict[str, Any]]:
    now = time.time()
    for job in range(jobs):
        rank, slot = divmod(job, CORES // _SLOT)
        lite = [{"rank": str(rank), "children": {"core": f"{slot * _SLOT}-{(slot + 1) * _SLOT - 1}"}}]
        execution = {
            "R_lite": lite,
            "nodelist": [f"n{rank}"],
            "starttime": now,
            "expiration": now + 86_400 - job / 10,
        }
        head = {"id": job + 1 << 24, "priority": 16, "userid": 0, "t_submit": now}
        yield head | {"R": {"version": 1, "execution": execution}, "jobspec": _JOBSPEC}


def _serve(*options: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-m", "fluxsched", "serve", *options], stderr=subprocess.DEVNULL)


def _over_zeromq(machine: ResourceSet, jobs: int) -> tuple[float, float]:
    """Seconds and megabytes."""
    running = list(_running(jobs))
    manager = ScriptedManager(machine.to_r(), lambda: running)
    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as router,
    ):
        router.linger = router.sndhwm = 0
        router.bind(f"ipc://{folder}/manager")
        began = time.monotonic()
        with _serve("--connect", f"ipc://{folder}/manager", "--state-dir", folder) as daemon:
            try:
                while not manager.ready:
                    assert router.poll(60_000), "the daemon is silent"
                    peer, *parts = router.recv_multipart()
                    manager.receive([from_parts(parts)])
                    for message in manager.take():
                        router.send_multipart([peer, *to_parts(message)])
                return time.monotonic() - began, resident_mb(daemon.pid)
            finally:
                daemon.kill()


def _look_up(connection: Connection, ids: list[int]) -> None:
    """Each job's R and jobspec, pipelined, and not even decoded."""
    lookups = (
        request("kvs.lookup", kvs.lookup(job, name), tag=1) for job in ids for name in ("R", "jobspec")
    )
    unanswered = 0
    while (more := list(islice(lookups, _AT_ONCE - unanswered))) or unanswered:
        connection.send(more)
        unanswered += len(more) - len(connection.receive())


def _inside(jobs: int) -> None:
    connection, running = become_the_job_manager(), list(_running(jobs))
    for at in range(0, jobs, 5000):
        ops = [
            {
                "key": kvs.job_key(job["id"], name),
                "flags": 0,
                "dirent": {"ver": 1, "type": "val", "data": msgspec.json.encode(job.pop(name))},
            }
            for job in running[at : at + 5000]
            for name in ("R", "jobspec")
        ]
        connection.call("kvs.commit", {"namespace": "primary", "flags": 0, "ops": ops})
    ids = [job["id"] for job in running]
    _look_up(connection, ids)  # so that both find the KVS's cache warm
    began = time.monotonic()
    _look_up(connection, ids)
    figures = {"bare_lookups_s": time.monotonic() - began}
    manager, began = ScriptedManager(running=lambda: running), time.monotonic()
    _serve("--flux")
    while not manager.ready:
        manager.receive(connection.receive())
        connection.send(manager.take())
    figures["restart_beside_flux_s"] = time.monotonic() - began
    figures["restart_over_bare_lookups"] = figures["restart_beside_flux_s"] / figures["bare_lookups_s"]
    print(json.dumps(figures), flush=True)


def measure(quick: bool = False) -> dict[str, float]:
    jobs = 5000 if quick else 100_000
    figures = dict(
        zip(("racked_start_s", "racked_start_mb"), _over_zeromq(racked_machine(_NODES), 0), strict=True)
    )
    figures["restart_over_zeromq_s"] = _over_zeromq(flat_machine(_NODES), jobs)[0]
    if shutil.which("flux"):
        figures |= in_instance("bench.starting", [str(jobs)], _NODES, CORES, GPUS)
    return figures


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        _inside(int(sys.argv[2]))
    else:
        print(json.dumps(measure("--quick" in sys.argv), indent=2))

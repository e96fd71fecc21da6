"""The daemon with its embedded manager, through its socket: throughput, latency and many connections."""

import json
import os
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from fluxsched.client import make_jobspec

_CLUSTER = '[[nodes]]\nhosts = "n[0-127]"\ncores = 32\ngpus = 4\n'
_SUBMIT = (
    b'{"jsonrpc":"2.0","id":"submit","method":"submit","params":{"jobspec":%b}}\n'
    % msgspec.json.encode(make_jobspec(duration=3600))
)
_ON_JOB = b'{"jsonrpc":"2.0","id":"%b","method":"%b","params":{"id":%d}}\n'


class _Job(msgspec.Struct):
    id: int
    state: str = ""


class _Reply(msgspec.Struct):
    id: str
    result: _Job


_decode = msgspec.json.Decoder(_Reply).decode


def _connect(path: Path) -> socket.socket:
    client = socket.socket(socket.AF_UNIX)
    client.connect(str(path))
    return client


def _cycles(path: Path, connections: int, depth: int, total: int) -> float:
    """Cycles a second of submit, wait and release, with `depth` under way on each connection."""
    with selectors.DefaultSelector() as selector:
        clients = [_connect(path) for _ in range(connections)]
        start = time.perf_counter()
        for client in clients:
            selector.register(client, selectors.EVENT_READ, [b""])
            client.sendall(_SUBMIT * depth)
        begun, ended = connections * depth, 0
        while ended < begun:
            for key, _ in selector.select():
                data = os.read(key.fd, 2**20)
                assert data, "the daemon has gone"
                *lines, key.data[0] = (key.data[0] + data).split(b"\n")
                requests = []
                for reply in map(_decode, lines):
                    if reply.id != "release":
                        assert reply.id == "submit" or reply.result.state == "running"
                        method = b"wait" if reply.id == "submit" else b"release"
                        requests.append(_ON_JOB % (method, method, reply.result.id))
                        continue
                    ended += 1
                    if begun < total:
                        begun += 1
                        requests.append(_SUBMIT)
                key.fileobj.sendall(b"".join(requests))  # type: ignore[union-attr]
        elapsed = time.perf_counter() - start
    for client in clients:
        client.close()
    return ended / elapsed


def _lone_grant(path: Path, rounds: int) -> float:
    """The median milliseconds from sending a submit to reading the job's R."""
    times = []
    with _connect(path) as client, client.makefile("rb") as lines:
        for _ in range(rounds):
            time.sleep(0.002)
            start = time.perf_counter()
            client.sendall(_SUBMIT)
            job_id = _decode(lines.readline()).result.id
            client.sendall(_ON_JOB % (b"wait", b"wait", job_id))
            assert b'"R"' in lines.readline()
            times.append(time.perf_counter() - start)
            client.sendall(_ON_JOB % (b"release", b"release", job_id))
            lines.readline()
    return 1000 * statistics.median(times)


def _fsync(folder: Path) -> float:
    times = []
    with (folder / "probe").open("wb", buffering=0) as file:
        for _ in range(100):
            start = time.perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(quick: bool = False) -> dict[str, float]:
    total = 5_000 if quick else 50_000
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cluster.toml").write_text(_CLUSTER)
        serve = ["serve", "--state-dir", name, "--resources", str(folder / "cluster.toml")]
        daemon = subprocess.Popen([sys.executable, "-m", "fluxsched", *serve], stderr=subprocess.DEVNULL)
        try:
            while not (path := folder / "socket").exists():
                assert daemon.poll() is None, "the daemon did not start"
                time.sleep(0.01)
            figures = {"fsync_ms": _fsync(folder), "lone_grant_ms": _lone_grant(path, total // 100)}
            before = _cpu_seconds(daemon.pid)
            figures["cycles_per_s"] = _cycles(path, 4, 128, total)
            figures["daemon_cpu_us_per_cycle"] = 1e6 * (_cpu_seconds(daemon.pid) - before) / total
            figures["cycles_per_s_on_500_connections"] = _cycles(path, 500, 1, total // 2)
        finally:
            daemon.terminate()
            daemon.wait()
    return figures


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))

"""Fluxion's graph of a large site: the time to read it, beside the time to decode its JSON, and the memory
that a real daemon keeps afterwards.

The graph is spelled as `flux ion-R encode` writes it. The decoding is msgspec's, with the collector off.
"""

import gc
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from bench.scripted import ScriptedManager
from fluxsched.formats.resource_set import RawR, parse_resource_set
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.protocol.framing import FrameReader, frame
from fluxsched.protocol.message import from_parts

_CORES = 96


def _vertex(number: int, path: str, facts: str) -> str:
    return f'{{"id":"{number}","metadata":{{{facts},"paths":{{"containment":"/cluster0{path}"}}}}}}'


def write_inventory(path: Path, nodes: int) -> None:
    def vertices() -> Iterator[str]:
        yield _vertex(0, "", '"type":"cluster"')
        for rank in range(nodes):
            first = 1 + rank * (_CORES + 1)
            yield "," + _vertex(first, f"/n{rank}", f'"type":"node","name":"n{rank}","rank":{rank}')
            for core in range(_CORES):
                facts = f'"type":"core","id":{core},"rank":{rank}'
                yield "," + _vertex(first + 1 + core, f"/n{rank}/core{core}", facts)

    def edges() -> Iterator[str]:
        for first in range(1, nodes * (_CORES + 1), _CORES + 1):
            yield f'{"," * (first > 1)}{{"source":"0","target":"{first}"}}'
            yield "".join(f',{{"source":"{first}","target":"{first + 1 + core}"}}' for core in range(_CORES))

    lite = [{"rank": f"0-{nodes - 1}", "children": {"core": f"0-{_CORES - 1}"}}]
    execution = json.dumps({"R_lite": lite, "nodelist": [f"n[0-{nodes - 1}]"]})
    with path.open("w") as file:
        file.write(f'{{"version":1,"execution":{execution},"scheduling":{{"graph":{{"nodes":[')
        file.writelines(vertices())
        file.write('],"edges":[')
        file.writelines(edges())
        file.write("]}}}")


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    result = work()
    taken = time.process_time() - started
    del result
    return taken


def _times(path: Path) -> dict[str, float]:
    text = path.read_bytes()
    read = _cpu_seconds(lambda: read_scheduling(parse_resource_set(text)))
    gc.disable()
    try:
        decode = _cpu_seconds(lambda: msgspec.json.decode(text))
    finally:
        gc.enable()
    return {
        "json_mb": len(text) / 2**20,
        "decode_s": decode,
        "read_s": read,
        "read_over_decode": read / decode,
    }


@contextmanager
def _daemon(folder: Path, *flags: str) -> Iterator["subprocess.Popen[bytes]"]:
    serve = [sys.executable, "-m", "fluxsched", "serve", "--state-dir", str(folder), *flags]
    daemon = subprocess.Popen(serve, stderr=subprocess.DEVNULL)
    try:
        yield daemon
    finally:
        daemon.terminate()
        daemon.wait()


def _memory(daemon: "subprocess.Popen[bytes]", folder: Path, name: str) -> dict[str, float]:
    """Once it answers clients."""
    with socket.socket(socket.AF_UNIX) as client:
        while client.connect_ex(str(folder / "socket")):
            assert daemon.poll() is None, "the daemon did not start"
            time.sleep(0.02)
        client.sendall(b'{"jsonrpc":"2.0","id":0,"method":"resources","params":{}}\n')
        assert "result" in json.loads(client.makefile("rb").readline())
    status = dict(line.split(":") for line in Path(f"/proc/{daemon.pid}/status").read_text().splitlines())
    return {
        f"{name}_peak_mb": int(status["VmHWM"].split()[0]) / 1024,
        f"{name}_kept_mb": int(status["VmRSS"].split()[0]) / 1024,
    }


def _alone(folder: Path, path: Path) -> dict[str, float]:
    with _daemon(folder, "--resources", str(path)) as daemon:
        return _memory(daemon, folder, "alone")


def _beside_a_broker(folder: Path, path: Path) -> dict[str, float]:
    """A stand-in speaks for the broker on its socket: a real one would need gigabytes for this R."""
    manager, frames = ScriptedManager(msgspec.json.decode(path.read_bytes(), type=RawR)), FrameReader()
    address = str(path.with_name("broker"))
    with (
        socket.create_server(address, family=socket.AF_UNIX) as server,
        _daemon(folder, "--flux", f"local://{address}") as daemon,
        server.accept()[0] as link,
    ):
        link.sendall(b"\0")
        while not manager.ready:
            data = link.recv(2**16)
            assert data, "the daemon left"
            for message in (from_parts(parts) for parts in frames.feed(data) if isinstance(parts, list)):
                if message.topic == "service.add":
                    manager.outbox.append(message.reply())
                else:
                    manager.receive([message])
            link.sendall(frame(manager.take()))
        return _memory(daemon, folder, "beside_flux")


def measure(quick: bool = False) -> dict[str, float]:
    nodes = 2048 if quick else 16_384
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "R.json")
        write_inventory(path, nodes)
        memory = _alone(Path(name, "alone"), path) | _beside_a_broker(Path(name, "beside"), path)
        return {"nodes": nodes, **_times(path), **memory}


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))

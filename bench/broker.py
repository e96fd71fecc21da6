"""A throwaway Flux instance on a Unix socket, and a blocking connection to it."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fluxsched.protocol.framing import FrameReader, frame
from fluxsched.protocol.message import Message, from_parts, request

ROOT = Path(__file__).resolve().parents[1]
_MODULES = ("sched-simple", "job-list", "job-exec", "job-ingest", "job-info", "job-manager")


class Connection:
    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(os.environ["FLUX_URI"].removeprefix("local://"))
        assert self.socket.recv(1) == b"\0"
        self._frames = FrameReader()

    def send(self, messages: list[Message]) -> None:
        self.socket.sendall(frame(messages))

    def receive(self) -> list[Message]:
        if not (data := self.socket.recv(2**20)):
            raise EOFError
        return [from_parts(parts) for parts in self._frames.feed(data) if isinstance(parts, list)]

    def call(self, topic: str, payload: Any) -> None:
        self.send([request(topic, payload, tag=1)])
        while not (messages := self.receive()):
            pass
        assert not messages[0].aux, messages[0].error_text


def become_the_job_manager() -> Connection:
    """From inside an instance. Its broker, KVS and resource module stay real."""
    for module in _MODULES:
        subprocess.run(["flux", "module", "remove", module], check=True)
    connection = Connection()
    connection.call("service.add", {"service": "job-manager"})
    return connection


def session_members(leader: int) -> Iterator[int]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) == leader:
                yield pid


def resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 1e6


def cpu_seconds(pid: int) -> float:
    """Of all its threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def in_instance(module: str, arguments: list[str], nodes: int, cores: int, gpus: int) -> dict[str, float]:
    """Run `python -m module --inside ...` on a pretended machine, and return the JSON line that it prints."""
    settings = {
        "fake-resources.nnodes": nodes,
        "fake-resources.cores-per-node": cores,
        "fake-resources.gpus-per-node": gpus,
        "modules.alternatives.sched": "sched-simple",
        "modules.alternatives.feasibility": "sched-simple",
    }
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        command = [
            "flux",
            "start",
            f"-Srundir={folder}",
            *(f"--conf={key}={value}" for key, value in settings.items()),
        ]
        # The echo ends the wait for a line if the program fails: a gutted instance never shuts down.
        command += ["sh", "-c", '"$@" || echo', "sh", sys.executable, "-m", module, "--inside", *arguments]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **streams) as process:
            try:
                line = process.stdout.readline()
            finally:
                for pid in list(session_members(process.pid)):
                    with suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
        log.seek(0)
        assert line.startswith(b"{"), log.read()[-2000:]
        return json.loads(line)

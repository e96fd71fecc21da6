"""Real daemons in processes of their own, and a bare JSON-RPC client for them."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress

from fluxsched.api.transport.locations import short_path
from fluxsched.client import Client

CLUSTER = '[[nodes]]\nhosts = "n[0-3]"\ncores = 4\ngpus = 2\n'


def until(condition, seconds=20):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it did not happen"
        time.sleep(0.01)
    return found


def command(*arguments):
    return [sys.executable, "-m", "fluxsched", *map(str, arguments)]


class Wire:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(20)
        folder = os.open(path.parent, os.O_PATH)
        try:
            self.socket.connect(short_path(path, folder))
        except OSError:
            self.socket.close()
            raise
        finally:
            os.close(folder)
        self.lines = self.socket.makefile("rb")

    def send(self, *messages):
        self.socket.sendall(b"".join(json.dumps(each).encode() + b"\n" for each in messages))

    def read(self):
        line = self.lines.readline()
        if not line.endswith(b"\n"):
            raise ConnectionResetError
        return json.loads(line)

    def call(self, method, **params):
        self.send(rpc(method, **params))
        while "id" not in (reply := self.read()):
            pass
        return reply.get("result", reply.get("error"))

    def close(self):
        self.lines.close()
        self.socket.close()


def rpc(method, request_id=1, /, **params):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


class Daemon:
    def __init__(self, folder, *arguments, config="", cluster=CLUSTER):
        folder.mkdir(exist_ok=True)
        self.state, self.config, self.cluster = (
            folder / "state",
            folder / "config.toml",
            folder / "cluster.toml",
        )
        self.log = folder / "log"
        self.config.write_text(config)
        self.arguments = [*(arguments or ["serve"]), "--state-dir", self.state, "--config", self.config]
        if cluster:
            self.cluster.write_text(cluster)
            self.arguments += ["--resources", self.cluster]
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self, *more):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command(*self.arguments, *more), stderr=log)
        try:
            until(self._answers)
        except BaseException:
            self.kill()
            raise
        return self

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(OSError), closing(self.wire()) as wire:
            return wire.call("usage")

    def refusal(self):
        """The error of a start that must fail."""
        done = subprocess.run(command(*self.arguments), capture_output=True, text=True, timeout=20)
        assert done.returncode == 1 and done.stderr.count("\n") == 1, done.stderr
        return done.stderr

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def wire(self):
        return Wire(self.state / "socket")

    def client(self):
        return Client(self.state, patience=20)

    def logged(self, event):
        lines = self.log.read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if event in entry["event"]]

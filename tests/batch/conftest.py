import shutil
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import pytest

from fluxsched.client import make_jobspec
from tests.cli.conftest import Commands
from tests.daemon.running import Daemon, until

ONE_HOST = '[[nodes]]\nhosts = "here"\ncores = 2\ngpus = 2\n'


class Lab:
    """A daemon on one host, with the real launcher, and a folder to work in."""

    def __init__(self, folder, cluster=ONE_HOST, config=""):
        self.folder = folder
        self.daemon = Daemon(folder, cluster=cluster, config=config).start()
        self.client, self.cli = self.daemon.client(), Commands(self.daemon.state)

    def batch(self, script, **options):
        return self.client.batch(["sh", "-c", script], cwd=self.folder, **options)

    def finish(self, ids):
        return self.client.join(ids, timeout=60).progress

    def read(self, name):
        return path.read_text() if (path := self.folder / name).exists() else ""

    def launcher(self):
        """Its pid, or None."""
        for lock in self.daemon.state.glob("launchers/*/lock"):
            with suppress(OSError):
                if (
                    b"launcher" in Path(f"/proc/{(pid := lock.read_text().strip())}/cmdline").read_bytes()
                    and pid
                ):
                    return int(pid)

    def close(self):
        with suppress(Exception):
            self.cli("cancel --all")
            until(lambda: not self.client.jobs())
        self.client.close()
        self.daemon.kill()
        shutil.rmtree(self.daemon.state, ignore_errors=True)  # at which a launcher leaves


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    with closing(Lab(tmp_path_factory.mktemp("lab"))) as lab:
        yield lab


@pytest.fixture
def lab(shared_lab, tmp_path, monkeypatch):
    shared_lab.folder = tmp_path
    monkeypatch.chdir(tmp_path)
    yield shared_lab
    shared_lab.cli("cancel --all")
    until(lambda: not shared_lab.client.jobs())


class Clerk:
    """A JSON client that queues batch work, and stands in for the keepers too. Nothing is executed."""

    def __init__(self, daemon):
        self.daemon, self.wire, self._claims, self.held = daemon, daemon.wire(), count(), {}

    def __call__(self, method, **params):
        return self.wire.call(method, **params)

    def attempt(self, after=(), system=None, duration=0, **options):
        dependencies = [{"scheme": scheme, "value": str(value)} for scheme, value in dict(after).items()]
        system = (system or {}) | ({"dependencies": dependencies} if after else {})
        program = {"command": ["work"], "cwd": "/lab", "environment": {"SECRET": "hunter2"}}
        return self(
            "batch",
            **{"jobspec": make_jobspec(duration=duration, system=system), "program": program} | options,
        )

    def batch(self, after=(), **options):
        queued = self.attempt(after, **options)
        assert "id" in queued, queued
        return queued["id"]

    def take(self):
        claim = f"claim {next(self._claims)}"
        job_id = self("launcher_take", host="here", claim=claim, timeout=20)["id"]
        self.held[job_id] = claim
        return job_id

    def report(self, job_id, code=0, **more):
        self("launcher_report", host="here", claim=self.held.pop(job_id), exit={"code": code}, **more)
        return job_id

    def run(self, code=0):
        return self.report(self.take(), code)

    def job(self, job_id):
        return self("job", id=job_id)

    def states(self, *ids):
        return [self.job(job_id)["state"] for job_id in ids]

    def progress(self, ids):
        return tuple(self("join", ids=ids, timeout=0)["progress"].values())

    def restart(self):
        self.wire.close()
        self.daemon.restart()
        self.wire = self.daemon.wire()


@pytest.fixture(scope="module")
def shared_clerk(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("clerk"), cluster=ONE_HOST) as daemon:
        clerk = Clerk(daemon)
        yield clerk
        clerk.wire.close()


@pytest.fixture
def clerk(shared_clerk):
    yield shared_clerk
    Commands(shared_clerk.daemon.state)("cancel --all")
    for job_id in list(shared_clerk.held):
        shared_clerk.report(job_id, 143, heeded="end")
    assert shared_clerk("jobs") == {"jobs": []} and not shared_clerk.daemon.logged("failed")

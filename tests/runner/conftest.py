import subprocess
import sys
from pathlib import Path

import pytest

from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.client import make_jobspec
from tests.daemon.running import Daemon, command, until

ONE_CORE = '[[nodes]]\nhosts = "box"\ncores = 1\n'
# Each process that it is given to appends a byte to `count` again and again, and its pid to `pids`.
COUNTER = "echo $$ >> pids; while :; do printf . >> count; sleep 0.01; done"


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "gone"


class Bench:
    """A daemon, and a folder in which `fluxsched run` is started."""

    def __init__(self, daemon, folder):
        self.daemon, self.folder, self.client, self.started = daemon, folder, daemon.client(), []

    def arguments(self, script, *flags):
        words = ["sh", "-c", script] if isinstance(script, str) else script
        return command("run", "--state-dir", self.daemon.state, *flags, "--", *words)

    def run(self, script, *flags, **given):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            self.arguments(script, *flags),
            cwd=self.folder,
            text=True,
            start_new_session=True,
            **pipes | given,
        )
        self.started.append(process)
        return process

    def finished(self, script, *flags, stdin=""):
        process = self.run(script, *flags)
        output, errors = process.communicate(stdin, timeout=30)
        return process.returncode, output, errors

    def python(self, code):
        return [sys.executable, "-S", "-c", code]

    def read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def pids(self, count=1):
        until(lambda: self.read("pids").count("\n") >= count)
        return [int(pid) for pid in self.read("pids").split()]

    def counts_on(self):
        before = len(self.read("count"))
        until(lambda: len(self.read("count")) > before + 2)

    def reaches(self, state, job=1):
        until(lambda: any(each.id == job and each.state == state for each in self.client.jobs(finished=9)))

    def claim(self):
        """A job of higher priority that needs the one core."""
        return self.client.submit(make_jobspec(), priority=30)

    def pause(self, job=1):
        self.client.call(wire.PAUSE, wire.AnyJob(job))
        self.reaches("paused", job)

    def resume(self, job=1):
        self.client.call(wire.RESUME, wire.AnyJob(job))
        self.reaches("running", job)

    def close(self):
        for process in self.started:
            with process:
                process.kill()
        self.client.close()


@pytest.fixture
def bench_for(tmp_path):
    made = []

    def make(cluster=ONE_CORE, config=""):
        made.append(Bench(Daemon(tmp_path, cluster=cluster, config=config).start(), tmp_path))
        return made[-1]

    yield make
    for each in made:
        each.close()
        each.daemon.kill()


@pytest.fixture
def bench(bench_for):
    return bench_for()

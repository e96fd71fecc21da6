"""A real Flux instance for tests, used through Flux's own commands."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.daemon.running import command, until

needs_flux = pytest.mark.skipif(not shutil.which("flux"), reason="needs flux on PATH")

SIMPLE = [f"--conf=modules.alternatives.{service}=sched-simple" for service in ("sched", "feasibility")]
MOCK = "-S exec.test.run_duration=1h"


def clean_environment():
    """As if outside any instance."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("FLUX")}
    return environment | {"FLUX_F58_FORCE_ASCII": "1", "PYTHONPATH": str(Path(__file__).parents[2])}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Instance:
    def __init__(self, *options, config="", environment=None):
        self.folder = Path(tempfile.mkdtemp())  # short enough for sockets
        self.state = self.folder / "fluxsched"
        self.environment = clean_environment() | (environment or {})
        self.daemon = None
        (self.folder / "flux.toml").write_text(config)
        start = ["flux", "start", f"-Srundir={self.folder}", f"--config-path={self.folder}/flux.toml"]
        self._log = (self.folder / "log").open("a")
        self.process = subprocess.Popen(
            [*start, *options, "sh", "-c", "echo $FLUX_URI; read line || true"],
            env=self.environment,
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        self.environment["FLUX_URI"] = self.process.stdout.readline().strip()
        assert self.environment["FLUX_URI"], self.log
        return self

    def __exit__(self, *_):
        if self.daemon:
            self.kill_daemon()
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):  # its jobs have groups of their own
            with suppress(OSError):
                if os.getsid(pid) == self.process.pid:
                    os.kill(pid, signal.SIGKILL)
        self.process.communicate()
        self._log.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def attempt(self, arguments, stdin=subprocess.DEVNULL):
        return subprocess.run(
            arguments,
            env=self.environment,
            cwd=self.folder,
            stdin=stdin,
            capture_output=True,
            text=True,
            timeout=90,
        )

    def __call__(self, line):
        done = self.attempt(["flux", *shlex.split(line)])
        assert done.returncode == 0, f"flux {line}: {done.stderr}\n{self.log}"
        return done.stdout.strip()

    def refusal(self, line):
        done = self.attempt(["flux", *shlex.split(line)])
        assert done.returncode, done.stdout
        return done.stderr

    def serve(self, *options):
        said = self.log.count('"scheduling"')
        self.daemon = subprocess.Popen(
            command("serve", "--flux", *options), env=self.environment, stderr=self._log
        )
        until(lambda: self.log.count('"scheduling"') > said or self.daemon.poll() is not None)
        assert self.daemon.poll() is None, self.log

    def kill_daemon(self):
        self.daemon.kill()
        self.daemon.wait()

    def shut_down(self):
        self.process.stdin.close()
        self.process.stdin = None
        return self.process.wait(60)

    def clear(self):
        self("cancel --all --quiet")
        self("queue drain --timeout=60")

    def submit(self, options, program="true"):
        """A mock job that runs until it is cancelled, unless a program is given."""
        return self(f"submit {options} {MOCK if program == 'true' else ''} {program}")

    def run(self, options, program="true"):
        return self.started(self.submit(options, program))

    def started(self, job):
        self.event(job, "start")
        return job

    def event(self, job, name):
        return json.loads(self(f"job wait-event --timeout=60 --format=json {job} {name}"))

    def events(self, job):
        return [json.loads(line) for line in self(f"job eventlog --format=json {job}").splitlines()]

    def holds(self, job):
        return json.loads(self(f"job info {job} R"))["execution"]

    def ranks(self, job):
        return ",".join(each["rank"] for each in self.holds(job)["R_lite"])

    def field(self, job, name):
        return self(f"jobs -no {{{name}}} {job}")

    def reason(self, job):
        """Why a job waits. That it has a reason shows that the scheduler has seen it and not started it."""
        return until(lambda: self.field(job, "sched.reason_pending"))

    def expect_estimate(self, job, time):
        until(lambda: abs(float(self.field(job, "sched.t_estimate") or 0) - time) < 1)

import json

import pytest
from click.testing import CliRunner

from fluxsched.cli.main import main
from tests.daemon.running import Daemon

CLUSTER = """
[[nodes]]
hosts = "n[0-3]"
cores = 4
gpus = 2
sockets = 2
memory = "8G"
gpu_vendor = "amd"
gpu_links = ["0-1"]
[levels]
rack = { a = "n[0-1]", b = "n[2-3]" }
"""


class Commands:
    """Runs a command in this process, and returns what it printed."""

    def __init__(self, state):
        self.environment = {"FLUXSCHED_STATE_DIR": str(state), "FLUXSCHED_CONNECT": None, "COLUMNS": "100"}

    def result(self, line, *more, **given):
        arguments = [*line.split(), *map(str, more)]
        return CliRunner(env=self.environment).invoke(main, arguments, catch_exceptions=False, **given)

    def __call__(self, line, *more, **given):
        result = self.result(line, *more, **given)
        assert result.exit_code == 0, result.output
        return result.stdout

    def json(self, line, *more):
        return json.loads(self(line, "--json", *more))

    def submit(self, flags, *more):
        return int(self(f"submit {flags}", *more))

    def refusal(self, code, line, *more):
        result = self.result(line, *more)
        assert result.exit_code == code, result.output
        assert result.stderr.startswith("fluxsched: ") and result.stderr.count("\n") == 1, result.stderr
        return result.stderr


@pytest.fixture
def offline(tmp_path):
    return Commands(tmp_path / "nowhere")


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path, cluster=CLUSTER) as running:
        yield running


@pytest.fixture
def cli(daemon):
    return Commands(daemon.state)

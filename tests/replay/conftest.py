import csv
import json

import pytest
from click.testing import CliRunner

from fluxsched.cli.main import main


def numbers(row):
    return {name: text if name == "team" else float(text) for name, text in row.items()}


@pytest.fixture
def cli():
    def run(*arguments, stdin=None):
        return CliRunner().invoke(main, ["replay", *map(str, arguments)], input=stdin, catch_exceptions=False)

    return run


@pytest.fixture
def replay(cli, tmp_path):
    """Gives the figures, and each job's row of the schedule by its id."""

    def run(trace, *arguments):
        if isinstance(trace, list):
            text, trace = "".join(json.dumps(line) + "\n" for line in trace), tmp_path / "trace"
            trace.write_text(text)
        done = cli(trace, "--json", "--schedule", tmp_path / "out.csv", *arguments)
        assert done.exit_code == 0, done.output
        with (tmp_path / "out.csv").open() as file:
            rows = {row.pop("job_id"): numbers(row) for row in csv.DictReader(file)}
        return json.loads(done.stdout), rows

    return run

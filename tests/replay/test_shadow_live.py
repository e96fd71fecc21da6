"""A shadow beside a real Flux, with whichever scheduler that has."""

import json
import signal
import subprocess
from contextlib import contextmanager

import pytest

from fluxsched.formats.job_id import parse_job_id
from tests.daemon.running import command, until
from tests.live.instance import Instance, needs_flux

pytestmark = needs_flux


def recorded(path, kind):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["type"] == kind]


@contextmanager
def shadow(flux, path, ending=signal.SIGTERM):
    before = len(recorded(path, "watch"))
    process = subprocess.Popen(command("shadow", "--trace", path), env=flux.environment)
    try:
        until(lambda: len(recorded(path, "watch")) > before)
        yield process
    finally:
        process.send_signal(ending)
        status = process.wait(60)
    assert status == (0 if ending == signal.SIGTERM else -ending)


def test_a_shadow_that_is_killed_and_started_again_misses_no_job_and_no_drain(tmp_path, cli):
    path, brief = tmp_path / "seen.jsonl", "-t1m -S exec.test.run_duration=0.05s"
    with Instance("-s2") as flux:
        flux(f"run -N1 {brief} true")  # over before the record begins
        early = flux.run("-N1 -t1h")
        with shadow(flux, path, signal.SIGKILL):
            wide = flux(f"submit -N2 {brief} --env=TOKEN=secret echo secret")
            flux("queue stop")
            until(lambda: any(each["stopped"] for each in recorded(path, "queues")))
            assert "another shadow" in flux.attempt(command("shadow", "--trace", path)).stderr
        with path.open("a") as file:
            file.write('{"type":"alloc","ti')
        flux("resource drain 1 bad fan")
        flux(f"cancel {early}")
        flux("resource undrain 1")
        flux("queue start")
        flux(f"submit --cc=1-3 -n1 --wait {brief} true")
        with shadow(flux, path):
            flux(f"run -N2 {brief} true")
        real_start = flux.event(wide, "alloc")["timestamp"]
    submitted = [each["id"] for each in recorded(path, "submit")]
    assert len(submitted) == len(set(submitted)) == len(recorded(path, "free")) == 6
    assert {each["id"]: each["time"] for each in recorded(path, "alloc")}[parse_job_id(wide)] == real_start
    states = [(each["down"], each.get("reason")) for each in recorded(path, "nodes")]
    assert states == [("", None), ("1", "bad fan"), ("", None)]
    assert "secret" not in path.read_text() and path.stat().st_mode & 0o077 == 0
    figures = json.loads(cli(path, "--json", "--policy", "fcfs").stdout)
    assert (figures["jobs"], figures["real"]["jobs"], figures["denied"]) == (5, 5, [])
    assert figures["max_wait"] == pytest.approx(figures["real"]["max_wait"], rel=0.5)

"""Real processes, in an instance of two brokers with one core each."""

import json
import os
import sys
import time

import pytest

from tests.daemon.running import until
from tests.live.instance import Instance, needs_flux

pytestmark = needs_flux

CONFIG = """
resource.noverify = true
resource.path = "{folder}/R"
"""
HOUSEKEEPING = """
[job-manager.housekeeping]
command = ["sh", "-c", "until [ -e {folder}/clean-$(flux getattr rank) ]; do sleep 0.05; done"]
release-after = "0s"
"""
COUNTER = """
import os, pathlib, signal, sys, time
progress, checkpoint = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[1] + ".saved")
count = int(checkpoint.read_text()) if checkpoint.exists() else 0
last = count + 5 if count else 10**9
told = []
for signum in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(signum, lambda *_: told.append(True))
while count < last and not told:
    count += 1
    with progress.open("a") as file:
        print(count, file=file)
    time.sleep(0.01)
checkpoint.write_text(str(count))
sys.exit(75 if told else 0)
"""
WEAK = "-n1 --requires=rank:0 --urgency=1 -o cpu-affinity=off -S preemptible-after=0"


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    execution = {
        "R_lite": [{"rank": "0-1", "children": {"core": "0"}}],
        "nodelist": [os.uname().nodename] * 2,
    }
    (folder / "R").write_text(json.dumps({"version": 1, "execution": execution}))
    with Instance(
        "-s2", config=CONFIG.format(folder=folder), environment={"FLUX_SCHED_MODULE": "none"}
    ) as flux:
        (flux.folder / "counter.py").write_text(COUNTER)
        flux.serve()
        yield flux


@pytest.fixture
def flux(instance):
    yield instance
    instance.clear()


def counter(flux, name, mode):
    """Returns the job, and a function that gives the numbers that it has counted."""
    path = flux.folder / name
    path.touch()
    job = flux.submit(f"{WEAK} -S sched.preempt={mode}", f"{sys.executable} counter.py {path}")
    return job, lambda: [int(each) for each in path.read_text().split()]


def stands_still(counted):
    before = counted()
    time.sleep(0.3)
    return counted() == before


def test_a_paused_counter_stops_and_goes_on_even_across_a_crash(flux):
    weak, counted = counter(flux, "paused", "pause")
    until(counted)
    urgent = flux.run("-n2")
    until(lambda: stands_still(counted))
    stopped_at = counted()
    flux.kill_daemon()
    flux.serve()
    assert stands_still(counted) and counted() == stopped_at
    flux(f"cancel {urgent}")
    until(lambda: len(counted()) > len(stopped_at))
    assert "exception" not in [each["name"] for each in flux.events(weak)]


def test_a_paused_job_that_is_cancelled_can_still_clean_up(flux):
    weak, counted = counter(flux, "cancelled", "pause")
    until(counted)
    flux.run("-n2")
    until(lambda: stands_still(counted))
    flux(f"cancel {weak}")
    assert flux.event(weak, "finish")["context"]["status"] == 75 << 8


def test_a_hibernated_job_leaves_a_checkpoint_from_which_a_resubmission_finishes(flux):
    weak, counted = counter(flux, "hibernated", "hibernate")
    until(counted)
    urgent = flux.run("-n2")
    saved = counted()[-1]
    flux.event(weak, "clean")
    again = flux.field(weak, "exception.note").partition("it goes on as ")[2]
    flux(f"cancel {urgent}")
    assert flux.event(again, "finish")["context"]["status"] == 0
    assert counted() == list(range(1, saved + 6))


def test_a_batch_job_is_cancelled_and_never_paused(flux):
    batch = flux(
        f"batch {WEAK} -S sched.preempt=pause --env=-FLUX_SCHED_MODULE --conf=resource.noverify=true"
        " --wrap 'flux run -o cpu-affinity=off touch inside; sleep 600'"
    )
    until((flux.folder / "inside").exists, 60)
    urgent = flux.run("-n2")
    exception = flux.event(batch, "exception")["context"]
    assert exception["type"] == "preempt" and flux(f"job id {urgent}") in exception["note"]


def test_housekeeping_frees_node_by_node_also_across_a_restart(flux):
    plain = (flux.folder / "flux.toml").read_text()
    (flux.folder / "flux.toml").write_text(plain + HOUSEKEEPING.format(folder=flux.folder))
    flux("config reload")
    try:
        flux("run -N2 -o cpu-affinity=off true")
        first = flux.submit("-N1")
        assert "busy" in flux.reason(first)
        (flux.folder / "clean-1").touch()
        assert flux.ranks(flux.started(first)) == "1"
        flux.kill_daemon()
        flux.serve()
        second = flux.submit("-N1")
        assert "busy" in flux.reason(second)
        (flux.folder / "clean-0").touch()
        assert flux.ranks(flux.started(second)) == "0"
    finally:
        (flux.folder / "flux.toml").write_text(plain)
        flux("config reload")
        for rank in "01":
            (flux.folder / f"clean-{rank}").touch()

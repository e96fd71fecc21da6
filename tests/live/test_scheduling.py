"""Mock jobs in one instance of four pretended nodes, which each test leaves empty."""

import json
import os

import pytest

from tests.daemon.running import command
from tests.live.instance import SIMPLE, Instance, needs_flux

pytestmark = needs_flux

CONFIG = """
fake-resources = { nnodes = 4, cores-per-node = 4 }
ingest.validator.plugins = ["jobspec", "feasibility"]
policy.jobspec.defaults.system.queue = "all"
queues.all = {}
queues.front = { requires = ["front"] }
queues.back = { requires = ["back"] }
queues.express = { parent = "back" }
"""


@pytest.fixture(scope="module")
def instance():
    with Instance(*SIMPLE, config=CONFIG) as flux:
        r = flux.folder / "R"
        r.write_text(flux("kvs get resource.R"))
        inventory = json.loads(r.read_text())
        inventory["execution"]["properties"] = {"front": "0-1", "back": "2-3"}
        r.write_text(json.dumps(inventory))
        flux("module remove sched-simple")
        flux(f"resource reload --force {r}")
        flux.serve()
        flux("queue start --all")
        yield flux


@pytest.fixture
def flux(instance):
    yield instance
    instance.clear()


def test_named_and_virtual_queues_keep_to_their_nodes_and_do_not_block_each_other(flux):
    front = flux.run("-q front -N2")
    stuck = flux.submit("-q front -N1")
    express = flux.run("-q express -N2")
    assert (flux.ranks(front), flux.ranks(express)) == ("0-1", "2-3")
    assert "busy" in flux.reason(stuck)


def test_a_job_that_can_never_run_is_refused_at_ingest_with_the_numbers(flux):
    refusal = flux.refusal("submit -n1 -c5 true")
    assert "5" in refusal and "4" in refusal, refusal


def test_estimates_and_reasons_show_and_follow_a_new_time_limit(flux):
    old, job = flux.run("-N4 -t10m"), flux.submit("-N4 -t10m")
    end = flux.holds(old)["expiration"]
    flux.expect_estimate(job, end)
    assert "eta:" in flux(f"jobs {job}") and "4 whole nodes" in flux.reason(job)
    flux(f"update {old} duration=20m")
    flux.expect_estimate(job, end + 600)

    flux.kill_daemon()
    flux(f"update {old} duration=30m")
    flux.serve()
    flux.expect_estimate(job, end + 1200)
    flux(f"cancel {old}")
    assert flux.field(flux.started(job), "sched.reason_pending") == ""


def test_a_waiting_job_that_is_shortened_backfills(flux):
    flux.run("-N3 -t10m")
    flux.submit("-N4 -t10m")
    job = flux.submit("-N1 -t1h")
    assert flux.reason(job)
    flux(f"update {job} duration=1m")
    held = flux.holds(flux.started(job))
    assert held["expiration"] - held["starttime"] == pytest.approx(60)


def test_urgency_reorders_and_holds(flux):
    old = flux.run("-N4")
    first, second, third = flux.submit("--cc=1-3 -N4").split()
    flux(f"job urgency {third} 20")
    flux(f"job urgency {first} hold")
    flux(f"cancel {old}")
    flux(f"cancel {flux.started(third)}")
    flux.started(second)
    assert flux.field(first, "state") == "SCHED"


def test_a_gang_of_separate_jobs_starts_together_and_outlasts_a_stopped_queue(flux):
    gang = "-S sched.gang.name=7 -S sched.gang.min=3 -S sched.gang.timeout=10m"
    members = flux.submit(f"--cc=1-2 -N1 {gang}").split()
    assert "gang" in flux.reason(members[0])
    old = flux.run("-N4")
    members.append(flux.submit(f"-N2 {gang}"))
    flux("queue stop --all")
    flux(f"cancel {old}")
    flux.event(old, "clean")
    assert flux.field(members[0], "state") == "SCHED"
    flux("queue start --all")
    assert len({flux.holds(flux.started(job))["starttime"] for job in members}) == 1


def test_flux_resource_list_and_top_can_fall_back_on_the_scheduler(flux, monkeypatch):
    flux.run("-n6")
    monkeypatch.setitem(flux.environment, "FLUX_RESOURCE_LIST_RPC", "sched.resource-status")
    listed = flux("resource list -s all,allocated,free,down -no '{state} {ncores}'")
    assert listed.splitlines() == ["all 16", "allocated 6", "free 10", "down 0"]
    monkeypatch.setitem(flux.environment, "TERM", "xterm")
    terminal, its_end = os.openpty()
    flux.attempt(["flux", "top", "--test-exit", "--test-exit-dump=top"], stdin=its_end)
    os.close(terminal)
    os.close(its_end)
    assert "cores 6/16" in (flux.folder / "top").read_text()


def test_escape_codes_in_a_name_do_not_reach_a_terminal(flux):
    job = flux.submit("""-n1 -S 'sched.gang.name="a\\u001b[2Jb"' -S sched.gang.min=2""")
    reason = flux.reason(job)
    assert "gang" in reason and reason.isprintable()


def test_a_second_daemon_with_replace_leaves_the_first_and_the_instance_alone(flux):
    refused = flux.attempt(command("serve", "--flux", "--replace", "--state-dir", flux.folder / "second"))
    assert refused.returncode == 1 and "stop it first" in refused.stderr
    flux.run("-n1")


def test_switching_to_fluxion_and_back_leaves_jobs_running(flux):
    if flux.attempt(["flux", "ion-R", "--help"]).returncode:
        pytest.skip("needs Fluxion")
    ours = flux.run("-N2 -t1h")  # Fluxion ends a job with no limit that another scheduler has started
    waiting = flux.submit("-N4 -t1h --urgency=1")
    flux.daemon.terminate()
    assert flux.daemon.wait(20) == 0
    flux("modprobe load sched-fluxion-qmanager sched-fluxion-feasibility")
    theirs = flux.run("-N2 -t10m")
    assert {flux.ranks(ours), flux.ranks(theirs)} == {"0-1", "2-3"}

    refused = flux.attempt(command("serve", "--flux"))
    assert refused.returncode == 1 and refused.stderr.count("\n") == 1 and "--replace" in refused.stderr
    flux.serve("--replace")
    assert "qmanager" not in flux("module list") and "busy" in flux.reason(waiting)
    assert flux.field(f"{ours} {theirs}", "state").split() == ["RUN", "RUN"]
    flux(f"cancel {ours} {theirs}")
    flux.started(waiting)

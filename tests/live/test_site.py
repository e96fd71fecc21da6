"""A site with settings for Fluxion checks, switches, and serves its users through the broker."""

import asyncio
import json
import os
from contextlib import closing

import pytest

from fluxsched.fluxion.broker import API_TOPIC, Refusal, open_broker
from tests.daemon.running import command, until
from tests.fluxion.test_conversation import chassis_with_drives, with_drives
from tests.live.instance import SIMPLE, Instance, needs_flux
from tests.protocol.scripted import jobspec

pytestmark = needs_flux

CONFIG = """
fake-resources = { nnodes = 2, cores-per-node = 4 }
access = { allow-guest-user = true, private-mode = true }
sched-fluxion-resource.match-policy = "lonodex"
"""
TASKS = {"tasks": [{"command": ["true"], "slot": "task", "count": {"per_slot": 1}}]}
STRANGER = 4242
OWNER, GUEST, ADMIN = 1, 2, 8


def check(flux, *options):
    done = flux.attempt(command("flux-check", *options))
    assert not done.stderr
    return done.returncode, done.stdout


def ask(flux, topic, payload, user, roles=GUEST):
    """The instance's owner may send a request in another's name."""

    async def asking():
        with closing(await open_broker(flux.environment["FLUX_URI"])) as broker:
            return json.loads((await broker.ask(topic, payload, user=user, roles=roles)).payload or b"{}")

    return asyncio.run(asking())


def call(flux, user, method, roles=GUEST, **params):
    reply = ask(flux, API_TOPIC, {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, user, roles)
    return reply.get("result") or reply["error"]["message"]


@pytest.fixture(scope="module")
def flux():
    with Instance(*SIMPLE, config=CONFIG) as flux:
        yield flux


@pytest.fixture(scope="module")
def switched(flux):
    """The jobs, by what they do, once the site has been refused a switch and has then made one."""
    jobs = {"running": flux.run("-N2 -t1h"), "waiting": flux.submit("-n1 -t1h")}
    code, text = check(flux)
    assert code == 0 and "lonodex becomes exclusive = true" in text
    doomed = flux.submit("-n1 -S sched.preempt=gently")
    jobs["held"] = flux.submit("-n1 --urgency=hold -S preemptible-after=0")

    code, text = check(flux, "--json", "--policy", "easy")
    found = json.loads(text)
    numbers = flux(f"job id {doomed} {jobs['held']}").split()
    assert code == 1 and [str(each["id"]) for each in found["ended"] + found["changed"]] == numbers
    assert "policy = easy" in found["configuration"][0]
    refused = flux.attempt(command("serve", "--flux", "--replace"))
    assert refused.returncode == 1 and doomed in refused.stderr and "sched-simple" in flux("module list")

    flux.serve("--replace", "--force")
    assert "gently" in flux.event(doomed, "exception")["context"]["note"]
    assert "lonodex" in flux.log
    return dict(zip(jobs, map(int, flux(f"job id {' '.join(jobs.values())}").split()), strict=True))


def test_it_answers_as_a_module_does(flux, switched):
    assert "sched.ping" in flux("ping --count=1 sched")
    stats = json.loads(flux("module stats sched"))
    assert (stats["policy"], stats["running"]) == ("fcfs", 1)
    with pytest.raises(Refusal, match="private"):
        ask(flux, "sched.stats-get", None, STRANGER)


def test_why_knows_what_flux_holds_a_job_for(flux, switched):
    def why(job):
        return call(flux, os.getuid(), "why", id=job)["reason"]

    dependent = int(flux("job id " + flux.submit(f"--dependency=afterok:{switched['running']}")))
    assert "on hold" in why(switched["held"]) and "to succeed" in why(dependent)
    flux("queue stop -m repairs")
    until(lambda: "stopped: repairs" in why(switched["waiting"]))
    flux("queue start")


def test_a_login_node_reaches_the_daemon_through_its_broker(flux, switched, monkeypatch):
    login = flux.folder / "login"
    login.mkdir()
    os.link(flux.environment["FLUX_URI"].removeprefix("local://"), login / "local")
    monkeypatch.setitem(flux.environment, "FLUX_URI", f"local://{login}/local")
    monkeypatch.setitem(flux.environment, "HOME", str(login))
    assert "busy" in flux.attempt(command("why", switched["waiting"])).stdout


def test_private_mode_shows_a_guest_only_their_own_jobs(flux, switched):
    for method in ("jobs", "plan", "graph"):
        assert str(switched["running"]) in str(call(flux, os.getuid(), method))
        assert str(switched["running"]) in str(call(flux, STRANGER, method, GUEST | ADMIN))
        assert str(switched["running"]) not in str(call(flux, STRANGER, method))
    for job in switched.values():
        assert "no such job" in call(flux, STRANGER, "why", id=job)
    assert call(flux, STRANGER, "status")["running"] == 0
    assert "owner" in call(flux, os.getuid(), "pause", id=switched["running"])


def test_a_queue_that_is_added_takes_jobs_at_once_and_nodes_stay_whole(flux, switched):
    flux.clear()
    (flux.folder / "flux.toml").write_text(CONFIG + "queues.new = {}")
    flux("config reload")
    flux("queue start --all")
    assert flux.holds(flux.run("-n1 -q new"))["R_lite"][0]["children"]["core"] == "0-3"


def test_fluxions_arguments_and_marks_are_taken_over_and_outlast_kill_9(tmp_path):
    (tmp_path / "R").write_text(json.dumps(chassis_with_drives()))
    config = f"""resource = {{ path = "{tmp_path}/R", noverify = true, norestrict = true }}
    modules.resource.args = ["monitor-force-up"]"""
    with Instance(config=config) as flux:
        if "fluxion" not in flux("module list"):
            pytest.skip("needs Fluxion")
        flux("module reload sched-fluxion-qmanager queue-policy=hybrid policy-params=reservation-depth=5")
        (flux.folder / "job").write_text(
            json.dumps(jobspec(with_drives(200), exec={"test": {"run_duration": "1h"}}) | TASKS)
        )
        assert flux.ranks(flux.started(flux("job submit job"))) == "3"  # its R does not name the drives
        for method, payload in [
            ("set_status", {"resource_path": "/cluster0/chassis0/ssd1", "status": "down"}),
            ("set_status", {"resource_path": "/cluster0/chassis1", "status": "down"}),
            ("set_property", {"sp_resource_path": "/cluster0/chassis0/n1", "sp_keyval": "fast=yes"}),
        ]:
            ask(flux, f"sched-fluxion-resource.{method}", payload, os.getuid(), OWNER)
        flux.serve("--replace")
        flux.kill_daemon()
        (tmp_path / "ours.toml").write_text('flux.match_format = "rv1"')
        flux.serve("--config", tmp_path / "ours.toml")
        stats = json.loads(flux("module stats sched"))
        assert (stats["policy"], stats["up"]) == ("hybrid", "0-1")
        assert "chassis0/ssd1" in str(call(flux, os.getuid(), "drained"))
        job = flux.run("-n1 --requires=fast")
        assert flux.ranks(job) == "1" and "/cluster0/chassis0/n1" in flux(f"job info {job} R")
        up = {"resource_path": "/cluster0/chassis1", "status": "up"}
        ask(flux, "sched-fluxion-resource.set_status", up, os.getuid(), OWNER)
        assert "ssd" in flux.reason(flux("job submit job"))

"""Drained GPUs, shares, counts, named queues and forced reservations, as an operator sees them."""

import signal

import pytest

from tests.cli.conftest import Commands
from tests.daemon.running import Daemon, until
from tests.daemon.test_metrics import scrape

CLUSTER = '[[nodes]]\nhosts = "n[0-1]"\ncores = 8\ngpus = 4\n'
CONFIG = """
counts.solver = 1
[queues.batch]
[queues.debug]
nodes = "n1"
policy = "fcfs"
exclusive = true
max_time_limit = "30m"
"""


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path, config=CONFIG, cluster=CLUSTER) as daemon:
        yield daemon


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_drained_gpu_and_a_share_are_shown_and_outlive_a_restart(daemon):
    cli = Commands(daemon.state)
    assert words(cli("drain n[0-1] --gpu 2 ECC errors")) == [
        "DRAINED REASON HOSTS",
        "gpu 2 ECC errors n[0-1]",
    ]
    cli("drain n0 --gpu 2")
    job = cli("submit -g1 -S sched.gpu_share=0.25 -S sched.counts.solver=1 --requires host:n0 --wait").strip()
    daemon.restart()
    shown = words(cli("resources"))
    assert {"gpu 2 ECC errors n[0-1]", "solver 1 1 1"} <= set(shown)
    assert "The jobs' shares come to 0.25 of the 1 GPUs in use." in shown
    tree = cli("resources --tree n0")
    assert "GPU 2 is drained: ECC errors" in tree and f"job {job}: cores" in tree and "0.25 of GPU" in tree
    top = cli("top --once --view nodes")
    assert "0.25/8 held, 2 down" in top and "1/1 held" in top and " ..x." in top
    assert " 0.25 " in cli("plan")
    figures = scrape(daemon)
    assert (figures["drained_gpus"], figures["resources_up gpus"]) == (2, 6)
    assert (figures["resources_held gpus"], figures["utilization_ratio solver"]) == (0.25, 1)

    waiting = int(cli("submit -N1 -n1 -g4"))
    with daemon.client() as client:
        assert until(lambda: client.job(waiting).reason_pending)
        cli("undrain n1 --gpu 2")
        assert client.wait(waiting, 20).hosts == "n1"
    assert [each["hosts"] for each in cli.json("resources")["drained"]] == ["n0"]
    assert "n0 has no GPU 7: its GPUs are 0-3" in cli.refusal(4, "drain n0 --gpu 7")


def test_queues_and_counts_follow_a_reload(daemon):
    cli = Commands(daemon.state)
    with daemon.client() as client:
        debug = client.wait(int(cli("submit -c1 --queue debug")), 20)
        assert (debug.hosts, debug.cores, debug.expiration - debug.t_start) == (
            "n1",
            8,
            pytest.approx(1800, abs=20),
        )
        behind = int(cli("submit -c1 --queue debug"))
        first, second = (int(cli("submit -c1 -S sched.counts.solver=1")) for _ in range(2))
        until(lambda: "solver" in client.job(second).reason_pending)
        assert words(cli("queues"))[1:] == ["batch* easy no none 1 1 2 n[0-1]", "debug fcfs yes 30m 1 1 1 n1"]
        assert scrape(daemon)["queue_jobs debug waiting"] == 1
        assert "nightly" in cli.refusal(6, "submit -c1 --queue nightly")

        daemon.config.write_text("counts.solver = 2\n[queues.batch]\n[queues.empty]\nnodes = 'gone'")
        daemon.process.send_signal(signal.SIGHUP)
        assert client.wait(second, 20).state == client.job(first).state == "running"
        assert client.wait(behind, 20).state == "denied" and client.job(debug.id).state == "running"
        assert "queues.empty" in until(lambda: daemon.logged("check the configuration"))[0]["why"]


def test_a_forced_reservation_names_the_jobs_that_run_on(daemon):
    cli = Commands(daemon.state)
    endless, _ = (cli(f"submit -N1 {limit} --wait").strip() for limit in ("", "-t 1h"))
    window = "reserve n[0-1] --start +7d --duration 4h"
    assert "--force" in cli.refusal(1, window)
    assert cli(window + " --force").endswith(f"1 job may run into it: {endless}\n")
    assert len(cli.json("jobs")["jobs"]) == 2

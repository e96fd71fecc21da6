"""The metrics of real daemons, read as Prometheus reads them."""

import json
import signal
import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fluxsched.client import ApiError, make_jobspec
from fluxsched.daemon.config import load_config
from fluxsched.daemon.metrics.metrics_port import TARGET_FILE
from fluxsched.formats.errors import FormatError
from tests.daemon.running import Daemon, until


def address(daemon):
    until((daemon.state / TARGET_FILE).exists)
    host, port = json.loads((daemon.state / TARGET_FILE).read_text())[0]["targets"][0].split(":")
    return host, int(port)


def get(daemon, path="/metrics", method="GET", **headers):
    with closing(HTTPConnection(*address(daemon), timeout=20)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(daemon):
    return {
        " ".join([sample.name.removeprefix("fluxsched_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(get(daemon)[1])
        for sample in family.samples
    }


def test_the_figures_follow_the_jobs(tmp_path):
    with Daemon(tmp_path) as daemon, daemon.client() as client:
        client.wait(client.submit(make_jobspec(cores=1, gpus=1)))
        victim = client.submit(make_jobspec(nodes=2, exclusive=True, system={"preemptible-after": 0}))
        client.wait(victim)
        client.submit(make_jobspec(nodes=4, exclusive=True))
        client.cancel(client.submit(make_jobspec(nodes=4, exclusive=True)))
        with pytest.raises(ApiError):
            client.submit(make_jobspec(nodes=5))
        lonely = {"sched": {"gang": {"name": "g", "min": 2, "timeout": 0.01}}}
        assert client.wait(client.submit(make_jobspec(system=lonely))).state == "denied"
        expected = {
            "ready": 1,
            "queue_depth": 1,
            "running_jobs": 2,
            "active_jobs": 3,
            "grants_total": 2,
            "wait_seconds_count": 2,
            "wait_seconds_bucket 60.0": 2,
            "denials_total": 1,
            "refused_submits_total": 1,
            "cancels_total": 1,
            "resources cores": 16,
            "utilization_ratio cores": 9 / 16,
            "utilization_ratio gpus": 5 / 8,
            "fragmentation_ratio cores": 3 / 7,
            "preemptions_total cancel": 0,
        }
        assert {name: value for name, value in scrape(daemon).items() if name in expected} == expected
        client.drain("0")
        client.submit(make_jobspec(nodes=3, exclusive=True), priority=20)
        until(lambda: client.job(victim).notice)
        found = until(lambda: (found := scrape(daemon))["loop_lag_seconds_count"] and found)
        assert (found["preemptions_total cancel"], found["fragmentation_ratio cores"]) == (1, 0)
        assert found["decision_seconds_sum"] > 0 and found["process_resident_memory_bytes"] > 0


def test_daemons_never_clash_and_a_reload_moves_or_closes_the_port(tmp_path):
    with Daemon(tmp_path / "first") as first:
        host, port = address(first)
        assert host == "127.0.0.1"
        with Daemon(tmp_path / "second", config=f'[metrics]\nlisten = "{host}:{port}"') as second:
            until(lambda: second.logged("cannot serve metrics"))
            with second.client() as client:
                assert client.wait(client.submit(make_jobspec())).state == "running"
            second.config.write_text("")
            second.process.send_signal(signal.SIGHUP)
            assert (scrape(first)["grants_total"], scrape(second)["grants_total"]) == (0, 1)

        assert get(first, Accept="application/openmetrics-text;version=1.0.0")[1].endswith("# EOF\n")
        assert get(first, Accept="text/plain;version=x.\xe9")[0] == 200
        with socket.create_connection((host, port), 20):
            assert scrape(first)["ready"] == 1
            first.config.write_text("[metrics]\nenabled = false")
            first.process.send_signal(signal.SIGHUP)
            until(lambda: not (first.state / TARGET_FILE).exists())
            first.process.terminate()
            assert first.process.wait(20) == 0
        assert {entry["level"] for entry in first.logged("")} == {"info"}


@pytest.mark.parametrize("listen", ["9411", "host:", ":9411", "host:65536", "::1:9411", "a..b:1", "é:1"])
def test_a_bad_address_is_refused_by_its_key(tmp_path, listen):
    (tmp_path / "config.toml").write_text(f'[metrics]\nlisten = "{listen}"', encoding="utf-8")
    with pytest.raises(FormatError, match=r"metrics\.listen is HOST:PORT"):
        load_config(tmp_path / "config.toml")

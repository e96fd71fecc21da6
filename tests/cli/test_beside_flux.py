"""A stand-in for a daemon beside an instance that is old enough for its ids to be past 2^53."""

import json
import socketserver
import threading

import pytest

from tests.cli.conftest import Commands

JOB = {"id": 2**60, "state": "pending", "user": 0, "priority": 16, "t_submit": 0}
F58 = "ƒ3gDmDv6tjHH"  # from `flux job id`
RESULTS = {
    "jobs": {"jobs": [JOB]},
    "job": JOB,
    "why": {"id": 2**60, "state": "paused", "reason": "preempted for job 6731191091817518"},
}


class Answers(socketserver.StreamRequestHandler):
    def handle(self):
        for request in map(json.loads, self.rfile):
            result = RESULTS.get(request["method"])
            known = result and request["params"].get("id", JOB["id"]) == JOB["id"]
            reply = {"result": result} if known else {"error": {"code": -32601, "message": "not served"}}
            self.wfile.write(json.dumps({"id": request["id"], **reply}).encode() + b"\n")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socketserver.UnixStreamServer("socket", Answers) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Commands(tmp_path)
        server.shutdown()


def test_ids_are_read_and_shown_as_flux_shows_them(cli):
    assert cli("jobs -q") == cli("jobs -q", F58) == f"{F58}\n"
    assert cli("why 0x1000000000000000") == f"job {F58} is paused: preempted for job ƒuZZybuNNy\n"
    assert cli.json("jobs")["jobs"][0]["id"] == 2**60
    cli.environment["FLUX_F58_FORCE_ASCII"] = "1"
    assert cli("jobs -q") == f"f{F58[1:]}\n"

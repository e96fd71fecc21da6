"""Readiness, reloads and the watchdog, with the test in systemd's place."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from fluxsched.client import make_jobspec
from fluxsched.daemon.systemd import Systemd
from tests.daemon.running import Daemon

UNIT = Path(__file__).parents[2] / "docs" / "fluxsched.service"


@pytest.fixture(params=["path"])
def notices(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "notify" if request.param == "path" else f"@fluxsched-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(name.replace("@", "\0"))
        listener.settimeout(20)
        monkeypatch.setenv("NOTIFY_SOCKET", name)
        yield listener


def hear(notices, key):
    while key not in (notice := dict(line.split("=", 1) for line in notices.recv(4096).decode().split("\n"))):
        pass
    return notice


def unread(notices):
    found = []
    notices.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            found.append(notices.recv(4096))
    notices.settimeout(20)
    return found


def test_a_daemon_says_when_it_is_ready_reloads_and_stops(notices, tmp_path):
    with Daemon(tmp_path) as daemon, daemon.client() as client:
        assert notices.recv(4096) == b"READY=1\nSTATUS=serving"
        assert client.wait(client.submit(make_jobspec()), 20).state == "running"
        for text, status in (("[schedular]", "did you mean scheduler?"), ("", "serving")):
            daemon.config.write_text(text)
            before = time.monotonic()
            daemon.process.send_signal(signal.SIGHUP)
            assert before <= int(hear(notices, "RELOADING")["MONOTONIC_USEC"]) / 1e6 <= time.monotonic()
            assert hear(notices, "READY")["STATUS"].endswith(status)
        daemon.process.terminate()
        assert daemon.process.wait(20) == 0 and unread(notices) == [b"STOPPING=1"]


def test_a_start_that_fails_is_never_ready(notices, tmp_path):
    Daemon(tmp_path, cluster="nodes = 3").refusal()
    assert not any(b"READY" in notice for notice in unread(notices))


def test_only_a_live_loop_feeds_the_watchdog(notices, tmp_path, monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "100000")
    with Daemon(tmp_path) as daemon:
        unread(notices)
        hear(notices, "WATCHDOG")
        daemon.config.unlink()
        os.mkfifo(daemon.config)  # reading it blocks the loop, as a hung file server would
        daemon.process.send_signal(signal.SIGHUP)
        with daemon.config.open("w"):
            unread(notices)
            time.sleep(0.3)
            assert unread(notices) == []
        hear(notices, "WATCHDOG")


@pytest.mark.parametrize("notices", ["path", "abstract"], indirect=True)
def test_the_variables_reach_no_child_and_another_process_s_watchdog_is_left_alone(notices, monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "100000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() + 1))
    systemd = Systemd()
    assert not systemd.watchdog_period and not {"NOTIFY_SOCKET", "WATCHDOG_USEC"} & os.environ.keys()
    systemd.reloading()
    systemd.reloaded("too early")
    systemd.ready("one\nMAINPID=1")
    assert unread(notices) == [b"READY=1\nSTATUS=one MAINPID=1"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / UNIT.name
    text = UNIT.read_text().replace("/usr/local/bin/fluxsched", sys.executable)
    unit.write_text(text.replace("/bin/kill", sys.executable))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr

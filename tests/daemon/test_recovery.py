"""Real daemons come back from broken books, lost notes and a disk that is really full."""

import os
import shutil
import signal
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest

from fluxsched.client import ApiError, Code, make_jobspec
from fluxsched.daemon.service import state_store as notes
from fluxsched.journal.reading import read_segments
from fluxsched.journal.verify import verify
from tests.daemon import running
from tests.daemon.running import Daemon, until

# On SIGUSR1 the free index takes back a node that a job holds.
SABOTAGE = """
import gc, signal
from fluxsched.core import Core
from fluxsched.daemon.service import session

def corrupt(*_):
    gc.unfreeze()
    for each in gc.get_objects():
        if isinstance(each, Core):
            each.state.timeline.view.idle.add(0)

session._CHECK_EVERY = session._CHECK_SHARE = 0.05
signal.signal(signal.SIGUSR1, corrupt)
"""


def test_broken_invariants_end_the_daemon_with_its_journal_kept_and_a_restart_recovers(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Daemon(tmp_path) as daemon, daemon.client() as client:
        first, second = (client.submit(make_jobspec(nodes=4, exclusive=True)) for _ in range(2))
        granted = client.wait(first).R
        daemon.process.send_signal(signal.SIGUSR1)
        assert daemon.process.wait(20) == 70
        last_words = daemon.log.read_text().splitlines()[-1]
        assert "the free index has leaked" in last_words and str(daemon.state / "journal") in last_words
        (segment,) = (daemon.state / "journal").iterdir()
        kept = segment.read_bytes()
        (verdict,) = map(verify, read_segments(segment))
        assert verdict.decisions == 1 and not verdict.difference and not verdict.torn
        monkeypatch.delenv("PYTHONPATH")
        daemon.start()
        assert (client.job(first).R, client.job(second).state) == (granted, "pending")
        client.release(first)
        assert client.wait(second, 20).state == "running" and segment.read_bytes() == kept


def test_a_paused_job_goes_on_after_its_borrower_even_if_the_notes_are_lost(tmp_path):
    whole = {"nodes": 4, "slots": 4, "cores": 4}
    pausable = make_jobspec(**whole, system={"preemptible-after": 0, "sched": {"preempt": "pause"}})
    with Daemon(tmp_path) as daemon, daemon.client() as client:
        with closing(daemon.wire()) as wire:
            lender = wire.call("submit", jobspec=pausable, attach=True)["id"]
            client.wait(lender)
            borrower = client.submit(make_jobspec(**whole), priority=20)
            until(lambda: client.job(lender).state == "pausing")
            wire.call("confirm", id=lender)
        client.wait(borrower)
        daemon.kill()
        for path in daemon.state.glob(notes.FILE_NAME + "*"):
            path.unlink()
        daemon.start()
        with pytest.raises(ApiError):  # its answer shows that the scheduler has caught up
            client.submit(make_jobspec(nodes=5))
        assert client.job(lender).state == "paused"
        client.release(borrower)
        until(lambda: client.job(lender).state == "resuming")


def test_an_extension_into_a_reservation_is_refused(tmp_path):
    with Daemon(tmp_path) as daemon, closing(daemon.wire()) as wire:
        job = wire.call("wait", **wire.call("submit", jobspec=make_jobspec(duration=100)))
        wire.call("reserve", name="repair", targets="0-3", start=job["expiration"] + 100, duration=100)
        assert "reservation 'repair'" in wire.call("extend", id=job["id"], duration=150)["message"]
        assert wire.call("extend", id=job["id"], duration=50)["expiration"] == job["expiration"] + 50


def in_private_tmpfs(folder, *command):
    """The mount is seen only by the command, and goes with it."""
    mount = 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder), *command]


def test_a_really_full_disk_refuses_changes_and_loses_nothing(tmp_path, monkeypatch):
    daemon = Daemon(tmp_path)
    daemon.state.mkdir()
    trial = in_private_tmpfs(daemon.state, "true")
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    keep = in_private_tmpfs(daemon.state, "sh", "-c", "echo; exec cat")
    with subprocess.Popen(keep, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        keeper.stdout.readline()
        plain = running.command
        enter = ["nsenter", f"--target={keeper.pid}", "--user", "--mount", "--preserve-credentials"]
        monkeypatch.setattr(running, "command", lambda *arguments: enter + plain(*arguments))
        daemon.state = Path(f"/proc/{keeper.pid}/root{daemon.state}")
        with daemon, daemon.client() as client, closing(daemon.wire()) as wire:
            acknowledged = [client.submit(make_jobspec(nodes=4, exclusive=True))]
            client.wait(acknowledged[0])
            with (daemon.state / "ballast").open("wb", buffering=0) as ballast, suppress(OSError):
                while True:
                    ballast.write(bytes(4096))
            assert os.statvfs(daemon.state).f_bavail == 0
            refusals = 0
            while refusals < 3:
                try:
                    acknowledged.append(client.submit(make_jobspec(system={"pad": "x" * 20_000})))
                except ApiError as refusal:
                    assert refusal.code == Code.STORAGE and "make room" in str(refusal)
                    refusals += 1
            assert [job.id for job in client.jobs()] == acknowledged
            until(lambda: wire.call("reservations") == {"reservations": []})
            assert wire.call("reserve", targets="0", duration=60, users=[0])["code"] == Code.STORAGE
            daemon.restart()
            assert [job.id for job in client.jobs()] == acknowledged
            (daemon.state / "ballast").unlink()
            waiting = client.submit(make_jobspec())
            client.release(acknowledged[0])
            assert client.wait(waiting, 20).state == "running"


# The core fails once it knows both a job of 13 s and one of 99 s, and whenever it knows one of 14,000 s.
UNLUCKY = """
from fluxsched.core import Core

apply, decide = Core.apply, Core.decide

def note(core, event, now):
    if ask := getattr(event, "ask", None):
        vars(core).setdefault("seen", []).append(ask.duration)
    apply(core, event, now)

def fail(core, now):
    seen = vars(core).get("seen", [])
    if (13 in seen and 99 in seen) or 14_000 in seen:
        raise ZeroDivisionError("unlucky")
    return decide(core, now)

Core.apply, Core.decide = note, fail
"""


@pytest.mark.parametrize("config", ["", "journal.enabled = false"])
def test_stored_jobs_that_make_the_core_fail_are_denied_and_the_rest_go_on(tmp_path, monkeypatch, config):
    with Daemon(tmp_path, config=config) as daemon, daemon.client() as client:
        running, *waiting = (
            client.submit(make_jobspec(nodes=4, exclusive=True, duration=duration))
            for duration in (14_000, 99, 99, 13, 99, 13, 99)
        )
        granted = client.wait(running).R
        daemon.kill()
        (tmp_path / "sitecustomize.py").write_text(UNLUCKY)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        daemon.start()
        unlucky = [waiting.pop(2), waiting.pop(3)]
        assert all("unlucky" in client.wait(job, 20).note for job in unlucky)
        assert [entry["job"] for entry in daemon.logged("a stored job")] == [running, *unlucky]
        assert granted == client.job(running).R
        client.release(running)
        assert client.wait(waiting[0], 20).state == "running"
        assert [job.id for job in client.jobs()] == waiting


FAULTY_QUERIES = """
from fluxsched.api.server import scheduler_machine
from fluxsched.core import Annotator

def front(*_):
    yield 1 / 0

Annotator.front, scheduler_machine.status = front, lambda _: 1 / 0
"""


def test_a_fault_of_a_query_is_logged_and_scheduling_goes_on(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_QUERIES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Daemon(tmp_path) as daemon, daemon.client() as client, closing(daemon.wire()) as wire:
        first, second = (client.submit(make_jobspec(nodes=4, exclusive=True)) for _ in range(2))
        assert "ZeroDivisionError" in until(lambda: daemon.logged("cannot work out"))[0]["exception"]
        assert wire.call("status")["code"] == Code.INTERNAL
        client.release(first)
        assert client.wait(second, 20).state == "running"

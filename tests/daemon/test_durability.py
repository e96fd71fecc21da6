"""What was acknowledged survives kill -9 and a full disk."""

import itertools
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from fluxsched.client import ApiError, Code, make_jobspec
from fluxsched.formats.idset import bits
from fluxsched.formats.resource_set import parse_resource_set
from tests.daemon.running import Daemon, until


def units(granted):
    return {
        (rank, kind, unit)
        for entry in parse_resource_set(granted).entries
        for rank in entry.ranks
        for kind, mask in (("core", entry.cores), ("gpu", entry.gpus))
        for unit in bits(mask)
    }


def test_random_kills_under_load_lose_nothing_and_give_nothing_twice(tmp_path):
    daemon, stop, lock = Daemon(tmp_path), threading.Event(), threading.Lock()
    held, released = set(), []

    def work(seed):
        chance, wire = random.Random(seed), None

        def call(method, **params):
            nonlocal wire
            end = time.monotonic() + 30
            while time.monotonic() < end:
                with suppress(ConnectionError, FileNotFoundError):
                    wire = wire or daemon.wire()
                    return wire.call(method, **params)
                wire = wire and wire.close()
                time.sleep(0.01)

        for count in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            wish = {"jobspec": make_jobspec(slots=chance.randint(1, 3), cores=2, gpus=chance.randint(0, 1))}
            job = call("submit", key=f"{seed}.{count}", **wish)
            granted = call("wait", **job)["R"]
            with lock:
                assert not units(granted) & held
                held.update(units(granted))
            assert call("submit", key=f"{seed}.{count}", **wish) == job
            assert call("job", **job)["R"] == granted
            with lock:
                held.difference_update(units(granted))
            assert call("release", **job)["state"] == "done"
            released.append(job["id"])
        wire.close()

    chance = random.Random(0)
    with daemon, ThreadPoolExecutor(8) as pool:
        workers = [pool.submit(work, seed) for seed in range(8)]
        try:
            for _ in range(5):
                goal = len(released) + chance.randint(10, 60)
                until(lambda goal=goal: len(released) > goal or any(each.done() for each in workers))
                daemon.restart()
        finally:
            stop.set()
        for worker in workers:
            worker.result()
        with daemon.client() as client:
            assert sorted((job.id, job.state) for job in client.jobs(finished=10**6)) == [
                (job_id, "done") for job_id in sorted(released)
            ]
            assert client.allocate(nodes=4, exclusive=True, timeout=20).job.cores == 16


def test_a_lease_rides_out_a_restart_and_a_tied_job_whose_holder_is_gone_ends(tmp_path):
    with Daemon(tmp_path, config="[manager]\nreattach = 1") as daemon, daemon.client() as client:
        lease = client.allocate(gpus=1)
        client.drain("2", "fan")
        client.shrink("3")
        with closing(daemon.wire()) as wire:
            orphan = wire.call("submit", jobspec=make_jobspec(), tie=True)["id"]
            daemon.process.send_signal(signal.SIGINT)
            assert daemon.process.wait(20) == 0
        daemon.start()
        until(lambda: client.job(orphan).cause == "disconnect")
        assert client.job(lease.id).R == lease.R and lease.next_event(0) is None
        assert (client.resources().up, client.resources().down) == ("0-1", "2")
        with pytest.raises(ApiError):
            client.submit(make_jobspec(nodes=4))
        assert lease.release().state == "done"


def test_a_full_disk_refuses_changes_and_loses_nothing(tmp_path):
    with Daemon(tmp_path) as daemon, daemon.client() as client:
        acknowledged = [client.submit(make_jobspec(nodes=4, exclusive=True))]
        _, unlimited = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (300_000, unlimited))
        refusals = 0
        while refusals < 5:
            try:
                acknowledged.append(client.submit(make_jobspec(system={"pad": "x" * 20_000})))
            except ApiError as refusal:
                assert refusal.code == Code.STORAGE and "make room" in str(refusal)
                refusals += 1
        assert [job.id for job in client.jobs()] == acknowledged
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        client.release(acknowledged.pop(0))
        assert client.wait(acknowledged[0], 20).state == "running"
        daemon.restart()
        assert [job.id for job in client.jobs()] == acknowledged


# While the file $FAIL_FSYNC exists, the next sync fails. If the file is empty, so do all after it.
FAILING_FSYNC = """
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
int fsync(int fd) {
    struct stat flag;
    if (stat(getenv("FAIL_FSYNC"), &flag)) return 0;
    if (flag.st_size) unlink(getenv("FAIL_FSYNC"));
    errno = EIO;
    return -1;
}
int fdatasync(int fd) { return fsync(fd); }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("failing", ["", "once"])
def test_what_was_refused_for_a_failed_fsync_stays_refused(tmp_path, monkeypatch, failing):
    shim, flag = tmp_path / "shim.so", tmp_path / "fail"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", shim, "-"], input=FAILING_FSYNC, text=True, check=True
    )
    monkeypatch.setenv("LD_PRELOAD", str(shim))
    monkeypatch.setenv("FAIL_FSYNC", str(flag))
    window = {"start": time.time() + 9000, "duration": 60}
    with Daemon(tmp_path) as daemon:
        with closing(daemon.wire()) as wire:
            job = wire.call("wait", **wire.call("submit", jobspec=make_jobspec(duration=60), attach=True))
            kept = wire.call("reserve", name="kept", targets="2", **window)
            for method, wish in (
                ("unreserve", {"name": "kept"}),
                ("reserve", {"name": "refused", "targets": "3", **window}),
                ("pause", {"id": job["id"]}),
            ):
                flag.write_text(failing)
                assert wire.call(method, **wish)["code"] == Code.STORAGE, method
                assert wire.call("reservations")["reservations"] == [kept]
            assert wire.call("job", id=job["id"]) == job
        daemon.kill()
        flag.unlink(missing_ok=True)
        with closing(daemon.start().wire()) as wire:
            assert wire.call("reservations")["reservations"] == [kept]
            assert wire.call("status")["paused"] == 0

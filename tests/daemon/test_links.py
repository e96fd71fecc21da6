"""The scheduler beside an outside job manager, on both links."""

import asyncio
import errno
import json
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from fluxsched.core import Core, Settings
from fluxsched.daemon.links.flux_link import connect_flux
from fluxsched.daemon.service import annotating, scheduler, session
from fluxsched.daemon.service.scheduler import CoreFailed, SchedulerService
from fluxsched.daemon.service.state_store import FILE_NAME
from fluxsched.formats.errors import FluxschedError
from fluxsched.protocol import framing
from fluxsched.protocol.link import LinkLost
from tests.daemon.links import Broker, Router
from tests.daemon.running import Wire, command
from tests.protocol.scripted import DENY, GRANT, PAUSABLE, cores, jobspec, nodes, ranks_of

broker_only = pytest.mark.parametrize("peer", [Broker], indirect=True)


@pytest.fixture(params=[Broker, Router])
async def peer(request):
    folder = Path(tempfile.mkdtemp())  # short enough for a socket
    peer = request.param(folder)
    await peer.listen()
    yield peer
    await peer.close()
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
async def serve(peer, tmp_path):
    """Runs a scheduler in this process, and gives it with its task."""
    tasks = []

    def start(**settings):
        service = SchedulerService(tmp_path, Settings(**settings))
        tasks.append(asyncio.create_task(service.run(peer.connect, broker=peer.broker)))
        return service, tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
def spawn(peer, tmp_path):
    """Runs a daemon in a process of its own."""
    processes = []

    def start():
        peer.ready = False
        arguments = command("serve", *peer.arguments, "--state-dir", tmp_path)
        processes.append(subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


async def call(peer, folder, method, **params):
    def connect():
        with suppress(OSError):
            return Wire(folder / "socket")

    with closing(await peer.until(connect)) as wire:
        return await asyncio.to_thread(wire.call, method, **params)


async def test_a_lost_link_is_made_anew_with_the_books_from_hello(peer, serve):
    service, _ = serve()
    kept, gone = await peer.run(nodes(1)), await peer.run(nodes(3))
    job = await peer.waiting(nodes(3))
    await peer.close()
    await peer.until(lambda: not service.ready.is_set())
    assert service.core is None
    peer.free(gone)
    await peer.listen()
    await peer.until(lambda: job.verdict == GRANT)
    assert ranks_of(job.r) == [1, 2, 3] and set(service.core.running) == {kept.id, job.id}


async def test_a_link_that_is_lost_during_the_handshake_is_tried_again(peer, serve):
    hellos = peer.withhold("job-manager.sched-hello")
    serve()
    await peer.until(lambda: hellos)
    await peer.close()
    peer.withheld.clear()
    await peer.listen()
    await peer.run(nodes(4))


@broker_only
@pytest.mark.parametrize("turns", range(8))
async def test_a_stop_that_comes_with_the_loss_of_the_link_is_not_lost(peer, serve, turns):
    service, task = serve()
    await service.ready.wait()
    peer.writer.close()
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await peer.until(task.cancelled)


async def test_it_may_start_before_its_job_manager(peer, serve):
    await peer.close()
    serve()
    await asyncio.sleep(0.1)
    await peer.listen()
    await peer.run(nodes(4))


@broker_only
async def test_a_broker_whose_folder_is_gone_has_shut_down(peer, serve):
    _, task = serve()
    await peer.run(nodes(1))
    shutil.rmtree(peer.path.parent)
    await peer.close()
    assert await asyncio.wait_for(task, 20) is None


@broker_only
async def test_a_wrong_uri_or_a_refusing_broker_is_an_error(peer, serve, monkeypatch):
    with pytest.raises(FluxschedError, match="give a URI like local://"):
        await connect_flux("ssh://host/path")
    peer.greeting = bytes([errno.EPERM])
    with pytest.raises(FluxschedError, match="run as the instance's owner"):
        await serve()[1]
    await peer.close()
    monkeypatch.setattr(scheduler, "_FIRST_PATIENCE", 0.1)
    with pytest.raises(LinkLost, match="no Flux broker answers"):
        await serve()[1]


@broker_only
async def test_nothing_is_claimed_until_the_instance_has_started(peer, serve):
    waits = peer.withhold("state-machine.wait")
    serve()
    await peer.until(lambda: waits)
    assert not peer.requests("service.add")
    peer.release("state-machine.wait")
    await peer.run(nodes(4))


@broker_only
async def test_a_broker_of_another_rank_or_on_its_way_out_is_left_alone(peer, serve):
    peer.rank = 3
    with pytest.raises(FluxschedError, match="is rank 3: run this on rank 0"):
        await serve()[1]
    assert not peer.requests("service.add")
    peer.rank = 0
    _, task = serve()
    await peer.run(nodes(1))
    peer.errors["state-machine.wait"] = errno.ENOENT
    peer.writer.close()
    assert await asyncio.wait_for(task, 20) is None
    assert await serve()[1] is None


@broker_only
async def test_a_job_manager_that_is_reloaded_gets_a_new_handshake(peer, serve, monkeypatch):
    monkeypatch.setattr(session, "_STANDING_EVERY", 0.02)
    serve()
    await peer.run(nodes(1))
    peer.ready = False
    assert ranks_of((await peer.run(nodes(3))).r) == [1, 2, 3]


async def test_a_place_that_the_last_daemon_is_just_leaving_is_waited_for(peer, serve):
    peer.errors["resource.acquire"] = errno.EBUSY
    serve()
    await peer.until(lambda: peer.requests("resource.acquire"))
    del peer.errors["resource.acquire"]
    await peer.run(nodes(4))


async def test_garbage_and_deep_nesting_disturb_nothing(peer, serve):
    serve()
    await peer.run(nodes(1))
    peer.send_garbage()
    deep = peer.new_job(jobspec(cores(1)))
    peer.tell("sched.alloc", b'{"id":%d,"jobspec":%b}' % (deep.id, b"[" * 10**6 + b"]" * 10**6))
    assert ranks_of((await peer.run(nodes(3))).r) == [1, 2, 3]
    assert deep.verdict == DENY and len(peer.requests("resource.acquire")) == 1


@broker_only
async def test_an_oversize_message_is_skipped_and_a_broken_stream_made_anew(peer, serve, monkeypatch):
    monkeypatch.setattr(framing, "MAX_MESSAGE", 10**5)
    serve()
    old = await peer.run(nodes(1))
    peer.tell("sched.free", {"id": old.id, "final": True, "padding": "x" * 10**6})
    assert ranks_of((await peer.run(nodes(1))).r) == [1]
    peer.writer.write(b"this is no frame")
    await peer.until(lambda: len(peer.requests("job-manager.sched-ready")) == 2)
    assert ranks_of((await peer.run(nodes(2))).r) == [2, 3]


@broker_only
async def test_a_failed_commit_is_tried_again_unprompted(peer, serve):
    peer.errors["kvs.commit"] = errno.EIO
    serve()
    job = peer.submit(nodes(4))
    await peer.until(lambda: len(peer.requests("kvs.commit")) == 2)
    del peer.errors["kvs.commit"]
    await peer.until(lambda: job.verdict == GRANT)


@broker_only
async def test_a_stop_during_a_commit_leaves_no_r_for_a_job_that_still_waits(peer, serve):
    _, task = serve()
    kept = await peer.run(nodes(1))
    commits = peer.withhold("kvs.commit")
    job = peer.submit(nodes(1))
    await peer.until(lambda: commits)
    task.cancel()
    await peer.until(lambda: len(commits) == 2)
    peer.release("kvs.commit")
    assert peer.kvs[kept.key("R")] and peer.kvs[job.key("R")] is None


async def test_a_flood_is_answered_in_full(peer, serve):
    serve()
    await peer.run(nodes(1))
    jobs = [peer.submit(nodes(5)) for _ in range(6000)]
    await peer.until(lambda: jobs[-1].verdict == DENY)
    assert {job.verdict for job in jobs} == {DENY}


@broker_only
async def test_an_internal_fault_ends_the_daemon_and_names_the_journal(peer, serve, monkeypatch):
    _, task = serve()
    await peer.run(nodes(1))
    monkeypatch.setattr(Core, "decide", lambda *_: 1 / 0)
    peer.submit(nodes(1))
    with pytest.raises(CoreFailed, match=r"ZeroDivisionError.*journal"):
        await task


async def test_a_stored_job_that_makes_the_core_fail_is_denied_on_a_new_link(peer, serve, monkeypatch):
    def decide(core, now, real=Core.decide):
        return 1 / 0 if core.job(unlucky.id) else real(core, now)

    serve()
    running, unlucky, other = (
        await peer.run(nodes(4)),
        await peer.waiting(nodes(4)),
        await peer.waiting(nodes(4)),
    )
    await peer.close()
    monkeypatch.setattr(Core, "decide", decide)
    with capture_logs() as logs:
        await peer.listen()
        await peer.until(lambda: unlucky.verdict == DENY)
    assert [entry["job"] for entry in logs if "a stored job" in entry["event"]] == [unlucky.id]
    peer.free(running)
    await peer.until(lambda: other.verdict == GRANT)


@broker_only
async def test_new_settings_during_hello_lose_no_running_job(peer, serve):
    service, _ = serve()
    old = await peer.run(nodes(4))
    await peer.close()
    hellos = peer.withhold("job-manager.sched-hello")
    await peer.listen()
    await peer.until(lambda: hellos)
    peer.send(hellos[0].reply(old.header | {"R": old.r, "jobspec": old.spec}))
    await peer.until(lambda: service.conversation.core.version)
    service.configure(Settings(policy="fcfs"))
    peer.withheld.clear()
    peer.send(hellos[0].refuse(errno.ENODATA))
    await peer.waiting(cores(1))
    assert service.core.settings.policy == "fcfs"


async def test_annotations_are_sent_only_when_they_change(peer, serve):
    serve()
    old, job = await peer.run(nodes(4)), await peer.waiting(nodes(4))
    end = old.r["execution"]["expiration"]
    for _ in range(3):
        await peer.waiting(nodes(4))
    (first,) = job.annotations
    assert first["t_estimate"] == end and "busy" in first["reason_pending"]
    peer.ask("sched.expiration", {"id": old.id, "expiration": end + 100})
    await peer.until(lambda: job.annotations[1:])
    peer.free(old)
    await peer.until(lambda: job.verdict == GRANT)
    assert job.annotations[1:] == [{"t_estimate": end + 100}, {"t_estimate": None, "reason_pending": None}]


@broker_only
async def test_an_overdue_jobs_successor_gets_a_later_estimate_unprompted(peer, serve, monkeypatch):
    monkeypatch.setattr(annotating, "_REFRESH", 0.1)
    serve(overdue_grace=0.5)
    await peer.run(nodes(4), duration=0.01)
    job = await peer.waiting(nodes(4))
    await peer.until(lambda: job.annotations[1:])
    assert job.annotations[1]["t_estimate"] > job.annotations[0]["t_estimate"]


@broker_only
async def test_past_the_first_thousand_reasons_are_plain_and_paced(peer, serve):
    serve()
    await peer.run(nodes(4))
    began, jobs = time.monotonic(), [peer.submit(nodes(2)) for _ in range(1700)]
    await peer.until(lambda: all(job.annotations for job in jobs))
    assert time.monotonic() - began > 0.6  # 700 of them, at 1,000 a second
    assert all(job.annotations[0]["t_estimate"] for job in jobs[:1000])
    for job in jobs[1000:]:
        (notes,) = job.annotations
        assert "t_estimate" not in notes and not any(map(str.isdigit, notes["reason_pending"]))


@pytest.mark.parametrize("ending", ["shutdown", "SIGTERM"])
async def test_the_daemon_exits_cleanly(peer, spawn, tmp_path, ending):
    daemon = spawn()
    job = await peer.run(nodes(4))
    peer.shut_down() if ending == "shutdown" else daemon.terminate()
    await peer.until(lambda: daemon.poll() is not None)
    assert daemon.returncode == 0 and not job.exceptions and not (tmp_path / "socket").exists()
    assert {json.loads(line)["level"] for line in daemon.stderr} == {"info"}


async def test_a_taken_place_is_one_line_that_says_what_to_do(peer, spawn):
    peer.errors |= {"service.add": errno.EEXIST, "resource.acquire": errno.EBUSY}
    daemon = spawn()
    await peer.until(lambda: daemon.poll() is not None)
    line = daemon.stderr.read()
    assert line.count("\n") == 1, line
    assert daemon.returncode == 1 and "stop it" in line and ("--replace" in line) == peer.broker


@pytest.mark.parametrize("method", ["reservations", "plan", "teams"])
async def test_a_request_during_the_handshake_is_answered_once_that_is_through(peer, spawn, tmp_path, method):
    readies = peer.withhold("job-manager.sched-ready")
    spawn()
    await peer.until(lambda: readies)
    assert "code" in await call(peer, tmp_path, "submit")  # the socket is open
    answer = asyncio.create_task(call(peer, tmp_path, method))
    await asyncio.sleep(0.1)
    peer.release("job-manager.sched-ready")
    assert "code" not in await answer


async def test_reservations_and_pauses_survive_kill_9(peer, spawn, tmp_path):
    daemon = spawn()
    await peer.until(lambda: peer.ready)
    now = time.time()
    made = await call(peer, tmp_path, "reserve", name="repair", targets="3", start=now, end=now + 9000)
    assert made.get("name") == "repair", made
    weak, job = await peer.run(cores(12), **PAUSABLE), await peer.run(cores(12))
    assert weak.signals == [signal.SIGSTOP]

    daemon.kill()
    daemon.wait()
    daemon = spawn()
    await peer.until(lambda: weak.signals == [signal.SIGSTOP] * 2)
    waiting = await peer.waiting(cores(1), priority=1)

    daemon.kill()
    daemon.wait()
    peer.ready = False
    peer.free(job)
    spawn()
    await peer.until(lambda: weak.signals[2:] == [signal.SIGCONT])
    assert await call(peer, tmp_path, "reservations") == {"reservations": [made]}
    assert waiting.verdict is None and not weak.exceptions


def test_a_damaged_or_newer_notes_file_is_refused_and_left_alone(tmp_path):
    path = tmp_path / FILE_NAME
    with closing(sqlite3.connect(path)) as db:
        db.executescript("CREATE TABLE later (a); PRAGMA user_version = 99")
    newer = path.read_bytes()
    for content, words in [(newer, "upgrade"), (newer[:200], "restore it"), (b"junk" * 99, "restore it")]:
        path.write_bytes(content)
        with pytest.raises(FluxschedError, match=words):
            SchedulerService(tmp_path, Settings())
        assert path.read_bytes() == content

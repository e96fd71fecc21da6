"""The Python client and the manager's methods, against a real daemon."""

import asyncio
import os
import subprocess
import sys
from contextlib import closing

import pytest

from fluxsched.client import ApiError, AsyncClient, Client, Code, JobEnded, Unreachable, make_jobspec
from tests.daemon.running import Daemon, rpc, until

EVERYTHING = {"nodes": 4, "exclusive": True}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("client"), config="[manager]\ngrace = 1") as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with daemon.client() as client:
        yield client
        for job in client.jobs():
            client.cancel(job.id)
        until(lambda: not client.jobs())


def yielding(mode, **wanted):
    return make_jobspec(system={"preemptible-after": 0, "sched": {"preempt": mode}}, **wanted)


def member(name, least, **wanted):
    return make_jobspec(system={"sched": {"gang": {"name": name, "min": least}}}, **wanted)


def test_a_lease_holds_its_resources_until_the_block_ends(client):
    with client.allocate(nodes=2, gpus=2, name="train", duration="1h") as lease:
        assert lease.hosts == ["n0", "n1"] and lease.gpus == {0: [0, 1], 1: [0, 1]}
        (job,) = client.jobs()
        assert (job.name, job.user, job.gpus, job.duration) == ("train", os.getuid(), 4, 3600)
        assert client.resources().busy == "0-1"
    assert client.job(lease.id).state == "done" and client.resources().busy == ""
    assert client.jobs(finished=1)[0].id == lease.id


def test_the_fixed_methods_on_the_bare_socket(daemon, client):
    with closing(daemon.wire()) as wire:
        first = wire.call("submit", jobspec=make_jobspec(**EVERYTHING), key="k")
        assert wire.call("submit", jobspec=make_jobspec(), key="k") == first
        assert wire.call("wait", **first)["R"]["execution"]["R_lite"][0]["rank"] == "0-3"
        second = wire.call("submit", jobspec=make_jobspec(), priority=20)
        assert wire.call("release", **second)["code"] == Code.WRONG_STATE
        wire.send(rpc("wait", "w", **second), rpc("release", "r", **first))
        replies = {reply["id"]: reply["result"] for reply in (wire.read(), wire.read())}
        assert (replies["r"]["state"], replies["w"]["state"]) == ("done", "running") and "R" not in replies[
            "r"
        ]
        assert wire.call("submit", jobspec=make_jobspec(), key="k") == first
        assert wire.call("cancel", **second)["state"] == "cancelled"
        assert wire.call("job", id=10**9)["code"] == Code.NOT_FOUND
        assert wire.call("submit", jobspec={"resources": []})["code"] == Code.INVALID_PARAMS
        assert wire.call("drain", targets="9")["code"] == Code.NOT_FOUND


def test_an_impossible_job_or_gang_is_an_error_and_leaves_nothing(client):
    with pytest.raises(ApiError, match="5") as refusal:
        client.submit(make_jobspec(nodes=5))
    assert refusal.value.code == Code.IMPOSSIBLE
    with pytest.raises(ApiError):
        client.submit_many([make_jobspec(), make_jobspec(gpus=3)])
    with pytest.raises(ApiError):
        client.submit_many([member("big", 3, nodes=2, exclusive=True)] * 3)
    assert client.jobs() == []


def test_a_gang_is_submitted_at_once_and_scaled(client):
    ids = client.submit_many([member("g", 2, cores=4)] * 2, key="gang")
    assert client.submit_many([make_jobspec()], key="gang") == ids
    added = client.scale("g", 5).added
    assert [client.wait(each, 20).state for each in ids + added[:2]] == ["running"] * 4
    assert client.scale("g", 3).removed == added[1:]


def test_a_tied_gang_ends_with_its_client_replacements_and_all(daemon, client):
    member = make_jobspec(system={"sched": {"gang": {"name": "spark", "min": 1}}})
    with daemon.client() as driver:
        driver.submit_many([member], tie=True)
        lost = driver.scale("spark", 3, tie=True).added[0]
        driver.wait(lost, 20)
        driver.attach(lost).release(failed=True)
        until(lambda: len(client.jobs()) == 3)
        assert all(job.tied for job in client.jobs())
    until(lambda: not client.jobs())


def test_drains_and_holds_make_a_job_wait_and_are_seen_by_a_watcher(daemon, client):
    with daemon.client() as watcher:
        events = watcher.watch()
        assert client.drain("n[1-3]", "fans").reasons == {"fans": "1-3"}
        job = client.submit(make_jobspec(nodes=2))
        client.hold(job)
        client.undrain("1-3")
        with pytest.raises(TimeoutError):
            client.wait(job, 0.05)
        client.unhold(job)
        seen = []
        while "running" not in seen:
            event = next(events)
            seen.append(event.job.state if event.job else event.resources.down)
        assert list(dict.fromkeys(seen)) == ["1-3", "pending", "", "running"]


def test_a_wait_that_times_out_or_is_cancelled_leaves_no_job(client):
    with client.allocate(**EVERYTHING) as lease:
        with pytest.raises(TimeoutError):
            client.allocate(timeout=0.05)
        waiting = client.lease(make_jobspec())
        client.cancel(waiting.id)
        with pytest.raises(JobEnded):
            waiting.wait(20)
        assert [job.id for job in client.jobs()] == [lease.id]


def test_a_tied_job_ends_with_its_connection(daemon, client):
    with closing(daemon.wire()) as wire:
        tied = wire.call("submit", jobspec=make_jobspec(), tie=True)["id"]
        loose = wire.call("submit", jobspec=make_jobspec())["id"]
    until(lambda: client.job(tied).cause == "disconnect")
    assert [job.id for job in client.jobs()] == [loose]


def test_the_holder_is_told_at_the_time_limit(client):
    lease = client.allocate(duration=0.05)
    told = lease.next_event(20)
    assert (told.kind, told.job.cause) == ("end", "timeout") and told.job.R
    assert lease.next_event(20).kind == "ended" and lease.R is None


def test_a_preempted_lease_ends(client):
    with client.allocate(yielding("cancel", **EVERYTHING), priority=1) as low:
        high = client.submit(make_jobspec())
        assert low.next_event(20).job.cause == "preempt"
    assert client.wait(high, 20).state == "running" and low.job.state == "cancelled"


def test_a_lease_pauses_and_resumes(client):
    with client.allocate(yielding("pause", slots=16), priority=1) as low:
        high = client.submit(make_jobspec(cores=2))
        assert low.next_event(20).kind == "pause" and client.job(high).state == "pending"
        low.confirm()
        assert client.wait(high, 20).state == "running" and low.job.state == "paused"
        client.release(high)
        assert low.next_event(20).kind == "resume"
        low.confirm()
        assert client.job(low.id).state == "running"


def test_the_schedulers_methods_know_the_managers_jobs(daemon, client):
    held, bare = client.submit(make_jobspec(), hold=True), client.wait(client.submit(make_jobspec()), 20).id
    with closing(daemon.wire()) as wire, client.allocate() as lease:
        assert "it is held" in wire.call("why", id=held).values()
        assert "only a job with a holder" in wire.call("pause", id=bare)["message"]
        for order in ("pause", "resume"):
            assert wire.call(order, id=lease.id) == {}
            assert lease.next_event(20).kind == order
            lease.confirm()


def test_a_lease_hibernates_and_starts_again(client):
    with client.allocate(yielding("hibernate", **EVERYTHING), priority=1) as low:
        high = client.submit(make_jobspec())
        assert low.next_event(20).kind == "hibernate"
        low.confirm()
        assert low.next_event(20).kind == "requeued" and client.wait(high, 20).state == "running"
        client.release(high)
        event = low.next_event(20)
        assert event.kind == "start" and event.job.resuming


async def test_many_asyncio_leases_never_share_a_core(daemon):
    held = set()

    async def work(client):
        async with client.allocate(cores=2) as lease:
            cores = {(rank, core) for rank, ids in lease.cores.items() for core in ids}
            assert len(cores) == 2 and not cores & held
            held.update(cores)
            await asyncio.sleep(0.001)
            held.difference_update(cores)

    async with AsyncClient(daemon.state) as client:
        await asyncio.wait_for(asyncio.gather(*(work(client) for _ in range(100))), 30)
        assert await client.jobs() == []


def test_a_program_that_exits_with_an_open_lease_is_quiet_and_leaks_nothing(daemon, client):
    program = "import sys, fluxsched.client as c; lease = c.Client(sys.argv[1]).allocate(); print(lease.id)"
    done = subprocess.run([sys.executable, "-c", program, daemon.state], capture_output=True, timeout=20)
    assert done.stderr == b""
    until(lambda: client.job(int(done.stdout)).cause == "disconnect")


FORKING = """
import os, sys
from fluxsched.client import Client
with Client(sys.argv[1]) as client, client.allocate() as lease:
    if not os.fork():
        print(client.job(lease.id).state)
        sys.exit()
    os.wait()
    print(client.job(lease.id).state, lease.id, flush=True)
    if not os.fork():
        sys.stdin.read()
    os._exit(0)
"""


def test_forked_children_neither_end_a_lease_nor_keep_it_past_its_holder(daemon, client):
    quiet = "-Wignore:This process:DeprecationWarning"  # what newer Pythons say of any fork beside a thread
    arguments, pipe = [sys.executable, quiet, "-c", FORKING, daemon.state], subprocess.PIPE
    with subprocess.Popen(arguments, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            assert process.wait(20) == 0
        finally:
            process.kill()
        assert process.stdout.readline() == "running\n"
        state, job = process.stdout.readline().split()
        assert state == "running"
        until(lambda: client.job(int(job)).cause == "disconnect")
        assert process.communicate(timeout=20) == ("", "")


def test_an_asyncio_client_can_be_used_on_one_loop_after_another(daemon):
    client = AsyncClient(daemon.state)
    assert asyncio.run(client.resources()).up == asyncio.run(client.resources()).up == "0-3"


def test_allocate_takes_the_command_lines_constraints_and_an_endless_limit(client):
    with client.allocate(requires=["host:n[1-2]", "not rank:1"], duration="inf") as lease:
        assert (lease.hosts, lease.job.duration) == (["n2"], 0)


def test_an_empty_list_is_no_parameters(daemon):
    with closing(daemon.wire()) as wire:
        wire.send(rpc("resources") | {"params": []})
        assert wire.read()["result"]["up"] == "0-3"


def test_no_daemon_is_an_error_with_the_remedy(tmp_path):
    with pytest.raises(Unreachable, match="fluxsched serve"):
        Client(tmp_path).allocate()

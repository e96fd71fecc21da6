"""Arrays, dependencies and retries, as a JSON client sees them."""

import sqlite3
import time
from contextlib import closing

import pytest

from fluxsched.api.schema.batch_messages import REPORT, TAKE, Report, Take
from fluxsched.client import ApiError, Client, Code, make_jobspec
from fluxsched.manager.arrays import WINDOW
from tests.batch.conftest import ONE_HOST, Clerk
from tests.cli.conftest import Commands
from tests.daemon.running import Daemon, until


def gang(name, size):
    return {"sched": {"gang": {"name": name, "min": size}}}


def test_a_large_array_is_one_row_and_only_its_front_is_scheduled(clerk):
    first = clerk.batch(array="1-100000", key="sweep")
    ids = f"{first}-{first + 99_999}"
    assert clerk.attempt(key="sweep")["count"] == 100_000
    until(lambda: clerk.progress(ids) == (99_998, 2, 0, 0))
    assert clerk("status")["waiting"] == WINDOW
    last = clerk.job(first + 99_999)
    assert (last["index"], last["state"], last["array"]) == (100_000, "pending", ids)
    assert "earlier tasks" in clerk("why", id=last["id"])["reason"]
    _, row = Commands(clerk.daemon.state)("jobs").splitlines()
    assert row.startswith(ids) and "[1-100000]" in row and "2 running, 99998 waiting" in row
    assert clerk("cancel_many", array=first + 7)["ids"] == ids
    assert clerk.progress(ids) == (0, 0, 0, 100_000) and clerk.job(last["id"])["cause"] == "cancel"


def test_an_array_does_not_crowd_other_jobs_out_of_the_plan(clerk):
    first = clerk.batch(array="1-500", duration=600)
    ids, other = f"{first}-{first + 499}", str(clerk.batch())
    until(lambda: clerk("status")["waiting"] == WINDOW + 1 and clerk.progress(ids)[1] == 2)
    commands = Commands(clerk.daemon.state)
    rows = [line.split()[:2] for line in commands("plan --limit 5").splitlines()[1:-1]]
    assert rows == [[ids, "running"], [ids, "pending"], [other, "pending"]]
    queue = commands("top --once --view queue").partition("WAITING")[2].splitlines()[1:]
    assert [line.split()[0] for line in queue] == [ids, other]
    assert [row["array"] for row in commands.json("plan --limit 5")["waiting"]] == [ids] * 5


def test_an_array_keeps_its_bound_and_its_order_through_holds_and_a_restart(clerk):
    first = clerk.batch(array="10,20,30,40", max_running=1, hold=True)
    clerk("unhold_many", ids=f"{first + 1}-{first + 3}")
    assert clerk.take() == first + 1
    clerk("unhold", id=first)
    clerk.restart()
    assert clerk.job(first)["reason_pending"] == "its array runs at most 1 at once"
    clerk.report(first + 1)
    assert [clerk.job(clerk.run())["index"] for _ in range(3)] == [10, 30, 40]


@pytest.mark.parametrize(
    ("scheme", "codes", "runs"),
    [
        ("afterok", (0, 0), True),
        ("afterok", (0, 1), False),
        ("afternotok", (1, 0), True),
        ("afternotok", (0, 0), False),
        ("afterany", (1, 1), True),
    ],
)
def test_a_dependency_on_a_whole_array(clerk, scheme, codes, runs):
    first = clerk.batch(array="1-2")
    early = clerk.batch({scheme: f"{first}-{first + 1}"})
    clerk.run(codes[0])
    assert f"jobs {first}-{first + 1}" in clerk.job(early)["reason_pending"]
    clerk.run(codes[1])
    late = clerk.batch({scheme: f"{first}-{first + 1}"})
    if runs:
        assert {clerk.run(), clerk.run()} == {early, late}
    for job in map(clerk.job, () if runs else (early, late)):
        assert (job["state"], job["cause"]) == ("cancelled", "dependency")
        assert job["note"].endswith(
            "failed with exit code 1" if scheme == "afterok" else "all of them succeeded"
        )


def test_a_dependency_on_many_plain_jobs_waits_for_the_last_of_them(clerk):
    ids = clerk("submit_many", jobs=[{"jobspec": make_jobspec(), "count": 600}], hold=True)["ids"]
    job = clerk.batch({"afterany": f"{ids[5]}-{ids[-5]}"})
    clerk("cancel_many", ids=f"{ids[0]}-{ids[299]},{ids[301]}-{ids[-1]}")
    assert "to end" in clerk.job(job)["reason_pending"]
    clerk("cancel", id=ids[300])
    assert clerk.run() == job


def test_a_plain_submit_waits_for_a_start_or_for_a_time(clerk):
    def submit(scheme, value):
        system = {"dependencies": [{"scheme": scheme, "value": value}]}
        return clerk("submit", jobspec=make_jobspec(system=system))["id"]

    first = clerk("submit", jobspec=make_jobspec(), hold=True)["id"]
    second, begin = submit("after", hex(first)), time.time() + 0.3
    assert clerk.job(second)["reason_pending"] == f"it waits for job {first} to start"
    clerk("unhold", id=first)
    assert clerk("wait", id=second)["state"] == "running"
    clerk("release", id=first)
    assert clerk("wait", id=submit("begin-time", str(begin)))["t_start"] >= begin


@pytest.mark.parametrize(
    ("wish", "complaint"),
    [
        ({"after": {"afterok": 10**9}}, "there is no job 1000000000"),
        ({"after": {"afterok": f"1-{10**15}"}}, "at most 131072"),
        ({"after": {"string": "data"}}, "no dependency scheme 'string'"),
        ({"after": {"afterok": "soon"}}, "bad job id"),
        ({"after": {"begin-time": "nan"}}, "seconds since"),
        ({"system": {"dependencies": "afterok:1"}}, "must be a list"),
        ({"array": "0-9999999"}, "1 to 1048576 tasks"),
        ({"max_running": 2}, "only an array"),
        ({"end_together": True}, "only a gang"),
        ({"hibernate_at_limit": 1}, "needs one"),
        ({"host": "there"}, "no host 'there'"),
        ({"program": {"command": ["a\0b"], "cwd": "/"}}, "NUL"),
        ({"program": {"command": ["a"], "cwd": "relative"}}, "cwd"),
        ({"array": "1-3", "system": gang("large", 3)}, "gang"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(clerk, wish, complaint):
    assert complaint in clerk.attempt(**wish)["message"]


def test_one_failure_ends_a_long_chain_and_one_retry_brings_it_back(clerk):
    chain = [clerk.batch()]
    for at in range(300):
        chain.append(clerk.batch({"afterok": chain[-1]}, **({"array": "0"} if at % 50 == 1 else {})))
    head, second, third = chain[:3]
    story = (
        f"it waits for job {second} to succeed; job {second} waits for job {head} to succeed; job {head} is"
    )
    assert clerk("why", id=third)["reason"].startswith(story)
    clerk.run(3)
    ids = f"{chain[0]}-{chain[-1]}"
    assert clerk.progress(ids) == (0, 0, 0, 301)
    assert clerk("retry", ids=str(chain[0]))["ids"] == ids
    clerk.restart()
    assert [clerk.run() for _ in range(4)] == chain[:4]
    job = clerk.job(chain[0])
    assert (job["attempt"], job["exit_code"], job["log"]) == (2, 0, f"/lab/fluxsched-logs/{chain[0]}.2.log")
    assert [(each["exit_code"], each["cause"]) for each in job["attempts"]] == [(3, "failed")]


def test_retries_are_used_up_before_dependents_hear_of_a_failure(clerk):
    first = clerk.batch(array="1-2", retries=1, max_running=1)
    cleanup = clerk.batch({"afternotok": first})
    assert (clerk.run(1), clerk.states(cleanup)) == (first, ["pending"])
    assert clerk.run(2) == first and {clerk.run(), clerk.run()} == {first + 1, cleanup}
    failed = clerk("jobs", failed=True)["jobs"][0]
    assert (failed["id"], failed["exit_code"], failed["command"]) == (first, 2, ["work"])
    assert clerk("retry", array=first)["ids"] == str(first)
    assert first not in [job["id"] for job in clerk("jobs", failed=True)["jobs"]]
    assert clerk.job(clerk.run())["attempt"] == 3


def test_a_cancelled_job_is_not_retried(clerk):
    job = clerk.batch(retries=5)
    clerk("cancel", id=clerk.take())
    clerk.report(job, 143, heeded="end")
    assert clerk.states(job) == ["cancelled"]


def test_a_claim_is_answered_the_same_until_it_is_reported(clerk):
    job = clerk.batch()
    clerk.take()
    again = clerk("launcher_take", host="here", claim=clerk.held[job])
    assert (again["id"], again["program"]["environment"]) == (job, {"SECRET": "hunter2"})
    assert clerk("launcher_take", host="here", claim="another", timeout=0.01) == {}
    assert clerk("release", id=job)["code"] == Code.WRONG_STATE
    clerk("launcher_report", host="here", claim=clerk.held.pop(job), started=False)
    assert clerk.job(clerk.run())["attempt"] == 1
    with closing(sqlite3.connect(clerk.daemon.state / "jobs.sqlite")) as db:
        assert not db.execute("SELECT 1 FROM programs WHERE id = ?", (job,)).fetchall()


def test_a_command_that_ended_by_itself_is_not_run_again_for_a_late_notice(clerk):
    job = clerk.batch(duration=0.05, retries=1)
    clerk.take()
    until(lambda: clerk.job(job).get("cause") == "timeout")
    clerk.report(job, 0)
    assert clerk.progress(str(job)) == (0, 0, 1, 0)


def test_a_gang_fails_and_is_retried_as_one(clerk):
    first = clerk.batch(array="0-1", system=gang("train", 2), end_together=True, retries=2)
    members = {first, first + 1}
    assert {clerk.take(), clerk.take()} == members
    places = [clerk.job(each)["rendezvous"] for each in sorted(members)]
    assert [(each["rank"], each["world_size"], each["master_addr"]) for each in places] == [
        (0, 2, "here"),
        (1, 2, "here"),
    ]
    assert places[0]["master_port"] == places[1]["master_port"]
    clerk.report(first + 1, 1)
    assert clerk.job(first)["notice"]["action"] == "end" and "gang" in clerk.job(first + 1)["reason_pending"]
    clerk.report(first, 143, heeded="end")
    assert {clerk.take(), clerk.take()} == members
    clerk.report(first + 1, 0)  # it is needed again all the same
    clerk.report(first, 1)
    assert {clerk.take(), clerk.take()} == members
    clerk.report(first, 1)
    clerk.report(first + 1, 143, heeded="end")
    other = clerk.job(first + 1)
    assert (other["state"], other["attempt"]) == ("cancelled", 3)
    assert other["note"] == f"job {first} of its gang failed with exit code 1"


def test_a_member_that_is_done_comes_back_when_its_gang_hibernates(clerk):
    system = {"preemptible-after": 0, "sched": gang("train", 2)["sched"] | {"preempt": "hibernate"}}
    first = clerk.batch(array="0-1", system=system, end_together=True)
    members = {clerk.take(), clerk.take()}
    clerk.report(first, 0)
    urgent = clerk("submit", jobspec=make_jobspec(cores=2), priority=30)["id"]
    until(lambda: "notice" in clerk.job(first + 1))
    clerk.report(first + 1, 0, heeded="hibernate")
    clerk("release", id=clerk("wait", id=urgent)["id"])
    assert {clerk.take(), clerk.take()} == members


def test_without_a_launcher_work_gives_its_resources_back_and_others_cannot_read_it(tmp_path):
    keys = Commands(tmp_path)
    for name in "server", "guest":
        keys("keygen", tmp_path / name)
    endpoint = f"ipc://{tmp_path}/link"
    listen = [
        "--listen",
        endpoint,
        "--key",
        tmp_path / "server.key_secret",
        f"--allow=1001={tmp_path}/guest.key",
    ]
    with Daemon(tmp_path, "serve", *listen, cluster=ONE_HOST, config="manager.reattach = 0.2") as daemon:
        clerk = Clerk(daemon)
        job = clerk.batch()
        until(lambda: "launcher is not running" in clerk.job(job).get("reason_pending", ""))
        assert clerk("resources")["busy"] == ""
        clerk("launcher_poll")
        clerk.take()
        with Client(endpoint, key=tmp_path / "guest.key_secret", server_key=tmp_path / "server.key") as guest:
            assert guest.call(TAKE, Take("here", clerk.held[job])).id is None
            guest.call(REPORT, Report("here", clerk.held[job]))
            assert "hunter2" not in repr(guest.jobs()) and guest.job(job).state == "running"
            clerk.report(job, 1)
            with pytest.raises(ApiError, match="to retry"):
                guest.retry(job)
        clerk.wire.close()
    for path in daemon.state.rglob("*"):
        assert not path.is_file() or b"hunter2" not in path.read_bytes() or not path.stat().st_mode & 0o077

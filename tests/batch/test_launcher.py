"""Batch work with the real launcher, its keepers and their commands."""

import asyncio
import os
import pty
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from fluxsched.api.client.launchers import Post, try_lock
from fluxsched.api.schema.batch_messages import UNHOLD_MANY, JobSet
from fluxsched.client import Unreachable, make_jobspec
from fluxsched.importers.job_environment import cpus_of_cores
from fluxsched.launcher.keeper import client_for
from fluxsched.runner.processes import read_process
from tests.daemon.running import command, until
from tests.runner.conftest import COUNTER, state_of

UNTIL_GO = "echo $$ $PPID >> pids; until [ -e go ]; do sleep 0.01; done"
TRAINER = """
import os, signal, time
def save(*_):
    time.sleep(0.05)
    print("saving", flush=True)
    open("checkpoint", "a").write(".")
    raise SystemExit
signal.signal(signal.SIGUSR1, save)
open("ready", "w")
if "FLUXSCHED_RESUMING" not in os.environ:
    time.sleep(60)
"""


def pids(lab):
    return list(map(int, until(lambda: lab.read("pids").endswith("\n") and lab.read("pids")).split()))


def test_a_task_has_its_submitters_folder_environment_and_umask_and_its_own_resources(lab, monkeypatch):
    monkeypatch.setenv("ODD", os.fsdecode(b"caf\xe9\n'"))
    script = (
        'printf %s "$ODD$1" > odd; echo $FLUXSCHED_ARRAY_INDEX $CUDA_VISIBLE_DEVICES $(umask); echo err >&2'
    )
    script += "; grep Cpus_allowed: /proc/self/status > cpus"
    before = os.umask(0o027)
    job = int(lab.cli("batch -g1 --array 7 sh -c", script, "sh", os.fsdecode(b"\xff")))
    os.umask(before)
    assert lab.cli(f"logs -f {job}") == "7 0 0027\nerr\n"
    assert (lab.folder / "odd").read_bytes() == b"caf\xe9\n'\xff"
    assert int(lab.read("cpus").split()[1].replace(",", ""), 16) == sum(
        1 << cpu for cpu in cpus_of_cores([0])
    )


def test_failures_are_told_apart_and_each_attempt_has_a_log(lab):
    flaky = int(lab.cli("batch --retries 1 sh -c", "echo try $FLUXSCHED_ATTEMPT; exit 3"))
    (killed,), (missing,) = lab.batch("kill -SEGV $$"), lab.client.batch(["./nothing"])
    (homeless,) = lab.client.batch(["true"], cwd=lab.folder / "gone")
    said = lab.cli.result(f"wait {flaky}-{homeless}")
    assert said.exit_code == 1 and f"job {flaky} failed: exit code 3; see {lab.folder}" in said.stderr
    assert lab.cli(f"logs {flaky} --attempt 1") + lab.cli(f"logs {flaky}") == "try 1\ntry 2\n"
    ends = {job["id"]: (job["exit_code"], job.get("signal")) for job in lab.cli.json("jobs --failed")["jobs"]}
    assert ends == {flaky: (3, None), killed: (139, 11), missing: (127, None), homeless: (125, None)}
    table = lab.cli("jobs --failed")
    assert all(words in table for words in ("failed", "killed by SIGSEGV", "cannot run", "is gone"))
    assert "cannot run 'nothing'" in lab.cli.refusal(1, "batch nothing")


def test_a_job_outlives_its_launcher_and_the_daemon_and_its_result_is_kept(lab):
    (job,) = lab.batch(f"{UNTIL_GO}; exit 7")
    shell, keeper = pids(lab)
    for pid in read_process(first := lab.launcher()).parent, first:
        os.kill(pid, signal.SIGKILL)
    until(lambda: lab.launcher() not in (None, first))  # the keeper starts another
    lab.daemon.kill()
    (lab.folder / "go").touch()
    until(lambda: state_of(keeper) in ("gone", "Z"))
    lab.daemon.start()
    lab.finish(job)
    assert (lab.client.job(job).exit_code, pids(lab)) == (7, [shell, keeper])


def test_a_killed_keepers_command_is_gone_before_it_is_retried(lab):
    script = f"if [ -e pids ]; then cat /proc/$(cut -d' ' -f1 pids)/stat; exit 0; fi; setsid sh -c '{UNTIL_GO}' & echo $PPID > keeper; wait"  # noqa: E501
    (job,) = lab.batch(script, retries=1)
    pids(lab)
    os.kill(int(until(lambda: lab.read("keeper"))), signal.SIGKILL)
    assert lab.finish(job).succeeded == 1
    assert [each.cause for each in lab.client.job(job).attempts] == ["lost"]
    assert "No such file" in (seen := lab.cli(f"logs {job}")) or ") Z " in seen


def test_a_pipeline_hibernates_for_a_higher_priority_and_its_dependent_waits(lab):
    (lab.folder / "train.py").write_text(TRAINER)
    pipeline = f"{shlex.quote(sys.executable)} -S train.py 2>&1 | cat | tee -a out; touch next_step"
    (job,) = lab.batch(pipeline, gpus=2, system={"preemptible-after": 0, "sched": {"preempt": "hibernate"}})
    (after,) = lab.batch("true", after_ok=job)
    until((lab.folder / "ready").exists)
    urgent = lab.client.wait(lab.client.submit(make_jobspec(gpus=2), priority=30), 30).id
    assert (lab.read("checkpoint"), lab.read("out")) == (".", "saving\n")
    assert not (lab.folder / "next_step").exists() and lab.client.job(after).state == "pending"
    lab.client.release(urgent)
    assert lab.finish([job, after]).succeeded == 2 and lab.client.job(job).attempts[0].cause == "hibernate"


def test_a_gang_hibernates_at_its_time_limit_and_starts_again_whole(lab):
    script = """echo $RANK/$WORLD_SIZE $MASTER_ADDR $MASTER_PORT >> $FLUXSCHED_ATTEMPT
    trap 'exit 0' USR1; [ $FLUXSCHED_RESUMING ] || { sleep 60 & wait; }"""
    ids = lab.cli("batch --gang 2 -t 2s --hibernate-at-limit 1 sh -c", script)
    lab.cli("wait", ids)
    for attempt in "12":
        ranks, addresses, ports = zip(*map(str.split, sorted(lab.read(attempt).splitlines())), strict=True)
        assert (ranks, addresses, len(set(ports))) == (("0/2", "1/2"), ("127.0.0.1",) * 2, 1)


def test_a_job_is_paused_and_goes_on_and_its_gang_can_be_cancelled(lab):
    job = int(lab.cli("batch -c2 --preempt pause -S sched.gang.name=g -S sched.gang.min=1 sh -c", COUNTER))
    (shell,) = pids(lab)
    urgent = lab.client.wait(lab.client.submit(make_jobspec(cores=2), priority=30), 30).id
    assert (lab.client.job(job).state, state_of(shell) in "TD") == ("paused", True)
    lab.client.release(urgent)
    until(lambda: lab.client.job(job).state == "running")
    lab.cli("cancel --gang g")
    assert lab.finish(job).failed == 1 and not Path(f"/proc/{shell}").exists()


def test_the_unit_runs_this_launcher(lab):
    (line,) = (
        each for each in lab.cli("launcher --print-unit").splitlines() if each.startswith("ExecStart=")
    )
    words = shlex.split(line.removeprefix("ExecStart="))
    assert words[:4] == [sys.executable, "-m", "fluxsched", "launcher"]
    assert words[4:] == [f"--state-dir={lab.daemon.state}", "--host=here", f"--owner={os.getuid()}"]


def test_a_launcher_takes_no_work_from_a_daemon_of_another_user(lab):
    stranger = client_for(Post(str(lab.daemon.state), "here", owner=os.getuid() + 1))
    with pytest.raises(Unreachable, match=f"user {os.getuid()} listens"):
        asyncio.run(stranger.resources())


def test_wait_draws_a_bar_on_a_terminal_and_logs_follows_a_retry(lab):
    ids = lab.batch(
        "echo try $FLUXSCHED_ATTEMPT; [ $FLUXSCHED_ATTEMPT = 2 ]", array="1-3", retries=1, hold=True
    )
    master, slave = pty.openpty()
    words = command("wait", "--state-dir", lab.daemon.state, *ids)
    with subprocess.Popen(words, stderr=slave, env=os.environ | {"TERM": "xterm"}) as waiting:
        os.close(slave)
        drawn = b""
        while b"3 waiting" not in drawn:
            drawn += os.read(master, 4096)
        threading.Timer(0.3, lab.client.call, (UNHOLD_MANY, JobSet(array=ids[0]))).start()
        assert lab.cli(f"logs -f {ids[0]}").endswith("try 2\n")
        with suppress(OSError):  # at its end
            while more := os.read(master, 4096):
                drawn += more
    os.close(master)
    assert waiting.returncode == 0 and b"3/3" in drawn


def test_a_launcher_with_nothing_to_do_leaves_with_its_daemon_and_comes_back_for_work(lab):
    ids = lab.batch(UNTIL_GO)
    pids(lab)
    first = lab.launcher()
    until(lambda: state_of(first) == "S")  # it listens
    (lab.folder / "go").touch()
    lab.finish(ids)
    lab.daemon.kill()
    until(lambda: state_of(first) in ("gone", "Z") and state_of(pids(lab)[1]) in ("gone", "Z"))
    with open(*lab.daemon.state.glob("launchers/*/lock")) as lock:
        assert try_lock(lock.fileno()), "its idle keeper has started another"
    lab.daemon.start()
    assert lab.finish(lab.batch("true")).succeeded == 1

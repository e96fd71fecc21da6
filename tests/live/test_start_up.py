"""`fluxsched flux-setup` and the task that it writes."""

import os
import shlex
import signal
import subprocess

import pytest

from tests.daemon.running import command, until
from tests.live.instance import Instance, clean_environment, is_alive, needs_flux

# Each instance notes its daemon's pid and policy.
REPORT = """#!/bin/sh
flux run -n1 true
state=${FLUXSCHED_STATE_DIR:-$(flux getattr rundir)/fluxsched}
echo $(cat "$state/lock") $(flux dmesg | grep -o '"policy": "[a-z]*"') >> reports
"""


def attempt_setup(*arguments, **environment):
    return subprocess.run(
        command("flux-setup", *arguments),
        env=clean_environment() | environment,
        capture_output=True,
        text=True,
    )


def exports(*arguments, **environment):
    """The variables, as a shell would read them."""
    done = attempt_setup(*arguments, **environment)
    assert done.returncode == 0, done.stderr
    words = shlex.split(done.stdout)
    assert words[::2] == ["export", "export"]
    return dict(word.split("=", 1) for word in words[1::2])


def test_the_exports_keep_other_folders_and_only_one_of_ours(tmp_path):
    first = exports(XDG_DATA_HOME=str(tmp_path), FLUX_MODPROBE_PATH_APPEND="/site")
    assert first == {
        "FLUX_SCHED_MODULE": "none",
        "FLUX_MODPROBE_PATH_APPEND": f"/site:{tmp_path}/fluxsched/modprobe",
    }
    odd = tmp_path / "it's $HOME é"
    assert exports(odd, **first)["FLUX_MODPROBE_PATH_APPEND"] == f"/site:{odd}"
    compile((odd / "rc1.d/fluxsched.py").read_bytes(), "the task", "exec")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["a:b"], "colon"), (["file/x"], "cannot write"), (["x", "--config", "file"], "unknown key")],
)
def test_bad_arguments_are_one_line_and_write_nothing(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("polcy = 1")
    done = attempt_setup(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and words in done.stderr
    assert os.listdir(tmp_path) == ["file"]


@needs_flux
def test_an_instance_and_those_in_it_come_up_with_a_daemon_each_and_leave_none(tmp_path):
    config, state = tmp_path / "config.toml", tmp_path / "state"
    config.write_text('scheduler.policy = "sjbf"')
    with Instance(
        environment=exports(tmp_path / "a folder", "--config", config, "--state-dir", state)
    ) as flux:
        (flux.folder / "report").write_text(REPORT)
        flux.environment["FLUXSCHED_STATE_DIR"] = str(state)
        assert flux.attempt(["sh", "report"]).returncode == 0
        batch = flux("batch -n1 report")
        flux("alloc -n1 --env=-FLUX_SCHED_MODULE sh report")
        flux.event(batch, "clean")
        reports = [line.split() for line in (flux.folder / "reports").read_text().splitlines()]
        assert len({pid for pid, *_ in reports}) == 3 and {policy for *_, policy in reports} == {'"sjbf"'}
        assert [is_alive(pid) for pid, *_ in reports] == [True, False, False]
        assert flux.shut_down() == 0 and not flux.log
        assert not is_alive(reports[0][0])


@needs_flux
def test_jobs_do_not_inherit_the_variable_that_would_leave_them_without_a_scheduler(tmp_path):
    script = "flux alloc -n1 --env=-FLUX_MODPROBE_PATH_APPEND flux run echo scheduled"
    environment = clean_environment() | exports(tmp_path)
    done = subprocess.run(
        ["flux", "start", *script.split()],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.stdout.strip() == "scheduled", done.stderr


def test_a_system_instance_gets_a_drop_in_and_a_state_directory_that_outlives_it(tmp_path):
    done = attempt_setup("--system", tmp_path / "100% ours")
    assert done.stdout.splitlines() == [
        "[Service]",
        "Environment=FLUX_SCHED_MODULE=none",
        f'Environment="FLUX_MODPROBE_PATH_APPEND={tmp_path}/100%% ours"',
    ]
    assert "/var/lib/flux/fluxsched" in (tmp_path / "100% ours/rc1.d/fluxsched.py").read_text()


@needs_flux
def test_a_killed_daemon_comes_back_but_dies_with_a_broker_that_is_killed(tmp_path):
    with Instance(environment=exports(tmp_path, "--policy", "fcfs")) as flux:

        def daemon(starts):
            until(lambda: flux("dmesg").count('"policy": "fcfs"') == starts)
            return int((flux.state / "lock").read_text())

        os.kill(daemon(1), signal.SIGKILL)
        daemon(2)
        flux("sproc kill 9 fluxsched")
        pid = daemon(3)
        flux.run("-n1")
        os.kill(int(flux("getattr broker.pid")), signal.SIGKILL)
        until(lambda: not is_alive(pid))


@needs_flux
def test_an_instance_whose_daemon_cannot_start_fails_and_says_why(tmp_path):
    config = tmp_path / "config.toml"
    config.touch()
    environment = clean_environment() | exports(tmp_path, "--config", config)
    config.write_text('scheduler.policy = "esay"')
    done = subprocess.run(
        ["flux", "start", "true"], env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=90
    )
    assert done.returncode and b"did you mean easy" in done.stderr

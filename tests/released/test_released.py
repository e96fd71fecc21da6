"""What users stored with a release still opens, and means what it meant. `write.py` made the data."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from fluxsched.client import make_jobspec
from fluxsched.daemon.config import load_config
from fluxsched.journal.reading import read_segments
from fluxsched.journal.verify import verify
from tests.cli.conftest import Commands
from tests.daemon.running import Daemon, until
from tests.live.instance import Instance, needs_flux

RELEASE = Path(__file__).parent / "f20b54b"
ANSWERS = json.loads((RELEASE / "answers.json").read_text())
JOBS = {job["name"]: job["id"] for job in ANSWERS["jobs --all"]["jobs"]}
MOVES_WITH_TIME = {"t_estimate", "reason_pending", "core_hours", "gpu_hours", "share"}


def as_much_as(released, now):
    """A later release may say more."""
    if isinstance(released, dict) and isinstance(now, dict):
        return {
            key: value if key in MOVES_WITH_TIME else as_much_as(value, now.get(key))
            for key, value in released.items()
        }
    if isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        return [as_much_as(*pair) for pair in zip(released, now, strict=True)]
    return now


@pytest.fixture
def upgraded(tmp_path):
    config, cluster = ((RELEASE / name).read_text() for name in ("config.toml", "cluster.toml"))
    daemon = Daemon(tmp_path, config=config, cluster=cluster)
    shutil.copytree(RELEASE / "state", daemon.state)
    with daemon:
        yield daemon


def test_the_state_gives_the_same_answers_and_its_jobs_go_on(upgraded):
    cli = Commands(upgraded.state)

    def states(*names):
        return [client.job(JOBS[name]).state for name in names]

    with upgraded.client() as client:
        for _ in range(2):  # the second start reads what the first has migrated
            until(lambda: all(client.job(JOBS[name]).reason_pending for name in ("heavy", "light", "capped")))
            for line in "jobs --all", "resources", "reserve list", "gangs", "usage":
                assert as_much_as(ANSWERS[line], cli.json(line)) == ANSWERS[line], line
            before, now = ANSWERS["usage"]["users"][-1], client.usage()[-1]
            assert now.core_hours == pytest.approx(before["core_hours"]) and now.user == 1002
            upgraded.restart()

        assert client.submit(make_jobspec(), key="once") == JOBS["needs memory"]
        client.release(JOBS["blocker"])
        until(lambda: "running" in states("light", "heavy"))
        assert states("light", "heavy") == ["running", "pending"], "fair share knows the stored usage"
        assert states("capped", "needs memory", "lender") == ["pending", "pending", "paused"]
        for name in "memory", "borrower":
            client.release(JOBS[name])
        client.release(next(job.id for job in client.jobs(user=1001) if job.gpus == 4 and job.R))
        until(lambda: states("capped", "needs memory", "lender") == ["running", "running", "resuming"])
    assert [entry for entry in upgraded.logged("") if entry["level"] == "error"] == []


def test_the_journal_verifies_and_replays(tmp_path):
    (verdict,) = map(verify, read_segments(RELEASE / "state/journal"))
    assert (verdict.difference, verdict.torn) == (None, False) and verdict.decisions > 10
    assert Commands(tmp_path).json("replay --policy easy", RELEASE / "state")["jobs"] == ANSWERS["replay"]


def test_the_configuration_keeps_its_values():
    config = load_config(RELEASE / "config.toml")
    scheduler = config.scheduler
    assert (scheduler.policy, scheduler.plan_depth, scheduler.overdue_grace) == ("sjbf", 200, 120)
    assert (config.manager.grace, config.manager.caps.gpus, config.metrics.enabled) == (5, 4, False)


@needs_flux
def test_the_start_up_task_brings_an_instance_up(tmp_path):
    (tmp_path / "config.toml").write_text("scheduler.plan_depth = 7")
    task = (RELEASE / "rc1_task.txt").read_text()
    here = {
        "/opt/fluxsched/bin/python": sys.executable,
        "/etc/fluxsched": tmp_path,
        "/var/lib/fluxsched": tmp_path / "state",
    }
    for written, path in here.items():
        task = task.replace(written, str(path))
    (tmp_path / "rc1.d").mkdir()
    (tmp_path / "rc1.d/fluxsched.py").write_text(task)
    environment = {"FLUX_SCHED_MODULE": "none", "FLUX_MODPROBE_PATH_APPEND": str(tmp_path)}
    with Instance(environment=environment) as flux:
        assert flux("run echo scheduled") == "scheduled"
        until((tmp_path / "state/socket").exists)
        assert "policy sjbf" in Commands(tmp_path / "state")("top --once")

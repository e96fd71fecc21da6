"""`replay --config`, and shares and counts."""

import pytest

HOUR = 3600
TEAMS = """
[teams.vision]
users = ["alice", "nobody-here"]
quota = { gpus = 6 }
[teams.speech]
users = ["bob"]
quota = { gpus = 2 }
"""


@pytest.fixture
def files(tmp_path):
    def write(trace, nodes="cores = 8\ngpus = 8", config=""):
        for name, text in (
            ("trace", trace),
            ("c.toml", f'[[nodes]]\nhosts = "a"\n{nodes}'),
            ("config", config),
        ):
            (tmp_path / name).write_text(text)
        return tmp_path / "trace", "--resources", tmp_path / "c.toml", "--config", tmp_path / "config"

    return write


def starts(rows):
    return [row["start"] for row in rows.values()]


def test_each_team_has_its_waits_and_gpu_hours(replay, cli, files):
    trace = (
        "submit,run,gpus,user,account\n0,3600,2,bob,\n0,1800,2,alice,other\n0,900,4,bob,vision\n0,60,1,eve,\n"
    )
    figures, rows = replay(*files(trace, config=TEAMS))
    assert [row["team"] for row in rows.values()] == ["speech", "vision", "vision", ""]
    teams = figures["teams"]
    assert (teams["speech"]["gpu_hours"], teams["vision"]["gpu_hours"], teams["vision"]["jobs"]) == (2, 2, 2)
    assert teams[""]["mean_wait"] == 900 and "nobody-here" in figures["notes"][-1]
    assert "(none)" in cli(*files(trace, config=TEAMS)).stdout


def test_a_bad_configuration_is_refused_by_its_key(cli, files):
    done = cli(*files("submit,run,gpus\n0,1,1\n", config='[teams.a]\nparent = "b"\n'))
    assert done.exit_code and "teams.a.parent" in done.stderr


def test_the_configurations_policy_is_the_default(replay, files):
    arguments = files("submit,run,gpus\n0,1,1\n", config='[scheduler]\npolicy = "sjbf"\n')
    assert (replay(*arguments)[0]["policy"], replay(*arguments, "--policy", "fcfs")[0]["policy"]) == (
        "sjbf",
        "fcfs",
    )


def test_a_cancelled_job_starts_over_with_requeue(replay, files):
    trace = f"submit,run,gpus,priority\n0,{3 * HOUR},8,1\n{HOUR},{HOUR},8,9\n"
    figures, rows = replay(*files(trace), "--preempt", "cancel", "--requeue")
    assert (rows["1"]["end"], rows["1"]["finished"], figures["max_wait"]) == (5 * HOUR, 1, HOUR)
    assert (figures["lost_gpu_hours"], figures["preempted"]) == (8, 1)

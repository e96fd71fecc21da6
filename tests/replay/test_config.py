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
    arguments = files(trace, "cores = 8\ngpus = 9", TEAMS)
    figures, rows = replay(*arguments)
    assert [row["team"] for row in rows.values()] == ["speech", "vision", "vision", ""]
    teams = figures["teams"]
    assert (teams["speech"]["gpu_hours"], teams["vision"]["gpu_hours"], teams["vision"]["jobs"]) == (2, 2, 2)
    assert teams[""]["jobs"] == 1 and "nobody-here" in figures["notes"][-1]
    assert "(none)" in cli(*arguments).stdout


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


SACCT = "JobID|Submit|Elapsed|AllocTRES\n"


@pytest.mark.parametrize(("tres", "flags"), [("gres/shard=2", ("--gpu-parts", 8)), ("gres/mps=25", ())])
def test_slurms_shards_and_mps_are_shares_of_a_gpu(replay, files, tres, flags):
    dump = SACCT + "".join(f"{job}|5|01:00:00|cpu=1,node=1,{tres}\n" for job in range(1, 6))
    figures, rows = replay(*files(dump, "cores = 8\ngpus = 1"), *flags)
    assert starts(rows) == [5, 5, 5, 5, HOUR + 5] and rows["1"]["gpu_share"] == 0.25
    assert (figures["gpu_hours"], figures["gpu_utilization"]) == (1.25, 0.625)


def test_slurms_licences_and_generic_resources_are_counts(replay, files):
    sizes = ["license/solver@db=2", "license/solver@db=1", "gres/fpga=1", "gres/fpga:big=1", "gres/tape=1"]
    dump = SACCT + "".join(f"{job}|5|01:00|cpu=1,node=1,{tres}\n" for job, tres in enumerate(sizes, 1))
    figures, rows = replay(*files(dump, "cores = 8\ncounts = { fpga = 1 }", "[counts]\nsolver = 2"))
    assert starts(rows) == [5, 65, 5, 65, 5]
    assert [note for note in figures["notes"] if "no count" in note and "tape" not in note] == []
    assert any("gres/tape" in note for note in figures["notes"])


def test_json_lines_take_shares_and_counts(replay, files):
    lines = '{"submit": 0, "run": 10, "gpus": 1, "sched": {"gpu_share": 0.3, "counts": {"solver": 1}}}\n' * 3
    arguments = files(lines, "cores = 8\ngpus = 1\n[counts]\nsolver = 2")
    assert starts(replay(*arguments)[1]) == [0, 0, 10]


def test_alibabas_lists_of_pods_and_nodes(replay, tmp_path):
    nodes = "sn,cpu_milli,memory_mib,gpu,model\nnode-01,4000,8192,1,T4\n"
    nodes += "node-02,1000,8192,1,V100M16\nTotal,5000,,2,\n"
    pods = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time\n"
    pods += "a,500,1024,1,460,V100M16|A10,0,100,0\nb,500,1024,1,460,V100M16,0,100,0\n"
    pods += "c,500,1024,1,460,V100M16,1,101,1\nd,2000,8000,0,0,,2,52,2\n"
    pods += "e,1000,1024,1,1000,T4,3,13,3\nf,1,1,0,0,,4,9,\n"
    (tmp_path / "nodes.csv").write_text(nodes)
    (tmp_path / "pods.csv").write_text(pods)
    figures, rows = replay(tmp_path / "pods.csv", "--resources", tmp_path / "nodes.csv")
    assert {name: row["start"] for name, row in rows.items()} == {"a": 0, "b": 0, "c": 100, "d": 2, "e": 52}
    assert figures["machine"] == {"nodes": 2, "cores": 5, "gpus": 2} and figures["skipped"] == 1
    assert figures["core_hours"] * HOUR == pytest.approx(150 + 100 + 10)


def test_a_larger_quota_shortens_a_teams_wait_and_preemptible_jobs_borrow(replay, files):
    trace = "submit,run,gpus,user\n" + f"0,{HOUR},2,bob\n" * 3 + f"600,{HOUR},6,alice\n"
    assert starts(replay(*files(trace, config=TEAMS))[1]) == [0, HOUR, 2 * HOUR, 600]
    more = files(trace, "cores = 16\ngpus = 10", TEAMS.replace("gpus = 2", "gpus = 4"))
    assert replay(*more)[0]["teams"]["speech"]["max_wait"] == HOUR
    figures, rows = replay(*files(trace, config=TEAMS), "--preempt", "cancel", "--requeue")
    assert starts(rows) == [0, 0, 0, 600] and all(row["finished"] for row in rows.values())
    assert (figures["teams"]["speech"]["preempted"], figures["teams"]["vision"]["max_wait"]) == (2, 0)


def test_fair_share_lets_a_second_user_pass_a_burst(replay, files):
    trace = "submit,run,gpus,user\n" + "0,100,8,ann\n" * 5 + "1,100,8,bob\n"
    assert starts(replay(*files(trace))[1])[-1] == 500
    assert starts(replay(*files(trace, config="[manager]\nfair_share = true"))[1])[-1] == 100

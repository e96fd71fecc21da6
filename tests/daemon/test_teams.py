"""Teams in a real daemon: its configuration, reloads, commands, metrics and restarts."""

import csv
import json
import signal
import time
from urllib.request import urlopen

import pytest
from click.testing import CliRunner

from fluxsched.cli.main import main
from fluxsched.client import ApiError, make_jobspec
from fluxsched.daemon.config import load_config
from fluxsched.formats.errors import FormatError
from tests.daemon.running import Daemon, until

TEAMS = """
[manager]
grace = 0
[teams.vision]
users = [1001]
quota = { gpus = 4 }
[teams."=speech"]
quota = { gpus = 4 }
"""


def settings_of(tmp_path, text):
    (path := tmp_path / "config.toml").write_text(text)
    return load_config(path).scheduler.accounts


def test_the_tables_become_the_cores_settings(tmp_path):
    found = settings_of(
        tmp_path,
        """
        manager = { caps = { gpus = 4, nodes = 1 }, user_caps.7 = { gpus = 8 }, fair_share = true }
        [teams.lab]
        users = ["root", 7]
        quota = { cores = 0.5, memory = "2G", gpu_models.h100 = 2, counts.solver = 3 }
        limit = { nodes = 9 }
        weight = 2
        """,
    )
    (lab,) = found.teams
    assert dict(lab.quota) == {"cores": 500, "memory": 2048, "gpu_models.h100": 2000, "counts.solver": 3}
    assert (lab.users, lab.limit, lab.weight, found.fair_share) == ((0, 7), (("nodes", 9),), 2, True)
    assert dict(dict(found.user_caps)[7]) == {"nodes": 1, "gpus": 8000}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('teams = { a.parent = "b", b.parent = "c", c.parent = "b" }', "cycle: b -> c -> b"),
        ('teams.a.parent = "a"', "cycle: a -> a"),
        (
            'teams = { science = {}, a.parent = "sceince" }',
            r"teams\.a\.parent.*'sceince'; did you mean science",
        ),
        ("teams.a.quota.gpu = 1", r"teams\.a\.quota\.gpu.*did you mean teams\.a\.quota\.gpus"),
        ("teams.a.quota.gpus = -1", r"teams\.a\.quota\.gpus"),
        ("teams.a.quota.gpus = nan", r"teams\.a\.quota\.gpus"),
        ("teams.a.quota.counts.solver = 1.5", r"teams\.a\.quota\.counts"),
        ('teams.a.quota.memory = "lots"', r"teams\.a\.quota\.memory"),
        ("teams.a = { quota.gpus = 4, limit.gpus = 2 }", r"limit\.gpus is below"),
        ("teams.a.weight = 0", r"teams\.a\.weight"),
        ('teams.a.users = ["no such user"]', r"teams\.a\.users.*'no such user'"),
        ('teams."" = {}', "no name for a team"),
        ("\n".join(f'teams.t{n}.parent = "t{n + 1}"' for n in range(20)) + "\nteams.t20 = {}", "16 deep"),
    ],
)
def test_a_bad_table_is_refused_by_name(tmp_path, text, cause):
    with pytest.raises(FormatError, match=cause):
        settings_of(tmp_path, text)


def run(daemon, *words):
    done = CliRunner().invoke(main, [*words, "--state-dir", str(daemon.state)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def job(team, gpus=2, preemptible=False):
    spec = make_jobspec(gpus=gpus, duration=3600)
    spec["attributes"]["system"] |= {"sched": {"team": team}} | (
        {"preemptible-after": 0} if preemptible else {}
    )
    return spec


def reload(daemon, text, event):
    before = len(daemon.logged(event))
    daemon.config.write_text(text)
    daemon.process.send_signal(signal.SIGHUP)
    return until(lambda: daemon.logged(event)[before:])[0]


def test_a_quota_is_lent_shown_changed_and_taken_back_and_its_usage_outlasts_a_crash(tmp_path):
    with Daemon(tmp_path, config=TEAMS) as daemon:
        with daemon.client() as client:
            lent = [client.wait(client.submit(job("vision", preemptible=True))).id for _ in range(4)]
            with pytest.raises(ApiError, match="no team 'typo'"):
                client.submit(job("typo"))
            assert run(daemon, "teams").split("\n")[1].split() == [
                "vision",
                "gpus",
                "4",
                "8",
                "4",
                "1",
                "4",
                "0",
            ]
            assert "BORROWED" in run(daemon, "top", "--once")
            address = until(lambda: daemon.logged("metrics"))[0]["url"]
            assert (
                'fluxsched_team_borrowed{resource="gpus",team="vision"} 4.0'
                in urlopen(address).read().decode()
            )

            unknown = TEAMS.replace("gpus = 4", "counts.solver = 1", 1)
            assert "'solver'" in reload(daemon, unknown, "not reloaded")["why"]
            assert "add up to 12 GPUs" in reload(daemon, TEAMS.replace("4", "8", 1), "check the teams")["why"]
            owner = client.submit(job("=speech"))
            until(lambda: client.job(owner).reason_pending)
            assert all(client.job(each).state == "running" and not client.job(each).note for each in lent)
            reload(daemon, TEAMS, "reloaded the")
            assert client.wait(owner).state == "running"
            assert sorted(client.job(each).state for each in lent) == ["cancelled"] + ["running"] * 3
            before = client.usage()[0]
        daemon.restart()
        began = time.time()
        rows = {
            row["name"]: row for row in json.loads(run(daemon, "usage", "--by", "team", "--json"))["teams"]
        }
        assert {name: (row["jobs"], row["gpus"]) for name, row in rows.items()} == {
            "vision": (4, 6),
            "=speech": (1, 2),
        }
        assert sum(row["gpu_hours"] for row in rows.values()) > before.gpu_hours > 0
        late = json.loads(run(daemon, "usage", "--since", f"{began:.3f}", "--json"))["users"][0]
        assert late["jobs"] == 0 and 0 < late["gpu_hours"] * 3600 <= 8 * (time.time() - began + 0.001)
        table = list(csv.reader(run(daemon, "usage", "--by", "team", "--since", "1d", "--csv").splitlines()))
        assert [row[0] for row in table] == ["team", "vision", "'=speech"]


def test_a_manager_that_runs_alone_keeps_usage(tmp_path):
    arguments = ("manager", f"ipc://{tmp_path}/link")
    with Daemon(tmp_path, *arguments) as daemon:
        scheduler = Daemon(tmp_path / "scheduler", "serve", "--connect", arguments[-1], cluster=None)
        with scheduler, daemon.client() as client:
            client.wait(client.submit(make_jobspec(gpus=2)))
            (used,) = client.usage()
            assert (used.jobs, used.gpus) == (1, 2) and used.gpu_hours > 0

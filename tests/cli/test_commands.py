import os
import subprocess
import sys
from pathlib import Path

from click.shell_completion import BashComplete

from fluxsched.cli.main import main
from tests.cli.conftest import Commands
from tests.daemon.running import Daemon, command, until


def rows(text):
    return [line.split() for line in text.splitlines()[1:]]


def states(cli, flags=""):
    return {job["id"]: job["state"] for job in cli.json(f"jobs {flags}")["jobs"]}


def test_a_jobs_life(cli, monkeypatch):
    first, held = cli.submit("-N4 -t 1h --wait"), cli.submit("-c1 --hold")
    assert "it is held" in cli("jobs") and "it is held" in cli("why", held)
    assert "2h" in cli("extend", first, "1h")
    assert "cancel it instead" in cli.refusal(7, "release", held)
    cli("unhold", held)
    assert cli.json("hold", held)["jobs"][0]["held"]
    cli("unhold", held)
    assert cli("jobs -q --state pending") == f"{held}\n"
    assert rows(cli("usage"))[0][-3:] == ["4", "16", "8"]

    monkeypatch.setenv("FLUXSCHED_STATE_DIR", cli.environment["FLUXSCHED_STATE_DIR"])
    offered = BashComplete(main, {}, "fluxsched", "").get_completions(["cancel"], "")
    assert [item.value for item in offered] == ["1", "2"]

    assert "no job 99" in cli.refusal(4, "release 99 ƒ2")  # the second is released all the same
    until(lambda: states(cli) == {held: "running"})
    cli("cancel --all")
    assert states(cli, "--all") == {first: "done", held: "cancelled"}


def test_users_text_stays_text(cli):
    name = "[red]\x1b[2J\x9b\n\u202e"
    cli("submit -N4 --copies 2 --name", name, f"-Ssched.gang.name={name}x", "-Ssched.gang.min=3", "-n4")
    cli("drain 0", name)
    cli("reserve 1 -d 1h --name", "[red]")
    for line in ("jobs", "jobs --json", "gangs", "resources", "why 1", "plan", "reserve list", "top"):
        text = cli(line, color=True)
        assert "[red]" in text and all(each.isprintable() for each in text.split("\n")), line


def test_resources(cli):
    job = cli.submit("-c2 -g1 --requires host:n2 --wait")
    assert rows(cli("drain n[1-2] bad fan")) == [
        ["draining", "1", "2/4", "1/2", "bad", "fan", "2", "n2"],
        ["down", "1", "0/4", "0/2", "bad", "fan", "1", "n1"],
    ]
    cli("undrain 2")
    cli("shrink 3")
    assert [row[0] for row in rows(cli("resources"))] == ["idle", "busy", "down", "shrunk"]
    found = cli.json("resources")
    assert (found["up"], found["busy"]) == ("0,2", "2")
    assert cli("resources --tree n2").splitlines() == [
        "rack b",
        "└─ n2 (target 2, busy)  cores 0-3  GPUs 0-1  8 GiB  amd",
        "   ├─ socket 0  cores 0-1  GPUs 0",
        f"   │  └─ job {job}: cores 0-1  GPUs 0",
        "   ├─ socket 1  cores 2-3  GPUs 1",
        "   └─ xgmi: GPUs 0-1",
    ]
    assert "2 more nodes" in cli("resources --tree --limit 1")
    assert "n[0-3]" in cli.refusal(4, "drain n9")
    assert "UTF-8" in cli.refusal(1, "drain n0", os.fsdecode(b"l\xfcfter"))


def test_why_plan_and_reservations(cli):
    running, waiting = cli.submit("-N3 -t 1h --wait"), cli.submit("-N2 -t 1h")
    account = cli("why", waiting)
    for words in ("3 busy, 1 free", f"running job {running}", "start     in ", "with 1 node"):
        assert words in account
    bars = [row[-1] for row in rows(cli("plan"))[:2]]
    assert set(bars[0]) == {"#"} and bars[1].startswith("." * len(bars[0]) + "=")

    made = cli.json("reserve n0 --start +3h --end +1h --user 1001,1002")
    assert (round(made["end"] - made["start"]), made["users"]) == (3600, [1001, 1002])
    assert "r1" in cli.refusal(1, "reserve make n0 --start +3h -d 10m")
    assert rows(cli("reserve list"))[0][0] == "r1" and "RRR" in cli("plan")
    cli("reserve delete r1")
    cli.refusal(4, "reserve delete r1")
    assert "drain" in cli.refusal(2, "reserve n0 -d inf")
    assert cli.json("reserve list") == {"reservations": []}


def test_gangs(cli):
    flags = "-Ssched.gang.name=g -Ssched.gang.role=w -Ssched.gang.roles.w.min=2"
    cli.submit(flags)
    assert "assembling" in cli("gangs") and "times out in" in cli("gangs")
    assert cli("gang scale g 3 --role w") == "g has 3 w members; added 2, 3\n"
    until(lambda: "w 3/3" in cli("gangs"))
    assert "roles are" in cli.refusal(4, "gang scale g 2 --role x")
    assert cli.json("gang scale g 2 --role w")["removed"] == [3]


def test_jobs_that_a_hold_or_a_cap_keeps_back_are_seen_to_wait(tmp_path):
    with Daemon(tmp_path, config="[manager]\ncaps = { gpus = 2 }") as daemon:
        cli = Commands(daemon.state)
        cli("submit -g1 --wait")
        cli("submit -g1 --copies 2 -Ssched.gang.name=g -Ssched.gang.min=2")
        cli("submit --hold --copies 2")
        cli("cancel 5")
        for _ in range(2):
            assert cli("plan").count("held") == 1
            until(lambda: "cap" in cli("top --view queue"))
            queue = cli("top --view queue")
            assert "3 waiting" in queue and "it is held" in queue
            (gang,) = cli.json("gangs")["gangs"]
            assert gang["waiting"] == [2, 3]
            daemon.restart()
        cli("unhold 4")
        cli("release 1")
        until(lambda: cli("top").startswith("3 running, 0 paused, 0 waiting"))


def test_a_job_on_lent_cores_is_in_the_plan_and_is_why_the_lender_stays_paused(cli, daemon):
    with daemon.client() as client, client.allocate(nodes=4, cores=4, duration="1h") as lease:
        assert "not paused" in cli.refusal(7, "resume 1")
        assert "cancel it" in cli.refusal(7, "release 1")
        cli("pause 1")
        assert lease.next_event(20).kind == "pause"
        lease.confirm()
        cli("submit -t 2h --wait")
        running = cli.json("plan")["running"]
        assert [(each["id"], "end" in each) for each in running] == [(2, True), (1, False)]
        assert cli("resume 1") == "job 1 goes on once its cores are back\n"
        assert "back from job 2" in cli("why 1")


def test_jobs_that_are_cancelled_together_do_not_start_in_each_others_room(cli):
    cli("submit -N4 --copies 20")
    until(lambda: states(cli)[1] == "running")
    ended = cli.json("cancel", *range(1, 21))["jobs"]
    assert [job["id"] for job in ended if "t_start" in job] == [1] and len(ended) == 20


def test_the_state_directory_need_not_be_readable(cli, daemon, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.R_OK)  # as for any user but its owner
    cli("jobs --state-dir", daemon.state)


def test_a_manager_alone_says_where_the_schedulers_commands_go(tmp_path):
    with Daemon(tmp_path, "manager", f"ipc://{tmp_path}/link") as daemon:
        for line in ("why 1", "plan", "top"):
            assert "no scheduler is connected" in Commands(daemon.state).refusal(1, line)


def test_top_fits_a_large_machine_on_a_small_terminal(tmp_path):
    with Daemon(tmp_path, cluster='[[nodes]]\nhosts = "n[0-16383]"\ncores = 8\ngpus = 4\n') as daemon:
        cli = Commands(daemon.state)
        cli("submit -N9000 -t 1h --copies 30")
        cli("drain 16383")
        for columns, lines in ((80, 24), (30, 6)):
            cli.environment |= {"COLUMNS": str(columns), "LINES": str(lines)}
            for view, words in (
                ("overview", "x\n"),
                ("nodes", "n0"),
                ("queue", "WAITING"),
                ("plan", "pending"),
            ):
                screen = cli("top --view", view)
                assert screen.startswith("1 running, 0 paused, 29") and words in screen, screen
                assert 2 < screen.count("\n") < lines and max(map(len, screen.split("\n"))) <= columns


def test_a_remote_daemon(offline, tmp_path):
    for name in ("server", "user"):
        offline("keygen", tmp_path / name)
    keys = ["--key", tmp_path / "server.key_secret", "--allow", tmp_path / "user.key"]
    with Daemon(tmp_path, "serve", "--listen", "tcp://127.0.0.1:*", *keys) as daemon:
        endpoint = daemon.logged("listening for clients")[0]["endpoint"]
        assert "CURVE" in offline.refusal(1, "jobs --connect", endpoint)
        offline.environment |= {"FLUXSCHED_CONNECT": endpoint, "FLUXSCHED_KEY": f"{tmp_path}/user.key_secret"}
        job = offline.submit("-N1 --wait --server-key", tmp_path / "server.key")
        assert daemon.client().job(job).state == "running"


def test_help_imports_nothing_heavy():
    code = (
        "import sys, fluxsched.cli.main as m; m.main(['--help'], standalone_mode=False); print(*sys.modules)"
    )
    words = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "submit" in words and not {"rich", "yaml", "zmq", "matplotlib", "structlog"} & set(words)


def test_the_daemon_starts_without_loading_rich(tmp_path):
    serve = ["serve", "--flux", f"local://{tmp_path}/absent", "--state-dir", str(tmp_path)]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fluxsched", *serve], capture_output=True, text=True
    )
    assert "structlog.dev" in done.stderr and "rich.text" not in done.stderr


def test_the_completion_script_is_one_that_bash_takes(offline):
    script = offline("completion bash") + "complete -p fluxsched"
    assert "_fluxsched" in subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout


def test_file_names_are_completed_in_a_command_and_for_keys():
    for words in (["run", "-c1", "--", "python"], ["jobs", "--key"]):
        (item,) = BashComplete(main, {}, "fluxsched", "").get_completions(words, "tr")
        assert item.type == "file"


def test_output_to_a_full_disk_is_one_line():
    with open("/dev/full", "w") as full:
        done = subprocess.run(command("submit", "--dry-run"), stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "make room" in done.stderr


def test_the_demo(tmp_path):
    demo = Path(__file__).parents[2] / "docs/examples/demo.py"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, demo], capture_output=True, text=True, env=environment, timeout=100
    )
    assert done.returncode == 0, done.stderr
    for shown in (
        "4 running",
        "job 5 is pending: it waits for jobs 1-4 to succeed",
        "seed 4 trains on 0.25 of a GPU",
        "saved at step",
        "job 6 is pending",
        "finished 30 steps",
    ):
        assert shown in done.stdout
    assert not list(tmp_path.iterdir())

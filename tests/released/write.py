"""Writes the test data of a release. Run it as root, with that release installed: `python write.py FOLDER`.

FOLDER has the cluster file and the configuration. Nothing in the data ends before the year 2090.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

from fluxsched.cli.main import main
from fluxsched.client import Client, Job, Method, make_jobspec

USERS = 1001, 1002


def command(line):
    words = [sys.executable, "-P", "-m", "fluxsched", *line.split()]
    return subprocess.check_output(words)


def on(host, **system):
    return {"constraints": {"hostlist": [host]}, **system}


def fill(owner, heavy, light):
    def run(client, **wish):
        return client.wait(client.submit(make_jobspec(**wish)), 20).id

    owner.shrink("g7")
    owner.drain("g6", "bad fan")
    used = run(heavy, nodes=1, exclusive=True), run(light, cores=1)
    time.sleep(2)
    for job in used:
        owner.release(job)

    run(heavy, gpus=4, system=on("g0"))
    heavy.submit(make_jobspec(gpus=1, system=on("g0", job={"name": "capped"})))
    uneven = (
        "[slot{a}/[core;memory=60{unit:GB}];slot{b}/[core=2;memory=50{unit:GB}]]"  # R cannot give it back
    )
    command(f"submit --shape {uneven} --requires host:g[0-1] --name memory --wait")
    owner.submit(make_jobspec(memory="20G", system=on("g[0-1]", job={"name": "needs memory"})), key="once")

    gang = {"name": "train", "min": 2, "timeout": 0, "floor": {"cores": 12}}
    members = owner.submit_many([make_jobspec(cores=2, gpus=1, system=on("g2", sched={"gang": gang}))] * 2)
    owner.wait(members[0], 20)

    pausable = {"preemptible-after": 0, "sched": {"preempt": "pause"}, "job": {"name": "lender"}}
    lender = owner.submit(make_jobspec(cores=16, system=on("g3", **pausable)), priority=4)
    owner.call(Method("attach", dict, Job), {"id": lender})
    owner.wait(lender, 20)
    borrower = owner.submit(make_jobspec(cores=16, system=on("g3", job={"name": "borrower"})), priority=20)
    while owner.job(lender).state != "pausing":
        time.sleep(0.05)
    owner.call(Method("confirm", dict, Job), {"id": lender})
    owner.wait(borrower, 20)

    run(owner, nodes=1, exclusive=True, system=on("g4", job={"name": "blocker"}))
    for client, name in (heavy, "heavy"), (light, "light"):
        client.submit(make_jobspec(cores=16, duration=3600, system=on("g4", job={"name": name})))
    owner.submit(make_jobspec(duration=60), hold=True)

    command("reserve g5 --name repair --start 2090-01-05 --duration 4h")
    command("reserve g5 --name course --start 2090-02-05 --duration 2d --user 1002")


def write_state():
    for name in "server", *USERS:
        command(f"keygen {name}")
    allowed = " ".join(f"--allow {user}={user}.key" for user in USERS)
    line = f"serve --resources cluster.toml --config config.toml --listen ipc://link {allowed}"
    words = [sys.executable, "-P", "-m", "fluxsched", *line.split(), "--key", "server.key_secret"]
    with subprocess.Popen(words) as daemon:
        try:
            while not os.path.exists("state/socket"):
                time.sleep(0.05)
            users = [
                Client("ipc://link", key=f"{user}.key_secret", server_key="server.key") for user in USERS
            ]
            fill(Client("state"), *users)
            asked = "jobs --all", "resources", "reserve list", "gangs", "usage"
            answers = {line: json.loads(command(f"{line} --json")) for line in asked}
        finally:
            daemon.terminate()
    answers["replay"] = json.loads(command("replay state --policy easy --json"))["jobs"]
    Path("answers.json").write_text(json.dumps(answers) + "\n")
    for path in *Path().glob("*.key*"), Path("state/lock"), Path("link"):
        path.unlink(missing_ok=True)


def write_task():
    """With the paths of a site."""
    line = (
        "flux-setup modprobe --config /etc/fluxsched/config.toml --policy sjbf --state-dir /var/lib/fluxsched"
    )
    with (
        patch("sys.executable", "/opt/fluxsched/bin/python"),
        patch("fluxsched.daemon.instance.check_config"),
    ):
        main(line.split(), standalone_mode=False)
    Path("modprobe/rc1.d/fluxsched.py").rename("rc1_task.txt")  # a .py would be formatted and linted
    os.removedirs("modprobe/rc1.d")


if __name__ == "__main__":
    os.environ["FLUXSCHED_STATE_DIR"] = "state"
    with chdir(sys.argv[1]):
        write_state()
        write_task()

"""A tour: a daemon on the example cluster, a few jobs, a drain and a shrink. It leaves nothing behind."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fluxsched.client import Client, Unreachable

FLUXSCHED = [sys.executable, "-m", "fluxsched"]
CLUSTER = Path(__file__).with_name("cluster.toml")


def say(text):
    print(f"\n# {text}", flush=True)


def fluxsched(arguments):
    print(f"$ fluxsched {arguments}", flush=True)
    subprocess.run([*FLUXSCHED, *shlex.split(arguments)], check=True)


def connect(daemon, log):
    client = Client()
    while daemon.poll() is None:
        try:
            client.resources()
            return client
        except Unreachable:
            time.sleep(0.05)
    sys.exit(log.read_text())


def tour(client):
    say("Submit jobs. The third needs every NVIDIA node, so it waits; the fourth is short, and backfills")
    fluxsched("submit --name train -N2 -g8 --requires h100 -t 2h")
    fluxsched("submit --name tune -c16 -g4 -m 64G --requires amd -t 1h")
    fluxsched("submit --name pretrain -N4 -g8 --requires h100 -t 4h")
    fluxsched("submit --name evaluate -c8 -g2 --requires h100 -t 30m")
    fluxsched("jobs")
    fluxsched("why 3")
    fluxsched("plan")

    say("The AMD job has GPUs of one xGMI hive, with the cores next to them")
    fluxsched("resources --tree 'amd[0-1]'")

    say("A program leases through the same socket: client.allocate(cores=4, requires=['ssd'])")
    with client.allocate(cores=4, requires=["ssd"], timeout=60) as lease:
        print(f"job {lease.id} has the cores {lease.cores} on {lease.hosts}", flush=True)

    say("Drain a node, and then remove it for good")
    fluxsched("drain cpu1 bad fan")
    fluxsched("shrink cpu1")

    say("Once the jobs in its way are done, the large one starts")
    fluxsched("release 1 4")
    fluxsched("resources")
    fluxsched("jobs")


def main():
    with tempfile.TemporaryDirectory(prefix="fluxsched-") as folder:
        os.environ["FLUXSCHED_STATE_DIR"] = folder
        os.environ.pop("FLUXSCHED_CONNECT", None)
        log = Path(folder, "log")
        say(f"Start a daemon: fluxsched serve --resources {os.path.relpath(CLUSTER)}")
        with log.open("w") as output:
            daemon = subprocess.Popen([*FLUXSCHED, "serve", "--resources", CLUSTER], stderr=output)
        try:
            with connect(daemon, log) as client:
                tour(client)
        finally:
            daemon.terminate()
            daemon.wait()
    say("The daemon has stopped")


if __name__ == "__main__":
    main()

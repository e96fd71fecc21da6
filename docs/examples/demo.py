"""A tour of a shared GPU server: a sweep, a pipeline, and a quota that is lent and taken back.

The commands really run, on a pretend GPU. It leaves nothing behind.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

FLUXSCHED = [sys.executable, "-m", "fluxsched"]
SERVER = '[[nodes]]\nhosts = "lab"\ncores = 4\ngpus = 1\n'
TEAMS = f"""
[teams.speech]
users = [{os.getuid()}]
quota = {{ gpus = 1 }}

[teams.vision]
users = [{os.getuid()}]
quota = {{ gpus = 0 }}
"""


def say(text):
    print(f"\n# {text}", flush=True)


def fluxsched(arguments):
    print(f"$ fluxsched {arguments}", flush=True)
    subprocess.run([*FLUXSCHED, *shlex.split(arguments)], check=True)


def await_file(name, daemon):
    while not (os.path.exists(name) and (name.endswith("socket") or os.path.getsize(name))):
        if daemon.poll() is not None:
            sys.exit(Path("daemon.log").read_text())
        time.sleep(0.05)


@contextmanager
def runs_held():
    """No run gets past its tenth step meanwhile, so that the tour reads the same on a slow host."""
    Path("held").touch()
    yield
    Path("held").unlink()


def tour(daemon):
    say("Queue a sweep of four runs that share one GPU, and a report for when all of them have succeeded")
    with runs_held():
        fluxsched("batch --name sweep --array 1-4 --gpu-share 0.25 -- python train.py 30")
        fluxsched("batch --name report --after-ok 1-4 -- sh -c 'cat fluxsched-logs/[1-4].1.log | grep seed'")
        fluxsched("jobs")
        fluxsched("why 5")
    fluxsched("wait 1-5")
    fluxsched("logs 5")

    say("The GPU is the speech team's. While it is idle, vision may borrow it for a job that can hibernate")
    with runs_held():
        fluxsched("batch --name pretrain --team vision -g1 --preempt hibernate -- python train.py 30")
        await_file("fluxsched-logs/6.1.log", daemon)

        say("Speech takes its GPU back. The borrower saves its state, and waits")
        fluxsched("batch --name urgent --team speech -g1 --wait -- python train.py 30")
        fluxsched("logs 6")
        fluxsched("why 6")
        fluxsched("teams")

    say("Afterwards the borrower goes on from where it was")
    fluxsched("wait 6 7")
    fluxsched("logs 6")
    fluxsched("jobs --all")


def main():
    example = Path(__file__).resolve().with_name("train.py")
    with tempfile.TemporaryDirectory(prefix="fluxsched-") as folder:
        os.chdir(folder)
        stepping = "step += step < 10 or not Path('held').exists()"
        Path("train.py").write_text(example.read_text().replace("step += 1", stepping))
        Path("server.toml").write_text(SERVER)
        Path("teams.toml").write_text(TEAMS)
        os.environ.pop("FLUXSCHED_CONNECT", None)
        os.environ["FLUXSCHED_STATE_DIR"] = f"{folder}/state"
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        serve = "serve --resources server.toml --config teams.toml"
        say(f"Start a daemon for a server with one GPU and two teams\n$ fluxsched {serve} &")
        with open("daemon.log", "w") as log:
            daemon = subprocess.Popen([*FLUXSCHED, *serve.split()], stderr=log)
        try:
            await_file("state/socket", daemon)
            tour(daemon)
        finally:
            daemon.terminate()
            daemon.wait()
            for lock in Path("state").glob("launchers/*/lock"):  # it would leave by itself in a while
                with suppress(OSError, ValueError):
                    os.kill(int(lock.read_text()), signal.SIGTERM)


if __name__ == "__main__":
    main()

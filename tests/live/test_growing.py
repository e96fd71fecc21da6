"""docs/growing.md in a real instance of two brokers, each with one core and one GPU."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.daemon.running import until
from tests.live.instance import Instance, needs_flux

pytestmark = needs_flux

PAGE = (Path(__file__).parents[2] / "docs/growing.md").read_text()
SCRIPT = """
import os, sys
names = "RANK", "WORLD_SIZE", "MASTER_ADDR"
values = [os.environ[name] for name in names if name in os.environ]
print(sys.argv[0], *sys.argv[2:], *values, file=open("ran", "a"))
"""
# It saves and exits with 0, so that Flux takes it for completed.
TRAINER = """
trap 'echo saved >> story; exit 0' USR1
if [ "$FLUXSCHED_RESUMING" ]; then echo finished >> story; else echo began >> story; sleep 600 & wait; fi
"""


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    lite = [{"rank": "0-1", "children": {"core": "0", "gpu": "0"}}]
    execution = {"R_lite": lite, "nodelist": [os.uname().nodename] * 2}
    (folder / "R").write_text(json.dumps({"version": 1, "execution": execution}))
    config = f'resource.noverify = true\nresource.path = "{folder}/R"\n'
    with Instance("-s2", config=config) as instance:
        instance.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        (instance.folder / "config.toml").touch()
        instance.serve("--replace", "--config", instance.folder / "config.toml")
        yield instance


def test_the_commands_of_the_page(flux):
    for name in "prepare", "train", "report":
        (flux.folder / f"{name}.py").write_text(SCRIPT)
    ran = []
    for block in blocks("bash"):
        if "sched.team" in block:
            (flux.folder / "config.toml").write_text(*blocks("toml"))
            flux.daemon.send_signal(signal.SIGHUP)
            until(lambda: "reloaded the configuration" in flux.log)
        done = flux.attempt(["bash", "-e", "-c", block])
        assert done.returncode == 0, block + done.stderr
        ran.append((flux.folder / "ran").read_text().splitlines())
        (flux.folder / "ran").unlink()
    sweep, pipeline, two_nodes, borrowing = ran
    assert sorted(sweep) == [f"train.py {seed}" for seed in "1234"]
    assert [line.split()[0] for line in pipeline] == ["prepare.py", "train.py", "train.py", "report.py"]
    assert sorted(two_nodes) == [f"train.py {rank} 2 {os.uname().nodename}" for rank in "01"]
    assert borrowing == ["train.py"] * 2 and "vision" in done.stdout


def test_a_hibernated_job_goes_on_and_nothing_starts_on_its_half_done_work(flux):
    (flux.folder / "train.sh").write_text(TRAINER)
    story = flux.folder / "story"
    weak = "-n1 --requires=rank:0 --urgency=1 -t 1h -S preemptible-after=0 -S sched.preempt=hibernate"
    train = flux.submit(weak, "sh train.sh")
    evaluate = flux.submit(f"--dependency=afterok:{train}", "sh -c 'echo evaluated >> story'")
    flux.submit(f"--dependency=afterany:{evaluate}", "sh -c 'echo published >> story'")
    until(story.exists)
    urgent = flux.run("-n1 --requires=rank:0")
    flux.event(train, "clean")
    (successor,) = re.findall(r"goes on as (\S+)", flux.field(train, "exception.note"))
    late = flux.submit(f"--dependency=afterok:{train}", "sh -c 'echo too early >> story'")
    assert successor in flux.event(late, "exception")["context"]["note"]
    assert "goes on as" in flux.field(evaluate, "exception.note") and story.read_text() == "began\nsaved\n"
    assert 0 < float(flux.field(successor, "duration")) < 3600
    flux(f"cancel {urgent}")
    flux("queue drain --timeout=60")
    assert story.read_text().split() == ["began", "saved", "finished", "evaluated", "published"]

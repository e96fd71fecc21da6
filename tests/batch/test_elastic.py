"""A client that holds an elastic gang, and the Dask example that is built on one."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from fluxsched.client import ApiError, make_jobspec
from tests.daemon.running import until


def member(name, least=1):
    return make_jobspec(system={"preemptible-after": 0, "sched": {"gang": {"name": name, "min": least}}})


def hear(gang, count):
    return sorted((event.kind, event.job.id) for event in (gang.next_event(20) for _ in range(count)))


def test_its_holder_hears_of_every_member_and_can_scale_to_zero_and_back(lab):
    with lab.client.gang(member("pool")) as gang:
        (first,) = gang.scale(1).added
        (second,) = lab.cli.json("gang scale pool 2")["added"]  # by somebody else
        assert hear(gang, 2) == [("start", first), ("start", second)]
        assert [job.rendezvous.rank for job in gang.members.values()] == [0, 1]
        lab.daemon.restart()
        assert gang.scale(0).removed == [first, second]
        assert hear(gang, 2) == [("end", first), ("end", second)]
        gang.release(first), gang.release(second)
        assert hear(gang, 2) == [("ended", first), ("ended", second)] and not lab.client.jobs()

        (third,) = lab.cli.json("gang scale pool 1")["added"]
        assert hear(gang, 1) == [("start", third)]
        gang.release(third, failed=True)  # its only member, which is replaced all the same
        assert hear(gang, 2) == [("ended", third), ("start", third + 1)]
    assert not lab.client.jobs()


def test_a_gang_ends_with_its_client_and_cannot_start_below_its_minimum(lab):
    with lab.daemon.client() as client:
        gang = client.gang(member("pair", 2))
        with pytest.raises(ApiError, match="at least 2"):
            gang.scale(1)
        assert len(gang.scale(3).added) == 3
        lab.cli("gang scale pair 4")
    until(lambda: not lab.client.jobs())
    assert "has no gang" in lab.cli.refusal(4, "gang scale pair 2")


@pytest.mark.skipif(not find_spec("distributed"), reason="needs Dask's distributed")
def test_the_dask_cluster_grows_and_shrinks(lab):
    example = Path(__file__).parents[2] / "docs/examples/dask_cluster.py"
    environment = os.environ | {"FLUXSCHED_STATE_DIR": str(lab.daemon.state)}
    done = subprocess.run(
        [sys.executable, example], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    first, second, rest = done.stdout.split("the cluster holds nothing\n")
    assert "add up to 8555" in first and "add up to 5\n" in second and not rest
    assert (
        first.count("joins") == first.count("leaves") >= 2
        and second.count("joins") == second.count("leaves") >= 1
    )
    assert not lab.client.jobs()

"""A real Flux instance, nested in a job that this scheduler granted, starts and runs jobs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fluxsched.formats.resource_set import parse_resource_set
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.importers.cluster import parse_resources
from tests.formats.samples import domains, graph, groups, raw_r

FLUX = shutil.which("flux")
pytestmark = pytest.mark.skipif(not FLUX, reason="needs flux on PATH")

CLUSTER = '[[nodes]]\nhosts = "n[0-3]"\ncores = 2\ngpus = 2\nsockets = 2\n[levels]\nrack = 2'
SIMPLE = " ".join(
    f"--conf=modules.alternatives.{service}=sched-simple" for service in ("sched", "feasibility")
)
# The first job takes core 0 and GPU 0, so that the instance's core 1 is renumbered.
OUTER = """
"$PYTHON" -m fluxsched serve --flux --state-dir "$(flux getattr rundir)/s" &
slots="-N2 -n2 -c1 -g1 --requires=rank:1-2 -o cpu-affinity=off"
first=$(flux submit $slots sleep 60)
unset FLUX_SCHED_MODULE
flux job wait-event -t 30 $(flux batch $slots $CHOICE --conf=resource.noverify=true --output=out inner) clean
flux cancel $first
"""
INNER = """#!/bin/sh
flux module list > modules
flux job wait-event -t 20 $(flux submit -n2 -g1 -o cpu-affinity=off true) start && flux kvs get resource.R > R
"""


def has_fluxion():
    return subprocess.run([FLUX, "ion-R", "--help"], capture_output=True).returncode == 0


@pytest.mark.parametrize(("form", "scheduler"), [("TreePool", "sched-simple"), ("JGF", "sched-fluxion")])
def test_a_nested_instance_starts_from_its_part_of_the_key(tmp_path, form, scheduler):
    if scheduler == "sched-fluxion" and not has_fluxion():
        pytest.skip("needs Fluxion")
    key = graph(cores=1) if form == "JGF" else parse_resources(CLUSTER).scheduling
    hosts = ",".join([os.uname().nodename] * 4)
    (tmp_path / "inventory").write_text(json.dumps(raw_r("0-3", "0-1", "0-1", key, hosts)))
    (tmp_path / "inner").write_text(INNER)
    environment = os.environ | {
        "FLUX_SCHED_MODULE": "none",
        "PYTHON": sys.executable,
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "CHOICE": SIMPLE if scheduler == "sched-simple" else "",
    }
    options = [f"--conf=resource.path={tmp_path}/inventory", "--conf=resource.noverify=true"]
    with (tmp_path / "log").open("w") as log:
        command = [FLUX, "start", "-s4", *options, "sh", "-c", OUTER]
        subprocess.run(
            command,
            cwd=tmp_path,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            timeout=90,
        )
    assert (tmp_path / "R").exists(), (tmp_path / "log").read_text()
    assert scheduler in (tmp_path / "modules").read_text()
    topology = read_scheduling(parse_resource_set((tmp_path / "R").read_bytes())).topology
    assert groups(topology) == {"rack": {"rack0": [0], "rack1": [1]}}
    assert domains(topology.layouts[0][1], "socket") == [(0b1, 0b10)]

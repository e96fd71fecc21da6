import json

import pytest

from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.shape import parse_shape

JOBSPEC = """
version: 1
resources: [{type: slot, count: 2, label: task, with: [{type: core, count: 1}]}]
tasks: [{command: [app], slot: task, count: {per_slot: 1}}]
attributes: {system: {duration: 60, constraints: {properties: [amd]}}}
"""
MANIFEST = """
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {name: train}
spec:
  minAvailable: 3
  tasks:
  - name: worker
    replicas: 3
    template: {spec: {containers: [{name: c, image: i, resources: {requests: {cpu: 1500m}}}]}}
"""


def dry(offline, line, *more, **given):
    return json.loads(offline(f"submit --dry-run {line}", *more, **given))


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("", "slot{task}/core"),
        ("-n4 -c2 -g1", "slot=4{task}/[core=2;gpu]"),
        ("-N2", "node=2{+x}/slot{task}/core"),
        ("-N2 -n3", "node=2/slot=2{task}/core"),
        ("-N2 -n2 -x", "node=2{+x}/slot{task}/core"),
        ("--shape slot=3/node", "slot=3/node"),
        ("slot=3/node", "slot=3/node"),
        ("-n2 hostname", "slot=2{task}/core"),
    ],
)
def test_flags_mean_what_they_do_in_flux(offline, flags, shape):
    assert dry(offline, flags)["resources"] == parse_shape(shape)


def test_attributes(offline):
    jobspec = dry(
        offline,
        "-t 90 -m 2G --name a --preempt pause --requires ssd --requires host:n1 -S preemptible-after=5m",
        *["-Ssched.gang.name=7", "-Ssched.gang.min=2", "-Suser.flag", "-S.note=NaN"],
    )
    ask, attributes = parse_jobspec(jobspec), jobspec["attributes"]
    assert (ask.duration, ask.gang.name, ask.gang.min) == (5400, "7", 2)
    assert (ask.preemption.mode, ask.preemption.after) == ("pause", 300)
    assert attributes["system"]["constraints"] == {"and": [{"properties": ["ssd"]}, {"hostlist": ["n1"]}]}
    assert attributes["system"]["sched"]["memory"] == "2048MiB"
    assert (attributes["user"], attributes["note"]) == ({"flag": 1}, "NaN")


def test_flags_are_laid_over_a_file(offline):
    system = dry(offline, "- -t 30s --requires ssd", input=JOBSPEC)["attributes"]["system"]
    assert system == {
        "duration": 30,
        "constraints": {"and": [{"properties": ["amd"]}, {"properties": ["ssd"]}]},
    }


@pytest.mark.parametrize(
    ("code", "line", "words"),
    [
        (2, "submit -N0", "'-N'"),
        (2, "submit -t soon", "bad duration"),
        (2, "submit --shape slot=[", "bad shape"),
        (2, "submit -N1 --shape node", "leave out"),
        (2, "submit -N1 job.yaml", "leave out"),
        (2, "submit --nope", "--help"),
        (2, "sumbit", "did you mean submit"),
        (2, "cancel x", "bad job id"),
        (2, "cancel", "--all"),
        (2, "reserve 0", "--duration"),
        (2, "run -N2 true", "this host alone"),
        (1, "submit -N3 -n2", "cannot cover"),
        (1, "submit -Ssched.gang.name=a", "sched.gang.min"),
        (1, "submit -Sduration.x=1", "not an object"),
        (1, "submit no-such-program", "fluxsched run"),
        (1, "submit missing.yaml", "missing.yaml"),
        (3, "jobs", "fluxsched serve"),
        (3, "top", "fluxsched serve"),
    ],
)
def test_errors_are_one_line(offline, code, line, words):
    assert words in offline.refusal(code, line)


def test_files_and_manifests_are_submitted(cli, tmp_path):
    (jobspec := tmp_path / "job.yaml").write_text(JOBSPEC)
    (manifest := tmp_path / "train.yaml").write_text(MANIFEST)
    assert "minMember 3, 4.5 CPUs (6 cores)" in cli("submit --dry-run", manifest)
    assert cli.json("jobs") == {"jobs": []}
    assert cli("submit --wait", manifest).split() == ["1", "2", "3"]
    for _ in range(2):
        assert cli.json("submit --copies 2 --once k --wait", jobspec)["ids"] == [4, 5]
    jobs = cli.json("jobs")["jobs"]
    assert [(job["state"], job["cores"], job.get("gang")) for job in jobs] == [
        *[("running", 2, "train")] * 3,
        *[("running", 2, None)] * 2,
    ]
    cli.refusal(6, "submit -N5")


def test_shares_counts_teams_and_dependencies_go_into_the_jobspec(offline):
    flags = "--gpu-share 0.25 --count solver=2 --count-per-task nic --team vision --queue debug"
    spec = json.loads(
        offline(f"batch --dry-run {flags} --after-ok 3 --after-ok", "1\n2", "--after-fail=8-9", "true")
    )
    system = spec["attributes"]["system"]
    assert system["sched"] == {"team": "vision", "gpu_share": 0.25, "counts": {"solver": 2}}
    assert [each["type"] for each in spec["resources"][0]["with"]] == ["core", "gpu", "nic"]
    assert system["dependencies"] == [
        {"scheme": "afternotok", "value": "8-9"},
        {"scheme": "afterok", "value": "1-3"},
    ]
    assert "above 0" in offline.refusal(2, "submit --gpu-share 0")
    assert "at least 1M" in offline.refusal(1, "submit --gpu-memory 0")


def test_a_submitted_command_is_seen_not_to_be_executed(cli):
    assert "will NOT be executed" in cli.result("submit -c1 --wait -- sleep 60").stderr
    assert "NOTHING EXECUTES" in cli("jobs 1") and "NOTHING" not in cli("jobs", cli.submit("-c1 --wait"))

"""A shadow's record, written here line by line, and its replay."""

import json

import pytest
from click.testing import CliRunner

from fluxsched.cli.main import main
from fluxsched.core import POLICIES
from fluxsched.fluxion.survey import JobEvent
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.jobspec_builder import build_resources
from fluxsched.shadow.jobs import JobWatcher
from fluxsched.shadow.nodes import NodeWatcher, Status
from fluxsched.shadow.record import Record


def entry(kind, time, /, **fields):
    return {"type": kind, "time": time, **fields}


def opening(tables=None):
    lite = [{"rank": "0-1", "children": {"core": "0-3"}}]
    resources = {"version": 1, "execution": {"R_lite": lite, "nodelist": ["n[0-1]"]}}
    return [
        entry("shadow", 1000, version=1),
        entry("machine", 1000, resources=resources),
        entry("configuration", 1000, tables=tables or {}),
    ]


def job(job_id, submit, start=None, end=None, nodes=1, ranks="0", priority=16, resources=None, **system):
    resources = resources or build_resources(nodes, exclusive=True)
    jobspec = {"resources": resources, "attributes": {"system": {"duration": 500} | system}}
    yield entry("submit", submit, id=job_id, user=5, jobspec=jobspec)
    if priority is not None:
        yield entry("priority", submit, id=job_id, priority=priority)
    if start:
        yield entry("alloc", start, id=job_id, resources=[{"rank": ranks, "children": {"core": "0-3"}}])
    if end:
        yield entry("free", end, id=job_id) if start else entry("raise", end, id=job_id, kind="cancel")


def starts(replay, *entries, policy="fcfs"):
    rows = replay([*opening(), *entries], "--policy", policy)[1]
    return {int(name): pytest.approx(row["start"], abs=1e-3) for name, row in rows.items()}


BLOCKED = [
    *job(1, 1010, 1010, 1110),
    *job(2, 1020, 1110, 1210, nodes=2, ranks="0-1"),
    *job(3, 1030, 1210, 1220, duration=20),
    entry("estimate", 1021, id=2, start=1510),
]


def test_what_really_happened_stands_beside_every_policy(replay, cli, tmp_path):
    figures, _ = replay([*opening(), *BLOCKED])
    assert (figures["policy"], figures["mean_wait"], figures["real"]["mean_wait"]) == ("site", 90, 90)
    assert figures["real"]["utilization"] == pytest.approx(310 / 420)
    assert (
        set(figures["policies"]) == {"site", *POLICIES} and figures["policies"]["hybrid"]["mean_wait"] == 30
    )
    assert figures["estimates"] == {"jobs": 1, "median_error": 400, "mean_error": 400, "started_later": 0}
    assert "3,1030,1210,1220,1,4" in (tmp_path / "out.real.csv").read_text()
    assert cli(tmp_path / "trace", "--policy", "easy").stdout.splitlines()[2].split() == ["real", "easy"]


def test_the_sites_own_settings_come_first(replay):
    fluxion = {"queue-policy": "fcfs", "queue-policy-per-queue": "debug:easy"}
    tables = {"sched-fluxion-qmanager": fluxion, "queues": {"debug": {}}}
    figures, _ = replay([*opening(tables), *BLOCKED])
    assert figures["policies"]["configured"]["mean_wait"] == 30
    assert list(figures["policies"])[:3] == ["site", "configured", "fcfs"]
    assert figures["policies"]["fcfs"]["mean_wait"] == 90


@pytest.mark.parametrize(
    ("params", "waiting", "waits"), [("", 31, [0, 0]), ("", 32, [80, 0]), ("queue-depth=3", 3, [80, 80])]
)
def test_the_sites_column_backfills_as_shallowly_as_fluxion(replay, params, waiting, waits):
    wide = [line for n in range(waiting) for line in job(10 + n, 1020, end=1110, nodes=2)]
    lines = [*job(1, 1010, 1010, 1200), *job(2, 1001, 1001, 1002), *wide]
    lines += job(3, 1030, 1110, 1120, duration=20)
    tables = {"sched-fluxion-qmanager": {"queue-policy": "easy", "queue-params": params}}
    figures, _ = replay([*opening(tables), *lines])
    assert [figures["policies"][name]["max_wait"] for name in ("site", "easy")] == waits


def test_only_the_sites_column_is_as_slow_to_start_a_job_as_the_site(replay):
    lines = [line for n in range(5) for line in job(n, 1000.5, 1002.5 + 12 * n, 1012.5 + 12 * n, nodes=2)]
    figures, _ = replay([*opening(), *lines])
    assert (figures["real"]["max_wait"], figures["max_wait"], figures["policies"]["fcfs"]["max_wait"]) == (
        50,
        50,
        40,
    )


def test_the_plot_has_the_real_placements(replay, tmp_path):
    pytest.importorskip("matplotlib")
    replay([*opening(), *BLOCKED], "--policy", "easy", "--plot", tmp_path / "p.svg")
    assert "Real placements" in (tmp_path / "p.svg").read_text()


def test_jobs_that_we_would_deny_are_named_unless_the_site_denied_them_too(replay, cli, tmp_path):
    tape = [{"type": "slot", "count": 1, "with": [{"type": "tape", "count": 1}]}]
    lines = [*job(1, 1010, 1010, 1020), *job(2, 1010, 1010, 1020, resources=tape)]
    lines += [*job(3, 1010, end=1030, sched={"gpu_share": 7}), *job(4, 1010, nodes=9)]
    figures, _ = replay([*opening(), *lines, entry("raise", 1011, id=4, kind="alloc")], "--policy", "easy")
    assert [each["id"] for each in figures["denied"]] == [2, 3] and "tape" in figures["denied"][0]["reason"]
    assert "would have denied 2 jobs" in cli(tmp_path / "trace", "--policy", "easy").stdout


def test_a_job_that_ran_before_the_record_keeps_its_nodes_and_is_not_counted(replay):
    on_its_node = job(2, 950, 1300, 1400, ranks="1", constraints={"ranks": ["1"]})
    assert starts(replay, *job(1, 800, 900, 1300, ranks="1"), *on_its_node) == {2: 1300}


def test_a_job_that_never_started_is_in_the_way_until_it_is_cancelled(replay):
    lines = [*job(1, 1010, 1010, 1400), *job(2, 1020, end=1200, nodes=2), *job(3, 1030, 1200, 1300)]
    assert starts(replay, *lines) == {1: 1010, 3: 1200}


def test_dependencies_holds_and_new_priorities(replay):
    lines = [*job(1, 1010, 1010, 1100, nodes=2), *job(2, 1020, nodes=2), *job(3, 1030, nodes=2)]
    lines += job(4, 1001, nodes=2, priority=None)
    for time, job_id, priority in (1040, 3, 20), (1050, 2, 0), (1200, 4, 16), (1500, 2, 16):
        lines.append(entry("priority", time, id=job_id, priority=priority))
    for job_id, start in (3, 1100), (4, 1200), (2, 1500):
        lines += list(job(job_id, 0, start, start + 10))[2:]
    assert starts(replay, *lines) == {1: 1010, 3: 1100, 4: 1200, 2: 1500}


def test_a_stopped_queue_keeps_only_its_own_jobs_back(replay):
    lines = [*job(1, 1010, 1010, 1100, nodes=2), *job(2, 1020, 1300, 1310, queue="a")]
    lines += [*job(3, 1030, 1100, 1110, queue="b"), *job(4, 1200, 1300, 1310, queue="a")]
    lines += [entry("queues", 1050, stopped=["a"]), entry("queues", 1305, stopped=[])]  # seen late
    assert starts(replay, *lines) == {1: 1010, 2: 1300, 3: 1100, 4: 1300}


def test_drains_and_housekeeping_keep_nodes_out_of_use(replay):
    lines = [
        *job(1, 1010, 1010, 1100, nodes=2),
        *job(2, 1020, 1120, 1125),
        *job(3, 1030, 1400, 1410, nodes=2),
    ]
    for time, ranks in (1101, "0-1"), (1120.8, "1"), (1300, ""):  # the second was seen late
        lines.append(entry("housekeeping", time, id=1, ranks=ranks))
    assert starts(replay, *lines) == {1: 1010, 2: 1120, 3: 1300}
    drain = [entry("nodes", 1200, down="1"), entry("nodes", 1400, down="")]
    assert starts(replay, *lines, *drain)[3] == 1400


def test_an_updated_time_limit_counts(replay):
    update = entry("update", 1030, id=3, changes={"attributes.system.duration": 9000})
    assert starts(replay, *BLOCKED, policy="easy")[3] == 1030
    assert starts(replay, *BLOCKED, update, policy="easy")[3] == 1210


def test_a_torn_end_is_read_but_damage_and_a_newer_version_are_refused(cli):
    text = "".join(json.dumps(line) + "\n" for line in [*opening(), *BLOCKED])
    assert json.loads(cli("-", "--json", "--policy", "easy", stdin=text + '{"type": "fr').stdout)["jobs"] == 3
    assert "line 4" in cli("-", stdin=text.replace('"user": 5', '"user": ', 1)).stderr
    assert "upgrade" in cli("-", stdin=text.replace('"version": 1}', '"version": 2}', 1)).stderr


def test_a_shadow_leaves_any_other_file_alone(tmp_path):
    (tmp_path / "notes").write_text("keep me")
    with pytest.raises(FluxschedError, match="not a shadow's record"):
        Record(tmp_path / "notes", 0.0)
    assert (tmp_path / "notes").read_text() == "keep me"


def test_a_shadow_says_when_no_broker_answers(tmp_path):
    arguments = ["shadow", "--trace", str(tmp_path / "seen"), "--flux", f"local://{tmp_path}/none"]
    done = CliRunner().invoke(main, arguments)
    assert done.exit_code and "no Flux broker answers" in done.stderr and not (tmp_path / "seen").exists()


def test_a_drain_that_flux_has_dropped_from_its_history_is_still_recorded(tmp_path):
    record = Record(tmp_path / "seen", 1000.0)
    record.read_back()
    nodes = NodeWatcher(record)
    nodes.follow([JobEvent("truncate", 500.0), JobEvent("offline", 600.0, {"idset": "1"})])
    nodes.settle(Status({"2": {}}, "1"), 1001.0)
    nodes.follow([JobEvent("online", 1100.0, {"idset": "1-2"})])
    record.close()
    lines = [json.loads(line) for line in (tmp_path / "seen").read_text().splitlines()[1:]]
    assert [(line["time"], line["down"]) for line in lines] == [(1000, "1-2"), (1100, "2")]


def test_a_job_that_flux_purged_during_a_gap_does_not_hold_its_nodes_for_ever(replay, tmp_path):
    path, lines = tmp_path / "seen", [*opening(), *job(1, 1010, 1010, nodes=2), entry("leave", 1050)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    record = Record(path, 2000.0)
    record.read_back()
    JobWatcher(record).caught_up()
    record.close()
    lines = [*map(json.loads, path.read_text().splitlines()), *job(2, 2010, 2010, 2020)]
    figures, rows = replay(lines, "--policy", "fcfs")
    assert (rows["1"]["end"], figures["max_wait"]) == (1050, 0)

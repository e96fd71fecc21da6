import gzip
import json

import pytest

TWO_JOBS = "id,submit,run,cores\n1,100,50,2\n2,140,50,2\n"
ONE_NODE = {
    "version": 1,
    "execution": {
        "R_lite": [{"rank": "0", "children": {"core": "0-1"}}],
        "nodelist": ["n0"],
        "expiration": 5,
    },
}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "jobs.csv").write_text(TWO_JOBS)
    (tmp_path / "R.json").write_text(json.dumps(ONE_NODE))
    return tmp_path / "jobs.csv", "--resources", tmp_path / "R.json"


def test_a_gzipped_pipe_and_the_table(cli):
    done = cli("-", stdin=gzip.compress((TWO_JOBS + "3,150,0,1\n").encode()))
    for words in ("job table on", "p99 wait", "bounded slowdown", "--resources", "Skipped 1: no run time"):
        assert words in done.stdout


def test_load_scales_arrivals(replay, files):
    assert replay(*files)[0]["max_wait"] == 10
    figures, rows = replay(*files, "--load", 2)
    assert (rows["1"]["submit"], rows["2"]["submit"], figures["max_wait"]) == (100, 120, 30)


def test_several_policies_give_what_each_gives_alone(cli, tmp_path):
    workload = ("--synthetic", 300, "--load", 2, "--json")
    both = json.loads(cli(*workload, "--policy", "fcfs,swift", "--schedule", tmp_path / "s.csv").stdout)
    for policy, figures in both["policies"].items():
        assert figures == json.loads(cli(*workload, "--policy", policy).stdout)
        assert len((tmp_path / f"s.{policy}.csv").read_text().splitlines()) == 301
    assert list(both["policies"]) == ["fcfs", "swift"]
    assert cli(*workload, "--seed", 2).stdout != cli(*workload).stdout


def test_ids_stay_text_in_the_schedule(replay):
    _, rows = replay([{"id": name, "submit": 0, "run": 1, "cores": 1} for name in ("=1+1", "\x1b[2J", "007")])
    assert set(rows) == {"'=1+1", "\\x1b[2J", "007"}


def test_a_plot_has_every_chart(cli, tmp_path):
    pytest.importorskip("matplotlib")
    assert cli("--synthetic", 100, "--preempt", "hibernate", "--plot", tmp_path / "p.svg").exit_code == 0
    picture = (tmp_path / "p.svg").read_text()
    for title in ("GPU utilization", "Jobs waiting", "waited longer", "Placements under easy"):
        assert title in picture


def test_bad_arguments_are_refused_and_the_trace_is_never_overwritten(cli, files, tmp_path):
    trace = files[0]
    for arguments, complaint in [
        ([], "give a TRACE"),
        ([trace, "--load", "nan"], "above 0"),
        ([trace, "--policy", "best"], "not one of"),
        ([trace, "--schedule", trace], "overwritten"),
        ([trace, "--schedule", tmp_path / "no" / "s.csv"], "does not exist"),
        ([trace, "--verify"], "not a journal"),
        ([tmp_path / "missing"], "cannot read"),
        ([tmp_path], "holds no journal"),
    ]:
        done = cli(*arguments)
        assert done.exit_code and complaint in done.stderr
    assert trace.read_text() == TWO_JOBS


def test_an_unknown_scheduling_writer_is_a_note(replay, files):
    files[2].write_text(json.dumps(ONE_NODE | {"scheduling": {"writer": "other"}}))
    figures, _ = replay(*files)
    assert figures["jobs"] == 2 and "unknown writer 'other'" in figures["notes"][-1]


@pytest.fixture
def figures(monkeypatch):
    drawn = []
    matplotlib = pytest.importorskip("matplotlib.figure")
    monkeypatch.setattr(matplotlib.Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    return drawn


def test_the_gantt_chart_of_a_burst_shows_its_jobs_running(cli, files, tmp_path, figures):
    files[0].write_text("submit,run,cores\n" + "".join(f"{job / 1000},60,1\n" for job in range(700)))
    cli(*files, "--plot", tmp_path / "p.png")
    assert figures[0].axes[3].get_xlim() == pytest.approx((0, 5), abs=0.01)  # hours: 600 minutes on 2 cores


@pytest.mark.parametrize(("cores", "title", "height"), [(1, "GPU", 0.5), (48, "Core", 0.75)])
def test_a_plot_is_of_the_busier_resource(cli, tmp_path, figures, cores, title, height):
    (tmp_path / "c.toml").write_text('[[nodes]]\nhosts = "a"\ncores = 64\ngpus = 8\n')
    trace = f"submit,run,nodes,cores,gpus\n0,60,1,{cores},4\n"
    cli("-", "--resources", tmp_path / "c.toml", "--plot", tmp_path / "p.png", stdin=trace)
    busy, _, _, gantt, _ = figures[0].axes
    [box] = gantt.collections[0].get_paths()
    assert (busy.get_title(), box.get_extents().height) == (f"{title} utilization", height)

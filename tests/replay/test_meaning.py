"""What the fields of other programs' logs mean for a job's size and time."""

import io
import json

import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.shape import parse_shape
from fluxsched.replay.machines import uniform
from fluxsched.replay.readers import read_trace
from fluxsched.replay.readers.columns import parse_column_map
from fluxsched.replay.readers.values import Spelling
from fluxsched.replay.requests import request_for

EIGHT = 1740988800  # 2025-03-03 08:00 UTC
HOUR = 3600
HEADER = "JobID|User|State|Submit|Eligible|Start|End|Timelimit|AllocTRES\n"


def read(text, columns="", **options):
    return read_trace(
        io.BytesIO(text.encode()), columns=parse_column_map([columns] * bool(columns)), **options
    )


def shape(text):
    return parse_jobspec({"resources": parse_shape(text)}).request


def requests(trace):
    return [job.ask.request for job in trace.jobs]


def row(job, submit, eligible, start, end, tres="cpu=4,node=1", state="COMPLETED"):
    times = "|".join(f"2025-03-03T{time}:00" for time in (submit, eligible, start, end))
    return f"{job}|ann|{state}|{times}|04:00:00|{tres}\n"


def one_hour(*tres):
    return HEADER + "".join(
        row(n, "08:00", "08:00", "08:00", "09:00", each) for n, each in enumerate(tres, 1)
    )


@pytest.fixture
def runs(cli, tmp_path):
    """Replays on two nodes of four cores. Gives each run's id, arrival, start and end, in hours from 8:00."""

    def run(text):
        (tmp_path / "c.toml").write_text('[[nodes]]\nhosts = "n[0-1]"\ncores = 4\n')
        cli("-", "--resources", tmp_path / "c.toml", "--schedule", tmp_path / "s.csv", stdin=text)
        rows = [line.split(",") for line in (tmp_path / "s.csv").read_text().splitlines()[1:]]
        return [(each[0], *((float(time) - EIGHT) / HOUR for time in each[1:4])) for each in rows]

    return run


def test_what_slurm_allocated_wins_over_what_was_requested():
    text = "JobID|Submit|Elapsed|AllocNodes|AllocCPUS|ReqCPUS|ReqTRES\n"
    text += "1|5|01:00|2|16|1|cpu=1,gres/gpu=2,node=1\n"
    assert requests(read(text)) == [shape("node=2/slot/[core=8;gpu]")]


def test_a_slurm_job_arrives_when_it_is_eligible(runs):
    assert runs(HEADER + row(1, "08:00", "11:00", "11:30", "12:30")) == [("1", 3, 3, 4)]


def test_a_flux_job_arrives_when_its_dependencies_are_met():
    job = {"id": 1, "t_submit": 10, "t_priority": 500, "t_run": 600, "t_cleanup": 700, "ncores": 1}
    assert read(json.dumps({"jobs": [job]})).jobs[0].submit == 500


def test_the_components_of_a_heterogeneous_job_start_together(runs):
    text = HEADER + row(1, "08:00", "08:00", "08:00", "09:00")
    text += row("2+0", "08:30", "08:30", "09:00", "09:30") + row("2+1", "08:30", "08:30", "09:00", "10:00")
    assert runs(text)[1:] == [("2+0", 0.5, 1, 1.5), ("2+1", 0.5, 1, 2)]


def test_a_requeued_job_arrives_again_when_its_last_run_has_ended(runs):
    text = HEADER + row(1, "08:00", "08:00", "08:00", "10:00", "cpu=8,node=2")
    text += row(2, "09:00", "09:00", "09:00", "10:00") + row(2, "08:30", "08:30", "08:30", "09:00")
    assert runs(text)[1:] == [("2", 0.5, 2, 2.5), ("2", 2.5, 2.5, 3.5)]


def test_a_run_that_is_denied_does_not_hold_back_the_next(runs):
    text = HEADER + row(2, "08:00", "08:00", "08:00", "08:30", "cpu=9,node=9")
    assert runs(text + row(2, "08:00", "08:00", "08:30", "09:30")) == [("2", 0, 0, 1)]


def test_of_two_rows_for_one_run_the_longer_counts():
    text = HEADER + row(1, "08:00", "08:00", "08:00", "09:00", state="RUNNING")
    assert [job.run for job in read(text + row(1, "08:00", "08:00", "08:00", "10:00")).jobs] == [2 * HOUR]


def test_cpus_that_are_threads_become_cores():
    text = one_hour("cpu=16,node=1", "cpu=32,node=2", "cpu=1,node=1")
    trace = read(text, machine=uniform(4, 8))
    assert requests(trace) == [request_for(1, 8, 0), request_for(2, 16, 0), request_for(1, 1, 0)]
    assert "threads" in trace.notes[0]
    assert requests(read(text, machine=uniform(4, 16)))[0] == request_for(1, 16, 0)


def test_what_is_not_replayed_is_in_the_notes():
    notes = " ".join(read(one_hour("cpu=1,mem=4G,node=1,gres/gpu:a100=1,bb/lustre=2T,billing=3")).notes)
    assert all(word in notes for word in ("memory", "GPU models", "bb/lustre")) and "billing" not in notes


ALIGNED = """\
JobID           JobName      User      State     Submit      Start    Elapsed  Timelimit  AllocTRES  AllocCPUS
------------ ---------- --------- ---------- ---------- ---------- ---------- ---------- ---------- ----------
1234567_100       café       ann  COMPLETED 1740988800 1740988805   00:10:00 Partition+ billing=4+          4
1234567_100+      batch            COMPLETED 1740988805 1740988805   00:10:00            cpu=4,mem+          4
1234567_100+   two word       ann CANCELLED+ 1740988860 1740988865 10-00:30:+ 14-00:00:+ billing=1+         16
"""


def test_aligned_columns_with_values_that_are_cut_short():
    trace = read(ALIGNED + ALIGNED[: ALIGNED.index("1234")])
    assert [(job.run, job.ask.duration) for job in trace.jobs] == [(600, 600), (865_800, 14 * 86400)]
    assert requests(trace) == [request_for(0, 4, 0), request_for(0, 16, 0)]
    assert trace.skipped == {"a step of a job": 1} and "cut short" in " ".join(trace.notes)
    with pytest.raises(FormatError, match="line 6 does not line up"):
        read(ALIGNED + "5 a ann COMPLETED 1740988800 1740988805 00:10:00\n")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("number", [lambda n: n, lambda n: {"set": n is not None, "number": n or 0}])
def test_sacct_json_reads_as_the_text_does(number, indent):
    def job(job_id, start, leader=0, offset=None):
        times = {"submission": EIGHT, "eligible": EIGHT + HOUR, "start": start, "elapsed": HOUR}
        given = [{"type": "cpu", "count": 4}, {"type": "gres", "name": "gpu", "count": 2}]
        return {
            "job_id": job_id,
            "user": "ann",
            "allocation_nodes": 1,
            "het": {"job_id": leader, "job_offset": number(offset)},
            "state": {"current": ["COMPLETED"]},
            "time": times | {"limit": number(240)},
            "tres": {"allocated": given, "requested": [{"type": "cpu", "count": 1}]},
            "steps": [{"step": {"id": {"job_id": job_id}}, "time": {"elapsed": 1}}],
        }

    jobs = [job(7, EIGHT + HOUR, 7, 0), job(8, EIGHT + HOUR, 7, 1), job(9, 0)]
    trace = read(json.dumps({"meta": {"slurm": {}}, "jobs": jobs}, indent=indent))
    text = "".join(
        row(f"7+{n}", "08:00", "09:00", "09:00", "10:00", "cpu=4,gres/gpu=2,node=1") for n in (0, 1)
    )
    assert trace.jobs == read(HEADER + text).jobs and trace.skipped == {"never ran": 1}


def swf(*lines):
    rows = (
        f"{n} {submit} 0 {run} 4 -1 -1 4 400 -1 {status} 1 1 -1 1 -1 -1 -1\n"
        for n, submit, run, status in lines
    )
    return "; MaxProcs: 4\n" + "".join(rows)


def test_an_swf_job_in_parts_is_their_sum_unless_a_line_sums_them_up():
    trace = read(swf((1, 5, 300, 2), (2, 7, 90, 1), (2, 7, 40, 2), (1, -1, 200, 3), (2, -1, 50, 3)))
    assert [(job.name, job.submit, job.run) for job in trace.jobs] == [(1, 5, 500), (2, 7, 90)]


@pytest.mark.parametrize("never", ["0", "", "1970-01-01 01:00:00", "01/01/70"])
def test_a_start_of_zero_is_a_job_that_never_ran(never):
    trace = read(f"submit,start,end,cpus\n{EIGHT},{EIGHT},{EIGHT + 60},4\n{EIGHT},{never},{EIGHT + 9},4\n")
    assert ([job.run for job in trace.jobs], trace.skipped) == ([60], {"never ran": 1})
    assert read("submit,start,end,cpus\n0,0,60,4\n").jobs[0].run == 60


@pytest.mark.parametrize(
    ("names", "values", "columns", "expected"),
    [
        (
            "num_nodes_alloc,num_cores_req,num_cores_alloc,num_gpus_alloc",
            "2,1,64,8",
            "",
            "node=2/slot/[core=32;gpu=4]",
        ),
        ("cpu_request,gpu_request,worker_num", "6,1,4", "", "slot=4/[core=6;gpu]"),
        ("c,g,w", "6,2,4", "cores=c,gpus=g,workers=w", "slot=4/[core=6;gpu=2]"),
        ("nodes,gpus_per_node", "2,4", "", "node=2/slot/[core;gpu=4]"),
        ("nodes,ntasks,cpus_per_task", "2,4,3", "", "node=2/slot=2/core=3"),
        ("cpus,num_workers", "6,4", "", "slot=6/core"),
        ("cpus,gpu", "2,V100", "gpus=-", "slot=2/core"),
    ],
)
def test_size_columns(names, values, columns, expected):
    assert requests(read(f"submit,run,{names}\n0,60,{values}\n", columns)) == [shape(expected)]


def test_size_columns_that_are_not_used_are_named():
    notes = " ".join(read("submit,run,cpus,plan_gpu,num_workers,gpu_time\n0,60,1,50,2,9\n").notes)
    assert "plangpu" in notes and "numworkers" in notes and "gputime" not in notes


@pytest.mark.parametrize(
    "text", ["2025/03/03 09:00 GMT+1", "03/Mar/2025:08:00:00 +0000", "3 March 2025 8:00 a.m."]
)
def test_dates_that_dateutil_alone_would_misread(text):
    assert Spelling(day_first=True).time(text) == EIGHT


@pytest.mark.parametrize("text", ["March 2025", "3 March", "08:00", "03/13/2025", "3 March 2025 08:00 CST"])
def test_a_date_is_never_completed_by_a_guess(text):
    with pytest.raises(FormatError, match="is not a date"):
        Spelling(day_first=True).time(text)


def test_a_point_in_a_table_with_semicolons_is_settled_by_other_rows_or_refused():
    assert [job.run for job in read("submit;run;cores\n0;14.400;1\n1;0,5;1\n").jobs] == [14400, 0.5]
    assert [job.run for job in read("submit;run;cores\n0;14.400;1\n1;0.5;1\n").jobs] == [14.4, 0.5]
    with pytest.raises(FormatError, match=r"line 2.*decimal point"):
        read("submit;run;cores\n0;14.400;1\n")


def test_a_size_that_is_missing_or_rounded_is_in_the_notes():
    notes = " ".join(read("submit,run,cores,gpus\n0,9,4,n/a\n0,9,2.5,1.5\n").notes)
    assert all(words in notes for words in ("gpus, where the cell", "of a core", "of a GPU"))


def test_text_that_is_no_list_of_resources_is_refused():
    with pytest.raises(FormatError, match="line 2: 'cpu' is not a resource"):
        read(one_hour("cpu,node=1"))

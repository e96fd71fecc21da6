import gzip
import io
import json

import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.shape import parse_shape
from fluxsched.replay import machines
from fluxsched.replay.readers import read_trace
from fluxsched.replay.readers.columns import parse_column_map
from fluxsched.replay.readers.values import Spelling
from fluxsched.replay.requests import request_for

NOON = 1710417600.0  # 2024-03-14 12:00 UTC

SWF = """\
; MaxNodes: 2
; MaxProcs: 8
1  0 5 100  4 -1 -1 -1 200 -1 1 7 -1 -1 -1 -1 -1 -1
2 10 5 500  1 -1 -1  2 300 -1 1 7 -1 -1 -1 -1 -1 -1
3 20 5  50  1 -1 -1  1  -1 -1 1 8 -1 -1 -1 -1 -1 -1
4 30 5  -1  1 -1 -1  1  60 -1 5 8 -1 -1 -1 -1 -1 -1
5 40 5  10 -1 -1 -1 -1  60 -1 1 8 -1 -1 -1 -1 -1 -1
"""
SACCT = """\
JobID|JobName|User|State|Submit|Start|End|Elapsed|Timelimit|AllocTRES
9|a|ann|COMPLETED|2024-03-14T12:00:00|2024-03-14T12:01:00|2024-03-15T13:01:00|1-01:00:00|2-00:00:00|cpu=8,node=2
9.batch|batch||COMPLETED|2024-03-14T12:01:00|2024-03-14T12:01:00|2024-03-15T13:01:00|1-01:00:00||cpu=4,node=1
10_1|b|bo|RUNNING|2024-03-14T12:00:05|2024-03-14T12:02:00|Unknown|10:00|UNLIMITED|cpu=4,gres/gpu:a100=2,gres/gpu=2,node=1
10_[2-9]|b|bo|PENDING|2024-03-14T12:00:05|Unknown|Unknown|00:00:00|UNLIMITED|
11|c|bo|CANCELLED by 5|2024-03-14T12:00:09|None|2024-03-14T12:00:30|00:00:00|01:00:00|
"""
TABLE = """\
job_id,submit_time,duration,num_gpus,user
1,2024-03-14 12:00:00,66.5,1,ann
2,2024-03-14 12:00:30,2951,16,bo
3,2024-03-14 12:00:30,0,2,bo
"""


def read(text, **options):
    return read_trace(io.BytesIO(text if isinstance(text, bytes) else text.encode()), **options)


def facts(trace):
    return [(job.name, job.submit, job.run, job.ask.duration, job.ask.request) for job in trace.jobs]


def test_swf_is_filtered_as_the_archive_does():
    trace = read(SWF)
    assert facts(trace) == [
        (1, 0, 100, 200, request_for(4, 0, 0)),
        (2, 10, 300, 300, request_for(2, 0, 0)),
        (3, 20, 50, 50, request_for(1, 0, 0)),
    ]
    assert trace.skipped == {"no run time": 1, "no size": 1}
    assert machines.totals(trace.inventory.entries) == (8, 8, 0)
    assert read(SWF, machine=machines.uniform(1, 8)).jobs[0].ask.request == request_for(0, 4, 0)


def test_sacct_gives_jobs_and_counts_the_rest():
    trace = read(SACCT)
    assert facts(trace) == [
        (9, NOON, 90_000, 172_800, request_for(2, 8, 0)),
        ("10_1", NOON + 5, 600, 600, request_for(1, 4, 2)),
    ]
    assert trace.skipped == {"a step of a job": 1, "never ran": 2}
    assert "Still running, and replayed with the time so far: 1 job." in trace.notes


@pytest.mark.parametrize("name", ["a|b", "two\nlines", "caf\udce9"])
def test_sacct_survives_any_job_name(name):
    odd = SACCT.replace("9|a|", f"9|{name}|").encode(errors="surrogateescape")
    assert facts(read(odd)) == facts(read(SACCT))


def test_a_job_seen_only_through_its_steps_is_rebuilt():
    header, _, step, *_ = SACCT.splitlines(keepends=True)
    assert facts(read(header + step + step)) == [(9, NOON + 60, 90_000, 90_000, request_for(1, 4, 0))]


@pytest.mark.parametrize("indent", [None, 2])
def test_flux_jobs(indent):
    ran = {
        "id": 7,
        "t_submit": 5.0,
        "t_run": 6.0,
        "t_cleanup": 9.5,
        "duration": 60.0,
        "nnodes": 2,
        "ncores": 3,
    }
    waiting = {"id": 8, "t_submit": 6.0, "ncores": 1, "annotations": {"sched": {}}}
    trace = read(json.dumps({"jobs": [waiting, ran]}, indent=indent))
    assert facts(trace) == [(7, 5, 3.5, 60, request_for(0, 3, 0))]
    assert trace.skipped == {"never ran": 1}


def test_a_table_is_read_by_its_usual_names_or_by_a_map():
    expected = [
        (1, NOON, 66.5, 66.5, request_for(0, 0, 1)),
        (2, NOON + 30, 2951, 2951, request_for(0, 0, 16)),
    ]
    assert facts(read(TABLE)) == expected
    odd = "n,came,took,cards\n1,60,1.5,2\n"
    columns = parse_column_map(["submit=came,run=took:m", "gpus=cards"])
    assert facts(read(odd, columns=columns)) == [(1, 60, 90, 90, request_for(0, 0, 2))]
    with pytest.raises(FormatError, match="--columns submit=COLUMN"):
        read(odd)


def unsorted(text):
    lines = text.splitlines(keepends=True)
    top = 2 if text is SWF else 1
    return "".join(lines[:top] + lines[top:][::-1])


@pytest.mark.parametrize("text", [SWF, SACCT, TABLE], ids=["swf", "sacct", "table"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: "Jobs of March, all users\n\n" + text.replace("\n", "\n\n"),
        lambda text: text.rstrip(),
        unsorted,
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text, save):
    saved, clean = read(save(text)), read(text)
    assert (facts(saved), saved.skipped) == (facts(clean), clean.skipped)


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_other_delimiters(delimiter):
    assert facts(read(TABLE.replace(",", delimiter).replace("66.5", "66,5"))) == facts(read(TABLE))
    assert facts(read(SACCT.replace("|", delimiter))) == facts(read(SACCT))
    rows = [line if line[0] == ";" else delimiter.join(line.split()) for line in SWF.splitlines()]
    assert facts(read("\n".join(rows))) == facts(read(SWF))


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-14T13:00:00+01:00",
        "2024/03/14 12:00",
        "14.03.2024 12:00:00",
        "3/14/2024 12:00:00 PM",
        "14/03/24 12:00",
        "Thu Mar 14 12:00:00 UTC 2024",
        "March 14, 2024 7:00 AM -0500",
        "14-Mar-24 12:00",
        "1710417600",
        "20240314120000",
    ],
)
def test_date_spellings(text):
    assert Spelling().time(text) == NOON


def test_an_ambiguous_date_is_settled_by_another_row_or_by_the_user():
    text = "submit,run,cores\n01/02/2024 00:00,5,1\n"
    with pytest.raises(FormatError, match=r"line 2: .*--dates"):
        read(text)
    february = read(text, day_first=True).jobs[0].submit
    assert february - read(text, day_first=False).jobs[0].submit == 30 * 86400
    assert read(text + "13/02/2024 00:00,5,1\n").jobs[0].submit == february


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "empty"),
        ("hello\nworld\n", "no known kind"),
        (SWF + "6 50 5\n", "line 8: an SWF row has 18 fields"),
        (SWF.replace("1  0 5 100", "1 0 5 soon"), "line 3: 'soon' is not a number"),
        ("; MaxProcs: 8\n1 0 5 100 4\n" + SWF, "line 2: an SWF row has 18 fields"),
        ("submit,run,cores\n1710417600000,5,1\n", "line 2: the submit time .*COLUMN:ms"),
        ('[{"submit": 0, "run": 1, "cores": 1}]\n', "line 1: .*one whole object on each line"),
        ("jobs.swf".ljust(257, "\0") + "ustar\0" + SWF, "tar archive"),
        (SWF.replace(" 500 ", " soon "), "line 4: 'soon' is not a number"),
        (SWF.replace("8\n", "99999999\n", 1), "at most"),
        (TABLE.replace("2951", "long"), "line 3: run: bad duration 'long'"),
        (TABLE + "4,2024-03-14\n", "line 5: the row has 2 fields"),
        (SACCT + "12|d|bo\n", "line 7: the row has 3 fields"),
        (SACCT.replace("Submit", "Eligible"), "no Submit"),
        ("submit,run,cores\n45365.5,60,1\n", "spreadsheet's days"),
        ('{"type": "trace", "version": 2}\n', "version 2.*upgrade"),
        ('{"submit": 0, "run": 1, "cores": 1}\n{"submit": 0, "run": 1, "gpu": 1}\n', "line 2: .*gpu"),
        ('{"jobs": [{"id": 1, "t_submit": 1.0,\n', "line 2.*bad JSON"),
        ('{"jobs": []}\n', "no job to replay"),
    ],
)
def test_a_fault_is_named_with_its_line(text, complaint):
    with pytest.raises(FormatError, match=complaint):
        read(text)


def test_a_machine_is_chosen_that_holds_every_job():
    trace = read(SACCT)
    assert machines.totals(machines.choose(trace).entries) == (3, 12, 6)
    assert "--resources" in trace.notes[-1]
    assert machines.totals(machines.choose(read(TABLE)).entries)[2] >= 16


@pytest.mark.parametrize("text", [SWF, '{"submit": 0, "run": 90, "limit": 60, "cores": 1}'])
def test_runs_that_are_cut_to_their_limits_are_counted(text):
    assert "Ran past the time limit, and cut to it: 1 job." in read(text).notes


def test_a_comment_is_passed_over_but_not_a_row_whose_id_looks_like_one():
    trace = read("id,submit,run,cores,user\n# March,,,,\n#1,0,5,1,\n#2,0,5,1,a\0\n")
    assert [job.name for job in trace.jobs] == ["#1", "#2"]


@pytest.mark.parametrize(
    ("totals", "shape"),
    [
        ((2, 1, 16), "node=2/slot/[core;gpu=8]"),
        ((2, 7, 4), "node=2/slot/[core=3;gpu=2]"),
        ((2, 2, 9), "slot=9/[core;gpu]"),
        ((0, 1, 16), "slot=16/[core;gpu]"),
        ((0, 2, 8), "slot=2/[core;gpu=4]"),
        ((3, 10, 0), "slot=10/core"),
    ],
)
def test_uneven_totals_fit_the_nodes_that_the_job_ran_on(totals, shape):
    assert request_for(*totals) == parse_jobspec({"resources": parse_shape(shape)}).request

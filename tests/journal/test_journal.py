import gzip
import json
import os
import resource
import signal
from contextlib import contextmanager

import msgpack
import pytest
from click.testing import CliRunner
from pyroaring import BitMap

from fluxsched.cli.main import main
from fluxsched.core.model.decisions import Grant, Refused
from fluxsched.core.model.events import (
    Cancel,
    Free,
    Prioritize,
    Recall,
    Reserve,
    Restore,
    Submit,
    Unreserve,
    Update,
)
from fluxsched.core.model.settings import POLICIES, Settings
from fluxsched.formats.errors import FormatError
from fluxsched.formats.request import Ask
from fluxsched.journal import recorded, records, segments
from fluxsched.journal.reading import read_segments
from fluxsched.journal.recorded import RecordedCore
from fluxsched.journal.verify import verify
from fluxsched.replay.machines import uniform
from fluxsched.replay.readers import read_trace
from fluxsched.replay.requests import request_for
from fluxsched.replay.simulator import Simulator
from fluxsched.replay.synthetic import generate

WIDE_NODES = uniform(2, 96, 2)  # their masks need more than 64 bits


def cli(*arguments, stdin=None):
    return CliRunner().invoke(main, ["replay", *map(str, arguments)], input=stdin, catch_exceptions=False)


def verdicts(directory):
    return [verify(segment) for segment in read_segments(directory)]


def start(directory, now=0.0):
    core = RecordedCore(Settings(), WIDE_NODES, directory, now)
    core.apply(Recall({}), now)
    return core


def run_jobs(core, ids):
    for job_id in ids:
        core.apply(Submit(job_id, Ask(request_for(0, 70, 0), 60.0), submitted=job_id), job_id)
        assert [each.id for each in core.decide(job_id) if isinstance(each, Grant)] == [job_id]
        core.apply(Free(job_id), job_id + 0.5)
        core.flush()


class FlushingCore(RecordedCore):
    def decide(self, now):
        self.flush()
        return super().decide(now)


def record(directory, trace, policy):
    simulator = Simulator(trace, trace.inventory, Settings(policy))
    simulator.core = FlushingCore(Settings(policy), trace.inventory, directory, 0.0)
    outcome = simulator.run()
    simulator.core.close()
    return outcome


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("mode", ["pause", "hibernate"])
def test_a_busy_day_verifies_in_every_segment(tmp_path, monkeypatch, policy, mode):
    monkeypatch.setattr(recorded, "LEAST_SEGMENT", 1)
    monkeypatch.setattr(recorded, "GROWTH", 2)
    trace = generate(120, seed=2)
    trace.scale(5)
    for each in trace.jobs[::10]:
        each.priority += 1
    trace.preempt(mode)
    trace.events = [
        (500.0, Update(down=BitMap([3, 4]))),
        (900.0, Reserve("repair", 4000.0, 6000.0, BitMap([8]))),
        (5000.0, Update(up=BitMap([3]), shrink=BitMap([4]))),
    ]
    record(tmp_path, trace, policy)
    found = verdicts(tmp_path)
    assert len(found) > 2 and not any(each.difference or each.torn for each in found)


def test_a_large_snapshot_is_written_in_parts_while_the_work_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "LEAST_SEGMENT", 1)
    monkeypatch.setattr(recorded, "GROWTH", 2)
    monkeypatch.setattr(recorded, "_PART", 3)
    trace = generate(200, seed=3)
    trace.scale(20)
    outcome = record(tmp_path, trace, "swift")
    paths = segments.list_segments(tmp_path)
    parts = [sum(value[0] == records.PART for value in values_of(path)[2:]) for path in paths]
    assert max(parts) > 10 and not any(each.difference or each.torn for each in verdicts(tmp_path))
    assert len(read_trace(tmp_path).jobs) == len(outcome.start)
    largest = paths[parts.index(max(parts))]
    largest.write_bytes(b"".join(map(records.packer().pack, values_of(largest)[:6])))
    assert [(each.torn, each.events) for each in verdicts(largest)] == [(True, 0)]


def test_a_refused_event_is_left_out_and_the_others_verify(tmp_path):
    core = start(tmp_path)
    for job_id in (2**64 - 1, 2, 3):
        core.apply(Submit(job_id, Ask(request_for(2, 0, 0))), 1.0)
    core.apply(Prioritize([(3, 99)]), 1.0)
    core.apply(Cancel(2), 1.0)
    with pytest.raises(Refused):
        core.apply(Unreserve("none"), 1.0)
    decisions = core.decide(1.0)
    core.close()
    (verdict,) = verdicts(tmp_path)
    assert (verdict.events, verdict.decisions, verdict.difference) == (6, len(decisions), None)


def values_of(path):
    unpacker = records.unpacker()
    unpacker.feed(path.read_bytes())
    return list(unpacker)


def rewritten(directory, change):
    core = start(directory)
    run_jobs(core, range(1, 6))
    core.close()
    (path,) = segments.list_segments(directory)
    values = values_of(path)
    change(values)
    path.write_bytes(b"".join(map(records.packer().pack, values)))
    return path


def test_verify_names_the_first_decision_that_differs(tmp_path):
    def move_two_grants(values):
        grants = [
            each
            for value in values[2:]
            if value[0] == records.DECIDE
            for each in value
            if isinstance(each, list) and each[0] == "Grant"
        ]
        for grant in grants[2:4]:
            grant[2][1] = {1: grant[2][1][0]}

    done = cli(rewritten(tmp_path, move_two_grants), "--verify")
    assert done.exit_code == 1
    assert "the journal has Grant(job 3, node 1 cores 0-69" in done.stdout
    assert "the replay has Grant(job 3, node 0 cores 0-69" in done.stdout


@pytest.mark.parametrize(
    ("header", "complaint", "as_trace"),
    [({"version": records.VERSION + 1}, "upgrade", 1), ({"release": "0.0.1"}, "'0.0.1'", 0)],
)
def test_other_versions_and_releases(tmp_path, header, complaint, as_trace):
    path = rewritten(tmp_path, lambda values: values[1].update(header))
    assert complaint in cli(path, "--verify").stderr
    assert cli(path).exit_code == as_trace


def test_a_request_is_written_once_and_a_pipe_is_read(tmp_path):
    path = rewritten(tmp_path / "journal", lambda values: None)
    assert [value[0] for value in values_of(path)[2:]].count(records.REQUEST) == 1
    packed = gzip.compress(path.read_bytes())
    assert json.loads(cli("-", "--verify", "--json", stdin=packed).stdout)["verified"]
    assert json.loads(cli("-", "--json", stdin=packed).stdout)["jobs"] == 5
    assert "verified" in cli(tmp_path, "--verify").stdout


def test_a_segment_cut_anywhere_verifies_as_far_as_it_goes(tmp_path):
    path = rewritten(tmp_path, lambda values: None)
    data = path.read_bytes()
    events = []
    for size in range(0, len(data), 7):
        path.write_bytes(data[:size])
        (verdict,) = verdicts(tmp_path)
        assert not verdict.difference
        events.append(verdict.events)
    assert events == sorted(events) and events[-1] >= 9
    path.write_bytes(data + bytes(4096))
    assert [(each.events, each.torn) for each in verdicts(tmp_path)] == [(11, True)]


def test_damage_in_the_middle_is_an_error(tmp_path):
    path = rewritten(tmp_path, lambda values: values.insert(5, msgpack.ExtType(1, b"junk")))
    with pytest.raises(FormatError, match="record 4 is damaged"):
        verdicts(path)


@contextmanager
def disk_full_at(size):
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_does_not_stop_scheduling_and_the_journal_comes_back(tmp_path):
    core = start(tmp_path)
    run_jobs(core, range(1, 4))
    with disk_full_at(10):
        run_jobs(core, range(4, 200))
    assert len(segments.list_segments(tmp_path)) == 1
    run_jobs(core, range(200, 300))
    core.close()
    first, second = verdicts(tmp_path)
    assert first.decisions >= 3 and second.decisions >= 40 and not (first.difference or second.difference)


def test_rotation_bounds_the_journal(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "LEAST_SEGMENT", 1)
    core = start(tmp_path)
    run_jobs(core, range(1, 1500))
    core.close()
    paths = segments.list_segments(tmp_path)
    assert len(paths) == segments.MOST_SEGMENTS and not paths[0].name.startswith("00000001")
    snapshot = len(records.packer().pack(values_of(paths[0])[2]))
    assert 10 * snapshot <= paths[0].stat().st_size < 12 * snapshot


def test_a_crash_loop_pushes_out_no_history(tmp_path):
    run_jobs(lasting := start(tmp_path), [1])
    lasting.close()
    (history,) = segments.list_segments(tmp_path)
    os.utime(history, (0, history.stat().st_mtime + 3600))
    for _ in range(50):
        run_jobs(core := start(tmp_path), [1, 2])
        core.close()
    paths = segments.list_segments(tmp_path)
    assert paths[0] == history and len(paths) <= segments.MOST_BRIEF_SEGMENTS + 2
    assert paths[-1].name.startswith("00000051")


def test_as_a_trace_under_its_own_policy_it_gives_the_same_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "LEAST_SEGMENT", 1)
    trace = generate(300, seed=5)
    trace.scale(2)
    trace.events = [(500.0, Update(down=BitMap([3, 4]))), (9000.0, Update(up=BitMap([3, 4])))]
    outcome = record(tmp_path, trace, "sjbf")
    again = read_trace(tmp_path)
    assert Simulator(again, again.inventory, again.settings).run().start == outcome.start


def test_a_later_segment_alone_has_the_jobs_of_its_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "LEAST_SEGMENT", 1)
    trace = generate(300, seed=5)
    trace.scale(2)
    outcome = record(tmp_path, trace, "easy")
    first, *_ = segments.list_segments(tmp_path)
    first.unlink()
    opened = values_of(segments.list_segments(tmp_path)[0])[2][1]
    runs = {job.name: job.run for job in read_trace(tmp_path).jobs}
    assert runs == {
        job.name: job.run for job, end in zip(trace.jobs, outcome.end, strict=True) if end > opened
    }


def test_a_job_that_outlives_a_restart_is_one_job(tmp_path):
    ask = Ask(request_for(2, 0, 0), 60.0)
    for now in (1.0, 5.0):
        core = RecordedCore(Settings(), WIDE_NODES, tmp_path, now)
        if now == 5:
            core.apply(Restore(1, ask, 0, 16, 1.0, WIDE_NODES.entries, 1.0, 61.0), now)
        core.apply(Recall({}), now)
        core.apply(Submit(2, ask, submitted=1.0) if now == 5 else Submit(1, ask, submitted=1.0), now)
        core.decide(now)
        core.apply(Free(1), 9.0) if now == 5 else core.apply(Submit(2, ask, submitted=1.0), now)
        core.close()
    trace = read_trace(tmp_path)
    assert [(job.name, job.run) for job in trace.jobs] == [(1, 8.0)] and trace.skipped == {"never ran": 1}

import pytest

from fluxsched.core import POLICIES, Settings
from fluxsched.formats.jobspec_builder import build_jobspec, build_resources
from fluxsched.replay.simulator import Simulator
from fluxsched.replay.synthetic import generate

HOUR = 3600


def machine(nodes):
    lite = [{"rank": f"0-{nodes - 1}" if nodes > 1 else "0", "children": {"core": "0-3", "gpu": "0-1"}}]
    execution = {"R_lite": lite, "nodelist": [f"n[0-{nodes - 1}]"]}
    return {"type": "trace", "version": 1, "resources": {"version": 1, "execution": execution}}


def job(name, submit, run, **fields):
    return {"id": name, "submit": submit, "run": run, **fields}


def starts(rows):
    return {name: row["start"] for name, row in rows.items()}


def test_the_figures_of_a_small_trace(replay):
    trace = [machine(2), job("a", 0, 100, nodes=1), job("b", 0, 100, nodes=2), job("c", 10, 5, nodes=1)]
    figures, rows = replay(trace, "--policy", "fcfs")
    assert starts(rows) == {"a": 0, "b": 100, "c": 200}
    assert (figures["jobs"], figures["median_wait"], figures["max_wait"]) == (3, 100, 190)
    assert figures["mean_wait"] == pytest.approx(290 / 3)
    assert figures["mean_bounded_slowdown"] == pytest.approx((1 + 2 + 19.5) / 3)
    assert figures["utilization"] == figures["gpu_utilization"] == pytest.approx(305 / 410)
    assert starts(replay(trace)[1])["c"] == 10


def test_a_job_ends_at_its_limit_unless_it_may_overrun(replay):
    _, rows = replay(
        [machine(2), job(1, 0, 90, nodes=1, limit=60), job(2, 0, 500, nodes=1, limit="1m", overrun=True)]
    )
    assert (rows["1"]["end"], rows["2"]["end"]) == (60, 500)


def test_gangs_jobspecs_and_changes_of_nodes(replay):
    spec = build_jobspec(
        build_resources(1, exclusive=True), 60, system={"sched": {"gang": {"name": "g", "min": 2}}}
    )
    figures, rows = replay(
        [
            machine(2),
            {"type": "down", "time": 0, "targets": "1"},
            job("g1", 1, 10, jobspec=spec),
            job("g2", 2, 10, nodes=1, sched={"gang": {"name": "g", "min": 2}}),
            {"type": "up", "time": 50, "targets": "1"},
            {"type": "shrink", "time": 100, "targets": 1},
            job("wide", 101, 10, nodes=2),
            {"type": "down", "time": 200, "targets": "0"},
            job("late", 201, 10, nodes=1),
        ]
    )
    assert starts(rows) == {"g1": 50, "g2": 50}
    assert sorted(reason.split()[0] for reason in figures["skipped_by_reason"]) == ["denied", "still"]


def preempted(replay, sched, high, **fields):
    low = job("low", 0, 3 * HOUR, nodes=1, cores=4, gpus=2, priority=1, sched=sched, **fields)
    return replay([machine(1), low | {"preemptible-after": 0}, job("high", HOUR, 2 * HOUR, **high)])


def test_cancel_loses_the_work_done(replay):
    figures, rows = preempted(replay, {}, {"nodes": 1})
    assert (rows["high"]["start"], rows["low"]["end"], rows["low"]["finished"]) == (HOUR, HOUR, 0)
    assert (figures["preemptions"], figures["lost_gpu_hours"], figures["lost_core_hours"]) == (1, 2, 4)


def test_pause_keeps_the_work_but_idles_the_gpus(replay):
    figures, rows = preempted(replay, {"preempt": "pause"}, {"cores": 4})
    assert (rows["high"]["start"], rows["low"]["end"], rows["low"]["finished"]) == (HOUR, 5 * HOUR, 1)
    assert figures["preemptions_by_mode"] == {"cancel": 0, "pause": 1, "hibernate": 0}
    assert (figures["lost_gpu_hours"], figures["lost_core_hours"], figures["max_wait"]) == (4, 0, 2 * HOUR)


def test_hibernate_loses_only_the_time_to_save(replay):
    figures, rows = preempted(replay, {"preempt": "hibernate"}, {"nodes": 1}, save=36)
    assert (rows["high"]["start"], rows["low"]["end"], rows["low"]["finished"]) == (
        HOUR + 36,
        5 * HOUR + 36,
        1,
    )
    assert figures["preemptions_by_mode"] == {"cancel": 0, "pause": 0, "hibernate": 1}
    assert figures["lost_gpu_hours"] == pytest.approx(0.02)


def test_a_job_that_saves_too_slowly_is_cancelled(replay):
    figures, rows = preempted(replay, {"preempt": "hibernate"}, {"nodes": 1}, save=600)
    assert (rows["high"]["start"], rows["low"]["finished"]) == (HOUR + 60, 0)
    assert figures["lost_gpu_hours"] == pytest.approx(2 + 2 / 60)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("mode", ["cancel", "pause", "hibernate"])
def test_every_job_that_is_not_cancelled_does_all_its_work(policy, mode):
    trace = generate(150, seed=3)
    trace.scale(5)
    for each in trace.jobs[::10]:
        each.priority += 1
    trace.preempt(mode)
    simulator = Simulator(trace, trace.inventory, Settings(policy))
    outcome = simulator.run()
    simulator.core.check()
    assert not outcome.unserved and any(outcome.preemptions.values())
    assert len(outcome.evicted) == outcome.preemptions["cancel"]
    for index, each in enumerate(trace.jobs):
        if index not in outcome.evicted:
            idle = sum(until - since for since, until in outcome.breaks.get(index, ()))
            assert outcome.end[index] - outcome.start[index] - idle == pytest.approx(each.run)

import errno
import signal

import pytest

from fluxsched.api.schema.messages import Scale
from fluxsched.client import ApiError
from fluxsched.manager.scaling import scale
from fluxsched.protocol.message import RESPONSE, Message, request
from tests.manager.desk import Desk, brief, resource_set, verdict

KILL = "job-manager.kill"


def test_hello_has_the_running_jobs_and_ready_counts_the_allocs_that_follow():
    desk = Desk()
    running, waiting, held = desk.run(), desk.submit(), desk.submit()
    desk.manager.hold(held, True)
    desk.manager.targets.drain(desk.manager.targets.select("n2"), "fan")
    desk.manager.targets.shrink(desk.manager.targets.select("3"))
    first, shrink, hello, end, ready, alloc = (payload for _, payload in desk.connect())
    assert (first["up"], shrink, end, ready) == ("0-1", {"shrink": "3"}, errno.ENODATA, {"count": 1})
    assert hello["id"] == running.record.id and hello["R"]["version"] == hello["jobspec"]["version"] == 1
    assert alloc["id"] == waiting.record.id


def test_a_grant_that_crosses_a_cancel_is_freed():
    desk = Desk()
    job = desk.submit()
    desk.sent()
    desk.manager.end(job, "cancel", "", desk.now)
    assert desk.told() == [("cancel", 1)]
    assert brief(desk.grant(job)) == [("free", 1)]
    assert job.record.state == "cancelled"


def test_a_job_let_go_before_its_cancel_is_answered_is_asked_for_once():
    desk = Desk()
    job = desk.submit()
    desk.sent()
    desk.manager.hold(job, True)
    assert desk.told() == [("cancel", 1)]
    desk.manager.hold(job, False)
    assert desk.told() == []
    assert brief(desk.verdict(job, 3)) == [("alloc", 1)]


def test_annotations_are_set_kept_and_removed():
    desk = Desk()
    job = desk.submit()
    desk.sent()
    desk.verdict(job, 1, annotations={"sched": {"reason_pending": "busy", "t_estimate": 5.0}})
    desk.verdict(job, 1, annotations={"sched": {"t_estimate": None}})
    assert (job.record.reason_pending, job.record.t_estimate) == ("busy", None)


def test_bad_messages_change_nothing():
    desk = Desk()
    job = desk.run()
    sent = desk.hear(
        Message(RESPONSE, "sched.alloc", b"{", aux=0),
        verdict(job, 2, note="a second final reply"),
        request("job-manager.raise", {"id": "x"}, 4),
        request("job-manager.kill", {"id": 77, "signum": 19}, 5),
        request("kvs.commit", {}, 6),
    )
    assert [errnum for _, errnum in sent] == [errno.EPROTO, errno.ENOENT, errno.ENOSYS]
    assert job.record.state == "running" and len(desk.peer.faults) == 3


def test_at_its_limit_a_job_is_told_and_after_the_grace_it_is_freed():
    desk = Desk(grace=30)
    job = desk.run(duration=100)
    desk.sleep(129)
    assert (job.record.state, job.record.cause, job.record.notice.deadline) == ("running", "timeout", 1130)
    assert desk.told() == []
    desk.sleep(1)
    assert desk.told() == [("free", 1)] and job.record.state == "cancelled"


def test_default_and_longest_limits_and_extend():
    desk = Desk(default_time_limit=60, max_time_limit=100)
    with pytest.raises(ApiError, match="longest allowed"):
        desk.submit(duration=101)
    job = desk.submit()
    assert desk.sent()[0][1]["jobspec"]["attributes"]["system"]["duration"] == 60
    desk.grant(job)
    desk.sleep(61)
    desk.manager.extend(job, 40, desk.now)
    assert (
        desk.sent() == [("sched.expiration", {"id": 1, "expiration": 1100, "clamp": True})]
        and not job.record.notice
    )
    with pytest.raises(ApiError, match="longest allowed"):
        desk.manager.extend(job, 1, desk.now)


def test_extending_a_waiting_job_asks_for_it_again():
    desk = Desk()
    job = desk.submit(duration=10)
    desk.sent()
    desk.manager.extend(job, 5, desk.now)
    assert desk.told() == [("cancel", 1)]
    assert desk.verdict(job, 3)[0][1]["jobspec"]["attributes"]["system"]["duration"] == 15


def test_a_pause_is_answered_on_confirmation_and_stops_the_clock():
    desk = Desk()
    job = desk.run(duration=100)
    desk.sleep(40)
    assert desk.ask("kill", id=1, signum=signal.SIGSTOP) == [] and job.record.state == "pausing"
    desk.manager.confirm(job, desk.now)
    assert desk.sent() == [(KILL, None)]
    desk.sleep(1000)
    desk.connect()
    assert desk.ask("kill", id=1, signum=signal.SIGSTOP) == [(KILL, None)] and job.record.state == "paused"
    assert desk.ask("kill", id=1, signum=signal.SIGCONT) == [
        ("sched.expiration", {"id": 1, "expiration": 2100, "clamp": True})
    ]
    desk.manager.confirm(job, desk.now)
    assert desk.sent() == [(KILL, None)] and job.record.state == "running"
    assert desk.ask("kill", id=1, signum=signal.SIGCONT) == [(KILL, None)]


def test_a_pause_that_is_never_confirmed_ends_in_a_free():
    desk = Desk()
    job = desk.run()
    desk.ask("kill", id=1, signum=signal.SIGSTOP)
    assert desk.ask("kill", id=1, signum=signal.SIGCONT) == [(KILL, errno.ECANCELED)]
    desk.ask("raise", id=1, severity=0, type="preempt", note="for job 2")
    desk.sleep(10)
    assert [topic for topic, _ in desk.sent()] == ["sched.free", KILL]
    assert (job.record.state, job.record.cause, job.record.note) == ("cancelled", "preempt", "for job 2")


def test_a_job_without_a_holder_refuses_a_pause_at_once():
    desk = Desk()
    desk.run().has_holder = False
    assert desk.ask("kill", id=1, signum=signal.SIGSTOP) == [(KILL, errno.EINVAL)]


@pytest.mark.parametrize("how", ["confirm", "release", "grace"])
def test_a_hibernated_job_goes_back_with_its_id_its_place_and_its_remaining_time(how):
    desk = Desk()
    job = desk.run(duration=100)
    desk.sleep(30)
    desk.ask("hibernate", id=1, signum=10, grace=20, note="for job 2")
    assert (job.record.state, job.record.notice.signal) == ("pausing", 10) and job.record.R
    desk.sleep(20) if how == "grace" else getattr(desk.manager, how)(job, desk.now)
    (free, _), (_, alloc) = desk.sent()
    assert (free, alloc["id"], alloc["t_submit"]) == ("sched.free", 1, 1000)
    assert alloc["jobspec"]["attributes"]["system"]["duration"] == 70
    assert job.record.resuming and job.record.state == "pending" and not job.record.R


def member(desk, role="", least=2, **wanted):
    roles = {"role": role, "roles": {"driver": {"min": 1, "max": 1}, "worker": {"min": 1, "max": 4}}}
    gang = {"name": "g", "min": least, **(roles if role else {})}
    return desk.submit(system={"sched": {"gang": gang}}, **wanted)


def test_scaling_copies_a_member_and_drops_the_waiting_and_then_the_newest():
    desk = Desk()
    jobs = [member(desk, "driver"), member(desk, "worker", cores=2)]

    def to(count):
        return scale(desk.manager, 1000, Scale("g", count, "worker"), desk.now, 100)

    assert to(4).added == [3, 4, 5]
    desk.sent()
    jobs += [desk.manager.index.jobs[n] for n in (3, 4, 5)]
    assert [job.record.cores for job in jobs] == [1, 2, 2, 2, 2]
    for job in (jobs[0], jobs[1], jobs[4], jobs[3]):
        desk.sleep(1)
        desk.grant(job)
    assert to(3).removed == [3] and to(2).removed == [4]
    for count in (0, 5):
        with pytest.raises(ApiError, match="takes 1 to 4 members"):
            to(count)
    sent = desk.ask("raise", id=5, severity=0, type="preempt", note="")
    assert sent[-1][0] == "sched.alloc" and sent[-1][1]["id"] == 6 and sent[-1][1]["t_submit"] == 1000
    desk.manager.release(jobs[1], desk.now)
    assert desk.told() == [("free", 2)]  # a member that is done is not replaced


def test_a_gang_that_is_lost_whole_is_not_replaced():
    desk = Desk()
    jobs = [member(desk), member(desk)]
    scale(desk.manager, 1000, Scale("g", 2), desk.now, 100)
    desk.sent()
    desk.hear(*(verdict(job, 0, R=resource_set("0", str(job.record.id), "")) for job in jobs))
    desk.hear(
        *(
            request("job-manager.raise", {"id": n, "severity": 0, "type": "preempt", "note": ""})
            for n in (1, 2)
        )
    )
    desk.sleep(10)
    assert desk.told() == [("free", 1), ("free", 2)] and not desk.manager.templates


def test_a_gang_is_over_when_its_last_member_was_being_scaled_away():
    desk = Desk()
    jobs = [member(desk, least=1), member(desk, least=1)]
    desk.sent()
    desk.hear(*(verdict(job, 0, R=resource_set("0", str(job.record.id), "")) for job in jobs))
    jobs[1].has_holder = True
    assert scale(desk.manager, 1000, Scale("g", 1), desk.now, 100).removed == [2]
    desk.manager.release(jobs[0], desk.now)
    assert jobs[1].record.state == "running"
    desk.manager.release(jobs[1], desk.now)
    with pytest.raises(ApiError, match="has no gang"):
        scale(desk.manager, 1000, Scale("g", 1), desk.now, 100)


def test_a_jobspec_too_deep_to_read_back_is_refused():
    deep = []
    for _ in range(300):
        deep = [deep]
    with pytest.raises(ApiError, match="nested more than"):
        Desk().submit(system={"pad": deep})
    assert Desk().submit(system={"wide": [[]] * 300, "text": '\\"' + "[" * 300}).record.state == "pending"


def test_whole_nodes_count_with_all_that_is_in_them():
    record = Desk().submit(nodes=2, exclusive=True).record
    assert (record.nodes, record.cores, record.gpus) == (2, 8, 4)


def test_time_that_a_pause_has_saved_is_cut_where_the_scheduler_says():
    desk = Desk()
    job = desk.run(duration=100)
    desk.manager.extend(job, 50, desk.now)
    (asked,) = desk.peer.settle(desk.now)
    assert desk.hear(asked.reply({"expiration": 1120})) == []
    assert job.record.expiration == job.record.R.execution.expiration == 1120


def test_the_scheduler_is_not_sent_what_only_an_executor_reads():
    desk = Desk()
    desk.submit(name="large", system={"environment": {"TOKEN": "x" * 5000}, "queue": "debug"})
    ((_, alloc),) = desk.sent()
    assert alloc["jobspec"]["attributes"]["system"] == {
        "duration": 0,
        "job": {"name": "large"},
        "queue": "debug",
    }


def test_a_second_drain_keeps_the_first_reason_and_stores_only_what_changed():
    targets = Desk().manager.targets
    targets.drain(targets.select("1"), "bad memory")
    targets.drain(targets.select("0-2"), "")
    targets.unsaved.clear()
    targets.drain(targets.select("1-3"), "rack")
    assert targets.reasons == {"bad memory": "1", "rack": "2-3"} and not targets.up
    assert {key for _, key in targets.unsaved} == {"=", "=rack"}

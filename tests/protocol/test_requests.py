import errno
import json
import tracemalloc

import pytest

from fluxsched.core import Core, status
from fluxsched.protocol.message import EVENT, NO_RESPONSE, RESPONSE, Message
from tests.protocol.scripted import CANCEL, DENY, GRANT, GUEST, cores, jobspec, nodes, ranks_of, resource_set

GANG = {"sched": {"gang": {"name": "g", "min": 2}}}


def test_grants_that_are_decided_during_a_commit_share_the_next(flux):
    commits, jobs = flux.withhold("kvs.commit"), []
    for _ in range(5):
        jobs.append(flux.waiting(cores(1)))
    flux.cancel(jobs[2])
    assert len(commits) == 1
    flux.release("kvs.commit")
    flux.settle()
    assert [len(each["ops"]) for each in flux.requests("kvs.commit")] == [1, 4]
    assert {job.verdict for job in jobs} == {GRANT}


def test_large_requests_are_taken_a_few_at_a_time_and_leave_nothing_behind(talk):
    tracemalloc.start()
    try:
        for number in range(40):
            spec = jobspec(cores(1), environment={"PAD": f"{number:2}" * 2**19})
            talk.tell("sched.alloc", {"id": 100 + number, "priority": 1, "userid": 0, "jobspec": spec})
        talk.conversation.receive(talk.outbox, talk.now)
        talk.outbox.clear()
        turns = 0
        while talk.conversation.backlog:
            talk.conversation.turn(talk.now)
            turns += 1
        assert turns >= 5 and talk.core.waiting.size == 24
        assert tracemalloc.get_traced_memory()[0] < 3 * 2**20
    finally:
        tracemalloc.stop()


def test_a_batch_is_one_commit_and_its_grants_wait_for_it(flux):
    commits = flux.withhold("kvs.commit")
    jobs = [flux.submit(cores(1)) for _ in range(10)]
    flux.settle()
    assert len(commits) == 1 and {job.verdict for job in jobs} == {None}
    flux.release("kvs.commit")
    flux.settle()
    assert {job.verdict for job in jobs} == {GRANT}


def test_a_failing_kvs_is_tried_ever_less_often_and_loses_no_job(flux):
    flux.errors["kvs.commit"] = errno.ENOSPC
    gang = [flux.submit(nodes(2), **GANG) for _ in range(2)]
    later = flux.waiting(nodes(4))
    flux.settle(100)
    assert 20 < len(flux.requests("kvs.commit")) < 30
    del flux.errors["kvs.commit"]
    flux.settle(5)
    assert [job.verdict for job in (*gang, later)] == [GRANT, GRANT, None]


@pytest.mark.parametrize(("errnum", "verdict"), [(0, GRANT), (errno.EIO, CANCEL)])
def test_a_cancel_that_crosses_a_commit_gets_one_final_reply(flux, errnum, verdict):
    flux.withhold("kvs.commit")
    job = flux.waiting(nodes(4))
    flux.cancel(job)
    flux.settle()
    flux.errors["kvs.commit"] = errnum
    flux.release("kvs.commit")
    flux.settle(1)
    assert job.verdict == verdict
    flux.errors["kvs.commit"] = 0
    if job.r:
        flux.free(job)
    flux.run(nodes(4))


def test_a_target_that_goes_down_during_a_commit_is_not_granted(flux):
    flux.withhold("kvs.commit")
    gang = [flux.waiting(nodes(1), **GANG) for _ in range(2)]
    flux.update(down="1")
    flux.release("kvs.commit")
    flux.settle()
    assert sorted(rank for job in gang for rank in ranks_of(job.r)) == [0, 2]


def test_a_grant_that_is_taken_back_leaves_no_r_in_the_kvs(flux):
    flux.withhold("kvs.commit")
    job = flux.waiting(nodes(4))
    flux.update(down="1")
    flux.release("kvs.commit")
    flux.settle()
    assert job.verdict is None and flux.kvs[job.key("R")] is None


def test_a_free_before_the_grant_is_ignored(flux):
    flux.withhold("kvs.commit")
    job = flux.waiting(nodes(4))
    flux.free(job)
    other = flux.waiting(nodes(4))
    flux.release("kvs.commit")
    flux.settle()
    assert (job.verdict, other.verdict) == (GRANT, None)


def test_a_second_alloc_for_a_job_changes_nothing(talk):
    running, waiting = talk.run(nodes(3)), talk.waiting(nodes(2))
    for job in (running, waiting):
        for spec in (jobspec(cores(1)), {"resources": "bad"}):
            talk.tell("sched.alloc", job.header | {"jobspec": spec})
    talk.settle()
    talk.free(running)
    talk.settle()
    assert ranks_of(waiting.r) == [0, 1]


def test_each_reply_goes_back_the_way_its_alloc_came(talk, monkeypatch):
    talk.run(cores(1))
    seen, receive = [], talk.receive
    monkeypatch.setattr(talk, "receive", lambda message: (seen.append(message), receive(message)))
    talk.alloc(talk.new_job(jobspec(cores(1))), routes=(b"a", b"b"), tag=9)
    talk.run(cores(1))
    replies = [(each.routes, each.tag) for each in seen if each.type == RESPONSE]
    assert replies == [((b"a", b"b"), 9), ((b"job-manager",), 0)]


@pytest.mark.parametrize(
    "system",
    [
        b'"duration":NaN',
        b'"duration":1e999',
        b'"duration":-1',
        b'"queue":"\\ud800"',
        b'"queue":"\xff"',
        b'"sched":{"gang":{"name":"\\udfff","min":1}}',
        b'"constraints":' + b'{"not":[' * 100_000 + b"]}" * 100_000,
        b'"constraints":{"ranks":["0-4000000000"]}',
        b'"constraints":{"hostlist":["n[0-99999999999]"]}',
        b'"other":' + b"[" * 400_000 + b"]" * 400_000,  # Python 3.14 and later go as deep as the stack
    ],
    ids=lambda system: repr(system[:30]),
)
def test_a_jobspec_that_json_cannot_carry_denies_that_job_alone(talk, system):
    job = talk.new_job(jobspec(cores(1)))
    text = json.dumps({"jobspec": job.spec} | job.header).encode()
    talk.tell("sched.alloc", text.replace(b'"duration": 600', system))
    talk.run(nodes(4))
    assert job.verdict == DENY and job.note


def test_a_jobspec_that_the_scheduler_fails_on_ends_only_that_job(talk, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Core, "apply", lambda *_: 1 / 0)
        patch.setattr(status, "refusal", lambda *_: 1 / 0)
        job = talk.submit(cores(1))
        answer = talk.call("feasibility.check", {"jobspec": job.spec})
    assert job.verdict == DENY and job.note in answer.error_text and "ZeroDivisionError" in job.note
    talk.run(nodes(4))


def test_a_users_text_comes_back_short_and_inert(talk):
    job = talk.submit({"type": "\x1b[2J\0\n" + "x" * 100_000, "count": 1})
    talk.settle()
    assert job.verdict == DENY and job.note.isprintable() and len(job.note) < 2100


def test_a_bad_free_is_not_answered_and_frees_nothing(talk):
    job = talk.run(nodes(4))
    for payload in (None, b"{", {"id": 99, "final": True}, {"id": job.id}, {"id": job.id, "R": {}}):
        talk.tell("sched.free", payload)
    talk.tell("sched.free", {"id": job.id, "R": resource_set("9")})
    talk.waiting(cores(1))


def test_a_long_prioritize_is_taken_whole_before_the_next_grant(talk):
    old, first, last = talk.run(nodes(4)), talk.waiting(nodes(4)), talk.waiting(nodes(4))
    talk.tell("sched.prioritize", {"jobs": [[99, 1]] * 5000 + [[last.id, 20]]}, flags=NO_RESPONSE)
    talk.free(old)
    talk.settle()
    assert (first.verdict, last.verdict) == (None, GRANT)


def test_a_priority_that_comes_during_a_failing_commit_is_kept(flux):
    flux.withhold("kvs.commit")
    first, second = flux.waiting(nodes(4)), flux.waiting(nodes(4))
    flux.tell("sched.prioritize", {"jobs": [[first.id, 1]]}, flags=NO_RESPONSE)
    flux.settle()
    flux.errors["kvs.commit"] = errno.EIO
    flux.release("kvs.commit")
    del flux.errors["kvs.commit"]
    flux.settle(1)
    assert (first.verdict, second.verdict) == (None, GRANT)


def test_expiration(talk):
    job = talk.run(cores(1))
    for wish in (talk.now + 0.5, 2_000_000, 0):
        assert not talk.call("sched.expiration", {"id": job.id, "expiration": wish}).aux
        assert talk.core.running[job.id].expiration == wish
    for bad in ({"id": 99, "expiration": 0}, {"id": job.id, "expiration": -1}, {"id": job.id}):
        assert talk.call("sched.expiration", bad).aux == errno.EINVAL


def test_feasibility_says_why_in_numbers(talk):
    assert talk.call("feasibility.check", {"jobspec": jobspec(cores(16))}).payload is None
    answer = talk.call("feasibility.check", {"jobspec": jobspec(cores(17))})
    assert answer.aux and "17" in answer.error_text and "16" in answer.error_text
    assert talk.call("feasibility.check", {"jobspec": {}}).aux == errno.EINVAL


def test_anyone_may_read_the_resource_status(talk):
    talk.run(cores(6))
    talk.update(down="2-3", shrink="3")
    status = json.loads(talk.call("sched.resource-status", roles=GUEST).payload)
    assert {name: ranks_of(r) for name, r in status.items()} == {
        "all": [0, 1, 2],
        "allocated": [0, 1],
        "down": [2],
    }
    assert sorted(each["children"]["core"] for each in status["allocated"]["execution"]["R_lite"]) == [
        "0-1",
        "0-3",
    ]


def test_a_guest_may_do_nothing_else(talk):
    running, waiting = talk.run(nodes(4)), talk.waiting(nodes(4))
    version = talk.core.version
    for topic, payload in {
        "sched.alloc": {"id": 9, "priority": 1, "userid": 1, "jobspec": waiting.spec},
        "sched.free": {"id": running.id, "final": True},
        "sched.cancel": {"id": waiting.id},
        "sched.prioritize": {"jobs": [[waiting.id, 1]]},
        "sched.expiration": {"id": running.id, "expiration": 0},
        "feasibility.check": {"jobspec": waiting.spec},
    }.items():
        assert talk.call(topic, payload, roles=GUEST).aux == errno.EPERM
    assert talk.core.version == version


def test_strays_are_refused_or_ignored(talk):
    assert talk.call("sched.unheard-of").aux == errno.ENOSYS
    unanswered = [talk.ask("sched.disconnect"), talk.ask("sched.unheard-of", flags=NO_RESPONSE)]
    talk.send(Message(RESPONSE, "kvs.commit", tag=999, aux=0))
    talk.send(Message(EVENT, "heartbeat.pulse"))
    talk.run(nodes(4))
    assert unanswered == [[], []]

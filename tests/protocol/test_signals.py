import errno
from signal import SIGCONT, SIGSTOP, SIGUSR2

from fluxsched.protocol.message import EVENT, Message
from tests.protocol.scripted import GRANT, GUEST, HIBERNATING, PAUSABLE, cores, nodes

SHELL_IS_UP = '{"name":"starting"}\n{"name":"shell.start"}\n'


def severities(job):
    return [each["severity"] for each in job.exceptions]


def test_cores_are_lent_only_once_the_pause_is_confirmed(talk):
    weak = talk.run(cores(16), **PAUSABLE)
    talk.withhold("job-manager.kill")
    job = talk.waiting(cores(4))
    assert f"pause/{weak.id}" in talk.notes
    talk.release("job-manager.kill")
    talk.settle()
    assert job.verdict == GRANT
    talk.free(job)
    talk.settle()
    assert weak.signals == [SIGSTOP, SIGCONT] and not talk.notes


def test_a_pause_that_is_never_confirmed_becomes_a_cancel(talk):
    weak = talk.run(cores(16), **PAUSABLE)
    talk.withhold("job-manager.kill")
    job = talk.waiting(cores(4))
    talk.settle(31)
    assert [each["signum"] for each in talk.requests("job-manager.kill")] == [SIGSTOP, SIGCONT]
    assert severities(weak) == [0] and job.verdict is None


def test_a_pause_that_cannot_be_stored_is_never_signalled(talk):
    weak = talk.run(cores(16), **PAUSABLE)
    talk.disk_works = False
    talk.waiting(cores(4))
    assert SIGSTOP not in weak.signals and severities(weak) == [0]


def test_a_paused_job_is_continued_when_its_user_cancels_it(flux):
    weak, job = flux.run(cores(16), **PAUSABLE), flux.run(cores(4))
    assert flux.requests("event.subscribe") == [{"topic": "job-exception"}]

    def publish(target, severity, **fields):
        payload = b'{"id":%d,"type":"cancel","severity":%b}' % (target.id, severity)
        flux.send(Message(EVENT, "job-exception", payload, **fields))
        flux.settle()

    publish(weak, b"3")
    publish(weak, b"null")
    publish(weak, b"0", roles=GUEST)
    publish(job, b"0")
    assert (weak.signals, job.signals) == ([SIGSTOP], [])
    publish(weak, b"0")
    assert weak.signals == [SIGSTOP, SIGCONT]


def test_a_pause_waits_out_a_prolog_and_the_start_of_the_shell(flux):
    del flux.errors["job-info.lookup"]
    weak, job = flux.run(cores(16), **PAUSABLE), flux.waiting(cores(4))
    flux.settle(15)
    flux.eventlog = '{"name":"starting"}\n'
    flux.settle(5)
    assert not weak.signals
    flux.eventlog = SHELL_IS_UP
    flux.settle(0.2)
    assert weak.signals == [SIGSTOP] and job.verdict == GRANT


def test_a_job_with_no_shell_is_paused_in_the_end(flux):
    del flux.errors["job-info.lookup"]
    flux.eventlog = '{"name":"starting"}\n'
    weak, job = flux.run(cores(16), **PAUSABLE), flux.waiting(cores(4))
    flux.settle(11)
    assert weak.signals == [SIGSTOP] and job.verdict == GRANT


def test_a_job_hears_of_its_grant_before_it_is_preempted(flux):
    flux.withhold("kvs.commit")
    weak = flux.waiting(nodes(4), priority=1, **{"preemptible-after": 0})
    flux.waiting(nodes(4))
    assert not weak.exceptions
    flux.release("kvs.commit")
    flux.settle()
    assert weak.verdict == GRANT and severities(weak) == [0]


def test_a_grant_that_is_taken_back_takes_its_preemption_with_it(flux):
    flux.withhold("kvs.commit")
    weak = flux.waiting(nodes(1), priority=1, **{"preemptible-after": 0})
    job = flux.waiting(nodes(1), constraints={"ranks": ["0"]})
    flux.errors["kvs.commit"] = errno.EIO
    flux.release("kvs.commit")
    del flux.errors["kvs.commit"]
    flux.settle(1)
    assert (weak.verdict, job.verdict, weak.exceptions) == (GRANT, GRANT, [])


def test_without_the_extension_the_scheduler_signals_and_ends_a_hibernating_job(talk):
    weak, job = talk.run(nodes(4), **HIBERNATING), talk.waiting(nodes(1))
    talk.settle(19)
    assert weak.signals == [SIGUSR2] and not weak.exceptions
    talk.settle(2)
    assert severities(weak) == [0] and "cannot requeue" in weak.exceptions[0]["note"]
    assert job.verdict is None


def test_beside_flux_a_job_that_exits_in_time_still_says_why(flux):
    del flux.errors["job-info.lookup"]
    flux.errors |= dict.fromkeys(("job-list.list", "job-list.list-id"), errno.ENOSYS)
    flux.eventlog = SHELL_IS_UP
    weak, _ = flux.run(nodes(4), **HIBERNATING), flux.waiting(nodes(1))
    (notice,) = weak.exceptions
    assert notice["severity"] > 0 and "cannot requeue" in notice["note"] and weak.signals == [SIGUSR2]


def test_a_manager_that_takes_a_hibernation_is_left_to_it(talk):
    del talk.errors["job-manager.hibernate"]
    weak, job = talk.run(nodes(4), **HIBERNATING), talk.waiting(nodes(1))
    talk.settle(100)
    (wish,) = talk.requests("job-manager.hibernate")
    assert (wish["signum"], wish["grace"], weak.signals, weak.exceptions) == (SIGUSR2, 20, [], [])
    talk.free(weak)
    weak.verdict = None
    talk.alloc(weak)
    talk.settle()
    assert (job.verdict, weak.verdict) == (GRANT, None)


def test_a_refused_hibernation_is_not_signalled_behind_the_managers_back(talk):
    talk.errors["job-manager.hibernate"] = errno.EPERM
    weak, _ = talk.run(nodes(4), **HIBERNATING), talk.waiting(nodes(1))
    talk.settle(21)
    assert not weak.signals and severities(weak) == [0]

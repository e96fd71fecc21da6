import errno

import pytest

from fluxsched.formats.errors import FluxschedError
from fluxsched.protocol.conversation import ShutDown
from fluxsched.protocol.link import LinkLost
from fluxsched.protocol.services import Taken
from tests.protocol.scripted import (
    DENY,
    GRANT,
    PAUSABLE,
    Talk,
    cores,
    jobspec,
    nodes,
    ranks_of,
    resource_set,
)

FLUXION = [
    {"name": "sched-fluxion-resource", "services": []},
    {"name": "kvs", "services": []},
    {"name": "sched-fluxion-qmanager", "services": ["sched"]},
    {"name": "sched-fluxion-feasibility", "services": ["feasibility"]},
]


def test_the_steps_come_in_order(talk):
    steps = ["resource.acquire", "job-manager.sched-hello", "job-manager.sched-ready"]
    assert [each.topic for each in talk.heard] == ["service.add"] * 2 * talk.broker + steps
    assert talk.requests("job-manager.sched-ready") == [{"mode": "unlimited"}]


def test_replace_unloads_all_of_fluxion_and_nothing_else():
    talk = Talk()
    talk.modules = FLUXION
    with pytest.raises(Taken, match="sched service: add --replace"):
        talk.start()
    assert talk.start(replace=True).ready
    assert [each["name"] for each in talk.modules] == ["kvs"]
    assert talk.requests("module.remove")[-1]["name"] == "sched-fluxion-resource"


def test_replace_never_unloads_the_socket_that_another_daemon_serves_through():
    talk = Talk()
    talk.modules = [{"name": "connector-local", "services": ["connector-local", "feasibility", "sched"]}]
    with pytest.raises(Taken, match="stop it first"):
        talk.start(replace=True)
    assert not talk.requests("module.remove")


@pytest.mark.parametrize(("broker", "replace"), [(True, False), (True, True), (False, False)])
def test_replace_is_suggested_only_where_it_would_help(broker, replace):
    talk = Talk(broker)
    talk.errors["resource.acquire"] = errno.EBUSY
    with pytest.raises(Taken) as caught:
        talk.start(replace)
    assert ("--replace" in str(caught.value)) == (broker and not replace)


@pytest.mark.parametrize(
    "topic", ["service.add", "resource.acquire", "job-manager.sched-hello", "job-manager.sched-ready"]
)
def test_a_refused_step_ends_the_handshake(topic):
    talk = Talk()
    talk.errors[topic] = errno.EPERM
    with pytest.raises(FluxschedError, match="Operation not permitted"):
        talk.start()


@pytest.mark.parametrize(
    "topic", ["resource.acquire", "job-manager.sched-hello", "kvs.lookup", "job-manager.sched-ready"]
)
def test_a_module_that_is_away_means_another_try_and_ends_no_job(flux, topic):
    job = flux.run(nodes(1))
    flux.errors[topic] = errno.ENOSYS
    with pytest.raises(LinkLost):
        flux.start()
    assert not job.exceptions


@pytest.mark.parametrize("queues", [[], ["stopped", "batch"]])
def test_a_job_manager_that_has_dropped_its_scheduler_is_found_out(flux, queues):
    flux.queues = queues
    flux.conversation.check_standing()
    flux.settle()
    flux.ready = False
    flux.conversation.check_standing()
    with pytest.raises(LinkLost, match="dropped its scheduler"):
        flux.settle()


def test_a_running_job_that_is_described_badly_keeps_its_resources(talk):
    old = talk.run(nodes(3), **PAUSABLE)
    old.priority = 0.5
    talk.start()
    assert ranks_of(talk.run(nodes(1)).r) == [3]
    talk.waiting(nodes(3))
    assert not old.exceptions and not old.signals


def test_jobs_without_a_limit_end_with_the_instance_also_when_that_is_extended(flux):
    flux.update(expiration=flux.now + 1000)
    jobs = [flux.run(nodes(1), duration=duration) for duration in (0, 0, 600, 5000)]
    flux.call("sched.expiration", {"id": jobs[1].id, "expiration": flux.now + 700})
    flux.update(expiration=flux.now + 9000)
    flux.settle()
    assert [flux.core.running[job.id].expiration - flux.now for job in jobs] == [9000, 700, 600, 1000]


@pytest.mark.parametrize(("broker", "hosts"), [(True, "n[01-02],n[5-6]"), (False, "n[01-02,05-06]")])
def test_padding_in_a_nodelist_means_what_its_writer_means(broker, hosts):
    inventory = resource_set()
    inventory["execution"]["nodelist"] = ["n[01-02,5-6]"]
    assert Talk(broker, inventory).start().run(nodes(4)).r["execution"]["nodelist"] == [hosts]


def test_a_bad_inventory_ends_the_handshake():
    with pytest.raises(FluxschedError, match="bad R"):
        Talk(inventory=resource_set(cores="3-1")).start()


def test_the_end_of_acquire_is_a_shutdown(talk):
    talk.shut_down()
    with pytest.raises(ShutDown):
        talk.settle()


@pytest.mark.parametrize("key", [{"writer": "unheard-of", "x": 1}, {"writer": "TreePool", "children": 3}, {}])
def test_an_unreadable_scheduling_key_is_neither_used_nor_passed_on(key):
    talk = Talk(inventory=resource_set(scheduling=key)).start()
    assert "scheduling" not in talk.run(nodes(4)).r


def test_a_restart_learns_what_is_held_and_what_is_freed(talk):
    old, small = talk.run(nodes(3)), talk.run(cores(3))
    talk.free(old, "1")
    talk.start()
    assert ranks_of(talk.run(nodes(1)).r) == [1]
    assert talk.run(cores(1)).r["execution"]["R_lite"] == [{"rank": "3", "children": {"core": "3"}}]
    talk.waiting(cores(1))
    assert not old.exceptions and not small.exceptions


def test_job_info_has_the_current_time_limit_and_the_kvs_the_first(flux):
    job = flux.run(nodes(4))
    first = job.r["execution"]["expiration"]
    job.r["execution"]["expiration"] += 500
    assert flux.start().core.running[job.id].expiration == first
    del flux.errors["job-info.lookup"]
    assert flux.start().core.running[job.id].expiration == first + 500


def test_lookups_are_pipelined_within_a_bound():
    talk = Talk(inventory=resource_set("0-99", "0-7")).start()
    for _ in range(700):
        talk.submit(cores(1))
    talk.settle()
    lookups = talk.withhold("job-info.lookup")
    assert not talk.start().ready and 100 < len(lookups) < 700
    talk.release("job-info.lookup")
    assert len(talk.settle().core.running) == 700


@pytest.mark.parametrize("value", [None, b"{", b"[]", b'{"execution":{"R_lite":[{"rank":"x"}]}}'])
def test_a_job_with_an_unreadable_r_is_ended_and_the_others_go_on(flux, value):
    lost, kept = flux.run(nodes(1)), flux.run(nodes(3))
    flux.kvs[lost.key("R")] = value
    assert list(flux.start().core.running) == [kept.id]
    assert [each["severity"] for each in lost.exceptions] == [0] and not kept.exceptions
    flux.free(lost)
    flux.run(nodes(1))


def test_a_job_with_an_unreadable_jobspec_keeps_its_resources(talk):
    old = talk.run(nodes(4))
    old.spec, talk.kvs[old.key("jobspec")] = {"resources": 1}, None
    job = talk.start().waiting(cores(1))
    talk.free(old)
    talk.settle()
    assert job.verdict == GRANT and not old.exceptions


def test_an_r_in_the_kvs_that_was_never_granted_holds_nothing(flux):
    commits = flux.withhold("kvs.commit")
    job = flux.waiting(nodes(4))
    flux.release("kvs.commit")
    assert commits and job.key("R") in flux.kvs
    flux.start()
    assert job.verdict == GRANT


def test_frees_that_fall_between_hello_and_ready_are_found(flux):
    gone, halved, kept = flux.run(nodes(1)), flux.run(nodes(2)), flux.run(nodes(1))
    flux.withhold("job-manager.sched-ready")
    flux.start()
    flux.free(gone)
    flux.free(halved, "2")
    flux.release("job-manager.sched-ready")
    assert ranks_of(flux.run(nodes(2)).r) == [0, 2]
    assert kept.id in flux.core.running
    flux.waiting(cores(1))


def test_requests_wait_for_hello():
    talk = Talk()
    talk.withhold("job-manager.sched-hello")
    answers = talk.start().ask("sched.resource-status")
    assert not talk.settle().ready and not answers
    talk.release("job-manager.sched-hello")
    assert talk.settle().ready and answers


def test_the_announced_queue_is_known_before_any_of_it_starts():
    talk = Talk()
    talk.held_jobs = 2
    low = talk.start().waiting(nodes(4), priority=1)
    talk.settle(0.1)
    talk.run(nodes(4), priority=20)
    assert low.verdict is None


def test_held_jobs_and_a_trickle_of_new_ones_do_not_stall_scheduling():
    talk = Talk()
    talk.held_jobs = 10_000
    first = talk.start().submit(cores(1))
    for _ in range(10):
        talk.submit(cores(1))
        talk.settle(0.1)
    assert first.verdict == GRANT


def test_updates_deny_or_delay_and_a_bad_one_changes_nothing(talk):
    talk.update(down="3")
    job = talk.waiting(nodes(4))
    for bad in ({"up": "3", "down": "x"}, {"up": 3}, {"up": "3", "property-add": {"a|b": "0"}}):
        talk.update(**bad)
    talk.settle()
    assert job.verdict is None
    talk.update(up="3", down="3", shrink="3")
    talk.settle()
    assert job.verdict == DENY


def test_nodes_join_an_empty_machine_and_a_job_that_waited_for_them_starts(talk):
    talk.inventory = {"version": 1, "execution": {"R_lite": [], "nodelist": []}}
    talk.first_news = {"growing": True}
    job = talk.start().waiting(
        cores(1) | {"with": [cores(1)["with"][0], {"type": "memory", "count": 512, "unit": "MiB"}]}
    )
    talk.update(add=resource_set("0"), topology=[[["0", [[], 256]]]], up="0")
    talk.update(add=resource_set("1"), topology=[[["1", [[], 1024]]]])
    assert talk.settle() and job.verdict is None
    talk.update(up="1")
    assert talk.settle() and ranks_of(job.r) == [1]


def test_a_node_that_changes_stays_up_and_keeps_its_jobs(talk):
    running, waiting = talk.run(cores(15)), talk.waiting(cores(3))
    talk.update(add=resource_set("3", cores="0-5"))
    assert talk.settle() and ranks_of(waiting.r) == [3] and running.id in talk.core.running


def test_an_adopted_job_holds_its_resources_until_it_is_freed(talk):
    foreign = talk.new_job(jobspec(nodes(3)), priority=-5)
    talk.tell("sched.adopt", foreign.header | {"R": resource_set("0-2"), "jobspec": foreign.spec})
    job = talk.waiting(nodes(2))
    talk.free(foreign)
    assert talk.settle() and job.verdict == GRANT

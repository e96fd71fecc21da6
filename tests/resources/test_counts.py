import pytest
from pyroaring import BitMap

from fluxsched.core import POLICIES, events
from fluxsched.formats.topology import Device, Stock
from tests.core.world import nodes
from tests.resources.site import Site, devices_of, drives, inventory, node

CHASSIS = [([0, 1], drives(2, prefix="a")), ([2, 3], drives(2, prefix="b"))]


def licensed(site, count=1, duration=3600, shape="slot/core", sched=None, **keys):
    return site.submit(shape, duration, sched={"counts": {"solver": count}} | (sched or {}), **keys)


def with_storage(size, slots=1):
    return f"slot={slots}{{both}}/[node{{x}}/slot{{task}}/core;ssd={size}{{x}}]"


def test_a_licence_is_counted_across_nodes_and_restarts_and_blocks_nobody_else():
    site = Site(inventory(*[node()] * 4, counts={"solver": 2}))
    first, _, third = (licensed(site, shape=nodes(1)) for _ in range(3))
    site.restart()
    assert "waits for 1 solver: 2 of 2 in use" in site.reason(third)
    assert third.estimate == first.expiration
    site.run("slot/core", 7200)
    site.free(first)
    assert third.state == "running"


@pytest.mark.parametrize("policy", POLICIES)
def test_a_licence_that_comes_free_wakes_a_job_on_other_nodes(policy):
    site = Site(inventory(node(), node(), counts={"solver": 1}), policy=policy)
    holder, waiter = (licensed(site, constraints={"ranks": [rank]}) for rank in "01")
    site.free(holder)
    assert waiter.state == "running"


@pytest.mark.parametrize("policy", ["easy", "conservative"])
def test_backfill_keeps_the_licences_that_the_head_waits_for_even_on_other_nodes(policy):
    site = Site(inventory(node(), node(), counts={"solver": 2}), policy=policy)
    licensed(site, 1, 100, constraints={"ranks": ["0"]})
    head = licensed(site, 2, constraints={"ranks": ["0"]})
    long, short = (licensed(site, 1, duration, constraints={"ranks": ["1"]}) for duration in (500, 50))
    assert (long.state, short.state) == ("waiting", "running")
    site.next_end()
    site.next_end()
    assert head.state == "running"


def test_a_licence_is_taken_from_a_preemptible_job_on_any_node():
    site = Site(inventory(node(), node(), counts={"solver": 1}))
    bystander = site.run("slot/core", priority=1, preemptible_after=0)
    holder = licensed(
        site, sched={"preempt": "pause"}, priority=1, preemptible_after=0, constraints={"ranks": ["1"]}
    )
    strong = licensed(site, constraints={"ranks": ["0"]})
    assert (bystander.told, holder.told) == ([], ["Evict"])  # a pause would not give it up
    site.free(holder)
    assert strong.state == "running"


def test_a_gang_needs_the_licences_of_all_its_members():
    site = Site(inventory(node(8), counts={"solver": 2}))
    members = [licensed(site, sched={"gang": {"name": "a", "min": 3}}) for _ in range(3)]
    assert all("the cluster has 2 solver, and it needs 3" in job.note for job in members)


def test_a_floor_keeps_licences_and_millicores_for_the_members_to_come():
    site = Site(inventory(node(3, millicores=2500), counts={"solver": 2}))
    gang = {"name": "a", "min": 1, "floor": {"millicores": 2500, "counts": {"solver": 2}}}
    assert site.submit("slot/core", sched={"gang": gang, "millicores": 500}).state == "running"
    strangers = [site.submit("slot/core", sched={"millicores": 100}), licensed(site, sched={"millicores": 0})]
    assert {job.state for job in strangers} == {"waiting"}
    assert [licensed(site, sched={"gang": gang, "millicores": 1000}).state for _ in range(2)] == [
        "running"
    ] * 2


def test_a_count_that_is_lowered_below_its_use_comes_right_as_jobs_end():
    site = Site(inventory(node(8), counts={"solver": 3}))
    holders = [licensed(site) for _ in range(3)]
    site.add(inventory(counts={"solver": 2}))
    waiter = licensed(site)
    site.restart()
    site.free(holders[0])
    assert waiter.state == "waiting"
    site.free(holders[1])
    assert waiter.state == "running"


def test_a_count_on_each_node_is_a_resource_type():
    site = Site(inventory(*[node(counts={"nic": 3})] * 2))
    jobs = [site.submit("slot/[core;nic=2]") for _ in range(3)]
    site.restart()
    assert [job.nodes for job in jobs[:2]] == [[0], [1]]
    assert "waits for 2 nic on one node: 4 of 6 in use" in site.reason(jobs[2])


def test_drives_go_whole_and_come_from_the_chassis_of_the_node():
    site = Site(inventory(*[node()] * 4, chassis=CHASSIS))
    jobs = [site.submit(with_storage(size)) for size in (150, 100, 200)]
    site.restart()
    assert [(job.nodes, devices_of(job)) for job in jobs[:2]] == [([0], ["a0", "a1"]), ([2], ["b0"])]
    assert "waits for 200 ssd: 300 of 400 in use" in site.reason(jobs[2])
    site.free(jobs[0])
    assert devices_of(jobs[2]) == ["a0", "a1"]


def test_the_smallest_drive_that_is_enough_is_taken():
    site = Site(inventory(node(stocks=[Stock("ssd", size, f"d{size}") for size in (100, 400, 1000)])))
    assert [devices_of(site.run(f"slot/[core;ssd={size}]")) for size in (300, 1050)] == [
        ["d400"],
        ["d100", "d1000"],
    ]


@pytest.mark.parametrize(
    ("shape", "ranks", "devices"),
    [
        (with_storage(200, 2), [0, 2], ["a0", "a1", "b0", "b1"]),
        ("[node=2{x}/slot/core;ssd=100]", [0, 1], ["a0"]),
        ("chassis=2/[node=2/slot/core;ssd=100]", [0, 1, 2, 3], ["a0", "b0"]),
        ("slot=3/[core;ssd=100]", [0, 2], ["a0", "a1", "b0"]),
    ],
)
def test_the_forms_in_which_storage_is_asked_for(shape, ranks, devices):
    job = Site(inventory(*[node()] * 4, chassis=CHASSIS)).run(shape)
    assert (job.nodes, devices_of(job)) == (ranks, devices)


def test_drives_come_back_only_at_the_final_free():
    site = Site(inventory(*[node()] * 4, chassis=[CHASSIS[0], ([2, 3], ())]))
    holder, waiter = site.run("[node=3{x}/slot/core;ssd=200]"), site.submit(with_storage(100))
    site.tell(events.Free(holder.id, BitMap([0, 1])))
    assert waiter.state == "waiting"
    site.annotate()
    site.free(holder)
    assert waiter.state == "running"


def test_drives_that_another_scheduler_granted_are_recovered_from_r():
    site = Site(inventory(*[node(stocks=drives(2))] * 4, chassis=CHASSIS))
    old = site.offer("slot/[core;ssd=100]")
    entries = site.core.cluster.entries(site.core.cluster.locate(Device("ssd", "ssd1", 0)))
    devices = (Device("ssd", "ssd1", 0), Device("ssd", "a0"), Device("ssd", "gone"))
    site.tell(events.Restore(old.id, old.submit.ask, 0, 16, site.now, entries, site.now, 0, devices))
    assert site.core.cluster.extras(site.core.running[old.id].placement).devices == list(devices[:2])


def test_a_whole_node_has_its_own_drives():
    site = Site(inventory(node(stocks=drives(2))))
    assert devices_of(site.run("slot/core=4")) == []
    site.restart()
    site.free(*site.having("running"))
    assert devices_of(site.run(nodes(1))) == ["ssd0", "ssd1"]


@pytest.mark.parametrize(
    ("shape", "counts", "words"),
    [
        ("slot/core", {"solver": 3}, "plus 3 solver, but the cluster has 2 solver"),
        ("slot/core", {"sovler": 1}, "plus 1 sovler, but the cluster has 0 sovler; its counts are: solver"),
        ("slot/core", {"nic": 1}, "ask for it as a resource, as in slot/[core;nic=1]"),
        (
            "slot/[core;nic=3]",
            {},
            "1 core and 3 nic on one node, but the most 'nic' on any of the machine's 4 nodes is 2",
        ),
        (
            "slot/[core;fpga]",
            {},
            "1 fpga on one node, but the most 'fpga' on any of the machine's 4 nodes is 0",
        ),
        (with_storage(300), {}, "1 whole node plus 300 ssd, but the most in one chassis is 200 ssd"),
        (with_storage(200, 3), {}, "plus 3 times 200 ssd, but the cluster has 400 ssd"),
        (with_storage(101, 3), {}, "plus 3 times 101 ssd, but the pools of its nodes can serve only 2"),
    ],
)
def test_a_refusal_gives_what_was_asked_for_and_what_exists(shape, counts, words):
    site = Site(inventory(*[node(counts={"nic": 2})] * 4, chassis=CHASSIS, counts={"solver": 2}))
    note = site.submit(shape, sched={"counts": counts}).note
    assert note.startswith("unsatisfiable: ") and words in note

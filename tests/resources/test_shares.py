import random

import pytest
from pyroaring import BitMap

from fluxsched.core import events
from fluxsched.formats.errors import FormatError
from fluxsched.formats.resource_set import Entry
from tests.resources.site import Site, gpus_of, inventory, node

ONE_GPU = "slot/[core;gpu]"
MIG = (("1g.10gb", 0b00110), ("3g.40gb", 0b11000), ("mig", 0b11110))


def share(site, amount, shape=ONE_GPU, **keys):
    return site.submit(shape, sched={"gpu_share": amount}, **keys)


def test_four_quarters_fill_one_gpu_and_leave_the_other_whole():
    site = Site(inventory(node(8, 2)))
    assert [gpus_of(share(site, 0.25)) for _ in range(4)] == [{(0, 0): 250}] * 4
    assert gpus_of(site.run(ONE_GPU)) == {(0, 1): 1000}
    assert "waits for 0.25 of a GPU: the most that is free of one is 0" in site.reason(share(site, 0.25))


def test_a_share_never_spans_two_gpus_also_after_a_restart():
    site = Site(inventory(node(8, 2)))
    first, _ = share(site, 0.6), share(site, 0.6)
    assert not site.notes  # R and the jobspec tell all
    site.restart()
    large = share(site, 0.7)
    assert "the most that is free of one is 0.4" in site.reason(large)
    site.free(first)
    assert large.state == "running"


def test_each_gpu_of_a_job_is_another_one_but_members_of_a_gang_may_share():
    site = Site(inventory(node(8, 2)))
    assert gpus_of(share(site, 0.2, "slot=2/[core;gpu]")) == {(0, 0): 200, (0, 1): 200}
    members = [
        site.submit(ONE_GPU, sched={"gpu_share": 0.4, "gang": {"name": "a", "min": 4}}) for _ in range(4)
    ]
    assert {job.state for job in members} == {"running"}


def test_a_gang_of_shares_that_only_an_exact_search_can_place():
    site = Site(inventory(node(8, 2)))
    sizes = [0.5, 0.4, 0.3, 0.3, 0.3, 0.2]
    members = [
        site.submit(ONE_GPU, sched={"gpu_share": size, "gang": {"name": "a", "min": 6}}) for size in sizes
    ]
    assert {job.state for job in members} == {"running"}


def test_gpu_memory_is_a_share_of_whichever_card_the_job_gets():
    site = Site(inventory(node(8, 2, gpu_memory=(16384, 81920))))
    jobs = [site.submit(ONE_GPU, sched={"gpu_memory": size}) for size in ("20G", "60G", "8G", "9G")]
    site.restart()
    assert [gpus_of(job) for job in jobs[:3]] == [{(0, 1): 250}, {(0, 1): 750}, {(0, 0): 500}]
    assert "waits for 9 GiB of a GPU: the most that is free of one is 8 GiB" in site.reason(jobs[3])


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ({"properties": ["3g.40gb"]}, [3, 4]),
        ({"properties": ["^mig"]}, [0]),
        ({"not": [{"properties": ["1g.10gb"]}]}, [0, 3, 4]),
        ({"or": [{"properties": ["1g.10gb"]}, {"properties": ["7g.80gb"]}]}, [1, 2]),
    ],
)
def test_a_mig_profile_picks_the_instances_that_have_it(constraint, expected):
    site = Site(inventory(node(8, 5, gpu_properties=MIG)))
    jobs = [site.submit(ONE_GPU, constraints=constraint) for _ in range(5)]
    assert [id for job in jobs if job.state == "running" for _, id in gpus_of(job)] == expected
    assert site.submit("slot/[core;gpu=4]", constraints=constraint).note.endswith(" of that kind")


def test_a_share_of_a_core_never_spans_two_and_millicores_do():
    site = Site(inventory(node(2)))
    for _ in range(2):
        site.run("slot/core", sched={"core_share": 0.6})
    assert site.submit("slot/core", 60, sched={"core_share": 0.7}, priority=0).state == "waiting"
    pod = site.run("slot/core", sched={"millicores": 700})
    site.restart()
    assert pod.held == {(0, "core", 0): 400, (0, "core", 1): 300}


@pytest.mark.parametrize("shape", ["slot/[core;memory=1]", "slot/[core;gpu]", "slot/core"])
def test_a_job_with_no_millicores_takes_no_core_also_after_a_restart(shape):
    site = Site(inventory(node(2, 1, memory=4096)))
    job = site.run(shape, sched={"millicores": 0})
    site.restart()
    assert job.lite[0][1] == "0" and site.run("slot/core", sched={"millicores": 1999})


def test_a_note_of_a_later_release_does_not_stop_a_restart():
    site = Site(inventory(node(2, 1)))
    site.notes[f"memory/{share(site, 0.5).id}"] = {"version": 3}
    site.restart()
    assert [share(site, 0.5).state for _ in range(2)] == ["running", "waiting"]


def pod(site, millicores, shape="node/slot/[core;pods]"):
    return site.submit(shape, sched={"millicores": millicores})


def test_pods_are_counted_as_a_kubelet_counts_them():
    site = Site(inventory(node(2, counts={"pods": 6}, millicores=1900)))
    assert "the largest of the machine's 1 node has 1.9 cores" in pod(site, 2000).note
    assert [pod(site, each).state for each in (700, 700, 500, 0, 0, 0)] == ["running"] * 6
    assert not site.notes
    site.restart()
    assert "waits for 1 pods on one node: 6 of 6 in use" in site.reason(pod(site, 0))


def test_a_node_that_others_have_overcommitted_has_room_only_when_enough_have_left():
    site = Site(inventory(node(2, 1, counts={"pods": 9}, millicores=2000)))
    others = [site.offer("node/slot/[core;gpu;pods]", sched={"millicores": 900}) for _ in range(3)]
    for job in others:
        site.tell(
            events.Restore(job.id, job.submit.ask, 0, 16, site.now, [Entry(BitMap([0]), 0)], site.now, 0)
        )
        job.state = "elsewhere"
    small, with_gpu = pod(site, 300), pod(site, 1, "node/slot/[core;gpu;pods]")
    states = []
    for job in others:
        site.tell(events.Free(job.id))
        states.append((small.state, with_gpu.state))
    assert states == [("waiting", "waiting"), ("running", "waiting"), ("running", "running")]


def test_a_share_preempts_only_what_lies_on_one_gpu():
    site = Site(inventory(node(8, 2)))
    weak = [share(site, size, priority=1, preemptible_after=0) for size in (0.5, 0.5, 0.3, 0.3, 0.3)]
    strong = share(site, 0.5)
    victims = [job for job in weak if job.told]
    assert len(victims) == 1
    site.free(*victims)
    assert gpus_of(strong) == gpus_of(victims[0])


@pytest.mark.parametrize("value", [0, -0.5, 1.001, "half", float("inf"), True, [0.5]])
def test_a_bad_share_is_refused_with_what_is_allowed(value):
    with pytest.raises(FormatError, match="gpu_share: a share is a number above 0 and up to 1"):
        share(Site(inventory(node(1, 1))), value)


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (
            {"gpu_memory": (16384,)},
            "20 GiB of a GPU on one node, but the largest GPU of the machine's 1 node has 16",
        ),
        ({}, "0 of the machine's 1 node have a GPU whose memory is known"),
    ],
)
def test_more_gpu_memory_than_any_card_has_is_refused_with_both_figures(layout, words):
    note = Site(inventory(node(1, 1, **layout))).submit(ONE_GPU, sched={"gpu_memory": "20G"}).note
    assert note.startswith("unsatisfiable") and words in note


def test_a_remainder_is_kept_for_the_size_that_will_use_it():
    """Best fit would put 0.3 beside 0.6, and leave 0.1 that nothing fits."""
    site = Site(inventory(node(64, 2)))
    for size in [0.4, 0.6, 0.3] * 10:
        site.free(share(site, size))
    _, filler, other = (share(site, size) for size in (0.6, 0.4, 0.4))
    site.free(filler)
    assert gpus_of(share(site, 0.3)).keys() == gpus_of(other).keys()


def test_a_job_without_gpus_keeps_off_the_cores_that_free_gpus_need():
    site = Site(inventory(node(16, 4), node(32, 2)))
    site.free(share(site, 0.5, "slot/[core=2;gpu]"))
    assert site.run("slot/core=12").nodes == [1]


def test_where_cores_are_scarce_each_node_keeps_some_for_its_free_gpu():
    site = Site(inventory(node(16, 1), node(16, 1)))
    for _ in range(5):
        site.free(share(site, 0.5, "slot/[core=2;gpu]"), site.run("slot/core=16"))
    assert [site.run("slot/core=5").nodes for _ in range(2)] == [[0], [1]]


def test_what_packing_has_learned_is_in_the_snapshot():
    rng, site = random.Random(1), Site(inventory(*[node(16, 4, memory=65536), node(32, 2, memory=65536)] * 4))
    for step in range(90):
        shape = f"slot/[core={rng.randint(1, 4)};gpu;memory={rng.randint(1, 8)}]"
        share(site, rng.choice([0.2, 0.3, 0.45, 0.8, 1]), shape)
        if step % 20 == 9:
            site.split()  # from here on a twin must decide alike
        if step > 30:
            site.free(rng.choice(site.having("running")))
    assert site.twin.cluster.demand.state() == site.core.cluster.demand.state() is not None

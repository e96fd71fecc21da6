"""Drained devices, nodes that join or change, exclusive nodes, and what the caches keep."""

import gc
import weakref

import pytest

from fluxsched.core import POLICIES, Refused
from fluxsched.core.matching.shape import Shapes
from fluxsched.core.resources.cluster import Cluster
from fluxsched.formats.jobspec import parse_jobspec
from tests.core.world import jobspec, nodes
from tests.resources.site import Site, devices_of, drives, gpus_of, inventory, node

ONE_GPU = "slot/[core;gpu]"


def ids(job):
    return sorted(id for _, id in gpus_of(job))


@pytest.mark.parametrize("policy", POLICIES)
def test_a_drained_gpu_is_left_out_through_a_restart_and_blocks_nobody(policy):
    site = Site(inventory(node(8, 4)), policy=policy)
    site.drain(0, "gpu", 2, "ECC errors")
    site.drain(0, "gpu", 2)
    site.restart()
    wide = site.submit("slot/[core;gpu=4]")
    assert "waits for GPU 2 of n0, which is drained ('ECC errors')" in site.reason(wide)
    rest = site.run("slot/[core;gpu=3]")
    assert ids(rest) == [0, 1, 3]
    site.free(rest)
    site.undrain(0, "gpu", 2)
    assert wide.state == "running" and not [key for key in site.notes if key.startswith("drain")]


def test_a_job_keeps_a_drained_gpu_until_it_ends_and_nobody_gets_the_rest_of_it():
    site = Site(inventory(node(8, 1)))
    holder = site.run(ONE_GPU, sched={"gpu_share": 0.5})
    site.drain(0, "gpu", 0)
    waiter = site.submit(ONE_GPU, sched={"gpu_share": 0.5})
    site.restart()
    site.free(holder)
    assert not holder.told and waiter.state == "waiting"


def test_a_whole_node_is_given_without_its_drained_gpu_and_last():
    site = Site(inventory(*[node(4, 2, memory=1024)] * 2))
    site.drain(0, "gpu", 1)
    first, second = site.run(nodes(1)), site.run(nodes(1))
    site.restart()
    assert (gpus_of(first), gpus_of(second)) == ({(1, 0): 1000, (1, 1): 1000}, {(0, 0): 1000})
    site.free(second)
    assert site.submit("node{x}/slot/[core;gpu=2]").state == "waiting"


def test_nobody_is_preempted_for_a_gpu_that_is_drained():
    site = Site(inventory(node(8, 2)))
    weak = [site.run(ONE_GPU, priority=1, preemptible_after=0) for _ in range(2)]
    site.drain(0, "gpu", ids(weak[1])[0])
    site.submit(ONE_GPU)
    assert [job.told for job in weak] == [["Evict"], []]


def test_a_drained_drive_is_passed_over():
    site = Site(inventory(node(), chassis=[([0], drives(2))]))
    site.drain("chassis/c0", "ssd", "ssd0")
    assert devices_of(site.run("slot/[core;ssd=100]")) == ["ssd1"]


def test_a_gpu_that_does_not_exist_cannot_be_drained():
    with pytest.raises(Refused, match="n0 has no GPU '7': its GPUs are 0-3"):
        Site(inventory(node(8, 4))).drain(0, "gpu", 7)


@pytest.mark.parametrize("policy", POLICIES)
def test_nodes_join_an_empty_cluster_one_by_one(policy):
    site = Site(inventory(growing=True), policy=policy)
    small, wide, with_gpu = (
        site.submit("slot/core"),
        site.submit(nodes(2)),
        site.submit("slot/[core;gpu;rdma]"),
    )
    states = []
    for rank, joining in enumerate([node(), node(), node(8), node(2, 1, counts={"rdma": 1})]):
        site.add(inventory(joining, first=rank))
        states.append(sum(job.state == "running" for job in (small, wide, with_gpu)))
    assert states == [1, 1, 2, 3]
    assert site.core.cluster.hosts.name(3) == "n3"


def test_a_busy_node_gains_gpus_and_then_loses_cores_and_memory_that_are_in_use():
    site = Site(inventory(node(4, memory=8192), growing=True))
    old = [site.run("slot/[core=2;memory=4]") for _ in range(2)]
    site.free(old[0])
    with_gpu = site.submit("slot/[core;gpu;memory=2]")
    site.add(inventory(node(4, 2, memory=8192)))
    assert with_gpu.state == "running"
    site.add(inventory(node(2, 2, memory=4096)))
    site.split()
    waiter = site.submit("slot/[core;memory=1]")
    assert waiter.state == "waiting"
    site.free(old[1])
    site.free(with_gpu, waiter)
    assert site.run(nodes(1)).lite == [("0", "0-1", "0-1")]


def test_a_rank_that_was_shrunk_does_not_come_back():
    site = Site(inventory(node(), node()))
    site.update(shrink="1")
    site.add(inventory(node(), node()))
    assert list(site.core.cluster.present) == list(site.core.cluster.up) == [0]


def test_a_node_that_joins_a_chassis_draws_on_its_drives():
    site = Site(inventory(node(), chassis=[([0], drives(2))]))
    jobs = [site.submit("[node{x}/slot/core;ssd=100]") for _ in range(2)]
    joining = inventory(node(), first=1, chassis=[([0, 1], ())])
    joining.topology.levels[0].stocks.clear()
    site.add(joining)
    assert [(job.nodes, devices_of(job)) for job in jobs] == [([0], ["ssd0"]), ([1], ["ssd1"])]


@pytest.mark.parametrize("cores", [(4, 4, 4), (2, 4, 8)])
def test_at_an_exclusive_site_every_node_is_whole_with_its_drives(cores):
    site = Site(inventory(*(node(each, stocks=drives(1), memory=1024) for each in cores)), exclusive=True)
    small, wide = site.run("slot/core", sched={"memory": "1M"}), site.run("slot=5/core")
    site.restart()
    for job in (small, wide):
        assert job.held == {key: size for key, size in site.sizes.items() if key[0] in job.nodes}
    assert len(wide.nodes) == (1 if 8 in cores else 2)
    assert site.core.running[wide.id].placement.only_whole_nodes


@pytest.mark.parametrize("chassis", [(), [([0, 1], ()), ([2], ())]])
def test_a_job_that_fits_one_idle_node_is_not_split(chassis):
    site = Site(inventory(node(4), node(2), node(4), chassis=chassis))
    site.run("slot/core=3")
    assert site.run("slot=4/core").nodes == [2]


def shape_for(shapes, **system):
    return shapes.get(parse_jobspec(jobspec("slot/core", **system)).request)


def test_no_shape_is_kept_for_a_refused_job():
    shapes = Shapes(Cluster(inventory(node())), 100)
    refused = weakref.ref(shape_for(shapes, constraints={"properties": ["absent"]}))
    gc.collect()
    assert refused() is None


def test_a_few_large_requests_crowd_the_cache_as_many_small_ones_do():
    shapes = Shapes(Cluster(inventory(node())), 100)
    for number in range(20):
        assert not shape_for(shapes, constraints={"properties": [f"^{number}" + "x" * 900_000]}).refusal
    assert shapes.crowded

import pytest

from fluxsched.formats.topology import GpuLink, Layout
from tests.core.world import World, machine, nodes, tree

NUMA = [{"cores": f"{15 * n}-{15 * n + 14}", "gpus": str(n)} for n in range(8)]
CLUSTER_A = machine(
    ("0-15", "0-119", "0-7"), scheduling=tree("0-15", {"socket": [{"numa": NUMA[:4]}, {"numa": NUMA[4:]}]})
)
PACKAGES = [
    {"cores": f"{24 * n}-{24 * n + 23}", "gpus": str(n), "memory": 126 if n else 125} for n in range(4)
]
CLUSTER_B = machine(("0-1151", "0-95", "0-3"), scheduling=tree("0-1151", {"socket": PACKAGES}))
RACKS = {"rack": ["0-3", "4-7", "8-11", "12-15"], "row": ["0-7", "8-15"]}

RFC_49_A = [
    ("slot=1/node=1/[core=8;gpu=1]", "0", "0-7", "0"),
    ("slot=1/node=1/[core=8;gpu=1]", "0", "15-22", "1"),
    ("node/slot=8/[core=15;gpu=1]", "1", "0-119", "0-7"),
    ("slot=4/node/core=120", "2-5", "0-119", ""),
    ("slot=1/node=1/core=4", "0", "8-11", ""),
    ("slot=1/node=1/[core=15;gpu=1]", "0", "30-44", "2"),
    ("node/slot=6/[core=15;gpu=1]", "6", "0-89", "0-5"),
    ("slot=1/node=1/[core=60;gpu=4]", "0", "60-119", "4-7"),
    ("slot=1/numa{x}", "0", "45-59", "3"),
    ("slot=1/socket{x}", "7", "0-59", "0-3"),
    ("slot=1/node{x}", "8", "0-119", "0-7"),
]
RFC_49_B = [
    ("slot=1/node=1/[core=24;gpu=1]", "0", "0-23", "0"),
    ("slot=1/node=1/[core=24;gpu=1]", "0", "24-47", "1"),
    ("node/slot=4/[core=24;gpu=1]", "1", "0-95", "0-3"),
    ("slot=4/node/[core=96;gpu=4]", "2-5", "0-95", "0-3"),
    ("slot=1/node=1/core=8", "0", "48-55", ""),
    ("slot=1/node=1/[core=24;gpu=1]", "0", "72-95", "3"),
    ("node/slot=3/[core=24;gpu=1]", "6", "0-71", "0-2"),
    ("slot=1/socket{x}", "6", "72-95", "3"),
    ("slot=1/node{x}", "7", "0-95", "0-3"),
]


@pytest.mark.parametrize(("inventory", "vectors"), [(CLUSTER_A, RFC_49_A), (CLUSTER_B, RFC_49_B)])
def test_rfc_49_vectors(inventory, vectors):
    world = World(inventory)
    for shape, *lite in vectors:
        assert world.run(shape).lite == [tuple(lite)], shape


def two_hives(ranks):
    hives = ([0, 2, 4, 6], [1, 3, 5, 7])
    links = tuple(GpuLink(a, b, "xgmi", 150) for hive in hives for a in hive for b in hive if a < b)
    return machine((ranks, "0-31", "0-7"), layouts=[(ranks, Layout(links=links))])


@pytest.mark.parametrize("shape", ["slot/[core;gpu=4]", "slot=4/[core;gpu]", "node/slot=2/[core=2;gpu=2]"])
def test_small_jobs_share_a_hive_so_that_four_gpus_get_the_other(shape):
    world = World(two_hives("0"))
    assert [world.run("slot/[core;gpu]").ids("gpu") for _ in range(3)] == [[0], [2], [4]]
    assert world.run(shape).ids("gpu") == [1, 3, 5, 7]


def test_a_whole_hive_elsewhere_beats_broken_ones_on_a_tighter_node():
    world = World(two_hives("0-1"))
    singles = [world.run("slot/[core;gpu]") for _ in range(8)]
    world.free(*singles[2:6])
    job = world.run("slot/[core;gpu=4]")
    assert (job.ranks, job.ids("gpu")) == ([1], [0, 2, 4, 6])


def test_partitions_of_one_card_go_together():
    world = World(machine(("0", "0-7", "0-5"), layouts=[("0", Layout(cards=(0b010101, 0b101010)))]))
    assert world.run("slot/[core;gpu=3]").ids("gpu") == [0, 2, 4]


def test_cores_in_each_of_several_sockets():
    assert World(CLUSTER_A).run("node/socket=2/slot/core=4").lite == [("0", "0-3,60-63", "")]


def test_memory_is_counted_and_survives_a_restart():
    world = World(CLUSTER_B)
    pin = {"constraints": {"ranks": ["0"]}}
    world.run("slot=2/[core;memory=100{unit:GB}]", **pin)
    mixed = world.run("node/[slot{a}/[core;memory=200];slot{b}/core=9]", **pin)
    world.restart()
    job = world.submit("slot/core", sched={"memory": "104G"}, **pin)
    assert job.state == "waiting"
    world.free(mixed)
    assert job.state == "running"


def test_best_fit_takes_the_tightest_node_that_holds_the_whole_job():
    world = World(machine(("0-2", "0-7")))
    for rank, cores in enumerate((7, 2, 5)):
        world.run(f"slot/core={cores}", constraints={"ranks": [str(rank)]})
    assert world.run("slot=3/core").ranks == [2]


def test_jobs_without_gpus_keep_off_gpu_nodes_while_others_have_room():
    world = World(machine(("0-1", "0-7", "0-3"), ("2-3", "0-7")))
    world.run("slot/[core;gpu]")
    assert [world.run(shape).ranks for shape in ("slot/core", nodes(1), "slot=9/core")] == [[2], [3], [0, 2]]


def test_a_job_goes_into_the_tightest_rack_and_then_the_fewest():
    world = World(machine(("0-15", "0-3"), levels=RACKS))
    world.run(nodes(3), constraints={"ranks": ["0,4-5"]})
    assert world.run(nodes(2)).ranks == [6, 7]
    assert world.run(nodes(6)).ranks == [8, 9, 10, 11, 12, 13]
    assert world.run("slot=10/core").ranks == [1, 2, 3]


def test_a_job_can_require_one_rack_and_backfill_respects_that():
    world = World(machine(("0-15", "0-3"), levels=RACKS))
    blockers = [world.run(nodes(1), 100 * (n + 1), constraints={"ranks": [str(4 * n)]}) for n in range(4)]
    job = world.submit(nodes(4), sched={"within": "rack"})
    assert min(world.run(nodes(9), 9000).ranks) == 5
    assert world.submit(nodes(1), 9000).state == "waiting"
    world.annotate()
    assert job.estimate == blockers[0].expiration
    world.next_end()
    assert job.ranks == [0, 1, 2, 3]


def test_a_job_can_be_spread():
    world = World(machine(("0-15", "0-3"), levels=RACKS))
    assert world.run(nodes(4), sched={"spread": "rack"}).ranks == [0, 4, 8, 12]
    assert world.run("rack=2/node=2/slot/core").ranks == [1, 2, 5, 6]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("slot=2-9:3/core=4", 32),
        ("slot=1,3,9/core=4", 12),
        ("node=2+:2:^/slot/core=3+", 32),
        ("slot=3+/core=3", 24),
    ],
)
def test_ranges_take_the_most_that_fits(shape, expected):
    assert len(World(machine(("0-3", "0-7"))).run(shape).ids("core")) == expected


@pytest.mark.parametrize(
    ("shape", "system", "words"),
    [
        (nodes(17), {}, "17 whole nodes, but the machine's 16 nodes (64 cores in all) can hold only 16"),
        ("slot/core=5", {}, "5 cores on one node, but the largest of the machine's 16 nodes has 4 cores"),
        ("slot/[core;gpu=2]", {}, "has 4 cores and 0 GPUs"),
        ("slot/[core;memory=2]", {}, "0 of the machine's 16 nodes have a known amount of memory"),
        ("slot/numa{x}", {}, "the most 'numa' on any of the machine's 16 nodes is 0"),
        (nodes(3), {"constraints": {"ranks": ["0-1"]}}, "the 2 of 16 nodes meeting its constraints"),
        (
            nodes(1),
            {"constraints": {"properties": ["x"]}},
            "0 of the machine's 16 nodes meet its constraints",
        ),
        (nodes(5), {"sched": {"within": "rack"}}, "the largest rack of 4 has 4 nodes"),
        (nodes(1), {"sched": {"within": "pod"}}, "levels above the node are: rack, row"),
        ("[slot=16{a}/core=3;slot{b}/core=2]", {}, "(50 cores at least), which cannot lie together"),
    ],
)
def test_a_denial_says_what_was_asked_for_and_what_exists(shape, system, words):
    job = World(machine(("0-15", "0-3"), levels=RACKS)).submit(shape, **system)
    assert job.state == "denied" and words in job.note


@pytest.mark.parametrize("blocks", [{}, {"block": ["0-11", "12-15"]}])
@pytest.mark.parametrize("shape", ["slot=5/core=4", "node=5/slot/core=4"])
def test_a_job_on_shared_nodes_takes_the_fewest_racks(shape, blocks):
    world = World(machine(("0-15", "0-7"), levels={"rack": ["0-3", "4-7", "8-11", "12-15"]} | blocks))
    world.run(nodes(8), constraints={"ranks": ["1,4-6,12-15"]})
    world.run("node=8/slot/core=4")
    assert world.run(shape).ranks == [7, 8, 9, 10, 11]

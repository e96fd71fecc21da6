import msgspec
import pytest
from structlog.testing import capture_logs

from fluxsched.formats.errors import FormatError
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.formats.topology import Stock, Topology
from fluxsched.importers.discovery import discover
from fluxsched.importers.overlay import TopologySettings, load_overlay
from tests.formats.samples import domains, graph, groups, resources, tree
from tests.importers import samples
from tests.importers.test_discovery import HARDWARE, needs_data


@pytest.fixture
def lay(tmp_path):
    samples.write_tree(tmp_path, {"node.xml": samples.hwloc(), "topology.conf": samples.SLURM})
    samples.write_tree(tmp_path / "kfd", samples.kfd())
    (tmp_path / "node.json").write_bytes(msgspec.json.encode(discover(tmp_path / "node.xml").to_r()))

    def lay(machine, counts=None, **settings):
        key = read_scheduling(machine)
        overlay = load_overlay(msgspec.convert(settings, TopologySettings), tmp_path, counts)
        return overlay(machine, key.topology if key else Topology())

    return lay


@pytest.mark.parametrize("source", ["node.xml", "node.json"])
def test_a_node_is_laid_over_its_hosts_and_cut_to_their_ids(lay, source):
    topology = lay(resources(cores="1-3", gpus="0-1"), nodes=[{"source": source, "hosts": "n[1-2,9]"}])
    [(ranks, layout)] = topology.layouts
    assert list(ranks) == list(topology.properties["a100"]) == [1, 2]
    assert domains(layout, "numa") == [(0b0010, 0b11), (0b1100, 0)]


def test_counted_threads_are_scaled_to_the_cores_of_r(lay):
    [(_, layout)] = lay(resources(cores="0-3"), nodes=[{"source": "kfd"}]).layouts
    assert domains(layout, "numa") == [(0b0011, 0b0011), (0b1100, 0b1100)]


def test_other_hosts_keep_what_the_key_said(lay):
    topology = lay(
        resources(scheduling=tree("0-3")), nodes=[{"source": "kfd", "hosts": "n0"}], levels={"rack": 3}
    )
    assert sorted((list(ranks), layout.memory) for ranks, layout in topology.layouts) == [
        ([0], 2048),
        ([1, 2, 3], 16384),
    ]
    assert groups(topology) == {"rack": {"rack0": [0, 1, 2], "rack1": [3]}}


def test_slurms_switches_and_blocks(lay):
    assert list(groups(lay(resources(), slurm="topology.conf")).items()) == [
        ("block", {"b0": [0], "b1": [1], "b2": [2]}),
        ("block2", {"b0..b1": [0, 1], "b2..b2": [2]}),
        ("switch", {"leaf0": [0, 1], "leaf1": [2, 3]}),
        ("switch2", {"top": [0, 1, 2, 3]}),
    ]


def test_slurms_levels_can_be_renamed_and_a_node_stays_with_its_first_switch(lay, tmp_path):
    (tmp_path / "fat").write_text("SwitchName=a Nodes=n[0-2]\nSwitchName=b Nodes=n[2-3]")
    assert groups(lay(resources(), slurm="fat", slurm_levels=["rack"])) == {
        "rack": {"a": [0, 1, 2], "b": [3]}
    }


def test_slurm_pads_each_id_by_itself_and_includes_other_files(lay, tmp_path):
    files = {
        "main": "INCLUDE parts/*.conf  # the leaves\nSwitchName=top Switches=a,b",
        "parts/a.conf": "SwitchName=a Nodes=n[01,5]\ninclude parts/more",
        "parts/more": "SwitchName=b Nodes=n[05,7]",
    }
    samples.write_tree(tmp_path, files)
    assert groups(lay(resources(hosts="n01,n5,n05,n7"), slurm="main"))["switch"] == {"a": [0, 1], "b": [2, 3]}


def test_blocks_without_sizes_are_joined_in_twos_and_fours(lay, tmp_path):
    (tmp_path / "blocks").write_text("".join(f"BlockName=b{n} Nodes=n{n}\n" for n in range(4)))
    found = groups(lay(resources(), slurm="blocks"))
    assert [list(found[level].values()) for level in ("block2", "block3")] == [
        [[0, 1], [2, 3]],
        [[0, 1, 2, 3]],
    ]


def test_slurms_yaml_gives_every_topology_and_the_default_first(lay, tmp_path):
    (tmp_path / "any").write_text("""---
- topology: debug
  tree: {switches: [{switch: a, nodes: "n[1-3]"}]}
- topology: racks
  block:
    block_sizes: [2, 4]
    blocks: [{block: b0, nodes: "n[0-1]"}, {block: b1, nodes: "n[2-3]"}]
- topology: fabric
  cluster_default: true
  tree:
    switches:
      - switch: top
        children: a
      - switch: a
        nodes: n[0-1]
- {topology: none, flat: true}
""")
    assert groups(lay(resources(), slurm="any")) == {
        "block": {"b0": [0, 1], "b1": [2, 3]},
        "block2": {"b0..b1": [0, 1, 2, 3]},
        "switch": {"a": [0, 1], "debug.a": [2, 3]},
        "switch2": {"top": [0, 1]},
    }


@pytest.mark.parametrize(
    ("hosts", "settings", "words"),
    [
        (
            "n[00-03]",
            {"slurm": "topology.conf"},
            "matches no host: it has 'n0', but the hosts are 'n[00-03]'",
        ),
        ("n[0-2],x", {"slurm": "topology.conf"}, "topology.conf leaves out 'x'"),
        ("n[0-3]", {"levels": {"rack": {"a": "m[0-3]"}}}, "topology.levels.rack matches no host"),
        ("n[0-3]", {"nodes": [{"source": "kfd", "hosts": "m0"}]}, "matches no host: it has 'm0'"),
        ("n[0-3]", {"level_counts": {"rack": {"ssd": 1}}}, "names the level 'rack', but there are no levels"),
    ],
)
def test_a_topology_that_misses_the_hosts_says_so(lay, hosts, settings, words):
    with capture_logs() as logged:
        lay(resources(hosts=hosts), **settings)
    [line] = logged
    assert line["log_level"] == "warning" and words in line["event"]


def test_counts_and_gpu_memory_are_added_to_what_the_key_said(lay):
    topology = lay(
        resources(cores="0-3", gpus="0-1", scheduling=graph(drives=1)),
        counts={"solver": 2},
        nodes=[
            {"source": "node.xml", "hosts": "n0"},
            {"hosts": "n[0-1]", "counts": {"nic": 2}, "gpu_memory": "1G"},
        ],
        level_counts={"rack": {"power": 5, "rack1": {"power": 7}}},
    )
    drive, nic = Stock("nvme", 50, "nvme0"), Stock("nic", 2)
    assert {
        rank: (own.memory, own.stocks, own.gpu_memory) for ranks, own in topology.layouts for rank in ranks
    } == {
        0: (4096, (drive, nic), (1024, 1024)),
        1: (8192, (drive, nic), (1024, 1024)),
        2: (8192, (drive,), ()),
        3: (8192, (drive,), ()),
    }
    assert topology.stocks == (Stock("solver", 2),)
    assert topology.levels[0].stocks["rack1"] == (
        Stock("ssd", 100, "/cluster0/rack1/ssd0"),
        Stock("power", 7),
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no SwitchName"),
        ("SwitchName=a Switches=b", "'b' is used"),
        ("SwitchName=a Switches=b\nSwitchName=b Switches=a", "under itself"),
        ("\nSwitchName=a Node=n0", "line 2: 'node'"),
        ("BlockName=a Nodes=n0\nBlockName=a Nodes=n1", "twice"),
        ("BlockName=a Nodes=n[0", "brackets"),
        ('BlockName="a Nodes=n0"', "line 1: expected a name"),
        ("BlockSizes=2,3", "multiple"),
        ("BlockName=a Nodes=a[0-9999]b[0-9999]", "more than"),
        (f"BlockName=a Nodes={'a' * 200}[0-999999]", "more than"),
        ("Include bad", "includes itself"),
        ("Include missing", "line 1: cannot read .*missing"),
        ("BlockName=a Nodes=n0\u200b", "zero width space"),
        ("- topology: a\n  tree: {switchs: []}", "unknown field `switchs`"),
        ("- {topology: a, flat: true}", "no tree and no blocks"),
    ],
)
def test_a_bad_topology_conf_is_named(lay, tmp_path, text, words):
    (tmp_path / "bad").write_text(text)
    with pytest.raises(FormatError, match=f"bad: .*{words}"):
        lay(resources(), slurm="bad")


@needs_data
@pytest.mark.parametrize(("name", "counts"), [("tree", [12, 6, 1]), ("block", [12, 6, 3])])
def test_real_topology_files(lay, name, counts):
    hosts = ",".join(f"srv[{row}{rack}01-{row}{rack}08]" for row in range(1, 7) for rack in (1, 2))
    topology = lay(
        resources("0-95", hosts=hosts), slurm=str(HARDWARE.parent / f"slurm/topograph-{name}.conf")
    )
    assert [len(level.groups) for level in topology.levels] == counts

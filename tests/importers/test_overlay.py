import msgspec
import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.formats.topology import Topology
from fluxsched.importers.discovery import discover
from fluxsched.importers.overlay import TopologySettings, load_overlay
from tests.formats.samples import domains, groups, resources, tree
from tests.importers import samples
from tests.importers.test_discovery import HARDWARE, needs_data


@pytest.fixture
def lay(tmp_path):
    samples.write_tree(tmp_path, {"node.xml": samples.hwloc(), "topology.conf": samples.SLURM})
    samples.write_tree(tmp_path / "kfd", samples.kfd())
    (tmp_path / "node.json").write_bytes(msgspec.json.encode(discover(tmp_path / "node.xml").to_r()))

    def lay(machine, **settings):
        key = read_scheduling(machine)
        overlay = load_overlay(msgspec.convert(settings, TopologySettings), tmp_path)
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
    assert [(list(ranks), layout.memory) for ranks, layout in topology.layouts] == [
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

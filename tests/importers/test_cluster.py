import msgspec
import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.importers.cluster import load_resources
from tests.formats.samples import domains, entry, groups
from tests.importers.samples import CLUSTER


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "cluster").write_text(text, "utf-8-sig", newline="\r\n")
        return load_resources(tmp_path / "cluster")

    return load


def test_groups_of_nodes(load):
    resources = load(CLUSTER)
    assert resources.entries == [entry("0-3", "0-7", "0-3"), entry("4-5", "0-15")]
    assert resources.to_r().execution.properties == {"amd": "0-3", "mi210": "0-3", "ssd": "4-5"}
    topology = read_scheduling(resources).topology
    [(_, layout)] = topology.layouts
    assert domains(layout, "socket") == [(0x0F, 0b0011), (0xF0, 0b1100)]
    assert domains(layout, "numa") == [(0x03, 1), (0x0C, 2), (0x30, 4), (0xC0, 8)]
    assert (layout.memory, [(link.first, link.second) for link in layout.links]) == (65536, [(0, 1), (2, 3)])
    assert list(groups(topology).items()) == [
        ("rack", {"a": [0, 1, 4], "b": [2, 3]}),
        ("row", {"row0": [0, 1, 2, 3, 4, 5]}),
    ]


def test_a_flat_machine_has_no_scheduling_key(load):
    assert load('[[nodes]]\nhosts = "n[0-9]"\ncores = 2\ngpus = 1').scheduling is None


def test_json_is_told_by_its_content(load):
    r = load(CLUSTER).to_r()
    assert load("\n" + msgspec.json.encode(r).decode()).to_r() == r


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "version = 2\nnew = 1", "upgrade"),
        ("cores = 16", "cpus = 16", "unknown field `cpus`"),
        ("cores = 16", "cores = ", "line 16"),
        ("cores = 8", "cores = 9", "in the nodes 'gpu.*evenly"),
        ("numa = 4", "numa = 1", "multiple of 2"),
        ('"2-3"]', '"2-4"]', "gpu_links"),
        ("cpu[0-1]", "cpu0,gpu1", "gpu1 is listed twice"),
        ('b = "gpu[2-3]"', 'b = "gpu[1-3]"', "gpu1 is in 'b' and in another"),
        ('b = "gpu[2-3]"', 'b = "gpu[2-4]"', "gpu4, which no group"),
        ("cpu[0-1]", "cpu[0-9999999]", "more than"),
        ('["ssd"]', "[" * 5000, "neither"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(load, old, new, words):
    with pytest.raises(FormatError, match=f"cluster: .*{words}"):
        load(CLUSTER.replace(old, new))

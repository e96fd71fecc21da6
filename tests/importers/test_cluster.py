import msgspec
import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.formats.extras import Extras
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.formats.topology import Stock
from fluxsched.importers.cluster import load_resources
from tests.formats import samples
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


COUNTED = """
[[nodes]]
hosts = "n[0-3]"
cores = 4
gpus = 2
gpu_memory = "80G"
mig = { 1 = ["3g.40gb", "1g.10gb"] }
counts = { nic = 2 }

[levels]
chassis = 2

[level_counts.chassis]
ssd = 4
chassis1 = { ssd = 8 }

[counts]
solver = 3
"""


def test_counts_gpu_memory_and_mig_instances(load):
    resources = load(COUNTED)
    key = read_scheduling(resources)
    [(_, layout)] = key.topology.layouts
    assert (layout.stocks, key.topology.stocks) == ((Stock("nic", 2),), (Stock("solver", 3),))
    assert key.topology.levels[0].stocks == {"chassis0": (Stock("ssd", 4),), "chassis1": (Stock("ssd", 8),)}
    assert (resources.entries[0].gpus, layout.gpu_memory) == (0b1101, (81920, 0, 40960, 10240))
    assert dict(layout.gpu_properties) == {"mig": 0b1100, "3g.40gb": 0b0100, "1g.10gb": 0b1000}


def test_a_nested_instance_has_only_the_counts_that_its_job_holds(load):
    part = read_scheduling(load(COUNTED)).part([entry("1", "0-1")], Extras([], [], {"solver": 2}))
    nested = read_scheduling(samples.resources("0", "0-1", "", part, nslots=1)).topology
    assert nested.stocks == (Stock("solver", 2),) and not any(layout.stocks for _, layout in nested.layouts)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("solver = 3", "solver = -1", ">= 0"),
        ("solver = 3", "solver = 1.5", "Expected `int`"),
        ("solver = 3", "nic = 3", "'nic' is both the cluster's and a node's"),
        ("solver = 3", "chassis = 3", "both a level's name and the cluster's"),
        ("nic = 2", "gpus = 2", "gpus cannot be a count"),
        ("nic = 2", '"a b" = 2', "a count's name"),
        ("level_counts.chassis", "level_counts.rack", "the level 'rack', but there are chassis"),
        ("chassis1 =", "chassis2 =", "'chassis2', which is no chassis"),
        ("{ 1 =", "{ 2 =", "mig names the card 2"),
        ("3g.40gb", "half", "not a MIG profile"),
        ("cores = 4", "cores\u00a0= 4", "line 4 has a no-break space"),
        ("cores = 4", '"cores\u200b" = 4', "zero width space"),
        ('"80G"', "\u201c80G\u201d", "left double quotation mark"),
    ],
)
def test_a_mistake_in_the_counts_or_an_invisible_one_is_named(load, old, new, words):
    with pytest.raises(FormatError, match=words):
        load(COUNTED.replace(old, new))


def test_an_invisible_character_in_json_is_named(load):
    with pytest.raises(FormatError, match="line 2 has a no-break space"):
        load('{"version": 1,\n\u00a0"execution": {}}')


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

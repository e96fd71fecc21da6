import pytest
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.formats.scheduling.treepool import write_treepool
from fluxsched.formats.topology import Domain, GpuLink, Layout, Level, Topology
from tests.formats.samples import TOPO, domains, entry, groups, resources, tree

RICH = Topology(
    [
        (
            BitMap(range(4)),
            Layout(
                (Domain("numa", 0x0F, 0b0011, 1024), Domain("numa", 0xF0, 0b1100, 1024)),
                2500,
                (GpuLink(0, 1, "xgmi", 150), GpuLink(0, 2, "pcie", 1), GpuLink(2, 3, "xgmi", 150)),
                (0b1100,),
            ),
        )
    ],
    [Level("rack", {"a": BitMap([0, 1]), "b": BitMap([2, 3])})],
)
RICH_KEY = write_treepool([entry("0-3", "0-7", "0-3")], RICH)


def only_layout(r):
    [(_, layout)] = read_scheduling(r).topology.layouts
    return layout


def test_no_key_is_no_topology():
    assert read_scheduling(resources()) is None


def test_domains_sum_up_their_children():
    layout = only_layout(resources(scheduling=tree("0-3")))
    assert domains(layout, "socket") == [(0x0F, 0b0011), (0xF0, 0b1100)]
    assert domains(layout, "numa") == [(0x03, 1), (0x0C, 2), (0x30, 4), (0xC0, 8)]
    assert (layout.memory, layout.domains[0].memory) == (16384, 8192)


def test_domains_listed_side_by_side_are_nested():
    topo = {"apu": [{"cores": "0-1"}, {"cores": "2-3"}], "socket": [{"cores": "0-3"}, {"cores": "4-7"}]}
    first, second = only_layout(resources(scheduling=tree("0-3", topo))).domains
    assert [child.cores for child in first.children] == [0x03, 0x0C]
    assert (second.type, second.children) == ("socket", ())


def test_a_plain_key_gives_exactly_the_trimmed_plain_key():
    key = tree("0-1")
    key["children"].append({"ranks": "2-3", "topo": {"cores": "0-7"}})
    part = read_scheduling(resources(scheduling=key)).part
    assert part([entry("1", "2-3", "1")]) == tree("1")
    assert part([entry("3", "0"), entry("0", "1")])["children"] == [
        {"ranks": "0", "topo": TOPO},
        {"ranks": "3", "topo": {"cores": "0-7"}},
    ]


def test_a_key_is_cut_to_what_r_has():
    r = resources("1-2", "2-6", "1,3", tree("0-3"))
    [(ranks, layout)] = read_scheduling(r).topology.layouts
    assert list(ranks) == [1, 2]
    assert domains(layout, "numa") == [(0x0C, 2), (0x30, 0), (0x40, 8)]


def test_what_the_rfc_lacks_survives_writing_and_reading():
    assert read_scheduling(resources(scheduling=RICH_KEY)).topology == RICH


def test_nothing_is_added_to_a_key_that_the_rfc_can_hold():
    plain = Topology([(BitMap([0]), Layout((Domain("socket", 1), Domain("socket", 2))))])
    assert write_treepool([entry("0-1", "0-1")], plain)["children"] == [
        {"ranks": "0", "topo": {"socket": [{"cores": "0"}, {"cores": "1"}]}},
        {"ranks": "1", "topo": {"cores": "0-1"}},
    ]


def test_a_nested_instance_maps_whole_nodes_by_position():
    key = tree("7")
    key["children"].append({"ranks": "5", "topo": {"cores": "0-7", "memory": 1}})
    nested = read_scheduling(resources("0-1", scheduling=key, nslots=2))
    assert {ranks.min(): layout.memory for ranks, layout in nested.topology.layouts} == {0: 1024, 1: 16384}
    assert nested.part([entry("1", "0")]) == tree("1")


@pytest.mark.parametrize("rank", ["0", "3"])
def test_a_nested_instance_leaves_out_cores_that_a_plain_key_cannot_place(rank):
    layout = only_layout(resources("0", "0-2", "2-3", tree(rank), nslots=1))
    assert layout.domains == ()


def test_a_nested_instance_leaves_out_a_key_that_lacks_some_of_its_nodes():
    assert read_scheduling(resources("0-1", scheduling=tree("1"), nslots=2)).topology.layouts == []


def test_an_extended_key_places_part_of_a_node_two_instances_down():
    part = read_scheduling(resources(scheduling=RICH_KEY)).part([entry("1-2", "3-5", "1-3")])
    nested = read_scheduling(resources("0-1", "0-2", "1-3", part, nslots=2))
    [(_, layout)] = nested.topology.layouts
    assert domains(layout, "numa") == [(0b001, 0b0010), (0b110, 0b1100)]
    assert layout.links == (GpuLink(2, 3, "xgmi", 150),)
    assert groups(nested.topology) == {"rack": {"a": [0], "b": [1]}}
    inner = read_scheduling(resources("0", "0-1", "2", nested.part([entry("1", "1-2", "2")]), nslots=1))
    assert domains(inner.topology.layouts[0][1], "numa") == [(0b11, 0b100)]
    assert groups(inner.topology) == {"rack": {"b": [0]}}


def test_racks_are_dropped_once_another_scheduler_has_trimmed_the_key():
    trimmed = RICH_KEY | {"children": [RICH_KEY["children"][0] | {"ranks": "2-3"}]}
    topology = read_scheduling(resources("0-1", scheduling=trimmed, nslots=2)).topology
    assert (topology.levels, topology.layouts[0][1]) == ([], RICH.layouts[0][1])


def deep(levels):
    topo = {"cores": "0"}
    for _ in range(levels):
        topo = {"a": [topo]}
    return topo


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ({"writer": "other:thing"}, "unknown writer 'other:thing'"),
        ({"writer": "TreePool", "children": [{"ranks": "0"}]}, "topo"),
        ({"writer": "TreePool", "children": tree("0-1")["children"] + tree("1")["children"]}, "in two"),
        (tree("0", {"cores": "3-1"}), "must ascend"),
        (tree("0", deep(40)), "32 levels"),
        (RICH_KEY | {"fluxsched": {"version": 2}}, "upgrade"),
    ],
)
def test_a_key_that_cannot_be_read_says_why(key, words):
    with pytest.raises(FormatError, match=words):
        read_scheduling(resources(scheduling=key))

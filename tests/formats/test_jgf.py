import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.formats.scheduling import read_scheduling
from tests.formats.samples import domains, entry, graph, groups, resources


def read(key, ranks="0-3", cores="0-3", gpus="0-1", **keys):
    return read_scheduling(resources(ranks, cores, gpus, key, **keys))


def paths(key):
    return [
        node["metadata"]["paths"]["containment"].removeprefix("/cluster0") for node in key["graph"]["nodes"]
    ]


@pytest.mark.parametrize("writer", [{}, {"writer": "fluxion"}, {"writer": "fluxion:jgf"}])
def test_a_graph_gives_racks_sockets_memory_and_properties(writer):
    key = read(graph() | writer)
    [(ranks, layout)] = key.topology.layouts
    assert (list(ranks), layout.memory) == ([0, 1, 2, 3], 8192)
    assert domains(layout, "socket") == [(0b0011, 1), (0b1100, 2)]
    assert groups(key.topology) == {"rack": {"rack0": [0, 1], "rack1": [2, 3]}}
    assert list(key.topology.properties["odd"]) == [1, 3]
    assert list(key.part([entry("0", "0")])) == ["graph"], "Fluxion refuses these writers"


def test_a_grant_has_its_own_vertices_and_those_above_them():
    part = read(graph()).part([entry("3", "1-3", "1")])
    node = "/rack1/n3"
    inside = ["0", "0/core1", "1", "1/core2", "1/core3", "1/gpu1", "1/memory1"]
    assert paths(part) == ["", "/rack1", node, *(f"{node}/socket{each}" for each in inside)]
    ids = [vertex["id"] for vertex in part["graph"]["nodes"]]
    assert [edge["target"] for edge in part["graph"]["edges"]] == ids[1:]
    assert {edge["source"] for edge in part["graph"]["edges"]} <= set(ids)


@pytest.mark.parametrize("hosts", ["n[1,2]", "same,same"])
def test_a_nested_instance_reads_a_grant_and_grants_in_its_own_ids(hosts):
    part = read(graph()).part([entry("1-2", "1-2", "1")])
    nested = read(part, "0-1", "0-1", "1", hosts=hosts, nslots=2)
    assert domains(nested.topology.layouts[0][1], "socket") == [(0b01, 0), (0b10, 2)]
    assert groups(nested.topology) == {"rack": {"rack0": [0], "rack1": [1]}}
    inner = nested.part([entry("1", "1")])
    assert paths(inner)[-1] == "/rack1/n2/socket1/core1"
    assert [(node["metadata"]["rank"], node["metadata"]["id"]) for node in inner["graph"]["nodes"][2:]] == [
        (1, 2),
        (1, 1),
        (1, 1),
    ]


def test_host_names_outrank_ranks():
    assert groups(read(graph(), hosts="n[3,2,1,0]").topology)["rack"] == {"rack1": [0, 1], "rack0": [2, 3]}


def test_nodes_that_r_excludes_are_left_out():
    assert groups(read(graph(), "2-3").topology) == {"rack": {"rack1": [2, 3]}}


def test_only_containment_counts():
    key = graph()
    edges = key["graph"]["edges"]
    back = [
        {"source": e["target"], "target": e["source"], "metadata": {"name": {"containment": "in"}}}
        for e in edges
    ]
    power = {"source": "1", "target": edges[-1]["target"], "metadata": {"subsystem": "power"}}
    key["graph"]["edges"] = [power, *back, *edges]
    assert read(key).topology == read(graph()).topology


def test_switches_over_switches_are_separate_levels():
    key = graph()
    for node in key["graph"]["nodes"]:
        if node["metadata"]["type"] in ("rack", "cluster"):
            node["metadata"]["type"] = "switch"
    assert groups(read(key).topology) == {
        "switch": {"switch0": [0, 1], "switch1": [2, 3]},
        "switch2": {"switch0": [0, 1, 2, 3]},
    }


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        ({"nodes": []}, "lists of nodes and edges"),
        ({"nodes": [], "edges": [{"source": "0", "target": "1"}]}, "lacks a vertex"),
        ({"nodes": [{"id": "0", "metadata": {"type": "node"}}] * 2, "edges": []}, "two vertices"),
    ],
)
def test_a_broken_graph_says_why(broken, words):
    with pytest.raises(FormatError, match=words):
        read({"graph": broken})

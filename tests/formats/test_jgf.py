import gc
import tracemalloc

import msgspec
import pytest
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError
from fluxsched.formats.extras import Extras, Share
from fluxsched.formats.resource_set import parse_resource_set
from fluxsched.formats.scheduling import condense, granted_devices, read_scheduling
from fluxsched.formats.topology import Device, Stock
from tests.formats.samples import domains, entry, graph, groups, raw_r, resources

SSD = Device("ssd", "/cluster0/rack1/ssd1")
NVME = Device("nvme", "nvme1", 3)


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


def vertex(key, path):
    return key["graph"]["nodes"][paths(key).index(path)]["metadata"]


def claimed(key):
    return [path for path in paths(key) if vertex(key, path).get("exclusive")]


def test_drives_belong_to_their_node_or_their_group():
    key = graph(drives=2)
    for path in "/rack0/ssd1", "/rack1/n2/nvme0", "/rack1/n3/socket1/gpu1":
        vertex(key, path)["status"] = 1
    topology = read(key).topology
    assert [layout.stocks for _, layout in topology.layouts] == [
        (Stock("nvme", 50, "nvme0"), Stock("nvme", 50, "nvme1"))
    ]
    assert topology.levels[0].stocks["rack1"] == tuple(
        Stock("ssd", 100, f"/cluster0/rack1/ssd{n}") for n in (0, 1)
    )
    assert {device for device, _ in topology.drained} == {
        Device("ssd", "/cluster0/rack0/ssd1"),
        Device("nvme", "nvme0", 2),
        Device("gpu", "1", 3),
    }
    without_rack0 = read(key, "2-3").topology
    assert (list(without_rack0.levels[0].stocks), without_rack0.stocks) == (["rack1"], ())


def test_a_grant_names_its_drives_and_they_are_found_again_by_path():
    key = read(graph(drives=2))
    part = key.part([entry("3", "0")], Extras([], [SSD, NVME], {}))
    assert claimed(part) == ["/rack1/n3/nvme1", "/rack1/n3/socket0/core0", "/rack1/ssd1"]
    assert vertex(part, "/rack1/ssd1")["rank"] == -1
    assert granted_devices(msgspec.json.encode(raw_r("3", scheduling=part)), key) == [NVME, SSD]
    assert granted_devices(msgspec.json.encode(raw_r("3")), key) == []


def test_a_path_names_nodes_or_devices():
    key = read(graph(drives=2))
    assert key.find("/cluster0/rack1") == (BitMap([2, 3]), [Device("ssd", "/cluster0/rack1/ssd0"), SSD])
    assert key.find(SSD.id) == (BitMap(), [SSD])
    assert key.find("/cluster0/rack1/n3") == (BitMap([3]), [])
    assert key.find("/cluster0/rack1/n3/socket1") == (BitMap(), [Device("gpu", "1", 3)])
    assert key.find("/cluster0/rack1/n3/nvme2") is key.find("/elsewhere") is None


def test_a_shared_gpu_is_not_claimed():
    part = read(graph()).part([entry("0", "0", "0")], Extras([Share("gpu", 0, 0, 250)], [], {}))
    assert "/rack0/n0/socket0/gpu0" in paths(part) and claimed(part) == ["/rack0/n0/socket0/core0"]


def test_the_shorthand_stops_at_a_whole_node():
    key = read_scheduling(resources("0-3", "0-3", "0-1", graph()), "rv1_shorthand")
    whole = key.part([entry("0-1", "0-3", "0-1")])
    assert (whole["writer"], paths(whole)[2:]) == ("fluxion:jgf_shorthand", claimed(whole))
    assert claimed(whole) == ["/rack0/n0", "/rack0/n1"]
    assert key.part([entry("0", "0")]) == read(graph()).part([entry("0", "0")])


def spell_ids_out(key):
    for node in key["graph"]["nodes"]:
        node["id"] = f"v{node['id']}"
    for edge in key["graph"]["edges"]:
        edge.update(source=f"v{edge['source']}", target=f"v{edge['target']}")


def spell_as_of_old(key):
    for node in key["graph"]["nodes"]:
        node["metadata"] |= {"uniq_id": int(node["id"]), "exclusive": True}
        node["metadata"]["paths"]["power"] = "/pdu" + node["metadata"]["paths"]["containment"]
    for edge in key["graph"]["edges"]:
        edge["metadata"] = {"name": {"containment": "contains"}}


def make_one_node_differ(key):
    vertex(key, "/rack1/n2/socket0/memory0")["size"] = 9


@pytest.mark.parametrize(
    "change",
    [spell_ids_out, spell_as_of_old, make_one_node_differ, lambda key: key["graph"]["nodes"].reverse()],
)
def test_granting_everything_gives_the_graph_back(change):
    def plain(key):
        nodes = {each["id"]: each["metadata"] | {"exclusive": None} for each in key["graph"]["nodes"]}
        return nodes, {edge["target"]: edge for edge in key["graph"]["edges"]}

    key = graph()
    change(key)
    assert plain(read(key).part([entry("0-3", "0-3", "0-1")])) == plain(key)


def test_a_long_graph_is_kept_as_one_node_of_each_kind():
    text = msgspec.json.encode(raw_r("0-127", "0-95", "0-1", graph(8, 16, 48, drives=1)))
    tracemalloc.start()
    try:
        key = read_scheduling(parse_resource_set(text))
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < len(text) / 5
    finally:
        tracemalloc.stop()
    machine = parse_resource_set(text)
    condense(machine)
    short = msgspec.json.encode(machine.to_r())
    again = read_scheduling(parse_resource_set(short))
    assert len(short) < len(text) / 20 and again.topology == key.topology
    assert again.part([entry("77", "50")]) == key.part([entry("77", "50")])
    assert paths(key.part([entry("77", "50")]))[-1] == "/rack4/n77/socket1/core50"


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

"""Small resource sets and graphs."""

from fluxsched.formats.idset import parse_idset, parse_mask
from fluxsched.formats.resource_set import Entry, parse_resource_set

TOPO = {
    "storage": [{"path": "/ssd", "capacity": 2, "unit": "TiB"}],
    "socket": [
        {"numa": [{"cores": "0-1", "gpus": "0", "memory": 4}, {"cores": "2-3", "gpus": "1", "memory": 4}]},
        {"numa": [{"cores": "4-5", "gpus": "2", "memory": 4}, {"cores": "6-7", "gpus": "3", "memory": 4}]},
    ],
}


def raw_r(ranks="0-3", cores="0-7", gpus="0-3", scheduling=None, hosts=None, **execution):
    lite = [{"rank": ranks, "children": {"core": cores} | ({"gpu": gpus} if gpus else {})}]
    execution |= {"R_lite": lite, "nodelist": [hosts or f"n[{ranks}]"]}
    return {"version": 1, "execution": execution} | ({"scheduling": scheduling} if scheduling else {})


def resources(*args, **keys):
    return parse_resource_set(raw_r(*args, **keys))


def entry(ranks, cores, gpus=""):
    return Entry(parse_idset(ranks), parse_mask(cores), parse_mask(gpus))


def tree(ranks, topo=TOPO):
    return {"writer": "TreePool", "children": [{"ranks": ranks, "topo": topo}]}


def graph(racks=2, nodes=2, cores=2, drives=0):
    """Fluxion's graph of racks of nodes. Each node has two sockets, with `cores`, a GPU and 4 GB each.

    Each rack has so many `drives` of the type ssd, and each node as many of the type nvme.
    """
    vertices, edges = [], []

    def add(parent, kind, number, **metadata):
        above = parent["metadata"]["paths"]["containment"] if parent else ""
        paths = {"containment": f"{above}/{metadata.get('name', f'{kind}{number}')}"}
        vertices.append(
            {"id": str(len(vertices)), "metadata": {"type": kind, "id": number, "paths": paths} | metadata}
        )
        if parent:
            edges.append({"source": parent["id"], "target": vertices[-1]["id"]})
        return vertices[-1]

    cluster = add(None, "cluster", 0)
    for number in range(racks):
        rack = add(cluster, "rack", number)
        for drive in range(drives):
            add(rack, "ssd", drive, size=100, unit="GiB")
        for rank in range(number * nodes, (number + 1) * nodes):
            node = add(
                rack, "node", rank, name=f"n{rank}", rank=rank, properties={"odd": ""} if rank % 2 else {}
            )
            for drive in range(drives):
                add(node, "nvme", drive, rank=rank, size=50, unit="GiB")
            for half in range(2):
                socket = add(node, "socket", half, rank=rank)
                for core in range(half * cores, (half + 1) * cores):
                    add(socket, "core", core, rank=rank)
                add(socket, "gpu", half, rank=rank)
                add(socket, "memory", half, rank=rank, size=4, unit="GB")
    return {"graph": {"nodes": vertices, "edges": edges}}


def domains(layout, kind):
    """The (cores, GPUs) of each domain of this type, as masks."""
    found, pending = [], list(layout.domains)
    while pending:
        domain = pending.pop(0)
        found += [(domain.cores, domain.gpus)] if domain.type == kind else []
        pending += domain.children
    return found


def groups(topology):
    return {
        level.type: {name: list(ranks) for name, ranks in level.groups.items()} for level in topology.levels
    }

"""Reads what only a Fluxion that is still loaded knows: its services' marks, and the drives of its jobs."""

from msgspec import Raw, Struct, field
from pyroaring import BitMap

from fluxsched.core import Cluster
from fluxsched.fluxion.broker import Broker
from fluxsched.fluxion.graph_paths import find_part
from fluxsched.fluxion.site import Marked
from fluxsched.fluxion.tables import RESOURCE
from fluxsched.formats.resource_set import R, ResourceSet, read_properties
from fluxsched.formats.scheduling import SchedulingKey
from fluxsched.formats.topology import Device


class _Metadata(Struct, gc=False):
    type: str
    paths: dict[str, str]
    rank: int = -1


class _Vertex(Struct, gc=False):
    metadata: _Metadata


class _Graph(Struct):
    nodes: list[_Vertex] = []


class _Jgf(Struct):
    graph: _Graph


class _FoundGraph(Struct):
    R: _Jgf | None = None


class _FoundPart(Struct):
    R: Raw


class _FoundNodes(Struct):
    found: R | None = field(default=None, name="R")


async def read_marks(
    broker: Broker, resources: ResourceSet, key: SchedulingKey | None, cluster: Cluster
) -> Marked:
    """`cluster` has the nodes up that Flux has."""
    down = await broker.get(_FoundGraph, f"{RESOURCE}.find", {"criteria": "status=down", "format": "jgf"})
    marked = _read_down([each.metadata for each in down.R.graph.nodes] if down.R else [], key, cluster)
    wish = {"criteria": "status=up or status=down", "format": "rv1_nosched"}
    nodes = (await broker.get(_FoundNodes, f"{RESOURCE}.find", wish)).found
    written = (nodes and nodes.execution.properties) or {}
    theirs: dict[str, BitMap] = {}
    for name, ranks in read_properties(written).items():
        name = name if name in resources.properties else name.partition("=")[0]
        theirs[name] = theirs.get(name, BitMap()) | ranks
    for name, ranks in theirs.items():
        if added := (ranks & cluster.ranks) - cluster.properties.get(name, BitMap()):
            marked.properties[name] = {cluster.hosts.name(rank): True for rank in added}
    return marked


async def read_held(broker: Broker, job: int, key: SchedulingKey) -> tuple[Device, ...]:
    """Under `rv1_nosched` only Fluxion knows which drives it has granted."""
    wish = {"criteria": f"jobid-alloc={job}", "format": "jgf"}
    part = (await broker.get(_FoundPart, f"{RESOURCE}.find", wish)).R
    return () if part == Raw(b"null") else tuple(key.devices_in(part))


def _read_down(vertices: list[_Metadata], key: SchedulingKey | None, cluster: Cluster) -> Marked:
    """Fluxion lists what is down, all below it and all above it, and does not say which was marked."""
    down = BitMap(each.rank for each in vertices if each.type == "core" and each.rank >= 0)
    kinds = {each.paths.get("containment", ""): each.type for each in vertices if each.type != "core"}
    parts = {path: part for path in sorted(kinds) if (part := find_part(path, key, cluster))}
    parents = {path.rpartition("/")[0] for path in kinds}
    leaves = (part for path, part in parts.items() if path not in parents and not part.ranks)
    marked, explained = Marked(down={each for part in leaves for each in part.devices}), BitMap()
    listed = marked.down.copy()
    for path, (ranks, devices) in parts.items():  # a group comes before its members
        unexplained = len((ranks & cluster.up) - explained)
        if ranks <= down and listed.issuperset(devices) and unexplained > (kinds[path] != "node"):
            marked.nodes.add(path)
            marked.down.difference_update(devices)
            explained |= ranks
    marked.down = {each for each in marked.down if each.rank is None or each.rank not in down}
    marked.up = {device for device, _ in key.topology.drained} - listed if key else set()
    return marked

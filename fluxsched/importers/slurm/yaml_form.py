"""Slurm's topology.yaml: a list of topologies, for the cluster and for its partitions."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.invisible import invisible_cause
from fluxsched.importers.slurm.topology import Names, SlurmTopology
from fluxsched.importers.yaml_documents import parse_documents

_Hostlist = str | list[str] | None


class _Switch(Struct, forbid_unknown_fields=True):
    switch: str | int
    children: _Hostlist = None
    nodes: _Hostlist = None


class _Tree(Struct, forbid_unknown_fields=True):
    switches: list[_Switch]


class _Block(Struct, forbid_unknown_fields=True):
    block: str | int
    nodes: _Hostlist = None


class _Blocks(Struct, forbid_unknown_fields=True):
    blocks: list[_Block]
    block_sizes: list[Annotated[int, Meta(ge=1)]] | None = None


class _Topology(Struct, forbid_unknown_fields=True):
    topology: str | int
    cluster_default: bool = False
    tree: _Tree | None = None
    block: _Blocks | None = None
    flat: Any = None
    ring: Any = None
    torus3d: Any = None


def read_yaml(text: str) -> list[SlurmTopology]:
    try:
        listed = [
            each for document in parse_documents(text) for each in msgspec.convert(document, list[_Topology])
        ]
    except msgspec.ValidationError as fault:
        raise FormatError(f"it is not Slurm's YAML topology: {fault}{invisible_cause(fault, text)}") from None
    names = Names()
    found = []
    for each in sorted(listed, key=lambda each: not each.cluster_default):
        try:
            found.append(_read(each, names))
        except FormatError as fault:
            raise FormatError(f"in the topology {quoted(each.topology)}: {fault}") from None
    if not any(found):
        raise FormatError("its YAML has no tree and no blocks, and only those make levels")
    return found


def _read(written: _Topology, names: Names) -> SlurmTopology:
    topology = SlurmTopology(names, str(written.topology))
    for switch in written.tree.switches if written.tree else ():
        topology.add_switch(str(switch.switch), _joined(switch.nodes), _joined(switch.children))
    if written.block:
        topology.set_block_sizes(written.block.block_sizes or ())
        for block in written.block.blocks:
            topology.add_block(str(block.block), _joined(block.nodes))
    topology.finish()
    return topology


def _joined(hosts: _Hostlist) -> str:
    return ",".join(hosts) if isinstance(hosts, list) else hosts or ""

"""Finds nodes and devices by their paths in Fluxion's graph."""

import re
from typing import NamedTuple

from pyroaring import BitMap

from fluxsched.core import Cluster
from fluxsched.formats.idset import bits
from fluxsched.formats.scheduling import SchedulingKey
from fluxsched.formats.topology import Device

_ROOT = "/cluster0"  # of the graph that Fluxion makes from an R that has none
_IN_ROOT = re.compile(rf"{_ROOT}/([\w.-]+)(?:/(gpu[0-9]+))?", re.ASCII)


class Part(NamedTuple):
    """What is at a path or below it. The devices inside its nodes are left out."""

    ranks: BitMap
    devices: list[Device]


def find_part(path: str, key: SchedulingKey | None, cluster: Cluster) -> Part | None:
    if key and (found := key.find(path)):
        return Part(*found)
    if path == _ROOT:
        return Part(cluster.ranks, [])
    if not (inside := _IN_ROOT.fullmatch(path)) or not (ranks := cluster.hosts.ranks(inside[1])):
        return None
    if not inside[2]:
        return Part(ranks, [])
    gpus = [Device("gpu", str(gpu), rank) for rank in ranks for gpu in bits(cluster.type_of[rank].gpu_ids)]
    devices = [gpu for gpu in gpus if inside[2] == f"gpu{gpu.id}"]
    return Part(BitMap(), devices) if devices else None

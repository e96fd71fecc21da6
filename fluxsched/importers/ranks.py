"""Gives each host the rank that it has always had, wherever it now stands in the cluster file."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError
from fluxsched.formats.hostlist import HostMap, compress_hosts, expand_hostlist
from fluxsched.formats.idset import format_idset, parse_idset
from fluxsched.formats.resource_set import Entry, ResourceSet, merge_entries
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.formats.scheduling.treepool import TreePoolKey, write_treepool

_Hosts = dict[int, str]  # by rank


class Roster(Struct):
    """Every host that has ever had a rank, so that no rank is used for two."""

    ranks: str = ""
    hosts: str = ""

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]]) -> "Roster":
        """From idsets, each with its hostlist."""
        return _roster({rank: name for ranks, hosts in pairs for rank, name in _read(ranks, hosts).items()})


def _read(ranks: str, hosts: str) -> _Hosts:
    return dict(zip(parse_idset(ranks), expand_hostlist(hosts), strict=False))


def _roster(hosts: _Hosts) -> Roster:
    return Roster(format_idset(BitMap(hosts)), compress_hosts(hosts[rank] for rank in sorted(hosts)))


def keep_ranks(resources: ResourceSet, roster: Roster) -> tuple[ResourceSet, Roster]:
    """A new host keeps the file's rank if that was never used, and otherwise gets one above all others."""
    listed = Roster(format_idset(resources.ranks), resources.hosts.hostlist(resources.ranks))
    if roster in (listed, Roster()):
        return resources, listed
    known, hosts = _read(roster.ranks, roster.hosts), _read(listed.ranks, listed.hosts)
    earlier: dict[str, list[int]] = {}
    for rank, name in reversed(known.items()):
        earlier.setdefault(name, []).append(rank)  # a test cluster may have many ranks on one host
    moves = {rank: earlier[name].pop() for rank, name in hosts.items() if earlier.get(name)}
    moves |= {rank: rank for rank in hosts if rank not in moves and rank not in known}
    unused = max([*known, *moves.values()], default=-1) + 1
    moves |= {rank: new for new, rank in enumerate([each for each in hosts if each not in moves], unused)}
    hosts = {moves[rank]: name for rank, name in hosts.items()}
    if any(rank != new for rank, new in moves.items()):
        resources = _renumbered(resources, moves, _roster(hosts).hosts)
    return resources, _roster(known | hosts)


def _renumbered(resources: ResourceSet, moves: dict[int, int], nodelist: str) -> ResourceSet:
    def moved(ranks: BitMap) -> BitMap:
        return BitMap(map(moves.__getitem__, ranks))

    ranks = moved(resources.ranks)
    entries = merge_entries(Entry(moved(each.ranks), each.cores, each.gpus) for each in resources.entries)
    scheduling = resources.scheduling  # Fluxion's graph finds its nodes by their names
    with suppress(FormatError):  # the scheduler says what is wrong with a key, and does without
        if isinstance(key := read_scheduling(resources), TreePoolKey):
            levels = [
                replace(level, groups={name: moved(group) for name, group in level.groups.items()})
                for level in key.topology.levels
            ]
            layouts = [(moved(having), layout) for having, layout in key.topology.layouts]
            scheduling = write_treepool(entries, replace(key.topology, layouts=layouts, levels=levels))
    return replace(
        resources,
        entries=entries,
        ranks=ranks,
        hosts=HostMap(ranks, [nodelist]),
        properties={name: moved(having) for name, having in resources.properties.items()},
        scheduling=scheduling,
    )

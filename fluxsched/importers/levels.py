"""Racks and other levels as cluster files and the daemon's configuration write them."""

from typing import Annotated

from msgspec import Meta
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.formats.topology import Level

# For each level: the hostlist of each group, or how many consecutive nodes make a group.
Levels = dict[str, dict[str, str] | Annotated[int, Meta(ge=1, le=2**32)]]


def read_levels(levels: Levels, resources: ResourceSet) -> list[Level]:
    """Hosts that the machine lacks are left out."""
    found = []
    for kind, groups in levels.items():
        if isinstance(groups, int):
            starts = range(0, resources.ranks.max() + 1 if resources.ranks else 0, groups)
            members = {
                f"{kind}{at}": BitMap(range(start, min(start + groups, starts.stop))) & resources.ranks
                for at, start in enumerate(starts)
            }
        else:
            members = {name: resources.hosts.ranks(hosts) for name, hosts in groups.items()}
        seen = BitMap()
        for name, ranks in members.items():
            if twice := seen & ranks:
                host = resources.hosts.name(twice.min())
                raise FormatError(
                    f"{host} is in {quoted(name)} and in another group of the level {quoted(kind)}"
                )
            seen |= ranks
        found.append(Level(kind, members))
    return found


def smallest_first(levels: list[Level]) -> list[Level]:
    """Without empty groups and levels."""
    kept = []
    for level in levels:
        groups = {name: ranks for name, ranks in level.groups.items() if ranks}
        kept.append(
            Level(level.type, groups, {name: own for name, own in level.stocks.items() if name in groups})
        )
    return sorted(
        (level for level in kept if level.groups), key=lambda level: max(map(len, level.groups.values()))
    )

"""Named amounts, such as licences, as cluster files and the daemon's configuration write them."""

import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.topology import Level, Stock, Topology

MAX_COUNTS = 256

Counts = Annotated[dict[str, Annotated[int, Meta(ge=0, le=2**60)]], Meta(max_length=MAX_COUNTS)]
# For each level: the counts of every group, and tables for the groups that differ.
LevelCounts = dict[str, dict[str, Annotated[int, Meta(ge=0, le=2**60)] | Counts]]

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_./-]{0,127}")
_BUILT_IN = {"node", "slot", "core", "gpu", "memory", "socket", "numa", "numanode", "cluster"}
_OWN_KEYS = {"cores", "gpus", "nodes"}


def check_count_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise FormatError(
            f"a count's name is a letter, then letters, digits or any of _./-, not {quoted(name)}"
        )
    if name in _BUILT_IN | _OWN_KEYS:
        raise FormatError(f"{name} cannot be a count: it is a resource of its own")


def read_counts(counts: Counts) -> tuple[Stock, ...]:
    for name in counts:
        check_count_name(name)
    return tuple(Stock(name, size) for name, size in sorted(counts.items()))


def overlaid(stocks: Iterable[Stock], counts: Iterable[Stock]) -> tuple[Stock, ...]:
    """The counts replace all stocks of their names."""
    by_name = {count.type: count for count in counts}
    return (*(stock for stock in stocks if stock.type not in by_name), *by_name.values())


def with_level_counts(levels: list[Level], counts: LevelCounts) -> list[Level]:
    by_type = {level.type: level for level in levels}
    for kind, table in counts.items():
        if kind not in by_type:
            known = f"there are {', '.join(by_type)}" if by_type else "there are no levels"
            raise FormatError(f"level_counts names the level {quoted(kind)}, but {known}")
        level = by_type[kind]
        usual = {name: size for name, size in table.items() if isinstance(size, int)}
        unusual = {name: own for name, own in table.items() if not isinstance(own, int)}
        if unknown := unusual.keys() - level.groups.keys():
            raise FormatError(f"level_counts names the group {quoted(min(unknown))}, which is no {kind}")
        stocks = {
            name: own
            for name in level.groups
            if (own := overlaid(level.stocks.get(name, ()), read_counts(usual | unusual.get(name, {}))))
        }
        by_type[kind] = Level(kind, level.groups, stocks)
    return list(by_type.values())


def check_scopes(topology: Topology) -> None:
    """A job names a count without saying whose it is, so one name must not mean two things."""
    scopes = {
        "the cluster's": topology.stocks,
        "a node's": [stock for _, layout in topology.layouts for stock in layout.stocks],
    } | {
        f"a {level.type}'s": [stock for own in level.stocks.values() for stock in own]
        for level in topology.levels
    }
    owners = {level.type: "a level's name" for level in topology.levels}
    for scope, stocks in scopes.items():
        for name in sorted({stock.type for stock in stocks if not stock.id}):
            if owners.setdefault(name, scope) != scope:
                raise FormatError(f"the count {quoted(name)} is both {owners[name]} and {scope}: rename one")

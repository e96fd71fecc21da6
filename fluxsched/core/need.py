"""A part of a request, tied to the nodes of this machine that could ever hold it."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core.levels import Groups
from fluxsched.core.machine import Machine, union
from fluxsched.core.parts import Grouped, Part, Unit
from fluxsched.formats.errors import FormatError, quoted


class Need(Struct, eq=False):
    unit: Unit
    count: int
    per_node: int
    eligible: BitMap
    whole: bool  # each unit is a whole node
    least: tuple[int, int, int]  # the cores, GPUs and memory that a unit takes at least
    spread: Groups | None = None
    roomy: bool = False  # take the emptiest nodes, not the fullest


class GroupedNeed(Struct, eq=False):
    level: Groups
    count: int
    needs: "list[Need | GroupedNeed]"
    eligible: BitMap


AnyNeed = Need | GroupedNeed


def level_named(machine: Machine, name: str) -> Groups:
    if name not in machine.level_named:
        known = ", ".join(machine.level_named) or "none"
        raise FormatError(f"asks for {quoted(name)}, but the machine's levels above the node are: {known}")
    return machine.level_named[name]


def resolve(
    machine: Machine, part: Part | Grouped, matching: BitMap, spread: Groups | None = None
) -> AnyNeed:
    """`matching` are the nodes that meet the job's constraint."""
    if isinstance(part, Grouped):
        needs = [resolve(machine, inner, matching) for inner in part.parts]
        level = level_named(machine, part.level)
        return GroupedNeed(level, part.count, needs, union(need.eligible for need in needs))
    unit = part.unit
    hosts = [
        kind for kind in machine.kinds if kind.capacity(kind.full, unit, 1) and kind.ranks.intersect(matching)
    ]
    fills = all(
        (kind.cores, kind.gpus, kind.memory) == (unit.cores, unit.gpus, unit.memory) for kind in hosts
    )
    eligible = (
        matching if len(hosts) == len(machine.kinds) else matching & union(kind.ranks for kind in hosts)
    )
    leasts = [kind.least(unit) for kind in hosts] or [(unit.cores, unit.gpus, unit.memory)]
    least = (
        min(each[0] for each in leasts),
        min(each[1] for each in leasts),
        min(each[2] for each in leasts),
    )
    return Need(unit, part.count, part.per_node, eligible, unit.exclusive or fills, least, spread)


def leaves(needs: Iterable[AnyNeed], times: int = 1) -> Iterator[tuple[Need, int]]:
    """Each plain need, with how many of its units are wanted in all."""
    for need in needs:
        if isinstance(need, Need):
            yield need, need.count * times
        else:
            yield from leaves(need.needs, need.count * times)


class Size(Struct, frozen=True):
    """Lower bounds, for comparing counts before a placement is tried."""

    whole: int = 0  # idle nodes
    cores: int = 0
    gpus: int = 0
    memory: int = 0
    node_cores: int = 0  # the smallest unit
    node_gpus: int = 0


def size_of(needs: Iterable[AnyNeed]) -> Size:
    wanted = list(leaves(needs))
    return Size(
        sum(count for need, count in wanted if need.whole),
        *(sum(count * need.least[which] for need, count in wanted) for which in range(3)),
        *(min(need.least[which] for need, _ in wanted) for which in range(2)),
    )

"""Places a need whose units also draw on the stocks of their group, such as the drives of a chassis."""

from collections.abc import Iterator

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.matching.need import Need
from fluxsched.core.matching.packing import capacity, place
from fluxsched.core.model.placement import Placement, only_pooled
from fluxsched.core.resources.free_index import FreeIndex


def place_drawing(need: Need, view: FreeIndex, allowed: BitMap) -> Placement | None:
    """The units that draw go first, group by group. The view is left as it was."""
    taken: list[Placement] = []
    left = need.drawers
    for group in by_pools(need, view, allowed & view.idle | allowed & view.open):
        if units := view.draw(need.drawn, group.min(), left)[1]:
            units = capacity(replace(need, count=units), view, group)
        if units and (nodes := place(replace(need, count=units), view, group)):
            taken += [nodes, only_pooled(view.draw(need.drawn, group.min(), units)[0])]
            view.take(taken[-2])
            view.take(taken[-1])
            if not (left := left - units):
                break
    found = view.cluster.join(taken)
    rest: Placement | None = None
    if not left and need.count > need.drawers:
        elsewhere = allowed - found.ranks if need.per_node == 1 else allowed
        others = replace(need, count=need.count - need.drawers)
        beside = elsewhere & view.cluster.pools.served_by(found.pooled)
        rest = place(others, view, beside) or place(others, view, elsewhere)
    for placement in taken:
        view.give(placement)
    if left or (need.count > need.drawers and rest is None):
        return None
    return view.cluster.join([found, rest]) if rest else found


def by_pools(need: Need, view: FreeIndex, nodes: BitMap, at: int = 0) -> Iterator[BitMap]:
    """The nodes, parted so that those of one part draw on the same pools."""
    if at == len(need.drawn):
        yield from [nodes] if nodes else ()
        return
    level = view.cluster.pools.level_of.get(need.drawn[at][0])
    for part in (nodes & level.ranks[index] for index in level.touched(nodes)) if level else [nodes]:
        yield from by_pools(need, view, part, at + 1)

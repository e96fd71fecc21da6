"""When counts are the whole answer.

If every running and waiting job asks only for some number of one and the same unit, anywhere, then a
plan needs no placements: units are interchangeable. The unit is often the whole node.
"""

from typing import NamedTuple

from fluxsched.core.model.parts import Unit


class UnitCount(NamedTuple):
    unit: Unit | None  # None: counts cannot stand in for this job's placement
    amount: int


WHOLE_NODE = Unit((), 0, 0, 0, exclusive=True)
UNCOUNTED = UnitCount(None, 0)


class UnitsInUse(dict[Unit | None, int]):
    """How many jobs or job classes are counted in each unit."""

    def count(self, unit: Unit | None, change: int) -> None:
        if left := self.get(unit, 0) + change:
            self[unit] = left
        else:
            del self[unit]

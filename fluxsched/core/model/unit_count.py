"""When counts are the whole answer.

If every running and waiting job asks only for some number of one and the same unit, anywhere, then a
plan needs no placements: units are interchangeable, like money. The unit is often the whole node.
"""

from fluxsched.core.model.parts import Unit

UnitCount = tuple[Unit | None, int]
"""A currency and how much of it. None: the job cannot be priced."""

WHOLE_NODE = Unit((), 0, 0, 0, exclusive=True)
UNCOUNTED: UnitCount = (None, 0)


class UnitsInUse(dict[Unit | None, int]):
    """How many jobs or lanes there are in each currency."""

    def count(self, currency: Unit | None, change: int) -> None:
        if left := self.get(currency, 0) + change:
            self[currency] = left
        else:
            del self[currency]

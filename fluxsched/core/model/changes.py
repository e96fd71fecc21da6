"""Each change is announced once, by the part that made it, and each cache keeps itself true in `on_change`.

The timeline announces Held, Released, Retimed and Delayed; the queue Joined and Left; the job table Moved;
and the engine NodesChanged.
"""

from collections import defaultdict
from collections.abc import Callable

from msgspec import Struct

from fluxsched.core.model.allocation import Allocation


class Change(Struct, gc=False):
    pass


class Held(Change):
    allocation: Allocation


class Released(Change):
    allocation: Allocation


class Retimed(Change):
    old: Allocation
    new: Allocation


class Delayed(Change):
    """Room that a plan may have counted on is held, or held for longer."""


class NodesChanged(Change):
    """Nodes went up or down, were set aside, or are not what they were."""


class Moved(Change):
    """A job outside the queue has another state or priority, or its loans have changed."""

    job: int


class ChangeFeed:
    def __init__(self) -> None:
        self.listeners: dict[type[Change], list[Callable[[Change], None]]] = defaultdict(list)

    def subscribe(self, on_change: Callable[[Change], None], *kinds: type[Change]) -> None:
        for kind in kinds:
            self.listeners[kind].append(on_change)

    def unsubscribe(self, on_change: Callable[[Change], None]) -> None:
        for listeners in self.listeners.values():
            if on_change in listeners:
                listeners.remove(on_change)

    def announce(self, change: Change) -> None:
        """The four changes that every job makes loop over `listeners` themselves, to spare this call."""
        for on_change in self.listeners[type(change)]:
            on_change(change)

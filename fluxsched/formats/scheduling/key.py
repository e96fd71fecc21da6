"""What every form of the `scheduling` key can do."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from msgspec import Raw
from pyroaring import BitMap

from fluxsched.formats.extras import Extras
from fluxsched.formats.resource_set import Entry
from fluxsched.formats.topology import Device, Topology

MatchFormat = Literal["rv1_nosched", "rv1", "rv1_shorthand"]
"""Fluxion's names for how much of the key a grant carries: none, all, or nothing below a whole node."""


class SchedulingKey(ABC):
    topology: Topology
    match_format: MatchFormat = "rv1"

    @property
    def ignored(self) -> dict[str, int]:
        """The types of vertex that are not scheduled, and how many there are of each."""
        return {}

    @abstractmethod
    def part(self, granted: list[Entry], extras: Extras | None = None) -> dict[str, Any]:
        """The `scheduling` key of a granted R, in the inventory's form. It shares data: do not change it."""

    def devices_in(self, part: Raw) -> list[Device]:
        """The devices that the `scheduling` key of a granted R names, whichever scheduler wrote it."""
        return []

    def find(self, path: str) -> tuple[BitMap, list[Device]] | None:
        """The nodes at or under a containment path, and the devices there, but for those in such a node."""
        return None

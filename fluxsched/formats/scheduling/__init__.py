"""R's `scheduling` key: the topology that it describes, and the part of it that goes with a grant."""

from typing import Any, Protocol

import msgspec

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.resource_set import Entry, ResourceSet
from fluxsched.formats.scheduling.jgf import JgfKey
from fluxsched.formats.scheduling.treepool import TreePoolKey
from fluxsched.formats.topology import Topology


class SchedulingKey(Protocol):
    topology: Topology

    def part(self, granted: list[Entry]) -> dict[str, Any]:
        """The `scheduling` key of a granted R, in the inventory's form. It shares data: do not change it."""


def read_scheduling(resources: ResourceSet) -> SchedulingKey | None:
    """The key, fitted to the ranks and ids that R has. None where there is no key."""
    if not resources.scheduling:
        return None
    writer = resources.scheduling.get("writer", "fluxion")
    try:
        if writer in ("fluxion", "fluxion:", "fluxion:jgf", "fluxion:jgf_shorthand"):
            return JgfKey(resources.scheduling, resources)
        if isinstance(writer, str) and writer.partition(":")[0].removeprefix("flux.resource.") == "TreePool":
            return TreePoolKey(resources.scheduling, resources)
    except (FormatError, msgspec.ValidationError) as fault:
        raise FormatError(f"bad scheduling key in R: {fault}") from None
    raise FormatError(f"R's scheduling key has the unknown writer {quoted(writer)}: use TreePool or fluxion")

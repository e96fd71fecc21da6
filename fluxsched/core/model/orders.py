"""Queue orders: how jobs of equal priority are lined up."""

from typing import Protocol

from msgspec import Struct

from fluxsched.formats.errors import FluxschedError, quoted

ENTRY_POINT = "fluxsched.orders"


class QueuedJob(Struct, frozen=True, gc=False):
    """A job's public fields. For a count range the sizes are the least that it takes."""

    id: int
    user: int
    priority: int
    submitted: float
    time_limit: float  # infinity: none
    nodes: int  # 0 where the job does not say
    cores: int
    gpus: int
    queue: str


class QueueOrder(Protocol):
    def __call__(self, job: QueuedJob, /) -> float:
        """The job's place among those of its priority: lower goes first, and ties go by age."""


def load_order(name: str) -> QueueOrder:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    known = entry_points(group=ENTRY_POINT)
    if name not in known.names:
        installed = ", ".join(sorted(known.names)) or "none"
        raise FluxschedError(f"no queue order {quoted(name)} is installed (installed: {installed})")
    order: QueueOrder = known[name].load()
    return order

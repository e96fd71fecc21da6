"""What the core decides. They are carried out in the order given."""

from typing import Any

from msgspec import Struct

from fluxsched.core.model.placement import Placement
from fluxsched.formats.errors import FluxschedError


class Refused(FluxschedError):
    """An event that the core did not take. Its state is unchanged."""


class _Decision(Struct, tag=True, array_like=True, gc=False):
    pass


class Grant(_Decision):
    id: int
    placement: Placement
    start: float
    expiration: float  # 0: none


class Deny(_Decision):
    id: int
    note: str


class Cancelled(_Decision):
    id: int


class Evict(_Decision):
    """End a running job to make room. It holds its resources until its Free."""

    id: int
    note: str


class Stop(_Decision):
    """Pause a running job, and answer with Signalled."""

    id: int


class Continue(_Decision):
    """Let a paused job run again, and answer with Signalled."""

    id: int


class Hibernate(_Decision):
    """Send `signal`, so that the job saves its state and frees. An Evict follows if it outlasts `grace`."""

    id: int
    signal: int
    grace: float
    note: str


class Remember(_Decision):
    """Store plain JSON data for the Recall of a later start, before going on. None deletes the key."""

    key: str
    value: Any


Decision = Grant | Deny | Cancelled | Evict | Stop | Continue | Hibernate | Remember

"""A snapshot as it is stored. The order of a record's fields is the format: only append, with defaults."""

from math import inf
from typing import Any

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.core.accounts.ledger import SavedAccount
from fluxsched.core.model.allocation import FLOOR, JOB, NOMINATION, Owner
from fluxsched.core.model.events import Inventory, Restore
from fluxsched.core.model.parts import Unit
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.settings import Settings
from fluxsched.core.timeline.calendar import Reservation
from fluxsched.formats.request import Ask


class _Record(Struct, array_like=True, gc=False):
    pass


class Waiting(_Record):
    id: int
    ask: Ask
    user: int
    priority: int
    submitted: float
    tier: int
    rank: float
    overdue_at: float  # version 1 has two more fields, for annotations


class Running(_Record):
    id: int
    ask: Ask | None
    user: int
    priority: int
    submitted: float
    placement: Placement
    start: float
    expiration: float
    ending: bool = False
    gone_by: float = 0.0  # 0: it is no longer waited for


class Paused(_Record):
    state: str  # pausing, paused or resuming
    deadline: float
    note: str
    by_hand: bool = False


class Leaving(_Record):
    note: str
    deadline: float = inf  # the end of a hibernating job's grace time


class Tenure(_Record):
    """An allocation."""

    end: float
    holder: int
    placement: Placement
    unit: Unit | None = None  # None: whole nodes, or not counted
    units: int | None = None  # None in version 1, where they follow from the job's request


class GangState(_Record):
    user: int
    name: str
    deadline: float | None
    floor_until: float | None
    floor_holder: int
    impossible: dict[int, float]
    lost: dict[str, int]
    ending: bool
    recovering: bool


class QueuedGang(_Record):
    """A gang that only waits in the queue."""

    waiting: list[int]
    members: list[int]  # of its entry
    urgent: bool


class Plan(_Record):
    """A planned start or a nomination. `members` are those of a gang's fit."""

    entry: int
    members: list[int]
    fit: list[Placement]
    start: float = 0.0
    victims: list[int] = field(default_factory=list)


class Snapshot(Struct):
    settings: Settings
    inventory: Inventory
    shrunk: BitMap
    now: float
    hold_until: float
    reservations: list[Reservation]
    running: list[Running]
    tenures: list[Tenure]
    borrowed: dict[int, dict[int, Placement]]
    noted_memory: list[int]
    waiting: list[Waiting]
    gangs: list[GangState]
    bookings: list[Plan]
    claims: list[Plan]
    paused: dict[int, Paused]
    leaving: dict[int, Leaving]
    restored: list[Restore]
    swift: dict[str, Any] | None = None  # version 1 has this in place of `learned`
    learned: dict[str, Any] = field(default_factory=dict)  # by policy
    lessons: tuple[int, int] = (0, 0)  # ends observed, and as of the last note
    demand: Any = None  # what packing has learned
    recalled: bool = False
    awaits_property: bool = False
    accounts: list[SavedAccount] = field(default_factory=list)
    queued_gangs: list[QueuedGang] = field(default_factory=list)  # `gangs` has the others


def holder_of(owner: Owner) -> int:
    """An owner as it is stored: a job's id, or a negative number."""
    return owner.id if owner.kind is JOB else -2 * owner.id - (1 if owner.kind is NOMINATION else 2)


def owner_of(holder: int) -> Owner:
    return (
        Owner(JOB, holder) if holder >= 0 else Owner(NOMINATION if holder % 2 else FLOOR, (-holder - 1) // 2)
    )

"""Who holds what until when."""

from enum import IntEnum

from msgspec import Struct

from fluxsched.core.model.placement import Placement
from fluxsched.core.model.unit_count import UnitCount

FOREVER = 1e13
"""The duration of a job without a limit. It is finite so that plans can still put such jobs in a row."""


class OwnerKind(IntEnum):
    FLOOR = 0  # room for a gang's members to come, under the id of its first member
    NOMINATION = 1  # room for a waiting entry while its victims leave
    FORECAST = 2  # a part that a forecast has cut off another allocation
    JOB = 3


FLOOR, NOMINATION, FORECAST, JOB = OwnerKind


class Owner(Struct, frozen=True, order=True, gc=False):
    kind: OwnerKind
    id: int


class Allocation(Struct, order=True, gc=False):
    """Never changed once made. They sort by their planned ends."""

    end: float
    owner: Owner
    placement: Placement
    units: UnitCount

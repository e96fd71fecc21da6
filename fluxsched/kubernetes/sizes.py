"""Amounts as the kubelet counts them, and as the scheduler does."""

import math
from collections.abc import Iterable

from msgspec import Struct

from fluxsched.importers.kubernetes.quantities import GPU_VENDORS, Amounts

MEBIBYTE = 2**20

Quantities = tuple[tuple[str, int], ...]
"""By resource: thousandths of `cpu`, and whole units, such as bytes, of the others."""


def quantities(amounts: Amounts) -> Quantities:
    return tuple(
        (name, math.ceil(amount * 1000 if name == "cpu" else amount))
        for name, amount in sorted(amounts.items())
        if amount
    )


class Size(Struct, frozen=True):
    """Quantities in the scheduler's units. Bytes are rounded down to MiB, so what fits still does."""

    millicores: int
    gpus: int
    memory: int
    counts: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, quantities: Iterable[tuple[str, int]]) -> "Size":
        left = dict(quantities)
        millicores, memory = left.pop("cpu", 0), left.pop("memory", 0) // MEBIBYTE
        gpus = sum(left.pop(name, 0) for name in GPU_VENDORS)
        counts = ((name, amount // MEBIBYTE if _is_bytes(name) else amount) for name, amount in left.items())
        return cls(millicores, gpus, memory, tuple(each for each in counts if each[1]))


def _is_bytes(resource: str) -> bool:
    return resource == "ephemeral-storage" or resource.startswith("hugepages-")

"""Kubernetes quantities, such as `500m` and `4Gi`, kept exact."""

import math
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

from msgspec import Struct

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.importers.kubernetes.objects import unsupported

Amounts = dict[str, Fraction]

GPU_VENDORS = {"nvidia.com/gpu": "nvidia", "amd.com/gpu": "amd"}

_QUANTITY = re.compile(
    r"\+?([0-9]{1,24}\.?[0-9]{0,24}|\.[0-9]{1,24})(?:[eE]([+-]?[0-9]{1,2})|([KMGTPE]i|[numkMGTPE]))?"
)
_LARGEST = 2**63


def parse_quantity(value: object) -> Fraction:
    if not isinstance(value, str | int | float) or (amount := _parse(str(value).strip())) is None:
        raise FormatError(f"bad quantity {quoted(value)}: write it like 2, 500m or 4Gi")
    return amount


@lru_cache(1024)
def _parse(text: str) -> Fraction | None:
    if match := _QUANTITY.fullmatch(text):
        number, exponent, suffix = match.groups(default="")
        if suffix.endswith("i"):
            scale = Fraction(1024) ** ("KMGTPE".index(suffix[0]) + 1)
        else:
            scale = Fraction(10) ** (3 * ("num kMGTPE".index(suffix) - 3) if suffix else int(exponent or 0))
        if (amount := Fraction(number) * scale) < _LARGEST:
            return amount
    return None


def parse_amounts(raw: dict[str, Any]) -> Amounts:
    return {name: parse_quantity(value) for name, value in raw.items()}


def total(*amounts: Amounts) -> Amounts:
    summed: Amounts = {}
    for each in amounts:
        summed |= {name: summed[name] + amount if name in summed else amount for name, amount in each.items()}
    return summed


def largest(first: Amounts, second: Amounts) -> Amounts:
    return first | {name: amount for name, amount in second.items() if amount > first.get(name, 0)}


class Size(Struct, frozen=True):
    """Amounts in this project's units."""

    millicpus: int = 0
    gpus: int = 0
    memory: int = 0  # MiB

    @property
    def cores(self) -> int:
        return -(-self.millicpus // 1000)

    @classmethod
    def of(cls, amounts: Amounts) -> "Size":
        for name, amount in amounts.items():
            if amount and name not in ("cpu", "memory", *GPU_VENDORS):
                raise unsupported(f"the resource {quoted(name)}")
            if name in GPU_VENDORS and amount.denominator != 1:
                raise FormatError(f"{name} must be a whole number")
        gpus = sum(int(amounts.get(name, 0)) for name in GPU_VENDORS)
        return cls(math.ceil(amounts.get("cpu", 0) * 1000), gpus, math.ceil(amounts.get("memory", 0) / 2**20))

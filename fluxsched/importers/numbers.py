"""Numbers as Linux and hardware tools write them."""

import re

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import parse_mask

_NUMBER = re.compile(r"[0-9]{1,20}")


def whole(text: str, what: str) -> int:
    if not _NUMBER.fullmatch(text.strip()):
        raise FormatError(f"{what} is {quoted(text)}, not a number")
    return int(text)


def optional(text: object) -> int | None:
    """None for the likes of `N/A` and `-1`."""
    return int(str(text)) if _NUMBER.fullmatch(str(text).strip()) else None


def hexadecimal(text: object) -> int | None:
    return int(str(text), 16) if re.fullmatch(r"0x[0-9a-fA-F]{1,16}", str(text)) else None


def cpu_list(text: str) -> int:
    """A list such as `0-3,8` as a mask. Unlike an idset, it need not ascend."""
    mask = 0
    for piece in text.strip().split(","):
        mask |= parse_mask(piece)
    return mask

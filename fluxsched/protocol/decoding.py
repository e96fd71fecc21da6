"""Reads payloads into their types, with one kind of error for all that can be wrong with them."""

import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import decode_hook

T = TypeVar("T")

_TOKEN = re.compile(rb'"id"\s*:\s*([0-9]{1,20})\b(?![.eE])|"[^"\\]*+(?:\\.[^"\\]*+)*+"?|([\[{]+)|([\]}]+)')


def reader(wanted: type[T]) -> Callable[[bytes | msgspec.Raw | None], T]:
    decode = msgspec.json.Decoder(wanted, dec_hook=decode_hook).decode

    def read(payload: bytes | msgspec.Raw | None) -> T:
        try:
            return decode(payload or b"{}")
        except (msgspec.DecodeError, UnicodeError) as fault:
            raise FormatError(str(fault)) from None
        except RecursionError:
            raise FormatError("it is nested too deeply") from None

    return read


def salvage_id(payload: bytes | None) -> int | None:
    """The top-level `id` of a payload that cannot be decoded, so that its job can still be answered."""
    depth = 0
    for token in _TOKEN.finditer(payload or b""):
        if token[1] and depth == 1:
            return int(token[1])
        depth += len(token[2] or b"") - len(token[3] or b"")
    return None

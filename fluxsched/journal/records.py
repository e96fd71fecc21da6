"""The journal's format. A segment is a row of msgpack values:

    MAGIC
    {"version": 2, "release": "0.1.0"}
    [SNAPSHOT, time, snapshot, continued?]        with `continued`, parts follow
    [PART, time, field, items]                    more of one of the snapshot's lists; no field: the last part
    [REQUEST, time, request]                      numbered from 0, in the order written
    [JOB, time, tag, id, request, ask, fields]    a Submit or Restore; `ask` is without its request
    [EVENT, time, event]
    [DECIDE, time, decision...]

Version 1 has no parts. In a part, a job's ask may be the index of an earlier item that has the same.
Structs are written as msgspec gives them, and bitmaps and wide integers as extension types.
"""

from typing import Any, TypeVar

import msgpack
import msgspec
from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

MAGIC = "fluxsched journal"
VERSION = 2

SNAPSHOT, REQUEST, JOB, EVENT, DECIDE, PART = range(6)
WITH_ASKS = ("running", "waiting")  # the snapshot's lists whose items have an ask in second place

_BITMAP, _WIDE_INTEGER = 1, 2
_FEW_RANKS = 8
_KEPT = (BitMap, FrozenBitMap, bytes)

T = TypeVar("T")


def release() -> str:
    from importlib.metadata import version  # slow to import

    return version("fluxsched")


def packer() -> Any:
    return msgpack.Packer(default=_encode, unicode_errors="surrogatepass")


def unpacker(stream: Any = None) -> Any:
    return msgpack.Unpacker(
        stream,
        ext_hook=_decode,
        strict_map_key=False,
        unicode_errors="surrogatepass",
        max_buffer_size=2**31 - 1,
        max_array_len=2**26,  # so that a damaged length cannot take all memory
    )


def plain(value: object) -> Any:
    return msgspec.to_builtins(value, builtin_types=_KEPT)


def typed(value: Any, kind: Any) -> Any:
    return msgspec.convert(value, kind, builtin_types=(bytes,), dec_hook=_as_bitmap)


def _as_bitmap(kind: type[T], value: Any) -> T:
    if not isinstance(value, BitMap):
        raise TypeError("expected a bitmap")
    return value if isinstance(value, kind) else kind(value)  # type: ignore[call-arg]


def _encode(value: object) -> Any:
    if isinstance(value, AbstractBitMap):
        ranks = value if len(value) <= _FEW_RANKS else BitMap(value, optimize=True)
        return tuple.__new__(msgpack.ExtType, (_BITMAP, ranks.serialize()))  # without its slow checks
    if isinstance(value, int):
        return msgpack.ExtType(_WIDE_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    return plain(value)


def _decode(code: int, data: bytes) -> BitMap | int:
    return BitMap.deserialize(data) if code == _BITMAP else int.from_bytes(data, signed=True)

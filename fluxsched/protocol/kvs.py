"""The little of Flux's key-value store that a scheduler needs (RFC 11 and 16)."""

import binascii
from collections.abc import Iterable
from typing import Any

from msgspec import Raw, Struct

from fluxsched.protocol.decoding import reader

_NAMESPACE = "primary"
_PUT = b'{"key":"%b","flags":0,"dirent":{"ver":1,"type":"val","data":"%b"}}'


class _Value(Struct):
    data: bytes


class _Found(Struct):
    val: _Value


_read_found = reader(_Found)


def job_key(job: int, name: str) -> str:
    return f"job.{(job % 2**64).to_bytes(8).hex('.', 2)}.{name}"


def lookup(job: int, name: str) -> dict[str, Any]:
    return {"key": job_key(job, name), "namespace": _NAMESPACE, "flags": 0}


def found_value(payload: bytes | None) -> bytes:
    return _read_found(payload).val.data.rstrip(b"\0")


def commit(resource_sets: Iterable[tuple[int, bytes]]) -> dict[str, Any]:
    """One commit that stores the R of each job."""
    ops = [
        _PUT % (job_key(job, "R").encode(), binascii.b2a_base64(r, newline=False)) for job, r in resource_sets
    ]
    return {"namespace": _NAMESPACE, "flags": 0, "ops": Raw(b"[%b]" % b",".join(ops))}


def removal(jobs: Iterable[int]) -> dict[str, Any]:
    """One commit that removes the R of each job."""
    ops = [{"key": job_key(job, "R"), "flags": 0, "dirent": None} for job in jobs]
    return {"namespace": _NAMESPACE, "flags": 0, "ops": ops}

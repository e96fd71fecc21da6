"""What a keeper leaves behind: its name in its claims and in its command's environment, and its receipt."""

import os
import signal
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from fluxsched.api.schema.batch_messages import Report
from fluxsched.runner import processes

KEEPER_VARIABLE = "FLUXSCHED_KEEPER"

_KILL_PATIENCE = 1.0


class _Receipt(Struct):
    version: int
    reports: list[Report]


@cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def keeper_name(pid: int) -> str:
    """No other process ever has it. Empty if there is no such process."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
        return "" if state in b"ZX" else f"{pid}.{int(fields[18])}.{_boot()}"
    return ""


def keeper_of(claim: str) -> str:
    return claim.rpartition("/")[0]


def is_alive(keeper: str) -> bool:
    pid = keeper.partition(".")[0]
    return pid.isdecimal() and keeper_name(int(pid)) == keeper


def write_receipt(folder: Path, keeper: str, reports: list[Report]) -> None:
    draft = folder / f"{keeper}.draft"
    with draft.open("wb") as file:
        file.write(msgspec.json.encode(_Receipt(1, reports)))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / f"{keeper}.receipt")
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def read_receipt(path: Path) -> list[Report]:
    """A damaged one says nothing, so its attempt counts as lost."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=_Receipt).reports
    return []


def _marked(pid: int, mark: bytes) -> bool:
    with suppress(OSError):
        return mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return False


def kill_leftovers(keeper: str) -> bool:
    """Of a keeper that is dead. Returns whether they have gone."""
    mark, deadline = f"{KEEPER_VARIABLE}={keeper}".encode(), time.monotonic() + _KILL_PATIENCE
    while left := processes.families(lambda each: _marked(each.pid, mark)):
        processes.send(left, signal.SIGKILL)
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True

"""What to run, and the exit codes that are not the command's own."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

TIMED_OUT, FAILED, NOT_EXECUTABLE, NOT_FOUND = 124, 125, 126, 127
SIGNALLED = 128  # plus the signal's number


class Order(Struct, frozen=True, kw_only=True):
    command: Sequence[str]
    jobspec_for: Callable[[str], Mapping[str, Any]]  # given this host's name in the inventory
    priority: int
    address: str | None
    security: Mapping[str, Any]
    host: str | None
    detach: bool
    log: Path | None
    kill_leftovers: bool
    warn: Callable[[object], None]
    inform: Callable[[object], None]

"""What to run, and the exit codes that are not the command's own."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

TIMED_OUT, FAILED, NOT_EXECUTABLE, NOT_FOUND = 124, 125, 126, 127
SIGNALLED = 128  # plus the signal's number


class Conduct(Struct, frozen=True, kw_only=True):
    """How a command is supervised."""

    warn: Callable[[object], None]
    inform: Callable[[object], None]
    kill_leftovers: bool
    detach: bool = False
    once: bool = False  # it is not started again after hibernating


class Order(Conduct, frozen=True, kw_only=True):
    command: Sequence[str]
    jobspec_for: Callable[[str], Mapping[str, Any]]  # given this host's name in the inventory
    priority: int
    end_together: bool
    hibernate_at_limit: int
    address: str | None
    security: Mapping[str, Any]
    host: str | None
    log: Path | None

    @property
    def log_pattern(self) -> str:
        return str((self.log or Path("fluxsched-{id}.log")).absolute()) if self.detach else ""

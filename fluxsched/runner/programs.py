"""Whether a program can be executed, and why not."""

import errno
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress

from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.runner.order import NOT_EXECUTABLE, NOT_FOUND


class CannotExecute(FluxschedError):
    def __init__(self, program: str, fault: OSError) -> None:
        missing = isinstance(fault, FileNotFoundError)
        check = (
            "the interpreter on its #! line" if missing and shutil.which(program) else "its path and its mode"
        )
        super().__init__(f"cannot run {quoted(program)}: {fault.strerror}; check {check}")
        self.code = NOT_FOUND if missing else NOT_EXECUTABLE


def check_program(program: str) -> None:
    """Before the wait, which may be long."""
    if not shutil.which(program):
        number = errno.EACCES if "/" in program and os.path.exists(program) else errno.ENOENT
        raise CannotExecute(program, OSError(number, os.strerror(number)))


def plain_script(program: str, environment: Mapping[str, str], cwd: str) -> str | None:
    """The path of a text file with no #! line, which shells and `env` hand to sh."""
    path = program if "/" in program else shutil.which(program, path=environment.get("PATH")) or program
    with suppress(OSError), open(os.path.join(cwd, path), "rb") as file:
        return None if b"\0" in file.read(256) else path
    return None

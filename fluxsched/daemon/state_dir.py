"""One daemon for each state directory. Its lock names the daemon's pid and host."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fluxsched.formats.errors import FluxschedError

_LOCK = "lock"


def _holder(fd: int) -> tuple[str, str] | None:
    """Takes the lock, or else returns the pid that has it, and its host if that is another."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        pid, _, host = os.read(fd, 300).decode(errors="replace").strip().partition(" ")
        return pid or "unknown", "" if host == os.uname().nodename else host
    return None


def held_by_another_host(folder: Path) -> bool:
    """As where hosts share a home folder."""
    with suppress(OSError), (folder / _LOCK).open("r+b") as lock:
        return bool((holder := _holder(lock.fileno())) and holder[1])
    return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the directory and hold its lock, which the kernel drops however the process ends."""
    try:
        # Others may pass through to the socket, whose own mode decides; every file here is private.
        mask = os.umask(0o022)
        try:
            folder.mkdir(0o711, parents=True, exist_ok=True)
        finally:
            os.umask(mask)
        fd = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        holder = _holder(fd)
    except OSError as fault:
        raise FluxschedError(
            f"cannot use the state directory {folder}: {fault.strerror}; choose another with --state-dir"
        ) from None
    try:
        if holder:
            pid, host = holder
            raise FluxschedError(
                f"{folder} is in use by another daemon (pid {pid}{host and ' on the host ' + host}): "
                "stop it, or give another --state-dir"
            )
        with suppress(OSError):
            os.ftruncate(fd, os.write(fd, os.fsencode(f"{os.getpid()} {os.uname().nodename}\n")))
            os.fsync(fd)  # or NFS keeps it from the other hosts
        yield
    finally:
        os.close(fd)

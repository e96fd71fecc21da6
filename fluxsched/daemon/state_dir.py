"""One daemon for each state directory. Its `lock` has the daemon's pid, and `host` its host's name."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fluxsched.api.transport.locations import other_host
from fluxsched.formats.errors import FluxschedError

_LOCK = "lock"


def _take(fd: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def held_by_another_host(folder: Path) -> bool:
    """As where hosts share a home folder."""
    with suppress(OSError), (folder / _LOCK).open("r+b") as lock:
        return bool(other_host(folder)) and not _take(lock.fileno())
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
        taken = _take(fd)
    except OSError as fault:
        raise FluxschedError(
            f"cannot use the state directory {folder}: {fault.strerror}; choose another with --state-dir"
        ) from None
    try:
        if not taken:
            pid, host = os.read(fd, 20).decode(errors="replace").strip() or "unknown", other_host(folder)
            raise FluxschedError(
                f"{folder} is in use by another daemon (pid {pid}{host and ' on the host ' + host}): "
                "stop it, or give another --state-dir"
            )
        with suppress(OSError):
            os.write(fd, b"%-19d\n" % os.getpid())
            (folder / "host").write_text(os.uname().nodename + "\n")
        yield
    finally:
        os.close(fd)

"""One daemon for each state directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fluxsched.formats.errors import FluxschedError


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
        fd = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as fault:
        raise FluxschedError(
            f"cannot use the state directory {folder}: {fault.strerror}; choose another with --state-dir"
        ) from None
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(fd, 20).decode(errors="replace").strip() or "unknown"
            raise FluxschedError(
                f"{folder} is in use by another daemon (pid {holder}): stop it, or give another --state-dir"
            ) from None
        with suppress(OSError):
            os.write(fd, b"%-19d\n" % os.getpid())
        yield
    finally:
        os.close(fd)

"""SQLite transactions whose failure is final: what was refused does not come back after a restart."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class InDoubt(sqlite3.OperationalError):
    """A commit failed and could not be voided, so a restart may find it."""


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    """For a database in WAL mode, with `synchronous = FULL`. Raises sqlite3.Error."""
    try:
        db.execute("BEGIN IMMEDIATE")
        yield
        db.commit()
    except BaseException as fault:
        with suppress(sqlite3.Error):
            db.rollback()
        try:
            if getattr(fault, "sqlite_errorcode", 0) == sqlite3.SQLITE_IOERR_FSYNC:
                _void_unsynced_commit(db)
        except sqlite3.Error:
            raise InDoubt(str(fault)) from None
        with suppress(sqlite3.Error):
            db.execute("PRAGMA wal_checkpoint(RESTART)")  # the log's own room can then be used again
        raise


def _void_unsynced_commit(db: sqlite3.Connection) -> None:
    """It lies whole in the log, where recovery would find it.

    The next commit is written over its first frame, which breaks the checksums of the rest.
    """
    (version,) = db.execute("PRAGMA user_version").fetchone()
    db.execute("PRAGMA synchronous = OFF")
    try:
        db.execute(f"PRAGMA user_version = {version}")
    finally:
        db.execute("PRAGMA synchronous = FULL")

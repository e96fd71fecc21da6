"""What only the scheduler knows and a restart must not lose: reservations, pauses and gangs' floors."""

import json
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import structlog

from fluxsched.core import Remember
from fluxsched.formats.errors import FluxschedError
from fluxsched.manager.transactions import transaction

FILE_NAME = "scheduler.sqlite"
VERSION = 1

log = structlog.get_logger()


class StateStore:
    """The file is made with the first note. Notes that could not be written go with the next ones."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._unwritten: dict[str, Any] = {}
        self._known: dict[str, Any] = {}
        if path.exists() and path.stat().st_size:  # a full disk leaves an empty one
            try:
                rows = self._open().execute("SELECT key, value FROM notes ORDER BY key").fetchall()
                self._known = {json.loads(key): json.loads(value) for key, value in rows}
            except (sqlite3.Error, ValueError, TypeError) as fault:
                self.close()
                raise FluxschedError(
                    f"cannot read {path} ({fault}): restore it, or move it away and lose its reservations"
                ) from None

    def _open(self) -> sqlite3.Connection:
        if self._db is None:
            db = sqlite3.connect(self._path)
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > VERSION:
                db.close()
                raise FluxschedError(
                    f"{self._path} has format {version}, from a newer fluxsched: upgrade this one"
                )
            if version == 0:
                db.executescript(
                    f"""BEGIN; CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT NOT NULL);
                    PRAGMA user_version = {VERSION}; COMMIT;"""
                )
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            self._db = db
        return self._db

    def load(self) -> dict[str, Any]:
        return dict(self._known)

    def stage(self, notes: Iterable[Remember]) -> None:
        for note in notes:
            self._unwritten[note.key] = note.value
            if note.value is None:
                self._known.pop(note.key, None)
            else:
                self._known[note.key] = note.value

    def save(self, notes: Iterable[Remember] = ()) -> bool:
        """After a failure a restart finds none of these notes, unless a later save succeeds."""
        self.stage(notes)
        if not self._unwritten:
            return True
        try:
            with transaction(db := self._open()):
                for key, value in self._unwritten.items():
                    if value is None:
                        db.execute("DELETE FROM notes WHERE key = ?", (json.dumps(key),))
                    else:
                        db.execute("REPLACE INTO notes VALUES (?, ?)", (json.dumps(key), json.dumps(value)))
        except sqlite3.Error as fault:
            log.error("cannot store the scheduler's notes", file=str(self._path), why=str(fault))
            return False
        self._unwritten.clear()
        return True

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

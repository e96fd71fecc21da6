"""The manager's SQLite store: one transaction, and one fsync, for each batch of changes."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from fluxsched.api.schema.rpc import ApiError, Code, encode
from fluxsched.formats.errors import FluxschedError
from fluxsched.manager.job import StoredJob
from fluxsched.manager.job_index import Changes, Saved
from fluxsched.manager.transactions import InDoubt, transaction

FILE_NAME = "jobs.sqlite"
VERSION = 1

_APPLICATION = int.from_bytes(b"FXSC")
_PRUNE_AT_ONCE = 5000
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY, user INTEGER NOT NULL, key TEXT, ended REAL, body BLOB NOT NULL
    );
    CREATE UNIQUE INDEX jobs_by_key ON jobs (user, key) WHERE key IS NOT NULL;
    CREATE INDEX jobs_by_end ON jobs (ended) WHERE ended IS NOT NULL;
    CREATE TABLE parts (name TEXT, key TEXT, body BLOB NOT NULL, PRIMARY KEY (name, key)) WITHOUT ROWID;
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_SAVE_JOB = """
    INSERT INTO jobs VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET ended = excluded.ended, body = excluded.body
"""
_NO_JOBSPEC = Raw(b"null")

_decode_job = msgspec.json.Decoder(StoredJob).decode


class Store:
    """The caller holds the state directory's lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            fresh = self._inspect()
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))  # jobspecs may hold secrets
            self._db = sqlite3.connect(path, isolation_level=None, timeout=0.2)
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if fresh:
                self._db.executescript(_SCHEMA)
            self._db.executescript("BEGIN IMMEDIATE; COMMIT;")
        except (sqlite3.OperationalError, OSError) as fault:
            if getattr(fault, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise FluxschedError(f"{path} is in use by another program: stop that first") from None
            raise FluxschedError(f"cannot open {path}: {fault}; check its mode and the disk's room") from None

    def _inspect(self) -> bool:
        """Whether the store is new. This reads it without changing a byte, and refuses one that is unfit."""
        logged = (log := Path(f"{self.path}-wal")).exists() and log.stat().st_size > 0
        if not self.path.exists() or not self.path.stat().st_size:
            if logged:
                raise self._damaged("it is empty, but its log is not")
            return True
        uri = f"{self.path.absolute().as_uri()}?{'mode=ro' if logged else 'immutable=1'}"
        try:
            with closing(sqlite3.connect(uri, uri=True, timeout=0.2)) as db:
                (version,), (application,) = (
                    db.execute(f"PRAGMA {name}").fetchone() for name in ("user_version", "application_id")
                )
                if not version and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    return True
                if application != _APPLICATION:
                    raise self._damaged("it is another program's database")
                if version > VERSION:
                    raise FluxschedError(
                        f"{self.path} has format version {version}, and this fluxsched reads {VERSION}: "
                        "upgrade fluxsched, or give another --state-dir"
                    )
                if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                    raise self._damaged(" ".join(verdict.split()))
                _load(db)
        except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeError, TypeError) as fault:
            if getattr(fault, "sqlite_errorcode", 1) & 0xFF in (
                1,
                sqlite3.SQLITE_CORRUPT,
                sqlite3.SQLITE_NOTADB,
            ):
                raise self._damaged(str(fault)) from None
            raise
        return False

    def _damaged(self, how: str) -> FluxschedError:
        return FluxschedError(
            f"{self.path} is damaged ({how}) and was left as it is: restore it from a copy, "
            "or move it away to start with no jobs"
        )

    def load(self) -> Saved:
        try:
            return _load(self._db)
        except (sqlite3.Error, msgspec.DecodeError) as fault:
            raise self._damaged(str(fault)) from None

    def save(self, changes: Changes) -> None:
        """All of the changes reach the disk, or none."""
        db = self._db
        rows = [
            (job_id, job.record.user, job.key, job.record.t_end, encode(_trimmed(job)))
            for job_id, job in changes.jobs.items()
        ]
        try:
            with transaction(db):
                db.executemany(_SAVE_JOB, rows)
                for (name, key), value in changes.parts.items():
                    if value is None:
                        db.execute("DELETE FROM parts WHERE name = ? AND key = ?", (name, key))
                    else:
                        db.execute("REPLACE INTO parts VALUES (?, ?, ?)", (name, key, encode(value)))
        except sqlite3.Error as fault:
            outcome = (
                "and a restart may find the change made"
                if isinstance(fault, InDoubt)
                else "so nothing was changed"
            )
            raise ApiError(
                Code.STORAGE,
                f"cannot write {self.path} ({fault}), {outcome}: make room on its disk and try again",
            ) from None

    def job(self, job_id: int) -> StoredJob | None:
        return next(iter(self._select("WHERE id = ?", job_id)), None) if job_id < 2**63 else None

    def keyed(self, user: int, key: str) -> StoredJob | None:
        return next(iter(self._select("WHERE user = ? AND key = ?", user, key)), None)

    def finished(self, user: int | None, limit: int) -> list[StoredJob]:
        """The latest first."""
        clause = "WHERE ended IS NOT NULL AND (? IS NULL OR user = ?) ORDER BY ended DESC, id DESC LIMIT ?"
        return self._select(clause, user, user, limit)

    def _select(self, clause: str, *values: object) -> list[StoredJob]:
        return [_decode_job(body) for (body,) in self._db.execute(f"SELECT body FROM jobs {clause}", values)]

    def prune(self, before: float, keep: int) -> bool:
        """Forget some jobs that ended before a time or beyond the last `keep`. True if more are left."""
        oldest = "SELECT id FROM jobs WHERE ended IS NOT NULL ORDER BY ended, id LIMIT ?"
        try:
            every, old = self._db.execute(
                "SELECT count(*), total(ended < ?) FROM jobs WHERE ended IS NOT NULL", (before,)
            ).fetchone()
            if (surplus := max(every - keep, int(old))) > 0:
                self._db.execute(f"DELETE FROM jobs WHERE id IN ({oldest})", (min(surplus, _PRUNE_AT_ONCE),))
        except sqlite3.Error:
            return False
        return bool(surplus > _PRUNE_AT_ONCE)

    def close(self) -> None:
        self._db.close()


def _trimmed(job: StoredJob) -> StoredJob:
    """A finished job's jobspec, with its environment, is of no further use."""
    return job if job.record.t_end is None else StoredJob(job.record, _NO_JOBSPEC, job.key, job.siblings)


def _load(db: sqlite3.Connection) -> Saved:
    parts: dict[str, Any] = {}
    for name, key, body in db.execute("SELECT name, key, body FROM parts"):
        if key:
            parts.setdefault(name, {})[key] = Raw(body)
        else:
            parts[name] = Raw(body)
    saved = msgspec.json.decode(encode(parts), type=Saved)
    saved.jobs = [_decode_job(body) for (body,) in db.execute("SELECT body FROM jobs WHERE ended IS NULL")]
    for job in saved.jobs:
        job.jobspec = job.jobspec.copy()
    return saved

"""The manager's SQLite store: one transaction, and one fsync, for each batch of changes."""

import base64
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw
from pyroaring import BitMap

from fluxsched.api.schema.messages import succeeded
from fluxsched.api.schema.rpc import ApiError, Code, encode
from fluxsched.formats.errors import FluxschedError
from fluxsched.manager.arrays import Array
from fluxsched.manager.job import StoredJob
from fluxsched.manager.job_index import Changes, Saved
from fluxsched.manager.lookup import Outcome, outcome
from fluxsched.manager.schema import APPLICATION, VERSION, migrate
from fluxsched.manager.transactions import InDoubt, transaction

FILE_NAME = "jobs.sqlite"

_PRUNE_AT_ONCE = 5000
_SAVE_JOB = """
    INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET ended = excluded.ended, body = excluded.body, outcome = excluded.outcome
"""
_SAVE_ARRAY = """
    INSERT INTO arrays VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT (first) DO UPDATE SET ended = excluded.ended, body = excluded.body
"""
_KEYED = """
    SELECT body, 0 FROM jobs WHERE user = :user AND key = :key
    UNION ALL SELECT body, 1 FROM arrays WHERE user = :user AND key = :key
"""
_NO_JOBSPEC = Raw(b"null")

_decode_job = msgspec.json.Decoder(StoredJob).decode
# An idset of every other task would be long, and it is written at each commit.
_encode_array = msgspec.json.Encoder(enc_hook=BitMap.serialize).encode
_decode_array = msgspec.json.Decoder(
    Array, dec_hook=lambda _, text: BitMap.deserialize(base64.b64decode(text))
).decode


class Store:
    """The caller holds the state directory's lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._inspect()
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))  # jobspecs may hold secrets
            self._db = sqlite3.connect(path, isolation_level=None, timeout=0.2)
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            migrate(self._db)
        except (msgspec.DecodeError, UnicodeError, TypeError) as fault:
            raise self._damaged(str(fault)) from None
        except (sqlite3.OperationalError, OSError) as fault:
            if getattr(fault, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise FluxschedError(f"{path} is in use by another program: stop that first") from None
            raise FluxschedError(f"cannot open {path}: {fault}; check its mode and the disk's room") from None

    def _inspect(self) -> None:
        """Reads the store without changing a byte, and refuses one that is unfit."""
        logged = (log := Path(f"{self.path}-wal")).exists() and log.stat().st_size > 0
        if not self.path.exists() or not self.path.stat().st_size:
            if logged:
                raise self._damaged("it is empty, but its log is not")
            return
        uri = f"{self.path.absolute().as_uri()}?{'mode=ro' if logged else 'immutable=1'}"
        try:
            with closing(sqlite3.connect(uri, uri=True, timeout=0.2)) as db:
                (version,), (application,) = (
                    db.execute(f"PRAGMA {name}").fetchone() for name in ("user_version", "application_id")
                )
                if not version and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    return
                if application != APPLICATION:
                    raise self._damaged("it is another program's database")
                if version > VERSION:
                    raise FluxschedError(
                        f"{self.path} has format version {version}, and this fluxsched reads {VERSION}: "
                        "upgrade fluxsched, or give another --state-dir"
                    )
                if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                    raise self._damaged(" ".join(verdict.split()))
                _load(db, version)
        except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeError, TypeError) as fault:
            if getattr(fault, "sqlite_errorcode", 1) & 0xFF in (
                1,
                sqlite3.SQLITE_CORRUPT,
                sqlite3.SQLITE_NOTADB,
            ):
                raise self._damaged(str(fault)) from None
            raise

    def _damaged(self, how: str) -> FluxschedError:
        return FluxschedError(
            f"{self.path} is damaged ({how}) and was left as it is: restore it from a copy, "
            "or move it away to start with no jobs"
        )

    def load(self) -> Saved:
        try:
            return _load(self._db, VERSION)
        except (sqlite3.Error, msgspec.DecodeError) as fault:
            raise self._damaged(str(fault)) from None

    def save(self, changes: Changes) -> None:
        """All of the changes reach the disk, or none."""
        db = self._db
        try:
            with transaction(db):
                db.executemany(_SAVE_JOB, map(_job_row, changes.jobs.values()))
                if changes.arrays:
                    db.executemany(_SAVE_ARRAY, map(_array_row, changes.arrays.values()))
                if changes.programs:
                    db.executemany("INSERT INTO programs VALUES (?, ?)", changes.programs.items())
                if spent := _spent_programs(changes):
                    db.executemany("DELETE FROM programs WHERE id = ?", spent)
                for (name, key), value in changes.parts.items():
                    if value is None:
                        db.execute("DELETE FROM parts WHERE name = ? AND key = ?", (name, key))
                    else:
                        db.execute("REPLACE INTO parts VALUES (?, ?, ?)", (name, key, encode(value)))
        except sqlite3.Error as fault:
            result = (
                "and a restart may find the change made"
                if isinstance(fault, InDoubt)
                else "so nothing was changed"
            )
            raise ApiError(
                Code.STORAGE,
                f"cannot write {self.path} ({fault}), {result}: make room on its disk and try again",
            ) from None

    def job(self, job_id: int) -> StoredJob | None:
        return next(iter(self._select("WHERE id = ?", job_id)), None) if job_id < 2**63 else None

    def keyed(self, user: int, key: str) -> StoredJob | None:
        """A job, or an array's model."""
        found = self._db.execute(_KEYED, {"user": user, "key": key}).fetchone()
        return found and (_read_array(found[0]).model if found[1] else _decode_job(found[0]))

    def finished(self, user: int | None, limit: int, failed: bool = False) -> list[StoredJob]:
        """The latest first."""
        which = f"outcome = {Outcome.FAILED}" if failed else "1"
        clause = f"WHERE ended IS NOT NULL AND {which} AND (? IS NULL OR user = ?)"
        return self._select(f"{clause} ORDER BY ended DESC, id DESC LIMIT ?", user, user, limit)

    def finished_arrays(self, user: int | None, limit: int) -> list[Array]:
        clause = "WHERE ended IS NOT NULL AND (? IS NULL OR user = ?) ORDER BY ended DESC LIMIT ?"
        return self._arrays(clause, user, user, limit)

    def arrays(self, first: int, last: int) -> list[Array]:
        """Those that have ended, and have an id in this span."""
        start = "coalesce((SELECT max(first) FROM arrays WHERE first <= :first), 0)"
        rows = self._db.execute(
            f"SELECT body FROM arrays WHERE first BETWEEN {start} AND :last"
            " AND last >= :first AND ended IS NOT NULL",
            {"first": first, "last": last},
        )
        return [_read_array(body) for (body,) in rows]

    def outcomes(self, first: int, last: int) -> dict[int, int]:
        rows = "SELECT id, outcome FROM jobs WHERE id BETWEEN ? AND ? AND ended IS NOT NULL"
        return dict(self._db.execute(rows, (first, last)))

    def unstarted_programs(self, user: int, after: int) -> list[int]:
        """The ids of the user's later batch jobs that ended without starting, and of all such arrays."""
        rows = self._db.execute(
            f"SELECT id FROM programs JOIN jobs USING (id) WHERE id > :after AND user = :user AND array = 0"
            f" AND outcome = {Outcome.UNSTARTED}"
            " UNION SELECT first FROM arrays WHERE first > :after AND user = :user AND ended IS NOT NULL",
            {"after": after, "user": user},
        )
        return [job_id for (job_id,) in rows]

    def program(self, program_id: int) -> bytes | None:
        row = self._db.execute("SELECT body FROM programs WHERE id = ?", (program_id,)).fetchone()
        return row[0] if row else None

    def _arrays(self, clause: str, *values: object) -> list[Array]:
        return [
            _read_array(body) for (body,) in self._db.execute(f"SELECT body FROM arrays {clause}", values)
        ]

    def _select(self, clause: str, *values: object) -> list[StoredJob]:
        return [_decode_job(body) for (body,) in self._db.execute(f"SELECT body FROM jobs {clause}", values)]

    def prune(self, before: float, keep: int) -> bool:
        """Forget some jobs that ended before a time or beyond the last `keep`. True if more are left."""
        return any([self._prune("jobs", "id", before, keep), self._prune("arrays", "first", before, keep)])

    def _prune(self, table: str, column: str, before: float, keep: int) -> bool:
        ended = f"FROM {table} WHERE ended IS NOT NULL"
        try:
            every, old = self._db.execute(f"SELECT count(*), total(ended < ?) {ended}", (before,)).fetchone()
            if (surplus := max(every - keep, int(old))) > 0:
                oldest = f"SELECT {column} {ended} ORDER BY ended, {column} LIMIT ?"
                self._db.execute(
                    f"DELETE FROM {table} WHERE {column} IN ({oldest})", (min(surplus, _PRUNE_AT_ONCE),)
                )
        except sqlite3.Error:
            return False
        return bool(surplus > _PRUNE_AT_ONCE)

    def close(self) -> None:
        self._db.close()


def _job_row(job: StoredJob) -> tuple[object, ...]:
    record = job.record
    if record.t_end is None:
        return record.id, record.user, job.key, None, encode(job), None, job.array
    if not record.batch or job.array or succeeded(record):  # only a retry needs more than the record
        job = StoredJob(record, _NO_JOBSPEC, job.key, job.siblings, array=job.array)
    return record.id, record.user, job.key, record.t_end, encode(job), outcome(record).value, job.array


def _array_row(array: Array) -> tuple[object, ...]:
    model = array.model
    return array.first, array.last, model.record.user, model.key, array.t_end, _encode_array(array)


def _spent_programs(changes: Changes) -> list[tuple[int]]:
    """Those that nobody can retry. An environment may hold secrets."""
    jobs = (job.record for job in changes.jobs.values() if job.record.batch and not job.array)
    arrays = (array for array in changes.arrays.values() if array.t_end is not None and not array.failed)
    return [(record.id,) for record in jobs if succeeded(record)] + [(array.first,) for array in arrays]


def _read_array(body: bytes) -> Array:
    array = _decode_array(body)
    array.model.jobspec = array.model.jobspec.copy()
    return array


def _load(db: sqlite3.Connection, version: int) -> Saved:
    parts: dict[str, Any] = {}
    for name, key, body in db.execute("SELECT name, key, body FROM parts"):
        if key:
            parts.setdefault(name, {})[key] = Raw(body)
        else:
            parts[name] = Raw(body)
    saved = msgspec.json.decode(encode(parts), type=Saved)
    saved.jobs = [_decode_job(body) for (body,) in db.execute("SELECT body FROM jobs WHERE ended IS NULL")]
    jobspecs: dict[bytes, Raw] = {}  # so that copies share one
    for job in saved.jobs:
        text = bytes(job.jobspec)
        job.jobspec = jobspecs.setdefault(text, Raw(text))
    if version > 1:
        active = db.execute("SELECT body FROM arrays WHERE ended IS NULL")
        saved.arrays = [_read_array(body) for (body,) in active]
    return saved

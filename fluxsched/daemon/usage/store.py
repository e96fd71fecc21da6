"""`usage.sqlite`: spans of usage, which are never pruned, and each payer's balance."""

import sqlite3
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from fluxsched.daemon.usage.meter import Balance, Payer, Span
from fluxsched.formats.errors import FluxschedError

FILE_NAME = "usage.sqlite"
VERSION = 1
HOUR = 3600

_EXACT_FOR = 48 * HOUR  # older spans are merged where they lie within one hour
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE spans (
        team TEXT NOT NULL, user INTEGER NOT NULL, start REAL NOT NULL, finish REAL NOT NULL,
        core_seconds REAL NOT NULL, gpu_seconds REAL NOT NULL, jobs INTEGER NOT NULL
    );
    CREATE INDEX spans_by_finish ON spans (finish);
    CREATE TABLE balances (
        team TEXT, user INTEGER, since REAL NOT NULL, nodes INTEGER NOT NULL, millicores INTEGER NOT NULL,
        milligpus INTEGER NOT NULL, jobs INTEGER NOT NULL, mean_cores REAL NOT NULL, mean_gpus REAL NOT NULL,
        PRIMARY KEY (team, user)
    ) WITHOUT ROWID;
    CREATE TABLE progress (known_until REAL NOT NULL, merged_until REAL NOT NULL);
    INSERT INTO progress VALUES (0, 0);
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_ADD_SPAN = "INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?)"
_TOTALS = """
    SELECT {by}, total(core_seconds * part), total(gpu_seconds * part), total(jobs * (start >= :since)) FROM (
        SELECT *, coalesce((min(finish, :until) - max(start, :since)) / (finish - start), 1) AS part
        FROM ({spans}) WHERE start < :until AND (finish > :since OR start >= :since)
    ) GROUP BY {by}
"""
_ALL_SPANS = """
    SELECT * FROM spans WHERE finish >= :since
    UNION ALL SELECT team, user, since, max(since, :now), millicores * max(0, :now - since) / 1000.0,
        milligpus * max(0, :now - since) / 1000.0, jobs FROM balances WHERE nodes OR jobs
"""
_IN_ONE_HOUR = f"finish >= ? AND finish < ? AND CAST(start / {HOUR} AS INT) = CAST(finish / {HOUR} AS INT)"
_MERGED = f"""
    SELECT team, user, min(start), max(finish), total(core_seconds), total(gpu_seconds), sum(jobs)
    FROM spans WHERE {_IN_ONE_HOUR} GROUP BY team, user, CAST(start / {HOUR} AS INT)
"""

Totals = dict[str | int, tuple[float, float, int]]
"""Core-seconds, GPU-seconds and jobs, by team or by user."""


class UsageStore:
    """Threads may share it. After its start it raises sqlite3.Error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        try:
            self._db = db = sqlite3.connect(path, check_same_thread=False)
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > VERSION:
                raise FluxschedError(f"{path} has format {version}, from a newer fluxsched: upgrade this one")
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
            if version == 0:
                db.executescript(_SCHEMA)
            self.known_until: float = db.execute("SELECT known_until FROM progress").fetchone()[0]
            rows = db.execute("SELECT * FROM balances")
            self.balances: dict[Payer, Balance] = {(team, user): Balance(*rest) for team, user, *rest in rows}
        except (sqlite3.Error, TypeError) as fault:
            raise FluxschedError(
                f"cannot open {path} ({fault}): make room on its disk, restore it, "
                "or move it away and lose the history of usage"
            ) from None

    def save(self, spans: Iterable[Span], balances: Iterable[tuple[object, ...]], now: float) -> None:
        """Each balance is a payer followed by its fields. All reach the disk, or none."""
        with self._lock, self._db as db:
            db.executemany(_ADD_SPAN, spans)
            db.executemany("REPLACE INTO balances VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", balances)
            db.execute("UPDATE progress SET known_until = ?", (now,))

    def merge_old(self, now: float) -> None:
        """However many short jobs ran, a payer keeps two spans an hour at most."""
        with self._lock, self._db as db:
            (done,) = db.execute("SELECT merged_until FROM progress").fetchone()
            period = (done, (now - _EXACT_FOR) // HOUR * HOUR)
            if done < period[1]:
                merged = db.execute(_MERGED, period).fetchall()
                db.execute(f"DELETE FROM spans WHERE {_IN_ONE_HOUR}", period)
                db.executemany(_ADD_SPAN, merged)
                db.execute("UPDATE progress SET merged_until = ?", period[1:])

    def totals(self, by: Literal["team", "user"], since: float, until: float, now: float) -> Totals:
        """With what is still held, up to `now`."""
        query = _TOTALS.format(by=by, spans=_ALL_SPANS)
        with self._lock:
            rows = self._db.execute(query, {"since": since, "until": until, "now": now}).fetchall()
        return {name: (cores, gpus, int(jobs)) for name, cores, gpus, jobs in rows}

    def close(self) -> None:
        with self._lock:
            self._db.close()

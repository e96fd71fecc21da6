"""The tables of jobs.sqlite, and the steps from each earlier version to the next."""

import sqlite3

import msgspec
from msgspec import Raw, Struct, field

from fluxsched.api.schema.messages import Job
from fluxsched.manager.lookup import outcome
from fluxsched.manager.transactions import transaction

APPLICATION = int.from_bytes(b"FXSC")


def _create(db: sqlite3.Connection) -> None:
    for statement in (
        "CREATE TABLE jobs (id INTEGER PRIMARY KEY, user INTEGER NOT NULL, key TEXT, ended REAL,"
        " body BLOB NOT NULL)",
        "CREATE UNIQUE INDEX jobs_by_key ON jobs (user, key) WHERE key IS NOT NULL",
        "CREATE INDEX jobs_by_end ON jobs (ended) WHERE ended IS NOT NULL",
        "CREATE TABLE parts (name TEXT, key TEXT, body BLOB NOT NULL, PRIMARY KEY (name, key)) WITHOUT ROWID",
        f"PRAGMA application_id = {APPLICATION}",
    ):
        db.execute(statement)


class _Row(Struct):
    record: Job


class _Targets(Struct):
    drained: dict[str, Raw] = field(default_factory=dict)
    shrunk: Raw = Raw(b"{}")


def _add_batch_work(db: sqlite3.Connection) -> None:
    """A program goes by the id of its job, or by the first of its array. Each drain reason gets a part."""
    for statement in (
        "ALTER TABLE jobs ADD COLUMN outcome INTEGER",
        "ALTER TABLE jobs ADD COLUMN array INTEGER NOT NULL DEFAULT 0",
        "CREATE TABLE arrays (first INTEGER PRIMARY KEY, last INTEGER NOT NULL, user INTEGER NOT NULL,"
        " key TEXT, ended REAL, body BLOB NOT NULL)",
        "CREATE UNIQUE INDEX arrays_by_key ON arrays (user, key) WHERE key IS NOT NULL",
        "CREATE INDEX arrays_by_end ON arrays (ended) WHERE ended IS NOT NULL",
        "CREATE TABLE programs (id INTEGER PRIMARY KEY, body BLOB NOT NULL)",
        "CREATE TRIGGER job_pruned AFTER DELETE ON jobs WHEN old.array = 0"
        " BEGIN DELETE FROM programs WHERE id = old.id; END",
        "CREATE TRIGGER array_pruned AFTER DELETE ON arrays"
        " BEGIN DELETE FROM programs WHERE id = old.first; END",
    ):
        db.execute(statement)
    decode = msgspec.json.Decoder(_Row).decode
    ended = db.execute("SELECT id, body FROM jobs WHERE ended IS NOT NULL")
    outcomes = [(outcome(decode(body).record), job_id) for job_id, body in ended]
    db.executemany("UPDATE jobs SET outcome = ? WHERE id = ?", outcomes)
    for (body,) in db.execute("SELECT body FROM parts WHERE name = 'targets'").fetchall():
        targets = msgspec.json.decode(body, type=_Targets)
        parts = [("drained", f"={reason}", bytes(marked)) for reason, marked in targets.drained.items()]
        db.executemany("INSERT INTO parts VALUES (?, ?, ?)", [*parts, ("shrunk", "", bytes(targets.shrunk))])
    db.execute("DELETE FROM parts WHERE name = 'targets'")


_STEPS = (_create, _add_batch_work)
VERSION = len(_STEPS)


def migrate(db: sqlite3.Connection) -> None:
    """In one transaction, so that a failure leaves the store as it was."""
    with transaction(db):
        (version,) = db.execute("PRAGMA user_version").fetchone()
        for step in _STEPS[version:]:
            step(db)
        if version < VERSION:
            db.execute(f"PRAGMA user_version = {VERSION}")

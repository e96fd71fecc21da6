"""A core that keeps a journal. No fault of the journal ever reaches the caller."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from io import FileIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

import structlog
from msgspec.structs import astuple, replace

from fluxsched.core import Core, Decision, Event, Inventory, Refused, Settings, Snapshot, events
from fluxsched.formats.request import Request
from fluxsched.journal import records, segments
from fluxsched.journal.records import DECIDE, EVENT, JOB, PART, REQUEST, SNAPSHOT

GROWTH = 10  # a segment grows to this many times the size of its snapshot,
LEAST_SEGMENT = 4 * 2**20  # or to this many bytes if that is more
RETRY_AFTER = 60.0  # seconds without a journal, after a fault

_WITH_ASK = (events.Submit, events.Restore)
_PART = 400  # items of a snapshot; so many take about a millisecond
_UNWRITABLE = (TypeError, ValueError, OverflowError, RecursionError)
_log = structlog.get_logger()


class RecordedCore(Core):
    """Records are held in memory until `flush`, which is best called once the replies are out."""

    def __init__(self, settings: Settings, inventory: Inventory, directory: Path, now: float) -> None:
        super().__init__(settings, inventory)
        self._journal = _Writer(directory, now)
        self._journal.begin(*self.checkpoint())

    def apply(self, event: Event, now: float) -> None:
        try:
            super().apply(event, now)
        except Refused:
            raise
        except Exception:  # a bug, which the journal can then show again
            self._journal.event(event, now)
            raise
        self._journal.event(event, now)

    def decide(self, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        try:
            decisions = super().decide(now)
            if self._journal.parts:
                self.wake_at = now
                if not decisions:  # or else they would wait for it
                    self._journal.write()
            return decisions
        finally:
            self._journal.add((DECIDE, now, *decisions))

    def flush(self) -> bool:
        """Hand the records to the operating system, and open a new segment if it is time.

        A large snapshot is written a part at a time, by `decide` too. Later records wait until it is whole.
        Returns whether it has begun one.
        """
        self._journal.write()
        if due := self._journal.wants_snapshot() and self.at_rest:
            self._journal.begin(*self.checkpoint())
            self._journal.write()
        return due

    def close(self) -> None:
        while self._journal.parts:
            self._journal.write()
        self._journal.write()
        self._journal.stop(retry_at=float("inf"))


class _Writer:
    def __init__(self, directory: Path, now: float) -> None:
        self._directory, self._now = directory, now
        self._pack = records.packer().pack
        self._file: FileIO | None = None  # opened by a segment's first write
        self._first = True
        self._pending: list[bytes] = []
        self._requests: dict[Request, int] = {}
        self.parts: Iterator[tuple[Any, ...]] | None = None  # of a snapshot that is being written
        self._written = self._snapshot_size = 0  # bytes
        self._retry_at: float | None = None  # None while it records

    def begin(self, snapshot: Snapshot, lists: Mapping[str, Iterator[Any]]) -> None:
        self.stop(retry_at=None)
        firsts = {field: list(islice(items, _PART)) for field, items in lists.items()}
        if all(len(first) < _PART for first in firsts.values()):
            self.add((SNAPSHOT, self._now, replace(snapshot, **firsts)))
        else:
            self.add((SNAPSHOT, self._now, snapshot, True))
            self.parts = _parts(self._now, {field: chain(firsts[field], lists[field]) for field in lists})
        self._written, self._snapshot_size = 0, sum(map(len, self._pending))

    def stop(self, retry_at: float | None) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        self._file, self._pending, self._requests, self._retry_at = None, [], {}, retry_at
        self.parts = None

    def wants_snapshot(self) -> bool:
        if self._retry_at is not None:
            return self._now >= self._retry_at
        return not self.parts and self._written >= max(GROWTH * self._snapshot_size, LEAST_SEGMENT)

    def event(self, event: Event, now: float) -> None:
        if not (isinstance(event, _WITH_ASK) and (ask := event.ask) and self._retry_at is None):
            self.add((EVENT, now, event))
            return
        number = self._requests.get(ask.request)
        if number is None:
            number = self._requests[ask.request] = len(self._requests)
            self.add((REQUEST, now, ask.request))
        self.add((JOB, now, type(event).__name__, event.id, number, astuple(ask)[1:], astuple(event)[2:]))

    def add(self, record: tuple[Any, ...]) -> None:
        self._now = record[1]
        if self._retry_at is None:
            try:
                self._pending.append(self._pack(record))
            except _UNWRITABLE as fault:
                self._give_up(fault)

    def write(self) -> None:
        if self.parts and self._file:
            try:
                data = self._pack(part := next(self.parts))
            except _UNWRITABLE as fault:
                self._give_up(fault)
                return
            self._snapshot_size += len(data)
            self.parts = self.parts if len(part) > 2 else None
        elif self._pending:
            count = 1 if self.parts else len(self._pending)
            data = b"".join(self._pending[:count])
            del self._pending[:count]
        else:
            return
        self._written += len(data)
        try:
            if self._file:
                _write_all(self._file, data)
            else:
                self._open(data)
        except OSError as fault:
            self._give_up(fault)

    def _open(self, data: bytes) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        path = segments.next_segment(self._directory, self._first)
        header = {"version": records.VERSION, "release": records.release()}
        self._file = FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600))
        try:
            _write_all(self._file, self._pack(records.MAGIC) + self._pack(header) + data)
        except OSError:
            path.unlink()  # it would be of no use, and on a full disk there would be one a minute
            raise
        self._first = False
        with contextlib.suppress(OSError, ValueError):
            segments.prune(self._directory)

    def _give_up(self, fault: Exception) -> None:
        """Nothing after a lost record could be played again, so the segment ends here."""
        self.stop(retry_at=self._now + RETRY_AFTER)
        with contextlib.suppress(OSError):  # the log may be on the same full disk
            _log.warning("cannot write the journal; scheduling goes on", cause=str(fault), retry=RETRY_AFTER)


def _parts(now: float, lists: Mapping[str, Iterable[Any]]) -> Iterator[tuple[Any, ...]]:
    for field, rest in zip(lists, map(iter, lists.values()), strict=True):
        while items := list(islice(rest, _PART)):
            yield PART, now, field, _sharing_asks(items) if field in records.WITH_ASKS else items
    yield PART, now


def _sharing_asks(jobs: list[Any]) -> list[tuple[Any, ...]]:
    places: dict[int, int] = {}
    return [
        (job.id, job.ask if (first := places.setdefault(id(job.ask), at)) == at else first, *astuple(job)[2:])
        for at, job in enumerate(jobs)
    ]


def _write_all(file: FileIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]

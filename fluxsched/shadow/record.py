"""The file that a shadow adds to. It is the shadow's only state, so a restart goes on where it ends."""

import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fluxsched.formats.errors import FluxschedError, FormatError
from fluxsched.formats.text import name_of
from fluxsched.shadow import entries
from fluxsched.shadow.entries import Entry

_HEAD = 256


class Record:
    def __init__(self, path: Path, now: float) -> None:
        """Opens and locks the file, which only its owner may read. Any other kind of file is left alone."""
        self._name = name_of(path)
        self._unwritten = bytearray()
        self._states: dict[type, bytes] = {}
        self.began = self.nodes_at = now
        self.ended = 0.0
        self.is_new = True
        self.latest: dict[int, float] = {}  # the time of each job's last event, as of `read_back`
        self.unended: set[int] = set()
        self.in_housekeeping: dict[int, str] = {}
        try:
            self._file = open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "r+b")  # noqa: SIM115
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FluxschedError(f"another shadow is writing {self._name}") from None
        except OSError as fault:
            raise FluxschedError(f"cannot write {self._name}: {fault.strerror or fault}") from None
        head = self._file.read(_HEAD).decode(errors="replace")
        if head and not entries.is_record(head):
            raise FluxschedError(f"{self._name} is not a shadow's record: choose another name")

    def read_back(self) -> None:
        """Learns what is already recorded, and drops a last line that is cut short."""
        self.flush()
        try:
            for entry in entries.read_entries(self._whole_lines()):
                self._learn(entry)
        except FormatError as fault:
            raise FormatError(f"{self._name}: {fault}") from None
        if self.is_new:
            self.add(entries.Shadow(self.began, entries.VERSION))

    def _whole_lines(self) -> Iterator[str]:
        size = self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):
                self._file.truncate(size)
                return
            size += len(line)
            yield line.decode(errors="replace")

    def _learn(self, entry: Entry) -> None:
        self.ended = max(self.ended, entry.time)
        match entry:
            case entries.Shadow():
                self.began, self.nodes_at, self.is_new = entry.time, entry.time, False
            case entries.Submit():  # its time is from another host's clock
                self.latest[entry.id] = 0.0
                self.unended.add(entry.id)
            case entries.Housekeeping():
                self.in_housekeeping[entry.id] = entry.ranks
                if not entry.ranks:
                    del self.in_housekeeping[entry.id]
            case entries.JobEntry():
                self.latest[entry.id] = entry.time
                if isinstance(entry, entries.Free | entries.Raise):
                    self.unended.discard(entry.id)
            case _:
                self._is_change(entry)

    def _is_change(self, entry: Entry) -> bool:
        state = msgspec.json.encode(msgspec.structs.astuple(entry)[1:2])  # the field after the time
        if self._states.get(type(entry)) == state:
            return False
        self._states[type(entry)] = state
        if isinstance(entry, entries.Nodes):
            self.nodes_at = entry.time
        return True

    def add(self, entry: Entry) -> None:
        self._unwritten += msgspec.json.encode(entry) + b"\n"

    def add_state(self, entry: Entry) -> None:
        """Adds it unless the last entry of its type says the same."""
        if self._is_change(entry):
            self.add(entry)

    def flush(self) -> None:
        """No fsync: Flux still has whatever a crash loses, and sends it again."""
        try:
            while self._unwritten:
                del self._unwritten[: os.write(self._file.fileno(), self._unwritten)]
        except OSError as fault:
            self._unwritten.clear()
            raise FluxschedError(
                f"cannot write {self._name}: {fault.strerror}; started again, the shadow goes on from there"
            ) from None

    def close(self) -> None:
        with self._file:
            self.flush()

"""Reads segments back. A last record that a crash or a full disk has torn just ends its segment."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import msgpack
import msgspec

from fluxsched.core import Decision, Event, Snapshot, events
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.request import Ask, Request
from fluxsched.formats.text import name_of, open_text
from fluxsched.journal import records
from fluxsched.journal.segments import list_segments

Step = Snapshot | Event | list[Decision]

_OPENING = msgpack.packb(records.MAGIC)
_DAMAGE = (msgpack.UnpackException, msgspec.ValidationError, ValueError, TypeError, LookupError)


class _Counted:
    """Knows how much has been read, even from a pipe."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.size = stream, 0

    def read(self, size: int) -> bytes:
        data = self.stream.read(size)
        self.size += len(data)
        return data


class Segment:
    """It can be gone through once. Its first step is the snapshot."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.name = name
        self.torn = False
        self.release = ""  # empty where the segment is torn before it says
        self._stream = _Counted(stream)
        self._values = records.unpacker(self._stream)
        try:
            magic, header = next(self._values, None), next(self._values, None)
            if magic not in (records.MAGIC, None, 0):
                raise ValueError(magic)
            if header and header["version"] > records.VERSION:
                raise FormatError(
                    f"{name}: the journal has version {quoted(header['version'])}, "
                    f"and this fluxsched reads {records.VERSION}: upgrade"
                )
            self.release = str(header["release"]) if header else ""
        except FormatError:
            raise
        except _DAMAGE:
            raise FormatError(f"{name}: it is not a journal, or its header is damaged") from None

    def __iter__(self) -> Iterator[tuple[float, Step]]:
        requests: list[Request] = []
        count, whole = 0, 0
        try:
            for record in self._values:
                if record == 0:  # a file system can leave zeros at the end after a power cut
                    break
                kind, now, *fields = record
                if (kind == records.SNAPSHOT) != (count == 0):
                    raise ValueError("a segment has one snapshot, which comes first")
                if kind == records.SNAPSHOT and fields[1:] and not self._read_parts(fields[0]):
                    break
                if kind == records.REQUEST:
                    requests.append(records.typed(fields[0], Request))
                else:
                    yield float(now), _step(kind, fields, requests)
                count, whole = count + 1, self._values.tell()
        except FormatError:
            raise
        except _DAMAGE as fault:
            if any(record != 0 for record in self._rest()):
                cause = quoted(str(fault) or type(fault).__name__, 100)
                raise FormatError(f"{self.name}: record {count + 1} is damaged: {cause}") from None
        self.torn = not count or whole < self._stream.size

    def _read_parts(self, snapshot: dict[str, Any]) -> bool:
        """Returns whether they were all there."""
        for record in self._values:
            if record == 0:
                break
            kind, _, *part = record
            if kind != records.PART:
                raise ValueError("the snapshot is cut short")
            if not part:
                return True
            field, items = part
            for item in items if field in records.WITH_ASKS else ():
                if isinstance(item[1], int):
                    item[1] = items[item[1]][1]
                elif item[1] is not None:
                    item[1] = records.typed(item[1], Ask)
            snapshot[field] += items
        return False

    def _rest(self) -> Iterator[object]:
        """Whatever follows a bad record. With nothing there, that record is just a torn one."""
        while data := self._values.read_bytes(2**16):
            yield from data


def _step(kind: int, fields: list[Any], requests: list[Request]) -> Step:
    if kind == records.DECIDE:
        return [_tagged(decision, Decision) for decision in fields]
    if kind == records.SNAPSHOT:
        snapshot: Snapshot = records.typed(fields[0], Snapshot)
        return snapshot
    if kind == records.EVENT:
        event: Event = _tagged(fields[0], Event)
        return event
    if kind != records.JOB:
        raise ValueError(f"unknown kind of record {kind}")
    tag, job_id, number, ask, rest = fields
    job: events.Submit | events.Restore = _tagged([tag, job_id, [[()], *ask], *rest], Event)
    assert isinstance(job.ask, Ask)
    job.ask = msgspec.structs.replace(job.ask, request=requests[number])
    return job


def _tagged(value: list[Any], union: Any) -> Any:
    """Picks the member first, since msgspec works a union's type out anew on each call."""
    return records.typed(value, _members(union)[value[0]])


@cache
def _members(union: Any) -> dict[str, type]:
    return {member.__name__: member for member in union.__args__}


def is_journal(stream: TextIO) -> bool:
    """Whether a stream from `open_text` is a segment. Nothing is taken from it."""
    head: bytes = stream.buffer.peek(len(_OPENING))[: len(_OPENING)]  # type: ignore[attr-defined]
    return bool(head) and _OPENING.startswith(head)


def read_segments(source: Path | BinaryIO) -> Iterator[Segment]:
    """The segment in a file or a pipe, or all in a journal's folder or a state directory, oldest first."""
    in_folder = isinstance(source, Path) and source.is_dir()
    for each in _find(source) if isinstance(source, Path) and in_folder else [source]:
        with open_text(each) as stream:
            if not in_folder and not is_journal(stream):
                raise FormatError(
                    f"{name_of(each)} is not a journal: a daemon keeps one in its state directory"
                )
            yield Segment(stream.buffer, name_of(each))


def _find(directory: Path) -> list[Path]:
    try:
        found = list_segments(directory / "journal" if (directory / "journal").is_dir() else directory)
    except OSError as fault:
        raise FormatError(f"cannot read {name_of(directory)}: {fault.strerror}") from None
    if not found:
        raise FormatError(
            f"{name_of(directory)} holds no journal: give a daemon's state directory, or a file"
        )
    return found

"""The one place where users' files are opened, so that each reads the same however it was saved."""

import io
import zlib
from pathlib import Path
from typing import Any, AnyStr, BinaryIO, TextIO, cast

from fluxsched.formats.errors import FormatError

MAX_TEXT = 2**26

_BLOCK = 2**16
_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"BZh91AY&": "bzip2",
    b"\xfd7zXZ\x00": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
}
_SAMPLE = 2**20
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_UTF_8 = ("ascii", "utf_8")


class _Stream(io.RawIOBase):
    """Turns faults in mid-file into FormatError, and shows its first bytes even when it is a pipe."""

    def __init__(self, inner: io.BufferedIOBase | BinaryIO, name: str, owned: list[Any]) -> None:
        self._inner, self._name, self._owned = inner, name, owned
        self.head = b""
        self.look_ahead(8)

    def look_ahead(self, size: int) -> bytes:
        while len(self.head) < size and (more := self._take(size - len(self.head))):
            self.head += more
        return self.head

    def _take(self, size: int) -> bytes:
        try:
            return self._inner.read(size)
        except (OSError, EOFError, zlib.error) as fault:
            self.close()
            raise _unreadable(self._name, fault) from None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self.head = self.head[: len(buffer)] or self._take(len(buffer)), self.head[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        super().close()
        for stream in self._owned:
            stream.close()


def _unreadable(name: str, fault: Exception) -> FormatError:
    if reason := getattr(fault, "strerror", None):
        return FormatError(f"cannot read {name}: {reason}")
    return FormatError(f"cannot read {name}: it is damaged or cut short ({fault})")


def name_of(source: Path | BinaryIO) -> str:
    """What to call a source in an error message."""
    name = str(source if isinstance(source, Path) else getattr(source, "name", "the input"))
    return name if name.isprintable() else repr(name)


def _unpacked(source: Path | BinaryIO) -> _Stream:
    name = name_of(source)
    if isinstance(source, Path):
        try:
            file = source.open("rb")
        except (OSError, ValueError) as fault:
            raise _unreadable(name, fault) from None
        stream = _Stream(file, name, [file])
    else:
        stream = _Stream(source, name, [])
    if stream.head.startswith(_GZIP_MAGIC):
        import gzip

        stream = _Stream(gzip.GzipFile(fileobj=io.BufferedReader(stream, _BLOCK)), name, [stream])
    for magic, kind in _OTHER_ARCHIVES.items():
        if stream.head.startswith(magic):
            stream.close()
            raise FormatError(f"{name} is packed with {kind}: unpack it first, or use gzip")
    return stream


def _encoding(sample: bytes) -> str:
    from charset_normalizer import from_bytes  # slow to import, and most commands read no file

    if len(sample) == _SAMPLE:  # so that it does not end within a character
        sample = sample[
            : next((end for end in range(_SAMPLE, 0, -4) if sample[end - 4 : end].isascii()), _SAMPLE)
        ]
    # Tables and code look messy to it. At the usual threshold it takes some of them for UTF-16.
    best = from_bytes(
        sample, steps=1, chunk_size=128, threshold=0.1, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    return best.encoding if best and best.encoding not in _UTF_8 else "utf_8_sig"


def open_text(source: Path | BinaryIO) -> TextIO:
    """A stream of text whose lines end in a line feed. Closing it leaves a stream that was passed in open.

    Gzip is told by content, and the encoding by the first MiB. Later bytes that do not suit it become U+FFFD.
    """
    stream = _unpacked(source)
    encoding = _encoding(stream.look_ahead(_SAMPLE))
    return io.TextIOWrapper(cast(BinaryIO, io.BufferedReader(stream, _BLOCK)), encoding, "replace")


def read_text(source: Path | BinaryIO, limit: int = MAX_TEXT) -> str:
    """All of a file's text. More than `limit` characters are refused."""
    with open_text(source) as stream:
        return _read_all(stream, source, limit, "")


def read_bytes(source: Path | BinaryIO, limit: int = MAX_TEXT) -> bytes:
    """All of a file that may not be text, unpacked if it is gzipped."""
    with _unpacked(source) as stream:
        return _read_all(stream, source, limit, b"")


def _read_all(stream: Any, source: Path | BinaryIO, limit: int, empty: AnyStr) -> AnyStr:
    pieces = []
    size = 0
    while piece := stream.read(_BLOCK):
        pieces.append(piece)
        if (size := size + len(piece)) > limit:
            raise FormatError(f"{name_of(source)} is larger than the limit of {limit:,} bytes")
    return empty.join(pieces)

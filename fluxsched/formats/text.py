"""The one place where users' files are opened, so that each reads the same however it was saved."""

import codecs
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
_MARKS = (  # UTF-32 comes first, because its little-endian mark opens with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_AS_WINDOWS_1252 = "fluxsched.windows-1252"


def _as_windows_1252(fault: UnicodeError) -> tuple[str, int]:
    assert isinstance(fault, UnicodeDecodeError)
    return bytes(fault.object[fault.start : fault.end]).decode("cp1252", "replace"), fault.end


codecs.register_error(_AS_WINDOWS_1252, _as_windows_1252)


class _Stream(io.RawIOBase):
    """Turns faults in mid-file into FormatError, and shows its first bytes even when it is a pipe."""

    def __init__(self, inner: io.BufferedIOBase | BinaryIO, name: str, owned: list[Any]) -> None:
        self._inner, self._name, self._owned = inner, name, owned
        self.head = b""
        while len(self.head) < 8 and (more := self._take(8 - len(self.head))):
            self.head += more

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


def _encoding(head: bytes) -> str:
    for marks, encoding in _MARKS:
        if head.startswith(marks):
            return encoding
    if len(head) >= 2 and 0 not in head[::2] and not any(head[1::2]):
        return "utf-16-le"
    if len(head) >= 2 and 0 not in head[1::2] and not any(head[::2]):
        return "utf-16-be"
    return "utf-8-sig"


def open_text(source: Path | BinaryIO) -> TextIO:
    """A stream of text whose lines end in a line feed. Closing it leaves a stream that was passed in open.

    Gzip, byte order marks and UTF-16 are told by content. Bytes that are not UTF-8 are read as Windows-1252.
    """
    stream = _unpacked(source)
    encoding = _encoding(stream.head)
    errors = _AS_WINDOWS_1252 if encoding == "utf-8-sig" else "replace"
    return io.TextIOWrapper(cast(BinaryIO, io.BufferedReader(stream, _BLOCK)), encoding, errors)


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

"""Messages on the broker's stream socket."""

import struct
from collections.abc import Iterable

from fluxsched.formats.errors import FormatError
from fluxsched.protocol.message import MAX_MESSAGE, Message, to_parts

# Unlike RFC 3, flux-core writes the magic in host byte order and leaves the prefix out of the length.
_MAGIC = struct.pack("=I", 0xFFEE0012)
_PREFIX = 8
_LONG = 255
_SHORT_SIZES = [bytes([size]) for size in range(_LONG)]


def frame(messages: Iterable[Message]) -> bytes:
    chunks: list[bytes] = []
    for message in messages:
        pieces: list[bytes] = []
        for part in to_parts(message):
            size = len(part)
            pieces += (_SHORT_SIZES[size] if size < _LONG else b"\xff" + size.to_bytes(4), part)
        body = b"".join(pieces)
        chunks += (_MAGIC, len(body).to_bytes(4), body)
    return b"".join(chunks)


class FrameReader:
    """Cuts a byte stream into the parts of its messages."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._missing = _PREFIX
        self._skip = 0

    def feed(self, data: bytes) -> list[list[bytes] | FormatError]:
        """Each whole frame's parts, or why it was dropped. Raises when the stream itself is lost."""
        if self._skip:
            data, self._skip = data[self._skip :], max(0, self._skip - len(data))
        self._chunks.append(data)
        self._missing -= len(data)
        if self._missing > 0:
            return []
        data, self._chunks = b"".join(self._chunks), []
        found: list[list[bytes] | FormatError] = []
        at, size = 0, len(data)
        while (end := at + _PREFIX) <= size:
            if not data.startswith(_MAGIC, at):
                raise FormatError("the stream is not made of Flux frames")
            length = int.from_bytes(data[at + 4 : end])
            end += length
            if length > MAX_MESSAGE:
                found.append(FormatError(f"a message of {length} bytes is over the limit of {MAX_MESSAGE}"))
                self._skip = max(0, end - size)
                end = min(end, size)
            elif end > size:
                break
            else:
                found.append(_split(data, at + _PREFIX, end))
            at = end
        self._chunks = [data[at:]] if at < size else []
        self._missing = end - size
        return found


def _split(data: bytes, at: int, end: int) -> list[bytes] | FormatError:
    parts = []
    while at < end:
        size = data[at]
        at += 1
        if size == _LONG:
            size = int.from_bytes(data[at : at + 4])
            at += 4
        parts.append(data[at : at + size])
        at += size
    return parts if at == end else FormatError("a message's last part runs past its frame")

"""RFC 3 messages, encoded as flux-core encodes them where that differs from the RFC."""

import os
import struct
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import encode_hook

REQUEST, RESPONSE, EVENT, CONTROL = 1, 2, 4, 8
HAS_TOPIC, HAS_PAYLOAD, NO_RESPONSE, HAS_ROUTE, STREAMING = 0x01, 0x02, 0x04, 0x08, 0x40
ROLE_OWNER = 0x1
ANY_NODE = 0xFFFFFFFF
MAX_MESSAGE = 2**30  # Fluxion's graph of 16,384 large nodes is a third of it

_HEADER = struct.Struct("!BBBBIIII")
_MAGIC, _VERSION = 0x8E, 1
_LONGEST_TEXT = 2000
_USER = os.getuid()
_encode_json = msgspec.json.Encoder(enc_hook=encode_hook).encode


def shown(text: str) -> str:
    """Text for the other side, which prints it as it is: users' names in it must not act on a terminal."""
    if len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT] + "..."
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class Message(Struct, gc=False):
    type: int
    topic: str
    payload: bytes | None = None  # without the NUL that ends it on the wire
    tag: int = 0
    flags: int = 0  # NO_RESPONSE and STREAMING; the others follow from the fields
    aux: int = ANY_NODE  # a request's node id, or a response's errnum
    routes: tuple[bytes, ...] = ()
    user: int = _USER
    roles: int = ROLE_OWNER

    @property
    def error_text(self) -> str:
        """What an error response says."""
        return shown((self.payload or b"").decode(errors="replace")) or os.strerror(self.aux & 0xFFFF)

    def reply(self, payload: Any = None) -> "Message":
        body = None if payload is None else _encode_json(payload)
        return Message(RESPONSE, self.topic, body, self.tag, self.flags & STREAMING, 0, self.routes)

    def refuse(self, errnum: int, text: str = "") -> "Message":
        body = shown(text).encode() or None
        return Message(RESPONSE, self.topic, body, self.tag, self.flags & STREAMING, errnum, self.routes)


def request(topic: str, payload: Any = None, tag: int = 0, flags: int = 0) -> Message:
    return Message(REQUEST, topic, None if payload is None else _encode_json(payload), tag, flags)


def to_parts(message: Message) -> list[bytes]:
    """[routes..., empty, topic, payload?, header]"""
    flags = message.flags | HAS_TOPIC | HAS_ROUTE
    parts = [*message.routes, b"", message.topic.encode()]
    if message.payload is not None:
        flags |= HAS_PAYLOAD
        parts.append(message.payload + b"\0")
    parts.append(
        _HEADER.pack(
            _MAGIC, _VERSION, message.type, flags, message.user, message.roles, message.aux, message.tag
        )
    )
    return parts


def from_parts(parts: Sequence[bytes]) -> Message:
    if not parts or len(parts[-1]) != _HEADER.size:
        raise FormatError("a message does not end in an RFC 3 header")
    magic, version, kind, flags, user, roles, aux, tag = _HEADER.unpack(parts[-1])
    if magic != _MAGIC or version != _VERSION:
        raise FormatError(f"a message has magic {magic:#x} and version {version}, not 0x8e and 1")
    at = len(parts) - 1
    if at < (flags & HAS_TOPIC) + (flags & HAS_PAYLOAD > 0):
        raise FormatError("a message has fewer parts than its flags say")
    payload, topic = None, ""
    if flags & HAS_PAYLOAD:
        at -= 1
        payload = parts[at].removesuffix(b"\0")
    if flags & HAS_TOPIC:
        at -= 1
        topic = parts[at].removesuffix(b"\0").decode(errors="replace")
    routes = tuple(parts[: at - 1]) if at > 1 else ()
    return Message(kind, topic, payload, tag, flags & (NO_RESPONSE | STREAMING), aux, routes, user, roles)

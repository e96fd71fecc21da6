"""What the server and its clients share: typed methods, errors and the JSON-RPC 2.0 envelope."""

from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from msgspec import Struct

from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.idset import decode_hook, encode_hook

MAX_LINE = 8 * 2**20
MAX_BATCH = 10_000

P = TypeVar("P")
T = TypeVar("T")

encode = msgspec.json.Encoder(enc_hook=encode_hook).encode


class Code(IntEnum):
    """JSON-RPC's own error codes, and then this project's."""

    PARSE = -32700
    INVALID_REQUEST = -32600
    NO_METHOD = -32601
    INVALID_PARAMS = -32602
    INTERNAL = -32603
    REFUSED = 1
    NOT_FOUND = 2
    FORBIDDEN = 3
    IMPOSSIBLE = 4
    WRONG_STATE = 5
    STORAGE = 6


class ApiError(FluxschedError):
    """The daemon's refusal of a request."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Unreachable(FluxschedError):
    """No daemon answers, or it went away. A request that was under way may have taken effect."""


class Params(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """The base of every method's parameters."""


class Result(Struct, omit_defaults=True, gc=False):
    """The base of every result. Clients ignore fields that they do not know."""


@dataclass(frozen=True, eq=False)
class Method(Generic[P, T]):
    """A method's name and types, from which come the server's checks, typed calls and the schemas."""

    name: str
    params: type[P]
    result: type[T]
    owner_only: bool = False


def decoder(wanted: type[T]) -> Callable[[bytes | msgspec.Raw], T]:
    return msgspec.json.Decoder(wanted, dec_hook=decode_hook).decode


def notification(method: str, params: object) -> bytes:
    return encode({"jsonrpc": "2.0", "method": method, "params": params})


class Caller(Protocol):
    """The connection on which a request came."""

    user: int
    is_owner: bool  # the daemon's own user, or root
    on_close: list[Callable[[], None]]
    streaming: bool  # set it to keep sending to a client that has closed only its writing side

    def notify(self, method: str, params: object) -> None: ...

    def send_notification(self, message: bytes) -> None: ...

    def listen(self) -> None:
        """From now on it is sent all that the server broadcasts."""


class Later(Generic[T]):
    """A result that is still to come. The connection's next requests go on meanwhile."""

    __slots__ = ("resolve",)

    def __init__(self) -> None:
        # The server sets this as soon as the handler returns. Unlike a future's, it acts at once.
        self.resolve: Callable[[T | ApiError], None]


Handler = Callable[[Caller, P], T | Later[T] | Coroutine[Any, Any, T]]
"""Raises FluxschedError to refuse. A coroutine holds back its connection's next requests until it ends."""

Handlers = Mapping[Method[Any, Any], Handler[Any, Any]]

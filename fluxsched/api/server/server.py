"""JSON-RPC 2.0 over any transport: dispatch, batches, pipelining, and fairness between connections.

No reply or notification leaves before `commit` has returned, so a client never sees what a crash
could undo, and one write to disk serves all the requests that came together.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from types import CoroutineType
from typing import Any

import msgspec
import structlog
from msgspec import Raw, Struct

from fluxsched.api.schema.rpc import (
    MAX_BATCH,
    ApiError,
    Code,
    Handler,
    Handlers,
    Later,
    decoder,
    encode,
    notification,
)
from fluxsched.api.server.broadcast import Broadcast, Bundle
from fluxsched.formats.errors import FluxschedError, FormatError, quoted
from fluxsched.formats.targets import NoSuchTarget

MAX_OPEN_REQUESTS = 100_000
MAX_UNREAD = 32 * 2**20

_TURN_REQUESTS, _TURN_BYTES = 256, 2**19  # what one connection may do before the others have their turn
_LINGER_TURNS = 5
_NO_ID, _NULL = Raw(), Raw(b"null")
_NO_PARAMS = (_NULL, Raw(b"[]"))  # as some libraries write a call without any

log = structlog.get_logger()


class _Request(Struct, gc=False):
    jsonrpc: str = ""
    method: Any = None
    params: Raw = Raw(b"{}")
    id: Raw = _NO_ID


_decode_request = msgspec.json.Decoder(_Request).decode
_decode_batch = msgspec.json.Decoder(list[Raw]).decode


def _error(request_id: Raw, code: int, text: str) -> bytes:
    message = text[:2000].encode(errors="replace").decode()
    return encode({"jsonrpc": "2.0", "id": request_id, "error": {"code": int(code), "message": message}})


class _Batch:
    def __init__(self, size: int) -> None:
        self.missing = size
        self.replies: list[bytes] = []
        self.bytes = 0


class Server:
    def __init__(self) -> None:
        self.commit: Callable[[], None] = lambda: None  # raises FluxschedError, having undone the changes
        self.connections: set[Connection] = set()
        self.routes: dict[str, tuple[Callable[[Raw], Any], Handler[Any, Any], bool]] = {}
        self.loop = asyncio.get_running_loop()
        self.unsent: list[Connection] = []
        self.broadcast = Broadcast()
        self._flush_due = False
        self._linger = 0

    def add(self, handlers: Handlers) -> None:
        """Serve these methods, in place of any earlier ones of the same names."""
        for method, handler in handlers.items():
            self.routes[method.name] = decoder(method.params), handler, method.owner_only

    def flush_soon(self, linger: bool = False) -> None:
        """`linger` waits a few turns of the loop, so that a grant can share its submit's commit."""
        if not self._flush_due:
            self._flush_due = True
            self._linger = _LINGER_TURNS if linger else 0
            self.loop.call_soon(self._flush_when_due)

    def _flush_when_due(self) -> None:
        if self._linger:
            self._linger -= 1
            self.loop.call_soon(self._flush_when_due)
        else:
            self._flush_due = False
            self.flush()

    def flush(self) -> None:
        failure = None
        try:
            self.commit()
        except FluxschedError as fault:
            failure = str(fault)
        self.broadcast.seal()
        unsent, self.unsent = self.unsent, []
        for connection in unsent:
            connection.flush(failure)

    def close(self) -> None:
        """Stop, without telling handlers that connections closed: the clients may yet come back."""
        self.flush()
        for connection in list(self.connections):
            connection.on_close.clear()
            connection.close()


class Connection:
    """One client. A transport calls `feed` and `close`, and provides `write` and `hang_up`."""

    def __init__(self, server: Server, user: int) -> None:
        self.server = server
        self.user = user
        self.is_owner = user in (0, os.getuid())
        self.on_close: list[Callable[[], None]] = []
        self.streaming = self.closed = self.congested = False
        self.inbox: deque[tuple[bytes | Raw, _Batch | None]] = deque()
        self.open_requests = 0
        self._held: list[tuple[Raw | None, bytes | Bundle, _Batch | None]] = []
        self._held_bytes = 0
        self._task: asyncio.Task[None] | None = None
        self._work_due = False
        server.connections.add(self)

    def write(self, messages: list[bytes]) -> None:
        raise NotImplementedError

    def write_bundled(self, messages: list[bytes | Bundle]) -> None:
        """For a transport that can send a bundle without a copy of its own."""
        self.write(
            [one for each in messages for one in (each.messages if isinstance(each, Bundle) else [each])]
        )

    def hang_up(self) -> None:
        raise NotImplementedError

    def progressed(self) -> None:
        """Requests were taken from the inbox, or answered."""

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.inbox.clear()
            self.server.connections.discard(self)
            self.server.broadcast.listeners.pop(self, None)
            if self._task:
                self._task.cancel()
            self.hang_up()
            while self.on_close:
                self.on_close.pop()()

    def feed(self, lines: list[bytes]) -> None:
        self.inbox.extend([(line, None) for line in lines])
        if not self._work_due:
            self.work()

    def notify(self, method: str, params: object) -> None:
        self.send_notification(notification(method, params))

    def send_notification(self, message: bytes) -> None:
        self._hold(None, message, None)

    def listen(self) -> None:
        self.server.broadcast.seal()
        self.server.broadcast.listeners[self] = self._expect

    def _expect(self, bundle: Bundle) -> None:
        self._make_due()
        self._held.append((None, bundle, None))

    def refuse(self, code: int, text: str, batch: _Batch | None = None) -> None:
        """Answer something that is not a request."""
        self.open_requests += 1
        self._hold(_NULL, _error(_NULL, code, text), batch)

    def work(self) -> None:
        self._work_due = False
        inbox = self.inbox
        for _ in range(_TURN_REQUESTS):
            if not inbox or self._task or self.congested or self._held_bytes > _TURN_BYTES:
                break
            self._handle(*inbox.popleft())
        else:
            self.work_soon()
        self.progressed()

    def work_soon(self) -> None:
        if not self._work_due:
            self._work_due = True
            self.server.loop.call_soon(self.work)

    def _handle(self, text: bytes | Raw, batch: _Batch | None) -> None:
        try:
            if isinstance(text, bytes):
                if not text.isascii():
                    text = text.decode("utf-8-sig").encode()
                if text[:1] != b"{":
                    if not (text := text.strip()):
                        return
                    if text[:1] == b"[":
                        return self._open_batch(_decode_batch(text))
                    msgspec.json.decode(text, type=Raw)  # rubbish is a parse error, and `5` a bad request
            request = _decode_request(text)
        except msgspec.ValidationError as fault:
            return self.refuse(Code.INVALID_REQUEST, f"not a JSON-RPC request: {fault}", batch)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as fault:
            return self.refuse(Code.PARSE, f"send one JSON value a line, in UTF-8: {fault}", batch)
        request_id = request.id.copy()
        if request_id and bytes(request_id)[0] in b"{[tf":
            return self.refuse(Code.INVALID_REQUEST, "id must be a string or a number", batch)
        self.open_requests += 1
        if request.jsonrpc != "2.0" or not isinstance(request.method, str):
            fault_text = 'a request needs "jsonrpc": "2.0" and the name of a method'
            return self._answer(request_id or _NULL, batch, ApiError(Code.INVALID_REQUEST, fault_text))
        try:
            result = self._call(request, batch)
        except Exception as fault:
            result = _as_api_error(fault)
        if type(result) is Later:
            result.resolve = partial(self._answer, request_id, batch)
        elif type(result) is CoroutineType:
            self._task = self.server.loop.create_task(self._finish(request_id, batch, result))
            self._task.add_done_callback(lambda _: result.close())  # in case it never began
        else:
            self._answer(request_id, batch, result)

    def _open_batch(self, items: list[Raw]) -> None:
        if not 0 < len(items) <= MAX_BATCH:
            return self.refuse(Code.INVALID_REQUEST, f"a batch has 1 to {MAX_BATCH} requests")
        batch = _Batch(len(items))
        self.inbox.extendleft([(item, batch) for item in reversed(items)])

    def _call(self, request: _Request, batch: _Batch | None) -> Any:
        if (route := self.server.routes.get(request.method)) is None:
            known = ", ".join(sorted(self.server.routes))
            raise ApiError(Code.NO_METHOD, f"there is no method {quoted(request.method)}; there are {known}")
        decode, handler, owner_only = route
        if owner_only and not self.is_owner:
            raise ApiError(Code.FORBIDDEN, f"only the daemon's owner may {request.method}")
        if self.open_requests > MAX_OPEN_REQUESTS or (batch and batch.bytes > MAX_UNREAD):
            raise ApiError(Code.REFUSED, "too much is unanswered on this connection: ask for less at once")
        try:
            params = decode(Raw(b"{}") if request.params in _NO_PARAMS else request.params)
        except (msgspec.DecodeError, RecursionError) as fault:
            raise ApiError(Code.INVALID_PARAMS, f"bad parameters for {request.method}: {fault}") from None
        return handler(self, params)

    async def _finish(self, request_id: Raw, batch: _Batch | None, work: Coroutine[Any, Any, Any]) -> None:
        try:
            result = await work
        except Exception as fault:
            result = _as_api_error(fault)
        self._task = None
        self._answer(request_id, batch, result)
        self.work_soon()

    def _answer(self, request_id: Raw, batch: _Batch | None, result: object) -> None:
        if not request_id:
            reply = b""
        elif isinstance(result, ApiError):
            reply = _error(request_id, result.code, str(result))
        else:
            reply = b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (request_id, encode(result))
        self._hold(request_id, reply, batch)

    def _hold(self, request_id: Raw | None, message: bytes, batch: _Batch | None) -> None:
        if self.closed:
            return
        if self in self.server.broadcast.listeners:  # what is broadcast later must come after this
            self.server.broadcast.seal()
        self._make_due()
        self._held.append((request_id, message, batch))
        self._held_bytes += len(message)

    def _make_due(self) -> None:
        if not self._held:
            self.server.unsent.append(self)
            self.server.flush_soon()

    def flush(self, failure: str | None) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        messages: list[bytes | Bundle] = []
        for request_id, message, batch in held:
            if request_id is not None:
                self.open_requests -= 1
            if failure:
                message = _error(request_id, Code.STORAGE, failure) if request_id else b""
            if batch and isinstance(message, bytes):
                batch.missing -= 1
                batch.bytes += len(message)
                batch.replies += [message] if message else []
                message = b"[%b]" % b",".join(batch.replies) if batch.replies and not batch.missing else b""
            if message:
                messages.append(message)
        if messages and not self.closed:
            self.write_bundled(messages)
        if self.inbox:
            self.work_soon()
        self.progressed()


def _as_api_error(fault: Exception) -> ApiError:
    if isinstance(fault, ApiError):
        return ApiError(fault.code, str(fault))  # a traceback would keep the request alive
    if isinstance(fault, NoSuchTarget):
        return ApiError(Code.NOT_FOUND, str(fault))
    if isinstance(fault, FluxschedError):
        return ApiError(Code.INVALID_PARAMS if isinstance(fault, FormatError) else Code.REFUSED, str(fault))
    log.error("a request failed", exc_info=fault)
    return ApiError(Code.INTERNAL, f"the daemon failed with {type(fault).__name__}: see its log")

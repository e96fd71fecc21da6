"""Notifications for many connections. Each is encoded once, and all of them share its bytes."""

from collections.abc import Callable, Iterable
from functools import cached_property

from fluxsched.api.schema.rpc import Caller, notification

_BUNDLE_BYTES = 2**16


class Bundle:
    """Notifications that follow each other on every connection that gets them."""

    def __init__(self) -> None:
        self.messages: list[bytes] = []
        self.size = 0

    @cached_property
    def lines(self) -> bytes:
        return b"\n".join([*self.messages, b""])


class Broadcast:
    def __init__(self) -> None:
        self.listeners: dict[Caller, Callable[[Bundle], None]] = {}
        self._open: Bundle | None = None

    def seal(self) -> None:
        self._open = None

    def publish(self, method: str, params: object, also: Iterable[Caller] = ()) -> None:
        message = notification(method, params)
        for caller in also:
            if caller not in self.listeners:
                caller.send_notification(message)
        if not self.listeners:
            return
        if self._open is None or self._open.size > _BUNDLE_BYTES:
            self._open = Bundle()
            for expect in self.listeners.values():
                expect(self._open)
        self._open.messages.append(message)
        self._open.size += len(message)

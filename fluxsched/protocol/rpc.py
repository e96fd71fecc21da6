"""The scheduler's own requests, and the matching of their responses (RFC 6)."""

from collections.abc import Callable
from typing import Any

from fluxsched.protocol.message import STREAMING, Message, request

OnResponse = Callable[[Message], None]

_MAX_TAG = 2**32 - 1


class Rpc:
    def __init__(self) -> None:
        self.outbox: list[Message] = []
        self._open: dict[int, tuple[OnResponse, bool]] = {}
        self._tag = 0

    def call(self, topic: str, payload: Any, on_response: OnResponse, streaming: bool = False) -> None:
        self._tag = self._tag % _MAX_TAG + 1
        while self._tag in self._open:
            self._tag = self._tag % _MAX_TAG + 1
        self._open[self._tag] = (on_response, streaming)
        self.outbox.append(request(topic, payload, self._tag, STREAMING if streaming else 0))

    def responded(self, response: Message) -> bool:
        """Returns whether the response was to one of our requests."""
        if response.tag not in self._open:
            return False
        on_response, streaming = self._open[response.tag]
        if response.aux or not streaming:
            del self._open[response.tag]
        on_response(response)
        return True

"""The part of the asyncio client that finds a daemon, calls it, and finds it again after a restart."""

import asyncio
import os
from collections.abc import Iterable
from functools import cache
from itertools import islice
from typing import Any, Self, TypeVar

from fluxsched.api.client.channel import Channel, open_endpoint, open_socket
from fluxsched.api.schema.rpc import MAX_BATCH, ApiError, Code, Method, Unreachable, decoder
from fluxsched.api.transport.locations import find_socket
from fluxsched.api.transport.security import KeySource, load_security
from fluxsched.formats.errors import FluxschedError

P = TypeVar("P")
T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


@cache
def _result_decoder(method: Method[Any, Any]) -> Any:
    return decoder(method.result)


class DaemonConnection:
    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        *,
        key: KeySource | None = None,
        server_key: KeySource | None = None,
        insecure: bool = False,
        patience: float = 300.0,
    ) -> None:
        """`address` is a state directory, its socket, or a ZeroMQ endpoint, for which the keys are.

        `patience` is how many seconds a lease's requests wait for a daemon that has gone away.
        """
        self.patience = patience
        self._endpoint = address if isinstance(address, str) and "://" in address else None
        self._path = find_socket(address)
        self._security = load_security(key, server_key, insecure=insecure)
        self._current: Channel | None = None
        self._connecting = asyncio.Lock()
        self._closed = False

    async def __aenter__(self) -> Self:
        await self._channel()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Jobs that are tied to this connection end."""
        self._closed = True
        if self._current:
            self._current.close(Unreachable("the client was closed"))
        await asyncio.sleep(0)

    async def _channel(self) -> Channel:
        if self._current and not self._current.lost:
            return self._current
        async with self._connecting:
            if self._closed:
                raise FluxschedError("the client was closed")
            if not self._current or self._current.lost:
                opening = (
                    open_endpoint(self._endpoint, self._security)
                    if self._endpoint
                    else open_socket(self._path)
                )
                self._current = Channel(await opening)
            return self._current

    async def call(self, method: Method[P, T], params: P) -> T:
        """Call any method. Concurrent calls are pipelined. Raises ApiError or Unreachable."""
        result: T = _result_decoder(method)(await (await self._channel()).call(method.name, params))
        return result

    async def call_each(self, method: Method[P, T], params: Iterable[P]) -> list[T | ApiError]:
        """Pipeline many calls of one method. A refusal takes its result's place."""
        answers: list[T | ApiError] = []
        rest, channel = iter(params), await self._channel()
        while calls := [channel.call(method.name, each) for each in islice(rest, MAX_BATCH)]:
            for answer in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(answer, ApiError):
                    answers.append(answer)
                elif isinstance(answer, BaseException):
                    raise answer
                else:
                    answers.append(_result_decoder(method)(answer))
        return answers

    async def _insist(self, method: Method[P, T], params: P) -> T:
        """Make a call that is safe to repeat, through a restart of the daemon or a spell of full disk."""
        pause, waited = _FIRST_PAUSE, 0.0
        while True:
            try:
                return await self.call(method, params)
            except (Unreachable, ApiError) as fault:
                passing = isinstance(fault, Unreachable) or fault.code == Code.STORAGE
                if not passing or waited >= self.patience:
                    raise
            await asyncio.sleep(pause)
            waited, pause = waited + pause, min(2 * pause, _LONGEST_PAUSE)

"""The part of the asyncio client that finds a daemon, calls it, and finds it again after a restart."""

import asyncio
import os
from collections.abc import Iterable
from functools import cache
from itertools import islice
from typing import Any, Self, TypeVar

from fluxsched.api.client.channel import Channel, open_endpoint, open_socket
from fluxsched.api.client.launchers import Post, find_host
from fluxsched.api.schema.messages import RESOURCES, Nothing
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


def _key_anywhere(key: KeySource | None) -> str | None:
    """A key's file by its absolute path, or the key itself."""
    return None if key is None else os.path.abspath(key) if os.path.exists(key) else str(key)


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
        self._by_default = address is None
        self._security = load_security(key, server_key, insecure=insecure)
        self._owner: int | None = None  # the only user who may answer
        self._keys = key, server_key, insecure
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
                self._current = Channel(await self._open())
            return self._current

    async def _open(self) -> Any:
        if self._endpoint:
            return await open_endpoint(self._endpoint, self._security)
        try:
            return await open_socket(self._path, self._owner)
        except Unreachable:
            if self._by_default:  # on a login node the daemon is behind the user's own Flux broker
                from fluxsched.api.client.broker import open_broker_transport

                if transport := await open_broker_transport():
                    return transport
            raise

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

    async def find_host(self, named: str | None = None) -> str:
        """This host's name in the daemon's inventory."""
        remote = (self._endpoint or "").startswith("tcp://")
        return find_host(await self.call(RESOURCES, Nothing()), named, remote)

    def _post(self, host: str) -> Post:
        """It holds from any folder."""
        key, server_key, insecure = self._keys
        address = self._endpoint or str(self._path.parent.resolve())
        if address.startswith("ipc://") and not address.startswith("ipc://@"):
            address = f"ipc://{os.path.abspath(address.removeprefix('ipc://'))}"
        if not self._endpoint:
            return Post(address, host, owner=self._path.stat().st_uid if self._path.exists() else None)
        return Post(address, host, _key_anywhere(key), _key_anywhere(server_key), insecure)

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

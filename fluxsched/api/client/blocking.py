"""The blocking client: the asyncio one on a thread of its own, which keeps leases attached meanwhile."""

import asyncio
import functools
import os
import signal
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from fluxsched.api.client.async_client import AsyncClient
from fluxsched.api.client.gang import AsyncGang
from fluxsched.api.client.jobspecs import Jobspec
from fluxsched.api.client.lease import AsyncLease, LeaseView
from fluxsched.api.schema.messages import DEFAULT_PRIORITY, Event, Job
from fluxsched.api.schema.rpc import ApiError, Method
from fluxsched.api.transport.security import KeySource

A = ParamSpec("A")
P = TypeVar("P")
T = TypeVar("T")


@functools.cache
def _background_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    finalizing = sys.is_finalizing  # a client that is still open at exit is nothing to complain of
    loop.set_exception_handler(lambda _, what: finalizing() or loop.default_exception_handler(what))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals are for the caller
    try:
        threading.Thread(target=loop.run_forever, name="fluxsched-client", daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return loop


_starting = threading.RLock()  # a signal handler may use a client too
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


def _run(work: Awaitable[T]) -> T:
    async def awaited() -> T:
        return await work

    with _starting:
        loop = _background_loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(awaited(), loop)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


def _close_later(client: AsyncClient, pid: int) -> None:
    """Like a file, a client is closed when nothing refers to it."""
    if pid == os.getpid():
        asyncio.run_coroutine_threadsafe(client.close(), _background_loop(pid))


def _blocking(
    method: Callable[Concatenate[Any, A], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, A], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: A.args, **keywords: A.kwargs) -> T:
        return _run(method(self._inner, *args, **keywords))

    return call


class Lease(LeaseView):
    """Stays attached to its job through restarts of the daemon. Leaving `with` releases it."""

    def __init__(self, client: "Client", inner: AsyncLease) -> None:
        self._client, self._inner = client, inner

    @property
    def job(self) -> Job:  # type: ignore[override]
        return self._inner.job

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        _run(self._inner.__aexit__(kind, *rest))

    wait = _blocking(AsyncLease.wait)
    next_event = _blocking(AsyncLease.next_event)
    confirm = _blocking(AsyncLease.confirm)
    extend = _blocking(AsyncLease.extend)
    release = _blocking(AsyncLease.release)


class Gang:
    """Stays attached to its members through restarts of the daemon. Leaving `with` ends them."""

    def __init__(self, client: "Client", inner: AsyncGang) -> None:
        self._client, self._inner = client, inner

    @property
    def members(self) -> dict[int, Job]:
        return self._inner.members

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    scale = _blocking(AsyncGang.scale)
    next_event = _blocking(AsyncGang.next_event)
    confirm = _blocking(AsyncGang.confirm)
    release = _blocking(AsyncGang.release)
    close = _blocking(AsyncGang.close)


class Client:
    """Has the methods of AsyncClient, and may be shared between threads."""

    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        *,
        key: KeySource | None = None,
        server_key: KeySource | None = None,
        insecure: bool = False,
        patience: float = 300.0,
    ) -> None:
        self._inner = AsyncClient(
            address, key=key, server_key=server_key, insecure=insecure, patience=patience
        )
        weakref.finalize(self, _close_later, self._inner, os.getpid()).atexit = False

    def __enter__(self) -> Self:
        _run(self._inner.__aenter__())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, method: Method[P, T], params: P) -> T:
        """Call any method. Raises ApiError or Unreachable."""
        return _run(self._inner.call(method, params))

    def call_each(self, method: Method[P, T], params: Iterable[P]) -> list[T | ApiError]:
        """Pipeline many calls of one method. A refusal takes its result's place."""
        return _run(self._inner.call_each(method, params))

    def allocate(
        self,
        jobspec: Jobspec | None = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        timeout: float | None = None,
        **wanted: Any,
    ) -> Lease:
        """Wait for a lease on a jobspec, or on what `make_jobspec` makes of the other keywords."""
        return Lease(self, _run(self._inner.allocate(jobspec, priority=priority, timeout=timeout, **wanted)))

    def lease(
        self, jobspec: Jobspec, *, priority: int = DEFAULT_PRIORITY, tie: bool = True, **options: Any
    ) -> Lease:
        """Submit a job and become its holder, without waiting for it to start."""
        return Lease(self, _run(self._inner.lease(jobspec, priority=priority, tie=tie, **options)))

    def attach(self, job_id: int) -> Lease:
        """Become the holder of a job that exists."""
        return Lease(self, _run(self._inner.attach(job_id)))

    def gang(self, jobspec: Jobspec, *, priority: int = DEFAULT_PRIORITY) -> Gang:
        """Hold the elastic gang that the jobspec names. It has no members until it is scaled."""
        return Gang(self, _run(self._inner.gang(jobspec, priority=priority)))

    def watch(self, ids: Iterable[int] | None = None) -> Iterator[Event]:
        """Subscribe, and return the events from now on. They end in Unreachable if the daemon goes away."""
        events = _run(self._inner.watch(ids))

        def each(client: Client) -> Iterator[Event]:
            with suppress(StopAsyncIteration):
                while True:
                    yield _run(anext(events))

        return each(self)  # which keeps the client open

    close = _blocking(AsyncClient.close)
    submit = _blocking(AsyncClient.submit)
    submit_many = _blocking(AsyncClient.submit_many)
    batch = _blocking(AsyncClient.batch)
    join = _blocking(AsyncClient.join)
    retry = _blocking(AsyncClient.retry)
    cancel_many = _blocking(AsyncClient.cancel_many)
    find_host = _blocking(AsyncClient.find_host)
    job = _blocking(AsyncClient.job)
    jobs = _blocking(AsyncClient.jobs)
    wait = _blocking(AsyncClient.wait)
    release = _blocking(AsyncClient.release)
    cancel = _blocking(AsyncClient.cancel)
    extend = _blocking(AsyncClient.extend)
    hold = _blocking(AsyncClient.hold)
    unhold = _blocking(AsyncClient.unhold)
    scale = _blocking(AsyncClient.scale)
    usage = _blocking(AsyncClient.usage)
    resources = _blocking(AsyncClient.resources)
    drain = _blocking(AsyncClient.drain)
    undrain = _blocking(AsyncClient.undrain)
    shrink = _blocking(AsyncClient.shrink)

"""Sends estimates and reasons in the daemon's idle moments, at a pace that leaves grants and Flux alone."""

import asyncio
import time
from collections.abc import Callable, Iterator

import structlog

from fluxsched.core import Annotation, Annotator, Core

_QUIET = 0.03  # seconds without news after which the queue counts as settled
_LONGEST_WAIT = 1.0  # for a queue that never settles, unless the work is so long that it needs more rest
_REFRESH = 30.0  # estimates move with the clock alone, as when a job is overdue
_REST_WHEN_BUSY, _REST_WHEN_QUIET = 20, 1  # times the CPU time of the last pass
_NOTES_A_SECOND = 1000  # past the first jobs
_SLICE = 0.0002
_REST_AFTER_FAULT = 5.0  # so that a fault that repeats does not flood the log

log = structlog.get_logger()


class Annotating:
    def __init__(self, core: Core, send: Callable[[list[Annotation]], None]) -> None:
        self._core, self._send = core, send
        self._annotator = Annotator(core)
        self._news = asyncio.Event()
        self._front_done = asyncio.Event()

    def notice(self) -> None:
        """Call after each turn."""
        if self._core.waiting.size:
            self._news.set()

    async def _pass(self, work: Iterator[list[Annotation]], pace: float) -> float:
        """Returns the time that it worked."""
        worked, began = 0.0, time.perf_counter()
        try:
            for notes in work:
                if notes:
                    self._send(notes)
                if (spent := time.perf_counter() - began) > _SLICE or (notes and pace):
                    worked += spent
                    await asyncio.sleep(len(notes) * pace)
                    began = time.perf_counter()
        except Exception:  # a query only reads, so the scheduler's state is sound
            log.exception("cannot work out estimates and reasons; scheduling goes on")
            await asyncio.sleep(_REST_AFTER_FAULT)
        return worked

    async def keep_front(self) -> None:
        core, worked, told = self._core, 0.0, -1
        while True:
            try:
                async with asyncio.timeout(max(_REFRESH, worked * _REST_WHEN_BUSY)):
                    await self._news.wait()
            except TimeoutError:
                told = -1
            deadline = time.monotonic() + max(_LONGEST_WAIT, worked * _REST_WHEN_BUSY)
            seen = -1
            while core.version != seen and time.monotonic() < deadline:
                seen = core.version
                await asyncio.sleep(_QUIET)
            self._news.clear()
            if core.version != told:
                told, epoch = core.version, core.epoch
                worked = await self._pass(self._annotator.front(time.time()), 0)
                if core.epoch != epoch:
                    told = -1
                    self._news.set()
                self._front_done.set()
                await asyncio.sleep(worked * _REST_WHEN_QUIET)

    async def keep_rest(self) -> None:
        while True:
            await self._front_done.wait()
            self._front_done.clear()
            worked = await self._pass(self._annotator.rest(), 1 / _NOTES_A_SECOND)
            await asyncio.sleep(worked * _REST_WHEN_BUSY)

"""Gives one conversation its link, its clock and its idle work."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from math import inf

import structlog

from fluxsched.core import Annotation, Core, Slices, StartPredictor
from fluxsched.daemon.service.annotating import Annotating
from fluxsched.daemon.service.collector import collect_after, return_memory
from fluxsched.protocol.conversation import Conversation
from fluxsched.protocol.link import Link

_LONGEST_SLEEP = 1.0  # the core's times are the wall clock's, which can jump
_FLUSH_DELAY = 0.02
_LONG_TURN = 0.01
_ROUNDS_FOR_CLIENTS = 8  # of the loop after a long turn: a request takes several to be read and answered
_BACKLOG = 2048
_STANDING_EVERY = 3.0
_CHECK_EVERY = 10.0
_CHECK_SHARE = 100  # the invariants are checked at most a hundredth of the time
_SLICE = 0.0005

log = structlog.get_logger()


class Session:
    def __init__(
        self,
        conversation: Conversation,
        link: Link,
        on_ready: Callable[[], None],
        flush: Callable[[], bool],
        on_turn: list[Callable[[float], None]],
        predictor: StartPredictor,
    ) -> None:
        self._conversation, self._link = conversation, link
        self._on_ready, self._flush, self._on_turn = on_ready, flush, on_turn
        self._predictor = predictor
        self._tasks: list[asyncio.Task[None]] = []
        self._ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
        self._annotating: Annotating | None = None
        self._alarm, self._unflushed = asyncio.Event(), asyncio.Event()
        self._timer: asyncio.Handle | None = None
        self._timer_at = inf
        self._last_turn = 0.0
        self._fault: Exception | None = None

    async def run(self) -> None:
        """Until any of its tasks raises."""
        self._link.send(self._conversation.take())
        for work in (self._listen(), self._keep_time(), self._keep_flushing()):
            self._spawn(work)
        try:
            (await self._ended.get()).result()
        finally:
            for each in (self._timer, *self._tasks):
                if each:
                    each.cancel()
            if messages := self._conversation.farewell():
                self._link.send(messages)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        """Not a TaskGroup: that drops a cancel which comes with a fault, as SIGTERM does with a lost link."""
        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(self._note_end)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            self._ended.put_nowait(task)

    def fail(self, fault: Exception) -> None:
        self._fault = fault
        self.wake()

    def wake(self, at: float = -inf) -> None:
        """Take a turn no later than `at`."""
        if at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            now = time.time()
            self._timer_at = min(at, now + _LONGEST_SLEEP)
            self._timer = asyncio.get_running_loop().call_later(max(0, self._timer_at - now), self._alarm.set)

    async def _listen(self) -> None:
        conversation = self._conversation
        while True:
            messages = await self._link.receive()
            conversation.receive(messages, time.time())
            self._turn()
            while conversation.backlog > _BACKLOG:
                await asyncio.sleep(0)

    async def _keep_time(self) -> None:
        while await self._alarm.wait():
            for _ in range(_ROUNDS_FOR_CLIENTS if self._last_turn > _LONG_TURN else 0):
                await asyncio.sleep(0)
            self._alarm.clear()
            asked, self._timer_at = self._timer_at == -inf, inf
            if asked or self._conversation.wake_at <= time.time():
                self._turn()
            else:
                self.wake(self._conversation.wake_at)

    def _turn(self) -> None:
        if self._fault:
            raise self._fault
        conversation = self._conversation
        began = time.perf_counter()
        conversation.turn(time.time())
        if messages := conversation.take():
            self._link.send(messages)
        self.wake(conversation.wake_at)
        self._unflushed.set()
        if self._annotating:
            self._annotating.notice()
        elif conversation.ready and conversation.core:
            self._begin(conversation.core)
        collect_after(time.perf_counter() - began)
        self._last_turn = time.perf_counter() - began
        for listener in self._on_turn:
            listener(self._last_turn)

    async def _keep_flushing(self) -> None:
        while await self._unflushed.wait():
            await asyncio.sleep(_FLUSH_DELAY)
            self._unflushed.clear()
            if self._flush():
                self.wake()  # the next turns finish its snapshot

    def _begin(self, core: Core) -> None:
        self._annotating = Annotating(core, self._annotate)
        self._annotating.notice()
        for work in (self._annotating.keep_front(), self._annotating.keep_rest(), _keep_checking(core)):
            self._spawn(work)
        self._spawn(self._keep_standing())
        return_memory()
        self._on_ready()
        log.info("scheduling", nodes=len(core.cluster.present), running=len(core.running))

    async def _keep_standing(self) -> None:
        while True:
            await asyncio.sleep(_STANDING_EVERY)
            self._conversation.check_standing()
            if messages := self._conversation.take():
                self._link.send(messages)

    def _annotate(self, notes: list[Annotation]) -> None:
        now = time.time()
        for note in notes:
            if note.estimate:
                self._predictor.told(note.id, now, note.estimate)
        self._conversation.annotate(notes)
        self._link.send(self._conversation.take())


async def _keep_checking(core: Core) -> None:
    took = 0.0
    while True:
        await asyncio.sleep(max(_CHECK_EVERY, took * _CHECK_SHARE))
        took = await run_slices(core.check_in_slices())


async def run_slices(work: Slices[None]) -> float:
    """Lets the loop run between slices. Returns the time that it worked."""
    worked, began = 0.0, time.perf_counter()
    for _ in work:
        if (spent := time.perf_counter() - began) > _SLICE:
            worked += spent
            await asyncio.sleep(0)
            began = time.perf_counter()
    return worked + time.perf_counter() - began

"""Counts what the scheduler does, in plain numbers, which cost far less than a metrics library's."""

import asyncio
import time
from bisect import bisect_left
from typing import TYPE_CHECKING

from fluxsched.core import Cancelled, Decision, Deny, Evict, Grant, Hibernate, Stop, status

if TYPE_CHECKING:
    from fluxsched.daemon.service.scheduler import SchedulerService
    from fluxsched.protocol.conversation import Conversation

_WAITS = (0.01, 0.1, 1.0, 10.0, 60.0, 300.0, 1800.0, 3600.0, 4 * 3600.0, 86400.0, 7 * 86400.0)
_LATENCIES = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
_PROBE_EVERY = 0.25
_PREEMPTIONS = {Evict: "cancel", Stop: "pause", Hibernate: "hibernate"}


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        if seconds < 0:  # the clock has jumped
            seconds = 0.0
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.sum += seconds


class Counters:
    def __init__(self, scheduler: "SchedulerService | None") -> None:
        self.waits, self.turns, self.loop_lag = map(Histogram, (_WAITS, _LATENCIES, _LATENCIES))
        self.denials = self.cancels = 0
        self.preemptions = dict.fromkeys(_PREEMPTIONS.values(), 0)
        self.scheduler = scheduler
        self._conversation: Conversation | None = None
        self._unreadable = 0  # of that conversation, and counted already
        if scheduler:
            scheduler.on_decisions.append(self._decided)
            scheduler.on_turn.append(self._turned)

    def _decided(self, decisions: list[Decision]) -> None:
        core = self.scheduler.core if self.scheduler else None
        assert core
        running, waited = core.running, self.waits.observe
        for decision in decisions:
            if type(decision) is Grant:
                if running_job := running.get(decision.id):
                    waited(decision.start - running_job.submitted)
            elif type(decision) is Deny:
                self.denials += 1
            elif type(decision) is Cancelled:
                self.cancels += 1
            elif isinstance(decision, Evict | Stop | Hibernate) and not status.paused_by_hand(
                core, decision.id
            ):
                self.preemptions[_PREEMPTIONS[type(decision)]] += 1

    def _turned(self, seconds: float) -> None:
        assert self.scheduler
        self.turns.observe(seconds)
        if conversation := self.scheduler.conversation:
            counted = self._unreadable if conversation is self._conversation else 0
            self._conversation, self._unreadable = conversation, conversation.unreadable_jobs
            self.denials += self._unreadable - counted

    async def probe_loop(self) -> None:
        """How late a timer rings is how long any request would have waited for the loop."""
        while True:
            due = time.monotonic() + _PROBE_EVERY
            await asyncio.sleep(_PROBE_EVERY)
            self.loop_lag.observe(time.monotonic() - due)

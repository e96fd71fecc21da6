"""Keeps a stored job from failing every start.

The job manager asks for its jobs again after each restart, so one that makes the core fail would do so for
ever. The start is therefore recorded. If the core then fails, the start is played again on scratch cores,
with fewer and fewer of the stored jobs, until the ones to blame are known.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from fluxsched.core import Core, Decision, Event, Inventory, Refused, Settings, events
from fluxsched.journal.recorded import RecordedCore

_KEPT_FOR = 600.0  # seconds; a later fault does not keep the daemon from starting
_SPARE_TURNS = 1000
_SLICE = 0.02


class Start:
    """What a core was told before it first decided, and the stored jobs that were asked for later."""

    def __init__(self, settings: Settings, inventory: Inventory, now: float) -> None:
        self._settings, self._inventory, self._began = settings, inventory, now
        self._events: list[Event] = []
        self._first_turn = self._last_turn = now
        self._turns = 0

    def told(self, event: Event) -> None:
        if event.submitted < self._began if type(event) is events.Submit else not self._turns:
            self._events.append(event)

    def turned(self, now: float) -> bool:
        """Returns whether the record is still worth keeping."""
        if not self._turns:
            self._first_turn = now
        self._turns += 1
        self._last_turn = now
        return now < self._began + _KEPT_FOR

    async def culprits(self) -> dict[int, str]:
        """The jobs without which the start succeeds, each with its fault. Empty if no job is to blame."""
        suspects = [
            each.id for each in self._events if isinstance(each, events.Submit | events.Restore) and each.ask
        ]
        found: dict[int, str] = {}
        if not await self._fault(set(suspects)) or await self._fault(set()):
            return found
        sound = 0  # the start succeeds with this many of the suspects
        while fault := await self._fault(set(suspects)):
            failing = len(suspects)
            while failing - sound > 1:
                middle = (sound + failing) // 2
                if earlier := await self._fault(set(suspects[:middle])):
                    failing, fault = middle, earlier
                else:
                    sound = middle
            found[suspects.pop(sound)] = fault
        return found

    async def _fault(self, jobs: set[int]) -> str:
        """How the start fails with only these jobs. The other running ones just hold their resources."""
        now, pause_at = self._first_turn, time.perf_counter() + _SLICE

        async def breathe() -> None:
            nonlocal pause_at
            if time.perf_counter() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.perf_counter() + _SLICE

        try:
            core = Core(self._settings, self._inventory)
            for event in self._events:
                if type(event) is events.Restore and event.id not in jobs:
                    event = replace(event, ask=None)
                if type(event) is not events.Submit or event.id in jobs:
                    with suppress(Refused):
                        core.apply(event, now)
                await breathe()
            for _ in range(self._turns + _SPARE_TURNS):
                core.decide(now)
                if core.wake_at > self._last_turn:
                    break
                now = max(now, core.wake_at)
                await breathe()
            core.check()
        except Exception as fault:
            return repr(fault)
        return ""


class GuardedCore(Core):
    """Records its start, and keeps out the jobs that were found to blame."""

    start: Start | None = None
    culprits: Mapping[int, str] = {}

    def apply(self, event: Event, now: float) -> None:
        if self.culprits and isinstance(event, events.Submit | events.Restore) and event.id in self.culprits:
            if isinstance(event, events.Submit):
                raise Refused(f"the scheduler fails on this job ({self.culprits[event.id]}): see its log")
            event = replace(event, ask=None)
        if self.start:
            self.start.told(event)
        super().apply(event, now)

    def decide(self, now: float) -> list[Decision]:
        if self.start and not self.start.turned(now):
            self.start = None
        return super().decide(now)


class GuardedRecordedCore(GuardedCore, RecordedCore):
    """The journal has what gets past the guard."""

"""A running gang's floor: room kept for the members still to come, until it is filled or times out."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from pyroaring import BitMap

from fluxsched.core.books import Books, Job
from fluxsched.core.decisions import Remember
from fluxsched.core.gang import Gang, GangKey
from fluxsched.core.gang_shape import fillers
from fluxsched.core.lane import FOREVER
from fluxsched.core.machine import union
from fluxsched.core.matcher import Misfit, match
from fluxsched.core.placement import NO_RANKS, NOTHING, Placement
from fluxsched.core.search import Budget
from fluxsched.core.view import View


def _note(gang: GangKey) -> str:
    return f"floor/{gang[0]}/{gang[1]}"


class Floors:
    def __init__(self, books: Books) -> None:
        self._books = books
        self.open_gangs: dict[int, Gang] = {}

    def kept(self, gang: Gang) -> Placement:
        tenure = self._books.board.tenures.get(gang.floor_id) if gang.floor_until is not None else None
        return tenure[2] if tenure else NOTHING

    def enter(self, gang: Gang, until: float, holder: int) -> None:
        gang.floor_until, gang.floor_id = until, holder
        self.open_gangs[holder] = gang

    def open(self, gang: Gang, room: Placement, end: float) -> None:
        books = self._books
        self.enter(gang, books.now + (gang.terms.timeout or inf), -2 * min(gang.running) - 2)
        books.planner.hold(gang.floor_id, end, room)
        books.out.append(Remember(_note(gang.key), {"until": gang.terms.timeout and gang.floor_until}))

    def recall(self, gang: Gang, notes: dict[str, Any]) -> None:
        """Takes the gang's note out of `notes`. The room is found again when the gang is tended."""
        if gang.running and gang.terms.floor and (note := notes.pop(_note(gang.key), None)):
            self.enter(gang, note["until"] or inf, -2 * min(gang.running) - 2)

    def close(self, gang: Gang) -> None:
        if gang.floor_until is not None:
            self.discard(gang.key, gang.floor_id)
            del self.open_gangs[gang.floor_id]
            gang.floor_until = None

    def discard(self, gang: GangKey, holder: int) -> None:
        self._books.planner.rebook(holder, 0, NOTHING)
        self._books.out.append(Remember(_note(gang), None))

    def _held(self, gang: Gang) -> tuple[int, int, int]:
        machine = self._books.machine
        held = machine.join(holding.placement for holding in gang.running.values())
        return (*machine.totals(held)[1:], machine.memory(held))

    def _find(
        self, room: Placement, allowed: BitMap, attempt: Callable[[View, BitMap], Placement | None]
    ) -> Placement | None:
        """Inside the kept room if that can be done, or else with what is free beside it."""
        books = self._books
        own = View(books.machine, NO_RANKS)
        own.give(room)
        if found := attempt(own, allowed):
            return found
        books.board.view.give(room)
        found = attempt(books.board.view, allowed)
        books.board.view.take(room)
        return found

    def tend(self, gang: Gang, start: Callable[[Job, Placement], None]) -> None:
        """Start the members that the floor was kept for, and then keep no more than it still lacks."""
        books, machine, floor = self._books, self._books.machine, gang.terms.floor
        if gang.floor_until is None:
            return
        if floor is None or gang.floor_until <= books.now:
            self.close(gang)
            return
        asks = [holding.ask for holding in gang.running.values() if holding.ask]
        tenure = books.board.tenures.get(gang.floor_id)
        end = (
            tenure[0]
            if tenure
            else min(gang.floor_until, FOREVER) + max(ask.duration or FOREVER for ask in asks)
        )
        wanted = (floor.cores, floor.gpus, floor.memory)
        held = self._held(gang)
        for job in sorted(gang.single.values(), key=Job.key):
            if all(has >= want for has, want in zip(held, wanted, strict=True)):
                break
            room, size = self.kept(gang), job.shape.size
            if not any(
                0 < own <= want
                for own, want in zip((size.cores, size.gpus, size.memory), wanted, strict=True)
            ):
                continue  # larger than all that the gang waited for, so it waits its own turn
            allowed = books.allowed_now(job)
            if placement := self._find(room, allowed, partial(_fit, job)):
                books.planner.rebook(gang.floor_id, end, machine.minus(room, placement))
                start(job, placement)
                _, cores, gpus = machine.totals(placement)
                held = (held[0] + cores, held[1] + gpus, held[2] + machine.memory(placement))
        matching = union(books.shapes.get(request).matching for request in {ask.request for ask in asks})
        if level := machine.level_named.get(gang.terms.within):
            matching = matching & level.around(gang.ranks())
        needs = fillers(machine, floor, held, matching)
        if not needs:
            self.close(gang)
            return

        def refill(view: View, nodes: BitMap) -> Placement | None:
            answer = match(needs, view, nodes, Budget(books.settings.search_steps))
            return None if isinstance(answer, Misfit) else machine.join(answer)

        allowed = books.board.calendar.allow(machine.up, books.now, end, books.siting(gang.key[0]).guest)
        kept = self.kept(gang)
        if (found := self._find(kept, allowed, refill)) and found != kept:
            books.planner.rebook(gang.floor_id, end, found)


def _fit(job: Job, view: View, allowed: BitMap) -> Placement | None:
    fit = job.shape.attempt(view, allowed)
    return fit[0] if fit else None

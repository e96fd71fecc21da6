"""A running gang's floor: room kept for the members still to come, until it is filled or times out."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from pyroaring import BitMap

from fluxsched.core.gangs.gang import Gang, GangKey
from fluxsched.core.gangs.gang_shape import fillers
from fluxsched.core.jobs.state import PendingJob, SchedulerState
from fluxsched.core.matching.matcher import Misfit, match
from fluxsched.core.matching.search import Budget
from fluxsched.core.model.decisions import Remember
from fluxsched.core.model.placement import NO_RANKS, NOTHING, Placement
from fluxsched.core.pending.job_class import FOREVER
from fluxsched.core.resources.cluster import union
from fluxsched.core.resources.free_index import FreeIndex


def _note(gang: GangKey) -> str:
    return f"floor/{gang[0]}/{gang[1]}"


class Floors:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self.open_gangs: dict[int, Gang] = {}

    def kept(self, gang: Gang) -> Placement:
        allocation = (
            self._state.timeline.allocations.get(gang.floor_id) if gang.floor_until is not None else None
        )
        return allocation[2] if allocation else NOTHING

    def enter(self, gang: Gang, until: float, holder: int) -> None:
        gang.floor_until, gang.floor_id = until, holder
        self.open_gangs[holder] = gang

    def open(self, gang: Gang, room: Placement, end: float) -> None:
        state = self._state
        self.enter(gang, state.now + (gang.terms.timeout or inf), -2 * min(gang.running) - 2)
        state.planner.hold(gang.floor_id, end, room)
        state.out.append(Remember(_note(gang.key), {"until": gang.terms.timeout and gang.floor_until}))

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
        self._state.planner.rebook(holder, 0, NOTHING)
        self._state.out.append(Remember(_note(gang), None))

    def _held(self, gang: Gang) -> tuple[int, int, int]:
        cluster = self._state.cluster
        held = cluster.join(running_job.placement for running_job in gang.running.values())
        return (*cluster.totals(held)[1:], cluster.memory(held))

    def _find(
        self, room: Placement, allowed: BitMap, attempt: Callable[[FreeIndex, BitMap], Placement | None]
    ) -> Placement | None:
        """Inside the kept room if that can be done, or else with what is free beside it."""
        state = self._state
        own = FreeIndex(state.cluster, NO_RANKS)
        own.give(room)
        if found := attempt(own, allowed):
            return found
        state.timeline.view.give(room)
        found = attempt(state.timeline.view, allowed)
        state.timeline.view.take(room)
        return found

    def reconcile(self, gang: Gang, start: Callable[[PendingJob, Placement], None]) -> None:
        """Start the members that the floor was kept for, and then keep no more than it still lacks."""
        state, cluster, floor = self._state, self._state.cluster, gang.terms.floor
        if gang.floor_until is None:
            return
        if floor is None or gang.floor_until <= state.now:
            self.close(gang)
            return
        asks = [running_job.ask for running_job in gang.running.values() if running_job.ask]
        allocation = state.timeline.allocations.get(gang.floor_id)
        end = (
            allocation[0]
            if allocation
            else min(gang.floor_until, FOREVER) + max(ask.duration or FOREVER for ask in asks)
        )
        wanted = (floor.cores, floor.gpus, floor.memory)
        held = self._held(gang)
        for job in sorted(gang.single.values(), key=PendingJob.key):
            if all(has >= want for has, want in zip(held, wanted, strict=True)):
                break
            room, size = self.kept(gang), job.shape.size
            if not any(
                0 < own <= want
                for own, want in zip((size.cores, size.gpus, size.memory), wanted, strict=True)
            ):
                continue  # larger than all that the gang waited for, so it waits its own turn
            allowed = state.allowed_now(job)
            if placement := self._find(room, allowed, partial(_fit, job)):
                state.planner.rebook(gang.floor_id, end, cluster.minus(room, placement))
                start(job, placement)
                _, cores, gpus = cluster.totals(placement)
                held = (held[0] + cores, held[1] + gpus, held[2] + cluster.memory(placement))
        matching = union(state.shapes.get(request).matching for request in {ask.request for ask in asks})
        if level := cluster.level_named.get(gang.terms.within):
            matching = matching & level.around(gang.ranks())
        needs = fillers(cluster, floor, held, matching)
        if not needs:
            self.close(gang)
            return

        def refill(view: FreeIndex, nodes: BitMap) -> Placement | None:
            answer = match(needs, view, nodes, Budget(state.settings.search_steps))
            return None if isinstance(answer, Misfit) else cluster.join(answer)

        allowed = state.timeline.calendar.allow(
            cluster.up, state.now, end, state.scope(gang.key[0]).reserved_for
        )
        kept = self.kept(gang)
        if (found := self._find(kept, allowed, refill)) and found != kept:
            state.planner.rebook(gang.floor_id, end, found)


def _fit(job: PendingJob, view: FreeIndex, allowed: BitMap) -> Placement | None:
    fit = job.shape.attempt(view, allowed)
    return fit[0] if fit else None

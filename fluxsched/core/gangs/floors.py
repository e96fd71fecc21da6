"""A running gang's floor: room kept for the members still to come, until it is filled or times out."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from pyroaring import BitMap

from fluxsched.core.gangs.gang import Gang, GangKey
from fluxsched.core.jobs import accounting
from fluxsched.core.jobs.job import PendingJob
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.matching.matcher import Misfit, match
from fluxsched.core.matching.members import fillers, floor_amounts
from fluxsched.core.matching.search import Budget
from fluxsched.core.model.allocation import FLOOR, FOREVER, Owner
from fluxsched.core.model.amounts import Amounts
from fluxsched.core.model.placement import NO_RANKS, NOTHING, Placement
from fluxsched.core.resources.cluster import union
from fluxsched.core.resources.free_index import FreeIndex


def _note(gang: GangKey) -> str:
    return f"floor/{gang[0]}/{gang[1]}"


class Floors:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self.open_gangs: dict[Owner, Gang] = {}
        self.short: dict[Owner, Gang] = {}  # those that have a waiting member, or less room than they should

    def kept(self, gang: Gang) -> Placement:
        return NOTHING if gang.floor_until is None else self._state.timeline.held_by(gang.floor_owner)

    def enter(self, gang: Gang, until: float, owner: Owner) -> None:
        gang.floor_until, gang.floor_owner = until, owner
        self.open_gangs[owner] = gang
        self._count(gang)

    def _count(self, gang: Gang) -> None:
        """The room counts for the gang's account as if its members held it."""
        state = self._state
        if (ledger := state.ledger) and (member := next(iter(gang.running.values()), None)):
            payer = ledger.payer_of(member.ask, member.user)
            accounting.keep(ledger, gang.floor_owner, payer, self.kept(gang), state.now)

    def rebook(self, gang: Gang, end: float, room: Placement) -> None:
        self._state.timeline.rebook(gang.floor_owner, end, room)
        self._count(gang)

    def _within_bounds(self, job: PendingJob, placement: Placement, room: Placement) -> bool:
        beyond = self._state.cluster.minus(placement, room)
        return not (job.payer and beyond and job.payer.barrier(job.payer.ledger.footprint(beyond)))

    def open(self, gang: Gang, room: Placement, end: float) -> None:
        state = self._state
        self.enter(gang, state.now + (gang.terms.timeout or inf), Owner(FLOOR, min(gang.running)))
        state.timeline.hold(gang.floor_owner, end, room)
        self._count(gang)
        state.outbox.remember(_note(gang.key), {"until": gang.terms.timeout and gang.floor_until})

    def recall(self, gang: Gang, notes: dict[str, Any]) -> None:
        """Takes the gang's note out of `notes`. The room is found again when the gang is reconciled."""
        if gang.running and gang.terms.floor and (note := notes.pop(_note(gang.key), None)):
            self.enter(gang, note["until"] or inf, Owner(FLOOR, min(gang.running)))

    def close(self, gang: Gang) -> None:
        if gang.floor_until is not None:
            del self.open_gangs[gang.floor_owner]
            self.short.pop(gang.floor_owner, None)
            gang.floor_until = None
            self.discard(gang.key, gang.floor_owner)

    def discard(self, gang: GangKey, owner: Owner) -> None:
        self._state.timeline.rebook(owner, 0, NOTHING)
        if ledger := self._state.ledger:
            ledger.release(owner, self._state.now)
        self._state.outbox.forget(_note(gang))

    def _find(
        self, room: Placement, allowed: BitMap, attempt: Callable[[FreeIndex, BitMap], Placement | None]
    ) -> Placement | None:
        """Inside the kept room if that can be done, or else with what is free beside it."""
        state = self._state
        own = FreeIndex(state.cluster, NO_RANKS)
        own.give(room)
        if (found := attempt(own, allowed)) and state.timeline.view.covers(state.cluster.minus(found, room)):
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
        asks = [job.ask for job in gang.running.values() if job.ask]
        allocation = state.timeline.allocations.get(gang.floor_owner)
        longest = max(state.queues[ask.queue].duration(ask) for ask in asks)
        end = allocation.end if allocation else min(gang.floor_until, FOREVER) + longest
        wanted = floor_amounts(floor)
        held = cluster.amounts(cluster.join(job.placement for job in gang.running.values()))
        for job in sorted(gang.single.values(), key=PendingJob.own_key):
            if not wanted.lacking(held):
                break
            if job.shape.refusal or not _could_be_part(job.shape.size.amounts, wanted):
                continue  # larger than all that the gang waited for, so it waits its own turn
            room = self.kept(gang)
            placement = self._find(room, state.allowed_now(job), partial(_fit, job))
            if placement and self._within_bounds(job, placement, room):
                self.rebook(gang, end, cluster.minus(room, placement))
                start(job, placement)
                held += cluster.amounts(placement)
        matching = union(state.shape(ask).matching for ask in {ask.request: ask for ask in asks}.values())
        if level := cluster.level_named.get(gang.terms.within):
            matching = matching & level.around(gang.ranks())
        needs = fillers(cluster, floor, held, matching)
        if not needs:
            self.close(gang)
            return

        def refill(view: FreeIndex, nodes: BitMap) -> Placement | None:
            answer = match(needs, view, nodes, Budget(state.settings.search_steps))
            return None if isinstance(answer, Misfit) else cluster.join(answer)

        allowed = state.timeline.calendar.allow(cluster.up, state.now, end, gang.key[0])
        kept = self.kept(gang)
        if (found := self._find(kept, allowed, refill)) and found != kept:
            self.rebook(gang, end, found)
        if gang.single or not found:
            self.short[gang.floor_owner] = gang
        else:
            self.short.pop(gang.floor_owner, None)


def _could_be_part(own: Amounts, wanted: Amounts) -> bool:
    sizes = (
        (own.millicores, wanted.millicores),
        (own.milligpus, wanted.milligpus),
        (own.memory, wanted.memory),
    )
    return any(0 < has <= most for has, most in sizes)


def _fit(job: PendingJob, view: FreeIndex, allowed: BitMap) -> Placement | None:
    fit = job.shape.attempt(view, allowed)
    return fit[0] if fit else None

"""Looks ahead by running the planner itself on a frozen copy, with every job running to its limit."""

from collections.abc import Mapping
from contextlib import closing
from copy import copy
from math import inf

from msgspec import Struct

from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.model.allocation import FOREVER, JOB, Owner
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.slices import Slices
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.planning.planner import Planner
from fluxsched.core.queries.plan_input import PlanInput, fork

_SLICE_STEPS = 40


class Start(Struct, gc=False):
    time: float
    placement: Placement
    victims: frozenset[int] = frozenset()


def run_now(
    planner: Planner, now: float, starts: dict[int, Start], further: Mapping[int, list[QueueEntry]]
) -> Slices[None]:
    """Start on a fork all that would start at this time. `further` queue once their gang has started."""

    def start(entry: QueueEntry, fit: Fit, in_order: bool) -> None:
        placement = planner.timeline.cluster.join(fit)
        starts[entry.id] = Start(now, placement)
        planner.timeline.hold(Owner(JOB, entry.id), now + entry.duration, placement, entry.shape.unit_count)
        for member in further.get(entry.id, ()):
            planner.pending.add(copy(member))

    while not (planner.catch_up(now, budget := Budget(_SLICE_STEPS)) and planner.run(now, budget, start)):
        yield


def forecast(plan: PlanInput, until: int | None = None) -> Slices[dict[int, Start]]:
    """When and where each entry should start. It may stop once the entry `until` has."""
    starts: dict[int, Start] = {}
    promises = plan.planned_starts if plan.promising else {}
    if plan.cut or not all(entry.id in promises for entry in plan.entries):
        with closing((yield from fork(plan, promise_all=True))) as planner:
            for owner, parts in plan.cut.items():
                planner.timeline.release(owner)
                for part in parts:
                    planner.timeline.hold(part.owner, part.end, part.placement)
                yield
            if plan.promising:
                yield from run_now(planner, plan.now, starts, {})
                promises = planner.backfill.promises()
            else:
                yield from _run_on(planner, plan, starts, until)
    starts |= {job: Start(each.start, each.witness) for job, each in promises.items()}
    for each in plan.preemptors:
        job, time = each.planned.entry.id, each.planned.start
        if job not in starts or time <= starts[job].time:
            starts[job] = Start(time, each.planned.witness, each.victims)
    return starts


def _run_on(planner: Planner, plan: PlanInput, starts: dict[int, Start], until: int | None) -> Slices[None]:
    timeline, now = planner.timeline, plan.now
    while planner.pending.size and until not in starts:
        yield from run_now(planner, now, starts, plan.further)
        window = timeline.calendar.next_change(now)
        later = min(timeline.by_end[0].end if timeline.by_end else inf, planner.wake_at, window)
        if later == inf or now >= FOREVER:
            break
        if later == window:
            timeline.nodes_changed()
            yield
        now = later
        while timeline.by_end and timeline.by_end[0].end <= now:
            timeline.release(timeline.by_end[0].owner)
            yield


def shown_time(plan: PlanInput, start: Start | None) -> float | None:
    """No job outlasts the instance. Where that has no end, nor has the wait for a job without a limit."""
    if start is None:
        return None
    lifetime = plan.timeline.cluster.expiration
    if start.time >= FOREVER:
        return lifetime or None
    return min(start.time, lifetime) if lifetime > plan.now else start.time

"""Puts the jobs that were already running back into the state, after a start."""

from typing import Any

from fluxsched.core.jobs.state import RunningJob, SchedulerState
from fluxsched.core.model.events import Restore
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.job_class import FOREVER


def restore(state: SchedulerState, events: list[Restore], notes: dict[str, Any]) -> list[RunningJob]:
    """Takes the jobs' memory notes out of `notes`."""

    def lenders_first(event: Restore) -> tuple[bool, float, int]:
        """The first to hold a core owns it. A lender is paused, and started before its borrowers."""
        paused = f"pause/{event.id}" in notes
        return not paused, event.start if paused else event.expiration, event.id

    view = state.timeline.view
    running_jobs = []
    for event in sorted(events, key=lenders_first):
        if event.id in state.running:
            continue
        placement = _with_memory(state, event, notes)
        running_job = RunningJob(
            event.id,
            event.ask,
            event.user,
            event.priority,
            event.submitted,
            placement,
            event.start,
            event.expiration,
        )
        if not view.covers(placement):
            _settle_overlap(state, running_job)
        state.running[event.id] = running_job
        if booked := state.booked(running_job):
            end = state.planned_end(running_job)
            if end == FOREVER:  # it may have been backfilled, so a head must not count on its room
                end += event.start
            state.planner.hold(event.id, end, booked, state.unit_count(event.id, booked))
        running_jobs.append(running_job)
    state.planner.policy.disturb()
    return running_jobs


def _with_memory(state: SchedulerState, event: Restore, notes: dict[str, Any]) -> Placement:
    cluster, ask = state.cluster, event.ask
    placement = cluster.placement(event.entries)
    size = state.shapes.get(ask.request).size if ask else None
    noted = notes.pop(f"memory/{event.id}", None)
    if not ask or not size or not size.memory or (size.whole and noted is None):
        return placement
    if noted is not None:
        state.noted_memory.add(event.id)
    amounts = dict(noted or ())
    shares = {}
    for rank in placement.ranks:
        cores, gpus, memory = cluster.share(placement, rank)
        memory = state.memory_for(ask, cores) if noted is None else amounts.get(rank, memory)
        shares[rank] = (cores, gpus, min(memory, state.timeline.view.free(rank)[2]))
    return Placement(placement.whole - placement.ranks, shares)


def _settle_overlap(state: SchedulerState, running_job: RunningJob) -> None:
    """What another job holds too counts as borrowed from it, so that it is free only when both have ended."""
    cluster = state.cluster
    rest = cluster.minus(running_job.placement, state.timeline.view.available(running_job.placement))
    ranks = rest.ranks
    for lender, (_, _, booked) in state.timeline.allocations.items():
        if booked.touches(ranks) and (
            loan := cluster.common(rest, cluster.minus(booked, state.lent(lender)))
        ):
            state.borrowed.setdefault(running_job.id, {})[lender] = loan
            rest = cluster.minus(rest, loan)
    running_job.placement = cluster.minus(running_job.placement, rest)

"""What must be true of the state between any two events."""

from fluxsched.core.gangs.gangs import Gangs
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.model.placement import NOTHING
from fluxsched.core.preemption.nomination import holder_of
from fluxsched.core.preemption.preemption import Preemption
from fluxsched.core.resources.free_index import FreeIndex


class InvariantError(AssertionError):
    """The core cannot be trusted any more. A restart recovers, since the job manager knows the truth."""


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise InvariantError(complaint)


def check_invariants(state: SchedulerState, gangs: Gangs, preemption: Preemption) -> None:
    cluster, timeline = state.cluster, state.timeline
    rebuilt = FreeIndex(cluster, cluster.ranks)
    for _, holder, placement in timeline.by_end:
        _require(rebuilt.covers(placement), f"resources of holder {holder} are given out twice")
        rebuilt.take(placement)
    _require(
        (rebuilt.idle, rebuilt.partial) == (timeline.view.idle, timeline.view.partial),
        "the free index has leaked",
    )
    _require(rebuilt.partial_cores == timeline.view.partial_cores, "the count of free cores is off")
    _require(len(timeline.by_end) == len(timeline.allocations), "the list of ends is off")
    for job, running_job in state.running.items():
        held = timeline.allocations[job][2] if job in timeline.allocations else NOTHING
        booked = state.booked(running_job)
        same = held is booked or not (cluster.minus(held, booked) or cluster.minus(booked, held))
        _require(same, f"job {job} is not booked for what it holds")
    kept = {*map(holder_of, preemption.nominations), *gangs.floors.open_gangs}
    _require(
        all(holder in state.running or holder in kept for holder in timeline.allocations),
        "room is held for nobody",
    )
    for borrower, loans in state.borrowed.items():
        _require(
            borrower in state.running and loans.keys() <= state.running.keys(), "a loan has outlived its job"
        )
    _require(preemption.pauses.paused.keys() <= state.running.keys(), "a paused job holds nothing")
    queued = 0
    for job_waiting in state.waiting:
        gang = gangs.of(job_waiting)
        placed = (
            job_waiting.queued
            or job_waiting.id in preemption.nominations
            or (gang and job_waiting.id in gang.waiting)
        )
        _require(placed and job_waiting.id not in state.running, f"job {job_waiting.id} waits nowhere")
        queued += job_waiting.queued
    queued += sum(gang.entry.queued for gang in gangs.all.values() if gang.entry)
    _require(queued == state.planner.queue.size, "the queue's size is off")

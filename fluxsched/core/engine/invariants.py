"""What must be true of the state between any two events."""

from fluxsched.core.accounts.directory import NOBODY
from fluxsched.core.engine.account_checks import check_accounts
from fluxsched.core.engine.lifecycle import Lifecycle
from fluxsched.core.jobs.job import PendingJob, RunningJob
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.model.allocation import FLOOR, JOB
from fluxsched.core.model.job_state import NOMINATED, PARKED, QUEUED, InvariantError
from fluxsched.core.model.slices import Slices
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.core.timeline.projection import Projection

_SLICE = 64


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise InvariantError(complaint)


def check_invariants(lifecycle: Lifecycle) -> Slices[None]:
    """Events may come between its slices: it adds up a copy of the timeline, and checks each job as it is."""
    state, gangs, jobs = lifecycle.state, lifecycle.gangs, lifecycle.state.jobs
    timeline, epoch = state.timeline.copy(), state.epoch
    _require(len(timeline.by_end) == len(timeline.allocations), "the list of ends is off")
    classes = [*state.pending.classes.values(), *state.pending.retired.values()]
    _require(sum(each.size for each in classes) == state.pending.size, "the queue's size is off")
    in_loans = {job for borrower, loans in state.loans.items() for job in (borrower, *loans)}
    _require(in_loans <= jobs.running.keys(), "a loan has outlived its job")
    rebuilt = FreeIndex(state.cluster, state.cluster.ranks)
    for count, each in enumerate(timeline.by_end, 1):
        owner, nominations = each.owner, lifecycle.preemption.nominations
        _require(not rebuilt.clashes(each.placement), f"resources of {owner} are given out twice")
        rebuilt.take(each.placement)
        known = (
            owner in gangs.floors.open_gangs
            if owner.kind is FLOOR
            else owner.id in (jobs.running if owner.kind is JOB else nominations)
        )
        _require(known or owner not in state.timeline.allocations, "room is held for nobody")
        if count % _SLICE == 0:
            yield
            if state.epoch != epoch:
                return
    _require(rebuilt.same_as(timeline.view), "the free index has leaked")
    for count, running in enumerate(list(jobs.running.values()), 1):
        if jobs.running.get(running.id) is running:
            _check_running(state, running)
        if count % _SLICE == 0:
            yield
    for count, job in enumerate(jobs.waiting, 1):
        if jobs.waiting.get(job.id) is job:
            _check_waiting(lifecycle, job)
        if count % _SLICE == 0:
            yield


def _check_running(state: SchedulerState, job: RunningJob) -> None:
    held, own, minus = state.timeline.held_by(job.owner), state.loans.own(job), state.cluster.minus
    _require(
        held is own or not (minus(held, own) or minus(own, held)),
        f"job {job.id} is not booked for what it holds",
    )
    counted = not state.ledger or job.user == NOBODY or job.owner in state.ledger.holdings
    _require(counted, f"job {job.id} counts for no account")


def _check_waiting(lifecycle: Lifecycle, job: PendingJob) -> None:
    state, gang = lifecycle.state, lifecycle.gangs.of(job)
    placed = (
        (
            job.state is QUEUED
            and any(job.shape in each for each in (state.pending.classes, state.pending.retired))
        )
        or (job.state is NOMINATED and job.id in lifecycle.preemption.nominations)
        or (job.state is PARKED and gang and job.id in gang.waiting)
    )
    _require(placed and job.id not in state.jobs.running, f"job {job.id} waits nowhere")


def check_caches(state: SchedulerState) -> None:
    """Compares each cache with a fresh result. It is for tests, and for a state with no stale class."""
    timeline, pools = state.timeline, state.pending.pools
    if state.pending.shared:
        check_accounts(state, state.pending.shared, _require)
    for pool, projection in state.planner.backfill.projections.items():
        (fresh := Projection(timeline, pool.ranks)).move(projection.time)
        _require(fresh.view.same_as(projection.view), "a projection is stale")
    for job_class in state.pending.classes.values():
        shape, pool, first = job_class.shape, job_class.pool, job_class.first
        if first is None:
            continue
        _require(
            all(key.entry.state is QUEUED for key in job_class), "the queue holds an entry that has left"
        )
        usable = pool.ranks & state.cluster.up
        _require(job_class.aside == bool(shape.refusal or shape.stalled(usable)), "a class is wrongly aside")
        if job_class.aside:
            continue
        _require(pool.usable == usable and first in pool.fronts, "a pool is stale")
        asleep = job_class.blocked and pool not in state.planner.agenda.sweeps
        fits = asleep and shape.only and shape.fits(timeline.view, usable)
        _require(not fits, f"job {first.id} fits, and nothing will wake it")
        ahead = [each for each in pools.all if each.fronts and each.fronts[0] < first]
        leads = not any(each.ranks.intersect(pool.ranks) for each in ahead)
        _require(
            leads == pools.leads(first, pool) == ((first, pool) in pools.heads(pool.ranks)), "a head is stale"
        )

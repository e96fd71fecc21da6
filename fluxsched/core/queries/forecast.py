"""Looks ahead by running the planner itself on a frozen copy, with every job running to its limit."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from fluxsched.core.accounts.gauge import Gauge
from fluxsched.core.jobs import accounting
from fluxsched.core.jobs.job import PendingJob
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.matching.search import Budget
from fluxsched.core.model.allocation import FOREVER, JOB, Owner
from fluxsched.core.model.placement import Placement
from fluxsched.core.model.slices import Late, Slices, unless_late
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.planning.planner import Planner
from fluxsched.core.policies.queues import Queues
from fluxsched.core.queries.plan_input import PlanInput, fork, twin_for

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
        if entry.payer:
            accounting.keep(entry.payer.ledger, Owner(JOB, entry.id), entry.payer, placement, now)
        for member in further.get(entry.id, ()):
            planner.pending.add(twin_for(planner.pending, member))

    while not (planner.catch_up(now, budget := Budget(_SLICE_STEPS)) and planner.run(now, budget, start)):
        yield


class Forecast(Struct):
    starts: dict[int, Start]
    partial: bool  # its time ran out, so an entry without a start may yet have one

    def time_of(self, plan: PlanInput, entry: int, job: PendingJob) -> float | None:
        """No job outlasts the instance. Where that has no end, nor has the wait for a job without a limit."""
        if (start := self.starts.get(entry)) is None:
            told = job.told.estimate if self.partial and job.told else None
            return told and max(told, plan.now)
        lifetime = plan.timeline.cluster.expiration
        if start.time >= FOREVER:
            return lifetime or None
        return min(start.time, lifetime) if lifetime > plan.now else start.time


def forecast(plan: PlanInput, wanted: Sequence[int], late: Late) -> Slices[Forecast]:
    """When and where the `wanted` entries should start, and at least those that start before them."""
    starts: dict[int, Start] = {}
    through = yield from unless_late(_play(plan, starts, wanted), late)
    for each in plan.preemptors:
        job, time = each.planned.entry.id, each.planned.start
        if job not in starts or time <= starts[job].time:
            starts[job] = Start(time, each.planned.witness, each.victims)
    return Forecast(starts, partial=not through)


def _play(plan: PlanInput, starts: dict[int, Start], wanted: Sequence[int]) -> Slices[bool]:
    promises = plan.planned_starts if plan.promising else {}
    if plan.cut or not all(entry.id in promises for entry in plan.entries):
        with closing((yield from fork(plan, promise_all=True))) as planner:
            yield from _apply_cut(planner, plan)
            if plan.promising:
                yield from run_now(planner, plan.now, starts, {})
                promises = planner.backfill.promises()
            else:
                yield from _run_on(planner, plan, starts, wanted)
    starts |= {job: Start(each.start, each.witness) for job, each in promises.items()}
    if plan.promising and plan.accounts and plan.accounts.model.directory.resources:
        starts |= yield from _as_quotas_allow(plan, starts, wanted)
    return True


def _apply_cut(planner: Planner, plan: PlanInput) -> Slices[None]:
    for owner, parts in plan.cut.items():
        planner.timeline.release(owner)
        for part in parts:
            planner.timeline.hold(part.owner, part.end, part.placement)
        yield


def _as_quotas_allow(
    plan: PlanInput, promised: dict[int, Start], wanted: Sequence[int]
) -> Slices[dict[int, Start]]:
    """Promises know only the quotas as they are now. Where one may bar an entry by then, it starts later.

    The jobs are played through as under EASY, since each end would cost a pass over all promises.
    """
    specs = tuple(replace(spec, policy=None) for spec in plan.settings.queues)
    settings = replace(plan.settings, policy="easy", queues=specs)
    easy = replace(plan, settings=settings, queues=Queues(settings, {}), planned_starts={})
    played: dict[int, Start] = {}
    with closing((yield from fork(easy))) as planner:
        doubtful = _over_bounds_together(planner, plan.entries, promised)
        yield from _apply_cut(planner, plan)
        if doubtful:
            yield from _run_on(planner, plan, played, wanted)
    return {
        job: start
        for job, start in played.items()
        if job in doubtful and (job not in promised or start.time > promised[job].time)
    }


def _over_bounds_together(
    planner: Planner, entries: list[QueueEntry], promised: dict[int, Start]
) -> set[int]:
    """The entries that would be barred if all that start before them were still running."""
    more: Counter[Gauge] = Counter()
    doubtful = set()
    for entry in sorted(entries, key=lambda each: promised[each.id].time if each.id in promised else inf):
        if payer := twin_for(planner.pending, entry).payer:
            amounts = payer.ledger.demand(entry.shape).amounts
            for gauge in payer.account.on_chain:
                if (tally := gauge.tally_for(payer.firm)) and gauge.resource in amounts:
                    more[gauge] += amounts[gauge.resource]
                    if tally.amount + more[gauge] > gauge.most:
                        doubtful.add(entry.id)
    return doubtful


def _run_on(
    planner: Planner, plan: PlanInput, starts: dict[int, Start], wanted: Sequence[int]
) -> Slices[None]:
    timeline, now, shared = planner.timeline, plan.now, planner.pending.shared
    apart = plan.accounts.ends if plan.accounts else {}
    ends = sorted(((end, owner) for owner, end in apart.items()), reverse=True)
    missing = list(wanted)
    while planner.pending.size and missing:
        yield from run_now(planner, now, starts, plan.further)
        while missing and missing[-1] in starts:
            missing.pop()
        window = timeline.calendar.next_change(now)
        later = min(timeline.by_end[0].end if timeline.by_end else inf, planner.wake_at, window)
        later = min(later, ends[-1][0]) if ends else later
        if later == inf or now >= FOREVER:
            break
        if later == window:
            timeline.nodes_changed()
            yield
        now = max(now, later)
        while timeline.by_end and timeline.by_end[0].end <= now:
            timeline.release(owner := timeline.by_end[0].owner)
            if shared and owner not in apart:
                shared.ledger.release(owner, now)
            yield
        while shared and ends and ends[-1][0] <= now:
            shared.ledger.release(ends.pop()[1], now)

"""A job manager on a simulated clock. All events of one instant are applied, and then the core decides."""

import math
import re
from collections.abc import Callable
from functools import cached_property
from heapq import heappop, heappush

from msgspec import Struct
from msgspec.structs import replace

from fluxsched.core import (
    Continue,
    Core,
    Decision,
    Deny,
    Evict,
    Grant,
    Hibernate,
    Inventory,
    Refused,
    Settings,
    Stop,
    events,
)
from fluxsched.replay.holds import Holds
from fluxsched.replay.outcome import NO_WINDOW, Outcome, Window
from fluxsched.replay.trace import Trace

_REPORT_EVERY = 64
_PARTICULARS = re.compile(r"'[^']*'|\b[0-9][0-9,.]*")


class _Holder(Struct, gc=False):
    grant: Grant
    since: float  # when it began to run, or to pause or save
    due: float  # when it frees; infinity while it is paused
    left: float = 0.0  # the work still to do, while it is paused or saving
    saving: bool = False  # it is queued again once it frees
    evicted: bool = False


class Simulator:
    def __init__(
        self,
        trace: Trace,
        inventory: Inventory,
        settings: Settings,
        window: Window = NO_WINDOW,
        delay: float = 0.0,
    ) -> None:
        """Placements are kept only for the runs that touch `window`. A job starts `delay` after its grant."""
        self._delay = delay
        self._has_shares = any(
            each.gpu_share or each.gpu_memory or each.core_share or each.millicores is not None
            for each in {job.ask.request for job in trace.jobs}
        )
        self.core = Core(settings, inventory)
        self._trace, self._jobs, self._window = trace, trace.jobs, window
        self._outcome = Outcome(trace)
        self._holders: dict[int, _Holder] = {}  # a job's id is its index plus one
        self._frees: list[tuple[float, int]] = []  # a heap; an entry is stale unless its time is still due
        self._requeued: dict[int, tuple[float, float]] = {}  # since when, and the work left
        self._unended = {id(job.after) for job in trace.jobs if job.after}  # runs that have a next one
        self._next_runs: dict[int, int] = {}  # those that have arrived, by the id() of the run before
        self._examples: dict[str, str] = {}  # denials that differ only in numbers and names are one reason

    @cached_property
    def _holds(self) -> Holds:
        return Holds(self.core, self._jobs)

    def run(
        self,
        progress: Callable[[int], None] = lambda freed: None,
        watch: Callable[[float], None] | None = None,
    ) -> Outcome:
        """Progress counts jobs that have ended: all of a burst is submitted before the work begins.

        `watch` is told the time whenever the core has decided all that it can.
        """
        core, jobs, frees, holders = self.core, self._jobs, self._frees, self._holders
        arrivals = [job.submit for job in jobs] + [math.inf]
        changes = self._trace.events[::-1]
        leaving = [(job.leaves, job_id) for job_id, job in enumerate(jobs, 1) if job.leaves is not None]
        leaving.sort(reverse=True)
        submitted = freed = 0
        now = -math.inf
        while True:
            soonest = arrivals[submitted]
            if core.wake_at < soonest:
                soonest = core.wake_at
            if leaving and leaving[-1][0] < soonest:
                soonest = leaving[-1][0]
            if frees and frees[0][0] < soonest:
                soonest = frees[0][0]
            if changes and changes[-1][0] < soonest:
                soonest = changes[-1][0]
            if soonest == math.inf:
                return self._close()
            if soonest > now:
                now = soonest
            while frees and frees[0][0] <= now:
                due, job_id = heappop(frees)
                if (holder := holders.get(job_id)) and holder.due == due:
                    self._free(job_id, holder, now)
                    freed += 1
                    if not freed % _REPORT_EVERY:
                        progress(freed)
            while changes and changes[-1][0] <= now:
                try:
                    self._holds.apply(changes.pop()[1], now)
                except Refused:
                    self._outcome.unserved["a machine event that the scheduler refused"] += 1
            while arrivals[submitted] <= now:
                job = jobs[submitted]
                submitted += 1
                if job.after and id(job.after) in self._unended:
                    self._next_runs[id(job.after)] = submitted
                elif self._trace.recorded:  # only a shadow sees holds
                    self._holds.submit(submitted, job.ask, job.queued or job.submit, now)
                else:
                    core.apply(events.Submit(submitted, job.ask, job.user, job.priority, job.submit), now)
            while leaving and leaving[-1][0] <= now:
                self._leave(leaving.pop()[1], now)
            while (decisions := core.decide(now)) and self._carry_out(decisions, now):
                pass
            if watch and core.wake_at > now:
                watch(now)

    def _carry_out(self, decisions: list[Decision], now: float) -> bool:
        """Whether the core has been told something in answer."""
        signalled: list[Stop | Continue] = []
        told = False
        for decision in decisions:
            if type(decision) is Grant:
                self._start(decision, now)
            elif isinstance(decision, Deny):
                self._deny(decision)
                told |= self._ended(decision.id, now)
            elif isinstance(decision, Evict):
                self._evict(decision.id, now)
            elif isinstance(decision, Hibernate):
                self._hibernate(decision, now)
            elif isinstance(decision, Stop | Continue):
                signalled.append(decision)
        for signal in signalled:
            (self._pause if isinstance(signal, Stop) else self._resume)(signal.id, now)
        return told or bool(signalled)

    def _start(self, grant: Grant, now: float) -> None:
        outcome, index = self._outcome, grant.id - 1
        now += self._delay
        if grant.id in self._requeued:
            since, run = self._requeued.pop(grant.id)
            outcome.breaks.setdefault(index, []).append((since, now))
        else:
            outcome.start[index] = now
            run = self._jobs[index].run
        totals = self.core.cluster.totals(grant.placement)
        outcome.nodes[index], outcome.cores[index], outcome.gpus[index] = totals
        if self._has_shares:
            amounts = self.core.cluster.amounts(grant.placement)
            if (exact := (amounts.millicores / 1000, amounts.milligpus / 1000)) != totals[1:]:
                outcome.shares[index] = exact
        self._holders[grant.id] = _Holder(grant, now, now + run)
        heappush(self._frees, (now + run, grant.id))

    def _deny(self, denial: Deny) -> None:
        if self._requeued.pop(denial.id, None):
            self._outcome.evicted.add(denial.id - 1)
        else:
            self._outcome.denied[denial.id - 1] = denial.note
            if self._jobs[denial.id - 1].leaves is not None:
                return
            example = self._examples.setdefault(_PARTICULARS.sub("", denial.note), denial.note)
            self._outcome.unserved[f"denied (the first: {example})"] += 1

    def _free(self, job_id: int, holder: _Holder, now: float) -> None:
        del self._holders[job_id]
        self._account(job_id - 1, holder, now)
        self._outcome.end[job_id - 1] = now
        self.core.apply(events.Free(job_id), now)
        if holder.saving:
            job = self._jobs[job_id - 1]
            self._requeued[job_id] = holder.since, holder.left
            remaining = job.ask.duration and max(job.ask.duration - job.run + holder.left, 1.0)
            ask = replace(job.ask, duration=remaining)
            self._holds.submit(job_id, ask, job.queued or job.submit, now)
        elif self._unended:
            self._ended(job_id, now)

    def _leave(self, job_id: int, now: float) -> None:
        self._requeued.pop(job_id, None)
        if holder := self._holders.get(job_id):
            holder.saving = False
            self._free(job_id, holder, now)
        else:
            self._holds.cancel(job_id, now)

    def _ended(self, job_id: int, now: float) -> bool:
        """Whether the job's next run was waiting for this, and has been submitted."""
        run = id(self._jobs[job_id - 1])
        self._unended.discard(run)
        if next_id := self._next_runs.pop(run, 0):
            job = self._jobs[next_id - 1]
            self._outcome.submit[next_id - 1] = now
            self._holds.submit(next_id, job.ask, now, now)
        return bool(next_id)

    def _account(self, index: int, holder: _Holder, now: float) -> None:
        """Book the time since the job last changed state. A paused job has lent its cores."""
        outcome, seconds = self._outcome, now - holder.since
        if seconds < 0 or self._jobs[index].leaves is not None:
            return
        if holder.left:
            cores, gpus = outcome.held(index)
            outcome.lost_gpu_seconds += gpus * seconds
            outcome.lost_core_seconds += cores * seconds if holder.saving else 0.0
            return
        outcome.worked[index] += seconds
        if holder.since < self._window[1] and now > self._window[0]:
            outcome.shown.append(
                (index, holder.since, now, self.core.cluster.entries(holder.grant.placement))
            )

    def _interrupt(self, job_id: int, holder: _Holder, now: float, due: float) -> None:
        self._account(job_id - 1, holder, now)
        holder.left = holder.left or holder.due - now
        holder.since = now
        self._free_at(job_id, holder, due)

    def _free_at(self, job_id: int, holder: _Holder, due: float) -> None:
        holder.due = due
        if due < math.inf:
            heappush(self._frees, (due, job_id))

    def _evict(self, job_id: int, now: float) -> None:
        outcome, index, holder = self._outcome, job_id - 1, self._holders[job_id]
        done = self._jobs[index].run - (holder.left or holder.due - now)
        outcome.preemptions["cancel"] += 1
        cores, gpus = outcome.held(index)
        outcome.lost_core_seconds += cores * done
        outcome.lost_gpu_seconds += gpus * done
        if holder.left:
            outcome.breaks.setdefault(index, []).append((holder.since, now))
        self._interrupt(job_id, holder, now, now)
        holder.evicted, holder.saving, holder.left = True, self._trace.requeue, self._jobs[index].run
        if not holder.saving:
            outcome.evicted.add(index)

    def _hibernate(self, order: Hibernate, now: float) -> None:
        holder, save = self._holders[order.id], self._jobs[order.id - 1].save
        self._outcome.preemptions["hibernate"] += 1
        self._interrupt(order.id, holder, now, now + (order.grace / 2 if save is None else save))
        holder.saving = True

    def _pause(self, job_id: int, now: float) -> None:
        if not self._holders[job_id].evicted:
            self._outcome.preemptions["pause"] += 1
            self._interrupt(job_id, self._holders[job_id], now, math.inf)
            self.core.apply(events.Signalled(job_id, stop=True, ok=True), now)

    def _resume(self, job_id: int, now: float) -> None:
        outcome, index, holder = self._outcome, job_id - 1, self._holders[job_id]
        self.core.apply(events.Signalled(job_id, stop=False, ok=True), now)
        if holder.due < math.inf:  # continued only so that it can exit
            return
        outcome.breaks.setdefault(index, []).append((holder.since, now))
        self._account(index, holder, now)
        if holder.grant.expiration:  # paused time does not count against the limit
            holder.grant = replace(holder.grant, expiration=holder.grant.expiration + now - holder.since)
            self.core.apply(events.Expire(job_id, holder.grant.expiration), now)
        self._free_at(job_id, holder, now + holder.left)
        holder.since, holder.left = now, 0.0

    def _close(self) -> Outcome:
        outcome = self._outcome
        for job_id, holder in self._holders.items():
            outcome.end[job_id - 1] = holder.since
        outcome.evicted.update(job_id - 1 for job_id in (*self._holders, *self._requeued))
        stranded = "still waiting when nothing more could happen"
        if self.core.settings.accounts.teams:
            stranded += " (a job that is larger than its team's quota needs --preempt, to borrow)"
        for index, job in enumerate(self._jobs):
            if job.leaves is not None:
                outcome.start[index] = outcome.end[index] = math.nan
                outcome.breaks.pop(index, None)
            elif math.isnan(outcome.start[index]) and index not in outcome.denied:
                outcome.unserved[stranded] += 1
        return outcome

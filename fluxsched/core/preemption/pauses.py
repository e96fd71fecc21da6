"""Jobs that have been told to give way: paused ones, which lend their cores, and those that are leaving.

Each step is stored before its signal is sent, and a restart signals again, so no job stays stopped for ever.
"""

from collections.abc import Callable
from math import inf
from typing import Any, Literal

from msgspec import Struct

from fluxsched.core.jobs.state import RunningJob, SchedulerState
from fluxsched.core.model.decisions import Continue, Evict, Hibernate, Refused, Remember, Stop
from fluxsched.core.model.events import Signalled
from fluxsched.core.model.placement import NO_RANKS, Placement


class Paused(Struct, array_like=True):
    state: Literal["pausing", "paused", "resuming"]
    deadline: float  # for the job manager's answer
    note: str  # why; empty for a pause by hand
    by_hand: bool = False


class Leaving(Struct, array_like=True):
    note: str
    deadline: float = inf  # the end of a hibernating job's grace time


def _party(running_job: RunningJob) -> object:
    """What jobs that resume together have in common."""
    gang = running_job.ask and running_job.ask.gang
    return (running_job.user, gang.name) if gang else running_job.id


class Pauses:
    def __init__(self, state: SchedulerState, failed: Callable[[RunningJob], None]) -> None:
        self._state, self._failed = state, failed
        self.paused: dict[int, Paused] = {}
        self.leaving: dict[int, Leaving] = {}
        self.freeing: dict[int, float] = {}  # jobs that end by themselves, node by node: by when

    @property
    def wake_at(self) -> float:
        deadlines = [each.deadline for each in self.paused.values()] + [
            each.deadline for each in self.leaving.values()
        ]
        return min([*deadlines, *self.freeing.values()], default=inf)

    def state(self, job: int) -> Literal["running", "pausing", "paused", "resuming"]:
        if job in self.paused:
            return self.paused[job].state
        return "pausing" if job in self.leaving and self.leaving[job].deadline < inf else "running"

    def lendable(self, running_job: RunningJob) -> Placement:
        """The cores of a job that are not lent yet. It keeps its GPUs and the memory that it asked for."""
        cluster, placement = self._state.cluster, running_job.placement
        shares = {rank: (share[0], 0, 0) for rank, share in placement.shares.items()}
        uses_memory = not running_job.ask or self._state.shapes.get(running_job.ask.request).size.memory
        whole = NO_RANKS
        for node_type in cluster.node_types:
            ranks = placement.whole & node_type.ranks
            if node_type.gpus or (node_type.memory and uses_memory):
                shares.update(
                    dict.fromkeys(ranks, (node_type.full[0], 0, 0 if uses_memory else node_type.memory))
                )
            else:
                whole = whole | ranks
        return cluster.minus(Placement(whole, shares), self._state.lent(running_job.id))

    def _signal(
        self, job: int, step: Literal["pausing", "resuming"], note: str, by_hand: bool = False
    ) -> None:
        state = self._state
        self.paused[job] = Paused(step, state.now + state.settings.pause_timeout, note, by_hand)
        state.out.append(Remember(f"pause/{job}", {"note": note, "by_hand": by_hand}))
        state.out.append(Stop(job) if step == "pausing" else Continue(job))

    def _unpause(self, job: int) -> None:
        if self.paused.pop(job, None):
            self._state.out.append(Remember(f"pause/{job}", None))

    def pause(self, job: int, note: str) -> None:
        if job not in self.paused:
            self._signal(job, "pausing", note)

    def pause_by_hand(self, job: int) -> None:
        running_job = self._state.running.get(job)
        if running_job is None or job in self.leaving or running_job.ending:
            raise Refused(f"job {job} is not running, so it cannot be paused")
        if running_job.ask and running_job.ask.nested:
            raise Refused(f"job {job} is a Flux instance of its own, whose jobs a signal would not stop")
        paused = self.paused.get(job)
        if paused is None or paused.state == "resuming":
            self._signal(job, "pausing", "", by_hand=True)
        else:
            self._set_by_hand(job, True)

    def resume_by_hand(self, job: int) -> None:
        if job not in self.paused:
            raise Refused(f"job {job} is not paused")
        self._set_by_hand(job, False)

    def _set_by_hand(self, job: int, by_hand: bool) -> None:
        self.paused[job].by_hand = by_hand
        self._state.out.append(Remember(f"pause/{job}", {"note": self.paused[job].note, "by_hand": by_hand}))

    def evict(self, running_job: RunningJob, note: str, may_hibernate: bool = True) -> None:
        state, job = self._state, running_job.id
        terms = running_job.ask.preemption if running_job.ask else None
        hibernates = may_hibernate and terms and terms.mode == "hibernate"
        self.leaving[job] = Leaving(note, state.now + terms.grace if terms and hibernates else inf)
        state.out.append(Remember(f"leave/{job}", {"note": note, "hibernates": bool(hibernates)}))
        if job in self.paused:
            state.out.append(Continue(job))  # a stopped job cannot act on the signal that ends it
        state.out.append(
            Hibernate(job, terms.signal, terms.grace, note) if terms and hibernates else Evict(job, note)
        )
        self._unpause(job)
        soon = state.now + (terms.grace if terms and hibernates else 0) + state.settings.overdue_grace
        if (allocation := state.timeline.allocations.get(job)) and soon < allocation[0]:
            state.rebook(running_job, soon)

    def signalled(self, event: Signalled) -> None:
        paused = self.paused.get(event.id)
        if paused is None or paused.state != ("pausing" if event.stop else "resuming"):
            return
        if not event.ok:
            if event.stop:
                self._give_up(event.id, paused)
        elif event.stop:
            paused.state, paused.deadline = "paused", inf
        else:
            self._unpause(event.id)

    def _give_up(self, job: int, paused: Paused) -> None:
        if paused.note or self._state.lent(job):
            note = f"{paused.note or 'its cores are lent'}, and could not be paused"
            self.evict(self._state.running[job], note, may_hibernate=False)
            self._failed(self._state.running[job])
        else:
            self._signal(job, "resuming", "")

    def ended(self, job: int) -> None:
        self._unpause(job)
        self.freeing.pop(job, None)
        if self.leaving.pop(job, None):
            self._state.out.append(Remember(f"leave/{job}", None))

    def check_deadlines(self) -> None:
        state = self._state
        for job, paused in list(self.paused.items()):
            if job not in self.paused:
                continue  # it went with a member of its gang
            if paused.deadline <= state.now and paused.state == "pausing":
                self._give_up(job, paused)
            elif paused.deadline <= state.now:
                self._signal(job, "resuming", paused.note)
        for job, leaving in self.leaving.items():
            if leaving.deadline <= state.now:
                leaving.deadline = inf
                note = f"{leaving.note}: it was told to hibernate, and the job manager cannot requeue it"
                state.out.append(Evict(job, note))

    def _may_still_run(self, lender: int) -> bool:
        """It has been told to stop, as after a restart, or to go, and has not yet done so."""
        return lender in self.leaving or self.state(lender) == "pausing"

    def resume(self, wanted: Placement) -> None:
        """Continue each job whose cores are all back and not `wanted` by a nomination; a gang together."""
        state = self._state
        lenders = {lender for loans in state.borrowed.values() for lender in loans}
        parties: dict[object, list[int]] = {}
        for job, paused in self.paused.items():
            if paused.state != "resuming" and not paused.by_hand:
                parties.setdefault(_party(state.running[job]), []).append(job)
        for jobs in parties.values():
            if not any(
                job in lenders
                or any(map(self._may_still_run, state.borrowed.get(job, ())))
                or state.cluster.common(self.lendable(state.running[job]), wanted)
                for job in jobs
            ):
                for job in jobs:
                    self._signal(job, "resuming", self.paused[job].note)

    def recall(self, notes: dict[str, Any]) -> None:
        """Takes the notes of running jobs out of `notes`."""
        state = self._state
        sharing = {
            _party(state.running[job])
            for borrower, loans in state.borrowed.items()
            for job in (borrower, *loans)
        }
        for key in sorted(notes):
            kind, _, number = key.partition("/")
            if kind not in ("leave", "pause") or (running_job := state.running.get(int(number))) is None:
                continue
            note = notes.pop(key)
            if kind == "leave":
                if f"pause/{number}" in notes:
                    self.paused[running_job.id] = Paused("paused", inf, "")
                self.evict(running_job, note["note"], note["hibernates"])
            elif running_job.id not in self.leaving:
                stays = note["by_hand"] or _party(running_job) in sharing
                self._signal(
                    running_job.id, "pausing" if stays else "resuming", note["note"], note["by_hand"]
                )

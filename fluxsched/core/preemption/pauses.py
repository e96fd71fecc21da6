"""Tells jobs to pause, resume, hibernate or end, and follows them until they have.

Each step is stored before its signal is sent, and a restart signals again, so no job stays stopped for ever.
"""

from collections.abc import Callable
from itertools import chain
from math import inf, nextafter
from typing import Any

from fluxsched.core.jobs import accounting
from fluxsched.core.jobs.holdings import Holdings
from fluxsched.core.jobs.job import RunningJob
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.model.changes import Moved
from fluxsched.core.model.decisions import Continue, Evict, Hibernate, Refused, Stop
from fluxsched.core.model.events import Signalled
from fluxsched.core.model.job_state import (
    ENDING,
    EVICTED,
    HIBERNATING,
    LEAVING,
    PAUSED,
    PAUSING,
    RESUMING,
    RUNNING,
    STOPPED,
    STUCK,
    JobState,
)
from fluxsched.core.model.placement import Placement
from fluxsched.core.timeline.calendar import Reservation


class Pauses:
    def __init__(
        self, state: SchedulerState, holdings: Holdings, failed: Callable[[RunningJob], None]
    ) -> None:
        self._state, self._holdings, self._failed = state, holdings, failed
        self._jobs, self._loans, self._outbox = state.jobs, state.loans, state.outbox

    def _watched(self) -> list[RunningJob]:
        jobs = self._jobs
        return list(chain(jobs.stopped.values(), jobs.leaving.values(), jobs.ending.values()))

    @property
    def wake_at(self) -> float:
        return min([job.deadline for job in self._watched()], default=inf)

    def lendable(self, job: RunningJob) -> Placement:
        """The cores of a job that are not lent yet. It keeps its GPUs and the memory that it asked for."""
        cluster = self._state.cluster
        keeps_memory = not job.ask or bool(self._state.shape(job.ask).size.memory)
        return cluster.minus(cluster.lendable(job.placement, keeps_memory), self._loans.lent(job.id))

    def _remember(self, job: RunningJob) -> None:
        self._outbox.remember(f"pause/{job.id}", {"note": job.note, "by_hand": job.by_hand})

    def _signal(self, job: RunningJob, step: JobState, note: str, by_hand: bool = False) -> None:
        job.note, job.by_hand = note, by_hand
        self._jobs.move(job, step, self._state.now + self._state.settings.pause_timeout)
        self._remember(job)
        self._outbox.append(Stop(job.id) if step is PAUSING else Continue(job.id))

    def pause(self, job: RunningJob, note: str) -> None:
        if job.state is RUNNING:
            self._signal(job, PAUSING, note)

    def pause_by_hand(self, job_id: int) -> None:
        job = self._jobs.running.get(job_id)
        if job is None or job.state not in (RUNNING, *STOPPED):
            raise Refused(f"job {job_id} is not running, so it cannot be paused")
        if job.ask and job.ask.nested:
            raise Refused(f"job {job_id} is a Flux instance of its own, whose jobs a signal would not stop")
        if job.state in (RUNNING, RESUMING):
            self._signal(job, PAUSING, "", by_hand=True)
        else:
            self._set_by_hand(job, True)

    def resume_by_hand(self, job_id: int) -> None:
        if (job := self._jobs.stopped.get(job_id)) is None:
            raise Refused(f"job {job_id} is not paused")
        self._set_by_hand(job, False)

    def _set_by_hand(self, job: RunningJob, by_hand: bool) -> None:
        job.by_hand = by_hand
        self._remember(job)
        self._state.changes.announce(Moved(job.id))

    def window_on(self, job: RunningJob) -> Reservation | None:
        """The reservation that keeps a paused job from going on now."""
        now = self._state.now
        barring = self._state.timeline.calendar.barring(now, nextafter(now, inf), job.user)
        return next((each for each in barring if job.placement.ranks.intersect(each.ranks)), None)

    def evict(self, job: RunningJob, note: str, may_hibernate: bool = True) -> None:
        now, stopped = self._state.now, job.state in STOPPED
        terms = job.ask.preemption if job.ask and may_hibernate else None
        saves = terms if terms and terms.mode == "hibernate" else None
        job.note, job.by_hand = note, False
        self._jobs.move(job, HIBERNATING if saves else EVICTED, now + saves.grace if saves else inf)
        self._outbox.remember(f"leave/{job.id}", {"note": note, "hibernates": bool(saves)})
        if stopped:
            self._outbox.append(Continue(job.id))  # a stopped job cannot act on the signal that ends it
        self._outbox.append(
            Hibernate(job.id, saves.signal, saves.grace, note) if saves else Evict(job.id, note)
        )
        if stopped:
            self._outbox.forget(f"pause/{job.id}")
        self._holdings.expect_by(
            job, now + (saves.grace if saves else 0) + self._state.settings.overdue_grace
        )

    def signalled(self, event: Signalled) -> None:
        job = self._jobs.stopped.get(event.id)
        if job is None or job.state is not (PAUSING if event.stop else RESUMING):
            return
        if event.ok and event.stop:
            self._jobs.move(job, PAUSED)
        elif event.ok:
            job.note, job.by_hand = "", False
            self._jobs.move(job, RUNNING)
            self._outbox.forget(f"pause/{job.id}")
        elif event.stop:
            self._give_up(job)

    def _give_up(self, job: RunningJob) -> None:
        if job.note or self._loans.borrowers(job.id):
            self.evict(
                job, f"{job.note or 'its cores are lent'}, and could not be paused", may_hibernate=False
            )
            self._failed(job)
        else:
            self._signal(job, RESUMING, "")

    def ended(self, job: RunningJob) -> None:
        if job.state in STOPPED or job.state in LEAVING:
            self._outbox.forget(f"{'pause' if job.state in STOPPED else 'leave'}/{job.id}")

    def check_deadlines(self) -> None:
        for job in self._watched():
            if job.deadline > self._state.now:
                continue
            if job.state is PAUSING:
                self._give_up(job)
            elif job.state is RESUMING:
                self._signal(job, RESUMING, job.note)
            elif job.state is ENDING:
                self._jobs.move(job, STUCK)
            else:
                self._jobs.move(job, EVICTED)
                note = f"{job.note}: it was told to hibernate, and the job manager cannot requeue it"
                self._outbox.append(Evict(job.id, note))

    def _may_still_run(self, lender: int) -> bool:
        """It has been told to stop, as after a restart, or to go, and has not yet done so."""
        return self._jobs.running[lender].state in (PAUSING, *LEAVING)

    def resume(self, wanted: Placement) -> None:
        """Continue each job whose cores are all back and not `wanted` by a nomination; a gang together."""
        parties: dict[object, list[RunningJob]] = {}
        for job in self._jobs.stopped.values():
            if job.state is not RESUMING and not job.by_hand:
                parties.setdefault(job.gang or job.id, []).append(job)
        for party in parties.values():
            if self._state.ledger and not accounting.may_resume(self._state.ledger, party):
                continue
            if not any(
                job.id in self._loans.lenders
                or any(map(self._may_still_run, self._loans.get(job.id, ())))
                or (wanted and self._state.cluster.common(self.lendable(job), wanted))
                or self.window_on(job)
                for job in party
            ):
                for job in party:
                    self._signal(job, RESUMING, job.note)

    def recall(self, notes: dict[str, Any]) -> None:
        """Takes the notes of running jobs out of `notes`."""
        running = self._jobs.running
        sharing = {
            running[job].gang or job for borrower, loans in self._loans.items() for job in (borrower, *loans)
        }
        for key in sorted(notes):  # each "leave" comes before any "pause"
            kind, _, number = key.partition("/")
            if kind not in ("leave", "pause") or (job := running.get(int(number))) is None:
                continue
            note = notes.pop(key)
            if kind == "leave":
                if f"pause/{number}" in notes:
                    self._jobs.move(job, RESUMING)
                self.evict(job, note["note"], note["hibernates"])
            elif job.state is RUNNING:
                stays = note["by_hand"] or (job.gang or job.id) in sharing or self.window_on(job)
                self._signal(job, PAUSING if stays else RESUMING, note["note"], note["by_hand"])

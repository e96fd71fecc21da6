"""Jobs that have been told to give way: paused ones, which lend their cores, and those that are leaving.

Each step is stored before its signal is sent, and a restart signals again, so no job stays stopped for ever.
"""

from collections.abc import Callable
from math import inf
from typing import Any, Literal

from msgspec import Struct

from fluxsched.core.books import Books, Holding
from fluxsched.core.decisions import Continue, Evict, Hibernate, Refused, Remember, Stop
from fluxsched.core.events import Signalled
from fluxsched.core.placement import NO_RANKS, Placement


class Paused(Struct, array_like=True):
    state: Literal["pausing", "paused", "resuming"]
    deadline: float  # for the job manager's answer
    note: str  # why; empty for a pause by hand
    by_hand: bool = False


class Leaving(Struct, array_like=True):
    note: str
    deadline: float = inf  # the end of a hibernating job's grace time


def _party(holding: Holding) -> object:
    """What jobs that resume together have in common."""
    gang = holding.ask and holding.ask.gang
    return (holding.user, gang.name) if gang else holding.id


class Pauses:
    def __init__(self, books: Books, failed: Callable[[Holding], None]) -> None:
        self._books, self._failed = books, failed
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

    def lendable(self, holding: Holding) -> Placement:
        """The cores of a job that are not lent yet. It keeps its GPUs and the memory that it asked for."""
        machine, placement = self._books.machine, holding.placement
        shares = {rank: (share[0], 0, 0) for rank, share in placement.shares.items()}
        uses_memory = not holding.ask or self._books.shapes.get(holding.ask.request).size.memory
        whole = NO_RANKS
        for kind in machine.kinds:
            ranks = placement.whole & kind.ranks
            if kind.gpus or (kind.memory and uses_memory):
                shares.update(dict.fromkeys(ranks, (kind.full[0], 0, 0 if uses_memory else kind.memory)))
            else:
                whole = whole | ranks
        return machine.minus(Placement(whole, shares), self._books.lent(holding.id))

    def _signal(
        self, job: int, state: Literal["pausing", "resuming"], note: str, by_hand: bool = False
    ) -> None:
        books = self._books
        self.paused[job] = Paused(state, books.now + books.settings.pause_timeout, note, by_hand)
        books.out.append(Remember(f"pause/{job}", {"note": note, "by_hand": by_hand}))
        books.out.append(Stop(job) if state == "pausing" else Continue(job))

    def _unpause(self, job: int) -> None:
        if self.paused.pop(job, None):
            self._books.out.append(Remember(f"pause/{job}", None))

    def pause(self, job: int, note: str) -> None:
        if job not in self.paused:
            self._signal(job, "pausing", note)

    def pause_by_hand(self, job: int) -> None:
        holding = self._books.running.get(job)
        if holding is None or job in self.leaving or holding.ending:
            raise Refused(f"job {job} is not running, so it cannot be paused")
        if holding.ask and holding.ask.nested:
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
        self._books.out.append(Remember(f"pause/{job}", {"note": self.paused[job].note, "by_hand": by_hand}))

    def evict(self, holding: Holding, note: str, may_hibernate: bool = True) -> None:
        books, job = self._books, holding.id
        terms = holding.ask.preemption if holding.ask else None
        hibernates = may_hibernate and terms and terms.mode == "hibernate"
        self.leaving[job] = Leaving(note, books.now + terms.grace if terms and hibernates else inf)
        books.out.append(Remember(f"leave/{job}", {"note": note, "hibernates": bool(hibernates)}))
        if job in self.paused:
            books.out.append(Continue(job))  # a stopped job cannot act on the signal that ends it
        books.out.append(
            Hibernate(job, terms.signal, terms.grace, note) if terms and hibernates else Evict(job, note)
        )
        self._unpause(job)
        soon = books.now + (terms.grace if terms and hibernates else 0) + books.settings.overdue_grace
        if (tenure := books.board.tenures.get(job)) and soon < tenure[0]:
            books.rebook(holding, soon)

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
        if paused.note or self._books.lent(job):
            note = f"{paused.note or 'its cores are lent'}, and could not be paused"
            self.evict(self._books.running[job], note, may_hibernate=False)
            self._failed(self._books.running[job])
        else:
            self._signal(job, "resuming", "")

    def ended(self, job: int) -> None:
        self._unpause(job)
        self.freeing.pop(job, None)
        if self.leaving.pop(job, None):
            self._books.out.append(Remember(f"leave/{job}", None))

    def check_deadlines(self) -> None:
        books = self._books
        for job, paused in list(self.paused.items()):
            if job not in self.paused:
                continue  # it went with a member of its gang
            if paused.deadline <= books.now and paused.state == "pausing":
                self._give_up(job, paused)
            elif paused.deadline <= books.now:
                self._signal(job, "resuming", paused.note)
        for job, leaving in self.leaving.items():
            if leaving.deadline <= books.now:
                leaving.deadline = inf
                note = f"{leaving.note}: it was told to hibernate, and the job manager cannot requeue it"
                books.out.append(Evict(job, note))

    def _may_still_run(self, lender: int) -> bool:
        """It has been told to stop, as after a restart, or to go, and has not yet done so."""
        return lender in self.leaving or self.state(lender) == "pausing"

    def resume(self, wanted: Placement) -> None:
        """Continue each job whose cores are all back and not `wanted` by a claim; a gang together."""
        books = self._books
        lenders = {lender for loans in books.borrowed.values() for lender in loans}
        parties: dict[object, list[int]] = {}
        for job, paused in self.paused.items():
            if paused.state != "resuming" and not paused.by_hand:
                parties.setdefault(_party(books.running[job]), []).append(job)
        for jobs in parties.values():
            if not any(
                job in lenders
                or any(map(self._may_still_run, books.borrowed.get(job, ())))
                or books.machine.common(self.lendable(books.running[job]), wanted)
                for job in jobs
            ):
                for job in jobs:
                    self._signal(job, "resuming", self.paused[job].note)

    def recall(self, notes: dict[str, Any]) -> None:
        """Takes the notes of running jobs out of `notes`."""
        books = self._books
        sharing = {
            _party(books.running[job])
            for borrower, loans in books.borrowed.items()
            for job in (borrower, *loans)
        }
        for key in sorted(notes):
            kind, _, number = key.partition("/")
            if kind not in ("leave", "pause") or (holding := books.running.get(int(number))) is None:
                continue
            note = notes.pop(key)
            if kind == "leave":
                if f"pause/{number}" in notes:
                    self.paused[holding.id] = Paused("paused", inf, "")
                self.evict(holding, note["note"], note["hibernates"])
            elif holding.id not in self.leaving:
                stays = note["by_hand"] or _party(holding) in sharing
                self._signal(holding.id, "pausing" if stays else "resuming", note["note"], note["by_hand"])

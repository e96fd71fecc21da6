"""What preemption means for the plan: room that is spoken for, and victims that will give way later."""

from collections.abc import Callable
from functools import cache
from itertools import count
from operator import itemgetter

from pyroaring import BitMap

from fluxsched.core.board import Tenure
from fluxsched.core.books import Books
from fluxsched.core.candidates import Candidates
from fluxsched.core.claim import Claim, holder_of
from fluxsched.core.lane import FOREVER, Group
from fluxsched.core.pauses import Pauses
from fluxsched.core.placement import Placement
from fluxsched.core.queue import Pool
from fluxsched.core.victims import Trial, Victim, prune
from fluxsched.core.witness import Booking, thrifty

_JOBS_FOR_A_FREE = 32  # how many running jobs a free may cost a look at, on average
_UNUSED_IDS = -(2**66)  # below those of all claims and floors


class Foresight:
    def __init__(
        self, books: Books, candidates: Candidates, pauses: Pauses, claims: dict[int, Claim]
    ) -> None:
        self._books, self._candidates, self._pauses, self._claims = books, candidates, pauses, claims
        self.known: dict[int, Booking | None] = {}  # by head; the owner clears it when it may not hold
        self._frees = 0

    def booking(self, head: Group, pool: Pool) -> Booking | None:
        """The reservation of a head that will start by preempting, sooner than it could otherwise."""
        old = self.known.get(head.id)
        if not self._is_known(head) or (old and old.group is not head):
            self.known[head.id] = self._reserve(head, pool)
        return self.known[head.id]

    def _reserve(self, head: Group, pool: Pool) -> Booking | None:
        found = self.find(head, pool.usable, self._books.now)
        return found[0] if found else None

    def more_room(self) -> None:
        """A free can only bring a reservation forward, so among many jobs it need not be seen at once."""
        self._frees += 1
        if self._frees * _JOBS_FOR_A_FREE >= len(self._books.running):
            self._frees = 0
            self.known.clear()

    def _is_known(self, head: Group) -> bool:
        booking = self.known.get(head.id)
        return booking.start > self._books.now if booking else head.id in self.known

    def reader(self) -> Callable[[Group, Pool], Booking | None]:
        """As `booking`, for a question that must change nothing."""

        def read(head: Group, pool: Pool) -> Booking | None:
            return self.known[head.id] if self._is_known(head) else self._reserve(head, pool)

        return cache(read)

    def spoken_for(self, now: float) -> dict[int, list[Tenure]]:
        """The tenures that a claimant or a borrower will outlast, each cut up by when its parts come free."""
        books, machine, pauses = self._books, self._books.machine, self._pauses
        tenures, ids = books.board.tenures, count(_UNUSED_IDS, -1)
        parts: dict[int, list[Tenure]] = {}

        def extend(holder: int, wanted: Placement, until: float) -> None:
            if holder not in tenures:
                return
            (end, _, rest), *others = parts.get(holder) or [tenures[holder]]
            if until > end and (part := machine.common(rest, wanted)):
                parts[holder] = [(end, holder, machine.minus(rest, part)), *others, (until, next(ids), part)]

        for job, claim in self._claims.items():
            until, ranks = max(now, claim.due(pauses)) + claim.group.duration, claim.target.ranks
            extend(holder_of(job), claim.target, until)
            for holder in dict.fromkeys([*pauses.leaving, *pauses.freeing, *pauses.paused]):
                if books.running[holder].placement.touches(ranks):
                    extend(holder, claim.target, until)
        for borrower, loans in books.borrowed.items():
            for lender, loan in loans.items():
                extend(lender, loan, books.planned_end(books.running[borrower]))
        return {holder: [each for each in cut if each[2]] for holder, cut in parts.items()}

    def find(self, group: Group, nodes: BitMap, now: float) -> tuple[Booking, list[Victim]] | None:
        """The first time to come at which the group fits, if it needs victims then. Only reads."""
        books, board = self._books, self._books.board
        if group.priority <= self._candidates.lowest_priority:
            return None
        if not (ripe := self._ripening(group, nodes)):
            return None
        trial, next_try = Trial(group.shape, board.view.copy(), nodes), 1
        if trial.fits():
            return None
        spoken_for = self.spoken_for(now)
        steps: list[tuple[float, float, Victim]] = []  # when it can be had, when it ends anyway, and what
        for tenure in board.by_end:
            for end, holder, part in spoken_for.get(tenure[1], (tenure,)):
                if holder in ripe:
                    victim = Victim((books.running[holder],), part, 1, 0)
                    steps.append((min(end, max(now, ripe[holder])), end, victim))
                else:
                    steps.append((end, end, Victim((), part, 1, 0)))
        steps.sort(key=itemgetter(0))
        for done, (time, _, victim) in enumerate(steps, 1):
            trial.evict(victim)
            if done == len(steps) or (done >= next_try and steps[done][0] > time):
                if trial.fits():
                    break
                next_try = done + (1 if group.shape.only else 1 + done // 8)
        else:
            return None
        victims = prune(trial, [victim for _, end, victim in steps[:done] if end > time])
        if not victims or not now < time < FOREVER:
            return None
        if not self._candidates.gangs_allow([victim.jobs[0] for victim in victims], group.priority, time):
            return None
        allowed = board.calendar.allow(
            nodes, time, time + books.settings.overdue_grace + group.duration, group.shape.guest
        )
        fit = thrifty(group.shape, trial.view, allowed, board.view.idle)
        return (Booking(group, time, fit, books.machine.join(fit)), victims) if fit else None

    def _ripening(self, group: Group, nodes: BitMap) -> dict[int, float]:
        """When each job may give way to the group. A gang's minimum waits for all members."""
        known = self._candidates.all
        victims = self._candidates.ripe(group, nodes, FOREVER)
        ripe = {holding.id: known[holding.id].ripe_at for victim in victims for holding in victim.jobs}
        last: dict[object, float] = {}
        for job, time in ripe.items():
            if gang := known[job].gang:
                last[gang] = max(time, last.get(gang, time))
        for victim in victims if last else ():
            if victim.firm and (gang := known[victim.jobs[0].id].gang):
                ripe.update((holding.id, last[gang]) for holding in victim.jobs)
        return ripe | dict.fromkeys(self._pauses.leaving, 0.0) if ripe else ripe

"""Claims: a group that has displaced others leaves the queue, and collects its room as they give way."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from math import inf, nextafter

from pyroaring import BitMap

from fluxsched.core.books import Books, Holding
from fluxsched.core.candidates import Candidates
from fluxsched.core.claim import Claim, holder_of
from fluxsched.core.foresight import Foresight
from fluxsched.core.gangs import Gangs
from fluxsched.core.lane import Group, Key, Lane
from fluxsched.core.machine import union
from fluxsched.core.matcher import Fit
from fluxsched.core.pauses import Pauses
from fluxsched.core.placement import NO_RANKS, NOTHING, Placement
from fluxsched.core.queue import Pool
from fluxsched.core.search import Budget
from fluxsched.core.victims import Victim
from fluxsched.core.witness import Booking, allowed_at, hidden

Start = Callable[[Group, Fit, bool, dict[int, Placement] | None], None]


class Preemption:
    def __init__(self, books: Books, gangs: Gangs) -> None:
        self._books, self._gangs = books, gangs
        self.pauses = Pauses(books, self._not_paused)
        self.candidates = Candidates(books, gangs, self.pauses)
        self.claims: dict[int, Claim] = {}
        self.foresight = Foresight(books, self.candidates, self.pauses, self.claims)
        self._stale = False  # something has happened that may let a group preempt
        self._again = False  # jobs have started, so the heads may be others: look again after this round
        self._hopeless: set[Group] = set()  # searched for in vain since there was last more room
        self._ripening: list[tuple[float, int]] = []
        self._hopefuls: list[Key] = []  # a heap

    @property
    def active(self) -> bool:
        return bool(self.candidates.all or self.pauses.paused or self.claims or self.pauses.leaving)

    @property
    def wake_at(self) -> float:
        if not self.active:
            return inf
        if self._seeking:
            return -inf
        return min(self.pauses.wake_at, self._ripening[0][0] if self._ripening else inf)

    @property
    def _seeking(self) -> bool:
        return self._stale or self._again or bool(self._hopefuls)

    def notice(self, more_room: bool) -> None:
        self._stale = True
        if more_room and self._hopeless:
            self._hopeless.clear()
        if more_room and self.foresight.known:
            self.foresight.more_room()

    def claim_of(self, group: Group) -> Claim | None:
        claim = self.claims.get(group.id)
        return claim if claim and claim.group is group else None

    def granted(self, holding: Holding) -> None:
        ripe_at = self.candidates.add(holding)
        self._again = True
        if ripe_at < inf:
            self._books.planner.rule.foresee = self.foresight.booking
        if self._books.now < ripe_at < inf:
            if len(self._ripening) > 2 * len(self.candidates.all) + 64:
                self._ripening = [entry for entry in self._ripening if entry[1] in self.candidates.all]
                heapify(self._ripening)
            heappush(self._ripening, (ripe_at, holding.id))

    def next_after(self, group: Group, in_order: bool) -> bool:
        """The planner has started a group. Returns whether any that could preempt is still to be seen."""
        self._again = True
        if in_order:
            self.foresight.known.clear()
        self._hope_for(self._books.planner.queue.lanes[group.shape].first)
        return bool(self._hopefuls)

    def _hope_for(self, key: Key | None) -> None:
        if key and -key[0] > self.candidates.lowest_priority:
            heappush(self._hopefuls, key)

    def ended(self, job: int) -> None:
        self.candidates.drop(job)
        self.pauses.ended(job)
        if not self.candidates.all:
            self._books.planner.rule.foresee = None

    def _not_paused(self, holding: Holding) -> None:
        """A job is ended because its pause failed. If its gang needs it, the gang's other victims go too."""
        gang, pauses = self._gangs.of(holding), self.pauses
        self.notice(more_room=True)
        if gang is None:
            return
        staying = [each for job, each in gang.running.items() if job not in pauses.leaving]
        if not gang.suffices(staying):
            for each in staying:
                if each.id in pauses.paused and pauses.paused[each.id].note:
                    pauses.evict(each, pauses.leaving[holding.id].note, may_hibernate=False)
            gang.ending = all(job in pauses.leaving for job in gang.running)
            self._gangs.mark(gang)

    def drop_claim(self, group: Group) -> None:
        del self.claims[group.id]
        self._books.planner.rebook(holder_of(group.id), 0, NOTHING)
        self.notice(more_room=True)

    def _kept(self, claim: Claim) -> Placement:
        tenure = self._books.board.tenures.get(holder_of(claim.group.id))
        return tenure[2] if tenure else NOTHING

    def _missing(self, claim: Claim) -> Placement:
        return self._books.machine.minus(claim.target, self._kept(claim))

    def _wanted(self) -> Placement:
        return self._books.machine.join(self._missing(claim) for claim in self.claims.values())

    def keep(self) -> None:
        """Keep what has come free for its claimant, before anybody else can take it."""
        self.pauses.check_deadlines()
        for job in [job for job, gone_by in self.pauses.freeing.items() if gone_by <= self._books.now]:
            del self.pauses.freeing[job]  # a node of it is stuck, and is no longer waited for
            self.notice(more_room=True)
        for claim in self.claims.values():
            self._keep(claim)

    def _keep(self, claim: Claim) -> None:
        books, group = self._books, claim.group
        if freed := books.board.view.available(self._missing(claim)):
            kept = books.machine.join([self._kept(claim), freed])
            books.planner.rebook(holder_of(group.id), books.now + group.duration, kept)

    def collect(self, start: Start) -> None:
        """Start the claimants that have all of their room."""
        for claim in list(self.claims.values()):
            self._collect(claim, start)

    def _collect(self, claim: Claim, start: Start) -> None:
        books, machine, group = self._books, self._books.machine, claim.group
        allowed = books.allowed_now(group)
        if not claim.target.ranks <= allowed:
            self._requeue(group)
            return
        self._keep(claim)
        missing = self._missing(claim)
        lent = {}
        for job, paused in self.pauses.paused.items():
            if paused.state == "paused" and (
                loan := machine.common(missing, self.pauses.lendable(books.running[job]))
            ):
                lent[job] = loan
                missing = machine.minus(missing, loan)
        fit: Fit | None = claim.fit
        if missing:
            fit, lent = self._elsewhere(claim, allowed), {}
        if fit:
            self.drop_claim(group)
            start(group, fit, False, lent)
            books.planner.rule.disturb()
        elif not self._is_coming(missing):
            self._requeue(group)

    def _is_coming(self, missing: Placement) -> bool:
        """Whether a job that is still giving way has some of what is missing."""
        pausing = [job for job, each in self.pauses.paused.items() if each.state == "pausing"]
        ranks = missing.ranks
        going = [*self.pauses.leaving, *self.pauses.freeing, *pausing]
        return any(self._books.running[job].placement.touches(ranks) for job in going)

    def requeue_all(self) -> None:
        """The machine has changed. Each claimant claims again, counting the victims already going."""
        for claim in list(self.claims.values()):
            self._requeue(claim.group)

    def _requeue(self, group: Group) -> None:
        self.drop_claim(group)
        self._books.planner.add(group)

    def _elsewhere(self, claim: Claim, allowed: BitMap) -> Fit | None:
        """Room that has come free by itself, if no job ahead could want it."""
        books, group = self._books, claim.group
        view, kept, key = books.board.view, self._kept(claim), group.key()
        pools = books.planner.queue.touching(allowed)
        contested = union(pool.ranks for pool in pools if pool.fronts and pool.fronts[0] < key)
        view.give(kept)
        fit = group.shape.attempt(view, allowed - contested)
        view.take(kept)
        return fit

    def seek(self, budget: Budget, start: Start, planned: bool) -> None:
        """Look for victims for each group that might have some, in queue order.

        Until the planner has run (`planned`), stop at a group that fits as things are: it chooses first.
        """
        books = self._books
        while self._ripening and self._ripening[0][0] <= books.now:
            if heappop(self._ripening)[1] in self.candidates.all:
                self.notice(more_room=True)
        planner, queue = books.planner, books.planner.queue
        if self._stale or (self._again and planned and not self._hopefuls):
            self._hopefuls = sorted(queue.fronts(self.candidates.lowest_priority))
            self._stale = self._again = False
        while self._hopefuls and budget.steps > 0:
            key = self._hopefuls[0]
            group, shorter = key[5], None
            if group.queued and not (lane := queue.lanes[group.shape]).aside:
                if group in self._hopeless:
                    shorter = self._shorter(group, lane, [])
                elif not planned and self._starts_unaided(key, lane.pool):
                    return
                elif not self.candidates.could_make_room(group, lane.pool.usable):
                    budget.steps -= 1
                else:
                    budget.steps -= 9 + len(self.candidates.all) // 4
                    protected, found = self._search(group, lane.pool, books.settings.overdue_grace)
                    if protected is None and not planned and not planner.rule.idle():
                        return
                    if found:
                        self._claim(group, *found, start)
                    elif protected is not None:
                        shorter = self._shorter(group, lane, protected)
                        if not protected:
                            self._hopeless.add(group)
            heappop(self._hopefuls)
            self._hope_for(shorter)

    def _starts_unaided(self, key: Key, pool: Pool) -> bool:
        books, group = self._books, key[5]
        fit = group.shape.attempt(books.board.view, allowed_at(books.board, group, pool, books.now))
        return bool(fit) and books.planner.would_start(key, pool, books.now)

    def _search(
        self, group: Group, pool: Pool, lag: float
    ) -> tuple[list[Booking] | None, tuple[list[Victim], Fit] | None]:
        """Victims take `lag` to go, and the group must still end before the reservations on its nodes."""
        books = self._books
        protected = books.planner.rule.protected(group.key(), pool, books.now, lag)
        found = None if protected is None else self._find(group, pool, protected, lag)
        if found and (books.board.calendar.ends or not books.planner.queue.leads(group.key(), pool)):
            terms = [each.ask.preemption for victim in found[0] for each in victim.jobs if each.ask]
            grace = max((each.grace for each in terms if each and each.mode == "hibernate"), default=0)
            if grace + books.settings.overdue_grace > lag:
                return self._search(group, pool, grace + books.settings.overdue_grace)
        return protected, found

    def _shorter(self, group: Group, lane: Lane, protected: list[Booking]) -> Key | None:
        """The first job of the same shape that would end before one of the reservations in its way."""
        now, calendar = self._books.now + self._books.settings.overdue_grace, self._books.board.calendar
        starts = [each.start for each in calendar.barring(now, now + group.duration, group.shape.guest)]
        limit = max([*starts, *(each.start for each in protected)], default=now) - now
        return lane.first_within(min(limit, nextafter(group.duration, 0))) if limit > 0 else None

    def _find(
        self, group: Group, pool: Pool, protected: list[Booking], lag: float
    ) -> tuple[list[Victim], Fit] | None:
        books, now = self._books, self._books.now
        machine, board = books.machine, books.board
        allowed = board.calendar.allow(pool.usable, now, now + lag + group.duration, group.shape.guest)
        with hidden(board.view, allowed, protected) as allowed:
            view = board.view.copy()
        barred = self._wanted()
        for booking in protected:
            barred = machine.cover(barred, Placement(NO_RANKS, booking.witness.shares))
        return self.candidates.find(group, view, allowed, barred)

    def _claim(self, group: Group, victims: list[Victim], fit: Fit, start: Start) -> None:
        books = self._books
        target = books.machine.join(fit)
        if books.board.view.covers(target):
            return  # it needs nobody's room, so when it starts is for the policy to say
        note = f"preempted for job {group.id}, which has priority {group.priority}"
        going = []
        for victim in victims:
            jobs = victim.jobs
            if victim.firm and (gang := self._gangs.of(jobs[0])):
                # Members above the minimum are of no use without it.
                jobs = tuple(each for job, each in gang.running.items() if job in self.candidates.all)
                gang.ending = not victim.lends
                self._gangs.mark(gang)
            going += [(holding, victim.lends) for holding in jobs]
        for holding, lends in sorted(going, key=lambda each: each[1]):
            if holding.id in self.pauses.leaving:
                continue
            if lends and self.candidates.all[holding.id].pausable:
                self.pauses.pause(holding.id, note)
            else:
                self.pauses.evict(holding, note)
        books.planner.remove(group)
        ids = list(dict.fromkeys(each.id for each, _ in going))
        claim = self.claims[group.id] = Claim(group, fit, target, ids, books.now)
        self.notice(more_room=True)
        self._collect(claim, start)

    def resume(self) -> None:
        if self.pauses.paused and not self._seeking:
            self.pauses.resume(self._wanted())

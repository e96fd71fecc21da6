"""One gang's members, counted so that no question about it has to visit them."""

from collections import Counter
from itertools import islice
from math import inf

from pyroaring import BitMap
from sortedcontainers import SortedKeyList

from fluxsched.core.jobs.job import PendingJob, RunningJob
from fluxsched.core.model.allocation import FLOOR, Owner
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.core.resources.cluster import union
from fluxsched.formats.errors import quoted
from fluxsched.formats.request import GangTerms, Request

GangKey = tuple[int, str]  # user and name


class GangEntry(QueueEntry, gc=True, kw_only=True):
    """A gang in the queue."""

    gang: GangKey
    terms: GangTerms
    members: list[PendingJob]
    member_ids: set[int]
    full: set[tuple[str, Request]]

    def covers(self, job: PendingJob) -> bool:
        """Whether a new member leaves the entry as it is: it has enough like it, and ahead of it."""
        return (job.ask.role, job.ask.request) in self.full and job.priority <= self.priority


def _strictness(terms: GangTerms) -> tuple[int, int, bool, str]:
    return terms.min, len(terms.roles), bool(terms.floor), repr(terms)


class Gang:
    def __init__(self, key: GangKey, terms: GangTerms) -> None:
        self.key = key
        self.terms = terms
        self._terms: Counter[GangTerms] = Counter()
        self._by_strictness = SortedKeyList(key=_strictness)
        self.waiting: dict[int, PendingJob] = {}
        self.parked: dict[str, dict[int, PendingJob]] = {}  # by role: waiting, and not queued on their own
        self.single: dict[int, PendingJob] = {}  # waiting, and queued on their own
        self.impossible: dict[int, float] = {}  # when each takes the gang with it
        self.running: dict[int, RunningJob] = {}
        self.running_roles: Counter[str] = Counter()
        self._single_roles: Counter[str] = Counter()
        self.lost: Counter[str] = Counter()
        self.entry: GangEntry | None = None
        self.deadline: float | None = None
        self.floor_until: float | None = None
        self.floor_owner = Owner(FLOOR, 0)
        self.timer = inf
        self.ending = False  # it is being preempted whole
        self.recovering = False  # it was found short of its minimum at a start
        self.stale = False  # the machine has changed since its shapes were made

    def count_terms(self, terms: GangTerms, change: int) -> None:
        """Where members disagree, the strictest terms hold."""
        self._terms[terms] += change
        if not self._terms[terms]:
            del self._terms[terms]
            self._by_strictness.remove(terms)
        elif self._terms[terms] == change:
            self._by_strictness.add(terms)
        if self._terms:
            self.terms = self._by_strictness[-1]

    def forget_history(self) -> None:
        """For one with only parked members: be as a gang that they have just joined."""
        self.timer, self.parked = inf, {}
        for job in self.waiting.values():
            self.add_waiting(job)

    def add_waiting(self, job: PendingJob) -> None:
        self.waiting[job.id] = self.parked.setdefault(job.ask.role, {})[job.id] = job

    def drop_waiting(self, job: PendingJob) -> None:
        if job.id in self.single:
            self.set_single(job, False)
        del self.waiting[job.id], self.parked[job.ask.role][job.id]
        self.impossible.pop(job.id, None)

    def set_single(self, job: PendingJob, single: bool) -> None:
        parked = self.parked[job.ask.role]
        source, target = (parked, self.single) if single else (self.single, parked)
        target[job.id] = source.pop(job.id)
        self._single_roles[job.ask.role] += 1 if single else -1

    def add_running(self, job: RunningJob) -> None:
        assert job.ask
        self.running[job.id] = job
        self.running_roles[job.ask.role] += 1
        if self.lost[job.ask.role]:
            self.lost[job.ask.role] -= 1

    def drop_running(self, job: RunningJob) -> None:
        assert job.ask
        del self.running[job.id]
        self.running_roles[job.ask.role] -= 1

    def ranks(self) -> BitMap:
        return union(job.placement.ranks for job in self.running.values())

    def _most(self, role: str) -> int | None:
        return next((each.max for each in self.terms.roles if each.name == role), None)

    def room(self, role: str) -> int | None:
        """How many more of a role may be queued; None: any number."""
        most = self._most(role)
        return None if most is None else max(0, most - self.running_roles[role] - self._single_roles[role])

    def _usable(self) -> Counter[str]:
        counts = Counter({role: len(parked) for role, parked in self.parked.items()})
        counts.subtract(self.waiting[job].ask.role for job in self.impossible)
        return Counter({role: min(count, self._most(role) or count) for role, count in counts.items()})

    def _meets_minimum(self, by_role: Counter[str]) -> bool:
        return by_role.total() >= self.terms.min and all(
            by_role[role.name] >= role.min for role in self.terms.roles
        )

    def complete(self) -> bool:
        return self._meets_minimum(self._usable())

    def further(self, most: int) -> list[PendingJob]:
        """Up to `most` of the waiting members that could join once the oldest have made up the minimum."""
        least = {role.name: role.min for role in self.terms.roles}
        missing = self.terms.min - sum(least.values())
        beyond = [
            job
            for role, parked in self.parked.items()
            for job in islice(
                islice(parked.values(), self._most(role)),
                least.get(role, 0),
                least.get(role, 0) + missing + most,
            )
        ]
        return sorted(beyond, key=PendingJob.own_key)[missing : missing + most]

    def suffices(self, members: list[RunningJob]) -> bool:
        return self._meets_minimum(Counter(each.ask.role for each in members if each.ask))

    def shortfall(self) -> str:
        usable = self._usable()
        short = [role for role in self.terms.roles if usable[role.name] < role.min]
        roles = "".join(f", {usable[role.name]} of {role.min} {quoted(role.name)}" for role in short[:3])
        return f"{usable.total()} of {self.terms.min} members{roles}"

    def gaps(self) -> Counter[str | None]:
        """How many members a running gang lacks, by role. None stands for any role."""
        gaps: Counter[str | None] = Counter(
            {role.name: role.min - self.running_roles[role.name] for role in self.terms.roles}
        )
        for role, count in self.lost.items():
            gaps[role] = max(gaps[role], count)
        gaps = +gaps
        gaps[None] = self.terms.min - len(self.running) - gaps.total()
        return +gaps

"""Caps on what one user holds. The scheduler is asked only for jobs that fit under them together."""

from collections import Counter
from collections.abc import Callable, Iterable
from operator import add, sub

from msgspec import Struct
from sortedcontainers import SortedList

from fluxsched.api.transport.users import user_id
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.manager.job import StoredJob, Totals, total
from fluxsched.manager.settings import Caps, ManagerSettings

_NOUNS = ("nodes", "cores", "GPUs")
_NODES, _CORES, _GPUS = range(3)
_NO_CAP = 2**63


class UserCaps:
    def __init__(self, settings: ManagerSettings) -> None:
        self._default = _limits(settings.caps, None)
        self._by_user = {
            user_id(user): _limits(caps, self._default) for user, caps in settings.user_caps.items()
        }
        self.admissions: dict[int, Admission] = {}

    def of(self, user: int) -> Totals | None:
        return self._by_user.get(user, self._default)


def _limits(caps: Caps, default: Totals | None) -> Totals | None:
    given = (caps.nodes, caps.cores, caps.gpus)
    if given == (None, None, None):
        return default
    fallback = default or (_NO_CAP,) * 3
    return Totals(*(other if cap is None else cap for cap, other in zip(given, fallback, strict=True)))


def excess(needed: tuple[int, int, int], cap: Totals) -> str:
    """Why this can never be held under the cap, or nothing if it can."""
    for noun, amount, most in zip(_NOUNS, needed, cap, strict=True):
        if amount > most:
            return f"it needs {amount} {noun}, and its user's cap is {most}"
    return ""


def _place(job: StoredJob) -> tuple[int, float, int]:
    return -job.record.priority, job.record.t_submit, job.record.id


class _Party(Struct, order=True, gc=False):
    """Jobs that pass the cap together: a plain job, a gang's minimum, or one further member."""

    place: tuple[float, ...]
    size: tuple[int, int, int]
    jobs: list[StoredJob]
    with_gpus: bool
    admitted: bool = False


class Admission:
    """One user's queue, split at the cap. Only a job without GPUs overtakes, and only one that lacks GPUs.

    So there are two lanes, each an admitted front and a waiting rest, and a change only moves the splits.
    """

    def __init__(self, cap: Totals) -> None:
        self._cap = cap
        self._admitted: tuple[SortedList[_Party], ...] = (SortedList(), SortedList())  # by `with_gpus`
        self._waiting: tuple[SortedList[_Party], ...] = (SortedList(), SortedList())
        self._parties: dict[int | str, list[_Party]] = {}  # by job id or gang name
        self.doomed: list[tuple[StoredJob, str]] = []  # members of gangs that could never pass, to be denied
        self._asked = [0, 0, 0]  # what the admitted need together
        self._moved: dict[tuple[float, ...], _Party] = {}

    def update(
        self, changed: list[StoredJob], held: Totals, members: Callable[[str], Iterable[StoredJob]]
    ) -> list[tuple[StoredJob, str]]:
        """The jobs whose verdict may have changed, each with why it must wait, or with nothing."""
        verdicts: list[tuple[StoredJob, str]] = []
        for key, job in {job.record.gang or job.record.id: job for job in changed}.items():
            for party in self._parties.pop(key, ()):
                self._take_out(party)
            jobs = members(key) if isinstance(key, str) else [job]
            self._line_up(key, [each for each in jobs if _counts(each)], verdicts)
        reasons = self._balance([most - amount for most, amount in zip(self._cap, held, strict=True)])
        moved, self._moved = self._moved, {}
        for party in moved.values():
            verdicts += [(job, "" if party.admitted else reasons[party.with_gpus]) for job in party.jobs]
        return verdicts

    def _line_up(self, key: int | str, jobs: list[StoredJob], verdicts: list[tuple[StoredJob, str]]) -> None:
        waiting = [job for job in jobs if job.record.R is None]
        if not waiting:
            return
        split = _split_gang(jobs) if isinstance(key, str) else (waiting, [])
        if split and isinstance(key, str) and excess(total(split[0]), self._cap):
            split = _split_gang(sorted(jobs, key=lambda job: job.size[::-1]))  # the smallest may still pass
            if split and (why := excess(total(split[0]), self._cap)):
                self.doomed += [(job, why) for job in waiting]
                return
        if not split:  # the scheduler is told of an incomplete gang, so that it can time out
            verdicts += [(job, "") for job in waiting]
            return
        place, with_gpus = min(map(_place, waiting)), any(job.record.gpus for job in waiting)
        for number, together in enumerate(filter(None, [split[0], *([job] for job in split[1])])):
            party = _Party((*place, number), total(together), together, with_gpus)
            if why := excess(party.size, self._cap):
                verdicts += [(job, why) for job in together]
            else:
                front = self._admitted[with_gpus]
                self._put(party, admitted=bool(front) and party < front[-1])
                self._parties.setdefault(key, []).append(party)

    def _balance(self, room: list[int]) -> list[str]:
        """Move the splits until the admitted fit and no more would. Returns why each lane stops."""
        for resource in (_GPUS, _CORES, _NODES):
            while self._asked[resource] > max(0, room[resource]):
                fronts = self._admitted[True:] if resource == _GPUS else self._admitted
                self._move(max(front[-1] for front in fronts if front))
        reasons = ["", ""]
        while heads := [
            rest[0] for rest, why in zip(self._waiting, reasons, strict=True) if rest and not why
        ]:
            head = min(heads)
            short = [at for at, more in enumerate(head.size) if more and self._asked[at] + more > room[at]]
            others = self._admitted[not head.with_gpus]
            if not short:
                self._move(head)
            elif _GPUS in short:
                reasons[True] = self._at_cap(_GPUS)
            elif others and head < others[-1]:
                self._move(others[-1])
            else:
                reasons = [why or self._at_cap(short[0]) for why in reasons]
        return reasons

    def _at_cap(self, resource: int) -> str:
        return f"its user is at the cap of {self._cap[resource]} {_NOUNS[resource]}"

    def _move(self, party: _Party) -> None:
        self._take_out(party)
        self._put(party, not party.admitted)

    def _put(self, party: _Party, admitted: bool) -> None:
        party.admitted, self._moved[party.place] = admitted, party
        (self._admitted if admitted else self._waiting)[party.with_gpus].add(party)
        if admitted:
            self._asked = list(map(add, self._asked, party.size))

    def _take_out(self, party: _Party) -> None:
        (self._admitted if party.admitted else self._waiting)[party.with_gpus].remove(party)
        if party.admitted:
            self._asked = list(map(sub, self._asked, party.size))


def _counts(job: StoredJob) -> bool:
    return not job.record.held and job.record.t_end is None


def _split_gang(members: list[StoredJob]) -> tuple[list[StoredJob], list[StoredJob]] | None:
    """The waiting members that make up the minimum, and the rest. None while it is incomplete."""
    terms = parse_jobspec(members[0].jobspec).gang
    assert terms is not None
    running = Counter(job.record.role for job in members if job.record.R)
    missing = Counter({role.name: role.min for role in terms.roles}) - running
    essential: list[StoredJob] = []
    extra: list[StoredJob] = []
    for job in members:
        if job.record.R is None:
            (essential if missing[job.record.role] > 0 else extra).append(job)
            missing[job.record.role] -= 1
    short = max(0, terms.min - running.total() - len(essential))
    if +missing or short > len(extra):
        return None
    return essential + extra[:short], extra[short:]

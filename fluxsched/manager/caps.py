"""Caps on what one user holds. The scheduler is asked only for jobs that fit under them together."""

from collections import Counter
from collections.abc import Collection, Iterable

from fluxsched.api.users import user_id
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.manager.job import StoredJob, Totals, total
from fluxsched.manager.settings import Caps, ManagerSettings

_NOUNS = ("nodes", "cores", "GPUs")
_NO_CAP = 2**63


class UserCaps:
    def __init__(self, settings: ManagerSettings) -> None:
        self._default = _limits(settings.caps, None)
        self._by_user = {
            user_id(user): _limits(caps, self._default) for user, caps in settings.user_caps.items()
        }
        self.admissions: dict[int, Admission] = {}  # each user's latest

    def begin(self, user: int, held: Totals) -> "Admission":
        self.admissions[user] = Admission(held, self.of(user) or Totals())
        return self.admissions[user]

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


class Admission:
    """One pass down one user's queue, in which no job overtakes another for the same resource."""

    def __init__(self, held: Totals, cap: Totals) -> None:
        self._cap = cap
        self._room = [most - amount for most, amount in zip(cap, held, strict=True)]
        self._verdicts: dict[tuple[int, int, int], str] = {}  # room only shrinks, so a refusal stands
        self._last_place, self._last_id = (-_NO_CAP, 0.0, 0), 0

    def can_go_on_with(self, jobs: Iterable[StoredJob]) -> bool:
        """Whether these are all new and at the back, so that a flood of submits needs no new pass."""
        return all(
            job.record.id > self._last_id
            and job.record.state == "pending"
            and not job.record.gang
            and _place(job) > self._last_place
            for job in jobs
        )

    def hold_back(self, jobs: Collection[StoredJob]) -> dict[int, str]:
        """Which of these jobs must wait, and why."""
        self._last_id = max((job.record.id for job in jobs), default=self._last_id)
        eligible = [job for job in jobs if not job.record.held]
        gangs: dict[str, list[StoredJob]] = {}
        for job in eligible:
            if job.record.gang:
                gangs.setdefault(job.record.gang, []).append(job)
        queue = sorted([job for job in eligible if job.record.R is None], key=_place)
        self._last_place = _place(queue[-1]) if queue else self._last_place
        reasons: dict[int, str] = {}
        for job in queue:
            if not job.record.gang:
                reasons[job.record.id] = self._admit(job.size)
            elif (members := gangs.pop(job.record.gang, None)) and (split := _split_gang(members)):
                essential, extra = split
                reason = self._admit(total(essential))
                reasons |= {member.record.id: reason for member in essential}
                reasons |= {member.record.id: reason or self._admit(member.size) for member in extra}
        return reasons

    def _admit(self, needed: tuple[int, int, int]) -> str:
        """Take the room, or say why not."""
        if reason := self._verdicts.get(needed) or excess(needed, self._cap):
            return reason
        short = [at for at in range(3) if needed[at] and needed[at] > self._room[at]]
        if not short:
            self._room = [left - amount for left, amount in zip(self._room, needed, strict=True)]
            return ""
        for at in short:
            self._room[at] = 0
        self._verdicts[needed] = f"its user is at the cap of {self._cap[short[0]]} {_NOUNS[short[0]]}"
        return self._verdicts[needed]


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

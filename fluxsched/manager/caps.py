"""Caps on what one user holds. The scheduler is asked only for jobs that fit under them together."""

from collections import Counter
from collections.abc import Iterable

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

    def of(self, user: int) -> Totals | None:
        return self._by_user.get(user, self._default)


def _limits(caps: Caps, default: Totals | None) -> Totals | None:
    given = (caps.nodes, caps.cores, caps.gpus)
    if given == (None, None, None):
        return default
    fallback = default or (_NO_CAP,) * 3
    return Totals(*(other if cap is None else cap for cap, other in zip(given, fallback, strict=True)))


def excess(needed: Totals, cap: Totals) -> str:
    """Why this can never be held under the cap, or nothing if it can."""
    for noun, amount, most in zip(_NOUNS, needed, cap, strict=True):
        if amount > most:
            return f"it needs {amount} {noun}, and its user's cap is {most}"
    return ""


def hold_back(jobs: Iterable[StoredJob], held: Totals, cap: Totals) -> dict[int, str]:
    """Which of one user's jobs must wait, and why. None overtakes another for the same resource."""
    room = [most - amount for most, amount in zip(cap, held, strict=True)]
    reasons = [f"its user is at the cap of {most} {noun}" for most, noun in zip(cap, _NOUNS, strict=True)]
    waiting: dict[int, str] = {}
    for unit, leader in _units(jobs):
        needed = total([job.record for job in unit])
        reason = waiting.get(leader) or excess(needed, cap)
        if not reason and (short := [at for at in range(3) if needed[at] and needed[at] > room[at]]):
            reason = reasons[short[0]]
            for at in short:
                room[at] = 0
        if reason:
            waiting.update((job.record.id, reason) for job in unit)
        else:
            room = [left - amount for left, amount in zip(room, needed, strict=True)]
    return waiting


def _units(jobs: Iterable[StoredJob]) -> list[tuple[list[StoredJob], int]]:
    """What starts together, in queue order, each with a job that must be admitted before it (or 0)."""
    gangs: dict[str, list[StoredJob]] = {}
    queue = []
    for job in jobs:
        if job.record.R is None and not job.record.held:
            queue.append(job)
        if job.record.gang and not job.record.held:
            gangs.setdefault(job.record.gang, []).append(job)
    queue.sort(key=lambda job: (-job.record.priority, job.record.t_submit, job.record.id))
    units: list[tuple[list[StoredJob], int]] = []
    for job in queue:
        if not job.record.gang:
            units.append(([job], 0))
        elif (members := gangs.pop(job.record.gang, None)) and (split := _split_gang(members)):
            essential, extra = split
            units += [(essential, 0)] if essential else []
            units += [([member], essential[0].record.id if essential else 0) for member in extra]
    return units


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

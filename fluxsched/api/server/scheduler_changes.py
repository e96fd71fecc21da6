"""The scheduler's methods that change something: reservations, drained GPUs and pauses by hand.

Each is stored before it is answered. One that cannot be stored is undone, so that a refusal stays a refusal.
"""

import time
from itertools import count
from typing import Protocol

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Handlers
from fluxsched.api.server import scheduler_views as views
from fluxsched.core import STOPPED, Core, Event, events, status
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.errors import quoted
from fluxsched.formats.targets import select_targets


class Scheduler(Protocol):
    @property
    def core(self) -> Core | None: ...

    def tell(self, event: Event) -> bool:
        """Returns whether what the event stored is on disk."""


def core_of(scheduler: Scheduler) -> Core:
    if (core := scheduler.core) is None:
        raise ApiError(
            Code.WRONG_STATE,
            "the scheduler is not connected to its job manager, or is on standby; see its log",
        )
    return core


def unknown_job(job_id: int) -> ApiError:
    return ApiError(
        Code.NOT_FOUND, f"job {job_id} neither runs nor waits for resources: it has ended, or is held"
    )


class SchedulerChanges:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def handlers(self) -> Handlers:
        return {method: getattr(self, method.name) for method in wire.METHODS if method.owner_only}

    def _store(self, what: str, event: Event, *undoing: Event) -> None:
        if not self._scheduler.tell(event):
            for each in undoing:
                self._scheduler.tell(each)
            raise ApiError(
                Code.STORAGE, f"{what} could not be stored, so nothing has changed: free some disk space"
            )

    def reserve(self, caller: Caller, wish: wire.Reserve) -> wire.Reservation:
        core = core_of(self._scheduler)
        if (wish.end is None) == (wish.duration is None):
            raise ApiError(Code.INVALID_PARAMS, "a reservation needs either an end or a duration")
        start = time.time() if wish.start is None else wish.start
        end = start + parse_duration(wish.duration) if wish.end is None else wish.end
        ranks = select_targets(wish.targets, core.cluster.ranks, core.cluster.hosts) if wish.targets else None
        name = wish.name or _free_name(core)
        event = events.Reserve(name, start, end, ranks, wish.nodes, tuple(wish.users), wish.force)
        self._store("the reservation", event, events.Unreserve(name))
        made = views.reservation(core, core.reservations[name])
        made.running = status.overrunning(core, core.reservations[name]) if wish.force else []
        return made

    def unreserve(self, caller: Caller, wish: wire.ReservationRef) -> api.Done:
        if (old := core_of(self._scheduler).reservations.get(wish.name)) is None:
            raise ApiError(
                Code.NOT_FOUND,
                f"there is no reservation named {quoted(wish.name)}: see `fluxsched reserve list`",
            )
        again = events.Reserve(old.name, old.start, old.end, old.ranks, 0, old.users, force=True)
        self._store("the deletion", events.Unreserve(wish.name), again)
        return api.Done()

    def pause(self, caller: Caller, wish: wire.AnyJob) -> api.Done:
        if not core_of(self._scheduler).job(wish.id):
            raise unknown_job(wish.id)
        self._store("the pause", events.Pause(wish.id))  # a stop that is not stored is never sent
        return api.Done()

    def resume(self, caller: Caller, wish: wire.AnyJob) -> api.Done:
        if (state := status.state_of(core_of(self._scheduler), wish.id)) is None:
            raise unknown_job(wish.id)
        if state not in STOPPED:
            raise ApiError(Code.WRONG_STATE, f"job {wish.id} is not paused")
        self._scheduler.tell(events.Resume(wish.id))
        return api.Done()


def _free_name(core: Core) -> str:
    """r1, r2 and so on, without trying each of many that are taken."""
    taken = core.reservations
    names = (f"r{number}" for number in count(1 if len(taken) < 100 else len(taken)))
    return next(name for name in names if name not in taken)

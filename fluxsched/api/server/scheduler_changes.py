"""The scheduler's methods that change something: reservations, drained GPUs and pauses by hand.

Each is stored before it is answered. One that cannot be stored is undone, so that a refusal stays a refusal.
"""

import time
from itertools import count
from typing import Protocol

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Handlers
from fluxsched.api.server import scheduler_machine as machine
from fluxsched.api.server import scheduler_views as views
from fluxsched.core import STOPPED, Cluster, Core, Event, StartPredictor, events, status
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.errors import quoted
from fluxsched.formats.idset import format_mask, parse_idset
from fluxsched.formats.targets import select_targets
from fluxsched.formats.topology import Device

MAX_GPUS = 4096  # in one request, each of which is stored


class Scheduler(Protocol):
    predictor: StartPredictor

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
        again = events.Reserve(old.name, old.start, old.end, old.ranks, old.count, old.users, force=True)
        self._store("the deletion", events.Unreserve(wish.name), again)
        return api.Done()

    def drain_gpus(self, caller: Caller, wish: wire.Gpus) -> wire.DrainedDevices:
        cluster = core_of(self._scheduler).cluster
        gpus = _gpus(cluster, wish)
        self._store("the drain", events.Drain(gpus, wish.reason), *_as_they_are(cluster, gpus))
        return machine.drained(cluster, gpus)

    def undrain_gpus(self, caller: Caller, wish: wire.Gpus) -> api.Done:
        cluster = core_of(self._scheduler).cluster
        gpus = _gpus(cluster, wish)
        self._store("the undrain", events.Undrain(gpus), *_as_they_are(cluster, gpus))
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


def _gpus(cluster: Cluster, wish: wire.Gpus) -> tuple[Device, ...]:
    ranks, ids = select_targets(wish.targets, cluster.ranks, cluster.hosts), parse_idset(wish.gpus)
    if not 0 < len(ranks) * len(ids) <= MAX_GPUS:
        raise ApiError(Code.INVALID_PARAMS, f"name 1 to {MAX_GPUS} GPUs at once, not {len(ranks) * len(ids)}")
    for rank in ranks:
        has = cluster.type_of[rank].gpu_ids
        if missing := [each for each in ids if not has >> each & 1]:
            instead = f"its GPUs are {format_mask(has)}" if has else "it has none"
            raise ApiError(Code.NOT_FOUND, f"{cluster.hosts.name(rank)} has no GPU {missing[0]}: {instead}")
    return tuple(Device(machine.GPU, str(each), rank) for rank in ranks for each in ids)


def _as_they_are(cluster: Cluster, devices: tuple[Device, ...]) -> list[Event]:
    """The events that bring these devices back to their present state."""
    by_reason: dict[str, list[Device]] = {}
    for device in filter(cluster.drained.__contains__, devices):
        by_reason.setdefault(cluster.drained[device], []).append(device)
    return [events.Undrain(devices), *(events.Drain(tuple(some), why) for why, some in by_reason.items())]


def _free_name(core: Core) -> str:
    """r1, r2 and so on, without trying each of many that are taken."""
    taken = core.reservations
    names = (f"r{number}" for number in count(1 if len(taken) < 100 else len(taken)))
    return next(name for name in names if name not in taken)

"""The methods of launchers and their keepers. Each acts only on its caller's own jobs."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Raw

from fluxsched.api.schema import messages as api
from fluxsched.api.schema.batch_messages import Demand, Poll, Report, Take, Taken
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Later
from fluxsched.formats.errors import quoted
from fluxsched.manager import launching
from fluxsched.manager.job import StoredJob
from fluxsched.manager.methods.base import Methods
from fluxsched.manager.service import ManagerService
from fluxsched.manager.stations import Place, Station

T = TypeVar("T")


class _Open(Generic[T]):
    """A request that waits for news, or for its time to run out."""

    def __init__(self, timeout: float, expire: Callable[[], object]) -> None:
        self.later: Later[T] = Later()
        self._timer = asyncio.get_running_loop().call_later(timeout, expire)

    def answer(self, result: T | ApiError) -> None:
        self._timer.cancel()
        self.later.resolve(result)


class _Launcher:
    def __init__(self) -> None:
        self.poll: _Open[Demand] | None = None
        self.offered: set[int] = set()  # the jobs that it has been asked to make keepers for


class LauncherMethods(Methods):
    def __init__(self, service: ManagerService) -> None:
        super().__init__(service)
        self._launchers: dict[Place, dict[Caller, _Launcher]] = {}
        self._takers: dict[Place, dict[Caller, tuple[str, _Open[Taken]]]] = {}
        self._keepers: dict[Caller, Place] = {}
        service.after_settling = self._dispatch
        service.after_going_back.append(self._refuse_takers)

    def host(self, named: str) -> str:
        resources = self._manager.targets.resources
        if not named and len(resources.ranks) == 1:
            return resources.hosts.name(resources.ranks.min())
        if not named:
            raise ApiError(
                Code.INVALID_PARAMS, "the daemon has several hosts: name the one that is to execute"
            )
        ranks = resources.hosts.ranks(named)
        if not ranks or resources.hosts.name(ranks.min()) != named:
            raise ApiError(Code.NOT_FOUND, f"there is no host {quoted(named)}")
        return named

    def is_served(self, place: Place) -> bool:
        return place in self._launchers

    def unserved(self, user: int) -> list[str]:
        places = self._manager.stations.at
        return [host for owner, host in places if owner == user and not self.is_served((owner, host))]

    def _station(self, place: Place) -> Station:
        return self._manager.stations.at.get(place) or Station()

    # Launchers

    def launcher_poll(self, caller: Caller, wish: Poll) -> Demand | Later[Demand]:
        place = caller.user, self.host(wish.host)
        launchers = self._launchers.setdefault(place, {})
        if (launcher := launchers.get(caller)) is None:
            launcher = launchers[caller] = _Launcher()
            caller.on_close.append(lambda: self._launcher_left(place, caller))
        self._answer_poll(place, launcher)
        if self._station(place).deserted:
            launcher.offered.clear()
            launching.set_deserted(self._changing(), place, False)
        if not wish.timeout or self._station(place).unclaimed.keys() - launcher.offered:
            return self._demand(place, launcher)
        launcher.poll = _Open(wish.timeout, lambda: self._answer_poll(place, launcher))
        return launcher.poll.later

    def _launcher_left(self, place: Place, caller: Caller) -> None:
        self._answer_poll(place, self._launchers[place].pop(caller))
        if not self._launchers[place]:
            del self._launchers[place]

    def _answer_poll(self, place: Place, launcher: _Launcher) -> None:
        if poll := launcher.poll:
            launcher.poll = None
            poll.answer(self._demand(place, launcher))

    def _demand(self, place: Place, launcher: _Launcher) -> Demand:
        station = self._station(place)
        new, launcher.offered = station.unclaimed.keys() - launcher.offered, set(station.unclaimed)
        orphans = [
            claim for claim, job in station.claimed.items() if not self._audience.is_held(job.record.id)
        ]
        return Demand(place[1], len(new), orphans, None if station.active else time.time())

    def _wake_launchers(self, place: Place) -> None:
        for launcher in self._launchers.get(place, {}).values():
            self._answer_poll(place, launcher)

    # Keepers

    def launcher_take(self, caller: Caller, wish: Take) -> Taken | Later[Taken]:
        place = caller.user, wish.host
        if caller not in self._keepers:
            self._keepers[caller] = place
            caller.on_close.append(lambda: self._keeper_left(caller))
        self._give_up(caller)
        self._keepers[caller], station = place, self._station(place)
        if job := station.claimed.get(wish.claim):
            self._audience.follow(caller, job.record.id, holder=True)
            caller.notify(api.EVENT, api.Event("job", job.record))
            return self._taken(job)
        if not wish.timeout:
            return Taken()
        if station.unclaimed:
            return self._claim(caller, next(iter(station.unclaimed.values())), wish.claim)
        waiting: _Open[Taken] = _Open(wish.timeout, lambda: self._give_up(caller))
        self._takers.setdefault(place, {})[caller] = wish.claim, waiting
        return waiting.later

    def _claim(self, caller: Caller, job: StoredJob, claim: str) -> Taken:
        for launcher in self._launchers.get((caller.user, job.terms.host), {}).values():
            launcher.offered.discard(job.record.id)  # a retry comes under the same id
        self._audience.follow(caller, job.record.id, holder=True)
        launching.claim(self._changing(), job, claim, time.time())
        return self._taken(job)

    def _taken(self, job: StoredJob) -> Taken:
        program_id = job.array or job.record.id
        program = self._manager.index.changes.programs.get(program_id) or self._service.store.program(
            program_id
        )
        return Taken(job.record.id, Raw(program or b"null"))

    def _give_up(self, caller: Caller, answer: Taken | ApiError | None = None) -> None:
        takers = self._takers.get(place := self._keepers[caller], {})
        if waiting := takers.pop(caller, None):
            waiting[1].answer(answer or Taken())
        if not takers:
            self._takers.pop(place, None)

    def _keeper_left(self, caller: Caller) -> None:
        self._give_up(caller)
        # Later, when its job no longer counts as held.
        asyncio.get_running_loop().call_soon(self._wake_launchers, self._keepers.pop(caller))

    def _refuse_takers(self) -> None:
        for caller in list(self._keepers):
            self._give_up(caller, ApiError(Code.STORAGE, "the store could not be written: ask again"))

    def _dispatch(self) -> None:
        """Hand the jobs that have been granted to idle keepers, and ask for more of those."""
        stirred = self._manager.stations.stirred
        while stirred:
            unclaimed, takers = self._station(place := stirred.pop()).unclaimed, self._takers.get(place, {})
            while unclaimed and takers:
                caller, (claim, _) = next(reversed(takers.items()))  # so that spare ones run out of time
                self._give_up(caller, self._claim(caller, next(iter(unclaimed.values())), claim))
            if unclaimed or place not in self._manager.stations.at:
                self._wake_launchers(place)

    def launcher_report(self, caller: Caller, said: Report) -> api.Done:
        if job := self._station((caller.user, said.host)).claimed.get(said.claim):
            self._audience.unfollow(caller, job.record.id)
            launching.report(self._changing(), job, said, time.time())
            self._dispatch()  # the launcher hears that it is idle before a client can stop the daemon
        return api.Done()

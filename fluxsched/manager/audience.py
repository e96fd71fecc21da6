"""The clients that are to hear of changes: holders, watchers, and those that wait for a job to start."""

from collections.abc import Callable, Container

from fluxsched.api.schema.messages import EVENT, FINISHED, Event, Job, Resources
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Later
from fluxsched.api.server.broadcast import Broadcast
from fluxsched.manager.job import GangKey


class Audience:
    def __init__(self, everything: Broadcast) -> None:
        self.on_abandoned: Callable[[int], None] = lambda job_id: None  # a job's last holder has gone
        self.on_gang_abandoned: Callable[[GangKey], None] = lambda gang: None
        self.gang_holders: dict[GangKey, dict[Caller, None]] = {}
        self._everything = everything
        self._followers: dict[int, dict[Caller, bool]] = {}  # True for a holder
        self._waiters: dict[int, list[tuple[Caller, Later[Job]]]] = {}
        self._interests: dict[Caller, set[int]] = {}

    @property
    def ids(self) -> list[int]:
        """Of the jobs that somebody follows or waits for."""
        return list(self._followers.keys() | self._waiters.keys())

    def _interests_of(self, caller: Caller) -> set[int]:
        if caller not in self._interests:
            self._interests[caller] = set()
            caller.on_close.append(lambda: self._leave(caller))
        return self._interests[caller]

    def _leave(self, caller: Caller) -> None:
        for job_id in sorted(self._interests.pop(caller)):
            if others := [each for each in self._waiters.pop(job_id, ()) if each[0] is not caller]:
                self._waiters[job_id] = others
            if self._followers.get(job_id, {}).pop(caller, False) and not self.is_held(job_id):
                self.on_abandoned(job_id)

    def hold_gang(self, caller: Caller, gang: GangKey) -> None:
        """The caller holds each member that joins from now on."""

        def leave() -> None:
            del holders[caller]
            if not holders:
                del self.gang_holders[gang]
                self.on_gang_abandoned(gang)

        if caller not in (holders := self.gang_holders.setdefault(gang, {})):
            self._interests_of(caller)
            holders[caller] = None
            caller.on_close.append(leave)

    def follow(self, caller: Caller, job_id: int, holder: bool) -> None:
        self._interests_of(caller).add(job_id)
        followers = self._followers.setdefault(job_id, {})
        followers[caller] = holder or followers.get(caller, False)

    def unfollow(self, caller: Caller, job_id: int) -> None:
        self._interests.get(caller, set()).discard(job_id)
        self._followers.get(job_id, {}).pop(caller, None)

    def share_holders(self, job_id: int, model: int) -> None:
        for caller, holder in self._followers.get(model, {}).items():
            if holder:
                self.follow(caller, job_id, holder=True)

    def is_held(self, job_id: int) -> bool:
        return any(self._followers.get(job_id, {}).values())

    def holds(self, caller: Caller, job_id: int) -> bool:
        return self._followers.get(job_id, {}).get(caller, False)

    def wait(self, caller: Caller, job_id: int) -> Later[Job]:
        self._interests_of(caller).add(job_id)
        later: Later[Job] = Later()
        self._waiters.setdefault(job_id, []).append((caller, later))
        return later

    def job_changed(self, record: Job) -> None:
        if record.gang and self.gang_holders:
            for caller in self.gang_holders.get((record.user, record.gang), ()):
                self.follow(caller, record.id, holder=True)
        followers = self._followers.get(record.id)
        if followers or self._everything.listeners:
            self._everything.publish(EVENT, Event("job", record), also=followers or ())
        if record.state != "pending":
            for caller, later in self._waiters.pop(record.id, ()):
                later.resolve(record)
                if not (followers and caller in followers):
                    self._interests.get(caller, set()).discard(record.id)
            if followers is not None and record.state in FINISHED:
                self._forget(record.id)

    def resources_changed(self, resources: Resources) -> None:
        if self._everything.listeners:
            self._everything.publish(EVENT, Event("resources", resources=resources))

    def _forget(self, job_id: int) -> None:
        for caller in self._followers.pop(job_id):
            self._interests.get(caller, set()).discard(job_id)

    def forget_all_but(self, jobs: Container[int]) -> None:
        """After a failed commit: the ids of jobs that were never stored will be given out again."""
        for job_id in [job_id for job_id in self._followers if job_id not in jobs]:
            self._forget(job_id)
        for job_id in [job_id for job_id in self._waiters if job_id not in jobs]:
            for _, later in self._waiters.pop(job_id):
                later.resolve(ApiError(Code.STORAGE, f"job {job_id} could not be stored: submit it again"))

"""The manager's side of RFC 27 and 28 with one scheduler, with no I/O and no clock.

`receive` changes the manager's jobs. `settle` compares the jobs that have changed with what the
scheduler was last told, and sends the difference, so requests that cross need no special cases.
"""

import errno
import signal
from collections.abc import Callable
from itertools import islice

import msgspec
from msgspec import UNSET, Raw, Struct
from pyroaring import BitMap

from fluxsched.api.schema.rpc import ApiError, encode
from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import format_idset
from fluxsched.formats.resource_set import R
from fluxsched.manager.consequences import catch_up
from fluxsched.manager.job import GangKey, StoredJob
from fluxsched.manager.manager import Manager
from fluxsched.protocol import payloads
from fluxsched.protocol.manager_side import ManagerSide
from fluxsched.protocol.message import REQUEST, Message, request

_decode_r = msgspec.json.Decoder(R).decode


class _Asked(Struct, gc=False):
    jobspec: Raw
    withdrawn: bool = False


class _Holding(Struct, gc=False):
    granted: R
    expiration: float | None


class Peer(ManagerSide):
    def __init__(self, manager: Manager) -> None:
        super().__init__()
        self.departed = BitMap()  # have left the inventory. To this scheduler they are shrunk for good
        self._manager = manager
        self._resources = manager.targets.resources
        self._accounts = manager.accounts
        self._gangs: dict[GangKey, list[tuple[StoredJob, R]]] = {}  # granted in the messages at hand
        self._acquire: Message | None = None
        self._up, self._shrunk = BitMap(), BitMap()
        self._asked: dict[int, _Asked] = {}
        self._holding: dict[int, _Holding] = {}
        self._signals: dict[int, tuple[Message, str]] = {}  # a request, and the state that confirms it
        self._checks: dict[int, Callable[[str | None], None]] = {}
        self._expirations: dict[int, payloads.ExpirationRequest] = {}  # unanswered, by tag
        self._questions: list[Message] = []
        self._tag = 0
        self._services = {
            "resource.acquire": self._on_acquire,
            "job-manager.sched-hello": self._on_hello,
            "job-manager.sched-ready": self._on_ready,
            "job-manager.raise": self._on_raise,
            "job-manager.kill": self._on_kill,
            "job-manager.hibernate": self._on_hibernate,
        }

    def check(self, topic: str, question: object, answer: Callable[[str | None], None]) -> None:
        """Ask for the scheduler's consent. The answer is why not, "" for yes, or None if unknown."""
        self._checks[tag := self._next_tag()] = answer
        self._questions.append(request(topic, question, tag))

    def _next_tag(self) -> int:
        self._tag = self._tag % 2**31 + 1
        return self._tag

    def close(self) -> None:
        self.ready = False
        while self._checks:
            self._checks.popitem()[1](None)

    # From the scheduler

    def receive(self, messages: list[Message], now: float) -> None:
        for message in messages:
            if message.type == REQUEST:
                self._start_gangs(now)
            try:
                self._dispatch(message, now)
            except ApiError as fault:
                self._refuse(message, errno.EINVAL, str(fault))
        self._start_gangs(now)

    def _start_gangs(self, now: float) -> None:
        gangs, self._gangs = self._gangs, {}
        for grants in gangs.values():
            if wanted := [each for each in grants if self._manager.wants_resources(each[0])]:
                self._manager.grant(wanted, now)

    def _on_response(self, message: Message, now: float) -> None:
        if answer := self._checks.pop(message.tag, None):
            unknown = message.aux in (errno.ENOSYS, errno.EAGAIN)
            answer(None if unknown else message.error_text if message.aux else "")
        elif (asked := self._expirations.pop(message.tag, None)) and not message.aux:
            self._on_expiration(asked, message.payload)
        else:
            super()._on_response(message, now)

    def _on_expiration(self, asked: payloads.ExpirationRequest, payload: bytes | None) -> None:
        """Time that a pause has saved is cut where it would reach into a reservation."""
        job, holding = self._manager.index.jobs.get(asked.id), self._holding.get(asked.id)
        if payload and job and holding and job.record.expiration == asked.expiration:
            allowed = msgspec.json.decode(payload, type=payloads.ExpirationResponse).expiration
            if 0 < allowed < asked.expiration:
                holding.expiration = allowed
                self._manager.set_expiration(job, allowed)
                self._manager.index.changed(job)

    def _on_verdict(self, verdict: payloads.AllocResponse, now: float) -> None:
        manager = self._manager
        if (asked := self._asked.get(verdict.id)) is None:
            raise FormatError(f"job {verdict.id} was not asked for")
        job = manager.index.jobs.get(verdict.id)
        wanted = job if job and manager.wants_resources(job) and asked.jobspec is job.jobspec else None
        if verdict.type == payloads.ANNOTATE:
            if wanted and verdict.annotations:
                notes, record = verdict.annotations.sched, wanted.record
                reason = record.reason_pending if notes.reason_pending is UNSET else notes.reason_pending
                estimate = record.t_estimate if notes.t_estimate is UNSET else notes.t_estimate
                manager.annotate(wanted, reason or "", estimate)
            return
        granted = _decode_r(verdict.R) if verdict.type == payloads.SUCCESS else None
        del self._asked[verdict.id]
        if job:
            manager.index.touched[verdict.id] = job
        if granted and wanted:
            self._holding[verdict.id] = _Holding(granted, granted.execution.expiration or None)
            if wanted.record.gang:
                self._gangs.setdefault(wanted.gang, []).append((wanted, granted))
            else:
                manager.grant([(wanted, granted)], now)
        elif granted:
            self._free(verdict.id, granted)
        elif verdict.type == payloads.DENY and wanted:
            manager.finish(wanted, "denied", now, note=verdict.note or "the scheduler denied it")

    def _on_acquire(self, message: Message, now: float) -> None:
        targets = self._manager.targets
        self._acquire, self._up, self._shrunk = message, targets.up, BitMap()
        self._resources = targets.resources
        self._accounts = self._manager.accounts
        news = {"resources": targets.resources.to_r(), "up": format_idset(self._up)}
        self._outbox.append(message.reply(news | {"accounts": self._accounts} if self._accounts else news))
        self._settle_targets()

    def _on_hello(self, message: Message, now: float) -> None:
        self.ready = False
        self._asked.clear()
        self._holding.clear()
        self._greet(message, map(self._hello, self._manager.index.running.values()))

    def _hello(self, job: StoredJob) -> payloads.HelloResponse:
        record = job.record
        assert record.R
        self._holding[record.id] = _Holding(record.R, record.expiration)
        granted = Raw(encode(record.R))
        return payloads.HelloResponse(
            record.id, record.priority, record.user, _place(job), "", granted, job.jobspec, paused=job.stopped
        )

    def _on_ready(self, message: Message, now: float) -> None:
        msgspec.json.decode(message.payload or b"", type=payloads.ReadyRequest)
        manager = self._manager
        waiting = sum(map(manager.wants_resources, manager.index.jobs.values()))
        self._outbox.append(message.reply({"count": waiting}))
        manager.index.touched = manager.index.jobs | manager.index.touched
        self.ready = True

    def _holder(self, message: Message, job_id: int) -> StoredJob | None:
        job = self._manager.index.jobs.get(job_id)
        if job and (holding := self._holding.get(job_id)) and holding.granted is job.record.R:
            return job
        self._refuse(message, errno.ENOENT, f"job {job_id} holds no resources")
        return None

    def _on_raise(self, message: Message, now: float) -> None:
        order = msgspec.json.decode(message.payload or b"", type=payloads.RaiseRequest)
        if job := self._holder(message, order.id):
            if order.severity == 0:
                self._manager.end(job, order.type, order.note, now)
            self._accept(message)

    def _on_hibernate(self, message: Message, now: float) -> None:
        order = msgspec.json.decode(message.payload or b"", type=payloads.HibernateRequest)
        if job := self._holder(message, order.id):
            self._manager.hibernate(job, order.signum, order.grace, order.note, now)
            self._accept(message)

    def _on_kill(self, message: Message, now: float) -> None:
        order = msgspec.json.decode(message.payload or b"", type=payloads.KillRequest)
        if order.signum not in (signal.SIGSTOP, signal.SIGCONT):
            self._refuse(message, errno.EINVAL, "this job manager passes on only SIGSTOP and SIGCONT")
        elif job := self._holder(message, order.id):
            if order.signum == signal.SIGSTOP:
                self._manager.pause(job)
            else:
                self._manager.resume(job, now)
            if earlier := self._signals.get(order.id):
                self._refuse(earlier[0], errno.ECANCELED, "a later signal took its place")
            self._signals[order.id] = message, "paused" if order.signum == signal.SIGSTOP else "running"
            self._manager.index.touched[order.id] = job

    # To the scheduler

    def settle(self, now: float, most: int | None = None) -> list[Message]:
        """What the scheduler has yet to hear, about `most` jobs at most. The rest stay touched."""
        index = self._manager.index
        catch_up(self._manager, now)
        self._settle_targets()
        if self.ready:
            if most is None or len(index.touched) <= most:
                touched, index.touched = index.touched, {}
            else:
                touched = {job_id: index.touched.pop(job_id) for job_id in list(islice(index.touched, most))}
            allocs = [alloc for job in touched.values() if (alloc := self._settle_job(job))]
            self._outbox += allocs  # after the frees
            if not index.touched:  # by its answer, the jobs before a question have had their verdicts
                self._outbox += self._questions
                self._questions = []
        return self.take()

    def _settle_targets(self) -> None:
        targets = self._manager.targets
        if self._acquire is None:
            return
        if self._accounts is not self._manager.accounts:
            self._accounts = self._manager.accounts
            self._outbox.append(self._acquire.reply({"accounts": self._accounts}))
        if (resources := targets.resources) is not self._resources:
            left, self._resources = self._resources.ranks - resources.ranks, resources
            self._up, self._shrunk = targets.up, BitMap()
            self.departed |= left
            news = {"add": resources.to_r(), "up": format_idset(self._up), "shrink": format_idset(left)}
            if down := targets.down:
                news["down"] = format_idset(down)
            self._outbox.append(self._acquire.reply(news))
        if not (targets.drained or targets.shrunk or self._up != resources.ranks):
            return
        up, shrunk = targets.up, targets.shrunk
        change = {"up": up - self._up, "down": self._up - up - shrunk, "shrink": shrunk - self._shrunk}
        self._up, self._shrunk = up, shrunk
        if update := {name: format_idset(ranks) for name, ranks in change.items() if ranks}:
            self._outbox.append(self._acquire.reply(update))

    def _settle_job(self, job: StoredJob) -> Message | None:
        """Returns its alloc, if it needs one."""
        record, job_id = job.record, job.record.id
        if holding := self._holding.get(job_id):
            if holding.granted is not record.R:
                self._free(job_id, self._holding.pop(job_id).granted)
            else:
                if record.expiration and record.expiration != holding.expiration:
                    wish = payloads.ExpirationRequest(job_id, record.expiration, clamp=True)
                    self._expirations[tag := self._next_tag()] = wish
                    self._outbox.append(request("sched.expiration", wish, tag))
                holding.expiration = record.expiration
        if self._signals:
            self._settle_signal(job)
        wanted = self._manager.wants_resources(job)
        if (asked := self._asked.get(job_id)) is None and wanted:
            self._asked[job_id] = _Asked(job.jobspec)
            alloc = payloads.AllocRequest(job_id, record.priority, record.user, job.jobspec, _place(job))
            return request("sched.alloc", alloc)
        if asked and not asked.withdrawn and (not wanted or asked.jobspec is not job.jobspec):
            asked.withdrawn = True
            self._cancel(job_id)
        return None

    def _settle_signal(self, job: StoredJob) -> None:
        record = job.record
        if not (waiting := self._signals.get(record.id)):
            return
        message, confirming = waiting
        if record.state == confirming:
            self._accept(message)
        elif record.state == ("pausing" if confirming == "paused" else "resuming"):
            return
        else:
            self._refuse(message, errno.ESRCH, f"job {record.id} is {record.state}")
        del self._signals[record.id]


def _place(job: StoredJob) -> float:
    return job.t_queued or job.record.t_submit

"""RFC 27's hello: learns which jobs already hold resources, and what they hold."""

import errno
from collections import deque
from collections.abc import Callable
from functools import partial

import structlog
from msgspec import Raw, Struct

from fluxsched.core import Event, events
from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import parse_idset
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.resource_set import Entry, RLite, Time, read_entries
from fluxsched.formats.scheduling import SchedulingKey, granted_devices
from fluxsched.protocol import kvs
from fluxsched.protocol.acquire import Acquired
from fluxsched.protocol.decoding import reader, salvage_id
from fluxsched.protocol.link import handshake_fault
from fluxsched.protocol.message import Message, shown
from fluxsched.protocol.payloads import HelloRequest, HelloResponse, JobId, RaiseRequest
from fluxsched.protocol.rpc import Rpc

_TOPIC = "job-manager.sched-hello"
_LOOKUPS_AT_ONCE = 256
_TOP_PRIORITY = _NOBODY = 2**32 - 1
_DECODED_AND_CURRENT = 3  # job-info's flags

log = structlog.get_logger()


class _Execution(Struct, gc=False):
    R_lite: list[RLite]
    starttime: Time = 0.0
    expiration: Time = 0.0


class _Held(Struct, gc=False):
    execution: _Execution


class _Records(Struct, gc=False):
    R: Raw
    jobspec: Raw


class _Essentials(Struct, gc=False):
    id: JobId
    free: str = ""
    R: Raw = Raw()
    jobspec: Raw = Raw()


_read_hello = reader(HelloResponse)
_read_essentials = reader(_Essentials)
_read_held = reader(_Held)
_read_records = reader(_Records)


def _read_job(payload: bytes | None) -> HelloResponse:
    """A job is not ended for a fault in what only ranks it. It then ranks first, so nothing displaces it."""
    try:
        return _read_hello(payload)
    except FormatError as fault:
        job = _read_essentials(payload)
        log.warning("a running job is described badly; it keeps its resources", job=job.id, why=str(fault))
        return HelloResponse(job.id, _TOP_PRIORITY, _NOBODY, 0.0, job.free, job.R, job.jobspec)


def restoration(
    job: HelloResponse, r: bytes | Raw, jobspec: bytes | Raw, key: SchedulingKey | None
) -> events.Restore:
    """Raises FormatError where it cannot be told what the job holds."""
    if not r:
        raise FormatError("it has no R")
    held = _read_held(r).execution
    entries = read_entries(held.R_lite)
    if job.free:
        freed = parse_idset(job.free)
        entries = [Entry(each.ranks - freed, each.cores, each.gpus) for each in entries]
    try:
        ask = None if job.free else parse_jobspec(jobspec)  # one that has begun to free is only ending
    except FormatError as fault:
        log.warning(
            "a running job's jobspec cannot be read; it keeps its resources", job=job.id, why=str(fault)
        )
        ask = None
    devices = tuple(granted_devices(r, key))
    return events.Restore(
        job.id,
        ask,
        job.userid,
        job.priority,
        job.t_submit,
        entries,
        held.starttime,
        held.expiration,
        devices,
        job.permanent,
    )


class Hello:
    def __init__(
        self,
        rpc: Rpc,
        broker: bool,
        acquired: Acquired,
        tell: Callable[[Event], None],
        done: Callable[[], None],
    ) -> None:
        self._rpc, self._broker, self._tell, self._done = rpc, broker, tell, done
        self._acquired = acquired
        self._unread: deque[HelloResponse] = deque()
        self._reading = 0
        self._listed = False
        self._has_job_info = True
        self._restored: set[int] = set()
        self.implied_notes: dict[str, object] = {}  # so that a job goes on even if its own note is lost
        rpc.call(_TOPIC, HelloRequest(partial_ok=True), self._heard, streaming=True)

    def _heard(self, response: Message) -> None:
        if response.aux == errno.ENODATA:
            self._listed = True
        elif response.aux:
            raise handshake_fault("the job manager refused hello", response, self._broker)
        else:
            try:
                job = _read_job(response.payload)
            except FormatError as fault:
                self._give_up(salvage_id(response.payload), str(fault))
                return
            if job.R or not self._broker:
                self._restore(job, job.R, job.jobspec)
            else:
                self._unread.append(job)
        self._go_on()

    def _go_on(self) -> None:
        while self._unread and self._reading < _LOOKUPS_AT_ONCE:
            job = self._unread.popleft()
            self._reading += 1
            if self._has_job_info:  # only it knows a time limit that `flux update` has changed
                wanted = {"id": job.id, "keys": ["R", "jobspec"], "flags": _DECODED_AND_CURRENT}
                self._rpc.call("job-info.lookup", wanted, partial(self._informed, job))
            else:
                self._read_kvs(job)
        if self._listed and not self._reading:
            self._done()

    def _informed(self, job: HelloResponse, response: Message) -> None:
        self._has_job_info = self._has_job_info and response.aux != errno.ENOSYS
        try:
            records = None if response.aux else _read_records(response.payload)
        except FormatError:
            records = None
        if records:
            self._read(job, records.R, records.jobspec)
        else:
            self._read_kvs(job)

    def _read_kvs(self, job: HelloResponse) -> None:
        values: dict[str, bytes] = {}

        def found(name: str, response: Message) -> None:
            if response.aux == errno.ENOSYS:  # no fault of the job's, and it would be the same for all
                raise handshake_fault("cannot read the running jobs", response, self._broker)
            try:
                values[name] = b"" if response.aux else kvs.found_value(response.payload)
            except FormatError:
                values[name] = b""
            if len(values) == 2:
                self._read(job, values["R"], values["jobspec"])

        for name in ("R", "jobspec"):
            self._rpc.call("kvs.lookup", kvs.lookup(job.id, name), partial(found, name))

    def _read(self, job: HelloResponse, r: bytes | Raw, jobspec: bytes | Raw) -> None:
        self._restore(job, r, jobspec)
        self._reading -= 1
        self._go_on()

    def _restore(self, job: HelloResponse, r: bytes | Raw, jobspec: bytes | Raw) -> None:
        try:
            restore = restoration(job, r, jobspec, self._acquired.key)
        except FormatError as fault:
            self._give_up(job.id, str(fault))
            return
        self._restored.add(job.id)
        if job.paused:
            self.implied_notes[f"pause/{job.id}"] = {"note": "paused before a restart", "by_hand": False}
        self._tell(restore)

    def _give_up(self, job: int | None, why: str) -> None:
        """As Flux's own schedulers do: nobody knows which cores it has, so they could be given out twice."""
        log.error("cannot tell what a running job holds, so it is ended", job=job, why=why)
        if job is not None:
            note = f"the scheduler could not read this job's resources: {why}"
            self._rpc.call(
                "job-manager.raise", RaiseRequest(job, 0, "scheduler-restart", shown(note)), lambda _: None
            )

    def reconcile(self, holds: Callable[[int], bool]) -> None:
        """Flux drops the frees that fall between hello and ready. A second hello shows which they were."""
        unseen, self._restored = self._restored, set()

        def heard(response: Message) -> None:
            if response.aux == errno.ENODATA:
                for job_id in sorted(filter(holds, unseen)):
                    self._tell(events.Free(job_id))
            elif not response.aux:
                try:
                    job = _read_hello(response.payload)
                except FormatError:
                    unseen.clear()  # it could be any of them, so none can be taken for gone
                    raise
                if job.id in unseen:
                    unseen.remove(job.id)
                    if job.free and holds(job.id):
                        self._tell(events.Free(job.id, parse_idset(job.free)))

        if unseen and self._broker:
            self._rpc.call(_TOPIC, HelloRequest(partial_ok=True), heard, streaming=True)

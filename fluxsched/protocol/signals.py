"""Carries the core's preemptions to the job manager."""

import errno
import signal
from collections.abc import Callable, Container
from functools import partial
from math import inf

import structlog
from msgspec import Struct

from fluxsched.core import LEAVING, STOPPED, Continue, Core, Event, Evict, Hibernate, Stop, events, status
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.message import ROLE_OWNER, Message, shown
from fluxsched.protocol.payloads import HibernateRequest, KillRequest, RaiseRequest
from fluxsched.protocol.resubmission import Resubmissions
from fluxsched.protocol.rpc import Rpc

Signal = Evict | Stop | Continue | Hibernate

_SHELL_START = 10.0  # seconds; Flux's mock jobs have no shell to wait for
_RETRY = 0.1
_FATAL, _NOTICE = 0, 5  # severities
_EXCEPTIONS = "job-exception"

log = structlog.get_logger()


class _Raised(Struct):
    id: int
    severity: int


_read_exception = reader(_Raised)


class Signals:
    def __init__(self, rpc: Rpc, core: Core, broker: bool, tell: Callable[[Event], None]) -> None:
        self._rpc, self._core, self._tell = rpc, core, tell
        self._has_job_info = self._may_subscribe = broker
        self._pending: dict[int, list[Signal]] = {}  # by job, in order
        self._checking: set[int] = set()
        self._listening_by: dict[int, float] = {}  # when each one's shell can be taken to hear signals
        self._requeueing: set[int] = set()  # the job manager itself ends their grace time
        self.resubmissions = Resubmissions(rpc)
        self._now = 0.0
        self.wake_at = inf

    def add(self, decision: Signal) -> None:
        self._pending.setdefault(decision.id, []).append(decision)

    def ended(self, job: int) -> None:
        self._pending.pop(job, None)
        self._listening_by.pop(job, None)
        self._requeueing.discard(job)

    def send(self, now: float, ungranted: Container[int]) -> None:
        """A job hears of its grant first. Flux would lose a signal that came before the job's shell."""
        self._now = now
        if not now < self.wake_at <= now + _RETRY:
            self.wake_at = inf
        for job, decisions in list(self._pending.items()):
            if job not in self._core.running:
                self.ended(job)
            elif job in ungranted:
                continue
            elif isinstance(decisions[-1], Evict | Continue) or self._listens(job, now):
                del self._pending[job]
                for decision in decisions:
                    self._send(decision)
            elif self.wake_at == inf and job not in self._checking:
                self._checking.add(job)
                wanted = {"id": job, "keys": ["guest.exec.eventlog"], "flags": 0}
                self._rpc.call("job-info.lookup", wanted, partial(self._checked, job))

    def _listens(self, job: int, now: float) -> bool:
        return not self._has_job_info or now >= self._listening_by.get(job, inf)

    def _checked(self, job: int, response: Message) -> None:
        """There is no eventlog while a prolog runs. The core's own deadlines end that wait."""
        self._checking.discard(job)
        if response.aux == errno.ENOSYS:
            self._has_job_info = False
        elif b"shell.start" in (response.payload or b"") and job in self._pending:
            self._listening_by[job] = -inf
        else:
            if response.aux != errno.ENOENT and job in self._pending:
                self._listening_by.setdefault(job, self._now + _SHELL_START)
            self.wake_at = self._now + _RETRY

    def _send(self, decision: Signal) -> None:
        job = decision.id
        if isinstance(decision, Evict):
            if job not in self._requeueing:
                log.info("preempting a job", job=job, why=decision.note)
                self._raise(job, _FATAL, decision.note)
        elif isinstance(decision, Hibernate):
            wish = HibernateRequest(job, decision.signal, decision.grace, shown(decision.note))
            self._rpc.call("job-manager.hibernate", wish, partial(self._hibernating, decision))
        else:
            stop = isinstance(decision, Stop)
            if stop and self._may_subscribe:
                self._may_subscribe = False
                self._rpc.call("event.subscribe", {"topic": _EXCEPTIONS}, lambda _: None)
            kill = KillRequest(job, int(signal.SIGSTOP if stop else signal.SIGCONT))
            self._rpc.call(
                "job-manager.kill", kill, lambda reply: self._tell(events.Signalled(job, stop, not reply.aux))
            )

    def heard(self, event: Message) -> None:
        """A paused job that is cancelled, or is out of time, must run to act on the signal that ends it."""
        if event.topic == _EXCEPTIONS and event.roles & ROLE_OWNER:
            exception = _read_exception(event.payload)
            if exception.severity == _FATAL and status.state_of(self._core, exception.id) in STOPPED:
                self._kill(exception.id, int(signal.SIGCONT))

    def _kill(self, job: int, signum: int) -> None:
        self._rpc.call("job-manager.kill", KillRequest(job, signum), partial(_logged, job))

    def _raise(self, job: int, severity: int, note: str) -> None:
        wish = RaiseRequest(job, severity, "preempt", shown(note))
        self._rpc.call("job-manager.raise", wish, partial(_logged, job))

    def _hibernating(self, decision: Hibernate, response: Message) -> None:
        job = decision.id
        if status.state_of(self._core, job) not in LEAVING:
            return
        if not response.aux:
            self._requeueing.add(job)
        elif response.aux == errno.ENOSYS and self._has_job_info:
            left = (self._core.running[job].expiration or inf) - self._now
            self.resubmissions.hibernate(job, left if left < inf else None, partial(self._moved, decision))
        elif response.aux == errno.ENOSYS:
            self._kill(job, decision.signal)
        else:
            _logged(job, response)  # it is ended when its grace time is over

    def _moved(self, decision: Hibernate, fate: str) -> None:
        """The notice comes first: a job that exits within its grace time would otherwise never say why."""
        self._raise(decision.id, _NOTICE, f"{decision.note}: it is told to hibernate, and {fate}")
        self._kill(decision.id, decision.signal)


def _logged(job: int, response: Message) -> None:
    if response.aux:
        log.warning(
            "the job manager refused a request", topic=response.topic, job=job, why=response.error_text
        )

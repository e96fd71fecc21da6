"""Carries the core's preemptions to the job manager."""

import errno
import signal
from collections.abc import Callable, Container
from functools import partial
from math import inf

import structlog

from fluxsched.core.core import Core
from fluxsched.core.decisions import Continue, Evict, Hibernate, Stop
from fluxsched.core.events import Event, Signalled
from fluxsched.protocol.message import Message
from fluxsched.protocol.payloads import HibernateRequest, KillRequest, RaiseRequest
from fluxsched.protocol.rpc import Rpc

Signal = Evict | Stop | Continue | Hibernate

_YOUNG = 10.0  # seconds in which a job's shell may not be listening for signals yet
_RETRY = 0.1

log = structlog.get_logger()


class Signals:
    def __init__(self, rpc: Rpc, core: Core, broker: bool, tell: Callable[[Event], None]) -> None:
        self._rpc, self._core, self._tell = rpc, core, tell
        self._watches_shells = broker
        self._pending: dict[int, list[Signal]] = {}  # by job, in order
        self._checking: set[int] = set()
        self._listening: set[int] = set()
        self._requeueing: set[int] = set()  # the job manager itself ends their grace time
        self._now = 0.0
        self.wake_at = inf

    def add(self, decision: Signal) -> None:
        self._pending.setdefault(decision.id, []).append(decision)

    def ended(self, job: int) -> None:
        if self._pending or self._requeueing:
            self._pending.pop(job, None)
            self._requeueing.discard(job)

    def send(self, now: float, ungranted: Container[int]) -> None:
        """A job hears of its grant first. Flux loses a signal that comes before its shell is up, so that waits."""
        self._now, due = now, now >= self.wake_at
        if due:
            self.wake_at = inf
        for job, decisions in list(self._pending.items()):
            holding = self._core.books.running.get(job)
            if job in ungranted or job in self._checking:
                continue
            needs_shell = isinstance(decisions[-1], Stop | Hibernate) and job not in self._listening
            if holding and needs_shell and self._watches_shells and now < holding.start + _YOUNG:
                if self.wake_at == inf:
                    self._checking.add(job)
                    wanted = {"id": job, "keys": ["guest.exec.eventlog"], "flags": 0}
                    self._rpc.call("job-info.lookup", wanted, partial(self._checked, job))
                continue
            self._listening.discard(job)
            del self._pending[job]
            for decision in decisions if holding else ():
                self._send(decision)

    def _checked(self, job: int, response: Message) -> None:
        self._checking.discard(job)
        if response.aux == errno.ENOSYS:
            self._watches_shells = False
        elif not response.aux and b"shell.start" in (response.payload or b""):
            self._listening.update({job} & self._pending.keys())
        else:
            self.wake_at = self._now + _RETRY

    def _send(self, decision: Signal) -> None:
        job = decision.id
        if isinstance(decision, Evict):
            if job not in self._requeueing:
                log.info("preempting a job", job=job, why=decision.note)
                self._rpc.call(
                    "job-manager.raise", RaiseRequest(job, 0, "preempt", decision.note), partial(_logged, job)
                )
        elif isinstance(decision, Hibernate):
            wish = HibernateRequest(job, decision.signal, decision.grace, decision.note)
            self._rpc.call("job-manager.hibernate", wish, partial(self._hibernating, decision))
        else:
            stop = isinstance(decision, Stop)
            kill = KillRequest(job, int(signal.SIGSTOP if stop else signal.SIGCONT))
            self._rpc.call(
                "job-manager.kill", kill, lambda reply: self._tell(Signalled(job, stop, not reply.aux))
            )

    def _hibernating(self, decision: Hibernate, response: Message) -> None:
        if decision.id not in self._core.preemption.pauses.leaving:
            return
        if response.aux:
            self._rpc.call(
                "job-manager.kill", KillRequest(decision.id, decision.signal), partial(_logged, decision.id)
            )
        else:
            self._requeueing.add(decision.id)


def _logged(job: int, response: Message) -> None:
    if response.aux:
        log.warning(
            "the job manager refused a request", topic=response.topic, job=job, why=response.error_text
        )

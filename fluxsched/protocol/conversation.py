"""One conversation with a job manager, from the handshake until the link ends. It does no I/O.

Feed it what has arrived with `receive`, call `turn` then and at `wake_at`, and send what `take` gives.
"""

import errno
from collections import deque
from collections.abc import Iterable
from math import inf
from typing import Any, Protocol

import structlog

from fluxsched.core import (
    AccountSettings,
    Annotation,
    Cancelled,
    Core,
    Decision,
    Deny,
    Event,
    Grant,
    Inventory,
    Refused,
    Remember,
    Stop,
    events,
)
from fluxsched.formats.errors import FormatError
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.formats.topology import Topology
from fluxsched.protocol.acquire import Acquired
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.hello import Hello
from fluxsched.protocol.hold import Hold
from fluxsched.protocol.link import handshake_fault
from fluxsched.protocol.message import EVENT, REQUEST, RESPONSE, Message
from fluxsched.protocol.payloads import ReadyRequest, ReadyResponse
from fluxsched.protocol.replies import Commit, Replies
from fluxsched.protocol.requests import Requests
from fluxsched.protocol.rpc import Rpc
from fluxsched.protocol.services import Taken, register
from fluxsched.protocol.signals import Signals
from fluxsched.protocol.standing import check_standing

_WORK_A_TURN = 128  # small requests; one of a new kind takes a fifth of a millisecond
_BYTES_A_REQUEST = (
    2**14
)  # a larger one counts as several, so that neither a turn nor the backlog grows with it

_read_ready = reader(ReadyResponse)

log = structlog.get_logger()


def _weight(request: Message) -> int:
    return 1 + len(request.payload or b"") // _BYTES_A_REQUEST


class ShutDown(Exception):
    """The job manager is going away for good."""


class Host(Protocol):
    """What a conversation needs of the process that it is in."""

    def make_core(self, inventory: Inventory) -> Core: ...

    def describe(self, resources: ResourceSet, topology: Topology) -> Topology:
        """The topology, with what the configuration adds to it."""

    def offer_accounts(self, accounts: AccountSettings) -> None:
        """The job manager's teams, caps and fair share."""

    def recall(self) -> dict[str, Any]: ...

    def remember(self, notes: list[Remember]) -> bool:
        """Returns whether the notes are safely stored."""

    def decided(self, decisions: list[Decision]) -> None: ...


class Conversation:
    more_services: tuple[str, ...] = ()  # to claim on a broker, if they are free

    def __init__(self, host: Host, broker: bool, replace: bool = False) -> None:
        self._host, self._broker = host, broker
        self._may_replace = broker and not replace
        self._rpc = Rpc()
        self._acquired = Acquired(host.describe, host.offer_accounts, from_flux=broker)
        self.core: Core | None = None
        self.ready = False
        self.wake_at = inf
        self._now = 0.0
        self._backlog: deque[Message] = deque()
        self._backlog_weight = 0
        self._hold = Hold()
        self._restored = False
        if broker:
            register(self._rpc, replace, self._registered)
        else:
            self._acquire()

    @property
    def backlog(self) -> int:
        """The weight of the requests that only wait for their turn, not for a message still to be read."""
        return self._backlog_weight if self._restored and not self._requests.postponed else 0

    @property
    def unreadable_jobs(self) -> int:
        return self._requests.unreadable if self.core else 0

    def take(self) -> list[Message]:
        messages, self._rpc.outbox = self._rpc.outbox, []
        return messages

    def receive(self, messages: Iterable[Message], now: float) -> None:
        """Raises ShutDown, or FluxschedError where the handshake has failed."""
        self._now = now
        for message in messages:
            if message.type == REQUEST:
                self._backlog.append(message)
                self._backlog_weight += _weight(message)
                continue
            try:
                if message.type == RESPONSE and not self._rpc.responded(message):
                    log.warning("ignored a response to no request", topic=message.topic[:100])
                elif message.type == EVENT and self.core:
                    self._signals.heard(message)
            except FormatError as fault:
                if self.core is None:
                    raise
                log.warning("ignored a bad message", topic=message.topic[:100], why=str(fault))

    def _tell(self, event: Event) -> None:
        assert self.core
        try:
            self.core.apply(event, self._now)
        except Refused as fault:
            log.warning("the core refused an event", why=str(fault))
        if isinstance(event, events.Free) and event.id not in self.core.running:
            self._signals.ended(event.id)

    # The handshake

    def _registered(self) -> None:
        for service in self.more_services:
            self._rpc.call("service.add", {"service": service}, lambda _: None)
        self._acquire()

    def _acquire(self) -> None:
        self._rpc.call("resource.acquire", None, self._resources_came, streaming=True)

    def _resources_came(self, response: Message) -> None:
        if response.aux in (errno.ECANCELED, errno.ENODATA):
            raise ShutDown(response.error_text)
        if response.aux == errno.EBUSY:
            raise Taken("the resources", self._may_replace)
        if response.aux:
            raise handshake_fault("cannot acquire resources", response, self._broker)
        if core := self.core:
            lifetime = core.cluster.expiration
            for event in self._acquired.changes(response.payload, core.cluster.up):
                self._tell(event)
            if self._broker and core.cluster.expiration != lifetime:
                self._follow_lifetime(core, lifetime)
            return
        core = self.core = self._host.make_core(self._acquired.inventory(response.payload))
        self._replies = Replies(self._rpc, core, self._acquired, self._committed if self._broker else None)
        self._signals = Signals(self._rpc, core, self._broker, self._tell)
        self._requests = Requests(self._rpc, core, self._replies, self._signals, self._hold, self._acquired)
        self._hello = Hello(self._rpc, self._broker, self._acquired, self._tell, self._greeted)

    def _follow_lifetime(self, core: Core, old: float) -> None:
        """Flux moves the end of each job that has no limit with the instance's, and does not say so."""
        for job, running_job in list(core.running.items()):
            unlimited = running_job.ask and not running_job.ask.duration and running_job.expiration == old
            if unlimited and job not in self._replies.committing:
                self._tell(events.Expire(job, core.cluster.expiration))

    def _greeted(self) -> None:
        self._tell(events.Recall(self._hello.implied_notes | self._host.recall()))
        self._restored = True
        self._prepare()
        self._rpc.call("job-manager.sched-ready", ReadyRequest("unlimited"), self._readied)

    def _prepare(self) -> None:
        """For a subclass: the running jobs are known, and nothing has been decided yet."""

    def _readied(self, response: Message) -> None:
        if response.aux:
            raise handshake_fault("the job manager refused sched-ready", response, self._broker)
        core = self.core
        assert core
        self.ready = True
        self._hello.reconcile(lambda job: job in core.running)
        self._hold.announced(_read_ready(response.payload).count, self._now)

    # Scheduling

    def turn(self, now: float) -> None:
        """Take a bounded number of requests, decide once, and carry the decisions out."""
        self._now, core = now, self.core
        if core is None or not self._restored:
            return
        requests, backlog = self._requests, self._backlog
        if requests.priorities:
            requests.prioritize_some(now)
        else:
            rest = self._backlog_weight - _WORK_A_TURN
            while backlog and self._backlog_weight > rest and not (requests.priorities or requests.postponed):
                message = backlog.popleft()
                self._backlog_weight -= _weight(message)
                requests.handle(message, now)
        self.wake_at = inf
        if self._hold.holds(now):
            self.wake_at = self._hold.until
        elif self.ready and not requests.priorities:
            if decisions := core.decide(now):
                self._carry_out(decisions)
            self._signals.send(now, self._replies.committing)
            self.wake_at = now if core.undelivered else min(core.wake_at, self._signals.wake_at)
        if self.backlog or requests.priorities:
            self.wake_at = now

    def _carry_out(self, decisions: list[Decision]) -> None:
        notes = [each for each in decisions if type(each) is Remember]
        unstored = bool(notes) and not self._host.remember(notes)
        grants = []
        for decision in decisions:
            if isinstance(decision, Grant):
                grants.append(decision)
            elif isinstance(decision, Deny):
                self._replies.deny(decision.id, decision.note)
            elif isinstance(decision, Cancelled):
                self._replies.cancelled(decision.id)
            elif isinstance(decision, Stop) and unstored:  # a restart would not know to continue it
                self._tell(events.Signalled(decision.id, stop=True, ok=False))
            elif not isinstance(decision, Remember):
                self._signals.add(decision)
        if grants:
            self._replies.grant(grants)
        self._host.decided(decisions)

    def _committed(self, commit: Commit, response: Message) -> None:
        """Grants whose R is not stored, or whose target has gone down meanwhile, wait again."""
        core = self.core
        assert core
        cancelled = [each.id for each in commit.grants if self._replies.committing.pop(each.id, False)]
        if response.aux:
            self._hold.commit_failed(self._now)
            log.error("the KVS refused a commit; its jobs wait again", why=response.error_text)
        else:
            self._hold.commit_succeeded()
            up = core.cluster.up
            if up is commit.up or all(each.placement.ranks <= up for each in commit.grants):
                self._replies.succeed(commit)
                return
            self._replies.retract(each.id for each in commit.grants)
        # The batch is taken back whole, so that no gang is split.
        jobs = [core.running[each.id] for each in commit.grants]
        for job in jobs:
            self._tell(events.Free(job.id))
        for job in jobs:
            assert job.ask
            self._tell(events.Submit(job.id, job.ask, job.user, job.priority, job.submitted))
        for job_id in cancelled:
            self._tell(events.Cancel(job_id))

    def check_standing(self) -> None:
        """Call now and then, once ready. `receive` raises LinkLost if the job manager has dropped us."""
        if self._broker:
            check_standing(self._rpc)

    def farewell(self) -> list[Message]:
        """What to send last: the grants that are being stored will never be made."""
        self.take()
        if self.core and self._restored and self._replies.committing:
            self._replies.retract(self._replies.committing)
        return self.take()

    def annotate(self, notes: Iterable[Annotation]) -> None:
        for note in notes:
            self._replies.annotate(note)

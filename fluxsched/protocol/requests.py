"""Answers what the job manager, and anyone else on the broker, asks of the scheduler."""

import errno
from collections.abc import Callable

import structlog

from fluxsched.core import Core, Placement, Refused, events, status, union
from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import parse_idset
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.protocol import payloads
from fluxsched.protocol.acquire import Acquired
from fluxsched.protocol.decoding import reader, salvage_id
from fluxsched.protocol.hello import restoration
from fluxsched.protocol.hold import Hold
from fluxsched.protocol.message import NO_RESPONSE, ROLE_OWNER, Message
from fluxsched.protocol.r_writer import write_r
from fluxsched.protocol.replies import Replies
from fluxsched.protocol.rpc import Rpc
from fluxsched.protocol.signals import Signals

_FOR_ANYONE = "sched.resource-status"
# An error reply to one of these would stop all scheduling in Flux.
_NEVER_REFUSED = frozenset(("sched.alloc", "sched.adopt", "sched.free", "sched.cancel", "sched.prioritize"))
_PRIORITIES_AT_ONCE = 2000

_read_alloc = reader(payloads.AllocRequest)
_read_adopted = reader(payloads.HelloResponse)
_read_free = reader(payloads.FreeRequest)
_read_freed = reader(payloads.FreedSet)
_read_cancel = reader(payloads.CancelRequest)
_read_prioritize = reader(payloads.PrioritizeRequest)
_read_expiration = reader(payloads.ExpirationRequest)
_read_feasibility = reader(payloads.FeasibilityRequest)

log = structlog.get_logger()


class Postpone(Exception):
    """The request cannot be answered until the job manager has told us more."""


def _blame_jobspec(fault: Exception) -> str:
    """Even a fault of our own ends only that job: it would be asked for again after every restart."""
    if isinstance(fault, FormatError | Refused):
        return str(fault)
    log.error("failed on a jobspec", exc_info=fault)
    return f"the scheduler failed on this jobspec ({fault!r})"


class Requests:
    def __init__(
        self, rpc: Rpc, core: Core, replies: Replies, signals: Signals, hold: Hold, acquired: Acquired
    ) -> None:
        self._rpc, self._core, self._replies, self._signals = rpc, core, replies, signals
        self._hold, self._acquired = hold, acquired
        self.check_queue: Callable[[str, Message], None] | None = None  # raises Refused or Postpone
        self.postponed: Message | None = None  # no later request is taken until it is handled again
        self.unreadable = 0  # jobs that were denied before they reached the core
        self.priorities: list[tuple[int, int]] = []  # still to be told to the core, the last first
        self.handlers: dict[str, Callable[[Message, float], None]] = {
            "sched.alloc": self._alloc,
            "sched.adopt": self._adopt,
            "sched.free": self._free,
            "sched.cancel": self._cancel,
            "sched.prioritize": self._prioritize,
            "sched.expiration": self._expiration,
            "feasibility.check": self._feasibility,
            _FOR_ANYONE: self._resource_status,
        }

    def handle(self, message: Message, now: float) -> None:
        topic = message.topic
        handler = self.handlers.get(topic)
        if handler is None:
            if not topic.endswith(".disconnect"):
                self.answer(message, message.refuse(errno.ENOSYS, f"fluxsched has no method {topic[:100]}"))
        elif not message.roles & ROLE_OWNER and topic != _FOR_ANYONE:
            self.answer(message, message.refuse(errno.EPERM, "only the instance's owner may ask this"))
        else:
            try:
                handler(message, now)
            except Postpone:
                self.postponed = message
            except (FormatError, Refused) as fault:
                if topic in _NEVER_REFUSED:
                    log.warning("ignored a bad request", topic=topic, why=str(fault))
                else:
                    self.answer(message, message.refuse(errno.EINVAL, str(fault)))

    def answer(self, request: Message, response: Message) -> None:
        if not request.flags & NO_RESPONSE:
            self._rpc.outbox.append(response)

    def _alloc(self, message: Message, now: float) -> None:
        try:
            alloc = _read_alloc(message.payload)
            submitted = now if alloc.t_submit is None else alloc.t_submit
            ask = parse_jobspec(alloc.jobspec)
            self._signals.resubmissions.check(alloc.jobspec)
            if self.check_queue:
                self.check_queue(ask.queue, message)
            self._core.apply(events.Submit(alloc.id, ask, alloc.userid, alloc.priority, submitted), now)
        except Postpone:
            raise
        except Exception as fault:
            job = salvage_id(message.payload)
            if job is None or self._core.job(job):
                raise
            self.unreadable += 1
            self._replies.expect(job, message)
            self._replies.deny(job, _blame_jobspec(fault))
        else:
            self._replies.expect(alloc.id, message)
        self._hold.alloc_came(now)

    def _adopt(self, message: Message, now: float) -> None:
        job = _read_adopted(message.payload)
        if self._core.waiting.get(job.id):
            raise Refused(f"job {job.id} waits: cancel it first")
        self._core.apply(restoration(job, job.R, job.jobspec, self._acquired.key), now)

    def _free(self, message: Message, now: float) -> None:
        free = _read_free(message.payload)
        if free.id in self._replies.committing:
            raise Refused(f"job {free.id} has not been granted anything yet")
        ranks = None
        if not free.final:
            ranks = union(parse_idset(entry.rank) for entry in _read_freed(free.R).execution.R_lite)
        self._core.apply(events.Free(free.id, ranks), now)
        if free.id not in self._core.running:
            self._signals.ended(free.id)

    def _cancel(self, message: Message, now: float) -> None:
        job = _read_cancel(message.payload).id
        if job in self._replies.committing:
            self._replies.committing[job] = True
        else:
            self._core.apply(events.Cancel(job), now)

    def _prioritize(self, message: Message, now: float) -> None:
        self.priorities = _read_prioritize(message.payload).jobs[::-1]
        self.prioritize_some(now)

    def prioritize_some(self, now: float) -> None:
        """One message may carry the whole queue, so it is taken in slices."""
        some = self.priorities[: -_PRIORITIES_AT_ONCE - 1 : -1]
        del self.priorities[-_PRIORITIES_AT_ONCE:]
        self._core.apply(events.Prioritize(some), now)

    def _expiration(self, message: Message, now: float) -> None:
        wish = _read_expiration(message.payload)
        try:
            self._core.apply(events.Expire(wish.id, wish.expiration, wish.clamp), now)
        except Refused as fault:  # `flux update` shows only that it was refused
            log.info("refused a new time limit", job=wish.id, why=str(fault))
            raise
        clamped = payloads.ExpirationResponse(self._core.running[wish.id].expiration) if wish.clamp else None
        self.answer(message, message.reply(clamped))

    def _feasibility(self, message: Message, now: float) -> None:
        wish = _read_feasibility(message.payload)
        ask = parse_jobspec(wish.jobspec)
        if self.check_queue and ask.queue:
            self.check_queue(ask.queue, message)
        try:
            refusal = status.refusal(self._core, ask, wish.userid)
        except Exception as fault:
            refusal = _blame_jobspec(fault)
        if refusal:  # scripts look for the words of Flux's own schedulers
            why = refusal.removeprefix("unsatisfiable: ")
            self.answer(message, message.refuse(errno.EOVERFLOW, f"Unsatisfiable request: {why}"))
        else:
            self.answer(message, message.reply())

    def _resource_status(self, message: Message, now: float) -> None:
        cluster = self._core.cluster
        present, busy = Placement(cluster.present, {}), status.held(self._core, cluster.present)
        sets = [
            write_r(cluster, each, expiration=cluster.expiration, local_properties=True)
            for each in (present, busy, Placement(cluster.down, {}))
        ]
        self.answer(message, message.reply(payloads.ResourceStatusResponse(*sets)))

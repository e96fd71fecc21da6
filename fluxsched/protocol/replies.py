"""The replies to `sched.alloc`. Beside a broker, a grant goes out only once its R is in the KVS."""

from collections.abc import Callable
from functools import partial

import msgspec
import structlog
from msgspec import UNSET, Raw

from fluxsched.core.annotations import Note
from fluxsched.core.core import Core
from fluxsched.core.decisions import Grant
from fluxsched.core.events import Cancel, Event, Free, Submit
from fluxsched.formats.scheduling import SchedulingKey
from fluxsched.protocol import kvs
from fluxsched.protocol.message import RESPONSE, Message
from fluxsched.protocol.payloads import (
    ANNOTATE,
    CANCEL,
    DENY,
    SUCCESS,
    AllocResponse,
    Annotations,
    SchedNotes,
)
from fluxsched.protocol.r_writer import write_r
from fluxsched.protocol.rpc import Rpc

_TOPIC = "sched.alloc"
_CLEARED = Annotations(SchedNotes(None, None))
_encode = msgspec.json.Encoder().encode

log = structlog.get_logger()

_Address = tuple[tuple[bytes, ...], int]


class Replies:
    def __init__(
        self,
        rpc: Rpc,
        core: Core,
        broker: bool,
        scheduling: SchedulingKey | None,
        tell: Callable[[Event], None],
    ) -> None:
        self._rpc, self._core, self._broker, self._scheduling, self._tell = (
            rpc,
            core,
            broker,
            scheduling,
            tell,
        )
        self._usual: _Address | None = None
        self._unusual: dict[int, _Address] = {}  # nearly every alloc comes the same way, so few are kept
        self.committing: dict[int, bool] = {}  # whether a cancel has come for each meanwhile
        self.failed_commits = 0  # in a row

    def expect(self, job: int, alloc: Message) -> None:
        address = (alloc.routes, alloc.tag)
        if self._usual is None:
            self._usual = address
        elif address != self._usual:
            self._unusual[job] = address

    def _send(self, response: AllocResponse) -> None:
        address = self._usual
        if self._unusual:
            address = self._unusual.get(response.id, address)
            if response.type != ANNOTATE:
                self._unusual.pop(response.id, None)
        assert address
        self._rpc.outbox.append(Message(RESPONSE, _TOPIC, _encode(response), address[1], 0, 0, address[0]))

    def deny(self, job: int, note: str) -> None:
        self._send(AllocResponse(job, DENY, note=note.encode(errors="replace").decode()))

    def cancelled(self, job: int) -> None:
        self._send(AllocResponse(job, CANCEL))

    def annotate(self, note: Note) -> None:
        notes = SchedNotes(note.estimate if note.new_estimate else UNSET, note.reason or UNSET)
        self._send(AllocResponse(note.id, ANNOTATE, annotations=Annotations(notes)))

    def grant(self, grants: list[Grant]) -> None:
        machine, key = self._core.machine, self._scheduling
        written = [
            (each.id, _encode(write_r(machine, each.placement, each.start, each.expiration, key)))
            for each in grants
        ]
        if not self._broker:
            self._succeed(written)
            return
        for each in grants:
            self.committing[each.id] = False
        self._rpc.call(
            "kvs.commit", kvs.commit(written), partial(self._committed, grants, written, machine.up)
        )

    def _succeed(self, written: list[tuple[int, bytes]]) -> None:
        annotated = self._core.books.annotated
        for job, r in written:
            self._send(AllocResponse(job, SUCCESS, Raw(r), _CLEARED if job in annotated else None))
            annotated.discard(job)

    def _committed(
        self, grants: list[Grant], written: list[tuple[int, bytes]], was_up: object, response: Message
    ) -> None:
        cancelled = [each.id for each in grants if self.committing.pop(each.id, False)]
        up = self._core.machine.up
        if response.aux:
            self.failed_commits += 1
            log.error(
                "the KVS refused a commit; its jobs wait again", jobs=len(grants), why=response.error_text
            )
        elif up is was_up or all(each.placement.ranks <= up for each in grants):
            self.failed_commits = 0
            self._succeed(written)
            return
        # The batch is taken back whole, so that no gang is split.
        for each in grants:
            if (holding := self._core.books.running.get(each.id)) and holding.ask:
                self._tell(Free(each.id))
                self._tell(Submit(each.id, holding.ask, holding.user, holding.priority, holding.submitted))
        for job in cancelled:
            self._core.books.annotated.discard(job)
            self._tell(Cancel(job))

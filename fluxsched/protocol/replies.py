"""The replies to `sched.alloc`. Beside a broker, a grant goes out only once its R is in the KVS."""

from collections import deque
from collections.abc import Callable, Iterable

import msgspec
from msgspec import UNSET, Raw, Struct
from pyroaring import BitMap

from fluxsched.core import Annotation, Core, Grant
from fluxsched.protocol import kvs
from fluxsched.protocol.acquire import Acquired
from fluxsched.protocol.message import RESPONSE, Message, shown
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
_LARGE_COMMIT = 512  # grants
_CLEARED = Annotations(SchedNotes(None, None))
_encode = msgspec.json.Encoder().encode

_Address = tuple[tuple[bytes, ...], int]


class Commit(Struct, gc=False):
    """One batch of grants."""

    grants: list[Grant]
    written: list[tuple[int, bytes]]  # each job's R
    up: BitMap  # when it was decided


class Replies:
    def __init__(
        self,
        rpc: Rpc,
        core: Core,
        acquired: Acquired,
        committed: Callable[[Commit, Message], None] | None,
    ) -> None:
        """`committed` gets the KVS's answers. Without it there is no KVS."""
        self._rpc, self._core, self._acquired, self._committed = rpc, core, acquired, committed
        self._usual: _Address | None = None
        self._unusual: dict[int, _Address] = {}  # nearly every alloc comes the same way, so few are kept
        self._annotated: set[int] = set()
        self._commits: deque[Commit] = deque()  # the first is with the KVS
        self.committing: dict[int, bool] = {}  # whether a cancel has come for each meanwhile

    def expect(self, job: int, alloc: Message) -> None:
        address = (alloc.routes, alloc.tag)
        if self._usual is None:
            self._usual = address
        elif address != self._usual:
            self._unusual[job] = address

    def _send(self, response: AllocResponse) -> None:
        address = self._usual
        if response.type == ANNOTATE:
            address = self._unusual.get(response.id, address)
            self._annotated.add(response.id)
        else:
            address = self._unusual.pop(response.id, address)
            self._annotated.discard(response.id)
        assert address
        self._rpc.outbox.append(Message(RESPONSE, _TOPIC, _encode(response), address[1], 0, 0, address[0]))

    def deny(self, job: int, note: str) -> None:
        self._send(AllocResponse(job, DENY, note=shown(note)))

    def cancelled(self, job: int) -> None:
        self._send(AllocResponse(job, CANCEL))

    def annotate(self, note: Annotation) -> None:
        notes = SchedNotes(note.estimate if note.new_estimate else UNSET, shown(note.reason) or UNSET)
        self._send(AllocResponse(note.id, ANNOTATE, annotations=Annotations(notes)))

    def grant(self, grants: list[Grant]) -> None:
        cluster, key = self._core.cluster, self._acquired.key
        written = [
            (each.id, _encode(write_r(cluster, each.placement, each.start, each.expiration, key)))
            for each in grants
        ]
        commit = Commit(grants, written, cluster.up)
        if self._committed is None:
            self.succeed(commit)
            return
        for each in grants:
            self.committing[each.id] = False
        if len(self._commits) > 1 and len(self._commits[-1].grants) < _LARGE_COMMIT:
            self._commits[-1].grants += grants
            self._commits[-1].written += written
        else:
            self._commits.append(commit)
            if len(self._commits) == 1:
                self._store()

    def _store(self) -> None:
        """The KVS works on one commit at a time and each has its cost, so later grants gather meanwhile."""
        self._rpc.call("kvs.commit", kvs.commit(self._commits[0].written), self._stored)

    def _stored(self, response: Message) -> None:
        assert self._committed
        commit = self._commits.popleft()
        if self._commits:
            self._store()
        self._committed(commit, response)

    def retract(self, jobs: Iterable[int]) -> None:
        """A job manager that restarts takes a waiting job's R for a grant, and balks at the real one."""
        self._rpc.call("kvs.commit", kvs.removal(jobs), lambda _: None)

    def succeed(self, commit: Commit) -> None:
        for job, r in commit.written:
            self._send(AllocResponse(job, SUCCESS, Raw(r), _CLEARED if job in self._annotated else None))

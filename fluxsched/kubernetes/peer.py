"""The conversation with the scheduler, in RFC 27 and 28. It does no I/O.

For each pod that was touched, it compares what the scheduler was told with what is true now, and sends the
difference: an alloc, a cancel, a free, or the adoption of a pod that got its node some other way.
"""

import sys
import time
from collections.abc import Callable
from itertools import islice

import msgspec
from msgspec import UNSET, Raw, Struct

from fluxsched.formats.errors import FormatError
from fluxsched.formats.resource_set import Children, Execution, R, RLite
from fluxsched.kubernetes.jobspecs import Wish, write_jobspec
from fluxsched.kubernetes.picture import Picture
from fluxsched.kubernetes.pods import Pod, Stage, Told
from fluxsched.kubernetes.wishes import Wishes, user_of
from fluxsched.kubernetes.wording import reworded
from fluxsched.protocol import payloads
from fluxsched.protocol.manager_side import ManagerSide
from fluxsched.protocol.message import NO_RESPONSE, Message

_PODS_A_TURN = 500
_ANY_ROOM = R(1, Execution([], []))

_encode = msgspec.json.Encoder().encode
_decode_granted = msgspec.json.Decoder(payloads.FreedSet).decode
_decode_raise = msgspec.json.Decoder(payloads.RaiseRequest).decode


class Listener(Struct):
    """Who carries out what the scheduler says."""

    granted: Callable[[Pod, str], None]
    denied: Callable[[Pod], None]
    explained: Callable[[Pod], None]
    preempted: Callable[[list[Pod], str], None]  # all the victims of one decision


class Peer(ManagerSide):
    def __init__(self, picture: Picture, wishes: Wishes, listener: Listener) -> None:
        super().__init__()
        self._picture, self._wishes, self._listener = picture, wishes, listener
        self._acquire: Message | None = None
        self._hello: Message | None = None
        self._unlisted: list[Pod] = []
        self._victims: dict[str, list[Pod]] = {}  # by the scheduler's note
        self._services = {
            "resource.acquire": self._on_acquire,
            "job-manager.sched-hello": self._on_hello,
            "job-manager.sched-ready": self._on_ready,
            "job-manager.raise": self._on_raise,
        }

    def receive(self, messages: list[Message]) -> None:
        now = time.time()
        for message in messages:
            self._dispatch(message, now)
        victims, self._victims = self._victims, {}
        for note, pods in victims.items():
            self._listener.preempted(pods, reworded(note, self._picture))

    # The handshake

    def _on_acquire(self, message: Message, now: float) -> None:
        self._acquire = message
        self._outbox.append(message.reply(self._picture.inventory.first()))

    def _on_hello(self, message: Message, now: float) -> None:
        self._hello = message
        self._unlisted = [pod for pod in self._picture.pods.values() if pod.node]

    def greet_some(self) -> bool:
        """Answers hello a part at a time, so that the Lease is renewed meanwhile. Returns whether it did."""
        hello, named, now = self._hello, self._picture.nodes.named, time.time()
        if hello is None:
            return False
        some, self._unlisted[-_PODS_A_TURN:] = self._unlisted[-_PODS_A_TURN:], []
        holders = [self._describe(pod, self._note_held(pod), now) for pod in some if pod.node in named]
        self._send_inventory()
        if self._unlisted:
            self._outbox += map(hello.reply, holders)
        else:
            self._greet(hello, holders)
            self._hello = None
        return True

    def _on_ready(self, message: Message, now: float) -> None:
        self.ready = True
        at = len(self._outbox)
        self.catch_up(len(self._picture.touched))
        count = sum(each.topic == "sched.alloc" for each in self._outbox)
        self._outbox.insert(at, message.reply(payloads.ReadyResponse(count)))

    # To the scheduler

    def catch_up(self, most: int = _PODS_A_TURN) -> None:
        touched, now, at = self._picture.touched, time.time(), len(self._outbox)
        for pod in list(islice(touched, most)):
            del touched[pod]
            if pod.told is not Told.CANCELLING:
                self._tell_of(pod, now)
        if not touched:
            touched.clear()  # a dict keeps its emptied slots, and would walk them each time
        requests, self._outbox[at:] = self._outbox[at:], []
        self._send_inventory()  # first, since they may name new nodes and properties
        self._outbox += requests

    def _send_inventory(self) -> None:
        assert self._acquire
        if news := self._picture.inventory.changes():
            self._outbox.append(self._acquire.reply(news))

    def _tell_of(self, pod: Pod, now: float) -> None:
        has_room = pod.node in self._picture.nodes.named
        if pod.told is Told.HOLDS and not has_room:
            self._free(pod.id, _ANY_ROOM)
            pod.told, pod.preempted = Told.NOTHING, pod.preempted and pod.stage is Stage.BOUND
        wish = self._wish_if_waiting(pod)
        if pod.told is Told.ASKED:
            if wish != pod.told_terms:
                pod.told = Told.CANCELLING
                self._cancel(pod.id)
        elif wish:
            pod.told, pod.told_terms = Told.ASKED, wish
            alloc = payloads.AllocRequest(
                pod.id, wish.priority, user_of(pod), write_jobspec(wish), pod.submitted
            )
            self._tell("sched.alloc", alloc)
        elif has_room and not (pod.preempted and pod.told is Told.HOLDS):
            before = pod.told, pod.told_terms
            wish = self._note_held(pod)
            if before != (pod.told, pod.told_terms):
                self._tell("sched.adopt", self._describe(pod, wish, now), NO_RESPONSE)
        elif pod.stage is Stage.GONE and self._picture.by_id.get(pod.id) is pod:
            del self._picture.by_id[pod.id]

    def _wish_if_waiting(self, pod: Pod) -> Wish | None:
        if not pod.waits or pod.resting:
            return None
        try:
            return self._wishes.of_waiting(pod)
        except FormatError as fault:
            self._picture.node_sets.release(pod)
            pod.reason, pod.estimate = str(fault), None
            self._listener.explained(pod)
            return None

    def _note_held(self, pod: Pod) -> Wish:
        wish = self._wishes.of_placed(pod)
        pod.told, pod.told_terms = Told.HOLDS, (self._picture.nodes.named[pod.node].rank, wish, pod.gone_by)
        return wish

    def _describe(self, pod: Pod, wish: Wish, now: float) -> payloads.HelloResponse:
        """An R without ids leaves them to the scheduler. A pod that is going anyway has no work to lose."""
        start = now if pod.terminating else min(pod.started or now, now)
        end = max(pod.gone_by, now) if pod.terminating else wish.deadline and start + wish.deadline
        node = self._picture.nodes.named[pod.node]
        held = R(1, Execution([RLite(str(node.rank), Children(""))], [node.name], start, end))
        return payloads.HelloResponse(
            pod.id,
            wish.priority,
            user_of(pod),
            pod.submitted,
            R=Raw(_encode(held)),
            jobspec=write_jobspec(wish),
            permanent=not (pod.ours or end),
        )

    # From the scheduler

    def _on_verdict(self, verdict: payloads.AllocResponse, now: float) -> None:
        picture = self._picture
        pod = picture.by_id.get(verdict.id)
        if pod is None:
            return
        is_wanted = pod.told is Told.ASKED and pod.waits
        if verdict.type == payloads.ANNOTATE:
            if is_wanted and verdict.annotations:
                self._annotate(pod, verdict.annotations.sched)
            return
        pod.told = Told.NOTHING
        if verdict.type == payloads.SUCCESS:
            node = picture.nodes.ranked.get(int(_decode_granted(verdict.R).execution.R_lite[0].rank))
            if is_wanted and node and self._wish_if_waiting(pod) == pod.told_terms:
                self._listener.granted(pod, node.name)
            if is_wanted and pod.node:
                self._note_held(pod)
                return
            self._free(pod.id, _ANY_ROOM)
        elif verdict.type == payloads.DENY and is_wanted:
            pod.reason, pod.estimate = reworded(verdict.note, picture), None
            self._listener.denied(pod)
        picture.touch(pod)

    def _annotate(self, pod: Pod, notes: payloads.SchedNotes) -> None:
        if notes.reason_pending is not UNSET:
            pod.reason = sys.intern(reworded(notes.reason_pending or "", self._picture))
        if notes.t_estimate is not UNSET:
            pod.estimate = notes.t_estimate
        self._listener.explained(pod)

    def _on_raise(self, message: Message, now: float) -> None:
        order = _decode_raise(message.payload or b"")
        self._accept(message)
        pod = self._picture.by_id.get(order.id)
        if order.type != "preempt":  # no pod is ended because the scheduler could not read of it
            self.faults.append(order.note)
        elif pod and pod.told is Told.HOLDS:
            self._victims.setdefault(order.note, []).append(pod)

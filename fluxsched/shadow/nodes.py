"""Turns the resource journal (the events of RFC 44) into the nodes that no scheduler could use."""

from msgspec import Raw, Struct
from pyroaring import BitMap

from fluxsched.fluxion.survey import JobEvent
from fluxsched.formats.idset import format_idset, parse_idset
from fluxsched.shadow.entries import Nodes
from fluxsched.shadow.record import Record

# For each event: the state that its nodes enter or leave, and whether they enter it.
_CHANGES = {
    "drain": ("drained", True),
    "undrain": ("drained", False),
    "offline": ("offline", True),
    "online": ("offline", False),
    "torpid": ("torpid", True),
    "lively": ("torpid", False),
}


class Status(Struct):
    """The answer to `resource.status`."""

    drain: dict[str, Raw]
    offline: str
    torpid: str = ""


class NodeWatcher:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._states = {state: BitMap() for state, _ in _CHANGES.values()}
        self._caught_up = False

    def follow(self, events: list[JobEvent]) -> None:
        """The journal opens with its history, of which the record may lack the end."""
        for event in events:
            if not self._caught_up and event.timestamp > self._record.nodes_at:
                self._caught_up = True
                self._note(0.0)
            self._apply(event)
            if self._caught_up:
                self._note(event.timestamp, event.name, event.context.get("reason", ""))

    def settle(self, status: Status, now: float) -> None:
        """After the history, from which Flux may have dropped the oldest events."""
        drained = BitMap.union(BitMap(), BitMap(), *map(parse_idset, status.drain))
        self._states = {
            "drained": drained,
            "offline": parse_idset(status.offline),
            "torpid": parse_idset(status.torpid),
        }
        self._note(now if self._caught_up or not self._record.is_new else 0.0)
        self._caught_up = True

    def _note(self, time: float, event: str = "", reason: str = "") -> None:
        down = format_idset(BitMap.union(*self._states.values()))
        self._record.add_state(Nodes(max(time, self._record.nodes_at), down, event, reason))

    def _apply(self, event: JobEvent) -> None:
        states, context = self._states, event.context
        if event.name in _CHANGES:
            state, enters = _CHANGES[event.name]
            ranks = parse_idset(context["idset"])
            states[state] = states[state] | ranks if enters else states[state] - ranks
        elif event.name == "restart":
            states["offline"] = parse_idset(context["ranks"]) - parse_idset(context["online"])
            states["torpid"] = BitMap()

"""Takes the events that change the machine: nodes that come and go, and devices out of service."""

from contextlib import suppress
from typing import Any

from msgspec import convert, to_builtins

from fluxsched.core.engine.rechecks import Rechecks
from fluxsched.core.engine.reservations import Reservations
from fluxsched.core.jobs.state import SchedulerState
from fluxsched.core.model.decisions import Refused
from fluxsched.core.model.events import AddNodes, Drain, Undrain, Update
from fluxsched.core.timeline.timeline import PlannedStart
from fluxsched.formats.errors import FormatError
from fluxsched.formats.topology import Device

_NOTE = "drain/"


def _note(device: Device) -> str:
    return f"{_NOTE}{device.type}/{device.rank}/{device.id}"


class Machine:
    def __init__(self, state: SchedulerState, rechecks: Rechecks, reservations: Reservations) -> None:
        self._state, self._rechecks, self._reservations = state, rechecks, reservations

    def update(self, event: Update) -> None:
        state, cluster = self._state, self._state.cluster
        was_up, was_present = cluster.up, cluster.present
        names = event.property_add.keys() | event.property_remove.keys()
        in_use = bool(names) and (state.awaits_property or not names.isdisjoint(cluster.properties))
        cluster.update(event)
        if in_use or cluster.present != was_present:
            self._rechecks.machine_changed()
        if changed := cluster.up ^ was_up:
            self._rechecks.nodes_changed(changed)
            self._reservations.replace_lost_nodes()

    def add_nodes(self, event: AddNodes) -> None:
        timeline, backfill = self._state.timeline, self._state.planner.backfill
        try:
            ranks = self._state.cluster.add(event.inventory)
        except FormatError as fault:
            raise Refused(str(fault)) from None
        timeline.view.refill(ranks, (each.placement for each in timeline.by_end))
        backfill.adopt(
            PlannedStart(each.entry, each.start, []) if each.witness.touches(ranks) else each
            for each in backfill.promises().values()
        )
        self._rechecks.machine_changed()
        self._reservations.replace_lost_nodes()

    def drain(self, event: Drain | Undrain) -> None:
        cluster, outbox = self._state.cluster, self._state.outbox
        try:
            for device in event.devices:
                cluster.locate(device)
        except FormatError as fault:
            raise Refused(str(fault)) from None
        for device in event.devices:
            cluster.drain(device, event.reason) if isinstance(event, Drain) else cluster.undrain(device)
            if device in cluster.drained:
                outbox.remember(
                    _note(device), {"device": to_builtins(device), "reason": cluster.drained[device]}
                )
            else:
                outbox.forget(_note(device))
        self._rechecks.machine_changed()

    def recall(self, notes: dict[str, Any]) -> None:
        """Takes the drains out of `notes`. One of a device that is missing today is kept for its return."""
        drains = [notes.pop(key) for key in list(notes) if key.startswith(_NOTE)]
        for note in drains:
            with suppress(FormatError):
                self._state.cluster.drain(convert(note["device"], Device), note["reason"])
        if drains:
            self._rechecks.machine_changed()

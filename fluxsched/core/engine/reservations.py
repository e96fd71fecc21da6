"""Checks advance reservations against each other and against the running jobs."""

from typing import Any

from pyroaring import BitMap

from fluxsched.core.jobs.state import RunningJob, SchedulerState
from fluxsched.core.matching.packing import pick_nodes
from fluxsched.core.model.decisions import Refused, Remember
from fluxsched.core.model.events import Reserve
from fluxsched.core.pending.job_class import FOREVER
from fluxsched.core.resources.cluster import Cluster, union
from fluxsched.core.timeline.calendar import Reservation
from fluxsched.core.timeline.timeline import Allocation
from fluxsched.formats.duration import format_duration
from fluxsched.formats.errors import counted, quoted
from fluxsched.formats.idset import format_idset, parse_idset

MAX_RESERVATIONS = 10_000
MAX_NAME = 256
_NOTE = "reservation/"


def admit(state: SchedulerState, event: Reserve) -> Reservation:
    """The reservation that the event asks for, on named nodes. Raises Refused with the cause of a clash."""
    cluster, calendar = state.cluster, state.timeline.calendar
    start = max(event.start, state.now)
    if not 0 < len(event.name) <= MAX_NAME:
        raise Refused(f"a reservation needs a name of 1 to {MAX_NAME} characters")
    if event.name in calendar.reservations:
        raise Refused(
            f"there is already a reservation named {quoted(event.name)}; delete it or choose another name"
        )
    if len(calendar.reservations) >= MAX_RESERVATIONS:
        raise Refused(f"there are already {MAX_RESERVATIONS} reservations, which is the limit")
    if not start < event.end < FOREVER:
        raise Refused("a reservation must end after it starts, and in the future")
    if bool(event.ranks) == (event.count > 0):
        raise Refused("a reservation needs either named nodes or a number of nodes")
    others = calendar.during(start, event.end)
    holders = [
        (end, holder, placement)
        for end, holder, placement in state.timeline.by_end
        if end > start and not (holder in state.running and state.running[holder].user in event.users)
    ]
    ranks = event.ranks or _choose(cluster, event.count, others, holders)
    if unknown := ranks - cluster.present:
        raise Refused(f"the machine has no targets {quoted(format_idset(unknown))}")
    for other in others:
        if both := other.ranks & ranks:
            hosts = quoted(cluster.hosts.hostlist(both))
            raise Refused(f"it clashes with the reservation {quoted(other.name)} on {hosts}")
    for end, holder, placement in reversed(holders):
        if placement.touches(ranks):
            who = f"job {holder}" if holder >= 0 else "room that is kept for a waiting job"
            hosts = quoted(cluster.hosts.hostlist(placement.ranks & ranks))
            late = f"may run until {format_duration(end - start)} after its start"
            raise Refused(
                f"it clashes with {who} on {hosts}, which {late if end < FOREVER else 'has no time limit'}"
            )
    return Reservation(event.name, start, event.end, ranks, tuple(sorted(set(event.users))))


def _choose(cluster: Cluster, count: int, others: list[Reservation], holders: list[Allocation]) -> BitMap:
    reserved, busy = union(each.ranks for each in others), union(each[2].ranks for each in holders)
    free = cluster.present - reserved - busy
    if len(free) < count:
        raise Refused(
            f"only {len(free)} of {counted(len(cluster.present), 'node')} can be set aside, not {count}: "
            f"{len(reserved)} are reserved then, and {len(busy - reserved)} have jobs that may still run"
        )
    ranks = pick_nodes(cluster, free & cluster.up, count)
    return ranks | pick_nodes(cluster, free - ranks, count - len(ranks)) if len(ranks) < count else ranks


def check_expiration(state: SchedulerState, running_job: RunningJob, expiration: float) -> None:
    """Refuse a longer time limit that would run into a reservation."""
    old = max(running_job.expiration or FOREVER, state.now)
    if (new := expiration or FOREVER) > old:
        for each in state.timeline.calendar.barring(old, new, running_job.user):
            if running_job.placement.touches(each.ranks):
                starts = format_duration(max(0, each.start - state.now))
                raise Refused(
                    f"job {running_job.id} would run into the reservation {quoted(each.name)}, "
                    f"due in {starts}"
                )


def remember(each: Reservation) -> Remember:
    note = {
        "start": each.start,
        "end": each.end,
        "ranks": format_idset(each.ranks),
        "users": list(each.users),
    }
    return Remember(_NOTE + each.name, note)


def forget(each: Reservation) -> Remember:
    return Remember(_NOTE + each.name, None)


def recall(notes: dict[str, Any], ranks: BitMap) -> list[Reservation]:
    """Takes the reservations out of `notes`."""
    found = [(key.removeprefix(_NOTE), notes.pop(key)) for key in list(notes) if key.startswith(_NOTE)]
    return [
        Reservation(
            name, note["start"], note["end"], parse_idset(note["ranks"]) & ranks, tuple(note["users"])
        )
        for name, note in found
    ]

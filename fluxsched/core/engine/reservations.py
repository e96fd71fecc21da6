"""Makes and ends advance reservations, and checks them against each other and against the running jobs."""

from math import inf
from typing import Any

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.engine.lifecycle import Lifecycle
from fluxsched.core.engine.rechecks import Rechecks
from fluxsched.core.matching.packing import pick_nodes
from fluxsched.core.model.allocation import FOREVER, JOB, Allocation
from fluxsched.core.model.decisions import Refused
from fluxsched.core.model.events import Expire, Reserve
from fluxsched.core.resources.cluster import union
from fluxsched.core.timeline.calendar import Reservation
from fluxsched.formats.duration import format_duration
from fluxsched.formats.errors import counted, quoted
from fluxsched.formats.idset import format_idset, parse_idset

MAX_RESERVATIONS = 10_000
MAX_NAME = 256
_NOTE = "reservation/"


class Reservations:
    def __init__(self, lifecycle: Lifecycle, rechecks: Rechecks) -> None:
        self._lifecycle, self._rechecks = lifecycle, rechecks
        self._state = state = lifecycle.state
        self._cluster, self._calendar = state.cluster, state.timeline.calendar
        self.seen_until = -inf  # the time of the last turn

    def _change(self, old: list[Reservation], new: list[Reservation]) -> None:
        calendar = self._calendar
        named = {user for each in (*old, *new) for user in each.users}
        before = named & calendar.users.keys()
        for each in old:
            calendar.remove(each)
        for each in new:
            calendar.add(each)
        self._rechecks.nodes_changed(union(each.ranks for each in (*old, *new)))
        if (
            before != named & calendar.users.keys()
        ):  # the jobs of a reservation's users have shapes of their own
            self._rechecks.refile()
            self._lifecycle.gangs.reshape()

    def _store(self, each: Reservation) -> None:
        note = {
            "start": each.start,
            "end": each.end,
            "ranks": format_idset(each.ranks),
            "users": list(each.users),
        }
        self._state.outbox.remember(_NOTE + each.name, note | {"count": each.count} if each.count else note)

    def _end(self, ended: list[Reservation]) -> None:
        for each in ended:
            self._state.outbox.forget(_NOTE + each.name)
        self._change(ended, [])

    def reserve(self, event: Reserve) -> None:
        reservation = self._admit(event)
        self._store(reservation)
        self._change([], [reservation])

    def unreserve(self, name: str) -> None:
        if name not in self._calendar.reservations:
            raise Refused(f"there is no reservation named {quoted(name)}")
        self._end([self._calendar.reservations[name]])

    def recall(self, notes: dict[str, Any]) -> None:
        """Takes the reservations out of `notes`."""
        recalled = []
        for key in [key for key in notes if key.startswith(_NOTE)]:
            note = notes.pop(key)
            ranks = parse_idset(note["ranks"]) & self._cluster.ranks
            name, users = key.removeprefix(_NOTE), tuple(note["users"])
            recalled.append(Reservation(name, note["start"], note["end"], ranks, users, note.get("count", 0)))
        self._change(list(self._calendar.reservations.values()), recalled)

    def pass_time(self, now: float) -> bool:
        """Returns whether a reservation has begun or ended since the last call."""
        due, self.seen_until = self._calendar.next_change(self.seen_until) <= now, now
        if due:
            begun = self._calendar.during(-inf, now + 1)
            self._rechecks.nodes_changed(union(each.ranks for each in begun))
            self._end([each for each in begun if each.end <= now])
        return due

    def _in_the_way(self, start: float, users: tuple[int, ...]) -> list[Allocation]:
        running = self._state.jobs.running
        return [
            each
            for each in self._state.timeline.by_end
            if each.end > start and not (each.owner.kind is JOB and running[each.owner.id].user in users)
        ]

    def _admit(self, event: Reserve) -> Reservation:
        """The reservation asked for, on named nodes. Raises Refused with the cause of a clash."""
        cluster, calendar = self._cluster, self._calendar
        start = max(event.start, self._state.now)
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
        if not (event.count in (0, len(event.ranks)) if event.ranks else event.count > 0):
            raise Refused("a reservation needs either named nodes or a number of nodes")
        others, in_the_way = calendar.during(start, event.end), self._in_the_way(start, event.users)
        ranks = event.ranks or self._choose(event, others, in_the_way)
        if unknown := ranks - cluster.present:
            raise Refused(f"the machine has no targets {quoted(format_idset(unknown))}")
        for other in others:
            if both := other.ranks & ranks:
                hosts = quoted(cluster.hosts.hostlist(both))
                raise Refused(f"it clashes with the reservation {quoted(other.name)} on {hosts}")
        for each in [] if event.force else reversed(in_the_way):
            if both := each.placement.ranks & ranks:
                who = (
                    f"job {each.owner.id}"
                    if each.owner.kind is JOB
                    else "room that is kept for a waiting job"
                )
                late = f"may run until {format_duration(each.end - start)} after its start"
                raise Refused(
                    f"it clashes with {who} on {quoted(cluster.hosts.hostlist(both))}, which "
                    f"{late if each.end < FOREVER else 'has no time limit'}; --force makes it anyway"
                )
        return Reservation(event.name, start, event.end, ranks, tuple(sorted(set(event.users))), event.count)

    def _choose(self, event: Reserve, others: list[Reservation], in_the_way: list[Allocation]) -> BitMap:
        cluster = self._cluster
        reserved, busy = (
            union(each.ranks for each in others),
            union(each.placement.ranks for each in in_the_way),
        )
        free = cluster.present - reserved - busy
        ranks = self._pick(
            event.count, free & cluster.up, free, cluster.present - reserved if event.force else free
        )
        if len(ranks) < event.count:
            raise Refused(
                f"only {len(ranks)} of {counted(len(cluster.present), 'node')} can be set aside, "
                f"not {event.count}: {len(reserved)} are reserved then, "
                f"and {len(busy - reserved)} have jobs that may still run"
            )
        return ranks

    def _pick(self, count: int, *choices: BitMap) -> BitMap:
        """Up to so many nodes, from each choice in turn."""
        ranks = BitMap()
        for choice in choices:
            if more := min(count - len(ranks), len(rest := choice - ranks)):
                ranks |= pick_nodes(self._cluster, rest, more)
        return ranks

    def replace_lost_nodes(self) -> None:
        """A reservation by count swaps its nodes that are down for others: idle ones, or else busy ones."""
        up = self._cluster.up
        short = [each for each in self._calendar.reservations.values() if each.count and not each.ranks <= up]
        for old in sorted(short, key=lambda each: (each.start, each.name)):
            start, lost = max(old.start, self._state.now), old.ranks - up
            spare = up - union(each.ranks for each in self._calendar.during(start, old.end)) - old.ranks
            busy = union(each.placement.ranks for each in self._in_the_way(start, old.users))
            if start < old.end and (found := self._pick(len(lost), spare - busy, spare)):
                self._store(new := replace(old, ranks=(old.ranks - lost[: len(found)]) | found))
                self._change([old], [new])

    def expire(self, event: Expire) -> None:
        """A longer time limit may not run into a reservation."""
        job, now, expiration = self._lifecycle.holding(event.id), self._state.now, event.expiration
        old, new = max(job.expiration or FOREVER, now), expiration or FOREVER
        for each in self._calendar.barring(old, new, job.user) if new > old else ():
            if job.placement.ranks.intersect(each.ranks):
                if not event.clamp:
                    starts = format_duration(max(0, each.start - now))
                    raise Refused(
                        f"job {job.id} would run into the reservation {quoted(each.name)}, due in {starts}"
                    )
                expiration = max(old, each.start)
                break
        job.expiration = expiration
        self._lifecycle.holdings.rebook(job, self._lifecycle.holdings.planned_end(job))

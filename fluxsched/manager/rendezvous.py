"""Ranks for a gang's members, and the address at which they meet."""

import zlib
from collections.abc import Iterable
from itertools import count

from fluxsched.api.schema.messages import Job, Rendezvous
from fluxsched.formats.hostlist import parse_hostlist

_FIRST_PORT, _PORTS = 20000, 9000  # below the ports that Linux hands out itself, and torch's own 29500


class Meeting:
    """The running members of one gang."""

    def __init__(self, address: str, port: int) -> None:
        self.address, self.port = address, port
        self.ranks: set[int] = set()


class Meetings:
    def __init__(self) -> None:
        self._by_gang: dict[tuple[int, str], Meeting] = {}
        self._ports: set[int] = set()

    def join(self, records: Iterable[Job]) -> None:
        """Members that start together get the lowest free ranks, in the order of their ids."""
        members = sorted(records, key=lambda record: record.id)
        first = members[0]
        meeting = self._by_gang.get((first.user, first.gang)) or self._open(first, self._free_port(first))
        size = len(meeting.ranks) + len(members)
        free = (rank for rank in count() if rank not in meeting.ranks)
        for record, rank in zip(members, free, strict=False):
            meeting.ranks.add(rank)
            record.rendezvous = Rendezvous(rank, size, meeting.address, meeting.port)

    def restore(self, record: Job) -> None:
        if place := record.rendezvous:
            meeting = self._by_gang.get((record.user, record.gang)) or self._open(record, place.master_port)
            meeting.address = place.master_addr
            meeting.ranks.add(place.rank)

    def leave(self, record: Job) -> None:
        if record.rendezvous and (meeting := self._by_gang.get((record.user, record.gang))):
            meeting.ranks.discard(record.rendezvous.rank)
            if not meeting.ranks:
                del self._by_gang[record.user, record.gang]
                self._ports.discard(meeting.port)

    def _open(self, record: Job, port: int) -> Meeting:
        host = next(parse_hostlist(record.hosts)[0].names())
        self._by_gang[record.user, record.gang] = meeting = Meeting(host, port)
        self._ports.add(port)
        return meeting

    def _free_port(self, record: Job) -> int:
        """Another for each start, since the last one may still be in TIME_WAIT."""
        start = zlib.crc32(f"{record.id} {record.t_start}".encode())
        ports = (_FIRST_PORT + (start + step) % _PORTS for step in range(_PORTS))
        return next((port for port in ports if port not in self._ports), _FIRST_PORT + start % _PORTS)
